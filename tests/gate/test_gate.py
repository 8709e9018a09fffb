import json
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest
import yaml
from support import EXAMPLE, KIMI, QWEN, snapshot_file

import vramfit
from vramfit import library


@pytest.fixture(autouse=True)
def repository(isolated, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)


def gate_of(cli, text, *more, name="x.yaml"):
    Path(name).write_text(text)
    ran = cli("gate", name, "--json", "--gpu", "h100", *more)
    return ran.code, ran.json["launches"]


def test_the_example_fails_at_kimis_line_and_passes_with_its_fix(cli):
    ran, script = cli("gate", "--json"), Path("benchmarks/kimi.sh")
    (failed,) = [one for one in ran.json["launches"] if not one["passed"]]
    assert (ran.code, failed["file"]) == (1, str(script))
    assert script.read_text().splitlines()[failed["line"] - 1].startswith("vllm serve")
    script.write_text(
        script.read_text().replace(
            "--trust-remote-code", " ".join(["--trust-remote-code", *failed["fixes"][0]["args"]])
        )
    )
    assert cli("gate").code == 0


def test_each_model_is_read_once(monkeypatch):
    reads, read = [], library.read_snapshot
    monkeypatch.setattr(library, "read_snapshot", lambda path: reads.append(path) or read(path))
    assert (len(vramfit.check_files().launches), len(reads)) == (7, 2)


def test_the_example_follows_the_published_schema(cli):
    schema = cli("schema", "gate").json
    jsonschema.validate(yaml.safe_load(Path("vramfit.yaml").read_text()), schema)
    assert schema == json.loads(
        (EXAMPLE.parent.parent / "docs" / "vramfit.schema.json").read_text()
    )


def test_vllm_overrides_every_release(cli):
    assert {
        one["vllm_version"] for one in cli("gate", "--json", "--vllm", "0.33.0").json["launches"]
    } == {"0.33.0"}


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        (["", "$X"], 3),
        (["$X", "-tp 3"], 1),
        (["--nope", "-tp 3", ""], 2),
        (["", "--enforce-eager"], 0),
    ],
)
def test_the_exit_code_is_the_worst_and_every_launch_is_checked(cli, flags, code):
    found, launches = gate_of(
        cli, "\n".join(f"vllm serve {QWEN} {more}" for more in flags), name="x.sh"
    )
    assert (found, [one["line"] for one in launches]) == (code, list(range(1, len(flags) + 1)))


def test_a_known_failure_that_fits_fails_the_gate(cli):
    assert gate_of(cli, f"launches:\n- {{command: vllm serve {QWEN}, expect: fails}}")[0] == 1


def test_allow_tight(cli):
    text = (
        "launches:\n- "
        f"{{command: vllm serve {QWEN} --max-model-len 32768, gpu: rtx-4090, vllm: 0.32}}"
    )
    assert [gate_of(cli, text, *more)[0] for more in ([], ["--allow-tight"])] == [3, 0]


def test_a_release_is_read_as_typed(cli):
    assert (
        gate_of(cli, f"launches:\n- {{command: vllm serve {QWEN}, vllm: 0.20}}")[1][0][
            "vllm_version"
        ]
        == "0.20"
    )


def test_an_image_without_a_release_is_checked_on_each(cli):
    text = f"docker run vllm/vllm-openai:nightly {QWEN}"
    code, (launch,) = gate_of(cli, text, name="x.sh")
    assert (code, "the verdict is fits on 0.19.0 to 0.36.0" in launch["notes"][-1]) == (0, True)
    code, (launch,) = gate_of(cli, f"{text} --max-model-len 32768", "--gpu", "4090", name="x.sh")
    assert (code, launch["verdict"]) == (3, "unknown")
    assert re.search(r"(fails|tight) on 0\.19\.0.*fits on", launch["problem"]["message"])


@pytest.mark.parametrize(
    ("entry", "release"),
    [("image: vllm/vllm-openai:v0.30.0", "0.30.0"), ("image: vllm/vllm-openai:latest", "0.28.0")],
)
def test_a_versioned_image_wins_over_the_default_release(cli, entry, release):
    text = f"defaults: {{vllm: 0.28.0}}\nlaunches:\n- command: vllm serve {QWEN}\n  {entry}"
    assert gate_of(cli, text)[1][0]["vllm_version"] == release


