import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from vramfit import InputError
from vramfit.discovery.command import Command, Search
from vramfit.discovery.shell.reader import read_script
from vramfit.discovery.text import gaps_in
from vramfit.engines.registry import DEFAULT_ENGINE as VLLM

SCRIPTS = Path(__file__).with_name("scripts.txt").read_text().strip().split("\n\n")
SUPPLIED = {"M": "org/name", "TP": "4"}
BESIDE = {
    "env.sh": "LEN=40960\n",
    "sub/env.sh": "LEN=30000\n",
    "args.txt": "--max-model-len\n40960\n",
    "bin/vllm": '#!/bin/sh\nshift\n{ printf "%s\\037" "$@"; printf "\\036"; } >> "$RECEIVED"\n',
}
needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")


@pytest.fixture(autouse=True)
def folder(isolated):
    for name, text in BESIDE.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    Path("bin/vllm").chmod(0o755)


def launches(script, **supplied):
    search = Search(VLLM, SUPPLIED | supplied)
    return read_script(script, search, Command(line=1), str(Path("run.sh").absolute()))


def sides_of(script, **supplied):
    return [side.words for found in launches(script, **supplied) for side in (found, *found.sides)]


def blocking_gap(command):
    gap = VLLM.deciding_gap(command, VLLM.release("0.36.0"))
    return gap and gap.describe()


def received(script):
    """The words that bash gives a stand-in for vLLM."""
    log = Path("received").absolute()
    log.write_text("")
    Path("run.sh").write_text(script)
    env = SUPPLIED | {"PATH": f"{log.parent}/bin:/usr/bin:/bin", "RECEIVED": str(log)}
    subprocess.run(
        [shutil.which("bash"), "./run.sh"],
        env=env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        timeout=20,
    )
    return {tuple(call.split("\x1f")[:-1]) for call in log.read_text().split("\x1e")[:-1]}


@needs_bash
@pytest.mark.parametrize("script", SCRIPTS, ids=range(len(SCRIPTS)))
def test_words_are_those_that_bash_passes(script):
    assert set(sides_of(script)) == received(script) != set()


NAMES = st.sampled_from("ABC")
NUMBERS = st.integers(0, 12).map(str)


def filled(*templates, **parts):
    return st.builds(str.format, st.sampled_from(templates), **parts)


WORDS = NUMBERS | filled(
    "${v}", '"${v}"', "'${v} x'", "${{{v}:-{n}}}", '"${{{v}:+a {n}}}"', "${{{v}-{n}}}", "${{#{v}}}",
    "${{{v}%?}}", "${{{v}/1/{n}}}", "${{{v}:1}}", "$(({n} * 3 / 2))", '"${{L[@]}}"', "${{L[1]}}",
    "${{#L[@]}}", '"$@"', "${{1:-{n}}}", "$#", '$(echo "${v}" {n})', "$(uname)", '""', "x{{{n},y}}",
    "$(printf %s- ${v})", v=NAMES, n=NUMBERS,
)  # fmt: skip
CONDITIONS = filled(
    '[ "${v}" = {n} ]', "[[ ${v} == 1* ]]", '[ -z "${{{v}:-}}" ]', '[ "${v}" -gt {n} ]',
    "true", "false", "[ -e /etc ]", "[ -e /nowhere ]",
    "! [[ -n ${v} && {n} -lt 6 ]]", "f {n}", v=NAMES, n=NUMBERS,
)  # fmt: skip
SIMPLE = filled(
    "{v}={w}", "{v}+={w}", "export {v}={w}", "unset {v}", "L=({w} {x})", "L+=({w})", "L[1]={w}",
    "set -- {w} {x}", "shift", "f {w}", "{v}={w} f", "vllm serve m {w} {x}", ': "${{{v}:=7}}"',
    'read -r {v} C <<< "${v} 5"', "printf -v {v} %s {w}", "eval '{v}=3'", "source ./env.sh",
    "bash -c 'vllm serve m $A \"$@\"' _ {w}", v=NAMES, w=WORDS, x=WORDS,
)  # fmt: skip
STATEMENTS = st.recursive(
    SIMPLE,
    lambda inner: filled(
        "{a}\n{b}", "if {c}; then {a}; else {b}; fi", "if {c}; then {a}; fi", "{c} && {{ {a}; }}",
        "{c} || {{ {a}; }}", "case {w} in 1*) {a};; ?) {b};; esac", "( {a} )", "{{ {a}; }} | cat",
        "for {v} in {w} 2; do {a}; {c} && break; {b}; done", "{c} && exit",
        "for i in 1 2; do {c} && continue; {a}; done",
        "g() {{ local {v}={w}; {c} && return; A=9; }}; g 4; {a}",
        a=inner, b=inner, c=CONDITIONS, v=NAMES, w=WORDS,
    ),
    max_leaves=6,
)  # fmt: skip
OPENING = 'A=1 B="2 3" C=; L=(4)\nf() { C=$1$A; [ "$1" != 3 ]; }\n'


