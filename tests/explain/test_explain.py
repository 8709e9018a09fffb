import contextlib
import io
import json
import tracemalloc
from pathlib import Path

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st
from launches import MODELS, judges_pool, verdict_of
from sample_logs import (
    DUMP,
    LOADED,
    LOGS,
    MANGLINGS,
    OOM,
    READY,
    STARTED,
    TOO_LONG,
    error,
    explain,
    log,
)
from support import LLAMA

import vramfit
from vramfit import InputError
from vramfit.engines.logs import filtering
from vramfit.engines.vllm.logs import observation, scan


@pytest.fixture(autouse=True)
def models(isolated, in_models):
    pass


@pytest.mark.parametrize("mangling", MANGLINGS)
@pytest.mark.parametrize("outcome", LOGS)
def test_logs_as_people_paste_them(outcome, mangling):
    found = explain(MANGLINGS[mangling](LOGS[outcome]))
    assert found.observed.outcome == outcome
    assert found == explain(LOGS[outcome])


@pytest.mark.parametrize("outcome", sorted(LOGS.keys() - {"starts", "serving"}))
def test_only_the_last_error(outcome):
    found = explain(LOGS[outcome][LOGS[outcome].index("Traceback") :])
    assert (found.observed.outcome, found.verdict, found.fixes) == (outcome, "fails", [])
    assert "pass --model MODEL" in found.notes[0]


@pytest.mark.parametrize("chunk_bytes", [1, 100, 5000])
def test_where_the_chunks_end_does_not_matter(monkeypatch, chunk_bytes):
    text = MANGLINGS["colour"](
        LOGS["load"] + "." * 30000 + LOGS["kv_cache"] + "." * (chunk_bytes > 1) * 30000
    )
    whole = explain(text)
    monkeypatch.setattr(observation, "_LONGEST_PASTE_BYTES", 0)
    monkeypatch.setattr(filtering, "BLOCK_BYTES", chunk_bytes * 37)
    monkeypatch.setattr(scan, "CHUNK_BYTES", chunk_bytes * 37)
    assert explain(text) == whole


def test_fixes_are_anchored_on_the_logged_pool():
    found = explain(LOGS["kv_cache"])
    assert "the log is believed" in found.notes[0]
    lengths = [int(fix.args[1]) for fix in found.fixes if fix.args[::2] == ["--max-model-len"]]
    assert lengths == [4096]


def test_a_provisional_pool_is_only_a_ceiling():
    early = log("0.36.0", LOADED, "Available KV cache memory: 5.97 GiB")
    failed = explain(early + error("check", TOO_LONG.replace("0.6", "5.97")))
    assert (failed.observed.kv_available_gib, failed.observed.provisional_kv_gib) == (None, 5.97)
    assert failed.kv_cache.available_bytes < 5.5 * 2**30
    assert (
        explain(
            early + "Extended KV cache to 9 blocks (3.3 GiB).\n" + READY
        ).observed.kv_available_gib
        == 3.3
    )


def test_the_usual_bad_advice_is_corrected():
    assert (
        explain(LOGS["load"])
        .advice[0]
        .startswith("Lowering --gpu-memory-utilization does not help")
    )


def test_flags_that_are_not_literals_do_not_hide_the_others():
    args = (
        "'compilation_config': CompilationConfig(mode=<Mode.X: 3>, cudagraph_capture_sizes=[1, "
        "2]), 'max_num_seqs': 7, 'enable_prefix_caching': False"
    )
    found = explain(log("0.30.0", READY, args=args))
    assert found.launch.args == [
        "--compilation-config",
        '{"cudagraph_capture_sizes": [1, 2]}',
        "--max-num-seqs",
        "7",
        "--no-enable-prefix-caching",
    ]


def test_what_is_not_a_memory_failure_is_not_diagnosed():
    with pytest.raises(InputError, match="no vLLM startup"):
        explain(f"epoch 1\n{OOM}")
    crashed = explain(
        log("0.30.0", error("load_model", "ModuleNotFoundError: No module named 'x'"))
    )
    assert (crashed.observed.outcome, crashed.verdict, crashed.fixes) == (
        "other_error",
        "unknown",
        [],
    )
    assert "not about GPU memory (ModuleNotFoundError)" in crashed.problem.message
    assert explain(log("0.30.0", LOADED)).observed.outcome == "incomplete"


