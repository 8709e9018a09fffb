"""Read each layer's traits from the config's fields."""

from msgspec.structs import replace

from vramfit.checkpoint.record import MAX_LAYERS
from vramfit.model.config import Config
from vramfit.model.families import Family
from vramfit.model.mixers import HEAD_FIELDS, attention_of, state_of
from vramfit.model.record import Attention, Experts, Layer, Ngrams
from vramfit.units import round_up

_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "global_attention", "*"), "full"),
    **dict.fromkeys(("deepseek_sparse_attention", "indexed_attention"), "full"),
    **dict.fromkeys(("linear_attention", "mamba", "conv", "M"), "state"),
    "sliding_attention": "sliding",
    "chunked_attention": "chunked",
    **dict.fromkeys(("mlp", "-"), "mlp"),
    **dict.fromkeys(("moe", "E"), "moe"),
}
# Fields that announce a part which changes the cache, and is not modelled.
_UNMODELLED_FIELDS = {
    "cross_attention_layers": "cross-attention layers",
    "layer_group_size": "lightning attention",
    "ple_layer_ids": "n-gram embeddings",
    "attention_other_setting": "heads that differ by layer",
    "total_ut_steps": "layers that run more than once",
    "loop_num": "layers that run more than once",
    "kv_reuse_group": "a cache shared between layers",
}


class UnknownPart(Exception):
    pass


def _every(period: int, count: int, usual: str) -> list[str]:
    return [usual if (index + 1) % period else "full" for index in range(count)]


def _named_kinds(names: list[object] | str) -> list[str]:
    if unknown := [name for name in names if str(name) not in _KINDS]:
        raise UnknownPart(f"layers of the type {str(unknown[0])[:40]!r}")
    return [_KINDS[str(name)] for name in names]


def window_of(config: Config) -> int:
    if config.get("use_sliding_window") is False:
        return 0
    return config.size("sliding_window", high=2**32)


def _layer_kinds(config: Config, count: int) -> list[str]:
    if config.items("compress_ratios"):
        return ["sliding"] * count
    if config.get("mamba_dt_rank", "time_step_rank") and not state_of(config, 1):
        raise UnknownPart("Mamba-1 layers")
    if names := config.text("hybrid_override_pattern") or config.items(
        "layer_types", "layers_block_type"
    ):
        config.per_layer(count, "layer_types", "layers_block_type")
        return _named_kinds(names[:count]) + ["full"] * (count - len(names))
    if states := config.table("linear_attn_config").items("kda_layers"):
        return ["state" if index + 1 in states else "full" for index in range(count)]
    if attending := config.items("full_attn_idxs", "attn_layer_indices"):
        return ["full" if index in attending else "state" for index in range(count)]
    if pattern := config.per_layer(count, "hybrid_layer_pattern"):
        return ["sliding" if sliding else "full" for sliding in pattern[:count]]
    if 0 in config.items("attn_type_list"):
        raise UnknownPart("lightning attention")
    if config.get("linear_num_value_heads"):
        return _every(config.size("full_attention_interval", default=4), count, "state")
    if config.get("attention_chunk_size"):
        if with_rope := config.per_layer(count, "no_rope_layers"):
            return ["chunked" if rope else "full" for rope in with_rope[:count]]
        return _every(config.size("no_rope_layer_interval", default=4), count, "chunked")
    if not window_of(config):
        attends = config.get(*HEAD_FIELDS) is not None
        if not attends and state_of(config, 1):
            return ["state"] * count
        return ["full"] * count
    if isinstance(period := config.get("sliding_window_pattern"), str):  # such as "LLLG"
        return _every(len(period) or 1, count, "sliding")
    if period:
        return _every(config.required("sliding_window_pattern"), count, "sliding")
    first = config.size("max_window_layers") if config.get("use_sliding_window") else 0
    return ["sliding" if index >= first else "full" for index in range(count)]


def _mlp_width(config: Config, family: Family, hidden: int, index: int) -> int:
    if config.get("block_auto_adjust_ff_dim"):  # mirrors models.lfm2:Lfm2MLP
        width = int(2 * config.required("block_ff_dim", "intermediate_size") / 3)
        width = int(width * config.number("block_ffn_dim_multiplier", 1.0))
        return round_up(width, config.size("block_multiple_of", default=256))
    names = (
        "dense_intermediate_size", "intermediate_size_mlp", "intermediate_size", "ffn_hidden_size",
        "decoder_ffn_dim", "ffn_dim", "n_inner",
    )  # fmt: skip
    width = config.size_in_layer(index, *names) or config.size("block_ff_dim", default=4 * hidden)
    return int(width * family.mlp_share)