@needs_bash
@settings(
    max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)
@given(st.lists(STATEMENTS, min_size=1, max_size=4))
def test_a_generated_script_gives_the_words_of_bash_or_unknown(statements):
    script = OPENING + "\n".join(statements) + '\nvllm serve m $A "$B" $C "${L[@]}" "$@"\n'
    found = [side for one in launches(script) for side in (one, *one.sides)]
    words, real = {side.words for side in found}, received(script)
    if any(side.unread or side.stops_at or gaps_in(*side.words) for side in found):
        return
    assert words >= real
    assert words == real or any(test in script for test in ("[ -e", "uname"))


@pytest.mark.parametrize(
    ("script", "gap"),
    [
        ("N=$(nproc)\nvllm serve m -tp $N", "N depends on a command (line 1)"),
        ("\nvllm serve m -tp $N", "N is not set (line 2)"),
        ("read N\nvllm serve m --max-model-len=$N", "N depends on a command (line 1)"),
        ("N=`id`\nK=$N\nvllm serve m --port 1 $K", "N depends on a command (line 1)"),
        ("N=$(id)\nvllm serve m --max-model-len $((N + 1))", "N depends on a command (line 1)"),
        ("export VLLM_MLA_DISABLE=$N\nvllm serve m", "N is not set (line 1)"),
        ("N=1\nwhile probe; do N=$((N + 1)); done\nvllm serve m -tp $N", "N depends on a"),
        ('source "$(dirname "$0")/gone.sh"\nvllm serve m -tp ${N:-1}', "N may be set by a script"),
        (': "${N:?}"\n[ -n "$N" ] || exit\nvllm serve m -tp $N', "N is not set"),
    ],
)
def test_a_gap_is_named_until_it_is_supplied(script, gap):
    found = launches(script)[0]
    assert any((blocking_gap(side) or "").startswith(gap) for side in (found, *found.sides))
    assert blocking_gap(launches(script, N="2")[0]) is None


@pytest.mark.parametrize(
    "statement", ["source /site/env.sh", ". .env", 'eval "$(pick)"', "export $(pick)"]
)
def test_what_is_not_understood_may_set_anything(statement):
    assert "may be set by" in blocking_gap(launches(f"N=1\n{statement}\nvllm serve m -tp $N")[0])
    assert "may be set by" in blocking_gap(launches(f"{statement}\nvllm serve m -tp ${{N:-1}}")[0])
    assert "may set any variable" in blocking_gap(launches(f"{statement}\nvllm serve m")[0])


def test_a_missing_script_that_git_ignores_may_export_anything():
    script = 'source "$(dirname "$0")/site.sh"\nvllm serve m'
    assert blocking_gap(launches(script)[0]) is None
    Path(".gitignore").write_text("site.sh\n")
    assert "may set any variable" in blocking_gap(launches(script)[0])


@pytest.mark.parametrize("setup", ["source .venv/bin/activate", 'eval "$(conda shell.bash hook)"'])
def test_a_python_environment_sets_nothing(setup):
    (found,) = launches(f"{setup}\nvllm serve m -tp ${{N:-1}}")
    assert (found.words, blocking_gap(found)) == (("m", "-tp", "1"), None)


