"""Each layer's KV cache page. Mirrors v1.kv_cache_interface and platforms.interface."""

import math
from collections.abc import Iterator
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from vramfit.engines.vllm.releases import Release
from vramfit.memory import kv
from vramfit.memory.kv import KvDtype
from vramfit.memory.layout import Layout
from vramfit.model.record import Attention, Layer, Model, State
from vramfit.units import ceil_div, round_up

Kind = Literal["full", "sliding", "chunked", "state", "ring", "cross"]
StateMode = Literal["none", "align", "all"]
_MAMBA_CHUNK = 128
_COMPRESSOR_BLOCK = 8


class CacheOptions(Struct, frozen=True, kw_only=True):
    layout: Layout
    release: Release
    kv_dtype: KvDtype
    draft_kv_dtype: KvDtype
    dtype_bytes: int
    conv_bytes: int
    state_bytes: int | None  # None: the state's own default
    latent: bool
    block_size: int
    kernel_block: int
    stride_tokens: int  # a kernel addresses a packed block by its own blocks, or by tokens
    state_mode: StateMode
    checkpoints: bool
    draft_tokens: int
    draft_layers: int
    hybrid: bool
    windows: bool
    fp4_indexer: bool
    indexer_dtype: str
    encoder_tokens: int  # that cross-attention keeps for a request


class Page(Struct, frozen=True):
    """One block of one cache. `layer` counts on through the draft's layers."""

    layer: int
    kind: Kind
    window: int
    block: int  # tokens
    size_bytes: int
    shape: object = None  # older releases group only layers of equal shape


def _token_bytes(attention: Attention, options: CacheOptions) -> int:
    if attention.kv_rank and options.latent:
        return kv.latent_token_bytes(attention, options.kv_dtype, options.dtype_bytes)
    return kv.token_bytes(attention, options.layout, options.kv_dtype, options.dtype_bytes)


def recurrent_bytes(state: State, options: CacheOptions) -> int:
    usual_bytes = 4 if state.kind == "kda" else options.conv_bytes
    return kv.recurrent_values(state, options.layout.tp) * (options.state_bytes or usual_bytes)


def _state_bytes(state: State, options: CacheOptions) -> int:
    """Mirrors layers.mamba.mamba_utils:MambaStateShapeCalculator."""
    draft_tokens = options.draft_tokens
    if state.kind == "kda" and not options.release.kda_conv_grows:
        draft_tokens = 0
    convolution = kv.convolution_values(state, options.layout.tp, draft_tokens)
    return convolution * options.conv_bytes + recurrent_bytes(state, options)


def _compressed_pages(
    index: int, attention: Attention, model: Model, options: CacheOptions
) -> Iterator[Page]:
    """Mirrors models.deepseek_v4.attention and models.deepseek_v41.attention."""
    head_dim, ratio = attention.head_dim, attention.compress_ratio
    if options.kv_dtype.is_fp4:
        window_entry_bytes, entry_bytes = head_dim * 33 // 32, head_dim * 9 // 16
        alignment_bytes, shared_block = 512, 128
    else:
        window_entry_bytes = entry_bytes = head_dim + attention.rotary_dim + 8
        alignment_bytes, shared_block = 576, 64
    if model.shares_compressed_kv:
        block, window_block = shared_block, 32
    else:
        block, window_block = 256, 64

    def page(kind: Kind, window: int, tokens: int, size_bytes: int) -> Page:
        return Page(index, kind, window, tokens, round_up(size_bytes or 1, alignment_bytes))

    def compressor_bytes(dim: int) -> int:
        """Float32 keys and gates of the tokens that it has not yet folded."""
        return _COMPRESSOR_BLOCK * 2 * dim * 4

    yield page("sliding", attention.window, window_block, window_block * window_entry_bytes)
    if not ratio:
        return
    entries = block // ratio
    yield page("full", 0, block, entries * entry_bytes)
    if attention.indexer_heads:
        yield page(
            "full", 0, block, entries * kv.indexer_token_bytes(attention, options.fp4_indexer)
        )
    if model.shares_compressed_kv:
        if ratio > 1:
            yield Page(index, "ring", 0, _COMPRESSOR_BLOCK, compressor_bytes(head_dim))
        return
    overlap = attention.compressor_overlap
    window, tokens = overlap * ratio, _COMPRESSOR_BLOCK // overlap
    yield page("sliding", window, tokens, compressor_bytes(head_dim))
    if attention.indexer_heads:
        yield page("sliding", window, tokens, compressor_bytes(attention.indexer_dim))


