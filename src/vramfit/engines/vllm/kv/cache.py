"""The KV cache's arithmetic: bytes in a block, and blocks in a request."""

from collections import Counter
from functools import lru_cache

from msgspec import Struct

from vramfit.engines.vllm.kv.groups import Group, group_pages
from vramfit.engines.vllm.kv.pages import (
    CacheOptions,
    Kind,
    cache_pages,
    pooled_stride_bytes,
    recurrent_bytes,
)
from vramfit.engines.vllm.releases import Packing
from vramfit.model.record import Model
from vramfit.units import ceil_div, round_up

_FP4_BLOCK_STRIDE = 50688  # the least common multiple of the FP4 entries and their alignment


class Table(Struct, frozen=True):
    """Groups that hold a request in the same number of blocks."""

    kind: Kind
    window: int
    block: int
    groups: int
    weight: float  # how many groups they count as in the logged concurrency


class Cache(Struct, frozen=True):
    tables: tuple[Table, ...]
    block_bytes: tuple[int, ...]  # by stage
    checked_block_bytes: tuple[int, ...]  # what the one-request check takes a block to be
    options: CacheOptions
    checkpoint_state_bytes: int

    def _blocks(self, table: Table, length: int, in_flight: int) -> int:
        """Mirrors v1.core.single_type_kv_cache_manager:max_allocated_blocks_per_request."""
        options = self.options
        if table.kind == "full":
            return ceil_div(ceil_div(length, options.layout.dcp), table.block)
        if table.kind == "sliding":
            return ceil_div(min(table.window - 1 + in_flight, length), table.block) + 1
        if table.kind == "chunked":
            return ceil_div(min(table.window + in_flight, length), table.block)
        if table.kind == "cross":
            return ceil_div(table.window, table.block)
        if table.kind == "ring":
            return 1
        if options.state_mode == "all":
            return ceil_div(length, table.block)
        if options.state_mode == "none":
            return 1 + options.draft_tokens
        if options.checkpoints:
            return 3 + options.draft_tokens
        return 2 + options.draft_tokens

    def request_blocks(self, length: int, in_flight: int) -> int:
        return sum(table.groups * self._blocks(table, length, in_flight) for table in self.tables)

    def concurrency(self, blocks: int, length: int, in_flight: int) -> float:
        """Mirrors v1.core.kv_cache_utils:get_max_concurrency_for_kv_cache_config."""
        request = sum(
            table.weight * self._blocks(table, length, in_flight) for table in self.tables
        )
        return max(blocks, 0) / request if request else 0.0

    def longest(self, blocks: int, limit: int, in_flight: int) -> int:
        """The longest request, up to `limit`, that so many blocks hold."""
        if self.request_blocks(limit, in_flight) <= blocks:
            return limit
        low, high = 0, limit
        while high - low > 1:
            middle = (low + high) // 2
            if self.request_blocks(middle, in_flight) <= blocks:
                low = middle
            else:
                high = middle
        return low

    def block_size(self, length: int) -> int:
        """The smallest of the groups' blocks, as vLLM reports it."""
        # Where layers share a compressed cache, the windows are rebuilt and not looked up.
        rebuilds_windows = any(table.kind == "ring" for table in self.tables)
        sizes = []
        for table in self.tables:
            if table.kind == "state" and self.options.state_mode == "none":
                sizes.append(length)  # an uncached state is one block of the whole context
            elif table.kind == "full" or not rebuilds_windows:
                sizes.append(table.block)
        return min(sizes, default=self.options.block_size)


def _slots(group: Group, groups: list[Group]) -> Counter[int]:
    """Older releases pad each packed page to the next page size of the full-attention group."""
    sizes = sorted({page.size_bytes for other in groups for page in other if page.kind == "full"})
    return Counter(
        next((s for s in sizes if s >= page.size_bytes), page.size_bytes) for page in group
    )


def _block_bytes(groups: list[Group], packing: Packing) -> int:
    if packing is Packing.TIGHT:
        return max((sum(page.size_bytes for page in group) for group in groups), default=0)
    slots: Counter[int] = Counter()
    for group in groups:
        slots |= _slots(group, groups)
    if packing is Packing.TUPLES:
        return sum(slots.keys()) * max(slots.values(), default=0)
    return sum(slots.elements())


def _share_of_full(group: Group, groups: list[Group]) -> float:
    full_bytes = sum(page.size_bytes for other in groups for page in other if page.kind == "full")
    return sum(_slots(group, groups).elements()) / full_bytes if full_bytes else 1


def _tables(groups: list[Group], weighs_by_bytes: bool) -> tuple[Table, ...]:
    tables: dict[tuple[Kind, int, int], Table] = {}
    for group in groups:
        key = group[0].kind, group[0].window, group[0].block
        known = tables.get(key, Table(*key, 0, 0))
        weight = _share_of_full(group, groups) if weighs_by_bytes else 1
        tables[key] = Table(*key, known.groups + 1, known.weight + weight)
    return tuple(tables.values())


def _checkpoint_state_bytes(model: Model, options: CacheOptions) -> int:
    """What a prefill exports at a block's end. Mamba-2 writes it straight into the cache."""
    if not options.checkpoints or options.state_mode != "align":
        return 0
    exporting = [state for state in model.states if state.kind != "mamba2"]
    return max((recurrent_bytes(state, options) for state in exporting), default=0)


@lru_cache(maxsize=4096)
def cache_of(model: Model, draft: Model | None, options: CacheOptions) -> Cache:
    release, stages = options.release, options.layout.stages
    draft_layers = (draft.layers if draft else model.mtp_layers)[: options.draft_layers]
    packed = model.has_compressed_attention or model.has_pooled_indexer
    pages = list(cache_pages(model, draft_layers, options))
    groups = group_pages(pages, options, len(model.layers), packed)

    packing = release.compressed_packing if packed else Packing.TIGHT
    stride_bytes = _FP4_BLOCK_STRIDE if packed and options.kv_dtype.is_fp4 else 1
    if model.has_pooled_indexer:
        stride_bytes = pooled_stride_bytes(model.attentions[0], options)
    with_draft = range(stages[-1].start, stages[-1].stop + len(draft_layers))
    block_bytes, checked_block_bytes = [], []
    for stage in (*stages[:-1], with_draft):
        own_groups = [[page for page in group if page.layer in stage] for group in groups]
        block_bytes.append(round_up(_block_bytes(own_groups, packing), stride_bytes))
        if packed and not release.groups_by_block_table:
            checked_block_bytes.append(_block_bytes(own_groups, Packing.TUPLES))
        else:
            checked_block_bytes.append(block_bytes[-1])
    return Cache(
        tables=_tables(groups, weighs_by_bytes=packed and release.concurrency_by_bytes),
        block_bytes=tuple(block_bytes),
        checked_block_bytes=tuple(checked_block_bytes),
        options=options,
        checkpoint_state_bytes=_checkpoint_state_bytes(model, options),
    )
