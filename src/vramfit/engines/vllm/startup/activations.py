"""What running the model takes in one scenario: its demand, with the constants applied."""

from msgspec import Struct

from vramfit.engines.vllm.calibration import Constants
from vramfit.engines.vllm.config.graphs import Graphs
from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.startup.demand import Demand
from vramfit.engines.vllm.startup.forward import Forward
from vramfit.hardware.gpu import Gpu


class Activations(Struct, frozen=True, kw_only=True):
    """In bytes."""

    workspace: float  # stays after the profile run
    moe_peak: float  # the MoE's own share of the profile's peak
    profile_peak: float  # the workspace included
    compile_excess: float  # what a cold compile cache adds to that
    forward_peak: float  # above the workspace
    sampler_peak: float
    captured: float  # the part of a full batch's peak that graphs capture
    sizing_peak: float  # of the steps that the extensible cache is sized on
    sizing_growth: float
    # With what fragmentation adds beside a full cache
    warm_forward_peak: float
    warm_sampler_peak: float


def _forward_peaks(forward: Forward, constants: Constants, compiled: bool) -> tuple[float, float]:
    """A batch's peak above the workspace, and the part of it that graphs capture."""
    hidden_copies = constants.hidden_copies
    if not compiled:  # the norms are not fused
        hidden_copies += 1
    if forward.has_streams:  # they are mixed before each block and after it
        hidden_copies += constants.stream_copies
    hidden = forward.hidden_bytes * hidden_copies
    dense = hidden + forward.dense_bytes
    recurrent = hidden + forward.projection_bytes * constants.state_projection_copies
    moe = forward.moe_hidden_bytes * constants.moe_hidden_copies + forward.shared_expert_bytes
    moe += forward.moe_call_bytes + forward.moe_kernel_bytes * constants.moe_kernel_share
    captured = max(dense, recurrent, moe)
    return max(captured, hidden + forward.attention_bytes), captured


def _compile_copy_bytes(plan: Plan, demand: Demand, graphs: Graphs) -> int:
    """A cold torch.compile benchmarks its first kernel on a copy of the embedding."""
    target = demand.target
    if plan.sees_media or not (graphs.compiled and plan.release.compile_copies_embedding):
        return 0  # with media, the lookup is outside the compiled graph
    own_bytes = target.embedding_bytes + target.embedding_adapter_bytes
    return max(own_bytes, demand.draft_dropped_bytes // 2)


def _pinned_bytes(plan: Plan, gpu: Gpu, copy_bytes: int, constants: Constants) -> float:
    """The freed copy's segment, if a tensor that stays is carved from it.

    From sm_90 on, cuBLAS's workspace is too large for the gaps that smaller tensors leave.
    """
    if not plan.release.profile_pins_segments:
        return 0
    if gpu.capability >= 90 and plan.layout.expert_ranks == 1 and not plan.layout.last_stage:
        return copy_bytes * constants.likely_share
    return copy_bytes * constants.unlikely_share


def activations_of(
    plan: Plan, demand: Demand, graphs: Graphs, gpu: Gpu, constants: Constants
) -> Activations:
    forward, sampler, encoder = demand.forward, demand.sampler, demand.encoder
    target_peak, captured = _forward_peaks(forward, constants, graphs.compiled)
    workspace, draft_peak = forward.workspace_bytes, 0.0
    if draft := demand.draft:
        draft_peak, _ = _forward_peaks(draft.forward, constants, graphs.compiled)
        draft_peak = max(draft_peak, draft.logit_bytes) + forward.hidden_bytes + draft.read_bytes
        target_peak += draft.read_bytes
        workspace = max(workspace, draft.forward.workspace_bytes)
    media = encoder.held * plan.dtype_bytes
    encoding = (encoder.mlp + encoder.hidden * constants.encoder_width_copies) * plan.dtype_bytes
    profiled_sampler = sampler.profiled_bytes * constants.sampler_share + sampler.hidden_bytes
    # The drafter runs after the target, so its workspace is missing from the target's peak.
    warm_peak = max(
        forward.workspace_bytes + target_peak + media,
        workspace + media + max(draft_peak, profiled_sampler),
        media + encoding,
    )
    cold_peak = warm_peak
    if copy_bytes := _compile_copy_bytes(plan, demand, graphs):
        cold_peak = max(warm_peak, copy_bytes * constants.compile_share + 2 * forward.hidden_bytes)
        cold_peak += _pinned_bytes(plan, gpu, copy_bytes, constants)
    moe_peak = forward.workspace_bytes + forward.moe_call_bytes
    forward_peak = max(target_peak, draft_peak)
    sampler_peak = sampler.warmed_bytes * constants.sampler_share + sampler.hidden_bytes
    logits_growth = sampler.prompt_logits_bytes * constants.warmup_logits_share
    return Activations(
        workspace=workspace + sampler.kept_bytes,
        moe_peak=max(workspace, moe_peak + forward.moe_kernel_bytes * constants.moe_kernel_share),
        profile_peak=sampler.kept_bytes + cold_peak,
        compile_excess=cold_peak - warm_peak,
        forward_peak=forward_peak,
        sampler_peak=sampler_peak,
        captured=captured,
        sizing_peak=max(forward_peak, sampler.logprob_bytes),
        sizing_growth=max(
            logits_growth + forward_peak * constants.warmup_forward_share,
            forward_peak + forward.dense_bytes * constants.warmup_segment_share,
        ),
        warm_forward_peak=forward_peak * (1 + constants.forward_fragment_share),
        warm_sampler_peak=sampler_peak + sampler.logits_bytes * constants.sampler_fragments,
    )
