"""The values that one token has alive in one layer, on one rank."""

from vramfit.memory.layout import Layout
from vramfit.model.record import Attention, Layer, Model, State

_PADDED_COMPRESSED_HEADS = 64


def mlp_values(model: Model, layer: Layer) -> int:
    """The input projections and their activation, before TP divides them."""
    return (model.family.mlp_inputs + 1) * layer.mlp_width


def local_heads(attention: Attention, layout: Layout) -> int:
    heads = max(attention.heads // layout.tp, 1)
    if attention.is_compressed:
        return max(heads, _PADDED_COMPRESSED_HEADS)
    return heads


def attention_values(attention: Attention, layout: Layout, latent: bool) -> int:
    """Queries and outputs, and keys and values unless they stay latent."""
    values = local_heads(attention, layout) * (attention.query_dim + attention.value_dim)
    if not latent:
        values += layout.kv_heads(attention.kv_heads) * (attention.head_dim + attention.value_dim)
    return values


def projection_values(state: State) -> int:
    """A recurrent layer's input projection, before TP divides it."""
    return state.width + state.conv_width
