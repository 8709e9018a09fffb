"""Workspaces and activations of a full batch. Layers run one at a time, so the widest counts."""

from collections.abc import Iterable

from msgspec import Struct

from vramfit.engines.vllm.config.links import Dispatch
from vramfit.engines.vllm.config.moe import Kernel, Moe
from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.kv.cache import Cache
from vramfit.memory import activations
from vramfit.memory.kv import KvDtype
from vramfit.model.record import Attention, Experts, Layer, Model, State
from vramfit.units import MIB, ceil_div, round_up

_MLA_CONTEXT_TOKENS = 65536
_DEEP_GEMM_ROWS = 128  # each expert's rows are padded to a multiple of this
_QUANTIZED_SCRATCH_PERCENT = 45


class Forward(Struct):
    """Bytes for one model's layers on one rank. The calibration multiplies some of them."""

    hidden_bytes: int  # one batch of hidden states
    has_streams: bool = False
    dense_bytes: int = 0
    attention_bytes: int = 0  # made only to be profiled, or for a long context
    projection_bytes: int = 0  # of a recurrent layer
    moe_hidden_bytes: int = 0
    shared_expert_bytes: int = 0
    moe_workspace_bytes: int = 0  # stays allocated
    moe_call_bytes: int = 0
    moe_kernel_bytes: int = 0  # per call too, but sized inside the kernel
    other_workspace_bytes: int = 0  # in the same buffer as the MoE's

    @property
    def workspace_bytes(self) -> int:
        return max(self.moe_workspace_bytes, self.other_workspace_bytes)


def batched_tokens(plan: Plan) -> int:
    """What one rank sends at once under a batched all-to-all."""
    if plan.release.batched_experts_in_chunks:
        return plan.launch.env.moe_dp_chunk_size
    return plan.batch.tokens


def _expert_buffers(plan: Plan, model: Model, experts: Experts, moe: Moe) -> tuple[int, int, int]:
    """The bytes that stay, those of each call, and those that the kernel sizes for itself.

    Mirrors `workspace_shapes` of each experts class in layers.fused_moe.
    """
    layout, value_bytes, kernel = plan.layout, plan.dtype_bytes, moe.kernel
    if kernel is Kernel.MEGA:  # it works inside its exchange buffer
        return 0, 0, 0
    if plan.links.dispatch is Dispatch.BATCHED:
        slots = (experts.count + layout.redundant_experts) * batched_tokens(plan)
        widest = max(experts.input_width, model.family.mlp_inputs * experts.width)
        return slots * (widest + experts.width) * value_bytes, 0, 0
    tokens = plan.batch.tokens * layout.dp  # each rank gathers the others' tokens
    rows = tokens * experts.top_k
    if kernel is Kernel.DEEP_GEMM:
        padding_rows = layout.local_experts(experts) * (_DEEP_GEMM_ROWS - 1)
        rows = round_up(rows + padding_rows, _DEEP_GEMM_ROWS)
    width, input_width = layout.expert_width(experts), experts.input_width
    projected_width = 2 * width if kernel is Kernel.MARLIN else model.family.mlp_inputs * width
    projection_bytes = rows * max(projected_width, input_width) * value_bytes
    activation_bytes = rows * max(width, input_width) * value_bytes

    if kernel is Kernel.FLASHINFER:
        if moe.precision:
            activation_bytes = activation_bytes * _QUANTIZED_SCRATCH_PERCENT // 100
        return tokens * input_width * value_bytes, 0, projection_bytes + activation_bytes
    if kernel in (Kernel.TRTLLM, Kernel.MXFP4_TRITON):
        return 0, 0, rows * (input_width + width) * value_bytes
    if kernel is Kernel.MARLIN and model.quant_method in plan.release.transient_marlin_methods:
        return 0, projection_bytes + activation_bytes, 0
    return projection_bytes + activation_bytes, 0, 0


def _add_experts(forward: Forward, plan: Plan, model: Model, experts: Experts, moe: Moe) -> None:
    layout = plan.layout
    kept_bytes, call_bytes, kernel_bytes = _expert_buffers(plan, model, experts, moe)
    if plan.launch.enable_dbo:  # a workspace for each of the two overlapped batches
        kept_bytes *= 2

    forward.moe_workspace_bytes = max(forward.moe_workspace_bytes, kept_bytes)
    forward.moe_call_bytes = max(forward.moe_call_bytes, call_bytes)
    forward.moe_kernel_bytes = max(forward.moe_kernel_bytes, kernel_bytes)
    # About half of the copies are of the gathered tokens, and all are of one residual stream.
    gathers = moe.kernel is not Kernel.MEGA and plan.links.dispatch is not Dispatch.BATCHED
    batches = layout.dp if gathers else 1
    forward.moe_hidden_bytes = forward.hidden_bytes * (1 + batches) // 2 // model.streams
    shared_values = plan.batch.tokens * experts.shared_width // layout.tp
    forward.shared_expert_bytes = shared_values * plan.dtype_bytes


