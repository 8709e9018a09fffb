import io
import json
import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from launches import MODELS, load
from support import GPT_OSS, HYBRID, LLAMA, MOE, QWEN, SPARSE, item

import vramfit
from vramfit.discovery.place import Place
from vramfit.engines.sglang.engine import Sglang
from vramfit.engines.sglang.pools import running_requests
from vramfit.engines.sglang.releases import KNOWN
from vramfit.engines.sglang.startup import Startup
from vramfit.files import package_data
from vramfit.library import Library
from vramfit.request import Options, find_cards, make_case

GIB = 2**30
LIBRARY = Library(Place((MODELS,)))
ARITHMETIC = load("sglang-arithmetic")
REPORTED = load("sglang-reported")


def check(model, args="", gpu="h100", sglang="1.0.1", **options):
    return vramfit.check(MODELS / model, args, gpu=gpu, sglang=sglang, **{"env": {}, **options})


def options_of(launch):
    sizes = {"gpu_total": launch.get("cuda_total_gib"), "gpu_used": launch.get("others_use_gib")}
    return {"gpu": launch["gpu"]} | {name: f"{x}GiB" for name, x in sizes.items() if x}


def startup_of(launch):
    engine, options = Sglang(), Options(**options_of(launch))
    invocation = engine.invocation([launch["model"], *launch["args"]], {})
    parsed = engine.parse(invocation, engine.release(launch["release"]))
    return Startup(make_case(parsed, find_cards(options, parsed, {}), options, LIBRARY))


def by_id(launches):
    return pytest.mark.parametrize("launch", launches, ids=[one["id"] for one in launches])


@by_id([one for one in ARITHMETIC if "refused" not in one])
def test_settings_and_tokens_are_sglangs_own(launch):
    startup, theirs = startup_of(launch), dict(launch["settings"])
    ours, fraction = vars(Sglang().settings(startup)), theirs.pop("mem_fraction_static")
    assert {name: ours[name] for name in theirs} == theirs
    assert ours["mem_fraction_static"] == pytest.approx(fraction, abs=0.0015)
    readings = launch["free_before_load_bytes"], launch["free_after_load_bytes"]
    # DeepSeek V4's pools are within 0.4%, and every other is within a page.
    slack = 0.004 * launch["max_total_num_tokens"] if "V4" in launch["model"] else ours["page_size"]
    _, states, tokens = startup.sized(*readings, fraction)
    assert abs(tokens - launch["max_total_num_tokens"]) <= slack
    assert running_requests(startup.plan, tokens, states) == launch["max_running_requests"]


@by_id([one for one in ARITHMETIC if "refused" in one])
def test_what_sglang_refuses_does_not_fit(launch, monkeypatch):
    monkeypatch.chdir(MODELS)
    try:
        verdict = check(
            launch["model"], launch["args"], sglang=launch["release"], **options_of(launch)
        )
    except vramfit.InputError as error:
        assert launch["args"][-1] in error.message or launch["args"][-2] in error.message
    else:
        assert verdict.verdict in ("fails", "tight")


@by_id([one for one in REPORTED if one["args_complete"]])
def test_real_launches(launch):
    verdict = check(launch["model"], launch["args"], sglang=launch["release"], **options_of(launch))
    seen = launch["observed"]
    assert verdict.verdict in ("tight", "fits" if seen["outcome"] == "starts" else "fails")
    if "weights_gib" in seen:
        assert verdict.ranks[0].weights_bytes / GIB == pytest.approx(seen["weights_gib"], rel=0.025)


@pytest.mark.parametrize("table", ["flags", "variables"])
def test_everything_is_classed(table):
    assert b"unclassed" not in package_data(f"{table}.json", "vramfit.engines.sglang")


@pytest.mark.parametrize(
    ("args", "env", "named"),
    [
        ("--enable-lora", {}, "--enable-lora"),
        ("--dcp-size 2", {}, "--dcp-size"),
        ("--kv-cache-dtype nvfp4", {}, "nvfp4"),
        ("--speculative-algorithm NGRAM", {}, "NGRAM"),
        ("--load-format gguf", {}, "--load-format"),
        ("", {"SGLANG_ENABLE_POST_CAPTURE_KV_SIZING": "1"}, "POST_CAPTURE"),
        ("""--json-model-override-args '{"architectures": ["Foo"]}'""", {}, "does not register"),
    ],
)
def test_what_is_not_modelled_is_unknown(args, env, named):
    verdict = check(QWEN, args, env=env)
    assert (verdict.verdict, named in verdict.problem.message) == ("unknown", True)


