"""What one rank holds of a checkpoint once it is loaded."""

from bisect import bisect_left
from collections import Counter
from functools import lru_cache

from msgspec import Struct

from vramfit.memory.sharding import Sharding, rank_share, share_of
from vramfit.model.dtypes import Precision
from vramfit.model.record import Layer, Model, Owner, Weight
from vramfit.units import MIB, round_up

_SEGMENT_BYTES = 2 * MIB
_OWN_SEGMENT_BYTES = 10 * MIB
_MAX_SPLIT_BYTES = 20 * MIB
MROPE_FACTOR = 4  # a multimodal table is this much longer, for video
_FUSED_NAMES = {
    "qkv": "qkv_proj",
    **dict.fromkeys(("mlp_up", "shared_up"), "gate_up_proj"),
    **dict.fromkeys(("experts_up", "experts_down"), "experts"),
}


class Adapters(Struct, frozen=True, kw_only=True):
    slots: int
    rank: int
    expert_rank: int
    fully_sharded: bool
    targets: tuple[str, ...] | None
    on_vocabulary: bool  # the embedding and the head have slots too


class Build(Struct, frozen=True, kw_only=True):
    """Which modules of a checkpoint are built, and how."""

    how: Sharding
    owners: tuple[Owner, ...]
    layers: range
    has_embedding: bool
    has_head: bool
    has_ropes: bool
    latent: bool
    interleaved_mrope_factor: int
    splits_large_blocks: bool  # torch's allocator hands the rest of a segment to other tensors
    offloads_towers: bool
    adapters: Adapters | None = None
    embedding_as_head: bool = False


class Loaded(Struct):
    """One model on one rank. It is cached, so leave it unchanged."""

    parts: Counter[tuple[str, Precision | None]]
    total_bytes: int = 0
    adapter_bytes: int = 0
    embedding_bytes: int = 0
    embedding_adapter_bytes: int = 0
    layer_bytes: int = 0  # what can be offloaded
    largest_layer_bytes: int = 0
    largest_repacked_bytes: int = 0
    expert_bytes: int = 0


class _Allocation(Struct):
    """Modules that are fused into one tensor of values and one of scales."""

    copies: int
    value_bytes: int = 0
    scale_bytes: int = 0


def _rounding_bytes(size_bytes: int, splits_large_blocks: bool) -> int:
    """Torch counts a whole segment when it does not split the rest off (CUDACachingAllocator)."""
    if size_bytes < _OWN_SEGMENT_BYTES:
        return 0
    rest_bytes = round_up(size_bytes, _SEGMENT_BYTES) - size_bytes
    if rest_bytes <= MIB or (size_bytes >= _MAX_SPLIT_BYTES and not splits_large_blocks):
        return rest_bytes
    return 0


def _is_built(weight: Weight, model: Model, build: Build) -> bool:
    if weight.owner not in build.owners:
        return False
    if weight.fused_as == "embed":
        return build.has_embedding or (build.embedding_as_head and "per_layer" not in weight.name)
    if weight.fused_as == "head":
        return build.has_head and not model.tied
    return True


def _copies(weight: Weight, build: Build) -> int:
    if not weight.layers or weight.fused_as in ("embed", "head"):
        return 1
    if weight.owner in ("vision", "audio"):
        return len(weight.layers)
    first = bisect_left(weight.layers, build.layers.start)
    return bisect_left(weight.layers, build.layers.stop) - first