def mla_context_tokens(plan: Plan, block: int) -> int:
    """Mirrors layers.attention.mla_attention:determine_chunked_prefill_workspace_size."""
    batch = plan.batch
    tokens = min(max(8 * batch.length, 4 * batch.seqs * block), _MLA_CONTEXT_TOKENS)
    if plan.release.mla_workspace_floor:
        return max(tokens, batch.seqs * block)
    return tokens


def _indexer_workspace_bytes(plan: Plan, attention: Attention) -> int:
    """Mirrors v1.attention.backends.mla.indexer:get_max_prefill_buffer_size."""
    length, contexts = plan.batch.length, 5
    if plan.release.indexer_workspace_shrinks and length > 262144:
        contexts = 2
    entries = 8 * contexts * length // (attention.compress_ratio or attention.indexer_pool)
    gathered_bytes = entries * (attention.indexer_dim + 4)
    if plan.kv_dtype is KvDtype.FP8_DS_MLA and attention.kv_rank:
        dequantized_bytes = contexts * length * (attention.kv_rank + attention.shared_key_dim) * 2
        return max(gathered_bytes, dequantized_bytes)
    return gathered_bytes


def _decode_logit_bytes(plan: Plan, attention: Attention) -> int:
    """Mirrors layers.sparse_attn_indexer: each decoding token scores its whole context."""
    batch, dcp = plan.batch, plan.layout.dcp
    if not plan.release.reserves_decode_logits:
        return 0
    rows = min(batch.seqs, batch.tokens) * (1 + plan.draft.tokens)
    row_bytes = 4 * round_up(
        batch.length // dcp // (attention.compress_ratio or attention.indexer_pool), 256
    )
    budget_bytes = plan.launch.env.sparse_indexer_max_decode_logits_mb * MIB
    if budget_bytes and plan.gpu.is_sm10x and dcp == 1:
        return min(rows * row_bytes, budget_bytes)
    return rows * row_bytes


def _add_attention(forward: Forward, plan: Plan, attention: Attention, block: int) -> None:
    token_values = activations.attention_values(attention, plan.layout, plan.latent)
    own_bytes = plan.batch.tokens * token_values * plan.dtype_bytes
    context_bytes = 0
    if attention.kv_rank and plan.latent:  # a chunk of the context, expanded from its latent
        expanded_dim = attention.head_dim - attention.shared_key_dim + attention.value_dim
        expanded_values = activations.local_heads(attention, plan.layout) * expanded_dim
        context_bytes = mla_context_tokens(plan, block) * expanded_values * plan.dtype_bytes
    if attention.indexer_heads:
        if not attention.is_compressed:
            context_bytes = max(context_bytes, plan.launch.env.sparse_indexer_max_logits_mb * MIB)
        context_bytes = max(context_bytes, _decode_logit_bytes(plan, attention))
        indexer_bytes = _indexer_workspace_bytes(plan, attention)
        forward.other_workspace_bytes = max(forward.other_workspace_bytes, indexer_bytes)
    forward.dense_bytes = max(forward.dense_bytes, own_bytes)
    forward.attention_bytes = max(forward.attention_bytes, own_bytes + context_bytes)


def _add_state(forward: Forward, plan: Plan, state: State, cache: Cache, block: int) -> None:
    batch = plan.batch
    projected_values = batch.tokens * activations.projection_values(state)
    forward.projection_bytes = projected_values * plan.dtype_bytes // plan.layout.tp
    exported_states = batch.seqs
    if state.kind == "gdn" and plan.gdn_uses_flashinfer:  # one at the end of each block
        exported_states = ceil_div(batch.tokens, block)
    exported_bytes = exported_states * cache.checkpoint_state_bytes
    forward.other_workspace_bytes = max(forward.other_workspace_bytes, exported_bytes)


def forward_of(
    plan: Plan, model: Model, layers: Iterable[Layer], moe: Moe, cache: Cache
) -> Forward:
    column_bytes = plan.batch.tokens * plan.dtype_bytes  # one value for each token
    forward = Forward(column_bytes * model.hidden * model.streams, has_streams=model.streams > 1)
    block = full_block(cache)
    for layer in layers:
        mlp_bytes = column_bytes * activations.mlp_values(model, layer) // plan.layout.tp
        forward.dense_bytes = max(forward.dense_bytes, mlp_bytes)
        if layer.attention:
            _add_attention(forward, plan, layer.attention, block)
        if layer.state:
            _add_state(forward, plan, layer.state, cache, block)
        if layer.experts and moe.kernel:
            _add_experts(forward, plan, model, layer.experts, moe)
    return forward


def full_block(cache: Cache) -> int:
    return max((table.block for table in cache.tables if table.kind == "full"), default=1)
