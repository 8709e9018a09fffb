"""The attention and recurrent parts of a layer, and the rope tables that they need."""

from typing import Literal

from msgspec.structs import replace

from vramfit.model.config import Config
from vramfit.model.families import Family
from vramfit.model.record import Attention, Layer, Lengths, RopeTable, State

MAX_POSITIONS = 2**32
MAX_HEADS = 2**14
HEAD_FIELDS = ("num_attention_heads", "n_head", "n_heads", "decoder_attention_heads")
_LENGTH_FIELDS = (
    "max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_target_positions",
    "max_sequence_length", "max_seq_length", "seq_len",
)  # fmt: skip


def _kv_heads(config: Config, heads: int) -> int:
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        return 1
    names = (
        "num_key_value_heads",
        "num_kv_heads",
        "n_head_kv",
        "multi_query_group_num",
        "num_attention_groups",
    )
    return config.size(*names, default=heads, high=MAX_HEADS)


def rope_of(config: Config, kind: str = "full") -> Config:
    rope = config.table("rope_scaling", "rope_parameters")
    if rope.get(f"{kind}_attention"):
        return rope.table(f"{kind}_attention")
    return rope


def _rotary_dim(config: Config, family: Family, kind: str, head_dim: int) -> int:
    if (
        family.learned_positions
        or config.get("mla_use_nope", "alibi")
        or family.state_name == "mixer"
    ):
        return 0
    rope = rope_of(config, kind)
    if rope.text("rope_type") == "proportional":
        return head_dim
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    return config.size("qk_rope_head_dim", "rotary_dim") or int(head_dim * share)


def attention_of(config: Config, family: Family, hidden: int, kind: str, window: int) -> Attention:
    heads = config.required(*HEAD_FIELDS, high=MAX_HEADS)
    kv_heads = _kv_heads(config, heads)
    head_dim = config.size("head_dim", "attention_head_dim", "kv_channels") or max(
        hidden // heads, 1
    )
    value_dim = config.size("v_head_dim")
    if kind == "chunked":
        window = config.size("attention_chunk_size")
    shape: Literal["full", "sliding", "chunked"] = "full"
    if window and kind != "full":
        shape = "sliding" if kind == "sliding" else "chunked"
        heads = config.size("swa_num_attention_heads", default=heads)
        kv_heads = config.size("swa_num_key_value_heads", default=kv_heads)
        head_dim = config.size("swa_head_dim", default=head_dim)
        value_dim = config.size("swa_v_head_dim") or value_dim
    key_is_value = kind == "full" and bool(config.get("attention_k_eq_v"))
    if kind == "full":
        head_dim = config.size("global_head_dim", default=head_dim)
    if key_is_value:
        kv_heads = config.size("num_global_key_value_heads", default=kv_heads)
    if kv_rank := config.size("kv_lora_rank"):
        kv_heads = heads
        head_dim = config.required("qk_nope_head_dim") + config.size("qk_rope_head_dim")
    gate = config.get("attn_output_gate", "mla_use_output_gate")
    gating = config.get("gating")  # mirrors models.laguna:LagunaAttention
    gated_by_head = gating is True or gating == "per-head"
    if gating and not gated_by_head:
        gate = True
    attention = Attention(
        kind=shape,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        value_dim=value_dim or head_dim,
        window=0 if shape == "full" else window,
        rotary_dim=_rotary_dim(config, family, kind, head_dim),
        gated=family.gated_attention if gate is None else bool(gate),
        gated_by_head=gated_by_head,
        cross_tokens=config.required("max_source_positions") if family.cross_attention else 0,
        key_is_value=key_is_value,
        kv_rank=kv_rank,
        shared_key_dim=config.size("qk_rope_head_dim") if kv_rank else 0,
        query_rank=config.size("q_lora_rank"),
    )
    if config.get("index_topk"):
        sizes = config.required("index_n_heads"), config.required("index_head_dim")
        pool = config.size("index_kpool", default=1, high=64)
        attention = replace(
            attention, indexer_heads=sizes[0], indexer_dim=sizes[1], indexer_pool=pool
        )
    if config.items("compress_ratios"):
        groups, rank = config.required("o_groups"), config.required("o_lora_rank")
        attention = replace(attention, output_groups=groups, output_rank=rank)
    return attention


