"""The levers that are worth trying for a launch that is short of memory."""

import json
import math
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from vramfit.engines.change import (
    FREE,
    Change,
    Changes,
    Ladder,
    Loss,
    args_of,
)
from vramfit.engines.vllm.config.graphs import named_sizes
from vramfit.engines.vllm.config.plan import Plan, default_utilization
from vramfit.engines.vllm.flags.record import Launch
from vramfit.engines.vllm.kv.capacity import engine_count
from vramfit.engines.vllm.levers.changes import (
    CHUNKED,
    NO_DRAFT,
    TEXT_ONLY,
    V1_RUNNER,
    batch_change,
    length_change,
    seqs_change,
    utilization_change,
)
from vramfit.engines.vllm.levers.share import may_raise_share, utilizations
from vramfit.engines.vllm.levers.spread import context_splits
from vramfit.engines.vllm.startup.ranks import Startup
from vramfit.memory.ranges import BAD, BEST
from vramfit.model.dtypes import Dtype
from vramfit.units import GIB
from vramfit.wording import counted

_SMALL_GRAPH_TOKENS = 64
_EAGER = Change("graphs", ("--enforce-eager",), "speed: no CUDA graphs and no compilation", 5)


def _draft_args(launch: Launch, key: str, value: Any) -> tuple[str, ...]:
    """In the launch's own style, as dotted keys replace a whole JSON value."""
    if any(one.name == "--speculative-config" and one.keys for one in launch.arguments):
        return f"--speculative-config.{key}", json.dumps(value)
    return "--speculative-config", json.dumps({**(launch.speculative_config or {}), key: value})