def _attention_pages(
    index: int, attention: Attention, block: int, options: CacheOptions
) -> Iterator[Page]:
    shape = options.layout.kv_heads(attention.kv_heads), attention.head_dim, attention.kv_rank
    size_bytes = block * _token_bytes(attention, options)
    if attention.kind == "sliding" and not options.windows:
        yield Page(index, "full", 0, block, size_bytes, shape)
    else:
        yield Page(index, attention.kind, attention.window, block, size_bytes, shape)
    if attention.cross_tokens:
        yield Page(index, "cross", options.encoder_tokens, block, size_bytes, shape)
    if attention.sparse_block:
        key_bytes = kv.block_key_bytes(attention, options.indexer_dtype)
        yield Page(index, "full", 0, block, block * key_bytes, shape)
    keeps_idle_indexer = attention.indexer_dim and not options.release.sparse_layers_share_indexer
    if attention.indexer_heads or keeps_idle_indexer:
        keys = ceil_div(block, attention.indexer_pool)
        yield Page(index, "full", 0, block, keys * kv.indexer_token_bytes(attention), shape)
    if (pool := attention.indexer_pool) > 1:  # the keys and gates that it has not yet pooled
        yield Page(index, "ring", 0, pool, pool * 2 * attention.indexer_dim * options.dtype_bytes)


def _hybrid_block(model: Model, options: CacheOptions) -> tuple[int, int]:
    """The attention block whose page holds a state, and that page's bytes.

    Mirrors platforms.interface:_align_hybrid_block_size.
    """
    token_bytes = _token_bytes(model.attentions[0], options)
    multiple = max(options.kernel_block, options.block_size)
    if options.latent:
        multiple = max(multiple, options.release.hybrid_mla_alignment)
    if options.state_mode == "all":
        multiple = math.lcm(multiple, _MAMBA_CHUNK)
    state_bytes = max(_state_bytes(state, options) for state in model.states)
    block = max(options.block_size, multiple * ceil_div(state_bytes, multiple * token_bytes))
    return block, block * token_bytes


def pooled_stride_bytes(attention: Attention, options: CacheOptions) -> int:
    """A packed block is a whole number of the steps that each kernel addresses it in."""
    tokens = options.stride_tokens
    key_bytes = ceil_div(tokens, attention.indexer_pool) * kv.indexer_token_bytes(attention)
    return math.lcm(tokens * _token_bytes(attention, options), key_bytes)


def cache_pages(model: Model, draft: tuple[Layer, ...], options: CacheOptions) -> Iterator[Page]:
    block, padded_bytes = options.block_size, 0
    if model.states and model.attentions:
        block, padded_bytes = _hybrid_block(model, options)
    for index, layer in enumerate((*model.layers, *draft)):
        if layer.state:
            yield Page(index, "state", 0, block, padded_bytes or _state_bytes(layer.state, options))
        attention = layer.attention
        if not attention or attention.shares_kv_of is not None or model.family.encoder:
            continue
        if index >= len(model.layers):
            options = replace(options, kv_dtype=options.draft_kv_dtype)
        if attention.is_compressed:
            yield from _compressed_pages(index, attention, model, options)
        else:
            yield from _attention_pages(index, attention, block, options)
