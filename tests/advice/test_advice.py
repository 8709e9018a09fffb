import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st
from launches import MODELS, REAL, case_of, load
from support import GEMMA, LLAMA, MOE, QWEN, check

import vramfit
from vramfit.advice.advise import advise
from vramfit.advice.verdict import judge
from vramfit.engines.registry import DEFAULT_ENGINE as VLLM
from vramfit.hardware.catalog import catalog

NAMES = sorted(
    f"{path.parent.name}/{path.name}"
    for path in MODELS.glob("*/*")
    if "agle3" not in path.name.lower()
)
GPUS = ("t4", "l4", "rtx-5090", "l40s", "a100-80gb", "h100", "h200", "b200", "gb10")
FLAGS = (
    "-tp 2", "-tp 3", "-tp 8", "-pp 2", "-dp 2", "-ep", "-dcp 2", "--enforce-eager",
    "--dtype bfloat16", "--kv-cache-dtype fp8", "--no-enable-chunked-prefill",
    "--max-model-len 2048", "--max-model-len 100k", "--max-model-len auto",
    "--gpu-memory-utilization 0.5", "--gpu-memory-utilization 0.99", "--enable-lora",
    "--max-num-batched-tokens 32768", "--max-num-seqs 4", "--cpu-offload-gb 2",
    "--kv-cache-memory-bytes 8G", "--load-format instanttensor", "--enable-prefix-caching",
    "-sc.method mtp -sc.num_speculative_tokens 2",
    """-sc '{"method": "ngram", "num_speculative_tokens": 3}'""",
    "-cc.cudagraph_capture_sizes [1,2,512]",
)  # fmt: skip
launches = st.tuples(
    st.sampled_from(NAMES),
    st.lists(st.sampled_from(FLAGS), max_size=4).map(" ".join),
    st.sampled_from(GPUS),
)
releases = st.integers(19, 36).map("0.{}.0".format)


def test_every_fix_for_every_known_launch_fits():
    checked = 0
    for launch in load(*REAL):
        verdict = advise(VLLM, case_of(launch))
        assert verdict.verdict == "fits" or verdict.fixes or verdict.advice, launch["id"]
        for fix in verdict.fixes:
            assert judge(VLLM, case_of(launch, *fix.args, **fix.env))[0].verdict == "fits", (
                launch["id"],
                fix,
            )
            checked += 1
    assert checked > 60


@given(launches, releases, st.sampled_from([None, 4]))
def test_every_fix_fits_appended_and_as_a_command(launch, vllm, needed):
    model, args, gpu = launch
    options = {"gpu": gpu, "vllm": vllm, "min_concurrency": needed}
    verdict = check(model, args, **options)
    assert verdict.verdict in ("fits", "unknown") or verdict.fixes or verdict.advice
    for fix in verdict.fixes:
        assert (
            check(model, [*shlex.split(args), *fix.args], env=fix.env, **options).verdict == "fits"
        )
        again = vramfit.check(args=fix.command, env={}, **options)
        assert again.verdict == "fits"
        assert fix.max_model_len == again.settings.max_model_len
        assert fix.kv_tokens == again.kv_cache.tokens * again.capacity.engines


@given(launches, releases, st.integers(8, 200), st.integers(1, 100))
def test_more_memory_never_turns_fits_into_fails(launch, vllm, total_gib, more_gib):
    model, args, gpu = launch
    args = f"--max-num-batched-tokens 4096 --max-num-seqs 64 {args}"
    less, more = (
        check(model, args, gpu, vllm=vllm, gpu_total=f"{n}GiB").verdict
        for n in (total_gib, total_gib + more_gib)
    )
    assert less != "fits" or more == "fits"


def flags_of(verdict):
    return [" ".join(fix.args) for fix in verdict.fixes]


def test_what_the_user_stated_goes_last():
    verdict = check("Qwen/Qwen3.5-27B", "--max-model-len 128k", "4090", assume_quantization="int4")
    lengths = [fix.max_model_len for fix in verdict.fixes]
    assert lengths == sorted(lengths, reverse=True)
    assert lengths[0] == 128_000 > lengths[-1] > 32_000
    assert flags_of(check(QWEN, "--max-model-len 40k", "l4"))[0] == "--kv-cache-dtype fp8"


def test_a_quantized_checkpoint_comes_before_a_large_offload():
    verdict = check("Qwen/Qwen2.5-32B", "--max-model-len 16k", "1x4090")
    advice = " ".join(verdict.advice)
    assert verdict.fixes == []
    assert advice.index("INT4") < advice.index("--cpu-offload-gb")


def test_a_length_past_the_models_is_told_of_yarn():
    verdict = check(QWEN, "--max-model-len 128k")
    assert flags_of(verdict) == ["--max-model-len 40960"]
    assert "YaRN" in verdict.advice[0]


def test_the_cause_is_the_largest_avoidable_term():
    verdict = check(MOE, "--max-model-len 8k --enable-lora --max-loras 8 --max-lora-rank 64")
    assert "LoRA" in verdict.problem.message
    assert verdict.fixes[0].args[0] == "--max-loras"


@pytest.mark.parametrize("card", [{"gpu": "gb10"}, {"gpu": "h200", "gpu_used": "20GiB"}])
@pytest.mark.parametrize("share", [0.12, 0.15, 0.5])
@pytest.mark.parametrize("vllm", ["0.25.0", "0.36.0"])
def test_shared_memory_is_left_alone(card, share, vllm):
    verdict = check(QWEN, f"--gpu-memory-utilization {share}", vllm=vllm, **card)
    assert "--gpu-memory-utilization" not in " ".join(flags_of(verdict) + verdict.advice)


