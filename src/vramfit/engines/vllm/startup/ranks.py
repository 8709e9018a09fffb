"""All ranks together: the phase in which a launch dies, if it does."""

from typing import get_args

from msgspec import Struct
from msgspec.structs import replace

from vramfit.engines.case import Needs
from vramfit.engines.vllm.calibration import Calibration, shipped_calibration
from vramfit.engines.vllm.config.graphs import graphs_of
from vramfit.engines.vllm.config.plan import make_plan
from vramfit.engines.vllm.flags.record import Case
from vramfit.engines.vllm.flags.values import AUTO_LENGTH
from vramfit.engines.vllm.kv.cache import Cache
from vramfit.engines.vllm.kv.capacity import capacity_of, engine_count
from vramfit.engines.vllm.kv.planning import plan_cache
from vramfit.engines.vllm.startup.demand import Demand, demand_of
from vramfit.engines.vllm.startup.footprint import footprint_of
from vramfit.engines.vllm.startup.phases import Peak, Walk
from vramfit.hardware.gpu import Gpu
from vramfit.memory.ranges import BAD, BEST, GOOD, Scenario
from vramfit.result import Capacity, KvCache, Phase

_ORDER = get_args(Phase)


class Unit(Struct):
    """Ranks on the same stage and on cards that are alike."""

    ranks: list[int]
    gpu: Gpu
    stage: int
    demand: Demand


class Run(Struct, kw_only=True):
    """One scenario. `unit` is the one that fails, or else the one with the fewest blocks."""

    units: list[Unit]
    walks: list[Walk]
    tightest: int
    blocks: int
    usable_blocks: int  # as the one-request check counts them
    length: int
    concurrency: float
    unit: int
    phase: Phase | None = None
    too_small: bool = False  # it starts, but below the job's needs
    dies_under_load: bool = False  # never, as vLLM profiles a full batch before it sizes

    @property
    def passes(self) -> bool:
        return not (self.phase or self.too_small)

    @property
    def tokens(self) -> int:
        return int(self.concurrency * self.length)

    @property
    def rank(self) -> int:
        return self.units[self.unit].ranks[0]

    @property
    def shortfall_bytes(self) -> float:
        return self.walks[self.unit].peaks[self.phase].excess_bytes if self.phase else 0

    @property
    def weights_bytes(self) -> float:
        return self.walks[0].footprint.weights


def _position(phase: Phase, walked: Walk) -> float:
    """When a failure in this phase shows."""
    if phase == "kv_cache" and walked.peaks[phase].size_bytes <= walked.profiled_pool_bytes:
        # The extensible cache meets the Mamba check before it has its final size.
        return _ORDER.index("mamba_cache") + 0.5
    return _ORDER.index(phase)


def _scaled(cache: Cache, share: float) -> Cache:
    """With blocks as large as a log shows them to be."""
    if share == 1:
        return cache
    return replace(
        cache,
        block_bytes=tuple(round(size * share) for size in cache.block_bytes),
        checked_block_bytes=tuple(round(size * share) for size in cache.checked_block_bytes),
    )


