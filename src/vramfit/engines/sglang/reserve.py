"""The graphs that SGLang plans, and the fraction that it keeps for itself by default."""

from msgspec import Struct

from vramfit.engines.sglang.plan import Plan, card_defaults, is_latent, is_sparse, listed_mib

_PREFILL_STEPS = ((4, 32, 4), (48, 256, 16), (288, 512, 32), (576, 1024, 64), (1280, 4096, 256))
_BASELINE_TOWER = (24, 1024)  # layers, and their width


class Graphs(Struct, frozen=True):
    batch: int  # of the largest decode graph, whether or not they are on
    decodes: bool
    prefill_tokens: int  # of the largest prefill graph, and 0 without them
    prefill_count: int


def prefill_count(tokens: int) -> int:
    sizes = [size for first, last, step in _PREFILL_STEPS for size in range(first, last + 1, step)]
    return len([size for size in sizes if size <= tokens]) + len(range(4608, tokens + 1, 512))


def decode_count(batch: int, speculates: bool) -> int:
    """Mirrors cuda_graph_hook:generate_decode_cuda_graph_batch_sizes."""
    sizes = [1, 2, 4, 8, 12, *range(16, 257, 8)]
    if speculates:
        sizes = [*range(1, 9), *range(10, 33, 2), *range(40, 65, 4), *range(72, 257, 8)]
    sizes += range(272, 512, 16)
    return len([size for size in sizes if size < batch]) + len(range(512, batch, 32)) + 1


def _piecewise_is_off(plan: Plan) -> bool:
    """Mirrors server_args:_handle_piecewise_cuda_graph in 0.5.12."""
    launch = plan.launch
    return (
        "no_piecewise_graphs" in plan.traits
        or (plan.sees_media and "piecewise_with_media" not in plan.traits)
        or plan.groups > 1
        or launch.moe_a2a_backend != "none"
        or launch.enable_hierarchical_cache
        or launch.enable_symm_mem
        or launch.disaggregation_mode != "null"
    )


def _breakable_is_off(plan: Plan) -> bool:
    """Mirrors cuda_graph_hook:disable_breakable_cudagraph_if_incompatible."""
    model, release = plan.model, plan.release
    kinds = {state.kind for state in model.states}
    if model.has_compressed_attention or (
        plan.sees_media and "breakable_with_media" not in plan.traits
    ):
        return True
    if not release.breakable_takes_more:
        return is_latent(model) or plan.groups > 1 or plan.launch.moe_a2a_backend != "none"
    if not release.breakable_takes_latent:
        return (is_latent(model) and not is_sparse(model)) or "mamba2" in kinds
    return release.breakable_skips_kda and "kda" in kinds


def _captures_prefill(plan: Plan, is_final: bool) -> bool:
    launch, kind = plan.launch, plan.release.prefill_graphs
    if launch.disable_prefill_cuda_graph or launch.cuda_graph_backend_prefill == "disabled":
        return False
    if launch.cuda_graph_backend_prefill:
        return True
    if not kind or launch.pp_size > 1 or launch.disaggregation_mode == "decode":
        return False
    if kind == "piecewise":
        return not _piecewise_is_off(plan)
    is_deepseek_on_trtllm = (
        plan.backend == "trtllm_mla" and plan.model.architecture == "DeepseekV3ForCausalLM"
    )
    return not (
        _breakable_is_off(plan) or launch.disable_cuda_graph or (is_final and is_deepseek_on_trtllm)
    )


def graphs_of(plan: Plan, is_final: bool = True) -> Graphs:
    """Before they are final, the model's own adjustments and DP attention have not touched them."""
    launch, release = plan.launch, plan.release
    batch = card_defaults(launch, plan.gpu)[1]
    if release.graphs_follow_requests and launch.max_running_requests:
        batch = max(launch.max_running_requests // plan.groups, 1)
    batch = max(launch.cuda_graph_bs_decode, default=launch.cuda_graph_max_bs_decode or batch)
    is_off = (
        launch.disable_cuda_graph
        or launch.disable_decode_cuda_graph
        or launch.cuda_graph_backend_decode == "disabled"
    )
    decodes = not is_off and launch.disaggregation_mode != "prefill"
    if not _captures_prefill(plan, is_final):
        return Graphs(batch, decodes, 0, 0)
    if sizes := launch.cuda_graph_bs_prefill:
        return Graphs(batch, decodes, max(sizes), len(sizes))
    tokens = plan.chunk if is_final else plan.whole_chunk
    if is_latent(plan.model):
        tokens = (
            min(release.latent_graph_tokens, tokens) if release.latent_graph_tokens > 2048 else 2048
        )
    if release.graphs_within_context and launch.context_length:
        tokens = min(tokens, launch.context_length)
    tokens = launch.cuda_graph_max_bs_prefill or min(tokens, launch.max_total_tokens or tokens)
    return Graphs(batch, decodes, tokens, prefill_count(tokens))


def _graph_reserve_mib(plan: Plan, graphs: Graphs) -> float:
    launch, by_role = plan.launch, plan.release.reserves_by_role
    reserve_mib = 0.0
    if graphs.decodes or not by_role:
        reserve_mib += 2 * graphs.batch
    if plan.groups > 1 and not (by_role and launch.disaggregation_mode == "prefill"):
        reserve_mib += graphs.batch * plan.groups * (4.5 if graphs.batch > 300 else 3)
    if graphs.prefill_tokens:
        reserve_mib += 1536 if is_latent(plan.model) else 8 * graphs.prefill_count
        if plan.release.fraction_comes_last and launch.moe_a2a_backend == "deepep":
            reserve_mib += 1024
    return reserve_mib


def _tower_factor(plan: Plan) -> float:
    """Mirrors memory_hook:adjust_mem_fraction_for_vlm."""
    is_decoder_only = plan.release.reserves_by_role and plan.launch.disaggregation_mode == "decode"
    if not (plan.sees_media and plan.model.vision_shape) or is_decoder_only:
        return 1
    base_layers, base_width = _BASELINE_TOWER
    layers, width = plan.model.vision_shape
    ratio = (layers or base_layers) * (width or base_width) ** 2 / (base_layers * base_width**2)
    return 0.95 * max(0.8, min(1.05, 1 - 0.1 * (ratio - 1)))


def default_fraction(plan: Plan) -> float:
    """Mirrors memory_hook:handle_mem_fraction_static."""
    launch, release = plan.launch, plan.release
    graphs, card_mib = graphs_of(plan, release.fraction_comes_last), listed_mib(plan.gpu)
    tokens = plan.whole_chunk if plan.whole_chunk > 0 else launch.max_prefill_tokens
    if release.reserves_by_role and launch.disaggregation_mode == "decode":
        tokens = (launch.max_running_requests or graphs.batch) * plan.draft.tokens
    reserve_mib = 512 + 1.5 * max(tokens, 2048) + 128 * launch.tp_size * launch.pp_size
    reserve_mib += _graph_reserve_mib(plan, graphs)
    if card_mib > 60 * 1024:
        reserve_mib = max(reserve_mib, 10 * 1024)
    if release.reserves_by_role and graphs.decodes and launch.moe_a2a_backend == "deepep":
        reserve_mib += 2048
    if launch.algorithm and not release.budgets_draft:
        reserve_mib += 6144 if launch.algorithm == "STANDALONE" else release.draft_reserve_mib
    return round((card_mib - reserve_mib) / card_mib, 3) * _tower_factor(plan)
