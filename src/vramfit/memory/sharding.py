"""One module's share of one rank: what is split, replicated and padded."""

import math
from typing import Protocol

from msgspec import Struct

from vramfit.memory.layout import Layout
from vramfit.model.dtypes import FP8, INT4, Precision, Scheme
from vramfit.model.record import Experts, Weight
from vramfit.units import round_up

VOCAB_MULTIPLE = 64


class ExpertFormat(Protocol):
    """How an engine's MoE kernel stores the experts. It must be hashable."""

    def multiples(self, precision: Precision | None) -> tuple[int, int]:
        """What an expert's width and its input are rounded up to."""

    @property
    def keeps_float32_bias(self) -> bool: ...

    @property
    def repacks_plain_weights(self) -> bool: ...


class Sharding(Struct, frozen=True, kw_only=True):
    """All that a module's size depends on."""

    layout: Layout
    dtype_bytes: int
    tower_ways: int
    expert_format: ExpertFormat
    group: int  # of the checkpoint's scheme
    requantized: Scheme | None
    widens_zero_points: bool  # from 4 bits to the model's dtype, outside the experts
    scales_each_row: bool = False  # a kernel without FP8 repeats a block's scale for each row
    query_copies: int = 1  # of MLA's query projection, among the ranks that share a context
    holds_ngrams: bool = False  # their tables are otherwise in the host's memory
    splits_ngram_projection: bool = True


class Share(Struct, frozen=True):
    """One module on one rank, in one layer."""

    precision: Precision | None
    value_bytes: int
    scale_bytes: int


def _expert_share(experts: Experts, precision: Precision | None, how: Sharding) -> float:
    width_multiple, input_multiple = how.expert_format.multiples(precision)
    width = round_up(how.layout.expert_width(experts), width_multiple)
    input_width = round_up(experts.input_width, input_multiple)
    values = how.layout.local_experts(experts) * width * input_width
    return values / (experts.count * experts.width * experts.input_width)


def rank_share(weight: Weight, precision: Precision | None, how: Sharding) -> float:
    layout = how.layout
    if weight.split == "ngrams":
        return 1 / layout.tp if how.holds_ngrams else 0
    if weight.split == "ngram rows" and not how.splits_ngram_projection:
        return 1
    if weight.split == "none" or (weight.part == "shared experts" and layout.sequence_parallel):
        return 1
    if weight.owner in ("vision", "audio"):
        return 1 / how.tower_ways
    if weight.split == "vocab":
        return round_up(weight.rows, VOCAB_MULTIPLE) / max(weight.rows, 1) / layout.tp
    if experts := weight.routed_experts:
        return _expert_share(experts, precision, how)
    if weight.split in ("kv", "qkv") and weight.layer and (attention := weight.layer.attention):
        query_heads = attention.heads if weight.split == "qkv" else 0
        local_heads = query_heads / layout.tp + 2 * layout.kv_heads(attention.kv_heads)
        return local_heads / (query_heads + 2 * attention.kv_heads)
    if weight.name.endswith(".q_b_proj"):
        return how.query_copies / layout.tp
    return 1 / layout.tp


def _stored_scale_bytes(weight: Weight, how: Sharding) -> float:
    experts = weight.routed_experts
    zero_point_bytes = weight.zero_point_bytes
    if how.widens_zero_points and not experts:
        zero_point_bytes *= 4
    scale_bytes = weight.scale_bytes + zero_point_bytes
    if how.scales_each_row and weight.precision == FP8 and how.group:
        return weight.elements / how.group * how.dtype_bytes
    if experts and weight.precision == INT4 and how.group:
        # A group that does not divide a rank's share is halved until it does.
        local_group = math.gcd(how.group, how.layout.expert_width(experts))
        return scale_bytes * (how.group / local_group)
    return scale_bytes


def _new_scale_bytes(weight: Weight, scheme: Scheme) -> float:
    if not scheme.group:
        return 0
    each_bytes = 2 if scheme.precision.is_integer else 1
    return weight.elements / scheme.group * each_bytes


def share_of(weight: Weight, how: Sharding) -> Share:
    if how.requantized and weight.is_linear and weight.owner in ("target", "mtp"):
        precision = how.requantized.quantized
        scale_bytes = _new_scale_bytes(weight, how.requantized)
    else:
        precision = weight.precision
        scale_bytes = _stored_scale_bytes(weight, how)
    share = rank_share(weight, precision, how)
    scale_bytes *= share
    experts = weight.routed_experts
    if experts and weight.fused_as == "experts_down" and how.expert_format.keeps_float32_bias:
        scale_bytes += how.layout.local_experts(experts) * experts.input_width * 4
    each_bytes = precision.bits / 8 if precision else how.dtype_bytes
    return Share(precision, int(weight.elements * each_bytes * share), int(scale_bytes))
