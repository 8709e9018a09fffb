"""Mechanisms that the launch fixtures touch only lightly."""

import pytest
from sparse_checkpoint import write_folder
from support import KIMI, LLAMA, QWEN, check, config_of, item, snapshot_file, weights

import vramfit
from vramfit import InputError
from vramfit.units import GIB

MTP = """-sc '{"method": "mtp", "num_speculative_tokens": 1}'"""
VISION = "Qwen/Qwen3.5-4B"


def test_releases():
    assert [
        check(QWEN, vllm=v).settings.gpu_memory_utilization
        for v in ("0.19.1", "v0.33.0", "0.34.0rc1")
    ] == [0.9, 0.92, 1]
    with pytest.raises(InputError, match="older than"):
        check(QWEN, vllm="0.18.1")


def test_the_largest_length_is_the_last_that_starts():
    auto = check(LLAMA, "--max-model-len auto", "l4")
    longest = auto.settings.max_model_len
    assert auto.verdict == "fits"
    # A stated length has smaller block tables than `auto`, which may free one more block.
    lengths = longest, longest + auto.settings.block_size + 1
    assert [check(LLAMA, f"--max-model-len {n}", "l4").starts for n in lengths] == [True, False]


def test_a_fixed_cache_is_exact_and_can_overflow_in_warm_up():
    cache = check(QWEN, "--kv-cache-memory-bytes 10G").kv_cache
    assert cache.available_low_bytes == cache.available_high_bytes == 10 * GIB
    assert check(QWEN, "--kv-cache-memory-bytes 70G").problem.phase == "warmup"


def test_graph_profiling_of_a_hybrid_dies_on_its_temporary_cache():
    verdict = check(
        "Qwen/Qwen3.8-27B",
        "--max-model-len 4096 --max-num-seqs 256",
        "h100",
        vllm="0.22.0",
        gpu_total="72GiB",
    )
    assert verdict.problem.phase == "profile"
    assert "temporary KV cache" in verdict.problem.message


@pytest.mark.parametrize(
    "flags",
    [
        "--language-model-only",
        """--mm-processor-kwargs '{"max_pixels": 200000}'""",
        """--limit-mm-per-prompt '{"video":0,"image":{"count":1,"width":512,"height":512}}'""",
    ],
)
def test_multimodal_limits_shrink_the_profile(flags):
    usual = check(VISION, "--max-num-seqs 8")
    assert item(check(VISION, f"--max-num-seqs 8 {flags}"), "activations") < 0.7 * item(
        usual, "activations"
    )


def test_a_tower_is_dropped_only_when_all_its_modalities_are():
    sizes = [
        weights(check(VISION, f"--limit-mm-per-prompt '{limits}'"))
        for limits in ("{}", '{"image": 0}', '{"image": 0, "video": 0}')
    ]
    assert sizes[0] == sizes[1] > sizes[2] + GIB / 2


def test_offload_is_ignored_by_the_first_v2_runners():
    ignored = check(QWEN, "--cpu-offload-gb 4", vllm="0.25.0")
    restored = check(
        QWEN, "--cpu-offload-gb 4", vllm="0.25.0", env={"VLLM_USE_V2_MODEL_RUNNER": "0"}
    )
    assert weights(ignored) - weights(restored) == 4 * GIB


def test_below_sm_80_some_families_double():
    assert weights(check(QWEN, gpu="t4")) == weights(check(QWEN, gpu="l4"))
    assert weights(check("google/gemma-2-2b-it", gpu="t4")) > 1.95 * weights(
        check("google/gemma-2-2b-it", gpu="l4")
    )


def test_context_parallelism_divides_an_mla_cache_and_tp_does_not():
    needs = [
        check(KIMI, flags, "h200").kv_cache.needed_bytes
        for flags in ("-tp 4", "-tp 8", "-tp 8 -dcp 8")
    ]
    assert needs[0] == needs[1] == 8 * needs[2]