def _experts(config: Config, family: Family, hidden: int) -> Experts | None:
    count = config.size(
        "n_routed_experts", "num_experts", "num_local_experts", "moe_num_experts", high=2**16
    )
    if count <= 1 or config.get("enable_moe_block") is False:
        return None
    width = config.size_in_layer(
        0, "moe_intermediate_size", "expert_intermediate_size", "intermediate_size"
    )
    top_k = config.size_in_layer(
        0,
        "num_experts_per_tok",
        "num_experts_per_token",
        "top_k_experts",
        "moe_k",
        "moe_topk",
        "moe_top_k",
    )
    if not (width and top_k):
        raise UnknownPart("experts whose width or number per token the config does not give")
    if top_k > count:
        raise config.bad("the number of experts per token", f"at most {count}", top_k)
    shared_width = config.size(
        "moe_shared_expert_intermediate_size",
        "shared_expert_intermediate_size",
        "shared_intermediate_size",
    )
    shared = config.size_in_layer(
        0, "n_shared_experts", "num_shared_experts", "moe_num_shared_experts", "num_shared_expert"
    )
    if not shared and family.shared_expert_like_routed:
        shared = 1
    shared_width = shared_width or width * shared
    latent = config.size("moe_latent_size", "routed_expert_hidden_size", "moe_hidden_size")
    return Experts(count, top_k, width, latent or hidden, shared_width)