def test_a_newer_release_is_unknown():
    assert check(QWEN, "--new-flag", sglang="1.1.0").verdict == "unknown"


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--max-model-len 4096", "no flag --max-model-len"),
        ("--tp_size 2", "no flag"),
        ("--kv-cache-dtype fp8", "has no value"),
        ("--tp-size 0", "must be positive"),
        ("--mem-fraction-static nan", "must be a number"),
        ("--disable-radix-cache true", "takes no value"),
        ("--cuda-graph-max-bs 8", "it is in 0.5.9 to 0.5.19"),
        ("--json-model-override-args [", "JSON object"),
    ],
)
def test_flags_are_read_as_argparse_does(args, message):
    with pytest.raises(vramfit.InputError, match=message):
        check(QWEN, args)


def test_the_command_wins_over_its_config_file():
    Path("c.yaml").write_text("tp-size: 2\ncontext-length: 8Ki\ndisable-radix-cache: false")
    found = check(QWEN, "--config c.yaml --tp 4").settings
    assert (found.tp_size, found.context_length) == (4, 8192)


def test_the_fraction_fails_both_ways():
    low, high = check(QWEN).fraction_window
    verdicts = [check(QWEN, f"--mem-fraction-static {x}") for x in (0.1, low, high, 0.999)]
    assert [one.verdict for one in verdicts] == ["fails", "fits", "fits", "fails"]
    assert (verdicts[0].problem.phase, verdicts[3].problem.phase) == ("kv_cache", "warmup")


def test_a_server_that_dies_on_its_first_prefill_does_not_fit():
    flags = "--mem-fraction-static 0.96 --chunked-prefill-size 65536 --disable-prefill-cuda-graph"
    verdict = check(LLAMA, f"{flags} --max-running-requests 8")
    assert (verdict.verdict, verdict.starts, verdict.problem.phase) == ("fails", True, "serving")


def test_a_short_pool_gives_the_longest_request(cli):
    ran = cli(
        "check", MODELS / QWEN, "--sglang", "0.5.22", "--gpu", "l4", "--mem-fraction-static", "0.8"
    )
    assert (ran.code, "The longest request that it can serve is" in " ".join(ran.text.split())) == (
        0,
        True,
    )


def test_a_busy_rank_is_refused():
    verdict = check(QWEN, "--tp 2", gpu="2xh100", gpu_used=["0GiB", "20GiB"])
    assert verdict.problem.phase == "free_memory"


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from([QWEN, LLAMA, MOE, HYBRID, GPT_OSS]),
    st.sampled_from(["l4", "5090", "h100", "b200"]),
    st.sampled_from(KNOWN),
    st.sampled_from(
        [
            "",
            "--mem-fraction-static 0.3",
            "--mem-fraction-static 0.99",
            "--tp 3",
            "--context-length 9999999",
        ]
    ),
)
def test_every_fix_fits_as_it_is_printed(model, gpu, release, args):
    verdict = check(model, args, gpu, release)
    assert verdict.verdict in ("fits", "unknown") or verdict.fixes or verdict.advice
    for fix in verdict.fixes:
        assert vramfit.check(args=shlex.split(fix.command), gpu=gpu, sglang=release, env={})


def test_the_engine_follows_from_the_command_or_the_image():
    line = f"python3 -m sglang.launch_server --model-path {MODELS / QWEN} --api-key madeUpSecret123"
    verdict = vramfit.check(
        args=f"docker run lmsysorg/sglang:v0.5.16-cu130 {line} --tp 3", gpu="h100"
    )
    assert (verdict.engine, verdict.sglang_version, verdict.vllm_version) == (
        "sglang",
        "0.5.16",
        None,
    )
    assert verdict.fixes and "madeUpSecret123" not in repr(verdict)
    with pytest.raises(vramfit.InputError, match="is SGLang's"):
        vramfit.check(args=line, gpu="h100", vllm="0.30.0")


def test_fit_finds_the_cards_and_the_fraction():
    (placement,) = vramfit.fit(MODELS / LLAMA, gpus=["l4"], sglang="1.0.1").gpus
    assert (placement.cards, placement.args[-2]) == (1, "--mem-fraction-static")


