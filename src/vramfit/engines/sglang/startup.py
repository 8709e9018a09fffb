"""SGLang's startup on each rank: two readings of free memory, the pools, then the slack."""

from bisect import bisect_left

from msgspec import Struct

from vramfit.engines.sglang import pools, refusals, slack, weights
from vramfit.engines.sglang.launch import Case
from vramfit.engines.sglang.plan import Plan, listed_mib, make_plan
from vramfit.engines.sglang.reserve import default_fraction, graphs_of
from vramfit.hardware.gpu import Gpu
from vramfit.memory.ranges import BAD, BEST, GOOD, Scenario
from vramfit.result import Capacity, KvCache, Phase
from vramfit.units import GIB, MIB

RESERVED_TOKENS = 6  # of the longest request. Mirrors managers.utils:get_request_length_limits
_LEAST_TOKENS = 16
_BALANCE_SHARE = 0.9
_THOUSANDTHS = range(1, 1001)


class Unit(Struct, frozen=True):
    """Ranks that are alike."""

    ranks: list[int]
    stage: int
    gpu: Gpu


class Loading(Struct, frozen=True, kw_only=True):
    """One unit in one scenario."""

    total_bytes: float
    context_bytes: float
    before_bytes: float  # free, before the weights
    target_bytes: float
    building_bytes: float  # beyond the target, until it is repacked
    draft_bytes: float
    after_bytes: float  # free, when the pools are sized

    @property
    def room_to_load_bytes(self) -> float:
        return self.before_bytes - self.target_bytes - self.building_bytes


class Run(Struct, kw_only=True):
    loadings: list[Loading]
    fraction: float
    unit: int
    rank: int
    budget_bytes: float  # for tokens, after the states
    states: pools.States
    tokens: int
    requests: int
    length: int
    concurrency: float
    weights_bytes: float
    slack: slack.Slack
    left_bytes: list[float]  # on each unit, once it has started
    phase: Phase | None = None
    shortfall_bytes: float = 0
    dies_under_load: bool = False
    too_small: bool = False

    @property
    def passes(self) -> bool:
        return not (self.phase or self.dies_under_load or self.too_small)


def _units(case: Case) -> list[Unit]:
    launch, found = case.launch, dict[tuple[int, Gpu], list[int]]()
    for rank in range(launch.parallelism.gpus):
        stage = rank // launch.tp_size % launch.pp_size
        found.setdefault((stage, case.cards.of_rank(rank)), []).append(rank)
    return [Unit(ranks, stage, gpu) for (stage, gpu), ranks in found.items()]


def media_bytes(plan: Plan) -> int:
    """Mirrors kv_cache_configurator:mm_runtime_reservation_gb."""
    if not (plan.sees_media and plan.release.media_reserve):
        return 0
    is_large_hopper = plan.gpu.is_sm90 and listed_mib(plan.gpu) >= 60 * 1024
    if (
        plan.release.vision_reserve_on_hopper
        and is_large_hopper
        and plan.model.architecture.startswith("Qwen3VL")
    ):
        return GIB + (plan.launch.env.vlm_cache_size_mb or 0) * MIB
    cache_mib = plan.launch.env.vlm_cache_size_mb
    return MIB * (100 if cache_mib is None else cache_mib)


