"""A rank's budget as pools of tokens and states. Mirrors model_executor.pool_configurator."""

import math
from collections.abc import Sequence

from msgspec import Struct

from vramfit.engines.sglang.plan import Plan, is_sparse
from vramfit.memory.kv import convolution_values, indexer_token_bytes, recurrent_values
from vramfit.model.record import Attention
from vramfit.units import round_up

_PACKED_LATENT_BYTES = 656
_COMPRESSED_ENTRY_BYTES, _COMPRESSED_PAGE_MULTIPLE = 584, 576
_EVICTION_TOKENS = 128


class Price(Struct, frozen=True, kw_only=True):
    """What SGLang charges for a pool of tokens on one stage."""

    token_bytes: float  # with its share of the sliding pool
    fixed_bytes: float = 0
    overrun_bytes: float = 0  # for each token: stored, and not charged
    window: int = 0
    window_ratio: float = 0
    window_tokens: int = 0  # where requests size the sliding pool

    def tokens(self, budget_bytes: float, page: int) -> int:
        if not self.token_bytes:  # its stage has only recurrent layers
            return 2**62 if budget_bytes > 0 else 0
        return max(int((budget_bytes - self.fixed_bytes) // self.token_bytes), 0) // page * page

    def sliding_tokens(self, tokens: int, page: int) -> int:
        return self.window_tokens or int(tokens * self.window_ratio) // page * page


class States(Struct, frozen=True):
    slots: int = 0
    requests: int | None = None  # that they allow at once
    size_bytes: float = 0
    least_bytes: float = 0  # of the budget, for one request


def _head_bytes(plan: Plan, attention: Attention) -> int:
    heads = max(attention.kv_heads // plan.attention_tp, 1)
    return heads * (attention.head_dim + attention.value_dim) * plan.kv_bytes


def _latent_bytes(plan: Plan, attention: Attention) -> tuple[int, int]:
    """As it is priced, and as it is stored."""
    launch = plan.launch
    plain_bytes = (attention.kv_rank + attention.shared_key_dim) * plan.kv_bytes
    default = "trtllm" if plan.gpu.is_sm10x else "flashmla"
    backends = (launch.dsa_prefill_backend or default, launch.dsa_decode_backend or default)
    if not is_sparse(plan.model) or plan.kv_bytes > 1 or "trtllm" in backends:
        return plain_bytes, plain_bytes
    return (
        _PACKED_LATENT_BYTES if plan.release.prices_packed_latent else plain_bytes,
        _PACKED_LATENT_BYTES,
    )


def _draft_token_bytes(plan: Plan) -> int:
    """As the draft stores a token."""
    model = plan.case.draft or plan.model
    attention = next((one for one in model.attentions if not one.window), model.attentions[0])
    size_bytes = (
        _latent_bytes(plan, attention)[1] if attention.kv_rank else _head_bytes(plan, attention)
    )
    return plan.draft.layers * (size_bytes + indexer_token_bytes(attention))


def _priced_draft_layers(plan: Plan) -> int:
    """GDN models count their MTP layers under a name that SGLang does not read here."""
    is_uncounted = not plan.case.draft and any(state.kind == "gdn" for state in plan.model.states)
    return plan.draft.layers if plan.release.budgets_draft and not is_uncounted else 0


def _plain_price(plan: Plan, layers: Sequence[Attention]) -> Price:
    if not layers:
        return Price(token_bytes=0)
    first = next((one for one in layers if not one.window), layers[0])
    priced = stored = _head_bytes(plan, first)
    if first.kv_rank:
        priced, stored = _latent_bytes(plan, first)
    indexer_bytes = max(map(indexer_token_bytes, plan.model.attentions))
    indexers = len(layers)
    if plan.release.skips_shared_indexers:
        indexers = len([one for one in layers if one.indexer_heads])
    target_bytes = priced * len(layers) + indexer_bytes * indexers
    draft_bytes = _priced_draft_layers(plan) * (priced + indexer_bytes)
    overrun_bytes = (stored - priced) * len(layers) + _draft_token_bytes(plan) - draft_bytes
    return Price(token_bytes=target_bytes + draft_bytes, overrun_bytes=overrun_bytes)


def has_sliding_pool(plan: Plan) -> bool:
    model = plan.model
    windows = {bool(attention.window) for attention in model.attentions}
    if plan.launch.disable_hybrid_swa_memory or windows != {True, False}:
        return False
    if "swa_pool" in plan.traits:
        return True
    is_excepted = model.architecture.startswith("Gemma3n") or (
        model.architecture.startswith("Gemma3") and plan.backend == "fa3"
    )
    return plan.release.any_window_has_pool and not is_excepted


def _window_cap(plan: Plan, window: int) -> int:
    """Mirrors compute_swa_request_cap."""
    launch, page = plan.launch, plan.page
    if not (plan.release.caps_window_pool and launch.disable_radix_cache and plan.chunk > 0):
        return 0
    if not plan.group_requests:
        return 0
    request_tokens = window - 1 + _EVICTION_TOKENS * plan.draft.tokens + 2 * page
    chunks = 1 if launch.disable_overlap_schedule else 2
    return round_up(plan.group_requests * request_tokens + chunks * plan.chunk + page, page)


def _sliding_price(plan: Plan, layers: Sequence[Attention]) -> Price:
    full = next(one for one in plan.model.attentions if not one.window)
    window = max(one.window for one in plan.model.attentions)
    draft_bytes = _priced_draft_layers(plan) * _head_bytes(plan, full)
    full_bytes = sum(_head_bytes(plan, one) for one in layers if not one.window) + draft_bytes
    sliding_bytes = sum(_head_bytes(plan, one) for one in layers if one.window)
    cap = _window_cap(plan, window)
    ratio = 0 if cap else plan.launch.swa_full_tokens_ratio or 0.8
    return Price(
        token_bytes=full_bytes + ratio * sliding_bytes,
        fixed_bytes=cap * sliding_bytes,
        overrun_bytes=_draft_token_bytes(plan) - draft_bytes,
        window=window,
        window_ratio=ratio,
        window_tokens=cap,
    )


def _compressed_entry_bytes(plan: Plan, ratio: int) -> float:
    if not plan.release.pads_compressed_pages:
        return _COMPRESSED_ENTRY_BYTES
    entries = plan.page // ratio
    return round_up(entries * _COMPRESSED_ENTRY_BYTES, _COMPRESSED_PAGE_MULTIPLE) / entries


def _compressed_price(plan: Plan, layers: Sequence[Attention]) -> Price:
    """Mirrors DSV4PoolConfigurator. Compressors keep their states in rings, in FP32."""
    release, ratio = plan.release, plan.launch.swa_full_tokens_ratio or 0.1
    ring_factor = 2 if plan.launch.algorithm else 1
    is_online = plan.launch.env.opt_use_online_compress
    token_bytes = sliding_bytes = fixed_bytes = 0.0
    for layer in layers:
        sliding_bytes += _compressed_entry_bytes(plan, 1)
        if layer.compress_ratio == 4:
            token_bytes += (_compressed_entry_bytes(plan, 4) + indexer_token_bytes(layer)) / 4
            ring_bytes = 8 * ring_factor * 16 * (layer.head_dim + layer.indexer_dim)
            sliding_bytes += ring_bytes / release.compressed_ring_page
        elif layer.compress_ratio:
            token_bytes += (
                _compressed_entry_bytes(plan, layer.compress_ratio) / layer.compress_ratio
            )
            ring_bytes = (
                12 * layer.head_dim if is_online else 128 * ring_factor * 8 * layer.head_dim
            )
            if release.compressed_states_by_request:
                fixed_bytes += ((plan.group_requests or 0) + 3) * ring_bytes
            else:
                sliding_bytes += ring_bytes / release.compressed_ring_page
    with_draft = (len(layers) + plan.draft.layers) / len(layers)
    return Price(
        token_bytes=(token_bytes + ratio * sliding_bytes) * with_draft,
        fixed_bytes=fixed_bytes,
        window=layers[0].window,
        window_ratio=ratio,
    )


def price_of(plan: Plan, stage: range) -> Price:
    layers = [x.attention for x in plan.model.layers[stage.start : stage.stop] if x.attention]
    if plan.model.has_compressed_attention:
        return _compressed_price(plan, layers)
    if has_sliding_pool(plan):
        return _sliding_price(plan, layers)
    return _plain_price(plan, layers)


def _slots_for_a_request(plan: Plan) -> int:
    """Mirrors kv_cache_configurator:_calculate_mamba_ratio."""
    launch = plan.launch
    if launch.disable_radix_cache:
        return 1
    if not plan.extra_buffer:
        return 3
    is_lazy = launch.mamba_radix_cache_strategy.endswith("lazy")
    return 4 if is_lazy or launch.disable_overlap_schedule or launch.pp_size > 1 else 5


class StatePrice(Struct, frozen=True):
    slot_bytes: int  # one sequence's state in every recurrent layer
    draft_bytes: int  # what verifying a draft adds for each running request


def state_price(plan: Plan) -> StatePrice | None:
    model, tp, tokens = plan.model, plan.attention_tp, plan.draft.tokens
    if not model.states:
        return None
    state = model.states[0]
    stages = plan.stages if plan.release.charges_spare_slot else (range(len(model.layers)),)
    layers = max(len([x for x in model.layers[one.start : one.stop] if x.state]) for one in stages)
    dtype = plan.launch.mamba_ssm_dtype or plan.launch.env.mamba_ssm_dtype or model.state_dtype
    value_bytes = 2 if dtype in ("bfloat16", "float16") else 4
    slot_bytes = layers * (
        2 * convolution_values(state, tp, 0) + value_bytes * recurrent_values(state, tp)
    )
    if not plan.launch.algorithm:
        return StatePrice(slot_bytes, 0)
    if plan.release.records_draft_tokens and state.kind == "gdn" and plan.draft.top_k == 1:
        record_bytes = 4 * state.heads // tp * (state.head_dim + state.state_dim + 1) * tokens
        return StatePrice(
            slot_bytes, layers * (2 * convolution_values(state, tp, tokens - 1) + record_bytes)
        )
    return StatePrice(slot_bytes, slot_bytes * tokens)


def _slots_from_budget(plan: Plan, price: StatePrice, budget_bytes: float) -> int:
    launch, release, slot_bytes = plan.launch, plan.release, price.slot_bytes
    share = launch.mamba_full_memory_ratio / (1 + launch.mamba_full_memory_ratio)
    spare = 1 if release.charges_spare_slot else 0
    requests, tokens, each = plan.group_requests or 0, plan.draft.tokens, _slots_for_a_request(plan)
    if not price.draft_bytes:
        return math.floor(budget_bytes * share / slot_bytes) - spare
    if not release.solves_draft_states:
        return math.floor((budget_bytes - requests * price.draft_bytes) * share / slot_bytes)
    rest_bytes = budget_bytes * share - spare * slot_bytes * (1 + tokens)
    slots = math.floor(rest_bytes / (slot_bytes * (1 + tokens / each)))
    # What the records save goes to more requests.
    running = min(requests, slots // each)
    saved_bytes = (running + 1) * (slot_bytes * tokens - price.draft_bytes)
    more = min(requests - running, saved_bytes // (each * slot_bytes + price.draft_bytes))
    return max(slots, each * (running + more))


def states_of(plan: Plan, price: StatePrice | None, budget_bytes: float) -> States:
    """Mirrors kv_cache_configurator:_handle_max_mamba_cache."""
    if price is None:
        return States()
    launch, release, each = plan.launch, plan.release, _slots_for_a_request(plan)
    if launch.max_mamba_cache_size:
        slots = launch.max_mamba_cache_size // plan.groups
    elif launch.disable_radix_cache and plan.group_requests:
        slots = plan.group_requests
    else:
        slots = max(_slots_from_budget(plan, price, budget_bytes), 0)
    spare = 1 if release.charges_spare_slot else 0
    verifying = plan.group_requests or 0
    if release.solves_draft_states:
        verifying = min(verifying, slots // each) + spare
    size_bytes = (slots + spare) * price.slot_bytes + verifying * price.draft_bytes
    least_bytes = (each + spare) * price.slot_bytes * (1 + 1 / launch.mamba_full_memory_ratio)
    return States(slots, slots // each, size_bytes, least_bytes)


def running_requests(plan: Plan, tokens: int, states: States) -> int:
    """Mirrors kv_cache_configurator:resolve_max_num_reqs."""
    requests = plan.group_requests or min(max(512 * tokens // plan.context, 2048), 4096)
    if states.requests is not None:
        requests = min(requests, states.requests)
    return min(requests, tokens // 2)
