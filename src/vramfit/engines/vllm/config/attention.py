"""The attention backend. Mirrors platforms.cuda:get_attn_backend_cls."""

from msgspec import Struct

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.config.backends import (
    BACKENDS,
    FLASH_ATTN,
    FLASHINFER,
    TRITON_ATTN,
    TRITON_MLA,
    Backend,
    Serves,
    is_foreign,
)
from vramfit.engines.vllm.flags.record import Case, Launch
from vramfit.hardware.gpu import Gpu
from vramfit.memory.kv import KvDtype
from vramfit.model.dtypes import Dtype

# Mirrors _get_backend_priorities. Each backend's own limits keep it off the other cards.
_PRIORITIES = {
    Serves.DENSE: ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN"),
    Serves.LATENT: ("FLASHINFER_MLA", "CUTLASS_MLA", "FLASH_ATTN_MLA", "FLASHMLA", "TRITON_MLA"),
    Serves.SPARSE: (
        "FLASHINFER_MLA_SPARSE",
        "FLASHMLA_SPARSE",
        "FLASH_ATTN_MLA_SPARSE",
        "FLASHINFER_MLA_SPARSE_SM90",
        "FLASHINFER_MLA_SPARSE_SM120",
    ),
    Serves.COMPRESSED: ("FLASHMLA_SPARSE_DSV4", "FLASHINFER_MLA_SPARSE_DSV4"),
}
_DENSE_ON_SM10X = ("FLASHINFER", "FLASH_ATTN", "TRITON_ATTN")


class Wanted(Struct, frozen=True, kw_only=True):
    """Mirrors v1.attention.selector:AttentionSelectorConfig."""

    case: Case
    gpu: Gpu
    dtype: Dtype
    kv_dtype: KvDtype
    latent: bool
    sees_images: bool

    @property
    def kind(self) -> Serves:
        if self.case.model.has_compressed_attention:
            return Serves.COMPRESSED
        if not self.latent:
            return Serves.DENSE
        return Serves.SPARSE if self.case.model.index_top_k else Serves.LATENT

    @property
    def head_dims(self) -> set[int]:
        return {attention.head_dim for attention in self.case.model.attentions}


def named_backend(launch: Launch) -> str | None:
    name = (launch.attention_backend or launch.attention_config.backend or "auto").upper()
    return None if name == "AUTO" else name


def _flash_attn_obstacle(wanted: Wanted) -> Refusal | None:
    gpu = wanted.gpu
    if wanted.kv_dtype.is_fp8 and not gpu.is_sm90_or_sm10x:
        message = f"An FP8 KV cache with FLASH_ATTN needs sm_90, and {gpu.described}."
        return Refusal(Topic.KV_DTYPE, message)
    if wanted.case.model.family.attention_sinks and not gpu.is_sm90_or_sm10x:
        return Refusal(Topic.BACKEND, f"Sinks with FLASH_ATTN need sm_90, and {gpu.described}.")
    widest = 512 if gpu.is_sm90_or_sm10x else 256
    if odd := [dim for dim in wanted.head_dims if dim % 8 or dim > widest]:
        return Refusal(Topic.BACKEND, f"FLASH_ATTN takes no head of {odd[0]} on this card.")
    return None


def _flashinfer_obstacle(wanted: Wanted) -> Refusal | None:
    gpu, release = wanted.gpu, wanted.case.launch.release
    has_sinks = wanted.case.model.family.attention_sinks
    if gpu.capability < release.flashinfer_capability:
        message = f"FLASHINFER needs sm_{release.flashinfer_capability}, and {gpu.described}."
        return Refusal(Topic.BACKEND, message)
    if odd := wanted.head_dims.difference(release.flashinfer_head_dims):
        return Refusal(Topic.BACKEND, f"FLASHINFER takes no head of {min(odd)}.")
    if has_sinks and gpu.generation not in release.flashinfer_sink_generations:
        return Refusal(Topic.BACKEND, f"FLASHINFER has no sinks here: {gpu.described}.")
    if wanted.kv_dtype is not KvDtype.NVFP4:
        return None
    if gpu.generation not in release.nvfp4_kv_generations:
        message = f"This release has no NVFP4 KV cache for sm_{gpu.capability}."
        return Refusal(Topic.KV_DTYPE, message)
    if not gpu.is_sm10x and (has_sinks or 64 in wanted.head_dims):
        message = "Outside sm_10x, an NVFP4 KV cache takes neither sinks nor heads of 64."
        return Refusal(Topic.KV_DTYPE, message)
    return None