def test_the_gate_takes_scripts_and_recipes_and_names_other_engines(cli):
    model = str(MODELS / QWEN)
    Path("a.sh").write_text(f"sglang serve {model} --port $P\ntrtllm-serve m\nvllm serve {model}")
    recipe = {
        "base": {
            "model": {"path": model, "container": "lmsysorg/sglang:v0.5.16"},
            "backend": {"sglang_config": {"decode": {"tp_size": 1, "dyn-tool-call-parser": "x"}}},
        },
        "zip_override_wide": {"backend": {"sglang_config": {"decode": {"tp_size": [2, 4]}}}},
    }
    Path("r.yaml").write_text(json.dumps(recipe))
    launches = cli("gate", "a.sh", "r.yaml", "--gpu", "h100", "--json").json["launches"]
    assert [(one["engine"], one["verdict"]) for one in launches[::2]] == [
        ("sglang", "fits"),
        ("vllm", "fits"),
        ("sglang", "fits"),
    ]
    assert "TensorRT-LLM" in launches[1]["problem"]["message"]
    assert [one["settings"]["tp_size"] for one in launches[3:]] == [2, 4]


START = (
    f"[10:00] server_args=ServerArgs(model_path='{MODELS / QWEN}', tp_size=1, port=1, "
    "mem_fraction_static=FRACTION, kv_cache_dtype='auto', max_running_requests=None)\n"
    "[10:00] Load weight begin. avail mem=21.69 GB\n"
)
LOADED = "Load weight end. type=Qwen3ForCausalLM, avail mem=6.41 GB, mem usage=15.28 GB.\n"
STARTED = "max_total_num_tokens=22939, available_gpu_mem=1.20 GB\nThe server is fired up\n"
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 0.50 GiB.\n"


@pytest.mark.parametrize(
    ("fraction", "rest", "outcome"),
    [
        (0.85, OOM, "load"),
        (0.6, LOADED + "RuntimeError: Not enough memory. Please try to increase", "kv_cache"),
        (0.85, LOADED + "Capture cuda graph begin.\n" + OOM, "warmup"),
        (0.85, LOADED + STARTED + OOM, "serving"),
        (0.85, LOADED + STARTED, "starts"),
        (0.85, LOADED + "KeyError: 'x'", "other_error"),
    ],
)
def test_logs(fraction, rest, outcome):
    log = io.BytesIO((START.replace("FRACTION", str(fraction)) + rest).encode())
    found = vramfit.explain_log(log, gpu="l4")
    assert (found.engine, found.observed.outcome) == ("sglang", outcome)
    if outcome == "starts":
        assert found.kv_cache.tokens == pytest.approx(22939, rel=0.01)
    if outcome in ("kv_cache", "warmup", "serving"):
        assert found.fixes[0].args[0] == "--mem-fraction-static"
        assert (float(found.fixes[0].args[1]) > fraction) == (outcome == "kv_cache")


def test_a_log_of_unified_memory_names_its_card():
    total = "Reported total GPU memory per device (MiB): [124546], using min: 124546 MiB.\n"
    hint = "Example: sglang serve --model-path <model> [options]\n"
    text = hint + total + START.replace("FRACTION", "0.85") + LOADED + STARTED
    assert "GB10" in vramfit.explain_log(io.BytesIO(text.encode())).launch.gpu


@pytest.mark.parametrize(("release", "priced_bytes"), [("0.5.16", 576), ("0.5.17", 656)])
def test_a_packed_latent_takes_its_stored_size_however_it_is_priced(release, priced_bytes):
    verdict = check(SPARSE, "--tp 8 --kv-cache-dtype fp8_e4m3", "h200", release)
    assert verdict.kv_cache.bytes_per_token == 61 * (priced_bytes + 132)
    assert item(verdict, "kv_cache") == verdict.kv_cache.tokens * 61 * (656 + 132)


@pytest.mark.parametrize(
    ("head_dim", "backend", "page"), [(128, "trtllm_mha", 64), (96, "fa4", 128)]
)
def test_blackwell_picks_its_backend_by_the_heads(head_dim, backend, page):
    found = check(QWEN, ["--json-model-override-args", json.dumps({"head_dim": head_dim})], "b200")
    assert (found.settings.attention_backend, found.settings.page_size) == (backend, page)
