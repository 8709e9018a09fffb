"""What each attention backend takes. Mirrors its class in v1.attention.backends."""

from enum import Enum

from msgspec import Struct

from vramfit.memory.kv import KvDtype
from vramfit.model.dtypes import Dtype
from vramfit.units import MIB


class Serves(Enum):
    DENSE = "attention with KV heads"
    LATENT = "MLA"
    SPARSE = "sparse MLA"
    COMPRESSED = "compressed attention"


_ANY_CARD = range(7, 13)
_AMPERE_ON = range(8, 13)
_HALF = (Dtype.FLOAT16, Dtype.BFLOAT16)
_BF16 = (Dtype.BFLOAT16,)
_PLAIN = (KvDtype.AUTO, KvDtype.FLOAT16, KvDtype.BFLOAT16)
_E4M3 = (KvDtype.FP8, KvDtype.FP8_E4M3)
_FP8 = (*_E4M3, KvDtype.FP8_E5M2)
_PACKED = (KvDtype.FP8_DS_MLA, KvDtype.NVFP4_DS_MLA)
_PER_HEAD = tuple(kv_dtype for kv_dtype in KvDtype if kv_dtype.scales_each_head)
_WORKSPACE_BYTES = 128 * MIB


class Backend(Struct, frozen=True):
    name: str
    serves: Serves
    generations: range | tuple[int, ...]  # the major compute capabilities
    kv_dtypes: tuple[KvDtype, ...]
    smallest_block: int = 16
    dtypes: tuple[Dtype, ...] = _HALF
    latent_workspace_bytes: int = 0


_DENSE, _LATENT, _SPARSE = Serves.DENSE, Serves.LATENT, Serves.SPARSE
# fmt: off
_ROWS = (
    Backend("FLASH_ATTN", _DENSE, _AMPERE_ON, (*_PLAIN, *_E4M3)),
    Backend("FLASH_ATTN_DIFFKV", _DENSE, _AMPERE_ON, (*_PLAIN, *_E4M3)),
    Backend("FLASHINFER", _DENSE, _ANY_CARD, (*_PLAIN, *_FP8, KvDtype.NVFP4)),
    Backend("TRITON_ATTN", _DENSE, _ANY_CARD, (*_PLAIN, *_FP8, *_PER_HEAD), 16, tuple(Dtype)),
    Backend("TRITON_ATTN_DIFFKV", _DENSE, _ANY_CARD, (*_PLAIN, *_E4M3)),
    Backend("FLEX_ATTENTION", _DENSE, _ANY_CARD, _PLAIN, 16, tuple(Dtype)),

    Backend("FLASH_ATTN_MLA", _LATENT, (9,), _PLAIN),
    Backend("FLASHMLA", _LATENT, (9,), (*_PLAIN, *_E4M3), 64),
    Backend("FLASHINFER_MLA", _LATENT, (10,), (*_PLAIN, *_E4M3), 32, _HALF, _WORKSPACE_BYTES),
    Backend("TOKENSPEED_MLA", _LATENT, (10,), _E4M3, 32, _HALF, _WORKSPACE_BYTES),
    Backend("CUTLASS_MLA", _LATENT, (10,), (*_PLAIN, *_E4M3), 128, _HALF, _WORKSPACE_BYTES),
    Backend("TRITON_MLA", _LATENT, _ANY_CARD, (*_PLAIN, *_E4M3)),

    Backend("FLASHMLA_SPARSE", _SPARSE, (9, 10), (*_PLAIN, KvDtype.FP8, *_PACKED), 64, _BF16),
    Backend("FLASH_ATTN_MLA_SPARSE", _SPARSE, (9,), _PLAIN, 64),
    Backend("FLASH_ATTN_MLA_SPARSE_FA4", _SPARSE, (10,), _PLAIN, 64, _BF16),
    Backend("FLASHINFER_MLA_SPARSE", _SPARSE, (10,), (*_PLAIN, *_E4M3, KvDtype.NVFP4_DS_MLA), 64,
        _HALF, _WORKSPACE_BYTES),
    Backend("FLASHINFER_MLA_SPARSE_SM90", _SPARSE, (9,), (*_PLAIN, *_E4M3), 64, _BF16,
        _WORKSPACE_BYTES),
    Backend("FLASHINFER_MLA_SPARSE_SM120", _SPARSE, (12,), (KvDtype.FP8_DS_MLA,), 64, _BF16,
        _WORKSPACE_BYTES),

    Backend("FLASHMLA_SPARSE_DSV4", Serves.COMPRESSED, (9, 10), _PACKED, 64),
    Backend("FLASHINFER_MLA_SPARSE_DSV4", Serves.COMPRESSED, (10, 12), (*_E4M3, *_PACKED), 64,
        _HALF, _WORKSPACE_BYTES),
)
# fmt: on
BACKENDS = {backend.name: backend for backend in _ROWS}
FLASH_ATTN = BACKENDS["FLASH_ATTN"]
FLASHINFER = BACKENDS["FLASHINFER"]
TRITON_ATTN = BACKENDS["TRITON_ATTN"]
TRITON_MLA = BACKENDS["TRITON_MLA"]


def is_foreign(name: str) -> bool:
    """Whether it serves no decoder on an NVIDIA card."""
    return name in ("TORCH_SDPA", "NO_ATTENTION") or name.startswith(("ROCM", "XPU", "CPU", "AMX"))
