"""A startup as the records and sentences of a report."""

from collections.abc import Callable, Iterator
from typing import Literal

from vramfit.engines.sglang.startup import RESERVED_TOKENS, Run, Startup, media_bytes
from vramfit.memory.ranges import BEST, Scenario
from vramfit.result import Card, Item, PhasePeak, Rank, SglangSettings, WeightPart
from vramfit.units import gib


def settings_of(startup: Startup) -> SglangSettings:
    plan, launch = startup.plan, startup.case.launch
    given = {argument.name.removesuffix("_decode") for argument in launch.arguments}
    chosen = (
        "mem_fraction_static",
        "chunked_prefill_size",
        "page_size",
        "cuda_graph_max_bs",
        "context_length",
        "max_running_requests",
        "kv_cache_dtype",
    )
    return SglangSettings(
        mem_fraction_static=startup.fraction,
        chunked_prefill_size=plan.chunk,
        page_size=plan.page,
        cuda_graph_max_bs=startup.graphs.batch,
        context_length=plan.context,
        max_running_requests=startup.run(BEST).requests,
        dtype=plan.dtype.value,
        kv_cache_dtype=plan.kv_dtype,
        attention_backend=plan.backend,
        tp_size=launch.tp_size,
        pp_size=launch.pp_size,
        dp_size=launch.parallelism.dp,
        attn_dp_size=plan.groups,
        ep_size=plan.expert_ranks,
        defaults=[name for name in chosen if name not in given],
    )


def _items(startup: Startup, index: int) -> Iterator[Item]:
    price = startup.prices[startup.units[index].stage]
    sizes: dict[str, tuple[Callable[[Run], float], str]] = {
        "cuda_context": (
            lambda run: run.loadings[index].context_bytes,
            "The context and communicators, which are gone before free memory is first read.",
        ),
        "weights": (
            lambda run: run.loadings[index].target_bytes,
            "This rank's share of each module, with FP32 rope tables and what repacking adds.",
        ),
        "draft_weights": (
            lambda run: run.loadings[index].draft_bytes,
            "With an embedding and head that it may give up after sizing.",
        ),
        "kv_cache": (
            lambda run: (
                run.tokens * (price.token_bytes + price.overrun_bytes)
                + price.fixed_bytes
                + run.states.size_bytes
            ),
            "The fraction of the free memory, less the weights: tokens, and recurrent states.",
        ),
        "runner_buffers": (
            lambda run: run.slack.request_table_bytes,
            "The request table: 4 bytes x running requests x context.",
        ),
        "attention_workspace": (lambda run: run.slack.workspace_bytes, "The backend's own buffer."),
        "exchange_buffers": (
            lambda run: run.slack.exchange_bytes,
            "All-to-all buffers, and symmetric memory.",
        ),
        "cuda_graphs": (
            lambda run: run.slack.graph_bytes,
            "Decode graphs with their page tables and logits, and prefill graphs.",
        ),
        "activations": (
            lambda run: run.slack.activation_bytes,
            "A full prefill that no graph holds, and the sampler's logits.",
        ),
    }
    for name, (size_of, why) in sizes.items():
        sizes_bytes = [int(size_of(startup.run(scenario))) for scenario in Scenario]
        basis: Literal["exact", "calibrated"] = (
            "exact" if len(set(sizes_bytes)) == 1 else "calibrated"
        )
        if sizes_bytes[BEST]:
            yield Item(name, sizes_bytes[BEST], min(sizes_bytes), max(sizes_bytes), basis, why)


