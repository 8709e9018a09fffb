"""Why a phase fails, in one sentence."""

from collections import Counter

from vramfit.engines.vllm.config.draft import Method
from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.kv.capacity import capacity_of
from vramfit.engines.vllm.startup.demand import Demand
from vramfit.engines.vllm.startup.phases import Walk
from vramfit.engines.vllm.startup.ranks import Run, Startup, Unit
from vramfit.engines.vllm.startup.weights import offload_obstacle
from vramfit.model.dtypes import FP32
from vramfit.units import GIB, gib
from vramfit.wording import counted, listed


def _still_unquantized(plan: Plan, demand: Demand) -> str:
    parts, total_bytes = demand.target.parts, demand.target.total_bytes
    if all(precision in (None, FP32) for _, precision in parts):
        return ""
    plain: Counter[str] = Counter()
    for (part, precision), size_bytes in parts.items():
        if not precision and part not in ("other", "rope tables"):
            plain[part] = size_bytes
    if plain.total() < 0.2 * total_bytes:
        return ""
    names = [part for part, size_bytes in plain.most_common(4) if size_bytes > 0.02 * total_bytes]
    return f"; {gib(plain.total())} of them ({listed(names)}) is still {plan.dtype.label}"


def _profile_cause(plan: Plan, unit: Unit, walked: Walk) -> str:
    """What makes the profile run large."""
    running, batch, media_tokens = (
        walked.footprint.activations,
        plan.batch,
        unit.demand.encoder.tokens,
    )
    forward_bytes = running.workspace + running.forward_peak
    sampler_bytes = running.workspace + running.sampler_peak
    if media_tokens and running.profile_peak > 1.5 * max(forward_bytes, sampler_bytes):
        return (
            f"encoding {media_tokens:,} tokens of images or video takes {gib(running.profile_peak)}"
        )
    if running.sampler_peak > forward_bytes:
        return f"sampling {batch.seqs:,} sequences takes {gib(sampler_bytes)}"
    subject = f"a batch of {batch.tokens:,} tokens"
    if not batch.chunked:
        subject = f"without chunked prefill, {subject}"
    if plan.model.experts:
        subject += f" through a top-{plan.model.experts.top_k} MoE"
    return f"{subject} takes {gib(forward_bytes)}"


def _draft_cause(plan: Plan, demand: Demand) -> str:
    if not demand.draft or demand.draft_bytes < GIB:
        return ""
    (_, precision), _ = demand.draft.weights.loaded.parts.most_common(1)[0]
    kind = "MTP layer" if plan.draft.method is Method.MTP else "draft"
    return f", and the {(precision or plan.dtype).label} {kind} adds {gib(demand.draft_bytes)}"


def _other_uses(plan: Plan, unit: Unit, walked: Walk) -> dict[str, float]:
    """What the user could do without, beside the profile run's peak."""
    rank, launch = walked.footprint, plan.launch
    slots = counted(launch.max_loras, "slot")
    return {
        f"LoRA holds {gib(rank.adapters)} in {slots} of rank {launch.max_lora_rank}": rank.adapters,
        f"the draft holds {gib(rank.draft)}": rank.draft,
    }


def _largest_use(plan: Plan, unit: Unit, walked: Walk, more: dict[str, float]) -> tuple[str, float]:
    """The largest term that a flag can shrink, and its size."""
    profile = _profile_cause(plan, unit, walked) + _draft_cause(plan, unit.demand)
    uses = {
        profile: walked.footprint.activations.profile_peak,
        **_other_uses(plan, unit, walked),
        **more,
    }
    return max(uses.items(), key=lambda use: use[1])


def _others(unit: Unit) -> dict[str, float]:
    return {f"other processes hold {gib(unit.gpu.used_bytes)}": unit.gpu.used_bytes}


def _free_memory(plan: Plan, unit: Unit, walked: Walk) -> str:
    requested_bytes, free_bytes = walked.peaks["free_memory"]
    cause = "the CUDA context and NCCL come first"
    if unit.gpu.used_bytes:
        cause = f"other processes hold {gib(unit.gpu.used_bytes)}"
        if unit.gpu.holders:
            cause += f" ({', '.join(unit.gpu.holders[:3])})"
    return (
        f"A utilization of {plan.utilization:g} asks for {gib(requested_bytes)}, and only "
        f"{gib(max(free_bytes, 0))} is free: {cause}."
    )


def _load(plan: Plan, unit: Unit, walked: Walk) -> str:
    demand, launch = unit.demand, plan.launch
    weights_bytes, free_bytes = walked.footprint.weights, max(walked.free_bytes, 0)
    text = f"The weights take {gib(weights_bytes)}"
    if launch.cpu_offload_gb and offload_obstacle(plan):
        text += " (--cpu-offload-gb does nothing here)"
    elif demand.offloaded_bytes:
        text += f" even after {gib(demand.offloaded_bytes)} is offloaded"
    if weights_bytes < free_bytes and walked.staging_bytes:
        what = f"the {launch.load_format} loader" if demand.staging.floor_bytes else "loading them"
        text += f", {what} needs {gib(walked.staging_bytes)} more"
    text += f", and the {unit.gpu.short_name} has {gib(free_bytes)} free"
    if unit.gpu.used_bytes > GIB / 4:
        text += f", as other processes hold {gib(unit.gpu.used_bytes)}"
    return f"{text}{_still_unquantized(plan, demand)}."