@pytest.mark.parametrize(("other", "verdict"), [("--enforce-eager", "fits"), ("-tp 3", "unknown")])
def test_the_sides_of_a_branch_must_agree(cli, other, verdict):
    text = f'A=\n[ -t 1 ] && A="{other}"\nvllm serve {QWEN} $A'
    (launch,) = gate_of(cli, text, name="x.sh")[1]
    assert launch["verdict"] == verdict
    assert verdict == "fits" or "branch on line 2" in launch["problem"]["message"]


def test_aliases_arguments_and_a_matrix_file(cli):
    Path("run.sh").write_text('vllm serve /models/chat --max-model-len "$1"')
    Path("rows.json").write_text(
        '{"LEN": [100, 200], "exclude": [{"LEN": 200}], "include": [{"LEN": 300}]}'
    )
    Path("rows.jsonl").write_text('{"LEN": 400}\n{"LEN": 500}\n')
    entries = [
        {"script": "run.sh", "args": ["$LEN"], "matrix": name}
        for name in ("rows.json", "rows.jsonl")
    ]
    text = json.dumps({"defaults": {"aliases": {"/models/chat/": QWEN}}, "launches": entries})
    code, launches = gate_of(cli, text)
    assert (code, [one["settings"]["max_model_len"] for one in launches]) == (
        0,
        [100, 300, 400, 500],
    )


def test_a_folder_that_a_script_downloads_is_that_model(cli):
    text = f"[ -d /data/m ] || hf download {QWEN} --local-dir /data/m\nvllm serve /data/m"
    assert gate_of(cli, text, name="x.sh")[1][0]["model"] == QWEN


@pytest.mark.parametrize(("flags", "code"), [("$(pick)", 0), ("", 0), ("-tp 3", 1)])
def test_a_launch_may_be_known_to_be_unknown(cli, flags, code):
    assert (
        gate_of(cli, f"launches:\n- command: vllm serve {QWEN} {flags}\n  expect: unknown")[0]
        == code
    )


@pytest.mark.parametrize(
    ("second", "verdict"),
    [
        ("", "fails"),
        ("CUDA_VISIBLE_DEVICES=1", "fits"),
        ("wait;", "fits"),
        ("pkill -f vllm;", "fits"),
    ],
)
def test_servers_on_one_card_are_checked_together(cli, second, verdict):
    launches = gate_of(cli, f"vllm serve {QWEN} &\n{second} vllm serve {QWEN}", name="x.sh")[1]
    assert [one["verdict"] for one in launches] == ["fits", verdict]


def test_the_card_that_a_file_names_wins_over_the_option(cli):
    (launch,) = gate_of(cli, f"#SBATCH --gres=gpu:l4:1\nvllm serve {QWEN}", name="x.sh")[1]
    assert (launch["verdict"], launch["ranks"][0]["gpu"]["name"]) == ("fails", "NVIDIA L4")


def test_a_group_with_too_few_cards_fails(cli):
    text = f"#SBATCH -N 2 -G 4\nvllm serve {QWEN} -tp 8 --distributed-executor-backend ray"
    assert "its group has 4" in gate_of(cli, text, name="x.sh")[1][0]["problem"]["message"]


def test_an_entry_point_given_twice(cli):
    (launch,) = gate_of(cli, f"docker run vllm/vllm-openai:v0.30.0 vllm serve {QWEN}", name="x.sh")[
        1
    ]
    assert "entry point is already" in launch["error"]["message"]


def test_a_snapshot_needs_only_the_name_of_the_model(cli):
    shutil.move(f"vramfit-snapshots/{snapshot_file(QWEN).name}", "mine.json")
    Path("x.sh").write_text("vllm serve /models/chat -tp $N --no-such-flag")
    ran = cli("snapshot", "x.sh", "--alias", "/models/chat=mine.json")
    assert (ran.code, "Saved" in ran.text) == (0, True)


KUBERNETES = """kind: Service
---
kind: Deployment
spec:
  template:
    spec:
      containers:
        - name: sidecar
          image: busybox
        - image: vllm/vllm-openai:v0.30.0
          env: [{name: TP, value: 2}]
          COMMAND
          resources: {limits: {nvidia.com/gpu: GPUS}}
"""


