"""The five reports that vramfit exists for, through the command line."""

import pytest
from launches import load
from support import snapshot_file

from vramfit.units import GIB

CASES = {launch["id"]: launch for launch in load("founding")}


@pytest.fixture
def run(cli, in_models, monkeypatch):
    def run(name, *more, model=None):
        launch = CASES[name]
        for variable, value in launch.get("env", {}).items():
            monkeypatch.setenv(variable, value)
        card = ["--gpu", launch["gpu"], "--gpu-total", f"{launch['cuda_total_gib']}GiB"]
        return cli(
            "check",
            model or launch["model"],
            "--vllm",
            launch["vllm"],
            *card,
            *launch["args"],
            *more,
        )

    return run


def fix_flags(ran):
    return [fix["args"] for fix in ran.json["fixes"]]


@pytest.mark.parametrize("name", CASES)
def test_outcome_and_phase(run, name):
    ran, outcome = run(name, "--json"), CASES[name]["observed"]["outcome"]
    expected = "fits" if outcome == "starts" else "tight" if name == "draft-staging" else "fails"
    assert (ran.json["verdict"], ran.code) == (
        expected,
        {"fits": 0, "fails": 1, "tight": 3}[expected],
    )
    if outcome not in ("starts", "fails"):
        assert ran.json["problem"]["phase"] == outcome


@pytest.mark.parametrize("model", [None, snapshot_file("moonshotai/Kimi-K2.5")])
def test_kimi_need_pool_and_length(run, model):
    ran = run("kimi-full-context", "--json", model=model)
    assert round(ran.json["kv_cache"]["needed_bytes"] / GIB, 2) == 8.58
    assert abs(ran.json["kv_cache"]["available_bytes"] / GIB - 0.9) < 0.5
    first, *others = ran.json["fixes"]
    assert (first["args"][0], first["max_model_len"]) == ("--decode-context-parallel-size", 262144)
    assert any(16000 <= fix["max_model_len"] < 262144 for fix in others)


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        (
            "kimi-full-context",
            ["262,144 tokens (the default", "8.58 GiB", "TP does not divide an MLA cache"],
        ),
        (
            "gemma-nvfp4-too-big",
            ["(attention, embeddings and vision) is still BF16", "No utilization, length"],
        ),
        (
            "nemotron-with-mtp",
            [
                "without chunked prefill",
                "32,763 tokens through a top-22 MoE",
                "BF16 MTP layer adds 5.48",
            ],
        ),
        (
            "turing-dense",
            [
                "The weights take 14.25 GiB",
                "FP16, which is the same size",
                "INT4",
                "--cpu-offload-gb",
            ],
        ),
        ("turing-moe-offload", ["even after 8.00 GiB is offloaded"]),
        ("turing-mxfp4", ["MXFP4 weights need sm_80", "No flag helps"]),
        (
            "draft-staging",
            ["raw cudaMalloc", "MAX_FREE_MEM_USAGE does not lower", "draft_load_config"],
        ),
    ],
)
def test_the_report_gives_the_true_cause(run, name, phrases):
    text = run(name).text
    assert [phrase for phrase in phrases if phrase not in text] == []


def test_nemotron_is_told_to_chunk(run):
    assert fix_flags(run("nemotron-with-mtp", "--json"))[0] == ["--enable-chunked-prefill"]


def test_gemma_is_not_promised_that_length_or_utilization_will_do(run):
    offered = [
        {w for w in args if w.startswith("--")}
        for args in fix_flags(run("gemma-nvfp4-too-big", "--json"))
    ]
    assert offered
    assert all(flags - {"--max-model-len", "--gpu-memory-utilization"} for flags in offered)


@pytest.mark.parametrize("name", CASES)
def test_the_report_fits_a_screen(run, name):
    lines = run(name).out.splitlines()
    assert sum(max(-(-len(line) // 80), 1) for line in lines) <= 45
    assert all(len(line) <= 80 or "vllm serve" in line or line.startswith("Fix") for line in lines)