def _fixed_cache(startup: Startup) -> Ladder:
    """A cache of a fixed size is too small for one request, or too large for the card."""
    launch, run = startup.case.launch, startup.run(BAD)
    walked, unit = run.walks[run.unit], startup.units[run.unit]
    block_bytes = startup.cache.block_bytes[unit.stage] or 1
    blocks = int((unit.gpu.total_bytes - walked.warm_bytes - GIB / 4) // block_bytes)
    cost = f"a KV cache of {blocks * block_bytes / GIB:.1f} GiB"
    if launch.num_gpu_blocks_override and blocks > 0:
        return [Change("cache", ("--num-gpu-blocks-override", str(blocks)), cost, 1)]
    if launch.kv_cache_memory_bytes and blocks > 0:
        return [Change("cache", ("--kv-cache-memory-bytes", str(blocks * block_bytes)), cost, 1)]
    return []


def _has_fp8_kernels(plan: Plan) -> bool:
    return plan.gpu.capability >= 80 and plan.dtype is not Dtype.FLOAT32


def _adapters(slots: int) -> Ladder:
    ladder = []
    while slots := slots // 2:
        cost = f"concurrency: {counted(slots, 'LoRA adapter')} in a batch"
        ladder.append(Change("lora", ("--max-loras", str(slots)), cost, 4))
    return ladder


def _loading(startup: Startup) -> Iterator[Ladder]:
    """What lightens the load itself."""
    plan, launch, demand = startup.plan, startup.case.launch, startup.units[-1].demand
    if demand.draft and demand.draft.staging.floor_bytes:
        args = _draft_args(launch, "draft_load_config", {"load_format": "safetensors"})
        env = () if plan.honours_draft_loader else V1_RUNNER
        yield [Change("draft", args, "speed: the draft loads a little more slowly", 0.5, env)]
    if demand.staging.floor_bytes:
        yield [Change("loader", ("--load-format", "safetensors"), "speed: a slower start", 1)]
    if launch.enable_sleep_mode and plan.release.sleep_pool_strands_repacks:
        yield [Change("sleep", ("--no-enable-sleep-mode",), "no sleep mode", 3)]
    if plan.sees_media:
        yield [TEXT_ONLY]
    if launch.enable_lora and launch.max_loras > 1:
        yield _adapters(launch.max_loras)
    if plan.draft.tokens > 1:
        args = _draft_args(launch, "num_speculative_tokens", 1)
        yield [Change("draft", args, "speed: one speculative token a step", 3.5), NO_DRAFT]
    elif launch.draft:
        yield [NO_DRAFT]
    if not (plan.model.quant_method or plan.requantized) and _has_fp8_kernels(plan):
        cost = "precision: the weights are quantized to FP8 as they load"
        yield [Change("weights", ("--quantization", "fp8"), cost, 6, loss=Loss.MUCH)]
    if plan.dtype is Dtype.FLOAT32 and plan.gpu.capability >= 80:
        yield [Change("dtype", ("--dtype", "bfloat16"), "precision: BF16 instead of FP32", 3)]


def _batches(plan: Plan) -> Ladder:
    batch = plan.batch
    if batch.chunked or plan.model.family.encoder:
        steps = (8192, 4096, 2048, 1024)
        return [batch_change(tokens) for tokens in steps if batch.seqs <= tokens < batch.tokens]
    args = CHUNKED.args
    if (plan.launch.max_num_batched_tokens or 0) > 8192:
        args += ("--max-num-batched-tokens", "8192")
    return [replace(CHUNKED, lever="batch", args=args)]


def _sequences(plan: Plan) -> Ladder:
    least = math.ceil(plan.case.needs.concurrency / engine_count(plan))
    most = plan.case.anchor.most_seqs or plan.batch.seqs - 1
    steps = {512, 256, 128, 64, 32, 16, 8, 4} if plan.model.states else {256, 64, 16}
    if least >= min(steps):
        steps.add(least)
    # Where the job says what it needs, the flag is only a ceiling.
    is_stated = plan.launch.max_num_seqs is not None and not plan.case.needs.concurrency
    return [
        seqs_change(seqs, is_stated)
        for seqs in sorted(steps, reverse=True)
        if least <= seqs <= most
    ]


def _graphs(startup: Startup) -> Ladder:
    graphs, launch = startup.graphs, startup.case.launch
    if not (graphs.largest_tokens or graphs.compiled):
        return []
    is_named = named_sizes(launch) or launch.compilation_config.max_cudagraph_capture_size
    if is_named or graphs.largest_tokens <= _SMALL_GRAPH_TOKENS:
        return [_EAGER]
    cost = f"speed: CUDA graphs only for batches of up to {_SMALL_GRAPH_TOKENS} tokens"
    args = "--max-cudagraph-capture-size", str(_SMALL_GRAPH_TOKENS)
    return [Change("graphs", args, cost, 3), _EAGER]


def _running(startup: Startup) -> Iterator[Ladder]:
    plan = startup.plan
    yield utilizations(startup)
    yield _fixed_cache(startup)
    yield _batches(plan)
    yield _sequences(plan)
    yield _graphs(startup)
    if plan.kv_dtype.is_plain and _has_fp8_kernels(plan):
        yield [Change("kv_dtype", ("--kv-cache-dtype", "fp8"), "precision: an FP8 KV cache", 4)]


def ladders(startup: Startup, loading_only: bool = False) -> list[Ladder]:
    found = list(_loading(startup))
    if not loading_only:
        found += _running(startup)
    return [ladder for ladder in found if ladder]


def lighter_defaults(startup: Startup) -> Changes:
    run = startup.run(BAD)
    if run.phase == "mamba_cache" and startup.case.launch.max_num_seqs is None and run.blocks:
        return (seqs_change(2 ** int(math.log2(run.blocks))),)
    return ()


def unused(startup: Startup, worth_share: float) -> list[Change]:
    plan, run = startup.plan, startup.run(BEST)
    walked, total_bytes = run.walks[run.tightest], startup.units[run.tightest].gpu.total_bytes
    usual = default_utilization(plan.release, plan.sizing)
    worth_bytes = worth_share * walked.pool_bytes
    options = []
    if may_raise_share(startup) and (usual - plan.utilization) * total_bytes > worth_bytes:
        options.append(utilization_change(plan.utilization, usual))
    if plan.sees_media and walked.footprint.activations.profile_peak + 2 * GIB > worth_bytes:
        options.append(TEXT_ONLY)
    for split in context_splits(startup)[-1:]:
        options.append(replace(split[0], args=args_of(split)))
    return options


def for_the_job(startup: Startup) -> Changes:
    """Raise the limits that keep a server below its job, whatever its memory."""
    plan, needs = startup.plan, startup.case.needs
    changes, length = [], max(plan.batch.length, needs.request_tokens or 0)
    if plan.batch.length < length <= plan.batch.longest:
        changes.append(replace(length_change(None, length), cost=FREE, penalty=0.5))
    seqs = math.ceil(max(needs.concurrency, needs.kv_tokens / length) / engine_count(plan))
    if seqs > plan.batch.seqs:
        changes.append(replace(seqs_change(seqs), cost=FREE, penalty=0.5))
    return tuple(changes)