@pytest.mark.parametrize(
    "command",
    [f'args: [{QWEN}, -tp, "$(TP)"]', f'command: [/bin/sh, -c, "vllm serve {QWEN} -tp $TP"]'],
)
def test_kubernetes(cli, command):
    text = KUBERNETES.replace("COMMAND", command)
    code, (launch,) = gate_of(cli, text.replace("GPUS", "2"))
    assert (
        code,
        launch["line"],
        launch["vllm_version"],
        launch["settings"]["tensor_parallel_size"],
    ) == (0, 12, "0.30.0", 2)
    assert (
        "needs 2 GPUs, and has 1"
        in gate_of(cli, text.replace("GPUS", "1"))[1][0]["problem"]["message"]
    )


def test_compose_with_variables_and_a_mounted_model(cli):
    Path(".env").write_text("TAG='v0.28.0'  # pinned\n")
    text = """services:
  a:
    image: vllm/vllm-openai:${TAG}
    volumes: ["./vramfit-snapshots:/models:ro"]
    command: >
      --model /models/Qwen--Qwen3-8B.json --max-model-len ${LEN:-4096}
"""
    launch = gate_of(cli, text)[1][0]
    assert (launch["vllm_version"], launch["settings"]["max_model_len"]) == ("0.28.0", 4096)
    assert gate_of(cli, text, "--var", "LEN=100")[1][0]["settings"]["max_model_len"] == 100


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("x.yaml", f"model: {QWEN}\nmax-model-len: 777"),
        (
            "x.sh",
            f"L=777\ncat > c.yaml <<EOF\nmax-model-len: $L\nEOF\nvllm serve {QWEN} --config c.yaml",
        ),
    ],
)
def test_config_files(cli, name, text):
    assert gate_of(cli, text, name=name)[1][0]["settings"]["max_model_len"] == 777


BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(40)
)
HUGE_MATRIX = "launches:\n- command: vllm serve m\n  matrix:\n" + "".join(
    f"    V{n}: [1, 2, 3]\n" for n in range(40)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("services: {db: {image: postgres}}", "holds no vLLM or SGLang launch"),
        ("", "holds no vLLM or SGLang launch"),
        ("include: [[]]", "names no file"),
        ("launches: []", "x.yaml:1: launches"),
        ("launches:\n- command: vllm serve m\n  gpus: h100", "x.yaml:3: there is no key 'gpus'"),
        ("launches:\n- name: a", "x.yaml:2"),
        ("launches:\n- command: a\n  command: b", "x.yaml:3: not valid YAML"),
        ("version: 2\nlaunches: [{command: a}]", "x.yaml:1: version"),
        ("launches:\n- script: gone.sh", "Cannot read gone.sh"),
        (BOMB, "YAML limits"),
        ("a: &a [*a]", "YAML limits"),
        ("[" * 150, "YAML limits"),
        (HUGE_MATRIX, "limit of 100,000"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_files_are_errors(cli, text, message):
    code, (launch,) = gate_of(cli, text)
    assert code == 2
    assert message in launch["error"]["message"]


HOSTILE = "<b>|[x](y) ]]> %0A\x1b[31m"


@pytest.fixture
def hostile(cli, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_environment")
    command = (
        f"vllm serve {QWEN} -tp 3 --api-key flag-secret --hf-token=hf_flag --served-model-name "
        "$MY_TOKEN hf_environment"
    )
    entry = {
        "name": HOSTILE,
        "command": command,
        "gpu": "h100",
        "matrix": {"MY_TOKEN": "matrix-secret"},
    }
    Path("x.yaml").write_text(yaml.safe_dump({"launches": [entry]}))
    return lambda output_format: cli("gate", "x.yaml", "--format", output_format).out


@pytest.mark.parametrize("output_format", ["table", "json", "jsonl", "markdown", "junit", "github"])
def test_no_format_shows_a_secret_or_an_escape(hostile, output_format):
    out = hostile(output_format)
    assert "--tensor-parallel-size" in out
    assert [
        s for s in ("hf_environment", "flag-secret", "hf_flag", "matrix-secret", "\x1b") if s in out
    ] == []


def test_text_stays_text(hostile):
    assert (
        ElementTree.fromstring(hostile("junit"))
        .find(".//testcase")
        .get("name")
        .startswith(HOSTILE[:-5])
    )
    assert "<b>" not in hostile("markdown")
    annotation = hostile("github").splitlines()[0]
    assert annotation.startswith("::error file=x.yaml,line=2,title=")
    assert "%250A" in annotation


def test_snapshots_of_a_gate_file_give_the_same_verdicts(cli):
    before = cli("gate", "--json").json
    for model in (KIMI, QWEN):
        Path(model).parent.mkdir()
        shutil.move(f"vramfit-snapshots/{snapshot_file(model).name}", model)
    assert cli("snapshot").code == 0
    for model in (KIMI, QWEN):
        Path(model).unlink()
    assert cli("gate", "--json").json == before
    assert max(path.stat().st_size for path in Path("vramfit-snapshots").iterdir()) < 100_000


def test_a_snapshot_does_not_replace_another_file(cli):
    ran = cli("snapshot", snapshot_file(QWEN).parent.parent / "models" / QWEN, "-o", "vramfit.yaml")
    assert (ran.code, Path("vramfit.yaml").read_text()) == (
        2,
        (EXAMPLE / "vramfit.yaml").read_text(),
    )


def test_a_snapshot_from_a_later_release(cli):
    Path("s.json").write_text('{"vramfit_snapshot": 2}')
    assert "Upgrade vramfit" in cli("check", "s.json", "--gpu", "h100").text


@pytest.mark.parametrize("output_format", ["table", "json", "jsonl", "markdown", "junit", "github"])
def test_the_notes_of_a_launch_that_fits_show_in_every_format(cli, output_format):
    Path("x.sh").write_text(f"vllm serve {QWEN}")
    ran = cli("gate", "x.sh", "--gpu", "h100", "--format", output_format)
    assert (ran.code, "read from its snapshot" in ran.text) == (0, True)


def test_servers_that_collide_get_shares_with_which_all_start(cli):
    lines = [f"vllm serve {QWEN} --max-model-len {length} &" for length in (40960, 4096, 4096)]
    launches = gate_of(cli, "\n".join(lines), name="x.sh")[1]
    assert [one["verdict"] for one in launches] == ["fits", "fails", "fails"]
    assert "on line 3" in launches[1]["advice"][0]
    fixed = "\n".join(one["fixes"][0]["command"] + " &" for one in launches)
    assert gate_of(cli, fixed, name="x.sh")[0] == 0


def test_compose_services_start_after_those_that_they_depend_on(cli):
    service = {"image": "vllm/vllm-openai:v0.36.0", "command": QWEN, "gpus": "all"}
    services = {"late": service | {"depends_on": ["early"]}, "early": service}
    launches = gate_of(cli, yaml.safe_dump({"services": services}, sort_keys=False))[1]
    assert [one["verdict"] for one in sorted(launches, key=lambda one: one["line"])] == [
        "fails",
        "fits",
    ]
    apart = {name: service | {"profiles": [name]} for name in "ab"}
    assert gate_of(cli, json.dumps({"services": apart}))[0] == 0


def test_a_long_report_groups_by_cause_within_githubs_limits(cli):
    same = [f"vllm serve {QWEN} --max-model-len {50_000 + n}" for n in range(30)]
    different = [f"vllm serve {QWEN} --no-such-{letter}" for letter in "abcdefghijkl"]
    Path("x.sh").write_text("\n".join(same + different))
    annotations = cli("gate", "x.sh", "--gpu", "h100", "--format", "github").out
    assert annotations.count("::error ") == 10
    assert "29 more with this cause" in annotations
    assert "4 more launches" in annotations
    assert cli("gate", "x.sh", "--gpu", "h100").out.count("Fails") == 1


def test_pythons_entry_point_has_its_own_batch(cli):
    (launch,) = gate_of(cli, f"from vllm import LLM\nLLM('{QWEN}')", name="x.py")[1]
    assert launch["settings"]["max_num_batched_tokens"] == 16384


@pytest.mark.parametrize(("device", "verdict"), [(0, "fails"), (1, "fits")])
def test_a_device_picks_among_unequal_cards(cli, device, verdict):
    text = f"CUDA_VISIBLE_DEVICES={device} vllm serve {QWEN}"
    assert gate_of(cli, text, "--gpu", "t4,h100", name="x.sh")[1][0]["verdict"] == verdict
