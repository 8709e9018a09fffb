"""Each formula against its terms, worked out by hand."""

import pytest
from support import GEMMA, LLAMA, MOE, QWEN, check, connector, draft, item, overrides, weights

from vramfit.units import GIB, MIB

NIXL = connector("NixlConnector")


def test_the_moe_workspace_holds_every_replicas_tokens():
    rows = 8192 * 8  # tokens x top-k
    one_replica = rows * (2048 + 2048) * 2
    sizes = [item(check(MOE, f"-dp {dp} -ep", vllm="0.30"), "moe_workspace") for dp in (1, 4)]
    assert sizes == [one_replica, 4 * one_replica]


def test_redundant_experts_are_paid_for():
    flags = "-tp 4 -ep --enable-eplb --eplb-config.num_redundant_experts"
    none, eight = (check(MOE, f"{flags} {count}").ranks[0].weights[0] for count in (0, 8))
    assert (none.part, eight.bytes - none.bytes) == ("experts", 48 * 2 * 3 * 768 * 2048 * 2)


def test_yarn_scales_the_length_before_0_30():
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    lengths = [
        check(QWEN, overrides(rope_scaling=rope), vllm=v).settings.max_model_len
        for v in ("0.29", "0.30")
    ]
    assert lengths == [131072, 40960]


@pytest.mark.parametrize(
    ("flags", "vllm", "need_gib"),
    [
        ("", "0.36", 18.0),
        (NIXL, "0.36", 18.0),
        (connector("LMCacheConnectorV1"), "0.36", 62.0),
        (
            connector(
                "MultiConnector",
                kv_connector_extra_config={
                    "connectors": [{"kv_connector": "ExampleConnector", "kv_role": "kv_both"}]
                },
            ),
            "0.36",
            62.0,
        ),
        (NIXL, "0.21", 62.0),
        (f"{NIXL} --no-disable-hybrid-kv-cache-manager", "0.21", 14.2),
    ],
)
def test_a_connector_can_turn_the_hybrid_manager_off(flags, vllm, need_gib):
    cache = check(GEMMA, f"--language-model-only {flags}", vllm=vllm).kv_cache
    assert round(cache.needed_bytes / GIB, 1) == need_gib


@pytest.mark.parametrize(
    ("flags", "gpu", "utilization"),
    [
        (NIXL, "h100", 0.92),
        (NIXL, "gb200", 1),
        (f"{NIXL} --enable-extensible-kv-cache", "h100", 1),
        (connector("NixlConnector", kv_buffer_device="cpu"), "h100", 1),
        (
            connector("MooncakeConnector", kv_connector_extra_config={"custom_mem_pool": "x"}),
            "h100",
            0.92,
        ),
        ("--kv-offloading-size 8", "h100", 1),
        ("--kv-offloading-size 8 --kv-offloading-backend lmcache", "h100", 0.92),
    ],
)
def test_a_connector_can_turn_the_extensible_cache_off(flags, gpu, utilization):
    assert check(QWEN, flags, gpu).settings.gpu_memory_utilization == utilization


def test_a_connectors_buffers_are_in_the_range():
    plain, connected = (check(QWEN, flags).kv_cache for flags in ("", "--kv-offloading-size 8"))
    assert plain.available_low_bytes - connected.available_low_bytes > 512 * MIB


def test_all_logprobs_take_a_prompt_of_whole_vocabularies():
    taken = (
        check(QWEN).kv_cache.available_bytes
        - check(QWEN, "--max-logprobs -1").kv_cache.available_bytes
    )
    assert 1.75 * 8192 * 151937 * 8 - 6 * GIB < taken < 1.75 * 8192 * 151937 * 8


def test_a_larger_encoder_cache_comes_off_the_pool():
    model, flags = "Qwen/Qwen3-VL-8B-Instruct", "--encoder-cache-size"
    small, large = (item(check(model, f"{flags} {n}"), "activations") for n in (100000, 200000))
    assert large - small == pytest.approx(100000 * 4096 * 4 * 2, abs=2)


def test_a_draft_model_cuts_the_context_from_0_33():
    flags = "-tp 8 " + draft("Qwen/Qwen3-0.6B")
    model = "Qwen/Qwen3-235B-A22B-Instruct-2507"
    lengths = [check(model, flags, vllm=v).settings.max_model_len for v in ("0.32", "0.33")]
    assert lengths == [262144, 40960]


def test_a_draft_may_have_a_kv_dtype_of_its_own():
    same, own = (
        check(
            QWEN, "--kv-cache-dtype fp8 " + draft("Qwen/Qwen3-0.6B", **more)
        ).kv_cache.needed_bytes
        for more in ({}, {"kv_cache_dtype": "bfloat16"})
    )
    assert (round(same / GIB, 2), round(own / GIB, 2)) == (5.0, 7.19)


def test_lora_slots_on_the_vocabulary():
    flags = "--enable-lora --max-loras 8 --max-lora-rank 256"
    plain, asked = (
        check(LLAMA, f"{flags} {more}") for more in ("", "--enable-lora-embedding-modules")
    )
    assert weights(asked) - weights(plain) == 2 * 8 * 256 * (128256 + 4096) * 2
    assert item(check(LLAMA, flags, vllm="0.34"), "lora_slots") == item(asked, "lora_slots")


@pytest.mark.parametrize(
    "more",
    [
        {"quant_method": "gptq", "dynamic": {"+:.*mlp.*": {"bits": 8}}},
        {
            "quant_method": "auto-round",
            "extra_config": {f"model.layers.{n}.mlp": {"bits": 8} for n in range(36)},
        },
    ],
)
def test_some_modules_may_have_more_bits(more):
    verdict = check(QWEN, overrides(quantization_config={"bits": 4, "group_size": 128, **more}))
    assert {(part.part, part.precision) for part in verdict.ranks[0].weights} >= {
        ("mlp", "int8"),
        ("attention", "int4"),
    }


def test_an_estimated_card_widens_the_range():
    name = "h20-3e"
    estimated = check(QWEN, gpu=name).kv_cache
    given = check(QWEN, gpu=name, gpu_total=check(QWEN, gpu=name).ranks[0].gpu.total_bytes).kv_cache
    assert estimated.available_bytes == given.available_bytes
    assert estimated.available_low_bytes < given.available_low_bytes - GIB / 2


def test_a_card_that_is_sold_with_less_memory_too():
    flags, model = "--max-model-len 4096", "meta-llama/Llama-3.2-3B-Instruct"
    verdicts = [
        check(model, "--max-model-len 32k", gpu).verdict for gpu in ("4060ti", "4060ti-16gb")
    ]
    assert verdicts == ["tight", "fits"]
    assert check("Qwen/Qwen3-0.6B", flags, "4060ti").verdict == "fits"


def test_marlin_repeats_an_fp8_blocks_scale_for_each_row():
    native, marlin = (weights(check("Qwen/Qwen3-8B-FP8", "", gpu)) for gpu in ("l4", "a10g"))
    values = 36 * 4096 * (6144 + 4096 + 3 * 12288)
    assert marlin - native == pytest.approx(values / 128 * 2, rel=0.03)
