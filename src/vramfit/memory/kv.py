"""What a token or a recurrent state takes in one layer's cache, on one rank."""

from enum import StrEnum

from vramfit.memory.layout import Layout
from vramfit.model.record import Attention, State
from vramfit.units import round_up


class KvDtype(StrEnum):
    AUTO = "auto"  # the model's dtype
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FP8 = "fp8"
    FP8_E4M3 = "fp8_e4m3"
    FP8_E5M2 = "fp8_e5m2"
    NVFP4 = "nvfp4"
    FP8_DS_MLA = "fp8_ds_mla"
    NVFP4_DS_MLA = "nvfp4_ds_mla"
    INT8_PER_TOKEN_HEAD = "int8_per_token_head"
    FP8_PER_TOKEN_HEAD = "fp8_per_token_head"
    INT4_PER_TOKEN_HEAD = "int4_per_token_head"

    @property
    def is_plain(self) -> bool:
        return self in (KvDtype.AUTO, KvDtype.FLOAT16, KvDtype.BFLOAT16)

    @property
    def is_fp8(self) -> bool:
        return self in _FP8_DTYPES

    @property
    def is_fp4(self) -> bool:
        return self in (KvDtype.NVFP4, KvDtype.NVFP4_DS_MLA)

    @property
    def is_packed_latent(self) -> bool:
        return self in _LATENT_ENTRY_BYTES

    @property
    def scales_each_head(self) -> bool:
        return self in _SCALED_VALUE_BITS


_FP8_DTYPES = (
    KvDtype.FP8,
    KvDtype.FP8_E4M3,
    KvDtype.FP8_E5M2,
    KvDtype.FP8_DS_MLA,
    KvDtype.FP8_PER_TOKEN_HEAD,
)
_LATENT_ENTRY_BYTES = {KvDtype.FP8_DS_MLA: 656, KvDtype.NVFP4_DS_MLA: 352}
_SCALED_VALUE_BITS = {
    KvDtype.INT8_PER_TOKEN_HEAD: 8,
    KvDtype.FP8_PER_TOKEN_HEAD: 8,
    KvDtype.INT4_PER_TOKEN_HEAD: 4,
}
_HEAD_SCALES_BYTES = 8  # a float32 for the key, and one for the value


def _value_bytes(kv_dtype: KvDtype, dtype_bytes: int) -> int:
    if kv_dtype.is_fp8:
        return 1
    if kv_dtype in (KvDtype.FLOAT16, KvDtype.BFLOAT16):
        return 2
    return dtype_bytes


def latent_token_bytes(attention: Attention, kv_dtype: KvDtype, dtype_bytes: int) -> int:
    """Every rank holds the whole latent."""
    if kv_dtype.is_packed_latent:
        return _LATENT_ENTRY_BYTES[kv_dtype]
    return (attention.kv_rank + attention.shared_key_dim) * _value_bytes(kv_dtype, dtype_bytes)


def token_bytes(attention: Attention, layout: Layout, kv_dtype: KvDtype, dtype_bytes: int) -> int:
    heads = layout.kv_heads(attention.kv_heads)
    values = attention.head_dim + attention.value_dim
    if attention.kv_rank:  # an expanded latent's values are padded to the keys' width
        values = 2 * attention.head_dim
    if kv_dtype.scales_each_head:
        return heads * (values * _SCALED_VALUE_BITS[kv_dtype] // 8 + _HEAD_SCALES_BYTES)
    if kv_dtype is KvDtype.NVFP4:  # half a byte a value, and a byte of scale for each 16
        return heads * values * 9 // 16
    return heads * values * _value_bytes(kv_dtype, dtype_bytes)


def indexer_token_bytes(attention: Attention, fp4: bool = False) -> int:
    dim = attention.indexer_dim
    if fp4:
        return dim // 2 + dim // 32
    return dim + 4 * (dim // 128)


def block_key_bytes(attention: Attention, dtype: str) -> int:
    """The key that block-sparse attention keeps of each token. Every rank holds it whole."""
    if dtype == "nvfp4":
        return attention.block_key_dim * 9 // 16
    if dtype in ("fp8", "fp8_e4m3"):
        return attention.block_key_dim
    return 2 * attention.block_key_dim


def recurrent_values(state: State, tp: int) -> int:
    return state.width // tp * state.state_dim


def convolution_values(state: State, tp: int, draft_tokens: int) -> int:
    width = (state.width + 2 * round_up(state.groups, tp) * state.state_dim) // tp
    return width * (state.kernel - 1 + draft_tokens)
