"""vLLM's flags for each lever, and what moving it costs."""

import math

from vramfit.engines.change import (
    CACHE_SHARE,
    LAYOUT,
    LENGTH,
    OFFLOAD,
    STATED_PENALTY,
    Change,
    Loss,
)
from vramfit.engines.vllm.startup.ranks import Startup
from vramfit.engines.vllm.startup.weights import runner_ignores_offload
from vramfit.memory.layout import Parallelism

USUAL_HIGH_UTILIZATION = 0.95

_ROOMY_CONTEXT = 32768
_AMPLE_SEQS = 256
V1_RUNNER = (("VLLM_USE_V2_MODEL_RUNNER", "0"),)
NO_DRAFT = Change("draft", ("--speculative-config", "None"), "speed: no speculative decoding", 5)
CHUNKED = Change(
    "chunking", ("--enable-chunked-prefill",), "speed: long prompts are prefilled in chunks", 1
)
TEXT_ONLY = Change("text", ("--language-model-only",), "no image, video or audio input", 4)


def length_change(before: int | None, after: int, is_stated: bool = False) -> Change:
    args, cost = ("--max-model-len", str(after)), f"context: {after:,} tokens"
    if not before or after > before:
        return Change(LENGTH, args, cost, 1.5)
    cost += f" instead of {before:,}"
    halvings = math.log2(before / after)
    if is_stated:
        return Change(LENGTH, args, cost, 1.5 + 8 * halvings, loss=Loss.STATED)
    loss = Loss.MUCH if after < min(_ROOMY_CONTEXT, before / 2) else Loss.LITTLE
    return Change(LENGTH, args, cost, 1.5 + 1.2 * halvings, loss=loss)


def seqs_change(seqs: int, is_stated: bool = False) -> Change:
    args, cost = ("--max-num-seqs", str(seqs)), f"concurrency: at most {seqs} requests at once"
    if is_stated:
        return Change("seqs", args, cost, STATED_PENALTY, loss=Loss.STATED)
    if seqs >= _AMPLE_SEQS:
        return Change("seqs", args, cost, 1.5)
    return Change("seqs", args, cost, 2 if seqs >= 64 else 3)


def replicas_change(before: Parallelism, replicas: int) -> Change:
    args = "--data-parallel-size", str(replicas)
    if replicas < before.dp:
        return Change("replicas", args, f"concurrency: {replicas} of {before.dp} replicas", 4)
    cost = f"more GPUs: {replicas} replicas instead of {before.dp}"
    return Change("replicas", args, cost, 1)


def layout_change(before: Parallelism, after: Parallelism) -> Change:
    sizes = {
        "--tensor-parallel-size": (before.tp, after.tp),
        "--pipeline-parallel-size": (before.pp, after.pp),
        "--decode-context-parallel-size": (before.dcp, after.dcp),
    }
    words = []
    for flag, (old, new) in sizes.items():
        if new != old:
            words += [flag, str(new)]
    if after.ep and not before.ep:
        words.append("--enable-expert-parallel")
    cost, penalty = "another split of the same GPUs", 2
    if after.gpus > before.gpus:
        cost = f"more GPUs: {after.gpus} instead of {before.gpus}"
    elif after.gpus < before.gpus:
        cost = f"fewer GPUs: {after.gpus} instead of {before.gpus}"
    if after.pp > before.pp:
        cost += "; speed: slower decoding across pipeline stages"
    if after.dcp > before.dcp:
        cost += "; speed: attention is gathered across ranks"
    for size in (after.pp, after.dcp):
        if size > 1:
            penalty += 1
    return Change(LAYOUT, tuple(words), cost, penalty)


def offloadable_bytes(startup: Startup) -> int:
    if startup.plan.gpu.link == "unified":
        return 0
    return max(unit.demand.target.layer_bytes for unit in startup.units)


def offload_change(startup: Startup, gibibytes: int) -> Change:
    env = V1_RUNNER if runner_ignores_offload(startup.plan) else ()
    cost = (
        f"speed: {gibibytes} GiB of each rank's weights stay in host memory and cross PCIe at "
        "every step"
    )
    return Change(OFFLOAD, ("--cpu-offload-gb", str(gibibytes)), cost, 9, env, Loss.OFFLOAD)


def utilization_change(before: float, after: float) -> Change:
    args = "--gpu-memory-utilization", f"{after:g}"
    if after < before:
        return Change(CACHE_SHARE, args, "concurrency: a smaller KV cache", 1)
    penalty = 2.5 if after > USUAL_HIGH_UTILIZATION else 1.5
    return Change(CACHE_SHARE, args, "less room for spikes and other processes", penalty)


def batch_change(tokens: int) -> Change:
    cost = f"speed: long prompts are prefilled {tokens:,} tokens at a time"
    penalty = 2 if tokens >= 2048 else 3
    return Change("batch", ("--max-num-batched-tokens", str(tokens)), cost, penalty)
