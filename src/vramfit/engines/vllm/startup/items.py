"""A rank's memory, item by item, with each one's range and formula, and the resolved settings."""

from collections import Counter
from typing import Literal

from vramfit.engines.vllm.startup.phases import Walk
from vramfit.engines.vllm.startup.ranks import Startup, Unit
from vramfit.memory.ranges import BAD, BEST, GOOD
from vramfit.model.dtypes import Precision
from vramfit.result import Card, Item, PhasePeak, Rank, Settings, WeightPart
from vramfit.units import gib

Basis = Literal["exact", "calibrated", "observed"]
_EXACT_SHARE = 0.02  # of an item, which its range may span
_DEFAULTED = (
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "block_size",
)


def _sizes(walked: Walk) -> dict[str, float]:
    rank, running = walked.footprint, walked.footprint.activations
    scratch = max(running.profile_peak, running.workspace + running.forward_peak)
    return {
        "weights": rank.weights,
        "draft_weights": rank.draft,
        "lora_slots": rank.adapters,
        "moe_workspace": running.moe_peak,
        "activations": scratch - running.moe_peak,
        "attention_workspace": rank.attention_workspace,
        "cuda_graphs": rank.graphs,
        "cuda_context": rank.context + rank.early_libraries + rank.libraries,
        "communication": rank.communicators + rank.collectives + rank.connector,
        "exchange_buffers": rank.exchange,
        "runner_buffers": rank.runner + rank.slack,
        "unexplained": rank.unexplained,
        "kv_cache": walked.pool_bytes,
        "sizing_margin": walked.reserve_bytes,
        "load_staging": walked.staging_bytes,
        "draft_staging": walked.draft_staging_bytes,
        "graph_profile_cache": walked.graph_cache_bytes,
    }


def _formulas(startup: Startup, unit: Unit) -> dict[str, tuple[Basis, str]]:
    plan, demand, graphs = startup.plan, unit.demand, startup.graphs
    model, batch, launch = plan.model, plan.batch, plan.launch
    source = "tensors derived from the config"
    if model.basis == "headers":
        source = "safetensors headers"
    weights = f"{demand.layers} layers of {source}, over TP {plan.layout.tp}"
    if demand.offloaded_bytes:
        weights += f", less {gib(demand.offloaded_bytes)} offloaded"
    workspace = "the sparse indexer's or recurrent layers' shared buffer"
    if model.experts:
        workspace = (
            f"{batch.tokens * plan.layout.dp:,} tokens x top-{model.experts.top_k} x the wider of "
            f"{plan.layout.expert_width(model.experts):,} and {model.experts.input_width:,}, in "
            f"the {plan.moe.kernel} kernel"
        )
    encoder = f", the encoder on {demand.encoder.tokens:,} tokens" if demand.encoder.tokens else ""
    kernel_sized = demand.forward.moe_kernel_bytes > 0
    return {
        "weights": ("exact", weights),
        "draft_weights": ("exact", f"{plan.draft.layers} layers for {plan.draft.method}"),
        "lora_slots": (
            "exact",
            (
                f"{launch.max_loras} slots x rank {launch.max_lora_rank} x each linear layer's "
                "two sides"
            ),
        ),
        "moe_workspace": ("calibrated" if kernel_sized else "exact", workspace),
        "activations": (
            "calibrated",
            (
                f"the largest of one layer on {batch.tokens:,} tokens, the sampler on "
                f"{batch.seqs:,} x {model.vocab:,} logits{encoder} and a cold compile"
            ),
        ),
        "attention_workspace": ("exact", f"the buffers of {plan.backend.name}"),
        "cuda_graphs": (
            "calibrated",
            (
                f"{graphs.piecewise} piecewise and {graphs.full} full graphs x {demand.layers} "
                f"layers, up to {graphs.largest_tokens:,} tokens"
            ),
        ),
        "cuda_context": (
            "calibrated",
            f"the threads of {unit.gpu.multiprocessors} multiprocessors, and the kernel libraries",
        ),
        "communication": ("calibrated", f"NCCL and all-reduce buffers over {unit.gpu.link}"),
        "exchange_buffers": (
            "exact",
            f"batches of {batch.tokens:,} tokens on their way to other ranks' experts or stages",
        ),
        "runner_buffers": (
            "calibrated",
            "input, block-table and penalty buffers, and torch's slack",
        ),
        "unexplained": ("observed", "what the log shows beyond the prediction"),
        "kv_cache": (
            "calibrated",
            f"what is left of {plan.utilization:g} x the card, by {plan.sizing} sizing",
        ),
        "sizing_margin": (
            "calibrated",
            "left free: the larger of 1 GiB and 0.75 x the transient peak",
        ),
        "load_staging": (
            "calibrated",
            f"while loading with {launch.load_format}: staging, or a module being repacked",
        ),
        "draft_staging": (
            "calibrated",
            "while loading the draft: the loader's buffer and two cloned tensors",
        ),
        "graph_profile_cache": (
            "exact",
            "a temporary KV cache for graph profiling, one block a captured token or sequence",
        ),
    }


