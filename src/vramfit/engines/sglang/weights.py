"""What "Load weight end" counts on one rank."""

from bisect import bisect_left
from collections import Counter
from functools import lru_cache

from msgspec import Struct

from vramfit.engines.sglang.plan import Plan, is_latent
from vramfit.engines.sglang.slack import Constants
from vramfit.memory.layout import Layout
from vramfit.memory.sharding import VOCAB_MULTIPLE, Sharding, share_of
from vramfit.model.dtypes import FP8_SCHEME, MXFP4, NVFP4, Precision, Scheme
from vramfit.model.record import Model, Owner, Weight
from vramfit.units import round_up

Parts = Counter[tuple[str, Precision | None]]


class _Kernel(Struct, frozen=True):
    """How the MoE runner stores the experts."""

    mxfp4_multiples: tuple[int, int]
    width_multiple: int = 1  # of the other precisions
    keeps_float32_bias: bool = False
    repacks_plain_weights: bool = False

    def multiples(self, precision: Precision | None) -> tuple[int, int]:
        if precision == MXFP4:
            return self.mxfp4_multiples
        return (64, 1) if precision == NVFP4 else (self.width_multiple, 1)


class Ways(Struct, frozen=True, kw_only=True):
    """Over how many ranks each kind of module is spread, and how it is stored."""

    attention: int
    mlp: int
    shared_experts: int
    embedding: int
    head: int
    expert_width: int
    expert_share: float  # of the experts that a rank holds
    dtype_bytes: int
    kernel: _Kernel
    float32_scales: bool
    requantized: Scheme | None


def _runner(plan: Plan) -> str:
    """Of MXFP4 experts. Mirrors arg_groups.model_overrides.gpt_oss."""
    if plan.launch.moe_runner_backend != "auto" or plan.model.has_compressed_attention:
        return plan.launch.moe_runner_backend
    if plan.gpu.is_sm90 and plan.release.mxfp4_on_marlin:
        return "marlin"
    return plan.release.mxfp4_runner_on_sm12x if plan.gpu.generation == 12 else "auto"


def _keeps_float32_scales(plan: Plan, model: Model) -> bool:
    is_early_marlin = _runner(plan) == "marlin" and not plan.release.marlin_keeps_byte_scales
    return model.has_compressed_attention and is_early_marlin


def building_bytes(plan: Plan, parts: Parts) -> float:
    """Scales that exist only until the experts are repacked."""
    if plan.model.has_compressed_attention and _runner(plan) != "marlin":
        return parts["experts", MXFP4] * 3 / 17  # in FP32, beside 16 bytes of values
    return parts["experts", NVFP4] / 9 if plan.release.builds_swizzled_scales else 0


def repacking_bytes(plan: Plan, parts: Parts, known: Constants) -> float:
    """What MXFP4 experts gain as they are loaded."""
    growth, runner = known.fp4_growth, _runner(plan)
    if _keeps_float32_scales(plan, plan.model):
        growth = known.fp4_growth_with_wide_scales
    elif runner == "marlin":
        growth = known.fp4_growth_on_marlin
    elif runner == "flashinfer_mxfp4" and plan.gpu.generation == 12:
        growth = known.fp4_growth_on_sm12x
    return parts["experts", MXFP4] * growth


def _kernel(plan: Plan) -> _Kernel:
    """Mirrors layers.quantization.mxfp4:create_weights."""
    runner = _runner(plan)
    if plan.model.has_compressed_attention:
        return _Kernel((1, 1))
    if runner == "marlin":
        return _Kernel((128, 256))
    if plan.gpu.is_sm10x:
        width_multiple = 128 if runner in ("auto", "flashinfer_trtllm") else 1
        return _Kernel((plan.release.mxfp4_width_on_sm10x, 256), width_multiple)
    block = plan.model.scheme.block_rows if plan.model.scheme else 1
    return _Kernel((128, 128) if runner == "flashinfer_mxfp4" else (32, 1), block)


