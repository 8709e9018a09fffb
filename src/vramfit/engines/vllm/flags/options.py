"""The JSON flags, as typed records."""

from collections.abc import Mapping
from enum import Enum
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from vramfit.errors import InputError
from vramfit.model.towers import MAX_PIXELS

Count = Annotated[int, Meta(ge=0, le=2**31)]
GraphTokens = Annotated[int, Meta(ge=1, le=2**20)]
Pixels = Annotated[int, Meta(ge=1, le=MAX_PIXELS)]


class GraphMode(Enum):
    NONE = "NONE"
    PIECEWISE = "PIECEWISE"
    FULL = "FULL"
    FULL_DECODE_ONLY = "FULL_DECODE_ONLY"
    FULL_AND_PIECEWISE = "FULL_AND_PIECEWISE"


class Passes(Struct, frozen=True):
    fuse_allreduce_rms: bool | None = None


class Compilation(Struct, frozen=True):
    mode: int | str | None = None
    cudagraph_mode: int | str | None = None
    cudagraph_capture_sizes: tuple[GraphTokens, ...] = ()
    max_cudagraph_capture_size: Annotated[int, Meta(ge=0, le=2**20)] | None = None
    cudagraph_specialize_lora: bool = True
    pass_config: Passes = Passes()

    def __post_init__(self) -> None:
        self.graph_mode  # noqa: B018  (msgspec turns its ValueError into a message)

    @property
    def is_off(self) -> bool:
        return str(self.mode).upper() in ("0", "NONE") and self.mode is not None

    @property
    def graph_mode(self) -> GraphMode | None:
        if self.cudagraph_mode is None:
            return None
        name = str(self.cudagraph_mode).upper()
        return GraphMode({"0": "NONE", "1": "PIECEWISE", "2": "FULL"}.get(name, name))


class AttentionOptions(Struct, frozen=True):
    backend: str | None = None
    use_fp4_indexer_cache: bool = False
    indexer_kv_dtype: str = "auto"

    @property
    def has_fp4_indexer(self) -> bool:
        return self.use_fp4_indexer_cache or self.indexer_kv_dtype == "mxfp4"


class KernelOptions(Struct, frozen=True):
    moe_backend: str | None = None


class Eplb(Struct, frozen=True):
    num_redundant_experts: Annotated[int, Meta(ge=0, le=2**16)] | None = None
    window_size: Count = 1000


class Engram(Struct, frozen=True):
    cpu_offload: bool = True


class Transfer(Struct, frozen=True):
    kv_connector: str | None = None
    kv_role: str | None = None
    kv_buffer_device: str = "cuda"
    kv_connector_module_path: str | None = None
    kv_connector_extra_config: ConnectorOptions | None = None


class ConnectorOptions(Struct, frozen=True):
    """Its other keys set up the transfer, or memory on the host."""

    connectors: tuple[Transfer, ...] = ()
    custom_mem_pool: Any = None
    use_vmm_api: bool | None = field(default=None, name="lmcache.mp.use_vmm_api")


class LoaderOptions(Struct, frozen=True):
    distributed: bool = False
    memory_limit: Annotated[int, Meta(ge=-1, le=2**50)] = 0


class _Size(Struct, frozen=True):
    longest_edge: Pixels | None = None


class ProcessorOptions(Struct, frozen=True):
    max_pixels: Pixels | None = None
    size: _Size = _Size()


class PromptLimit(Struct, frozen=True):
    count: Count = 999
    width: Count = 0
    height: Count = 0
    num_frames: Count = 2**20


PromptLimits = dict[str, Count | PromptLimit]


class DraftLoader(Struct, frozen=True):
    load_format: str | None = None


class Speculation(Struct, frozen=True):
    method: str = ""
    model: str | None = None
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=256)] | None = None
    revision: str | None = None
    draft_load_config: DraftLoader = DraftLoader()
    moe_backend: str | None = None
    draft_sample_method: str = "greedy"
    attention_backend: str | None = None
    kv_cache_dtype: str | None = None
    max_model_len: Annotated[int, Meta(ge=1, le=2**31)] | None = None
    draft_tensor_parallel_size: Count | None = None


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value


def typed[T](flag: str, value: Mapping[str, Any], kind: type[T]) -> T:
    """A null leaves its key at the default."""
    try:
        return msgspec.convert(_without_nulls(value), kind, strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"{flag} has a bad value: {str(error).replace('$.', '')}.") from None
