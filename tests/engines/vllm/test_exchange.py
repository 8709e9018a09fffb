"""The buffers between ranks, each against its terms worked out by hand."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MOE, QWEN, check, item, weights

from vramfit.units import GIB, MIB

R1 = "deepseek-ai/DeepSeek-R1"
PRO = "deepseek-ai/DeepSeek-V4-Pro"
GLM = "zai-org/GLM-5.2-FP8"
LOW_LATENCY = "-dp 8 -ep --max-num-seqs 256 --max-model-len 32768 --all2all-backend"
MEGA = (
    "-dp 8 -ep --kv-cache-dtype fp8 --block-size 256 --moe-backend deep_gemm_mega_moe "
    "--enforce-eager --max-model-len 9280 --max-num-seqs 16 --max-num-batched-tokens 32768 "
    "--no-async-scheduling --gpu-memory-utilization 0.95"
)


@pytest.mark.parametrize("tokens", [256, 1024, 2048])
@pytest.mark.parametrize(("backend", "nvlink_bytes"), [("deepep_low_latency", GIB), ("nixl_ep", 0)])
def test_a_batched_all_to_all_has_a_slot_for_each_token_at_each_expert(
    tokens, backend, nvlink_bytes
):
    verdict = check(R1, f"{LOW_LATENCY} {backend} --max-num-batched-tokens {tokens}", "h200")
    slots = 256 * tokens
    assert item(verdict, "exchange_buffers") == nvlink_bytes + 4 * slots * (2 * 7168 + 7168 // 32)
    assert item(verdict, "moe_workspace") == slots * (7168 + 2048) * 2


def test_a_large_low_latency_batch_does_not_start():
    flags = f"{LOW_LATENCY} deepep_low_latency --max-num-batched-tokens"
    assert [check(R1, f"{flags} {n}", "h200").verdict for n in (256, 4096)] == ["fits", "fails"]


def test_0_19_sends_a_batch_in_chunks():
    env = {"VLLM_MOE_DP_CHUNK_SIZE": "128"}
    verdict = check(R1, f"{LOW_LATENCY} deepep_low_latency", "h200", vllm="0.19", env=env)
    assert item(verdict, "moe_workspace") == 256 * 128 * (7168 + 2048) * 2


@pytest.mark.parametrize(
    ("flags", "buffers"), [("-dp 8", 1), ("-dp 8 --nnodes 2", 2), ("-dp 16", 2)]
)
def test_high_throughput_has_a_second_buffer_between_nodes(flags, buffers):
    verdict = check(R1, f"{flags} -ep --all2all-backend deepep_high_throughput", "h200")
    assert item(verdict, "exchange_buffers") == buffers * GIB


@pytest.mark.parametrize(
    ("flags", "gpu", "is_used"),
    [
        ("", "b200", True),
        ("", "h200", False),
        ("--moe-backend flashinfer_trtllm", "b200", False),
        ("--all2all-backend allgather_reducescatter", "b200", False),
        ("--all2all-backend flashinfer_nvlink_one_sided", "h200", True),
    ],
)
def test_the_one_sided_all_to_all(flags, gpu, is_used):
    verdict = check(R1, f"-dp 8 -ep --max-num-batched-tokens 16384 {flags}", gpu)
    size_bytes = 8 * 16384 * (7168 * 33 // 32 + 8 * 8 + 2 * 7168)
    assert item(verdict, "exchange_buffers") == size_bytes * is_used


@pytest.mark.parametrize(("vllm", "ring_rows"), [("0.25.1", 8 * 32768 * 6), ("0.27.1", 768 * 1024)])
def test_mega_moe_has_one_buffer_and_no_workspace(vllm, ring_rows):
    verdict = check(PRO, MEGA, "gb200", vllm=vllm)
    own_bytes = 32768 * (7168 * 33 // 32 + 7 * 2 * 7168)
    assert item(verdict, "exchange_buffers") == own_bytes + ring_rows * (7168 + 3072) * 33 // 32
    assert item(verdict, "moe_workspace") < 64 * MIB  # the indexer's
    assert verdict.starts


def test_a_ring_that_compiled_code_sizes_is_not_called_exact():
    verdict = check(PRO, MEGA, "gb200", vllm="0.36")
    bases = {one.name: one.basis for one in verdict.ranks[0].items}
    assert (bases["exchange_buffers"], bases["weights"]) == ("calibrated", "exact")
    assert any("mega-MoE's ring" in note for note in verdict.notes)


def test_eplb_keeps_one_layer_of_experts_and_a_window():
    verdict = check(MOE, "-tp 4 -ep --enable-eplb --eplb-config.window_size 500")
    assert item(verdict, "exchange_buffers") == 32 * 3 * 768 * 2048 * 2 + 500 * 48 * 128 * 4


def test_later_stages_hold_their_inputs():
    first, second = check(QWEN, "-pp 2", vllm="0.30").ranks
    assert "exchange_buffers" not in [one.name for one in first.items]
    assert [one.bytes for one in second.items if one.name == "exchange_buffers"] == [
        2 * 8192 * 4096 * 2
    ]


@pytest.mark.parametrize(("vllm", "heads"), [("0.27", 1), ("0.36", 0)])
def test_some_families_build_the_head_on_every_stage(vllm, heads):
    middle = check(MOE, "-pp 3", vllm=vllm).ranks[1]
    held_bytes = sum(part.bytes for part in middle.weights if part.part == "embeddings")
    assert held_bytes == 2 * heads * 151936 * 2048 * 2  # with the spare embedding


def test_dcp_combines_through_a_buffer_with_a2a():
    usual, a2a = (
        item(check(R1, f"-tp 8 -dcp 8 --dcp-comm-backend {name}", "b200"), "attention_workspace")
        for name in ("ag_rs", "a2a")
    )
    assert a2a - usual == 2 * 8192 * 128 * 512 * 2


def test_replicated_queries_cost_weights():
    flags = "-tp 8 -dcp 8"
    usual = weights(check(R1, flags, "h200"))
    by_flag = weights(check(R1, f"{flags} --dcp-q-replicate", "h200"))
    by_variable = weights(check(R1, flags, "h200", env={"VLLM_DCP_Q_REPLICATE": "1"}))
    queries_bytes, keys_bytes = 128 * 192 * 1536 * 7 // 8, 128 * 128 * 512 * 2
    assert by_flag == by_variable
    assert by_flag - usual == pytest.approx(61 * (queries_bytes + keys_bytes), rel=0.03)


def test_the_indexers_decode_logits_can_take_the_pool():
    flags = (
        "-tp 8 --kv-cache-dtype fp8 --max-model-len 500000 "
        "--speculative-config.method mtp --speculative-config.num_speculative_tokens 5"
    )
    many, few = check(GLM, flags, "h200"), check(GLM, f"{flags} --max-num-seqs 64", "h200")
    assert item(many, "activations") > 1024 * 6 * 500224 * 4
    assert (many.starts, few.verdict) == (False, "fits")
    assert item(check(GLM, flags, "b200"), "activations") < 6 * GIB  # sm_10x takes them in chunks


@settings(derandomize=True, max_examples=25, deadline=None)
@given(
    tokens=st.integers(256, 8192),
    more=st.integers(1, 8192),
    backend=st.sampled_from(["deepep_low_latency", "flashinfer_nvlink_one_sided", "auto"]),
)
def test_a_larger_batch_never_leaves_a_larger_pool(tokens, more, backend):
    flags = f"-dp 4 -ep --max-num-seqs 64 --all2all-backend {backend} --max-num-batched-tokens"
    small, large = (check(MOE, f"{flags} {n}", "h200").kv_cache for n in (tokens, tokens + more))
    assert large.available_low_bytes <= large.available_bytes <= large.available_high_bytes
    assert large.available_bytes <= small.available_bytes