class Startup:
    """Raises `Refusal` for a launch that fails in the config phase."""

    def __init__(self, case: Case, calibration: Calibration | None = None) -> None:
        self.case = case
        self.plan = make_plan(case)
        self.cache = _scaled(plan_cache(self.plan), case.anchor.kv_share)
        self.graphs = graphs_of(self.plan)
        self.units = self._units()
        self._calibration = calibration or shipped_calibration()
        self._runs: dict[Scenario, Run] = {}
        self._null_blocks = 1 if self.plan.release.reserves_null_block and self.cache.tables else 0

    def _units(self) -> list[Unit]:
        parallelism, cards = self.case.launch.parallelism, self.case.cards
        demands = [
            demand_of(self.plan, self.cache, self.graphs, stage) for stage in range(parallelism.pp)
        ]
        stage_ranks = parallelism.tp * parallelism.pcp
        units: dict[tuple[int, Gpu], Unit] = {}
        for rank in range(parallelism.gpus):
            stage, gpu = rank // stage_ranks % parallelism.pp, cards.of_rank(rank)
            if not (unit := units.get((stage, gpu))):
                unit = units[stage, gpu] = Unit([], gpu, stage, demands[stage])
            unit.ranks.append(rank)
        return list(units.values())

    def _walk(self, unit: Unit, scenario: Scenario) -> Walk:
        plan, graphs, constants = self.plan, self.graphs, self._calibration[scenario]
        unexplained = self.case.anchor.resident_bytes[scenario]
        gpu = unit.gpu.shifted(scenario.luck)
        return Walk(
            plan,
            unit.demand,
            footprint_of(plan, unit.demand, graphs, gpu, constants, unexplained),
            graphs=graphs,
            gpu=gpu,
            block_bytes=self.cache.block_bytes[unit.stage],
            constants=constants,
        )

    def request_bytes(self, length: int, stage: int) -> int:
        blocks = self.cache.request_blocks(length, self.plan.batch.in_flight_tokens)
        return blocks * self.cache.checked_block_bytes[stage]

    def _longest(self, blocks: int, limit: int) -> int:
        return self.cache.longest(blocks, limit, self.plan.batch.in_flight_tokens)

    def _size_cache(self, walks: list[Walk]) -> Run:
        """Mirrors v1.core.kv_cache_planning:plan_kv_cache: the tightest stage sets the count."""
        cache, batch = self.cache, self.plan.batch
        counts = []
        for index, (unit, walked) in enumerate(zip(self.units, walks, strict=True)):
            if cache.block_bytes[unit.stage]:
                blocks = walked.pool_bytes // cache.block_bytes[unit.stage]
                checked_blocks = walked.checked_pool_bytes // cache.checked_block_bytes[unit.stage]
                counts.append((blocks, checked_blocks, index))
        blocks, checked_blocks, tightest = min(counts, default=(0, 0, 0))
        usable_blocks = checked_blocks - self._null_blocks
        length = batch.length
        if self.case.launch.max_model_len == AUTO_LENGTH:
            length = self._longest(usable_blocks, length) or length
        return Run(
            units=self.units,
            walks=walks,
            tightest=tightest,
            blocks=max(blocks, 0),
            usable_blocks=usable_blocks,
            length=length,
            concurrency=cache.concurrency(blocks, length, batch.in_flight_tokens),
            unit=tightest,
        )

    def _add_cache_phases(self, run: Run) -> None:
        cache, plan = self.cache, self.plan
        checks_states = plan.model.states and self.graphs.full and plan.release.checks_mamba_blocks
        for unit, walked in zip(self.units, run.walks, strict=True):
            block_bytes = cache.block_bytes[unit.stage]
            if block_bytes:
                null_bytes = self._null_blocks * cache.checked_block_bytes[unit.stage]
                needed_bytes = self.request_bytes(run.length, unit.stage) + null_bytes
                walked.peaks["kv_cache"] = Peak(needed_bytes, walked.checked_pool_bytes)
            if block_bytes and checks_states:
                state_bytes = plan.batch.seqs * block_bytes
                walked.peaks["mamba_cache"] = Peak(state_bytes, walked.provisional_pool_bytes)
            warm_bytes = walked.warm_bytes + run.blocks * block_bytes
            walked.peaks["warmup"] = Peak(warm_bytes, walked.total_bytes)

    def _find_failure(self, run: Run, scenario: Scenario) -> None:
        """The earliest phase that fails, on the rank that is furthest over."""
        anchor = self.case.anchor
        failures = []
        for index, walked in enumerate(run.walks):
            if anchor.phase in walked.peaks:
                size_bytes, limit_bytes = walked.peaks[anchor.phase]
                size_bytes += anchor.peak_bytes[scenario]
                walked.peaks[anchor.phase] = Peak(size_bytes, limit_bytes)
            for phase, peak in walked.peaks.items():
                if peak.size_bytes > peak.limit_bytes:
                    failures.append((_position(phase, walked), -peak.excess_bytes, index, phase))
        if failures:
            _, _, run.unit, run.phase = min(failures)

    def run(self, scenario: Scenario) -> Run:
        if run := self._runs.get(scenario):
            return run
        run = self._size_cache([self._walk(unit, scenario) for unit in self.units])
        self._add_cache_phases(run)
        self._find_failure(run, scenario)
        self._runs[scenario] = run
        needs = self.case.needs
        if needs != Needs() and not run.phase:
            run.too_small = not needs.are_met_by(self.capacity(scenario), run.length)
        return run

    def share_window(self) -> None:
        return None

    def capacity(self, scenario: Scenario) -> Capacity:
        run = self.run(scenario)
        return capacity_of(self.plan, self.cache, run.blocks, run.length)

    @property
    def fits(self) -> bool:
        return self.run(BAD).passes and self.run(BEST).passes and self.run(GOOD).passes

    @property
    def length(self) -> int:
        return self.plan.batch.length

    @property
    def pool_follows_length(self) -> bool:
        return not self.plan.batch.chunked or self.plan.model.index_top_k > 0

    def held_length(self, scenario: Scenario) -> int:
        needs, requests = self.case.needs, 1.0
        if needs.request_tokens is None:
            requests = max(needs.concurrency / engine_count(self.plan), 1)
        return self._longest(int(self.run(scenario).usable_blocks / requests), self.length)

    def kv_cache(self) -> KvCache:
        run = self.run(BEST)
        stage = self.units[run.tightest].stage
        pools = dict.fromkeys(Scenario, 0)
        if self.cache.tables:
            pools = {one: self.run(one).walks[run.tightest].pool_bytes for one in Scenario}
        if self.plan.is_extensible:  # its final size stops at zero
            pools = {one: max(size_bytes, 0) for one, size_bytes in pools.items()}
        return KvCache(
            available_bytes=pools[BEST],
            available_low_bytes=min(pools.values()),
            available_high_bytes=max(pools.values()),
            needed_bytes=self.request_bytes(run.length, stage),
            bytes_per_block=self.cache.block_bytes[stage],
            max_concurrency=round(run.concurrency, 4),
            tokens=run.tokens,
            longest_context=self._longest(run.usable_blocks, self.plan.batch.longest),
        )
