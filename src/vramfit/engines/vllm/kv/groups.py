"""Layers that share a block table. Mirrors v1.core.kv_cache_planning:get_kv_cache_groups."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable

from msgspec.structs import replace

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.kv.pages import CacheOptions, Page
from vramfit.units import ceil_div, round_up

Group = list[Page]


def _bucket(pages: Iterable[Page], key: Callable[[Page], Hashable]) -> list[Group]:
    buckets: dict[Hashable, Group] = {}
    for page in pages:
        buckets.setdefault(key(page), []).append(page)
    return list(buckets.values())


def _table(page: Page) -> Hashable:
    return page.kind, page.window, page.block


def _deal(bucket: Group, hands: int) -> list[Group]:
    by_size = _bucket(bucket, lambda page: page.size_bytes)
    return [[page for same in by_size for page in same[hand::hands]] for hand in range(hands)]


def _equalised(pages: Group, options: CacheOptions) -> Group:
    largest = max(page.size_bytes for page in pages)
    equal = []
    for page in pages:
        ratio, rest = divmod(largest, page.size_bytes)
        if rest and not options.release.pads_odd_pages:
            raise Refusal(
                Topic.OTHER, "This release cannot bring these layers' KV cache pages to one size."
            )
        block = page.block
        if not rest and page.kind != "state":  # the others are padded
            block *= ratio
        equal.append(replace(page, block=block, size_bytes=largest))
    return equal


def _equal_groups(pages: Group, options: CacheOptions, target_layers: int) -> list[Group]:
    """Mirrors _get_kv_cache_groups_uniform_page_size."""
    release, pages = options.release, _equalised(pages, options)
    if release.groups_by_block_table:
        buckets = _bucket(pages, _table)
    else:
        buckets = _bucket(pages, lambda page: (_table(page), page.shape))
    counts = []
    for bucket in buckets:
        is_draft_window = bucket[0].kind == "sliding" and bucket[0].layer >= target_layers
        if release.lone_window_draft_sizes_groups or not is_draft_window:
            counts.append(len(bucket))
    size = min(counts)
    if max(counts) < 1.5 * size:  # padding a little beats many small groups
        size = max(counts)
    return [group for bucket in buckets for group in _deal(bucket, ceil_div(len(bucket), size))]


def _page_counts(bucket: Group) -> Counter[int]:
    return Counter(page.size_bytes for page in bucket)


def _repeats(bucket: Group) -> int:
    """How often the bucket repeats one set of page sizes, or 0 if it is no such repetition."""
    counts = set(_page_counts(bucket).values())
    return counts.pop() if len(counts) == 1 else 0


def _repeats_per_group(buckets: list[Group]) -> int:
    """The count that pads least, and splits no bucket of mixed pages. 0 if there is none such."""
    mixed = [bucket for bucket in buckets if len(_page_counts(bucket)) > 1]
    least = max(map(_repeats, mixed), default=0)
    if not least:
        return 0
    repeats = [_repeats(bucket) for bucket in buckets]

    def padding(size: int) -> int:
        return sum(round_up(count, size) - count for count in repeats)

    return min(range(max(repeats), least - 1, -1), key=padding)


def _packed_groups(pages: Group) -> list[Group]:
    """Unequal pages, packed side by side. Mirrors _get_packed_kv_cache_groups."""
    buckets = _bucket(pages, _table)
    per_group = _repeats_per_group(buckets)

    def hands(bucket: Group) -> int:
        if per_group and _repeats(bucket):
            return ceil_div(_repeats(bucket), per_group)
        return 1

    def is_flexible(bucket: Group) -> bool:
        """Such a bucket is dealt into as many groups as it takes to widen no block."""
        return bucket[0].kind in ("ring", "state") or (
            bucket[0].kind == "sliding" and not per_group
        )

    def least_bytes(bucket: Group) -> int:
        most_hands = len(bucket) if is_flexible(bucket) else hands(bucket)
        counts = _page_counts(bucket).items()
        return sum(ceil_div(count, most_hands) * size_bytes for size_bytes, count in counts)

    block_bytes = max(map(least_bytes, buckets))
    groups = []
    for bucket in buckets:
        count = hands(bucket)
        if is_flexible(bucket):
            pages_in_block = max(block_bytes // bucket[0].size_bytes, 1)
            count = max(count, ceil_div(len(bucket), pages_in_block))
        groups += _deal(bucket, count)
    return groups


def group_pages(
    pages: Group, options: CacheOptions, target_layers: int, packed: bool
) -> list[Group]:
    if not options.hybrid and not packed and any(page.kind == "full" for page in pages):
        if any(page.kind == "state" for page in pages):
            raise Refusal(
                Topic.HYBRID, "A model with recurrent layers needs the hybrid KV cache manager."
            )
        pages = [
            page if page.kind == "cross" else replace(page, kind="full", window=0) for page in pages
        ]
    if len(buckets := _bucket(pages, _table)) <= 1:
        return buckets
    if packed:
        return _packed_groups(pages)
    return _equal_groups(pages, options, target_layers)
