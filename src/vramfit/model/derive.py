"""The tensors that a checkpoint with this config would hold, for when there are no headers."""

from collections.abc import Iterable, Iterator
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from vramfit.checkpoint.headers import Signature, fold_layers
from vramfit.checkpoint.record import Tensor
from vramfit.model.dtypes import MXFP4, MXFP8, MXFP8_SCHEME, NF4, NVFP4, Scheme
from vramfit.model.families import Family
from vramfit.model.quantization import Quantization
from vramfit.model.record import Attention, Experts, Layer, Model, State
from vramfit.units import ceil_div

_USUAL_MLP_NAMES = Family().expert_names
_SCALE_DTYPES = {NVFP4: "F8_E4M3", MXFP4: "F8_E8M0", MXFP8: "F8_E8M0", NF4: "F16"}


class Stored(Enum):
    QUANTIZED = auto()  # unless the quantization config leaves it out
    QUANTIZED_IF_NAMED = auto()
    PLAIN = auto()
    FLOAT32 = auto()
    MXFP8 = auto()


class Matrix(Struct, frozen=True):
    name: str
    rows: int
    columns: int
    stored: Stored = Stored.QUANTIZED
    count: int = 1  # one for each expert


def _under(parent: str, matrices: Iterable[Matrix]) -> Iterator[Matrix]:
    for matrix in matrices:
        yield replace(matrix, name=f"{parent}.{matrix.name}")


def _mlp(names: tuple[str, str, str], width: int, hidden: int, gated: bool) -> Iterator[Matrix]:
    gate, up, down = names
    if gated:
        yield Matrix(gate, width, hidden)
    yield Matrix(up, width, hidden)
    yield Matrix(down, hidden, width)


def _indexer(attention: Attention, hidden: int) -> Iterator[Matrix]:
    heads, dim = attention.indexer_heads, attention.indexer_dim
    yield Matrix("wq_b", heads * dim, attention.query_rank or hidden)
    if not attention.is_compressed:
        yield Matrix("weights_proj", heads + dim, hidden, Stored.PLAIN)  # with the keys' projection
        return
    yield Matrix("weights_proj", heads, hidden, Stored.PLAIN)
    if attention.compress_ratio:
        rows = 2 * attention.compressor_overlap * dim
        yield Matrix("compressor.wkv_wgate", rows, hidden, Stored.PLAIN)