def rank_of(startup: Startup, index: int) -> Rank:
    unit, run = startup.units[index], startup.run(BEST)
    loading, total_bytes = run.loadings[index], unit.gpu.total_bytes
    weights_bytes = int(loading.target_bytes + loading.draft_bytes)
    parts = [
        WeightPart(part, precision.name if precision else "", size_bytes)
        for (part, precision), size_bytes in startup.parts[unit.stage].most_common()
    ]
    peak_bytes = total_bytes - run.left_bytes[index] + run.slack.activation_bytes
    phases = [PhasePeak("load", int(total_bytes - loading.room_to_load_bytes), total_bytes)]
    if run.phase == "kv_cache":
        phases.append(PhasePeak("kv_cache", int(run.shortfall_bytes), 0))
    return Rank(
        ranks=unit.ranks,
        gpu=Card(unit.gpu.name, total_bytes, unit.gpu.used_bytes),
        weights_bytes=weights_bytes,
        weights=parts,
        items=list(_items(startup, index)),
        phases=[*phases, PhasePeak("warmup", int(peak_bytes), total_bytes)],
    )


def _largest_in_slack(run: Run) -> str:
    sizes = {
        "the request table takes": run.slack.request_table_bytes,
        "the attention workspace takes": run.slack.workspace_bytes,
        "communication buffers take": run.slack.exchange_bytes,
        "CUDA graphs take": run.slack.graph_bytes,
    }
    name = max(sizes, key=sizes.__getitem__)
    return f"{name} {gib(sizes[name])}"


def cause_of(startup: Startup, run: Run) -> str:
    loading, gpu = run.loadings[run.unit], startup.units[run.unit].gpu
    fraction = f"A fraction of {run.fraction:.3g}"
    if startup.case.launch.mem_fraction_static is None:
        fraction += " (the default)"
    allowed = f"{fraction} allows {gib(run.fraction * loading.before_bytes)}"
    taken = gib(loading.before_bytes - loading.after_bytes + media_bytes(startup.plan))
    kept = f"{fraction} leaves {gib((1 - run.fraction) * loading.before_bytes)} outside the pool"
    loaded = gib(loading.target_bytes + max(loading.building_bytes, loading.draft_bytes))
    match run.phase:
        case "free_memory":
            return "One rank has under 90% of another's free memory, which SGLang refuses."
        case "load" | "draft_load":
            return (
                f"Loading takes {loaded}, and the {gpu.short_name} has "
                f"{gib(loading.before_bytes)} free."
            )
        case "mamba_cache":
            return (
                f"{allowed} and the weights take {taken}, which leaves {run.states.slots} state "
                "slots: too few for one request."
            )
        case "kv_cache" if run.tokens:
            return (
                f"{allowed}, which gives {run.tokens:,} tokens: too few for one request's "
                "window or page."
            )
        case "kv_cache":
            fixed_bytes = run.states.size_bytes + startup.price.fixed_bytes
            states = f" and fixed pools {gib(fixed_bytes)}" if fixed_bytes else ""
            return f"{allowed}, and the weights take {taken}{states}: no KV pool is left."
        case "warmup":
            return (
                f"{kept}, which is {gib(run.shortfall_bytes)} too little to capture graphs: "
                f"{_largest_in_slack(run)}."
            )
    if run.dies_under_load:
        return (
            f"{kept}. The server starts with {gib(min(run.left_bytes))} free, and its first full "
            f"prefill needs {gib(run.slack.activation_bytes)}."
        )
    capacity = startup.capacity(BEST)
    return (
        f"The server starts, but holds only {capacity.tokens:,} tokens, or {capacity.requests:.1f} "
        f"requests of {capacity.request_len:,}, and the longest request is "
        f"{max(run.length - RESERVED_TOKENS, 0):,}."
    )


def notes_of(startup: Startup) -> Iterator[str]:
    run, plan = startup.run(BEST), startup.plan
    if not run.phase and run.states.requests is not None and run.requests == run.states.requests:
        yield (
            f"The recurrent states allow {run.requests:,} requests at once "
            "(--mamba-full-memory-ratio)."
        )
    if plan.sees_media:
        yield (
            "SGLang keeps no budget for encoding images, so large ones may still run it out of "
            "memory."
        )
