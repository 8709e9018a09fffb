"""The variables that touch GPU memory, as a typed record."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec import Struct

from vramfit.engines.vllm.flags import values
from vramfit.engines.vllm.flags.settings import Unread, matters, unread_in
from vramfit.engines.vllm.releases import Release
from vramfit.engines.vllm.tables import setting
from vramfit.errors import InputError
from vramfit.memory.staging import InstantTensor
from vramfit.redaction.messages import format_value
from vramfit.units import MAX_SIZE_BYTES, MIB

ALLOCATOR = "PYTORCH_CUDA_ALLOC_CONF"


class Environment(Struct, frozen=True, kw_only=True):
    """`None` leaves it to the release."""

    instanttensor: InstantTensor
    expandable_segments: bool
    unknown_names: tuple[str, ...]  # they begin with VLLM_, and the release does not read them

    # Each field from here on is the variable `VLLM_` and its name.
    allow_chunked_local_attn_with_hybrid_kv_cache: bool = True
    allow_long_max_model_len: bool = False
    allreduce_use_flashinfer: bool | None = None
    allreduce_use_symm_mem: bool = True
    batch_invariant: bool = False
    dcp_q_replicate: bool | None = None
    deepep_buffer_size_mb: int = 1024
    fastsafetensors_queue_size: int = 0
    flashinfer_moe_backend: str = "latency"
    flashinfer_workspace_buffer_size: int = 394 * MIB
    memory_profiler_estimate_cudagraphs: bool | None = None
    mla_disable: bool = False
    moe_dp_chunk_size: int = 256
    mxfp4_use_marlin: bool = False
    pp_layer_partition: tuple[int, ...] | None = None
    sparse_indexer_max_decode_logits_mb: int = 2048
    sparse_indexer_max_logits_mb: int = 512
    test_force_fp8_marlin: bool = False
    use_breakable_cudagraph: bool | None = None
    use_flashinfer_moe_fp4: bool | None = None
    use_flashinfer_moe_fp8: bool | None = None
    use_flashinfer_moe_fp16: bool | None = None
    use_flashinfer_moe_int4: bool | None = None
    use_simple_kv_offload: bool = False
    use_v2_model_runner: bool | None = None


def _switch(text: str) -> bool:
    if (word := text.strip().lower()) not in ("true", "false") and not word.isdecimal():
        raise ValueError("0 or 1")
    return word.strip("0") not in ("", "false")


def _partition(text: str) -> tuple[int, ...]:
    """Empty if it cannot be read, which vLLM notices only under PP."""
    try:
        return tuple(map(values.ways, text.split(",")))
    except ValueError:
        return ()


_size = values.whole(0, MAX_SIZE_BYTES)
_positive = values.whole(1, MAX_SIZE_BYTES)
_FIRST_VARIABLE = Environment.__struct_fields__.index("unknown_names") + 1
VLLM_VARIABLES: dict[str, values.Converter] = {
    **{f"VLLM_{name.upper()}": _switch for name in Environment.__struct_fields__[_FIRST_VARIABLE:]},
    "VLLM_DEEPEP_BUFFER_SIZE_MB": _size,
    "VLLM_FASTSAFETENSORS_QUEUE_SIZE": values.whole(-1, values.MAX_WAYS),
    "VLLM_FLASHINFER_MOE_BACKEND": str,
    "VLLM_FLASHINFER_WORKSPACE_BUFFER_SIZE": _size,
    "VLLM_MOE_DP_CHUNK_SIZE": values.tokens,
    "VLLM_PP_LAYER_PARTITION": _partition,
    "VLLM_SPARSE_INDEXER_MAX_DECODE_LOGITS_MB": _size,
    "VLLM_SPARSE_INDEXER_MAX_LOGITS_MB": _size,
}
LOADER_VARIABLES: dict[str, values.Converter] = {
    "INSTANTTENSOR_BACKEND": str.upper,
    "INSTANTTENSOR_BUFFER_SIZE": _positive,
    "INSTANTTENSOR_CHUNK_SIZE": _positive,
    "INSTANTTENSOR_CONCURRENCY": _positive,
    "INSTANTTENSOR_IO_DEPTH": _positive,
    "INSTANTTENSOR_MAX_FREE_MEM_USAGE": values.real(1e-6, MAX_SIZE_BYTES),
}


def _is_read(name: str, release: Release) -> bool:
    row = None if name.startswith("-") else setting(name)
    return row is not None and release.is_in(row.releases)


def variable_matters(name: str, release: Release) -> bool:
    return _is_read(name, release) and matters(name)


def deciding_variables(env: Mapping[str, str], release: Release) -> dict[str, str]:
    return {name: text for name, text in env.items() if variable_matters(name, release)}


def unknown_names(env: Mapping[str, str], release: Release) -> tuple[str, ...]:
    names = [name for name in env if name.startswith("VLLM_") and not _is_read(name, release)]
    # A malformed entry, such as `VLLM_API_KEY: abc=`, has its value in its name.
    return tuple(re.split(r"[^\w.-]", name)[0] for name in names)


def unread_variables(variables: Mapping[str, str], release: Release) -> Iterator[Unread]:
    for name, text in variables.items():
        yield from unread_in(name, text, release)
    for name in (ALLOCATOR, "PYTORCH_ALLOC_CONF"):
        if "per_process_memory_fraction" in variables.get(name, ""):
            yield Unread(f"per_process_memory_fraction in {name}", after_load=True)


def _fields(env: Mapping[str, str], converters: Mapping[str, values.Converter]) -> dict[str, Any]:
    fields = {}
    for name, text in env.items():
        if name in converters and text.strip():
            try:
                fields[name.partition("_")[2].lower()] = converters[name](text)
            except ValueError as error:
                raise InputError(f"{name} must be {error}, not {format_value(text)!r}.") from None
    return fields


def environment_of(variables: Mapping[str, str], unknown: tuple[str, ...]) -> Environment:
    return Environment(
        **_fields(variables, VLLM_VARIABLES),
        instanttensor=InstantTensor(**_fields(variables, LOADER_VARIABLES)),
        expandable_segments="expandable_segments:True" in variables.get(ALLOCATOR, ""),
        unknown_names=unknown,
    )
