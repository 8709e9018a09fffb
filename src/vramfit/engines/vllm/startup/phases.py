"""One rank's way through startup, in one scenario. Mirrors v1.worker.gpu_worker."""

import math
from typing import NamedTuple

from vramfit.engines.vllm.calibration import Constants
from vramfit.engines.vllm.config.graphs import Graphs
from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.releases import Sizing
from vramfit.engines.vllm.startup.demand import Demand
from vramfit.engines.vllm.startup.footprint import Footprint
from vramfit.hardware.gpu import Gpu
from vramfit.result import Phase
from vramfit.units import GIB

_MARGIN_SHARE = 0.75


class Peak(NamedTuple):
    """What a phase takes, and what it may take."""

    size_bytes: float
    limit_bytes: float

    @property
    def excess_bytes(self) -> float:
        return self.size_bytes - self.limit_bytes


def _estimates_graphs(plan: Plan) -> bool:
    if plan.is_extensible or (plan.v2_runner and not plan.release.v2_estimates_graphs):
        return False
    asked = plan.launch.env.memory_profiler_estimate_cudagraphs
    return plan.release.subtracts_graphs if asked is None else asked


def _graph_cache_blocks(plan: Plan, graphs: Graphs) -> int:
    """The temporary KV cache that graph profiling runs on."""
    profiles_without_subtracting = not (plan.v2_runner or plan.release.subtracts_graphs)
    profiles = _estimates_graphs(plan) or profiles_without_subtracting
    if not profiles or plan.launch.kv_cache_memory_bytes:
        return 0
    if plan.release.graph_profile_follows_seqs:
        return min(graphs.largest_tokens, plan.batch.seqs)
    return graphs.largest_tokens


