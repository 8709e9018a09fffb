"""What a plan asks of the KV cache."""

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.config.backends import FLASH_ATTN
from vramfit.engines.vllm.config.connectors import turns_hybrid_manager_off
from vramfit.engines.vllm.config.draft import Method
from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.kv.cache import Cache, cache_of
from vramfit.engines.vllm.kv.pages import CacheOptions, StateMode
from vramfit.memory.kv import KvDtype

_STATE_DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}


def _state_mode(plan: Plan) -> StateMode:
    """Mirrors model_executor.models.config:MambaModelConfig."""
    launch, states = plan.launch, plan.model.states
    caches_prefixes = launch.enable_prefix_caching
    if caches_prefixes is None:
        caches_prefixes = plan.release.hybrid_prefix_caching
    if not states or not caches_prefixes:
        return "none"
    if states[0].kind != "mamba2" or launch.mamba_cache_mode == "align":
        return "align"
    if launch.mamba_cache_mode == "all" or (plan.release.mamba_mode_all and not plan.draft.method):
        return "all"
    return "align"


def _is_hybrid(plan: Plan) -> bool:
    """Mirrors the rules in config.vllm that turn the hybrid KV cache manager off."""
    launch, release = plan.launch, plan.release
    if launch.disable_hybrid_kv_cache_manager is not None:
        return not launch.disable_hybrid_kv_cache_manager
    if turns_hybrid_manager_off(launch):
        return False
    if launch.kv_events_config and release.kv_events_disable_hybrid:
        return False
    if not any(attention.kind == "chunked" for attention in plan.model.attentions):
        return True
    has_eagle = plan.draft.method in (Method.EAGLE, Method.EAGLE3, Method.MTP)
    if has_eagle and release.chunked_draft_disables_hybrid:
        return False
    return launch.env.allow_chunked_local_attn_with_hybrid_kv_cache


def _kernel_block(plan: Plan) -> int:
    uses_fa4 = plan.release.wide_fp8_heads_use_fa4 and plan.gpu.is_sm90 and plan.kv_dtype.is_fp8
    if uses_fa4 and any(attention.head_dim == 512 for attention in plan.model.attentions):
        return 64
    return plan.backend.smallest_block


def _keeps_checkpoints(plan: Plan) -> bool:
    if not plan.model.states:
        return False
    kind, release = plan.model.states[0].kind, plan.release
    if kind == "gdn" and release.gdn_checkpoints_need_flashinfer and not plan.gdn_uses_flashinfer:
        return False
    return kind in release.checkpointed_states


def _draft_kv_dtype(plan: Plan) -> KvDtype:
    named = plan.launch.draft and plan.launch.draft.kv_cache_dtype
    return KvDtype(named) if named in tuple(KvDtype) else plan.kv_dtype


def _block_size(plan: Plan, kernel_block: int) -> int:
    """Mirrors platforms.interface:update_block_size_for_backend."""
    sparse_block = plan.model.sparse_block
    usual = max(plan.release.block_size, kernel_block)
    if plan.release.block_suits_every_backend:
        usual = max(usual, sparse_block)
    block = plan.launch.block_size or usual
    if sparse_block and block % sparse_block:  # v1.worker.utils:select_common_block_size
        raise Refusal(Topic.BLOCK, f"Block-sparse attention needs --block-size {sparse_block}.")
    return block


def plan_cache(plan: Plan) -> Cache:
    launch, model, release = plan.launch, plan.model, plan.release
    kernel_block = _kernel_block(plan)
    if launch.block_size and launch.block_size % kernel_block and plan.backend is FLASH_ATTN:
        raise Refusal(Topic.BLOCK, f"--block-size must be a multiple of {kernel_block}.")
    state_dtype = launch.mamba_ssm_cache_dtype
    if state_dtype == "auto":
        state_dtype = model.state_dtype or "auto"
    options = CacheOptions(
        layout=plan.layout,
        release=release,
        kv_dtype=plan.kv_dtype,
        dtype_bytes=plan.dtype_bytes,
        conv_bytes=_STATE_DTYPE_BYTES.get(launch.mamba_cache_dtype, plan.dtype_bytes),
        state_bytes=_STATE_DTYPE_BYTES.get(state_dtype),
        latent=plan.latent,
        block_size=_block_size(plan, kernel_block),
        kernel_block=kernel_block,
        stride_tokens=kernel_block if plan.gpu.is_sm10x else 1,
        state_mode=_state_mode(plan),
        checkpoints=_keeps_checkpoints(plan),
        draft_tokens=plan.draft.tokens if model.states else 0,
        draft_layers=plan.draft.layers,
        hybrid=_is_hybrid(plan),
        windows=not launch.disable_sliding_window,
        fp4_indexer=launch.attention_config.has_fp4_indexer,
        encoder_tokens=max(model.cross_tokens, plan.batch.tokens) if model.cross_tokens else 0,
        indexer_dtype=launch.attention_config.indexer_kv_dtype,
        draft_kv_dtype=_draft_kv_dtype(plan),
    )
    cache = cache_of(model, plan.case.draft, options)
    interleave = launch.cp_kv_cache_interleave_size
    if plan.layout.dcp > 1 and max((table.block for table in cache.tables), default=0) % interleave:
        raise Refusal(Topic.OTHER, "--cp-kv-cache-interleave-size must divide the block size.")
    if options.state_mode == "align" and release.aligned_block_must_fit_batch:
        block = cache.block_size(plan.batch.length)
        if block > plan.batch.tokens:
            raise Refusal(
                Topic.BATCH,
                f"With prefix caching, a batch of {plan.batch.tokens:,} tokens must hold one "
                f"block of {block:,}.",
            )
    return cache
