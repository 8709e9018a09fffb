"""Safetensors headers, folded as they are read."""

import math
import re
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache
from operator import attrgetter, sub

import msgspec
from msgspec import Struct

from vramfit.checkpoint.record import Size, Tensor
from vramfit.errors import ModelError

MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_EXPERT = re.compile(r"experts\.\d+\.")
_LAYER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")
Signature = tuple[str, str, tuple[int, ...]]  # name, dtype, shape


class InconsistentHeader(ModelError):
    """The header is readable, but does not describe its file."""


class _Entry(Struct, gc=False):
    dtype: str = ""
    shape: tuple[Size, ...] = ()
    data_offsets: tuple[int, int] = (0, 0)


class Shard(Struct):
    counts: Counter[Signature]
    name_hashes: array[int]  # to compare with the index, without keeping the names
    name_bytes: int
    size_bytes: int


_decode = msgspec.json.Decoder(dict[str, _Entry | None]).decode
_decode_raw = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


@cache
def dtype_bits(dtype: str) -> int:
    """From the name, so that a dtype which safetensors adds later needs no change here."""
    match = re.match(r"[A-Z]+(\d{1,2})", dtype)
    if not match and dtype != "BOOL":
        raise ModelError(f"A tensor has the unknown dtype {dtype[:20]!r}.")
    return int(match[1]) if match else 8


def tensor_bytes(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * dtype_bits(dtype) // 8


def header_length(start: bytes, size_bytes: int, shard: str) -> int:
    """The length that a shard's first bytes announce, checked before anything more is read."""
    if start.startswith(b"version "):
        raise ModelError(
            f"{shard} is a Git LFS pointer, not the weights.",
            "Run `git lfs pull`, or give the Hub id.",
        )
    length = int.from_bytes(start[:8], "little")
    if length > MAX_HEADER_BYTES:
        # The length is not quoted: it would expose the first 8 bytes of an arbitrary file.
        raise InconsistentHeader(f"{shard} announces a header past the limit of 100 MB.")
    if 8 + length > size_bytes:
        raise InconsistentHeader(f"{shard} is truncated inside its header.")
    return length


def parse_header(header: bytes, size_bytes: int, shard: str) -> Shard:
    try:
        try:
            found = _decode(header)
        except msgspec.ValidationError:  # `__metadata__` may have text under a key such as `shape`
            raw = _decode_raw(header)
            raw.pop("__metadata__", None)
            found = _decode(msgspec.json.encode(raw))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InconsistentHeader(f"{shard} has a malformed header: {error}.") from None
    found.pop("__metadata__", None)
    entries = list(filter(None, found.values()))
    names = _EXPERT.sub("experts.*.", "\0".join(found)).split("\0") if found else []
    if len(names) != len(entries):
        raise InconsistentHeader(f"{shard} has a malformed header.")
    offsets = list(map(attrgetter("data_offsets"), entries))
    begins, ends = [begin for begin, _ in offsets], [end for _, end in offsets]
    dtypes, shapes = map(attrgetter("dtype"), entries), map(attrgetter("shape"), entries)
    sized = Counter(zip(names, dtypes, shapes, map(sub, ends, begins, strict=False), strict=True))
    data_bytes = size_bytes - 8 - len(header)
    if [*sorted(begins), data_bytes] != [0, *sorted(ends)]:
        raise InconsistentHeader(
            f"{shard} holds {data_bytes:,} bytes of tensors, and its header describes "
            f"{max(ends, default=0):,}, or leaves gaps."
        )
    counts: Counter[Signature] = Counter()
    for (name, dtype, shape, span), count in sized.items():
        if not dtype or len(shape) > 16 or span != tensor_bytes(dtype, shape):
            raise InconsistentHeader(f"In {shard}, the shape and the offsets of {name} disagree.")
        counts[name, dtype, shape] += count
    return Shard(counts, array("q", map(hash, found)), sum(map(len, found)), size_bytes)


def fold_layers(counts: Iterable[tuple[Signature, int]]) -> tuple[Tensor, ...]:
    layers: defaultdict[tuple[Signature, int], list[int]] = defaultdict(list)
    for (name, dtype, shape), count in counts:
        if match := _LAYER.search(name):
            folded = f"{name[: match.start()]}#{name[match.end() :]}"
            layers[(folded, dtype, shape), count].append(int(match[0]))
        else:
            layers[(name, dtype, shape), count] = []
    return tuple(
        Tensor(*signature, tuple(sorted(numbers)), count)
        for (signature, count), numbers in sorted(layers.items())
    )
