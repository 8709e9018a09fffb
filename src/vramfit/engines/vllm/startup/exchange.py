"""Buffers that the ranks exchange tokens, experts and contexts through."""

from msgspec import Struct

from vramfit.engines.vllm.config.graphs import Graphs
from vramfit.engines.vllm.config.links import Dispatch
from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.releases import Ring
from vramfit.engines.vllm.startup.forward import batched_tokens, mla_context_tokens
from vramfit.memory.weights import Loaded
from vramfit.model.dtypes import FP8, NVFP4
from vramfit.model.record import Experts
from vramfit.units import MIB

_PREFILL_TOKENS = 6144  # from here on, DeepGEMM takes a batch to be a prefill
_PREFILL_RING_ROWS = 768 * 1024
_DECODE_RING_ROWS = 72 * 4096 * 6


class Exchange(Struct, frozen=True):
    sized_bytes: int = 0
    ring_bytes: int = 0  # the most that mega-MoE's ring takes, where compiled code sizes it
    context_bytes: int = 0  # made with the attention backend, after the profile run


def _fp8_bytes(values: int) -> int:
    """With a byte of scale for each 32."""
    return values * 33 // 32


def _mega_ring_bytes(plan: Plan, experts: Experts) -> int:
    """Mirrors deep_gemm.mega:get_symm_buffer_for_mega_moe: the inputs of both projections."""
    tokens, layout = plan.batch.tokens, plan.layout
    gathered_tokens = layout.expert_ranks * tokens
    rows = gathered_tokens * min(experts.top_k, layout.local_experts(experts))
    if plan.release.mega_moe_ring is not Ring.WHOLE:
        budget_rows = _PREFILL_RING_ROWS if tokens >= _PREFILL_TOKENS else _DECODE_RING_ROWS
        rows = min(rows, max(budget_rows, gathered_tokens))
    return rows * _fp8_bytes(experts.input_width + experts.width)


def _one_sided_bytes(plan: Plan, experts: Experts) -> int:
    """Mirrors FlashInferNVLinkOneSidedManager: a batch from each rank, and its results."""
    width = experts.input_width
    sent_bytes = {FP8: _fp8_bytes(width), NVFP4: width * 9 // 16}
    token_bytes = 2 * width
    if plan.moe.precision in sent_bytes:
        token_bytes = sent_bytes[plan.moe.precision]
    token_bytes += 8 * experts.top_k + 2 * width
    return plan.layout.expert_ranks * plan.batch.tokens * token_bytes


def _dispatch_bytes(plan: Plan, experts: Experts) -> int:
    """Mirrors distributed.device_communicators.all2all. NCCL's gather keeps no buffer."""
    width, nvlink_bytes = experts.input_width, plan.launch.env.deepep_buffer_size_mb * MIB
    match plan.links.dispatch:
        case Dispatch.HIGH_THROUGHPUT if plan.links.spans_nodes:
            return 2 * nvlink_bytes
        case Dispatch.HIGH_THROUGHPUT:
            return nvlink_bytes
        case Dispatch.BATCHED:  # DeepEP's LowLatencyLayout: two to send and two to receive
            slots = (experts.count + plan.layout.redundant_experts) * batched_tokens(plan)
            if plan.launch.all2all_backend != "deepep_low_latency":
                nvlink_bytes = 0
            return nvlink_bytes + 4 * slots * (2 * width + width // 32)
        case Dispatch.ONE_SIDED:
            return _one_sided_bytes(plan, experts)
        case Dispatch.FUSED:  # a batch's inputs, and each of its routed results
            return plan.batch.tokens * (_fp8_bytes(width) + (experts.top_k + 1) * 2 * width)
    return 0


def _balancing_bytes(plan: Plan, experts: Experts, stage: int, target: Loaded) -> int:
    """Mirrors distributed.eplb.eplb_state: one layer's experts in transit, and a window of load."""
    span = plan.layout.stages[stage]
    layers = sum(1 for layer in plan.model.layers[span.start : span.stop] if layer.experts)
    if not (plan.launch.enable_eplb and layers):
        return 0
    counts = plan.launch.eplb_config.window_size * (experts.count + plan.layout.redundant_experts)
    return target.expert_bytes // layers + 4 * counts * layers


def _pipeline_bytes(plan: Plan, stage: int) -> int:
    """A batch's hidden states and residuals, as they arrive from the stage before."""
    model = plan.model
    batch_bytes = max(model.streams, 2) * plan.batch.tokens * model.hidden * plan.dtype_bytes
    receives, sends = stage > 0, stage < plan.layout.last_stage
    buffers = int(receives)
    if plan.release.pipeline_copy_engine and plan.gpu.link == "nvlink":
        buffers += receives + sends
    return buffers * batch_bytes


def _context_bytes(plan: Plan, graphs: Graphs, block: int) -> int:
    """Mirrors v1.attention.ops.dcp, for a latent cache whose context is spread over ranks."""
    layout, batch = plan.layout, plan.batch
    if layout.dcp == 1 or not (plan.latent and plan.release.direct_dcp_buffers):
        return 0
    attention = plan.model.attentions[0]
    heads = attention.heads // layout.tp * layout.dcp
    tokens = min(batch.tokens, max(batch.seqs * (1 + plan.draft.tokens), graphs.largest_tokens))
    entry_values = attention.kv_rank + attention.shared_key_dim
    values = 0
    if not plan.links.replicates_queries:
        values += tokens * heads * entry_values
    if not plan.model.index_top_k:
        values += 2 * mla_context_tokens(plan, block) * entry_values
    if plan.links.combines_by_all_to_all:
        values += 2 * tokens * heads * attention.kv_rank
    size_bytes = values * plan.dtype_bytes
    if plan.model.index_top_k and plan.gpu.is_sm10x:  # FlashInfer's scratch for partial softmaxes
        size_bytes += 8 * heads * batch.tokens * 256
    return size_bytes


def exchange_of(plan: Plan, graphs: Graphs, stage: int, target: Loaded, block: int) -> Exchange:
    sized_bytes, ring_bytes = _pipeline_bytes(plan, stage), 0
    if experts := plan.model.experts:
        sized_bytes += _dispatch_bytes(plan, experts)
        sized_bytes += _balancing_bytes(plan, experts, stage, target)
    if experts and plan.links.dispatch is Dispatch.FUSED:
        if plan.release.mega_moe_ring is Ring.COMPILED:
            ring_bytes = _mega_ring_bytes(plan, experts)
        else:
            sized_bytes += _mega_ring_bytes(plan, experts)
    return Exchange(sized_bytes, ring_bytes, _context_bytes(plan, graphs, block))
