"""No output shows a secret, and a printed fix runs as printed."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from launches import MODELS
from support import QWEN, check

import vramfit
from vramfit.engines.registry import DEFAULT_ENGINE
from vramfit.quoting import quote_shell_word
from vramfit.redaction.redactor import Redactor
from vramfit.report.explanation import shareable_document

SECRET = "madeUp0123456789"
TOO_LONG = f"vllm serve {MODELS / QWEN}"  # for an L4
SGLANG_TOO_LONG = f"python -m sglang.launch_server --model-path {MODELS / QWEN}"
RECORDER = """vllm() { printf '%s\\0' "$A" "$VLLM_API_KEY" "${@:3}"; }\n"""


def bash(text, **env):
    return subprocess.run(
        ["bash", "-c", text],
        env=env | {"PATH": "/usr/bin:/bin", "LC_ALL": "C.UTF-8"},
        capture_output=True,
    )


def first_fix(script):
    Path("x.sh").write_text(script)
    return vramfit.check_files(["x.sh"], gpu="l4").launches[0].result.fixes[0].command


def received(command, **env):
    return bash(RECORDER + command, **env).stdout.decode().split("\0")[:-1]


@pytest.mark.parametrize(
    "script",
    [
        f"{TOO_LONG} --api-key {SECRET}",
        f"{TOO_LONG} --api_key=a --api-key b {SECRET}",
        f"{TOO_LONG} '--api-key {SECRET}'",
        f"{TOO_LONG} --hf-token={SECRET}",
        f"VLLM_API_KEY={SECRET} {TOO_LONG}",
        f"export MY_TOKEN={SECRET}; {TOO_LONG} --max-num-seqs $MY_TOKEN",
        f"export MY_TOKEN={SECRET}; vllm serve /no/$MY_TOKEN/such",
        f"export HTTPS_PROXY=http://ann:{SECRET}@proxy; {TOO_LONG}",
        f"""{TOO_LONG} --model-loader-extra-config '{{"s3_secret_access_key": "{SECRET}"}}'""",
        f"""{TOO_LONG} --default-chat-template-kwargs '{{"a": {{"accessToken": "{SECRET}"}}}}'""",
        f"{TOO_LONG} --model-loader-extra-config.s3_secret_access_key {SECRET}",
        f"{TOO_LONG} --otlp-traces-endpoint https://ann:{SECRET}@host/x",
        f"vllm serve 's3://bucket/model?sig={SECRET}'",
    ],
)
@pytest.mark.parametrize("output_format", ["table", "json"])
def test_no_report_shows_a_secret(cli, script, output_format):
    Path("x.sh").write_text(script)
    ran = cli("gate", "x.sh", "--gpu", "l4", "--format", output_format)
    assert ran.code in (1, 2)
    assert SECRET not in ran.text


def test_a_matrix_label_hides_what_is_passed_as_a_key(cli):
    entry = {"command": f"{TOO_LONG} --api-key $A", "matrix": {"A": ["abc", SECRET]}}
    Path("x.json").write_text(json.dumps({"launches": [entry]}))
    launches = cli("gate", "x.json", "--gpu", "l4", "--json").json["launches"]
    assert [one["name"] for one in launches] == ["A=$A (row 1)", "A=$A (row 2)"]


def test_a_log_hides_a_signed_url(cli):
    Path("x.log").write_text(
        f"vLLM API server version 0.36.0 non-default args: "
        f"{{'model': 's3://u:{SECRET}@b/m?s={SECRET}'}} "
        "No available memory for the cache blocks"
    )
    assert (
        SECRET
        not in cli("explain", "x.log", "--gpu", "l4").text + cli("explain", "x.log", "--json").text
    )


@pytest.mark.parametrize("word", ["settings", "sequences", "kv_cache", "--max-model-len"])
def test_masking_leaves_our_own_text_alone(cli, monkeypatch, word):
    words = "check", MODELS / QWEN, "--gpu", "l4"
    before = cli(*words, "-v").out, cli(*words, "--json").json["problem"]
    monkeypatch.setenv("DB_PASSWORD", word)
    after = cli(*words, "--json").json
    assert after["problem"] == before[1]
    assert after["settings"]["max_model_len"] == 40960
    assert cli(*words, "-v").out == before[0]


@pytest.mark.parametrize(
    "script",
    [
        f"{TOO_LONG} --api-key {SECRET}",
        f"{TOO_LONG} --api-key $KEY",
        f"VLLM_API_KEY=abc {TOO_LONG}",
    ],
)
def test_a_pasted_fix_stops_without_its_key(script):
    command = first_fix(script)
    assert received(command) == received(command, VLLM_API_KEY="", KEY="") == []
    assert "sesame" in received(command, VLLM_API_KEY="sesame", KEY="sesame")


def test_a_pasted_fix_keeps_the_environment_and_json_of_many_lines():
    command = first_fix(
        f"""export A='b $c'\n{TOO_LONG} --hf-overrides '{{\n  "x": 1\n}}' --chat-template 'a\nb'"""
    )
    assert "\n" not in command
    assert received(command, A="b $c", CHAT_TEMPLATE="a\nb")[:6] == [
        "b $c",
        "",
        "--hf-overrides",
        '{"x": 1}',
        "--chat-template",
        "a\nb",
    ]


def test_no_name_in_a_pasted_fix_runs():
    entry = {
        "command": f"{TOO_LONG} --served-model-name {SECRET}",
        "vars": {"TOKEN_$(touch ran)": SECRET, "VLLM_$(touch ran)": "1"},
    }
    Path("x.json").write_text(json.dumps({"launches": [entry]}))
    command = vramfit.check_files(["x.json"], gpu="l4").launches[0].result.fixes[0].command
    bash(command, SECRET="x")
    assert SECRET not in command
    assert not Path("ran").exists()


def test_a_fix_repeats_the_variables_that_decide_it():
    env = {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "EDITOR": "vi"}
    command = check(QWEN, "--max-model-len 900k", env=env).fixes[0].command
    assert command.startswith("VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 vllm serve")


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0")))
def test_bash_reads_a_word_back(text):
    assert bash(f"printf %s {quote_shell_word(text)}").stdout.decode() == text


def run_with_placeholders(command, **env):
    """Run `command` with recorders in place of the engines. Return the arguments they receive."""
    recorders = """vllm() { printf '%s\\0' "$@"; }; python() { printf '%s\\0' "$@"; }\n"""
    return bash(recorders + command, **env).stdout.decode().split("\0")[:-1]


def get_placeholder_names(command):
    return re.findall(r"\$\{(\w+):\?\}", command)


@pytest.mark.parametrize(
    "script",
    [
        f"{TOO_LONG} --api-key first second",
        f"VLLM_API_KEY=first {TOO_LONG} --api-key second",
        f"{TOO_LONG} --host $(hostname) --served-model-name $(cat name)",
        f"{TOO_LONG} --ssl-keyfile ${{PAIR%%:*}} --ssl-certfile ${{PAIR##*:}}",
        f"K=$(first)\nA=$K\nK=$(second)\n{TOO_LONG} --ssl-keyfile $A --ssl-certfile $K",
        f"{TOO_LONG} --ssl-keyfile $SSL_CERTFILE --ssl-certfile second",
        f"""{TOO_LONG} --default-chat-template-kwargs '{{"users": ["first", "second"]}}'""",
        f"{SGLANG_TOO_LONG} --api first --admin second",
    ],
)
def test_different_values_never_share_a_placeholder(script):
    names = get_placeholder_names(first_fix(script))
    assert len(names) == len(set(names)) == 2


def test_flag_that_repeats_a_variable_shares_its_placeholder():
    command = first_fix(f"export MY_KEY={SECRET}\n{TOO_LONG} --api-key $MY_KEY")
    assert get_placeholder_names(command) == ["MY_KEY", "MY_KEY"]


@pytest.mark.parametrize(
    ("program", "flags"),
    [
        (TOO_LONG, "--api-key=<0> --otlp-traces-endpoint <1> --model-loader-extra-config"),
        (SGLANG_TOO_LONG, "--api=<0> --dist-init-addr <1> --preferred-sampling-params"),
    ],
)
def test_fix_reproduces_the_launch_and_stops_without_any_placeholder(program, flags):
    values = ["it's a $key", "10.0.0.7:4317", "https://s3.example/?a=b"]
    args = [re.sub(r"<(\d)>", lambda match: values[int(match[1])], word) for word in flags.split()]
    args.append(json.dumps({"s3_endpoint": values[2], "num_threads": 4}))
    command = first_fix(f"{program} {shlex.join(args)}")
    env = dict(zip(get_placeholder_names(command), values, strict=True))
    received_args = run_with_placeholders(command, **env)
    start = received_args.index(args[0])
    assert received_args[start : start + len(args)] == args
    for name in env:
        assert run_with_placeholders(command, **env | {name: ""}) == []


@pytest.mark.parametrize(
    "launch",
    [
        "CUDA_VISIBLE_DEVICES=0 HF_HOME=/data/hf NCCL_P2P_DISABLE=1 OMP_NUM_THREADS=8 "
        f"VLLM_LOGGING_LEVEL=INFO {TOO_LONG} --host 0.0.0.0 --port 8000 --served-model-name chat "
        "--enable-auto-tool-choice --tool-call-parser hermes --chat-template templates/chat.jinja "
        """--hf-overrides '{"rope_scaling":{"rope_type":"yarn","factor":4.0}}' -O2 """
        """-cc '{"cudagraph_capture_sizes":[1,2]}'""",
        f"SGLANG_MAMBA_SSM_DTYPE=float32 {SGLANG_TOO_LONG} --host 127.0.0.1 --port=30000 --tp 1 "
        "--log-level info --reasoning-parser qwen3",
    ],
)
def test_fix_of_an_ordinary_launch_has_no_placeholder(launch):
    assert first_fix(launch).startswith(launch)


def test_flags_of_a_fix_do_not_repeat_an_unclassified_json_member():
    loader = {"model_loader_extra_config": {"password": SECRET}}
    config = {"model": str(MODELS / "Qwen/Qwen3-0.6B"), "num_speculative_tokens": 3}
    args = ["--speculative-config", json.dumps(config | {"draft_load_config": loader})]
    redacted_args = DEFAULT_ENGINE.redact_args(args, DEFAULT_ENGINE.release(None), Redactor())
    assert SECRET not in redacted_args[1]
    assert json.loads(redacted_args[1]).items() >= config.items()


def test_repeated_json_key_does_not_expose_its_first_value():
    text = f'{{"temperature": "{SECRET}", "temperature": 1}}'
    assert SECRET not in first_fix(f"{TOO_LONG} --override-generation-config '{text}'")


@pytest.mark.parametrize(
    "usage",
    [
        "--port $T",
        "--served-model-name $T",
        "--code-revision $T",
        "--enforce-eager; NCCL_DEBUG=$T",
        "--enforce-eager; VLLM_BATCH_INVARIANT=$T",
    ],
)
@pytest.mark.parametrize("value", [SECRET, f"{SECRET}/a/b"])
def test_credential_is_redacted_under_a_classified_name(cli, usage, value):
    flags, _, assignment = usage.replace("$T", "$AWS_SECRET_ACCESS_KEY").partition(";")
    Path("x.sh").write_text(
        f"export AWS_SECRET_ACCESS_KEY={value}\n{assignment} {TOO_LONG} {flags}"
    )
    assert SECRET not in cli("gate", "x.sh", "--gpu", "l4", "--json").text


@pytest.mark.parametrize(
    "entry",
    [
        {"gpu": "$TOKEN", "matrix": {"TOKEN": SECRET}},
        {"gpu": "l4", "image": f"ann:{SECRET}@registry.example/vllm/vllm-openai:latest"},
    ],
)
def test_gate_setting_does_not_expose_a_credential(cli, entry):
    Path("x.json").write_text(json.dumps({"launches": [entry | {"command": TOO_LONG}]}))
    assert SECRET not in cli("gate", "x.json", "--json").text


@pytest.mark.parametrize(
    "entry", [f"DB_URL: postgres://u:{SECRET}@db?ssl=on", f"{SECRET}==", f"VLLM_API_KEY: {SECRET}="]
)
def test_value_that_became_a_variable_name_is_not_printed(cli, entry):
    service = {"image": "vllm/vllm-openai:v0.36.0", "command": str(MODELS / QWEN)}
    services = {"chat": service | {"environment": [entry]}}
    Path("compose.yaml").write_text(json.dumps({"services": services}))
    result = cli("gate", "compose.yaml", "--gpu", "l4", "--json")
    assert result.code == 1
    assert SECRET.lower() not in result.text.lower()


@pytest.mark.parametrize(
    ("env", "expected"),
    [({"A": "${B}", "C": "${A}"}, {"A=b", "C=a"}), ({"UID": "1"}, {"UID=1"})],
)
def test_assignments_set_each_variable_to_its_own_value(env, expected):
    redactor = Redactor()
    for name in ("A", "B"):
        redactor.add_unresolved_variable(name)
    command = " ".join([*redactor.format_assignments(env), "printenv"])
    assert expected <= set(bash(command, A="a", B="b").stdout.decode().splitlines())


def test_fix_does_not_depend_on_unrelated_variables_of_the_runner(monkeypatch):
    monkeypatch.setenv("GITHUB_REF_NAME", "production")
    assert "chat-production" in first_fix(f"{TOO_LONG} --served-model-name chat-production")


def test_matrix_label_prints_only_values_that_are_classified(cli):
    matrix = {"CONC": 4, "N": 1, "CARD": "h100", "PIN": 123456, "WEBHOOK": SECRET}
    entry = {"command": f"{TOO_LONG} -tp $N", "gpu": "$CARD", "matrix": matrix}
    Path("x.json").write_text(json.dumps({"launches": [entry]}))
    label = cli("gate", "x.json", "--json").json["launches"][0]["name"]
    assert label == "CONC=4 N=1 CARD=h100 PIN=$PIN WEBHOOK=$WEBHOOK (row 1)"


@pytest.mark.parametrize("command", ["check", "gate"])
def test_internal_error_does_not_print_its_message(cli, monkeypatch, command):
    def raise_error(*_args):
        raise KeyError(SECRET)

    monkeypatch.delenv("VRAMFIT_DEBUG")
    monkeypatch.setattr("vramfit.library.build_model", raise_error)
    Path("x.sh").write_text(TOO_LONG)
    result = cli(command, "x.sh" if command == "gate" else MODELS / QWEN, "--gpu", "l4")
    assert "This is a bug in vramfit: KeyError at test_fix_commands.py:" in result.text
    assert SECRET not in result.text


@pytest.mark.parametrize(
    "model",
    [
        "//HOST/share/m",
        "HOST:9000",
        "redis://HOST:6379",
        "s3://ann:pw@HOST/bucket/m?sig=1",
        "HOST:/export/m",
        "HOST:90/m",
    ],
)
@pytest.mark.parametrize("has_alias", [False, True])
def test_json_of_an_sglang_log_has_no_host(cli, model, has_alias):
    host = "10.20.30.40"
    model = model.replace("HOST", host)
    Path("x.log").write_text(
        f"$ SGLANG_HOST_IP={host} python -m sglang.launch_server --model-path '{model}' "
        f"--host {host} --dist-init-addr {host}:5000\n"
        "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static."
    )
    explanation = vramfit.explain_log(
        "x.log", gpu="l4", aliases={model: str(MODELS / QWEN)} if has_alias else {}
    )
    assert bool(explanation.fixes) == has_alias
    assert host not in json.dumps(shareable_document(explanation))