class Walk:
    """The phases up to the pool's size. Those after it depend on the other ranks too."""

    def __init__(
        self,
        plan: Plan,
        demand: Demand,
        footprint: Footprint,
        *,
        graphs: Graphs,
        gpu: Gpu,
        block_bytes: int,
        constants: Constants,
    ) -> None:
        self._plan, self._demand, self._constants = plan, demand, constants
        self.footprint = footprint
        self.peaks: dict[Phase, Peak] = {}
        self.total_bytes = gpu.total_bytes
        self.graph_cache_bytes = _graph_cache_blocks(plan, graphs) * block_bytes
        self.draft_staging_bytes = self.stranded_bytes = 0.0
        self.relaunch_bytes = 0.0  # how much larger the pool is taken to be on a second launch
        self.reserve_bytes = 0.0  # left free by the extensible cache

        self._init_device(gpu)
        self._load_target()
        self._load_draft()
        self._profile()
        if plan.is_extensible:
            self._size_after_warmup()
        else:
            self._size_before_warmup(block_bytes)

    def _init_device(self, gpu: Gpu) -> None:
        """Mirrors init_device, and v1.worker.utils:request_memory."""
        rank = self.footprint
        self._early_bytes = (
            gpu.used_bytes + rank.context + rank.communicators + rank.early_libraries
        )
        self.free_bytes = gpu.total_bytes - self._early_bytes  # at the snapshot
        self._requested_bytes = math.ceil(gpu.total_bytes * self._plan.utilization)
        if not self._plan.is_extensible:
            self.peaks["free_memory"] = Peak(self._requested_bytes, self.free_bytes)

    def _load_target(self) -> None:
        plan, demand, rank = self._plan, self._demand, self.footprint
        target, room_bytes = demand.target, int(self.free_bytes - rank.weights)
        transients = [
            demand.staging.peak_bytes(room_bytes) * self._constants.staging_share,
            target.largest_repacked_bytes * self._constants.repack_copies,
        ]
        if plan.quantizes_at_load:  # a layer is built in full precision first
            transients.append(2 * target.largest_layer_bytes)
        elif demand.offloaded_bytes:  # a layer is built on the GPU first
            transients.append(target.largest_layer_bytes)
        sleep_pool = plan.launch.enable_sleep_mode and plan.release.sleep_pool_strands_repacks
        if sleep_pool and plan.moe.repacks:
            transients.append(target.expert_bytes)
        self.staging_bytes = max(transients)
        peak_bytes = self._early_bytes + rank.slack + rank.weights + self.staging_bytes
        self.peaks["load"] = Peak(peak_bytes, self.total_bytes)

    def _load_draft(self) -> None:
        plan, demand, rank, constants = self._plan, self._demand, self.footprint, self._constants
        if not demand.draft:
            return
        staging, dropped_bytes = demand.draft.staging, demand.draft_dropped_bytes
        room_bytes = int(self.free_bytes - rank.weights)
        room_bytes -= int(rank.adapters + rank.draft + dropped_bytes)
        still_cached = plan.moe.repacks and not plan.release.empties_cache_between_loads
        if staging.outside_torch and still_cached:
            cached_bytes = demand.target.expert_bytes * constants.stranded_share
            self.stranded_bytes = max(min(cached_bytes, room_bytes), 0)
        free_bytes = int(room_bytes - self.stranded_bytes)
        self.draft_staging_bytes = staging.peak_bytes(free_bytes) * constants.staging_share
        held_bytes = self._early_bytes + rank.slack + rank.loaded + dropped_bytes
        peak_bytes = held_bytes + self.stranded_bytes + self.draft_staging_bytes
        self.peaks["draft_load"] = Peak(peak_bytes, self.total_bytes)

    def _profile(self) -> None:
        rank, running = self.footprint, self.footprint.activations
        # The summed sizing misses the runner's buffers and torch's slack.
        link_bytes = rank.collectives + rank.exchange
        self._summed_bytes = rank.loaded + rank.libraries + link_bytes + rank.unexplained
        self._resident_bytes = self._summed_bytes + rank.runner + rank.slack
        peak_bytes = running.profile_peak
        if self.graph_cache_bytes:
            graph_peak = running.workspace + self.graph_cache_bytes + rank.attention_workspace
            peak_bytes = max(peak_bytes, graph_peak)
        peak_bytes += self._early_bytes + self._resident_bytes
        self.peaks["profile"] = Peak(peak_bytes, self.total_bytes)

    @property
    def _estimate_share(self) -> float:
        """V1 extrapolates from two graphs of each kind, and V2 captures most of them."""
        if self._plan.v2_runner:
            return self._constants.v2_estimate_share
        return self._constants.v1_estimate_share

    @property
    def graph_estimate_bytes(self) -> float:
        return self.footprint.graphs * self._estimate_share + self._demand.attention_kernel_bytes

    @property
    def checked_pool_bytes(self) -> int:
        """What one request must fit."""
        if self._plan.release.override_precedes_check:
            return self.pool_bytes
        return self.profiled_pool_bytes

    def _settled_bytes(self) -> float:
        """What stays after warm-up, from the snapshot on and but for the KV cache."""
        rank = self.footprint
        captured_bytes = rank.graphs + rank.attention_workspace
        late_bytes = rank.residue + rank.connector
        return self._resident_bytes + rank.activations.workspace + captured_bytes + late_bytes

    def _size_before_warmup(self, block_bytes: int) -> None:
        """Mirrors determine_available_memory, then compile_or_warm_up_model."""
        plan, rank, running = self._plan, self.footprint, self.footprint.activations
        launch, constants = plan.launch, self._constants
        used_bytes = self._summed_bytes if plan.sizing is Sizing.SUMMED else self._resident_bytes
        pool_bytes = self._requested_bytes - used_bytes - running.profile_peak
        pool_bytes += running.compile_excess * max(-constants.warm_cache, 0)
        # The pool may be larger than this scenario takes it to be, when warm-up runs beside it.
        self.relaunch_bytes = running.compile_excess * max(constants.warm_cache, 0)
        surplus_bytes = self.relaunch_bytes
        if rank.graphs and _estimates_graphs(plan):
            pool_bytes -= self.graph_estimate_bytes
            missed_share = max(self._estimate_share - constants.least_estimate_share, 0)
            surplus_bytes += rank.graphs * missed_share * constants.short_estimate
        self.profiled_pool_bytes = launch.kv_cache_memory_bytes or int(pool_bytes)
        self.pool_bytes = self.profiled_pool_bytes
        if launch.num_gpu_blocks_override:
            self.pool_bytes = launch.num_gpu_blocks_override * block_bytes
        if launch.has_fixed_cache:
            self.relaunch_bytes = surplus_bytes = 0
        self.provisional_pool_bytes = self.pool_bytes
        # Kernels are tuned on a full batch before the graphs exist. The sampler runs after them.
        transient_bytes = max(running.warm_forward_peak - rank.graphs, running.warm_sampler_peak)
        # All but the KV cache, at the peak of warm-up.
        self.warm_bytes = (
            self._early_bytes + self._settled_bytes() + transient_bytes + surplus_bytes
        )

    def _size_after_warmup(self) -> None:
        """Mirrors v1.worker.extensible_kv_cache:measure_kv_cache_bytes."""
        running = self.footprint.activations
        profile_peak = running.profile_peak
        profile_peak -= running.compile_excess * max(-self._constants.warm_cache, 0)
        peak_bytes = max(profile_peak - running.workspace, running.sizing_peak)
        margin_bytes = max(GIB, _MARGIN_SHARE * peak_bytes)
        transient_bytes = max(peak_bytes, running.sizing_growth)
        first_budget_bytes = min(self._requested_bytes, self.free_bytes)
        final_budget_bytes = min(self._requested_bytes, self.free_bytes - margin_bytes)
        provisional_bytes = first_budget_bytes - self._resident_bytes - profile_peak
        final_bytes = final_budget_bytes - self._settled_bytes() - transient_bytes
        self.provisional_pool_bytes = self.profiled_pool_bytes = int(provisional_bytes)
        self.pool_bytes = int(min(final_bytes, provisional_bytes))
        self.reserve_bytes = first_budget_bytes - final_budget_bytes
        self.warm_bytes = self._early_bytes + self._settled_bytes() + transient_bytes
