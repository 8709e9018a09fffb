import dataclasses
import io
import re
from pathlib import Path

import jsonschema
import pytest
from launches import MODELS
from support import EXAMPLE, KIMI, QWEN, check

import vramfit
from vramfit import InputError, result


def test_only_fits_is_true():
    assert check(QWEN)
    assert not check(QWEN, gpu="t4")
    assert not check(QWEN, vllm="9.0.0")
    assert not vramfit.fit(MODELS / KIMI, gpus=["2xt4"], env={})


@pytest.mark.parametrize(
    "wrong",
    [
        {"model": 3}, {"args": None}, {"args": {"tp": 2}}, {"args": [None]}, {"args": b"-tp 2"},
        {"gpu": 4090}, {"gpu": [4090]}, {"gpu_total": 79.18}, {"gpu_used": True}, {"vllm": 0.3},
        {"env": {"A": 1}}, {"env": ["A"]}, {"min_concurrency": "8"}, {"min_kv_tokens": 1.5},
        {"request_len": "4k"}, {"assume_quantization": 4}, {"snapshots": 1}, {"progress": True},
    ],
)  # fmt: skip
def test_arguments_of_the_wrong_type(wrong):
    with pytest.raises(InputError, match=f"`{next(iter(wrong))}`"):
        vramfit.check(**{"model": MODELS / QWEN, "gpu": "h100", **wrong})


@pytest.mark.parametrize(
    "call",
    [
        lambda: vramfit.fit(MODELS / QWEN, gpus=3),
        lambda: vramfit.explain_log(io.StringIO("text")),
        lambda: vramfit.explain_log(b"bytes"),
        lambda: vramfit.snapshot(None),
        lambda: vramfit.snapshot(MODELS / QWEN, 3),
    ],
)
def test_the_other_functions_check_their_arguments(call):
    with pytest.raises(InputError, match="`"):
        call()


def test_every_result_type_is_exported():
    records = {name for name, kind in vars(result).items() if dataclasses.is_dataclass(kind)}
    assert records - set(vramfit.__all__) == {"ErrorDocument"}
    assert all(getattr(vramfit, name) for name in vramfit.__all__)


def test_schemas_cover_errors_and_the_gate(cli, monkeypatch):
    error = cli("check", "--no-such-flag", "--json").json
    for name in ("check", "fit", "explain", "gate-report", "error"):
        jsonschema.validate(error, cli("schema", name).json)
    Path("broken.sh").write_text("vllm serve ./missing")
    reports = [cli("gate", "broken.sh", "--gpu", "h100", "--json").json]
    monkeypatch.chdir(EXAMPLE)
    reports.append(cli("gate", "--json").json)
    schema = cli("schema", "gate-report").json
    members = {*schema["$defs"]["GateVerdict"]["properties"], "error"}
    for report in reports:
        jsonschema.validate(report, schema)
        assert all(members.issuperset(launch) for launch in report["launches"])


@pytest.mark.parametrize(
    "command", ["check", "fit", "run", "gate", "snapshot", "explain", "schema"]
)
def test_help_has_examples_and_no_python_types(cli, command):
    text = cli(command, "--help").out
    assert f"Examples:\n    vramfit {command} " in text
    assert not re.search("<(bool|list|str)", text)


@pytest.mark.parametrize(
    "words",
    [
        f"check {KIMI} --gpu h100 --tp 8",
        "check google/gemma-3-27b-it --gpu h100 --dp 2 --request-len 4k",
        f"fit {QWEN} --min-concurrency 2000",
    ],
)
def test_nothing_but_commands_passes_60_columns(cli, in_models, monkeypatch, words):
    monkeypatch.setenv("COLUMNS", "60")
    out = cli(*words.split()).out
    assert [line for line in out.splitlines() if len(line) > 60 and "vllm serve" not in line] == []
    assert not re.search(r"\d\n *(GiB|tokens)", out)


def test_tight_does_not_read_as_a_failure(cli, in_models):
    needed = check(QWEN).capacity.requests - 0.01
    ran = cli("check", QWEN, "--gpu", "h100", "--min-concurrency", needed)
    assert ran.text.startswith("TIGHT: It will probably start")