def _ways(plan: Plan, model: Model) -> Ways:
    launch, tp = plan.launch, plan.launch.tp_size
    expert_share = 1 / plan.expert_ranks
    if model.experts:
        expert_share *= 1 + launch.ep_num_redundant_experts / model.experts.count
    if launch.paged_experts_num_resident and model.experts:  # the others stay on the host
        expert_share *= min(launch.paged_experts_num_resident / model.experts.count, 1)
    online = FP8_SCHEME if launch.quantization == "fp8" and not model.scheme else None
    return Ways(
        attention=plan.attention_tp,
        mlp=launch.moe_dense_tp_size or tp,
        shared_experts=tp if launch.moe_a2a_backend == "none" else 1,
        embedding=plan.attention_tp if model.experts else tp,
        head=plan.attention_tp if launch.enable_dp_lm_head else tp,
        expert_width=tp // plan.expert_ranks,
        expert_share=expert_share,
        dtype_bytes=plan.dtype.size_bytes,
        kernel=_kernel(plan),
        float32_scales=_keeps_float32_scales(plan, model),
        requantized=plan.case.assumed_scheme or online,
    )


def _bytes_of(weight: Weight, model: Model, ways: Ways) -> tuple[Precision | None, float]:
    """In one layer."""
    ranks = {
        "mlp": ways.mlp, "shared experts": ways.shared_experts, "experts": ways.expert_width,
        "embeddings": ways.embedding, "head": ways.head,
    }.get(weight.part, ways.attention)  # fmt: skip
    how = Sharding(
        layout=Layout(ranks, 1, 1, False, 0, ()),
        dtype_bytes=ways.dtype_bytes,
        tower_ways=1 if not model.tower or model.tower.replicated else ranks,
        expert_format=ways.kernel,
        group=model.scheme.group if model.scheme else 0,
        requantized=ways.requantized,
        widens_zero_points=False,
    )
    share = share_of(weight, how)
    size_bytes: float = share.value_bytes + share.scale_bytes
    if weight.routed_experts:
        if ways.float32_scales and share.precision == MXFP4:
            size_bytes += 3 * share.scale_bytes
        size_bytes *= ways.expert_share
    if is_latent(model) and "kv_b_proj" in weight.name:
        size_bytes += share.value_bytes  # w_kc and w_vc are copies of it
    return share.precision, size_bytes


@lru_cache(maxsize=1024)
def _load(
    model: Model, ways: Ways, owners: tuple[Owner, ...], layers: range, ends: tuple[bool, bool]
) -> Parts:
    """`ends` says whether the embedding and the head are here. It is cached: leave it unchanged."""
    parts: Parts = Counter()
    has_embedding, has_head = ends
    for weight in model.weights:
        copies = len(weight.layers) or 1
        if weight.fused_as == "embed":
            copies = 1 if has_embedding or (has_head and model.tied) else 0
            if model.tied and has_embedding and any(one.kind == "conv" for one in model.states):
                copies = 2  # LFM2 keeps a copy for its head
        elif weight.fused_as == "head":
            copies = 1 if has_head and not model.tied else 0
        elif weight.layers and weight.owner in ("target", "mtp"):
            copies = bisect_left(weight.layers, layers.stop) - bisect_left(
                weight.layers, layers.start
            )
        if copies and weight.owner in owners:
            precision, size_bytes = _bytes_of(weight, model, ways)
            parts["embeddings" if weight.part == "head" else weight.part, precision] += int(
                size_bytes * copies
            )
    if "target" in owners:
        parts["rope tables", None] = sum(4 * table.positions * table.dim for table in model.ropes)
    return parts


def target_parts(plan: Plan, stage: int) -> Parts:
    owners: tuple[Owner, ...] = ("target",)
    if not plan.launch.language_model_only:  # towers are built even where they are not used
        owners += ("vision", "audio")
    # Only the Qwen models leave the head off the earlier stages.
    has_head = stage == len(plan.stages) - 1 or not plan.model.architecture.startswith("Qwen")
    ends = stage == 0, has_head
    return _load(plan.model, _ways(plan, plan.model), owners, plan.stages[stage], ends)


def draft_bytes(plan: Plan) -> tuple[int, int]:
    """What the draft loads, and what of that it gives up for the target's after sizing."""
    if not plan.launch.algorithm:
        return 0, 0
    model, own = plan.model, plan.case.draft
    ways, layers = _ways(plan, own or model), range(plan.draft.layers)
    if own and plan.launch.algorithm == "STANDALONE":
        return _load(own, ways, ("target",), layers, (True, True)).total(), 0
    table_bytes = round_up(model.vocab, VOCAB_MULTIPLE) * model.hidden * ways.dtype_bytes
    shared_bytes = table_bytes // ways.embedding
    if own:
        parts = _load(own, ways, ("target",), layers, (False, True))
    else:
        parts = _load(model, ways, ("mtp",), layers, (False, False))
    if not parts["embeddings", None] and not model.tied:
        shared_bytes += table_bytes // ways.head
    return parts.total() + shared_bytes, shared_bytes
