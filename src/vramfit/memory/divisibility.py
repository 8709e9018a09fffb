"""The shapes that a parallel layout must divide."""

from collections.abc import Iterator
from functools import lru_cache

from msgspec import Struct

from vramfit.memory.layout import Layout
from vramfit.model.dtypes import INT4, Scheme
from vramfit.model.record import Attention, Layer, Model, Weight

_SMALLEST_GROUP = 32  # that a kernel halves a larger one down to


class Leeway(Struct, frozen=True, kw_only=True):
    """What spares a launch some of the rules."""

    latent: bool  # the cache is one latent a token, with no heads to divide
    requantized: bool  # the checkpoint's own groups play no part
    dcp_spans_kv_heads: bool
    refines_expert_blocks: bool


def _context_problems(attention: Attention, layout: Layout, leeway: Leeway) -> Iterator[str]:
    if attention.window:
        yield "Decode context parallelism does not work with sliding or chunked attention."
    if leeway.latent:
        return
    copies = layout.tp // attention.kv_heads
    group = attention.heads // attention.kv_heads
    may_span = leeway.dcp_spans_kv_heads and copies > 0 and attention.gated
    if layout.dcp > copies and not may_span:
        yield (
            f"With {attention.kv_heads} KV heads on {layout.tp} ranks, decode context parallelism "
            f"can be at most {max(copies, 1)}."
        )
    elif group % min(layout.dcp, copies):
        yield f"{group} query heads a KV head cannot be divided {layout.dcp} ways."


def _attention_problems(attention: Attention, layout: Layout, leeway: Leeway) -> Iterator[str]:
    tp, kv_heads = layout.tp, attention.kv_heads
    if attention.heads % tp:
        yield f"{attention.heads} attention heads cannot be divided among {tp} ranks."
    if attention.output_groups % tp:
        yield f"{attention.output_groups} output groups cannot be divided among {tp} ranks."
    if kv_heads % tp and tp % kv_heads:
        yield f"{kv_heads} KV heads can be neither divided nor copied evenly among {tp} ranks."
    if layout.dcp > 1:
        yield from _context_problems(attention, layout, leeway)


def _layer_problems(layer: Layer, layout: Layout, leeway: Leeway) -> Iterator[str]:
    tp = layout.tp
    if layer.attention:
        yield from _attention_problems(layer.attention, layout, leeway)
    if state := layer.state:
        if state.heads % tp:
            yield f"{state.heads} recurrent heads cannot be divided among {tp} ranks."
        copies_its_group = state.kind == "mamba2" and state.groups == 1
        if state.groups % tp and not copies_its_group:
            yield f"{state.groups} recurrent groups cannot be divided among {tp} ranks."
    if layer.mlp_width % tp:
        yield f"An MLP width of {layer.mlp_width} cannot be divided among {tp} ranks."
    if layer.experts and not layout.ep and layer.experts.width % layout.expert_ranks:
        yield (
            f"An expert width of {layer.experts.width} cannot be divided among "
            f"{layout.expert_ranks} ranks."
        )


def _shared_cache_problems(model: Model, layout: Layout) -> Iterator[str]:
    for stage in layout.stages[1:]:
        for layer in model.layers[stage.start : stage.stop]:
            if layer.attention and layer.attention.shares_kv_of not in (None, *stage):
                yield "Layers that share a KV cache cannot be on different pipeline stages."


def _split_width(weight: Weight, layout: Layout, scheme: Scheme, leeway: Leeway) -> int:
    """The side of a quantized matrix that a rank's share must keep in whole groups, or 0."""
    if experts := weight.routed_experts:
        if scheme.block_rows > 1 and not leeway.refines_expert_blocks:
            return layout.expert_width(experts)
        return 0
    is_replicated = weight.part == "shared experts" and layout.sequence_parallel
    if weight.split != "columns" or is_replicated or layout.tp == 1:
        return 0
    return weight.columns // layout.tp


def _group_problems(model: Model, layout: Layout, leeway: Leeway) -> Iterator[str]:
    scheme = model.scheme
    if not scheme or not scheme.group or leeway.requantized:
        return
    for weight in model.weights:
        if weight.owner != "target" or weight.precision != scheme.precision:
            continue
        if (experts := weight.routed_experts) and scheme.precision == INT4:
            width = layout.expert_width(experts)
            if width % min(scheme.group, _SMALLEST_GROUP):
                yield f"Each rank's experts would be {width} wide, which no INT4 group divides."
        width = _split_width(weight, layout, scheme, leeway)
        if width % scheme.group:
            yield (
                f"Each rank's {weight.part} would be {width} wide, which is not a multiple "
                f"of the quantization block, {scheme.group}."
            )


def _problems(model: Model, layout: Layout, leeway: Leeway) -> Iterator[str]:
    if layout.tp % layout.dcp:
        yield f"Decode context parallelism of {layout.dcp} must divide the TP size, {layout.tp}."
    for layer in dict.fromkeys(model.layers):
        yield from _layer_problems(layer, layout, leeway)
    yield from _shared_cache_problems(model, layout)
    yield from _group_problems(model, layout, leeway)


@lru_cache(maxsize=4096)
def layout_problem(model: Model, layout: Layout, leeway: Leeway) -> str | None:
    return next(_problems(model, layout, leeway), None)