def test_the_draft_is_on_the_last_stage():
    first, last = check("zai-org/GLM-4.7-Flash", f"-pp 2 {MTP}").ranks
    assert [any(one.name == "draft_weights" for one in rank.items) for rank in (first, last)] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("env", "measured_bytes"),
    [
        ({}, 5_555_355_648),
        ({"CHUNK_SIZE": "4194304", "IO_DEPTH": "3"}, 2_808_086_528),
        (
            {"CHUNK_SIZE": "4194304", "CONCURRENCY": "16", "MAX_FREE_MEM_USAGE": "0.3"},
            3_403_677_696,
        ),
        ({"BUFFER_SIZE": "1000000000"}, 2_252_341_248),
    ],
)
def test_instanttensor_staging_is_what_an_h200_showed(tmp_path, env, measured_bytes):
    shapes = {
        "embed_tokens": (65536, 7168),
        "fc": (7168, 21504),
        "lm_head": (32000, 7168),
        "layers.0.mlp.up_proj": (18432, 7168),
        "norm": (7168,),
    }
    config = config_of(LLAMA) | {"hidden_size": 7168, "vocab_size": 65536, "num_hidden_layers": 1}
    names = {"layers.0.mlp.up_proj": "model.layers.0.mlp.up_proj"}
    folder = write_folder(
        tmp_path / "m",
        {"config.json": config},
        {f"{names.get(n, n)}.weight": ("BF16", s) for n, s in shapes.items()},
        1,
    )
    verdict = vramfit.check(
        folder,
        "--load-format instanttensor",
        gpu="h200",
        env={f"INSTANTTENSOR_{n}": v for n, v in env.items()},
    )
    assert item(verdict, "load_staging") == pytest.approx(measured_bytes, rel=0.01)


def test_fastsafetensors_stages_whole_shards():
    flags = "-tp 8 --load-format fastsafetensors"
    verdict = vramfit.check(snapshot_file(KIMI), flags, gpu="h100")
    assert verdict.problem.phase == "load"
    assert "fastsafetensors loader" in verdict.problem.message


def test_an_unmodelled_flag_is_unknown_unless_the_launch_fails_anyway():
    assert "--use-replayssm" in check(QWEN, "--use-replayssm").problem.message
    assert check(QWEN, "--kv-cache-dtype turboquant_k8v4").verdict == "unknown"
    assert check(QWEN, "--kv-cache-dtype turboquant_k8v4", "t4").verdict == "fails"


def test_overrides_and_assumptions():
    halved = check(QWEN, """--hf-overrides '{"num_hidden_layers": 18}'""")
    assert 2 * halved.kv_cache.bytes_per_block == check(QWEN).kv_cache.bytes_per_block
    assumed = check(QWEN, assume_quantization="fp8")
    assert weights(assumed) == pytest.approx(weights(check("Qwen/Qwen3-8B-FP8")), rel=0.005)
    assert any(note.startswith("Assumption") for note in assumed.notes)


def test_weights_quantized_at_load_are_not_offloaded():
    verdict = check(QWEN, "--quantization fp8 --cpu-offload-gb 4")
    assert weights(verdict) == weights(check(QWEN, "--quantization fp8"))
    assert any("frees nothing" in note for note in verdict.notes)


@pytest.mark.parametrize(
    ("flags", "gpu", "refusing", "accepting"),
    [
        ("-pp 2 -sc.method mtp -sc.num_speculative_tokens 1", "h200", "0.29.0", "0.30.0"),
        ("--kv-cache-dtype fp8_e4m3", "h200", "0.26.0", "0.30.0"),
        ("-dcp 2", "rtx-pro-6000", "0.31.0", None),
    ],
)
def test_what_a_release_refuses_of_a_sparse_model(flags, gpu, refusing, accepting):
    def verdict(release):
        return check("deepseek-ai/DeepSeek-V3.2", f"-tp 8 {flags}", gpu=gpu, vllm=release)

    assert verdict(refusing).problem.phase == "config"
    assert not accepting or verdict(accepting).kv_cache


def test_an_eagle3_draft_with_dummy_weights_has_no_head_of_its_own(in_models):
    draft = "-sc.method eagle3 -sc.model yuhuili/EAGLE3-LLaMA3.1-Instruct-8B"
    flags = f"{draft} -sc.num_speculative_tokens 3"
    real, dummy = check(LLAMA, flags), check(LLAMA, f"{flags} --load-format dummy")
    assert weights(real) - weights(dummy) == pytest.approx(32_000 * 4096 * 2, rel=0.01)