def _draft_load(unit: Unit, walked: Walk) -> str:
    rank, draft = walked.footprint, unit.demand.draft
    room_bytes = max(walked.free_bytes - rank.weights - rank.adapters, 0)
    if not (draft and draft.staging.floor_bytes):
        needed = gib(rank.draft + unit.demand.draft_dropped_bytes)
        text = f"The draft needs {needed} while it loads, and the target leaves {gib(room_bytes)}"
        if rank.adapters > rank.draft:
            text += f" beside {gib(rank.adapters)} of LoRA slots"
        return f"{text}."
    opening = (
        f"The {draft.staging.load_format} loader stages the draft in a buffer of at least "
        f"{gib(draft.staging.floor_bytes)}"
    )
    if walked.stranded_bytes:
        return (
            f"{opening}, a raw cudaMalloc that INSTANTTENSOR_MAX_FREE_MEM_USAGE does not lower, "
            "while torch still caches the memory that repacked the target."
        )
    return f"{opening}, and the weights leave {gib(max(room_bytes - rank.draft, 0))}."


def _kv_cache(startup: Startup, run: Run, unit: Unit, walked: Walk) -> str:
    plan, pool_bytes = startup.plan, walked.pool_bytes
    needed_bytes = startup.request_bytes(run.length, unit.stage)
    text = f"One request of {run.length:,} tokens"
    if plan.launch.max_model_len is None:
        text += " (the default --max-model-len)"
    text += f" needs {gib(needed_bytes)} of KV cache"
    if plan.latent and plan.layout.tp > plan.layout.dcp:
        text += " on every rank, as TP does not divide an MLA cache"
    if pool_bytes > 0:
        text += f", and {gib(pool_bytes)} is left"
    else:
        text += f", and the budget is already {gib(-pool_bytes)} overdrawn"
    if needed_bytes <= pool_bytes:
        text += ", less the block that vLLM reserves"
    use, use_bytes = _largest_use(plan, unit, walked, {})
    if plan.is_extensible and plan.utilization * unit.gpu.total_bytes > walked.free_bytes:
        use, use_bytes = _largest_use(plan, unit, walked, _others(unit))
    if plan.launch.has_fixed_cache:
        text += ", as the launch fixes the cache's size"
    elif use_bytes > max(min(needed_bytes, 2 * run.shortfall_bytes), 0.08 * unit.gpu.total_bytes):
        text += f": {use}"
    elif pool_bytes <= 0:
        allowed_bytes = unit.gpu.total_bytes * plan.utilization
        text += (
            f": the weights take {gib(walked.footprint.loaded)} of the {gib(allowed_bytes)} allowed"
        )
    return f"{text}."


def _mamba_cache(startup: Startup, unit: Unit, walked: Walk) -> str:
    pool_bytes = walked.peaks["mamba_cache"].limit_bytes
    blocks = int(pool_bytes // startup.cache.block_bytes[unit.stage])
    text = f"Each of {startup.plan.batch.seqs:,} sequences"
    if startup.plan.launch.max_num_seqs is None:
        text += " (the default --max-num-seqs)"
    return f"{text} needs a Mamba cache block for graph capture, and the pool has {blocks:,}."


def _too_small(startup: Startup, run: Run) -> str:
    needs, plan = startup.case.needs, startup.plan
    held = capacity_of(plan, startup.cache, run.blocks, run.length)
    if needs.request_tokens and needs.request_tokens > run.length:
        return (
            f"The server starts, but its context is {run.length:,} tokens, and a request of the "
            f"job has {needs.request_tokens:,}."
        )
    opening = "The server starts, but"
    if held.engines > 1:
        opening += f" over its {held.engines} engines it"
    if held.requests >= needs.concurrency:
        text = f"{opening} holds {held.tokens:,} KV tokens"
        if run.concurrency > plan.batch.seqs:
            text += f" in its {held.engines * plan.batch.seqs:,} sequences (--max-num-seqs)"
        return f"{text}, and the job needs {needs.kv_tokens:,}."
    text = f"{opening} holds {held.requests:.2f} requests of {held.request_len:,} tokens"
    if held.capped_by_max_num_seqs:
        text = f"{opening} runs at most {held.requests:,.0f} requests at once (--max-num-seqs)"
    return f"{text}, and the job needs {needs.concurrency:g}."


def _overflow(plan: Plan, run: Run, unit: Unit, walked: Walk) -> str:
    rank, excess, more = walked.footprint, gib(run.shortfall_bytes), _others(unit)
    if run.phase == "warmup":
        if plan.launch.has_fixed_cache:
            more[f"the launch fixes the cache at {gib(walked.pool_bytes)}"] = walked.pool_bytes
        cause, _ = _largest_use(plan, unit, walked, more)
        return (
            f"Warm-up beside the full KV cache and {gib(rank.graphs)} of CUDA graphs "
            f"is {excess} over the card: {cause}."
        )
    if walked.graph_cache_bytes:
        trial = f"graph profiling takes a temporary KV cache of {gib(walked.graph_cache_bytes)}"
        more[trial] = walked.graph_cache_bytes + rank.activations.workspace
    cause, _ = _largest_use(plan, unit, walked, more)
    return f"The profile run is {excess} over the card: {cause}."


def cause_of(startup: Startup, run: Run) -> str:
    plan, unit, walked = startup.plan, startup.units[run.unit], run.walks[run.unit]
    match run.phase:
        case None:
            return _too_small(startup, run)
        case "free_memory":
            return _free_memory(plan, unit, walked)
        case "load":
            return _load(plan, unit, walked)
        case "draft_load":
            return _draft_load(unit, walked)
        case "kv_cache":
            return _kv_cache(startup, run, unit, walked)
        case "mamba_cache":
            return _mamba_cache(startup, unit, walked)
        case _:
            return _overflow(plan, run, unit, walked)
