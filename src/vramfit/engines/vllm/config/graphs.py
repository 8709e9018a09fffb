"""Which CUDA graphs vLLM captures. Mirrors config.vllm:_set_cudagraph_sizes."""

from bisect import bisect_right
from functools import lru_cache

from msgspec import Struct

from vramfit.engines.vllm.architectures import support_of
from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.flags.options import GraphMode
from vramfit.engines.vllm.flags.record import Launch
from vramfit.engines.vllm.quirks import quirks_of

Sizes = tuple[int, ...]  # of batches, in tokens
_SPLIT_GRID_TOKENS = 8192
_MODE_BY_LEVEL = (
    GraphMode.NONE,
    GraphMode.PIECEWISE,
    GraphMode.FULL_AND_PIECEWISE,
    GraphMode.FULL_AND_PIECEWISE,
)


class Graphs(Struct, frozen=True):
    piecewise: int = 0
    full: int = 0
    largest_tokens: int = 0
    compiled: bool = False
    sizes: Sizes = ()  # of each graph


def _up_to(sizes: Sizes, largest: int) -> Sizes:
    return sizes[: bisect_right(sizes, largest)]


@lru_cache(maxsize=256)
def _usual_sizes(largest: int) -> Sizes:
    return _up_to((1, 2, 4, *range(8, 256, 8), *range(256, largest + 1, 16)), largest)


@lru_cache(maxsize=256)
def _prefill_grid(largest: int) -> Sizes:
    """Mirrors config.compilation:prefill_cudagraph_capture_grid, closely enough to count it."""
    sizes = [1]
    while (size := sizes[-1]) < largest:
        step = min(size, max(8, size / 4), 0.07 * max(size, 4096))
        sizes.append(min(size + int(step), largest))
    return tuple(sizes)


def named_sizes(launch: Launch) -> Sizes:
    return launch.cudagraph_capture_sizes or launch.compilation_config.cudagraph_capture_sizes


def _sizes(plan: Plan) -> tuple[Sizes, Sizes]:
    """The sizes for mixed batches, and those for batches that only decode."""
    launch, release, batch = plan.launch, plan.release, plan.batch
    decode_tokens = batch.seqs * (1 + plan.draft.tokens)
    if named := named_sizes(launch):
        sizes = _up_to(tuple(sorted(set(named))), batch.tokens)
        return sizes, _up_to(sizes, decode_tokens)
    named_largest = (
        launch.max_cudagraph_capture_size or launch.compilation_config.max_cudagraph_capture_size
    )
    if named_largest:
        largest = named_largest
    elif plan.gpu.is_sm10x and release.split_graph_grids:
        largest = min(batch.tokens, _SPLIT_GRID_TOKENS)
        return _prefill_grid(largest), _prefill_grid(min(batch.seqs, largest))
    elif quirks_of(plan.model).captures_1024_tokens and release.family_capture_tokens:
        largest = 1024
    elif plan.gpu.is_sm10x:
        largest = min(2 * decode_tokens, release.blackwell_capture_tokens)
    else:
        largest = min(2 * decode_tokens, 512)
    sizes = _usual_sizes(min(largest, batch.tokens))
    return sizes, _up_to(sizes, decode_tokens)


def _is_breakable(plan: Plan) -> bool:
    """Such graphs break at attention by themselves, in place of torch.compile."""
    asked = plan.launch.env.use_breakable_cudagraph
    if asked is None:
        return support_of(plan.model.architecture, plan.release).breakable_graphs
    return asked


def _lora_cases(launch: Launch) -> int:
    """The graphs of each size. Mirrors lora.utils:get_captured_lora_counts."""
    if not (launch.enable_lora and launch.compilation_config.cudagraph_specialize_lora):
        return 1
    if not launch.specialize_active_lora:
        return 2
    return 2 + launch.max_loras.bit_length()  # none, all, and each power of two between


def graphs_of(plan: Plan) -> Graphs:
    launch = plan.launch
    if launch.enforce_eager:
        return Graphs()
    breakable = _is_breakable(plan)
    compiles = launch.optimization_level > 0 and not launch.compilation_config.is_off
    mode = launch.compilation_config.graph_mode or _MODE_BY_LEVEL[launch.optimization_level]
    mixed, decode = _sizes(plan)
    piecewise: Sizes = ()
    full: Sizes = ()
    if (compiles or breakable) and mode in (GraphMode.PIECEWISE, GraphMode.FULL_AND_PIECEWISE):
        piecewise = mixed
    if not plan.pooling and mode is GraphMode.FULL:
        full = mixed
    elif not plan.pooling and mode in (GraphMode.FULL_DECODE_ONLY, GraphMode.FULL_AND_PIECEWISE):
        full = decode
    cases = _lora_cases(launch)
    return Graphs(
        piecewise=cases * len(piecewise),
        full=cases * len(full),
        largest_tokens=max((*piecewise[-1:], *full[-1:]), default=0),
        compiled=compiles and not breakable,
        sizes=cases * (*piecewise, *full),
    )