def _compressed_attention(attention: Attention, hidden: int) -> Iterator[Matrix]:
    query_width = attention.heads * attention.head_dim
    output_width = attention.output_groups * attention.output_rank
    yield Matrix("wq_a", attention.query_rank, hidden)
    yield Matrix("wq_b", query_width, attention.query_rank)
    yield Matrix("wkv", attention.head_dim, hidden)
    yield Matrix("wo_a", output_width, query_width // attention.output_groups)
    yield Matrix("wo_b", hidden, output_width)
    if attention.compress_ratio:
        rows = 2 * attention.compressor_overlap * attention.head_dim
        yield Matrix("compressor.wkv_wgate", rows, hidden, Stored.PLAIN)


def _latent_projections(attention: Attention, hidden: int, input_width: int) -> Iterator[Matrix]:
    heads, shared_key_dim = attention.heads, attention.shared_key_dim
    if attention.query_rank:
        yield Matrix("q_a_proj", attention.query_rank, input_width)
        yield Matrix("q_b_proj", heads * attention.head_dim, attention.query_rank)
    else:
        yield Matrix("q_proj", heads * attention.head_dim, input_width)
    yield Matrix("kv_a_proj_with_mqa", attention.kv_rank + shared_key_dim, input_width)
    expanded_dim = attention.head_dim - shared_key_dim + attention.value_dim
    yield Matrix("kv_b_proj", heads * expanded_dim, attention.kv_rank)
    if attention.gated:
        yield Matrix("g_proj", heads * attention.value_dim, hidden)


def _attention(attention: Attention, hidden: int, input_width: int) -> Iterator[Matrix]:
    if attention.indexer_heads:
        yield from _under("indexer", _indexer(attention, hidden))
    if attention.is_compressed:
        yield from _compressed_attention(attention, hidden)
        return
    if attention.kv_rank:
        yield from _latent_projections(attention, hidden, input_width)
    else:
        yield Matrix("q_proj", attention.heads * attention.query_dim, input_width)
        yield Matrix("k_proj", attention.kv_heads * attention.head_dim, input_width)
        if not attention.key_is_value:
            yield Matrix("v_proj", attention.kv_heads * attention.value_dim, input_width)
    if attention.gated_by_head:
        yield Matrix("g_proj", attention.heads, hidden)
    if attention.sparse_block:
        yield Matrix("index_q_proj", attention.kv_heads * attention.block_key_dim, hidden)
        yield Matrix("index_k_proj", attention.block_key_dim, hidden)
    yield Matrix("o_proj", hidden, attention.heads * attention.value_dim)


def _delta_attention(state: State, hidden: int) -> Iterator[Matrix]:
    """Kimi's: the forget gate is of low rank, and the output gate may be."""
    if state.full_rank_gate:
        full_rank, low_rank = "qkvg", "f"
    else:
        full_rank, low_rank = "qkv", "fg"
    for letter in full_rank:
        yield Matrix(f"{letter}_proj", state.width, hidden)
    for letter in low_rank:
        yield Matrix(f"{letter}_a_proj", state.head_dim, hidden)
        yield Matrix(f"{letter}_b_proj", state.width, state.head_dim)
    yield Matrix("b_proj", state.heads, hidden)
    yield Matrix("o_proj", hidden, state.width)


def _state(state: State, hidden: int) -> Iterator[Matrix]:
    yield Matrix("conv1d", state.conv_width, state.kernel, Stored.PLAIN)
    if state.kind == "kda":
        yield from _delta_attention(state, hidden)
        return
    if state.kind == "gdn":
        yield Matrix("in_proj_qkv", state.conv_width, hidden)
        yield Matrix("in_proj_z", state.width, hidden)
        yield Matrix("in_proj_ba", 2 * state.heads, hidden, Stored.PLAIN)
    elif state.kind == "conv":
        yield Matrix("in_proj", 3 * state.width, hidden)
    else:
        yield Matrix("in_proj", state.width + state.conv_width + state.heads, hidden)
    yield Matrix("out_proj", hidden, state.width)


def _moe(experts: Experts, hidden: int, family: Family) -> Iterator[Matrix]:
    router = Stored.FLOAT32 if family.float32_router else Stored.PLAIN
    yield Matrix("gate", experts.count, hidden, router)
    routed = _mlp(family.expert_names, experts.width, experts.input_width, family.gated_mlp)
    for matrix in _under("experts.*", routed):
        yield replace(matrix, count=experts.count)
    if experts.shared_width:
        shared = _mlp(_USUAL_MLP_NAMES, experts.shared_width, hidden, family.gated_mlp)
        yield from _under(family.shared_name, shared)
    if experts.input_width != hidden:
        yield Matrix("fc1_latent_proj", experts.input_width, hidden, Stored.QUANTIZED_IF_NAMED)
        yield Matrix("fc2_latent_proj", hidden, experts.input_width, Stored.QUANTIZED_IF_NAMED)


def _layer(layer: Layer, model: Model) -> Iterator[Matrix]:
    hidden, family = model.hidden, model.family
    norms = 2 if layer.mlp_width or layer.experts else 1
    yield Matrix("norms", norms, hidden, Stored.PLAIN)
    if layer.attention:
        # An EAGLE3 draft reads the embedding beside the hidden state.
        input_width = 2 * hidden if model.eagle_inputs == 3 else hidden
        yield from _under(family.attention_name, _attention(layer.attention, hidden, input_width))
        if layer.attention.cross_tokens:
            yield from _under("encoder_attn", _attention(layer.attention, hidden, hidden))
    if ngrams := layer.ngrams:
        yield Matrix("engram.embed", ngrams.rows, ngrams.dim, Stored.MXFP8)
        yield Matrix("engram.wkv", (model.streams + 1) * hidden, ngrams.lookups * ngrams.dim)
    if model.low_rank_residual:
        yield Matrix("laurel.linear", 2 * model.low_rank_residual, hidden, Stored.PLAIN)
    if layer.state:
        yield from _under(family.state_name, _state(layer.state, hidden))
    if layer.mlp_width:
        mlp = _mlp(_USUAL_MLP_NAMES, layer.mlp_width, hidden, family.gated_mlp)
        yield from _under(family.mlp_name, mlp)
    if layer.experts:
        yield from _under(family.moe_name, _moe(layer.experts, hidden, family))
    if model.streams > 1:
        mixes = 2 * (2 + model.streams) * model.streams
        yield Matrix("hc_fn", mixes, model.streams * hidden, Stored.FLOAT32)
    if model.per_layer_input:
        yield Matrix("per_layer_projection", 2 * model.per_layer_input, hidden, Stored.PLAIN)


def _layers(model: Model) -> Iterator[Matrix]:
    distinct = {layer: list(_layer(layer, model)) for layer in {*model.layers, *model.mtp_layers}}
    for index, layer in enumerate(model.layers):
        yield from _under(f"model.layers.{index}", distinct[layer])
    for index, layer in enumerate(model.mtp_layers):
        if model.family.mtp_apart:
            parent = f"mtp.layers.{index}"
        else:
            parent = f"model.layers.{len(model.layers) + index}"
        yield from _under(parent, distinct[layer])
        if index == 0:
            yield Matrix(f"{parent}.eh_proj", model.hidden, 2 * model.hidden, Stored.PLAIN)


def _outside_layers(model: Model, head_rows: int) -> Iterator[Matrix]:
    hidden = model.hidden
    if model.eagle_inputs:
        yield Matrix("fc", hidden, model.eagle_inputs * hidden, Stored.PLAIN)
    else:
        yield Matrix("model.embed_tokens", model.vocab, hidden, Stored.PLAIN)
    if model.family.learned_positions and model.lengths.scaled:
        yield Matrix("model.position_embeddings", model.lengths.scaled, hidden, Stored.PLAIN)
    if not (model.tied or model.embeds_sentences or model.eagle_inputs == 2):
        yield Matrix("lm_head", head_rows, hidden, Stored.QUANTIZED_IF_NAMED)
    if spare_streams := model.alternating_streams - 1:  # into each, and out of it
        yield Matrix("model.altup_projections", 2 * spare_streams * hidden, hidden, Stored.PLAIN)
    if model.per_layer_input:
        width = len(model.layers) * model.per_layer_input
        yield Matrix("model.embed_tokens_per_layer", model.vocab, width, Stored.PLAIN)
        yield Matrix("model.per_layer_model_projection", width, hidden, Stored.PLAIN)


def _quantized(matrix: Matrix, scheme: Scheme) -> Iterator[Signature]:
    name, rows, columns, precision = matrix.name, matrix.rows, matrix.columns, scheme.precision
    groups = ceil_div(columns, scheme.group or columns or 1)
    scales = ceil_div(rows, scheme.block_rows), groups
    if precision.is_integer and precision != NF4:
        yield f"{name}.weight_packed", "I32", (rows, columns * precision.bits // 32)
        yield f"{name}.weight_scale", "BF16", scales
        if scheme.zero_points:
            yield f"{name}.weight_zero_point", "I32", (rows * precision.bits // 32, groups)
        return
    if precision.bits == 4:
        yield f"{name}.weight", "U8", (rows, columns // 2)
    else:
        yield f"{name}.weight", "F8_E4M3", (rows, columns)
    yield f"{name}.weight_scale", _SCALE_DTYPES.get(precision, "F32"), scales


def _tensors(matrix: Matrix, quantization: Quantization) -> Iterable[Signature]:
    if matrix.stored is Stored.MXFP8:
        return _quantized(matrix, MXFP8_SCHEME)
    if matrix.stored in (Stored.QUANTIZED, Stored.QUANTIZED_IF_NAMED):
        by_default = matrix.stored is Stored.QUANTIZED
        if scheme := quantization.scheme_of(matrix.name, by_default):
            return _quantized(matrix, scheme)
    dtype = "F32" if matrix.stored is Stored.FLOAT32 else "BF16"
    return [(f"{matrix.name}.weight", dtype, (matrix.rows, matrix.columns))]


def derive_tensors(
    model: Model, quantization: Quantization, towers: list[Signature], head_rows: int
) -> tuple[Tensor, ...]:
    counts = dict.fromkeys(towers, 1)
    for matrix in (*_outside_layers(model, head_rows), *_layers(model)):
        for signature in _tensors(matrix, quantization):
            counts[signature] = matrix.count
    return fold_layers(counts.items())
