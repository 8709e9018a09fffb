"""What the attention backend allocates once it has a cache, after the profile run."""

from vramfit.engines.vllm.config.backends import FLASHINFER
from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.kv.cache import Cache
from vramfit.engines.vllm.startup.forward import full_block, mla_context_tokens
from vramfit.units import MIB, ceil_div

_SCORED_BLOCKS = 8192


def builder_bytes(plan: Plan, cache: Cache) -> int:
    """The metadata builders' own buffers. vLLM's estimate of the graphs starts after them."""
    model, batch = plan.model, plan.batch
    if not cache.tables or not model.attentions:
        return 0
    attention = model.attentions[0]
    if model.sparse_block and plan.gpu.is_sm10x and plan.release.keeps_block_scores:
        # Mirrors models.minimax_m3.nvidia.indexer_msa: a float32 for each token, head and block.
        return batch.tokens * plan.layout.kv_heads(attention.kv_heads) * _SCORED_BLOCKS * 4
    if model.index_top_k:  # the indexer has room for a block table for each token
        return batch.tokens * ceil_div(batch.length, full_block(cache) * plan.layout.dcp) * 4
    if attention.kv_rank and plan.latent:
        tokens = mla_context_tokens(plan, cache.options.block_size)
        return tokens * (attention.kv_rank + attention.shared_key_dim) * plan.dtype_bytes
    return 0


def kernel_bytes(plan: Plan, cache: Cache) -> int:
    """The kernels' scratch, which the first batch allocates."""
    env, draft = plan.launch.env, plan.launch.draft
    if not cache.tables or not plan.model.attentions:
        return 0
    attention = plan.model.attentions[0]
    if attention.kv_rank and plan.latent:
        return plan.backend.latent_workspace_bytes
    drafts_with_flashinfer = draft is not None and draft.attention_backend == FLASHINFER.name
    if plan.backend is not FLASHINFER and not drafts_with_flashinfer:
        return 0
    if env.batch_invariant:
        return 2048 * MIB
    if plan.release.flashinfer_workspace_scales:
        query_values = plan.batch.tokens * attention.heads // plan.layout.tp * attention.head_dim
        return max(env.flashinfer_workspace_buffer_size, 16 * query_values)
    return env.flashinfer_workspace_buffer_size
