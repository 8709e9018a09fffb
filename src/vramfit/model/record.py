"""The `Model`: an architecture as traits, and its weights by role."""

from typing import Literal

from msgspec import Struct

from vramfit.checkpoint.record import Tensor
from vramfit.model.dtypes import Dtype, Feature, Precision, Scheme
from vramfit.model.families import Family


class Attention(Struct, frozen=True, kw_only=True):
    kind: Literal["full", "sliding", "chunked"] = "full"
    heads: int
    kv_heads: int
    head_dim: int  # of queries and keys
    value_dim: int
    window: int = 0
    rotary_dim: int = 0
    gated: bool = False
    gated_by_head: bool = False  # one gate for each head, in a projection of its own
    cross_tokens: int = 0  # a second block attends to so many of an encoder's outputs
    key_is_value: bool = False  # the checkpoint holds one projection for both
    shares_kv_of: int | None = None  # the layer whose cache this one reads
    # Latent attention (MLA)
    kv_rank: int = 0
    shared_key_dim: int = 0  # the part of each key that is cached beside the latent
    query_rank: int = 0
    # Sparse attention
    indexer_heads: int = 0
    indexer_dim: int = 0
    indexer_pool: int = 1  # tokens to each of its keys
    # Block-sparse attention: one key a token scores whole blocks of the cache
    sparse_block: int = 0  # tokens
    block_key_dim: int = 0
    # Compressed attention: a short window, and one cache entry for each `compress_ratio` tokens
    output_groups: int = 0
    output_rank: int = 0
    compress_ratio: int = 0

    @property
    def is_compressed(self) -> bool:
        return self.output_groups > 0

    @property
    def query_dim(self) -> int:
        """A gated head's projection holds its gate too."""
        return 2 * self.head_dim if self.gated else self.head_dim

    @property
    def compressor_overlap(self) -> int:
        """At a ratio of 4, each entry also covers the tokens of the one before."""
        return 2 if self.compress_ratio == 4 else 1


class State(Struct, frozen=True):
    """A layer with a recurrent state of fixed size."""

    kind: Literal["mamba2", "gdn", "kda", "conv"]
    heads: int
    head_dim: int
    groups: int  # of keys, or of Mamba's B and C
    state_dim: int
    kernel: int
    full_rank_gate: bool = False

    @property
    def width(self) -> int:
        return self.heads * self.head_dim

    @property
    def conv_width(self) -> int:
        return self.width + 2 * self.groups * self.state_dim


class Experts(Struct, frozen=True):
    count: int
    top_k: int
    width: int
    input_width: int  # below the hidden size in a latent MoE
    shared_width: int


class Ngrams(Struct, frozen=True):
    """An engram: a table of hashed n-grams, whose rows are projected into the residual streams."""

    rows: int
    dim: int
    lookups: int  # for each token


class Layer(Struct, frozen=True, cache_hash=True):
    attention: Attention | None = None
    state: State | None = None
    mlp_width: int = 0
    experts: Experts | None = None
    ngrams: Ngrams | None = None


class RopeTable(Struct, frozen=True):
    positions: int
    dim: int
    float32: bool = False
    multimodal: bool = False
    interleaved: bool = False


class Lengths(Struct, frozen=True):
    """What the config says of the context. Engines and their releases read it differently."""

    scaled: int | None  # by the rope factor, YaRN aside
    scaled_with_yarn: int | None
    default: int | None  # where LongRoPE starts shorter
    window: int
    first_named: int = 2048  # the first key's, scaled unless the rope names an original length


class Tower(Struct, frozen=True, kw_only=True):
    """A vision encoder, or an audio encoder whose clips count as images."""

    width: int
    mlp_width: int
    gated: bool
    depth: int
    heads: int
    patch_pixels: int
    patch_values: int
    patches_per_token: float
    image_tokens: int  # of the largest image
    resizes: bool  # pixel limits change `image_tokens`
    video_tokens: int = 0
    frame_tokens: int = 0  # of a video's largest frames, if they are smaller than an image
    video_frame_groups: int = 0  # a video is up to this many largest images
    outputs_per_token: int = 1
    replicated: bool = False
    resamples: bool = False  # by attention over every patch, at the language model's width
    one_item_at_a_time: bool = False
    bidirectional: bool = False  # an item must fit one batch
    stated_values: int = 0  # of a tower whose shapes are in a library, and not in the config

    @property
    def mlp_matrices(self) -> int:
        return 3 if self.gated else 2


