"""GPU memory that a loader's library stages beside the weights."""

from collections import Counter
from functools import lru_cache

from msgspec import Struct

from vramfit.checkpoint.headers import tensor_bytes
from vramfit.model.record import Model
from vramfit.units import GIB, MIB, round_up

_USUAL_SHARD_BYTES = 10 * GIB  # without headers; few checkpoints have larger ones
_OVERLAPPED_SHARE = 0.9
_PAGE_BYTES = 4096


class Staging(Struct, frozen=True, kw_only=True):
    load_format: str
    floor_bytes: int = 0  # always taken
    elastic_bytes: int = 0  # taken instead if it is larger, as far as there is room
    free_share: float = 1.0  # of the driver's free memory, which the buffer may not exceed
    clone_bytes: int = 0
    outside_torch: bool = False  # a raw cudaMalloc cannot use what torch has cached

    def peak_bytes(self, free_bytes: int) -> int:
        """The least free memory that the load needs, or what it takes where there is more."""
        if not self.floor_bytes:
            return 0
        budget = int(free_bytes * self.free_share)
        if self.floor_bytes > budget:
            return max(int(self.floor_bytes / self.free_share), self.floor_bytes + self.clone_bytes)
        return max(self.floor_bytes, min(self.elastic_bytes, budget)) + self.clone_bytes


class InstantTensor(Struct, frozen=True, kw_only=True):
    """The library's INSTANTTENSOR_ variables."""

    backend: str = ""
    concurrency: int | None = None
    chunk_size: int | None = None
    io_depth: int | None = None
    buffer_size: int | None = None
    max_free_mem_usage: float = 0.5


class _Sizes(Struct, frozen=True):
    """Bytes of the checkpoint's tensors."""

    total: int
    largest: int
    largest_pair: int
    overlapping: int


@lru_cache(maxsize=64)
def _tensor_sizes(model: Model) -> _Sizes:
    """Mirrors instanttensor._impl:recommended_buffer_size_for_tensors, in name order."""
    covered: Counter[int] = Counter()
    previous = largest = pair = 0
    for tensor in model.tensors:
        size = tensor_bytes(tensor.dtype, tensor.shape)
        need = previous + 2 * size if previous else size
        covered[need] += size * tensor.count * (len(tensor.layers) or 1)
        largest = max(largest, size)
        pair = max(pair, previous + size)
        previous = size
    total, running, need = covered.total(), 0, 0
    for need in sorted(covered):
        running += covered[need]
        if running >= _OVERLAPPED_SHARE * total:
            break
    return _Sizes(total, largest, pair, max(need, largest))


def instanttensor(model: Model, options: InstantTensor, ranks: int) -> Staging:
    """Mirrors instanttensor._impl:safe_open, in 0.2."""
    sizes = _tensor_sizes(model)
    threads = options.concurrency or max(32 // ranks, 1)
    if options.backend == "MMAP":
        chunk_bytes, depth = 2 * MIB, 3 * threads
    elif options.backend == "CUFILE":
        chunk_bytes, depth = 8 * MIB, 2 * threads
    else:
        chunk_bytes, depth = 8 * MIB, max(512 // ranks, 3)
    operation_bytes = round_up(options.chunk_size or chunk_bytes, _PAGE_BYTES) * ranks
    io_bytes = operation_bytes * (options.io_depth or depth)
    floor_bytes = max(sizes.overlapping, operation_bytes)
    if options.buffer_size:
        floor_bytes = min(max(options.buffer_size, sizes.largest), max(sizes.total, io_bytes))
        io_bytes = 0
    return Staging(
        load_format="instanttensor",
        floor_bytes=floor_bytes,
        elastic_bytes=io_bytes,
        free_share=min(options.max_free_mem_usage, 1),
        clone_bytes=sizes.largest_pair,
        outside_torch=True,
    )


def fastsafetensors(model: Model, files_at_once: int) -> Staging:
    sizes = _tensor_sizes(model)
    shard_bytes = max(model.shard_bytes, default=_USUAL_SHARD_BYTES)
    return Staging(
        load_format="fastsafetensors",
        floor_bytes=min(files_at_once * shard_bytes, sizes.total),
        clone_bytes=sizes.largest,
    )


def runai_streamer(model: Model, limit_bytes: int) -> Staging:
    sizes = _tensor_sizes(model)
    return Staging(
        load_format="runai_streamer",
        floor_bytes=min(max(limit_bytes, 2 * sizes.largest), sizes.total),
        clone_bytes=sizes.largest,
    )
