"""Graphs, the compile cache, and the launches that they crash."""

import pytest
from launches import REAL, load, verdict_of
from support import LLAMA, QWEN, check, item

from vramfit.units import GIB, MIB

SMALL = "Qwen/Qwen3-4B"
CRASHES = {one["id"]: one for one in load(*REAL) if one["observed"].get("outcome") == "warmup"}
NO_KERNELS = {"VLLM_ALLREDUCE_USE_FLASHINFER": "0", "VLLM_ALLREDUCE_USE_SYMM_MEM": "0"}


def graphs_formula(verdict):
    return next(one.why for one in verdict.ranks[0].items if one.name == "cuda_graphs")


@pytest.mark.parametrize("name", CRASHES)
def test_no_crash_in_warm_up_fits(name):
    assert verdict_of(CRASHES[name]).verdict in ("tight", "fails")


@pytest.mark.parametrize(
    ("flags", "counts"),
    [
        ("", "51 piecewise and 35 full"),
        ("--enable-lora", "102 piecewise and 70 full"),
        ("--enable-lora -cc.cudagraph_specialize_lora false", "51 piecewise and 35 full"),
        ("--enable-lora --max-loras 64 --specialize-active-lora", "459 piecewise and 315 full"),
    ],
)
def test_lora_multiplies_the_graphs(flags, counts):
    assert graphs_formula(check(SMALL, flags, "rtx4090", vllm="0.27.1")).startswith(counts)


@pytest.mark.parametrize(("asked", "piecewise"), [("1", 51), ("0", 0)])
def test_breakable_graphs_need_no_compilation(asked, piecewise):
    verdict = check(QWEN, "-cc.mode 0", env={"VLLM_USE_BREAKABLE_CUDAGRAPH": asked})
    assert graphs_formula(verdict).startswith(f"{piecewise} piecewise")


def test_graphs_are_larger_when_all_reduce_goes_through_nccl():
    def graphs(flags, env):
        return item(check(LLAMA, f"-tp 2 {flags}", vllm="0.30", env=env), "cuda_graphs")

    usual = graphs("", {})
    assert graphs("", NO_KERNELS) == graphs("--disable-custom-all-reduce", {}) == usual
    assert graphs("--disable-custom-all-reduce", NO_KERNELS) > 2 * usual


@pytest.mark.parametrize("tp", [2, 4, 8])
def test_the_range_holds_the_multicast_buffers_at_any_tp(tp):
    rank = check(QWEN, f"-tp {tp}", vllm="0.22").ranks[0]
    links = next(one for one in rank.items if one.name == "communication")
    assert links.high_bytes - links.low_bytes > 3 * 512 * MIB


def test_a_tied_head_has_lora_slots_of_its_own():
    flags = "--enable-lora --max-loras 4"
    usual = item(check(SMALL, flags), "lora_slots")
    with_vocabulary = item(check(SMALL, f"{flags} --enable-lora-embedding-modules"), "lora_slots")
    assert with_vocabulary - usual == 3 * 4 * 16 * (151936 + 2560) * 2


def test_fits_holds_for_a_second_launch():
    """The cold compile's copy of the embedding leaves room that a warm launch gives to the pool."""
    flags = "--gpu-memory-utilization 0.965 --max-model-len 4096 --max-num-seqs 64"
    verdict = check(QWEN, flags, "rtx4090", vllm="0.26")
    assert (verdict.verdict, verdict.starts, verdict.problem.phase) == ("tight", True, "warmup")
    assert any("second launch" in note for note in verdict.notes)
    pool = f"--kv-cache-memory-bytes {verdict.kv_cache.available_bytes}"
    assert check(QWEN, f"{flags} {pool}", "rtx4090", vllm="0.26").verdict == "fits"


def test_a_launch_that_only_a_warm_cache_starts_is_tight():
    launch = next(one for one in load(*REAL) if one["id"] == "3070-qwen3-8b-awq-classic-088-034")
    verdict = verdict_of(launch)
    assert (verdict.verdict, verdict.starts) == ("tight", False)
    assert any("may start where the first fails" in note for note in verdict.notes)


def test_a_large_batch_fragments_the_sizing_warm_up():
    flags = "--max-num-batched-tokens 32768 --max-num-seqs 64 --max-model-len 32768"
    verdict = check(SMALL, f"--gpu-memory-utilization 0.116 {flags}", "h200")
    assert verdict.verdict != "fits"
    assert verdict.kv_cache.available_low_bytes < 4.24 * GIB  # as measured


@pytest.mark.parametrize(("vllm", "phase"), [("0.20.0", "kv_cache"), ("0.20.2", None)])
def test_the_first_check_once_ignored_the_block_override(vllm, phase):
    flags = "--gpu-memory-utilization 0.25 --num-gpu-blocks-override 9000"
    problem = check(QWEN, flags, vllm=vllm).problem
    assert (problem and problem.phase) == phase


@pytest.mark.parametrize(
    ("flags", "gpu", "reason"),
    [
        ("-tp 8 -pp 2", "h100", "between nodes"),
        ("", "gb10", "unified memory"),
        ("-tp 2", "rtx4090", "through the host"),
    ],
)
def test_a_wider_range_says_why(flags, gpu, reason):
    assert any(reason in note for note in check(QWEN, flags, gpu).notes)
    assert not any("wider" in note for note in check(QWEN, "-tp 2").notes)