def _adapter_values(weight: Weight, adapters: Adapters, how: Sharding) -> float:
    """Each LoRA slot has an A and a B for each slice, and one of them is split."""
    names = {weight.name.rpartition(".")[2], _FUSED_NAMES.get(weight.fused_as)}
    is_adapted = weight.is_linear or (adapters.on_vocabulary and weight.split == "vocab")
    if not is_adapted or (adapters.targets and names.isdisjoint(adapters.targets)):
        return 0
    if experts := weight.routed_experts:
        slices = weight.elements / (experts.count * experts.width * experts.input_width)
        sides = experts.input_width + how.layout.expert_width(experts)
        return adapters.expert_rank * how.layout.local_experts(experts) * slices * sides
    share = rank_share(weight, None, how)
    if weight.split == "vocab":  # one side has a row for every token, on every rank
        return adapters.rank * (weight.rows + weight.columns)
    if weight.split == "columns":
        split_side, other_side = weight.columns, weight.rows
    else:
        split_side, other_side = weight.rows, weight.columns
    if adapters.fully_sharded:
        return adapters.rank * (other_side * share + split_side * share)
    return adapters.rank * (other_side + split_side * share)


def _rope_bytes(model: Model, build: Build) -> int:
    size_bytes = 0
    for table in model.ropes:
        positions = table.positions
        if table.multimodal and table.interleaved:
            positions *= build.interleaved_mrope_factor
        elif table.multimodal:
            positions *= MROPE_FACTOR
        value_bytes = 4 if table.float32 else build.how.dtype_bytes
        size_bytes += positions * table.dim * value_bytes
    return size_bytes


@lru_cache(maxsize=4096)
def load(model: Model, build: Build) -> Loaded:
    how = build.how
    loaded = Loaded(Counter())
    allocations: dict[tuple[object, ...], _Allocation] = {}
    in_layer: Counter[Layer | None] = Counter()
    for weight in model.weights:
        copies = _copies(weight, build)
        if not copies or not _is_built(weight, model, build):
            continue
        share = share_of(weight, how)
        size_bytes = share.value_bytes + share.scale_bytes
        if share.precision and build.latent and "kv_b_proj" in weight.name:
            size_bytes += weight.elements * how.dtype_bytes // how.layout.tp  # a dequantized copy
        if how.query_copies > 1 and "kv_b_proj" in weight.name:  # the keys' half, gathered
            size_bytes += weight.elements // 2 * how.dtype_bytes * how.query_copies // how.layout.tp
        part = "embeddings" if weight.part == "head" else weight.part
        loaded.parts[part, share.precision] += size_bytes * copies

        tensor = weight.name if weight.split == "vocab" else weight.fused_as
        fused = allocations.setdefault((tensor, weight.owner, weight.layers), _Allocation(copies))
        fused.value_bytes += share.value_bytes
        fused.scale_bytes += share.scale_bytes

        is_expert = weight.split == "experts"
        if share.precision or (is_expert and how.expert_format.repacks_plain_weights):
            loaded.largest_repacked_bytes = max(loaded.largest_repacked_bytes, fused.value_bytes)
        if weight.layer or (build.offloads_towers and weight.owner != "target"):
            loaded.layer_bytes += size_bytes * copies
            in_layer[weight.layer] += size_bytes
        if is_expert:
            loaded.expert_bytes += size_bytes * copies
        if weight.fused_as == "embed":
            loaded.embedding_bytes = max(loaded.embedding_bytes, size_bytes)
        if build.adapters:
            values = _adapter_values(weight, build.adapters, how) * build.adapters.slots
            adapter_bytes = int(values * how.dtype_bytes * copies)
            loaded.adapter_bytes += adapter_bytes
            if weight.fused_as == "embed":
                loaded.embedding_adapter_bytes = adapter_bytes
    if model.tied and build.has_head:
        # A tied head is wrapped as an embedding once more, and its logits have slots too.
        loaded.adapter_bytes += 2 * loaded.embedding_adapter_bytes
    if build.has_ropes:
        loaded.parts["rope tables", None] += _rope_bytes(model, build)
    for fused in allocations.values():
        for size_bytes in (fused.value_bytes, fused.scale_bytes):
            rounding_bytes = _rounding_bytes(size_bytes, build.splits_large_blocks)
            loaded.parts["other", None] += fused.copies * rounding_bytes
    loaded.total_bytes = loaded.parts.total()
    loaded.largest_layer_bytes = max(in_layer.values(), default=0)
    return loaded