class Startup:
    pool_follows_length = False

    def __init__(self, case: Case) -> None:
        self.case = case
        plan = self.plan = make_plan(case)
        refusals.check(plan)
        self.length = plan.context
        self.graphs = graphs_of(plan)
        self.fraction = case.launch.mem_fraction_static or default_fraction(plan)
        self.units = _units(case)
        self.parts = [weights.target_parts(plan, stage) for stage in range(len(plan.stages))]
        self.prices = [pools.price_of(plan, stage) for stage in plan.stages]
        self.price = max(self.prices, key=lambda price: price.token_bytes)
        self._state_price = pools.state_price(plan)
        self._draft_bytes, self._returned_bytes = weights.draft_bytes(plan)
        self._token_bytes = slack.token_bytes(plan)
        self._runs: dict[Scenario, Run] = {}

    def _loading(self, unit: Unit, scenario: Scenario) -> Loading:
        plan, known, anchor = self.plan, slack.constants(scenario), self.case.anchor
        gpu, parts = unit.gpu.shifted(scenario.luck), self.parts[unit.stage]
        context_bytes = slack.context_bytes(plan, gpu, known) + anchor.resident_bytes[scenario]
        before_bytes = gpu.total_bytes - gpu.used_bytes - context_bytes
        weights_known = slack.constants(BEST) if anchor.weights_bytes else known
        target_bytes = parts.total() * weights_known.weights_factor + weights_known.load_mib * MIB
        target_bytes += weights.repacking_bytes(plan, parts, weights_known) + anchor.weights_bytes
        if gpu.link == "unified":  # the readings also see the process itself grow
            target_bytes += weights_known.unified_load_mib * MIB
        draft_bytes = self._draft_bytes if unit.stage == len(plan.stages) - 1 else 0
        budgeted_bytes = target_bytes + (draft_bytes if plan.release.budgets_draft else 0)
        return Loading(
            total_bytes=gpu.total_bytes,
            context_bytes=context_bytes,
            before_bytes=before_bytes,
            target_bytes=target_bytes,
            building_bytes=weights.building_bytes(plan, parts),
            draft_bytes=draft_bytes,
            after_bytes=before_bytes - budgeted_bytes,
        )

    def sized(
        self, before_bytes: float, after_bytes: float, fraction: float
    ) -> tuple[float, pools.States, int]:
        """The budget for tokens, the states and the tokens, from the two readings."""
        plan = self.plan
        budget_bytes = after_bytes - before_bytes * (1 - fraction) - media_bytes(plan)
        states = pools.states_of(plan, self._state_price, budget_bytes)
        budget_bytes -= states.size_bytes
        tokens = min(price.tokens(budget_bytes, plan.page) for price in self.prices)
        if limit := plan.launch.max_total_tokens:
            tokens = min(tokens, limit // plan.page * plan.page)
        return budget_bytes, states, tokens

    def _left_bytes(self, unit: Unit, loading: Loading, run: Run) -> float:
        price = self.prices[unit.stage]
        pool_bytes = run.tokens * (price.token_bytes + price.overrun_bytes) + price.fixed_bytes
        kept_draft_bytes = max(loading.draft_bytes - self._returned_bytes, 0)
        left_bytes = loading.before_bytes - loading.target_bytes - kept_draft_bytes
        return left_bytes - pool_bytes - run.states.size_bytes - run.slack.at_start_bytes

    def _fail(self, run: Run, scenario: Scenario) -> None:
        plan, loadings, price = self.plan, run.loadings, self.price
        free = [one.before_bytes for one in loadings]
        checks_balance = (
            plan.release.refuses_unbalanced and plan.launch.env.enable_tp_memory_inbalance_check
        )
        sliding_tokens = price.sliding_tokens(run.tokens, plan.page)
        least_tokens: float = max(_LEAST_TOKENS, plan.page)
        if price.window_ratio and plan.release.checks_window_pool:
            least_tokens = (price.window + 2 * plan.page) / price.window_ratio
        is_window_short = (
            price.window_ratio
            and plan.release.checks_window_pool
            and sliding_tokens <= price.window + plan.page
        )
        left_bytes = min(run.left_bytes)
        if self.case.anchor.phase == "warmup":
            left_bytes -= self.case.anchor.peak_bytes[scenario]
        if checks_balance and plan.launch.tp_size > 1 and min(free) < _BALANCE_SHARE * max(free):
            run.phase, run.shortfall_bytes = "free_memory", _BALANCE_SHARE * max(free) - min(free)
        elif (room_bytes := min(one.room_to_load_bytes for one in loadings)) < 0:
            run.phase, run.shortfall_bytes = "load", -room_bytes
        elif (room_bytes := loadings[run.unit].after_bytes) < 0:
            run.phase, run.shortfall_bytes = "draft_load", -room_bytes
        elif run.states.requests == 0 and run.budget_bytes + run.states.size_bytes > 0:
            run.phase = "mamba_cache"
            run.shortfall_bytes = max(
                run.states.least_bytes - run.budget_bytes - run.states.size_bytes, 0
            )
        elif run.tokens < max(_LEAST_TOKENS, plan.page) or is_window_short:
            run.phase = "kv_cache"
            run.shortfall_bytes = max(
                least_tokens * price.token_bytes + price.fixed_bytes - run.budget_bytes, 0
            )
        elif left_bytes < 0:
            run.phase, run.shortfall_bytes = "warmup", -left_bytes
        elif left_bytes < run.slack.activation_bytes:
            run.dies_under_load, run.shortfall_bytes = True, run.slack.activation_bytes - left_bytes

    def run_with(self, fraction: float, scenario: Scenario) -> Run:
        plan = self.plan
        loadings = [self._loading(unit, scenario) for unit in self.units]
        unit = min(range(len(loadings)), key=lambda index: loadings[index].after_bytes)
        before_bytes = min(
            one.before_bytes for one in loadings
        )  # both readings are the least of all
        budget_bytes, states, tokens = self.sized(
            before_bytes, loadings[unit].after_bytes, fraction
        )
        requests = pools.running_requests(plan, tokens, states)
        run = Run(
            loadings=loadings,
            fraction=fraction,
            unit=unit,
            rank=self.units[unit].ranks[0],
            budget_bytes=budget_bytes,
            states=states,
            tokens=tokens,
            requests=requests,
            length=min(plan.context, tokens),
            concurrency=tokens / min(plan.context, tokens or 1),
            weights_bytes=loadings[unit].target_bytes + loadings[unit].draft_bytes,
            slack=slack.slack_of(
                plan, self.graphs, requests, tokens, self._token_bytes, slack.constants(scenario)
            ),
            left_bytes=[],
        )
        run.left_bytes = [
            self._left_bytes(*pair, run) for pair in zip(self.units, loadings, strict=True)
        ]
        self._fail(run, scenario)
        run.too_small = not self.case.needs.are_met_by(self._capacity(run), run.length)
        return run

    def run(self, scenario: Scenario) -> Run:
        if scenario not in self._runs:
            self._runs[scenario] = self.run_with(self.fraction, scenario)
        return self._runs[scenario]

    @property
    def fits(self) -> bool:
        return all(self.run(scenario).passes for scenario in (BAD, BEST, GOOD))

    def share_window(self) -> tuple[float, float] | None:
        """The fractions, in thousandths, that give `fits` with these other flags."""

        def is_too_high(step: int) -> bool:
            runs = (self.run_with(step / 1000, scenario) for scenario in Scenario)
            return any(run.phase == "warmup" or run.dies_under_load for run in runs)

        def passes(step: int) -> bool:
            return all(self.run_with(step / 1000, scenario).passes for scenario in Scenario)

        highest = bisect_left(_THOUSANDTHS, True, key=is_too_high)
        if not highest or not passes(highest):
            return None
        return (bisect_left(_THOUSANDTHS[:highest], True, key=passes) + 1) / 1000, highest / 1000

    def _capacity(self, run: Run) -> Capacity:
        engines = self.case.launch.parallelism.dp * self.plan.groups
        length = self.case.needs.request_tokens or self.plan.context
        held = run.tokens / length
        if self.price.window:
            sliding_tokens = self.price.sliding_tokens(run.tokens, self.plan.page)
            held = min(held, sliding_tokens / min(length, self.price.window + self.plan.page))
        requests = engines * min(held, run.requests)
        return Capacity(
            engines, length, requests, requests, engines * run.tokens, run.requests < held
        )

    def capacity(self, scenario: Scenario) -> Capacity:
        return self._capacity(self.run(scenario))

    def held_length(self, scenario: Scenario) -> int:
        tokens = self.capacity(scenario).tokens or 0
        return min(int(tokens / max(self.case.needs.concurrency, 1)), self.run(scenario).length)

    def kv_cache(self) -> KvCache:
        run, token_bytes = self.run(BEST), self.price.token_bytes
        return KvCache(
            available_bytes=int(run.budget_bytes),
            available_low_bytes=int(self.run(BAD).budget_bytes),
            available_high_bytes=int(self.run(GOOD).budget_bytes),
            needed_bytes=int(self.length * token_bytes),
            bytes_per_block=int(self.plan.page * token_bytes),
            max_concurrency=run.tokens / self.length,
            tokens=run.tokens,
            longest_context=max(run.length - RESERVED_TOKENS, 0),
            bytes_per_token=round(token_bytes),
        )