@pytest.mark.parametrize("layout", ["", "-tp 2", "-pp 2"])
def test_unequal_cards_get_the_split_that_fits_them(layout):
    model, cards = "Qwen/Qwen3-32B-AWQ", ["3060-12gb", "3090"]
    args = f"{layout} --max-model-len 32k"
    fix = check(model, args, cards).fixes[0]
    small, large = map(int, fix.env["VLLM_PP_LAYER_PARTITION"].split(","))
    assert (small + large, fix.max_model_len) == (64, 32_000)
    assert 2 * small < large
    assert check(model, f"{args} {' '.join(fix.args)}", cards, env=fix.env)


def test_a_partition_of_another_layout_is_replaced():
    verdict = check(QWEN, "-pp 3", env={"VLLM_PP_LAYER_PARTITION": "18,18"})
    assert verdict.fixes[0].env == {"VLLM_PP_LAYER_PARTITION": "12,12,12"}


def test_needs_count_the_whole_server():
    one = check(QWEN, "--max-model-len 9216").capacity
    assert check(QWEN, "--max-model-len 9216 -dp 4", min_concurrency=3 * one.requests)
    assert check(QWEN, "--max-model-len 9216 -dp 4", min_kv_tokens=3 * one.tokens)
    capped = check(QWEN, "--max-model-len 9216 --max-num-seqs 8", min_concurrency=30)
    assert (capped.verdict, flags_of(capped)) == ("fails", ["--max-num-seqs 30"])


def test_a_typical_request_may_be_shorter_than_the_context():
    assert not check(QWEN, min_concurrency=50)
    assert check(QWEN, min_concurrency=50, request_len=4000)
    too_long = check(QWEN, "--max-model-len 2048", request_len=4000)
    assert flags_of(too_long) == ["--max-model-len 4000"]


def test_windows_hold_more_than_the_worst_case():
    windowed, full = (check(model, "--max-model-len 32k").capacity for model in (GEMMA, QWEN))
    assert windowed.decoding_requests > 2 * windowed.requests
    assert full.decoding_requests == full.requests


@pytest.mark.parametrize("vllm", ["0.20.2", "0.36.0"])
@pytest.mark.parametrize("needed", [None, 3])
def test_the_least_utilization_is_the_least_that_fits(vllm, needed):
    options = {"vllm": vllm, "min_concurrency": needed}
    least = check(QWEN, **options).least_utilization
    assert check(QWEN, f"--gpu-memory-utilization {least}", **options)
    assert not check(QWEN, f"--gpu-memory-utilization {least - 0.01:.2f}", **options)
    assert check(QWEN, gpu="t4", **options).least_utilization is None


def test_fit_takes_replicas_and_odd_counts():
    def placed(model, args, gpu, **options):
        return vramfit.fit(MODELS / model, args, gpus=[gpu], env={}, **options).gpus[0]

    many = placed(QWEN, "--max-model-len 9216", "h100", min_concurrency=2000)
    assert many.cards == many.replicas < 50
    assert check(QWEN, f"--max-model-len 9216 -dp {many.cards}", min_concurrency=2000)
    assert not check(QWEN, f"--max-model-len 9216 -dp {many.cards - 1}", min_concurrency=2000)
    assert (
        placed("Qwen/Qwen2.5-72B", "--max-model-len 32k", "3090", assume_quantization="int4").cards
        == 3
    )


def test_fit_shows_the_common_cards_unless_asked(cli, in_models):
    assert "Laptop" not in cli("fit", QWEN).text
    assert "Laptop" in cli("fit", QWEN, "--all").text


@pytest.mark.parametrize("needs", [{"min_concurrency": 50}, {"min_kv_tokens": 600_000}])
def test_a_server_too_small_for_the_job_fails(needs):
    verdict = check(QWEN, **needs)
    assert (verdict.verdict, verdict.starts) == ("fails", True)
    assert "the job needs" in verdict.problem.message
    assert verdict.fixes


def test_a_low_utilization_is_worth_mentioning():
    assert (
        check(QWEN, "--gpu-memory-utilization 0.5")
        .advice[0]
        .startswith("--gpu-memory-utilization 1 would give 2.")
    )
    assert check(QWEN).advice == []


def test_fit_gives_the_fewest_cards_that_fit():
    found = vramfit.fit(MODELS / LLAMA, env={})
    assert len(found.gpus) == len(catalog())
    for one in (one for one in found.gpus if one.cards):
        card = {"gpu": one.gpu, "gpu_total": one.total_bytes}
        assert check(LLAMA, one.args, env=one.env, **card).verdict == "fits"
        assert one.cards == 1 or check(LLAMA, f"-tp {one.cards // 2}", **card).verdict != "fits"


def test_fit_says_why_nothing_fits(cli, in_models):
    ran = cli("fit", "openai/gpt-oss-20b", "--gpu", "t4")
    assert ran.code == 1
    assert "need sm_80" in ran.text
    cards = [
        cli("fit", QWEN, "--gpu=t4", "--max-model-len=32k", "--json", *more).json["gpus"][0][
            "cards"
        ]
        for more in ([], ["--assume-quantization", "int4"])
    ]
    assert cards == [2, 1]


def test_a_doubt_about_the_card_that_leaves_no_fix_is_named():
    verdict = check("Qwen/Qwen3-32B-AWQ", "--max-model-len 32k", ["3060", "3090"])
    assert verdict.fixes == []
    assert "3060-12gb" in verdict.advice[0]
    assert "VLLM_PP_LAYER_PARTITION" in verdict.advice[0]