def _is_sparse(config: Config, family: Family, index: int) -> bool:
    if kinds := config.items("mlp_layer_types"):
        return bool(kinds[min(index, len(kinds) - 1)] != "dense")
    first = config.size("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
    if index < first or index in config.items("mlp_only_layers"):
        return False
    if isinstance(listed := config.get("moe_layer_freq"), list):
        if index >= len(listed):
            return family.mtp_like_last_layer
        return config.size_in_layer(index, "moe_layer_freq") > 0
    step = config.size("decoder_sparse_step", "interleave_moe_layer_step", default=1)
    return (index + 1) % step == 0 and index % config.size("moe_layer_freq", default=1) == 0


def _has_indexer(config: Config, index: int) -> bool:
    """Mirrors models.deepseek_v2:DeepseekV2MLAAttention, where some layers reuse another's
    top-k."""
    if isinstance(pattern := config.get("index_topk_pattern", "indexer_types"), str | list):
        return not any(mark in ("S", "shared") for mark in pattern[index : index + 1])
    offset = 2
    if config.get("index_skip_topk_offset") is not None:
        offset = config.size("index_skip_topk_offset")
    return max(index - offset + 1, 0) % config.size("index_topk_freq", default=1) == 0


def _compressed(config: Config, attention: Attention, index: int) -> Attention:
    ratio = 0
    if index < len(config.items("compress_ratios")):
        ratio = config.size_in_layer(index, "compress_ratios")
    if sources := config.items("kv_source_layer_ids"):  # the other layers read these layers' caches
        indexes = index in config.items("index_source_layer_ids")
        if index not in sources:
            ratio = 0
    else:
        indexes = ratio == 4
    if not indexes:
        attention = replace(attention, indexer_heads=0)
    return replace(attention, compress_ratio=ratio)


def _block_sparse(config: Config, attention: Attention, index: int) -> Attention:
    """Mirrors models.minimax_m3:_sparse_attention_layer_ids."""
    sparse = config.table("sparse_attention_config")
    if not sparse.items("sparse_attention_freq"):
        raise UnknownPart("this kind of block-sparse attention")
    if not sparse.size_in_layer(index, "sparse_attention_freq"):
        return attention
    return replace(
        attention,
        sparse_block=sparse.required("sparse_block_size"),
        block_key_dim=sparse.required("sparse_index_dim"),
    )


def _ngrams(config: Config, index: int) -> Ngrams | None:
    """Mirrors models.deepseek_v41.common.engram:EngramLayout."""
    layers = config.items("engram_layer_ids")
    if index not in layers:
        return None
    rows = config.per_layer(len(layers), "engram_num_embeddings") or [None]
    orders = config.required("engram_max_ngram_size") - 1
    return Ngrams(
        rows=config.whole("engram_num_embeddings", rows[layers.index(index) % len(rows)], 1, 2**40),
        dim=config.required("engram_head_dim"),
        lookups=orders * config.required("engram_n_heads"),
    )


def _searched_layer(config: Config, block: object, hidden: int) -> Layer:
    """A layer of a model found by architecture search, as in models.nemotron_nas."""
    parts = Config({"block_configs": block}, {}, config.where).table("block_configs")
    attention, ffn = parts.table("attention"), parts.table("ffn")
    if (
        attention.get("replace_with_linear")
        or ffn.get("replace_with_linear")
        or attention.get("window_length")
    ):
        raise UnknownPart("blocks replaced by linear layers or windows")
    width = ffn.size("intermediate_size") or round_up(
        int(2 * ffn.number("ffn_mult", 0) * hidden / 3), 256
    )
    layer = Layer(mlp_width=0 if ffn.get("no_op") else width)
    if attention.get("no_op"):
        return layer
    full = attention_of(config, Family(), hidden, "full", 0)
    kv_heads = max(full.heads // attention.required("n_heads_in_group"), 1)
    return replace(layer, attention=replace(full, kv_heads=kv_heads))


class LayerReader:
    def __init__(self, config: Config, family: Family, hidden: int) -> None:
        self._config, self._family, self._hidden = config, family, hidden
        self._attentions: dict[str, Attention] = {}
        keys = config.table("per_layer_config").fields
        self._own_fields = {int(key): key for key in keys if key.isdecimal() and len(key) < 9}
        # In such a model a layer is one mixer or one MLP, not both.
        self._one_part = bool(config.get("hybrid_override_pattern")) or family.state_name == "mixer"

    def _attention(self, kind: str, index: int, count: int) -> Attention:
        config = self._config
        if kind not in self._attentions:
            self._attentions[kind] = attention_of(
                config, self._family, self._hidden, kind, window_of(config)
            )
        attention = self._attentions[kind]
        if own := self._own_fields.get(index):
            view = config.with_fields(config.table("per_layer_config").table(own).fields)
            attention = attention_of(view, self._family, self._hidden, kind, window_of(view))
        if config.items("num_attention_heads_per_layer"):
            heads = config.size_in_layer(index, "num_attention_heads_per_layer")
            attention = replace(attention, heads=heads or attention.heads)
        if config.get("sparse_attention_config"):
            return _block_sparse(config, attention, index)
        if attention.is_compressed:
            return _compressed(config, attention, index)
        if attention.indexer_heads and index < count and not _has_indexer(config, index):
            return replace(attention, indexer_heads=0)
        return attention

    def _layer(self, kind: str, index: int, count: int) -> Layer:
        config, family, hidden = self._config, self._family, self._hidden
        attention = state = experts = None
        if kind in ("full", "sliding", "chunked"):
            attention = self._attention(kind, index, count)
        if kind == "state" or family.state_beside_attention:
            state = state_of(config, hidden)
            if not state:
                raise UnknownPart("layers whose kind of state the config does not describe")
        if self._one_part and kind not in ("mlp", "moe"):
            return Layer(attention, state)
        if kind == "moe" or (kind != "mlp" and _is_sparse(config, family, index)):
            experts = _experts(config, family, hidden)
        if experts and index >= count:  # DSpark's layers may have fewer
            experts = replace(
                experts,
                count=config.size("dspark_n_routed_experts", default=experts.count, high=2**16),
                top_k=config.size("dspark_num_experts_per_tok", default=experts.top_k, high=2**16),
            )
        if experts and not family.mlp_beside_experts:
            width = 0
        else:
            width = _mlp_width(config, family, hidden, index)
        return Layer(attention, state, width, experts, _ngrams(config, index))

    def layers(self) -> tuple[Layer, ...]:
        config = self._config
        for field, part in _UNMODELLED_FIELDS.items():
            if config.fields.get(field) not in (None, 1, [], False):
                raise UnknownPart(part)
        listed = config.text("hybrid_override_pattern") or config.items("layers_block_type")
        if listed and "num_hidden_layers" not in config.fields:
            count = min(len(listed), MAX_LAYERS)
        elif self._family.cross_attention:
            count = config.layer_count("decoder_layers")
        else:
            count = config.layer_count("num_hidden_layers", "n_layer", "num_layers", "n_layers")
        if blocks := config.per_layer(count, "block_configs"):
            return tuple(_searched_layer(config, block, self._hidden) for block in blocks[:count])
        kinds = _layer_kinds(config, count)
        layers = [self._layer(kind, index, count) for index, kind in enumerate(kinds)]
        first_sharing = max(count - config.size("num_kv_shared_layers"), 0)
        last_of_kind = {kind: index for index, kind in enumerate(kinds[:first_sharing])}
        for index, layer in enumerate(layers[first_sharing:], first_sharing):
            if layer.attention:
                attention = replace(layer.attention, shares_kv_of=last_of_kind.get(kinds[index], 0))
                width = layer.mlp_width
                if config.get("use_double_wide_mlp"):
                    width *= 2
                layers[index] = replace(layer, attention=attention, mlp_width=width)
        return tuple(layers)

    def mtp_layers(self, count: int) -> tuple[tuple[Layer, ...], int]:
        """The layers kept for speculation, and how many of them the `mtp` method loads."""
        config = self._config
        depth = config.size("num_nextn_predict_layers", "mtp_num_hidden_layers", high=64)
        if config.get("sparse_attention_config"):  # MiniMax-M2 states this too, and ships none
            depth = config.size("num_mtp_modules", high=64) or depth
        if not depth and (kind := self._family.unstated_mtp):
            return (self._layer(kind, count, count),), 1
        if depth and (pattern := config.text("mtp_hybrid_override_pattern")[:64]):
            kinds, depth = _named_kinds(pattern), len(pattern)
        elif ratios := config.items("compress_ratios"):
            kinds = ["sliding"] * min(max(len(ratios) - count, depth), 64)
        else:
            kinds = ["full"] * depth
        return tuple(self._layer(kind, count + i, count) for i, kind in enumerate(kinds)), depth