Owner = Literal["target", "mtp", "vision", "audio"]
Part = Literal[
    "embeddings", "head", "attention", "recurrent", "mlp", "experts", "shared experts", "vision",
    "audio", "other", "unrecognised",
]  # fmt: skip
Modality = Literal["image", "video", "audio"]
Split = Literal[
    "none", "rows", "columns", "kv", "qkv", "vocab", "experts", "ngrams", "ngram rows",
]  # fmt: skip


class Weight(Struct, frozen=True, kw_only=True):
    """One module, in each of `layers`. Sizes are for one layer, all its experts together."""

    name: str
    owner: Owner
    part: Part
    split: Split
    fused_as: str  # modules with the same name are allocated as one tensor
    layers: tuple[int, ...]
    layer: Layer | None
    rows: int
    columns: int
    elements: int
    precision: Precision | None = None  # None: it takes the model's dtype
    scale_bytes: int = 0
    zero_point_bytes: int = 0
    is_linear: bool = False  # what a quantizer or an adapter would touch

    @property
    def routed_experts(self) -> Experts | None:
        """The experts that this module belongs to, if it is one of theirs."""
        if self.split == "experts" and self.layer:
            return self.layer.experts
        return None


class Model(Struct, frozen=True, kw_only=True, eq=False):
    """Compared by identity, so that it is a cheap key for what is computed from it."""

    name: str
    architecture: str
    family: Family = Family()
    family_name: str = ""  # its key in `FAMILIES`, if it has one
    dtype: Dtype
    hidden: int
    vocab: int
    tied: bool
    layers: tuple[Layer, ...]
    # The distinct parts of `layers`
    attentions: tuple[Attention, ...] = ()
    states: tuple[State, ...] = ()
    experts: Experts | None = None
    mtp_layers: tuple[Layer, ...] = ()
    mtp_depth: int = 0  # how many of `mtp_layers` the `mtp` method loads
    embeds_sentences: bool = False  # it was saved by sentence-transformers
    lengths: Lengths
    ropes: tuple[RopeTable, ...] = ()
    state_dtype: str | None = None
    index_top_k: int = 0
    streams: int = 1  # residual streams, with hyper-connections
    shares_compressed_kv: bool = False  # a few layers hold the compressed cache for the rest
    alternating_streams: int = 1  # copies of the residual, of which a layer updates one
    low_rank_residual: int = 0
    per_layer_input: int = 0
    vision_shape: tuple[int, int] | None = None  # `num_hidden_layers` and `hidden_size`, or 0
    tower: Tower | None = None
    audio_tower: Tower | None = None
    modalities: tuple[Modality, ...] = ()
    quant_method: str | None = None
    scheme: Scheme | None = None
    quant_features: frozenset[Feature] = frozenset()
    kv_dtype: str | None = None
    tensors: tuple[Tensor, ...] = ()
    shard_bytes: tuple[int, ...] = ()
    weights: tuple[Weight, ...] = ()
    expert_precisions: dict[Owner, Precision | None] = {}
    eagle_inputs: int = 0  # how many of a target's hidden states this draft reads
    basis: Literal["headers", "config", "untested config"] = "config"
    unknown: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def has_compressed_attention(self) -> bool:
        return any(attention.is_compressed for attention in self.attentions)

    @property
    def has_pooled_indexer(self) -> bool:
        return any(attention.indexer_pool > 1 for attention in self.attentions)

    @property
    def sparse_block(self) -> int:
        return max((attention.sparse_block for attention in self.attentions), default=0)

    @property
    def cross_tokens(self) -> int:
        return max((attention.cross_tokens for attention in self.attentions), default=0)

    def tower_for(self, modality: Modality) -> Tower | None:
        return self.audio_tower if modality == "audio" else self.tower