def _weight_parts(startup: Startup, unit: Unit) -> list[WeightPart]:
    demand, plain = unit.demand, startup.plan.dtype.label.lower()

    def name(precision: Precision | None) -> str:
        return precision.name if precision else plain

    sizes: Counter[tuple[str, str]] = Counter({("other", plain): demand.buffer_bytes})
    for (part, precision), size in demand.target.parts.items():
        sizes[part, name(precision)] += size
    if demand.draft:
        for (_, precision), size in demand.draft.weights.loaded.parts.items():
            sizes["draft", name(precision)] += size
    parts = [WeightPart(*key, size) for key, size in sizes.most_common() if size]
    if demand.offloaded_bytes:
        parts.append(WeightPart("offloaded", "", -demand.offloaded_bytes))
    return parts


def rank_of(startup: Startup, index: int) -> Rank:
    unit, walked = startup.units[index], startup.run(BEST).walks[index]
    best, good, bad = (_sizes(startup.run(scenario).walks[index]) for scenario in (BEST, GOOD, BAD))
    items = []
    for name, (basis, why) in _formulas(startup, unit).items():
        if best[name] or bad[name]:
            low, _, high = sorted((best[name], good[name], bad[name]))
            is_wide = basis == "exact" and high - low > _EXACT_SHARE * high
            label: Basis = "calibrated" if is_wide else basis
            items.append(Item(name, int(best[name]), int(low), int(high), label, why))
    return Rank(
        ranks=unit.ranks,
        gpu=Card(unit.gpu.name, unit.gpu.total_bytes, unit.gpu.used_bytes),
        weights_bytes=int(walked.footprint.loaded),
        weights=_weight_parts(startup, unit),
        items=items,
        phases=[
            PhasePeak(name, int(peak), int(limit)) for name, (peak, limit) in walked.peaks.items()
        ],
    )


def settings_of(startup: Startup) -> Settings:
    plan, launch = startup.plan, startup.case.launch
    return Settings(
        max_model_len=startup.run(BEST).length,
        max_num_seqs=plan.batch.seqs,
        max_num_batched_tokens=plan.batch.tokens,
        block_size=startup.cache.block_size(plan.batch.length),
        gpu_memory_utilization=plan.utilization,
        dtype=plan.dtype.value,
        kv_cache_dtype=plan.kv_dtype.value,
        tensor_parallel_size=launch.tensor_parallel_size,
        pipeline_parallel_size=launch.pipeline_parallel_size,
        data_parallel_size=launch.data_parallel_size,
        decode_context_parallel_size=launch.decode_context_parallel_size,
        enable_expert_parallel=launch.enable_expert_parallel,
        enable_chunked_prefill=plan.batch.chunked,
        attention_backend=plan.backend.name,
        defaults=[name for name in _DEFAULTED if getattr(launch, name) is None],
    )