@pytest.mark.parametrize("model", ["/home/ann/my models/llama", str(MODELS / LLAMA)])
def test_the_json_can_be_shared(cli, tmp_path, model):
    private = (
        "'host': 'node-7.corp', 'api_key': ['sk-secret'], 'hf_token': 'hf_secret', "
        "'download_dir': '/data/ann'"
    )
    (tmp_path / "x.log").write_text(
        log("0.30.0", LOADED, error("check", TOO_LONG), args=private, model=model)
    )
    ran = cli("explain", tmp_path / "x.log", "--json", "--gpu", "h100")
    assert (ran.code, ran.json["observed"]["weights_gib"]) == (1, 14.99)
    assert [
        s
        for s in ("node-7", "secret", "ann", "my models", "fixtures")
        if s in json.dumps(ran.json).replace("cannot", "")
    ] == []
    jsonschema.validate(ran.json, cli("schema", "explain").json)


def test_a_started_launch_shows_where_the_memory_went(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(STARTED.encode())))
    ran = cli("explain", "-", "--gpu", "h100")
    assert ran.code == 0
    assert "weights 14.99" in ran.text
    assert "KV pool, GiB 58.11 58." in ran.text


def test_memory_does_not_grow_with_the_log(tmp_path):
    Path(tmp_path / "x.log").write_text(STARTED + "DEBUG nothing of note here\n" * 1_500_000)
    tracemalloc.start()
    found = vramfit.explain_log(tmp_path / "x.log")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found.observed.outcome == "starts"
    assert peak < 16 * 2**20


def test_the_trial_capture_is_not_reported_as_the_graphs():
    trial, real = (f"Graph capturing finished in 9 secs, took {gib} GiB" for gib in (0.47, 0.24))
    text = log("0.30.0", LOADED, trial, "Available KV cache memory: 58.11 GiB", real, READY)
    assert vramfit.explain_log(io.BytesIO(text.encode())).observed.cudagraph_gib == 0.24


@pytest.mark.parametrize("outcome", LOGS)
def test_an_exported_launch_works_as_a_fixture(cli, tmp_path, outcome):
    (tmp_path / "x.log").write_text(LOGS[outcome])
    document = cli("explain", tmp_path / "x.log", "--json", "--gpu", "h100").json
    line = {"id": "x", **document["launch"], "observed": document["observed"]}
    verdict = verdict_of(line)
    predicted = "starts" if verdict.starts else verdict.problem.phase
    assert predicted == document["predicted"]["outcome"]
    assert judges_pool(line) == ("kv_available_gib" in document["observed"])


@pytest.mark.parametrize("whole", [True, False])
def test_running_out_under_load(whole):
    crash = DUMP + error("execute_model", f"{OOM} 274.00 MiB is free.")
    found = explain(f"{STARTED}Application startup complete.\n{crash}" if whole else crash)
    assert (found.verdict, found.starts, found.problem.phase) == ("fails", True, "serving")
    assert "At least 0.50 GiB more headroom" in found.problem.message
    flag, share = found.fixes[0].args
    assert flag == "--gpu-memory-utilization"
    assert float(share) <= found.settings.gpu_memory_utilization - 0.01


def test_a_requests_text_is_not_a_crash():
    text = f"{STARTED}Application startup complete.\nprompt: 'why am I out of memory'"
    assert explain(text).observed.outcome == "starts"


def test_a_crash_loop_that_is_cut_off():
    found = explain(LOGS["kv_cache"] + log("0.30.0", LOADED))
    assert found.observed.outcome == "kv_cache"


@pytest.mark.parametrize(
    "command",
    [
        f"$ vllm serve {LLAMA} \\\n  --max-model-len 32768 \\\n  --api-key sk-private 2>&1 | tee x",
        f"I ran `vllm serve {LLAMA} --max-model-len 32768` and vllm serve crashes.",
        f"vllm serve {LLAMA}\n    --no-such-flag 3\n    --max-model-len 32768",
        f"vllm serve {LLAMA} --chat-template '{{\n}}' --max-model-len 32768",
        f"docker run --gpus all -e HF_TOKEN=sk-private vllm/vllm-openai:v0.30.0 {LLAMA} "
        "--max-model-len 32768",
        f"python3 -m vllm.entrypoints.openai.api_server --model {LLAMA} --max-model-len 32768",
        f"vllm serve {LLAMA} works.\nBut not:\nvllm serve {LLAMA} --max-model-len 32768 on my box",
    ],
)
def test_a_command_above_its_error(command):
    found = explain(f"{command}\n\n{OOM}")
    assert (found.launch.model, found.launch.args) == (LLAMA, ["--max-model-len", "32768"])
    assert (found.verdict, found.settings.max_model_len) == ("fails", 32768)
    assert "sk-private" not in repr(found)