def _obstacle(backend: Backend, wanted: Wanted) -> Refusal | None:
    """Mirrors v1.attention.backend:validate_configuration."""
    name, block_size = backend.name, wanted.case.launch.block_size
    if backend.serves is not wanted.kind:
        message = f"{name} is for {backend.serves.value}, and this model has {wanted.kind.value}."
        return Refusal(Topic.BACKEND, message)
    if wanted.gpu.generation not in backend.generations:
        return Refusal(Topic.BACKEND, f"{name} does not run here: {wanted.gpu.described}.")
    if wanted.dtype not in backend.dtypes:
        return Refusal(Topic.DTYPE, f"{name} does not take the dtype {wanted.dtype}.")
    if wanted.kv_dtype not in backend.kv_dtypes:
        return Refusal(Topic.KV_DTYPE, f"{name} does not take a KV cache of {wanted.kv_dtype}.")
    if block_size and block_size % backend.smallest_block:
        message = f"With {name}, --block-size must be a multiple of {backend.smallest_block}."
        return Refusal(Topic.BLOCK, message)
    if backend is FLASH_ATTN:
        return _flash_attn_obstacle(wanted)
    if backend is FLASHINFER:
        return _flashinfer_obstacle(wanted)
    return None


def _candidates(wanted: Wanted) -> list[Backend]:
    model, release = wanted.case.model, wanted.case.launch.release
    names = _PRIORITIES[wanted.kind]
    if wanted.kind is Serves.DENSE and wanted.kv_dtype is KvDtype.NVFP4:
        return [FLASHINFER]
    if wanted.kind is Serves.DENSE:
        whole_images = wanted.sees_images and model.tower and model.tower.bidirectional
        if whole_images or len(wanted.head_dims) > 1:
            return [TRITON_ATTN]
        if wanted.gpu.is_sm10x:
            names = _DENSE_ON_SM10X
    backends = [BACKENDS[name] for name in names]
    if wanted.kind is Serves.SPARSE and not release.plain_fp8_sparse_on_hopper:
        backends.remove(BACKENDS["FLASHINFER_MLA_SPARSE_SM90"])
    return [backend for backend in backends if wanted.gpu.generation in backend.generations]


def _first_that_suits(wanted: Wanted) -> Backend:
    refusal = Refusal(Topic.GPU, f"Sparse attention needs sm_90, and {wanted.gpu.described}.")
    for backend in _candidates(wanted):
        if not (obstacle := _obstacle(backend, wanted)):
            return backend
        refusal = Refusal(obstacle.topic, f"No attention backend suits the launch. {obstacle}")
    raise refusal


def _check_context_parallelism(backend: Backend, wanted: Wanted) -> None:
    case, gpu = wanted.case, wanted.gpu
    if backend is TRITON_ATTN:
        raise Refusal(
            Topic.PARALLEL,
            "TRITON_ATTN, which this launch gets, has no decode context parallelism.",
        )
    if case.model.index_top_k and gpu.capability >= 120:
        raise Refusal(
            Topic.PARALLEL, f"Sparse attention has no DCP on sm_120, and {gpu.described}."
        )
    if wanted.latent and wanted.kv_dtype.is_fp8 and not case.launch.release.mla_dcp_with_fp8:
        raise Refusal(
            Topic.PARALLEL, "This release has no decode context parallelism for an FP8 MLA cache."
        )


def attention_backend(wanted: Wanted) -> Backend:
    launch, gpu, name = wanted.case.launch, wanted.gpu, named_backend(wanted.case.launch)
    if name and is_foreign(name):
        raise Refusal(Topic.BACKEND, f"{name} serves no decoder on an NVIDIA card.")
    if not wanted.case.model.attentions:
        return TRITON_ATTN
    backend = BACKENDS.get(name or "")
    if backend and wanted.kind is Serves.COMPRESSED and backend.serves is not wanted.kind:
        backend = None  # such a model picks among its own
    if not backend:
        backend = _first_that_suits(wanted)
    elif obstacle := _obstacle(backend, wanted):
        raise obstacle
    if wanted.kv_dtype.is_fp8 and backend in (TRITON_ATTN, TRITON_MLA) and gpu.capability < 89:
        raise Refusal(
            Topic.KV_DTYPE, f"An FP8 KV cache with {backend.name} needs sm_89, and {gpu.described}."
        )
    if launch.decode_context_parallel_size > 1:
        _check_context_parallelism(backend, wanted)
    return backend