def state_of(config: Config, hidden: int) -> State | None:
    if config.get("linear_num_value_heads"):
        return State(
            "gdn",
            heads=config.required("linear_num_value_heads"),
            head_dim=config.required("linear_value_head_dim"),
            groups=config.required("linear_num_key_heads"),
            state_dim=config.required("linear_key_head_dim"),
            kernel=config.required("linear_conv_kernel_dim"),
        )
    if (kda := config.table("linear_attn_config")).fields:
        heads, dim = kda.required("num_heads"), kda.required("head_dim")
        kernel = kda.size("short_conv_kernel_size", default=4)
        return State("kda", heads, dim, heads, dim, kernel, bool(kda.get("use_full_rank_gate")))
    # A pure Mamba-2 model's fields have no prefix.
    bare = ("num_heads",) if config.get("state_size") else ()
    if heads := config.size("mamba_num_heads", "mamba_n_heads", *bare):
        width = (
            config.size("mamba_d_ssm") or config.size("mamba_expand", "expand", default=2) * hidden
        )
        head_dim = width // heads
        if config.get("mamba_head_dim", "mamba_d_head") not in (None, "auto"):
            head_dim = config.required("mamba_head_dim", "mamba_d_head")
        return State(
            "mamba2",
            heads,
            head_dim,
            config.required("n_groups", "mamba_n_groups"),
            config.required("ssm_state_size", "mamba_d_state", "state_size"),
            config.required("conv_kernel", "mamba_d_conv"),
        )
    if kernel := config.size("conv_L_cache"):
        return State("conv", config.size("conv_dim", default=hidden), 1, 0, 0, kernel)
    return None


def _rope_type(rope: Config) -> str:
    return rope.text("rope_type", "type").removeprefix("deepseek_") or "default"


def lengths_of(config: Config, family: Family, window: int) -> Lengths:
    """Mirrors config.model:_get_and_verify_max_len."""
    given = [
        config.required(name, high=MAX_POSITIONS)
        for name in _LENGTH_FIELDS
        if config.get(name) is not None
    ]
    stated = config.size("model_max_length", high=MAX_POSITIONS) or min(given, default=None)
    rope = rope_of(config)
    kind, factor = _rope_type(rope), rope.number("factor", 1.0)
    if stated is None or family.local_rope or kind in ("llama3", "proportional"):
        return Lengths(stated, stated, None, window)
    if kind in ("su", "longrope"):
        original = config.size("original_max_position_embeddings", high=MAX_POSITIONS)
        return Lengths(stated, stated, original or None, window)
    if kind == "yarn":
        original = rope.size("original_max_position_embeddings", default=stated, high=MAX_POSITIONS)
        return Lengths(stated, max(int(original * factor), 1), None, window)
    scaled = max(int(stated * factor), 1)
    return Lengths(scaled, scaled, None, window)


def first_named_length(config: Config, family: Family) -> int:
    names = "max_sequence_length", "seq_length", "max_seq_len", "model_max_length"
    rope = rope_of(config)
    original = rope.size("original_max_position_embeddings", high=MAX_POSITIONS)
    stated = config.size(*names, "max_position_embeddings", high=MAX_POSITIONS) or original or 2048
    if original or family.local_rope or _rope_type(rope) == "llama3":
        return stated
    return max(int(stated * rope.number("factor", 1.0)), 1)


def rope_tables(config: Config, family: Family, layers: tuple[Layer, ...]) -> tuple[RopeTable, ...]:
    """One table for each distinct setting. Mirrors layers.rotary_embedding:get_rope."""
    limit = config.size("max_position_embeddings", default=8192, high=MAX_POSITIONS)
    tables: dict[object, RopeTable] = {}
    for attention in {layer.attention for layer in layers if layer.attention}:
        local = family.local_rope and attention.kind == "sliding"
        rope = rope_of(config, attention.kind)
        kind, factor = "default" if local else _rope_type(rope), rope.number("factor", 1.0)
        original = rope.size("original_max_position_embeddings", default=limit, high=MAX_POSITIONS)
        positions = {
            "yarn": original * factor,
            "linear": limit * factor,
            "dynamic": limit * factor,
            "longrope": limit + config.size("original_max_position_embeddings", default=original),
        }.get(kind, limit)
        multimodal = bool(rope.get("mrope_section")), bool(rope.get("mrope_interleaved"))
        table = RopeTable(int(positions), attention.rotary_dim, family.float32_rope, *multimodal)
        tables[table, local, attention.compress_ratio > 0] = table
    return tuple(tables.values())