def test_the_layout_and_loader_from_prefixes_and_frames():
    frames = "".join(f"(Worker_PP1_TP{n} pid=9) with instanttensor.safe_open(\n" for n in (0, 2))
    found = explain(f"{frames}cudaMalloc -> 2:out of memory", f"--model {LLAMA}", vllm="0.30.0")
    assert (found.settings.tensor_parallel_size, found.settings.pipeline_parallel_size) == (4, 2)
    assert found.observed.outcome == "load"
    assert "instanttensor" in found.problem.message


def test_the_release_and_card_from_collect_env():
    env = "GPU 0: NVIDIA L40S\nGPU 1: NVIDIA L40S\nvLLM Version                 : 0.25.1\n"
    found = explain(env + TOO_LONG, f"--model {LLAMA}", gpu=None)
    assert (found.launch.vllm, found.launch.gpu) == ("0.25.1", "NVIDIA L40S")


@pytest.mark.parametrize(("card", "used"), [("h100", None), ("h100", "2GiB"), ("gb10", None)])
def test_the_logged_free_memory_wins(card, used):
    found = explain(LOGS["free_memory"], gpu=card, gpu_used=used)
    assert "60.33 GiB" in found.problem.message
    assert float(found.fixes[0].args[1]) * 79.19 < 60.33


def test_the_logged_need_wins():
    found = explain(LOGS["kv_cache"].replace("(1.0 GiB", "(1.1 GiB"))
    assert "needs 1.10 GiB" in found.problem.message
    assert round(found.kv_cache.needed_bytes / 2**30, 2) == 1.1


def test_the_logged_graph_estimate_wins():
    text = LOGS["warmup"].replace(LOADED, f"{LOADED}\nEstimated CUDA graph memory: 9.00 GiB total")
    found = explain(text)
    assert "9.00 GiB" in found.problem.message
    assert float(found.fixes[0].args[1]) < 0.9


@pytest.mark.parametrize(
    ("version", "note"),
    [
        ("0.11.0", "older than 0.19"),
        ("0.1.dev9+gabc", "built from source"),
        ("0.30.1rc1.dev4+gabc", "nightly build"),
    ],
)
def test_other_builds_are_named_and_get_fixes(version, note):
    found = explain(LOGS["kv_cache"].replace("0.30.0", version))
    assert note in " ".join(found.notes)
    assert (found.vllm_version, found.fixes[0].command[:10]) == (version, "vllm serve")
    assert all(
        fix.kv_tokens < 2 * 4912 + 100
        for fix in found.fixes
        if "fp8" in fix.args[:2] and "--kv-cache-dtype" in fix.args
    )


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("device_config=cpu,", "CPU"),
        ("HIP out of memory.", "AMD"),
        ("detected platform rocm.", "AMD"),
    ],
)
def test_other_platforms_are_named(line, named):
    found = explain(f"{LOGS['kv_cache']}\n{line}")
    assert (found.verdict, found.fixes) == ("unknown", [])
    assert named in found.problem.message


@given(
    st.lists(st.sampled_from("".join(LOGS.values()).splitlines()), max_size=12), st.integers(0, 400)
)
def test_any_excerpt_is_explained_or_refused(lines, cut):
    with contextlib.suppress(InputError):
        found = explain("\n".join(lines)[cut:])
        assert (found.verdict == "fits") == (found.observed.outcome == "starts")


def test_an_old_releases_count_of_tokens_anchors_the_fixes():
    too_long = (
        "ValueError: The model's max seq len (8192) is larger than the maximum number of tokens "
        "that can be stored in KV cache (6000)."
    )
    lengths = [fix.args for fix in explain(log("0.6.3", too_long, args="")).fixes]
    assert ["--max-model-len", "5120"] in lengths


def test_a_log_without_its_release_gets_fixes():
    text = LOGS["free_memory"][LOGS["free_memory"].index("ValueError") :]
    assert explain(text, f"--model {LLAMA}").fixes[0].args[0] == "--gpu-memory-utilization"


def test_an_alias_says_what_a_logged_path_holds():
    text = LOGS["kv_cache"].replace(LLAMA, "/models/chat")
    assert explain(text).fixes == []
    assert explain(text, aliases={"/models/chat": LLAMA}).fixes