@pytest.mark.parametrize(
    "script",
    [
        "N=1\n[ -f /x ] && N=2\nvllm serve m $N",
        "case $MODE in big) N=2;; *) N=1;; esac\nvllm serve m $N",
        'C=(vllm serve m 1)\nif [ -t 1 ]; then C=(vllm serve m 2); fi\n"${C[@]}"',
        "f() { [ -t 1 ] || return 0; N=2; }\nN=1; f\nvllm serve m $N",
        "if [ -t 1 ]; then X=a; else X=b; fi\nN=1; [ $X = a ] && N=2\nvllm serve m $N",
        "if [ -t 1 ]; then f() { N=2; }; else f() { N=1; }; fi; f; vllm serve m $N",
    ],
)
def test_both_sides_of_an_undecided_branch_are_found_and_the_likely_one_first(script):
    assert sides_of(script) == [("m", "1"), ("m", "2")]


def test_branches_that_a_launch_does_not_need_cost_no_sides():
    noise = "".join(f"[ -f /x{n} ] && X{n}=1\n" for n in range(40))
    assert sides_of(f"{noise}vllm serve m") == [("m",)]


def test_past_the_limit_of_sides_a_gap_remains():
    script = "".join(f"[ -f /x{n} ] && A+=(--x{n})\n" for n in range(9)) + 'vllm serve m "${A[@]}"'
    assert any(gaps_in(*words) for words in sides_of(script))


def test_a_supplied_value_is_the_environment_and_overrides_no_branch():
    script = 'if [ "$P" = long ]; then N=$((N * 10)); fi\nvllm serve m $N'
    assert sides_of(script, P="long", N="4") == [("m", "40")]
    assert sides_of("[ -f /x ] && N=9\nvllm serve m $N", N="4") == [("m", "4"), ("m", "9")]
    assert sides_of("N=1\n[ -f /x ] && N=9\nvllm serve m $N", N="4") == [("m", "4")]


@pytest.mark.parametrize(
    "statement",
    [
        'tmux new -d "vllm serve m"', "ssh node vllm serve m", "ls | xargs vllm serve",
        "trap 'vllm serve m' EXIT", "$LAUNCHER serve m", "./start_vllm.sh", "retry vllm serve m",
        "python - <<E\nos.system('vllm serve m')\nE",
    ],
)  # fmt: skip
def test_a_launch_that_cannot_be_read_is_reported_at_its_line(statement):
    _, hidden = launches(f"vllm serve m\n{statement}")
    assert (hidden.line, bool(hidden.unread)) == (2, True)


@pytest.mark.parametrize("later", ["f", "$C", "g f", "bash more.sh", ". ./more.sh", "$V serve b"])
def test_a_later_launch_is_not_skipped(later):
    Path("more.sh").write_text("vllm serve b")
    script = f'C="vllm serve b" V=vllm; f() {{ $C; }}; g() {{ "$@"; }}\nvllm serve a\n{later}'
    assert sides_of(script) == [("a",), ("b",)]


def test_a_script_that_reaches_no_launch_still_reports_them():
    assert launches("[ -f args.txt ] && exit 1\nvllm serve m")[0].stops_at == 1
    assert launches('a() { vllm serve m; }\n"$@"')[0].words == ("m",)
    assert "does not reach" in launches("if false; then vllm serve m; fi")[0].unread


def test_a_gap_that_cannot_touch_memory_is_harmless():
    assert blocking_gap(launches("vllm serve m --port $(free_port) --api-key=$KEY")[0]) is None


def test_nothing_is_executed():
    assert len(launches("touch made\necho > made\nX=$(touch made)\nvllm serve m `touch made`")) == 1
    assert not Path("made").exists()


def test_only_the_repository_is_read_into_words(tmp_path_factory):
    secret = tmp_path_factory.mktemp("elsewhere") / "key"
    secret.write_text("hidden")
    assert gaps_in(*launches(f"vllm serve $(cat {secret})")[0].words)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ('X="a\nvllm serve m', "Line 1 is not valid shell"),
        ("vllm serve m \\\n  # --enforce-eager \\\n  --max-model-len 9", "backslash"),
        ("vllm serve m \\ \n  -tp 2", "backslash"),
        ("A=x\n" + "A=$A$A\n" * 60, "limit"),
        ("for a in 1 2 3 4 5 6 7 8 9; do " * 9 + "X=1; " + "done; " * 9, "limit"),
        ("f() { f; }; f", "limit"),
        ("echo " + "{1..9}" * 9, "limit"),
        ("(" * 2000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_broken_scripts(script, message):
    with pytest.raises(InputError, match=message):
        launches(script)
