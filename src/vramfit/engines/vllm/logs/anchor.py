"""Bend a prediction to what the log shows, so that fixes start from real figures."""

import math
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from vramfit.engines.logs.phases import get_passed_phases
from vramfit.engines.outcome import Refusal
from vramfit.engines.vllm.flags.parse import extend_launch, remove_flag
from vramfit.engines.vllm.flags.record import Case
from vramfit.engines.vllm.logs.facts import Facts
from vramfit.engines.vllm.releases import OLDEST, release_of
from vramfit.engines.vllm.startup.ranks import Startup
from vramfit.memory.ranges import BEST, Scenario
from vramfit.result import Observed, Phase
from vramfit.units import GIB, MIB

# Logs round to 0.01 GiB, and two launches of one command differ by a little more.
_POOL_DOUBT_BYTES = (-6 * MIB, 0, 32 * MIB)
# The allocation that failed is seldom the last one that the phase needs.
_SHORTFALL_BYTES = 512 * MIB
_LEAST_OTHERS_BYTES = GIB // 4
_LEAST_IMPLIED_SHARE = 0.05
_LEAST_NEED_SHARE = 0.01
_ROUNDING_GIB = 0.011
_OOM_PHASES: tuple[Phase, ...] = ("load", "draft_load", "profile", "warmup")


def with_other_processes(case: Case, observed: Observed) -> Case:
    """Memory that was not free at the start, beyond vLLM's own, belongs to others."""
    if observed.free_at_start_gib is None:
        return case
    run = Startup(case).run(BEST)
    tightest = min(range(len(run.units)), key=lambda index: run.walks[index].free_bytes)
    logged = run.units[tightest].gpu
    extra_bytes = run.walks[tightest].free_bytes - observed.free_at_start_gib * GIB
    used_bytes = max(int(logged.used_bytes + extra_bytes), 0)
    if max(used_bytes, logged.used_bytes) <= _LEAST_OTHERS_BYTES:
        return case
    busy = replace(logged, used_bytes=used_bytes, used_doubt_bytes=0)
    gpus = tuple(busy if gpu == logged else gpu for gpu in case.cards.gpus)
    notes = case.cards.notes
    if logged.used_doubt_bytes:  # the host's share is no longer assumed
        notes = ()
    return replace(case, cards=replace(case.cards, gpus=gpus, notes=notes))


def _compute_excess_bytes(case: Case, phase: Phase) -> int:
    """Return by how much `phase` exceeds its limit in the worst scenario, or 0."""
    startup = Startup(case)
    headroom_bytes = min(_spare_bytes(startup, phase, scenario) for scenario in Scenario)
    return math.ceil(max(-headroom_bytes, 0))


def calibrate_used_memory(case: Case, observed: Observed) -> Case:
    """Limit the memory of other processes to what a passed free-memory check allows."""
    if "free_memory" not in get_passed_phases(observed):
        return case
    excess_bytes = _compute_excess_bytes(case, "free_memory")
    if not excess_bytes:
        return case
    gpus = tuple(
        replace(gpu, used_bytes=max(gpu.used_bytes - excess_bytes, 0)) for gpu in case.cards.gpus
    )
    return replace(case, cards=replace(case.cards, gpus=gpus))


def _calibrate_load_peak(case: Case, observed: Observed) -> Case:
    """Lower the peak of a load that the log shows to have passed, and keep the later phases."""
    passed_phases = get_passed_phases(observed)
    load_phases = [phase for phase in passed_phases if phase in ("load", "draft_load")]
    # Without the logged weights, a load that is too large suggests missing flags instead.
    if observed.weights_gib is None or not load_phases:
        return case
    excess_bytes = max(_compute_excess_bytes(case, phase) for phase in load_phases)
    return _anchor(
        case,
        weights_bytes=case.anchor.weights_bytes - excess_bytes,
        resident_bytes=tuple(size + excess_bytes for size in case.anchor.resident_bytes),
    )


def _need_share(startup: Startup, observed: Observed, run: Facts) -> float:
    """The logged need of one request, over the predicted one."""
    if not (observed.kv_needed_gib and run.length):
        return 1
    stages = {unit.stage for unit in startup.units}
    needs = [startup.request_bytes(run.length, stage) / GIB for stage in stages]
    nearest = min(needs, key=lambda need: abs(need - (observed.kv_needed_gib or 0)))
    if not nearest or abs(nearest - observed.kv_needed_gib) <= _ROUNDING_GIB:
        return 1
    return max(observed.kv_needed_gib / nearest, _LEAST_NEED_SHARE)


def _with_implied(case: Case, words: tuple[str, str], note: str) -> Case:
    launch = extend_launch(case.launch, words, {})
    return replace(case, launch=launch, notes=(*case.notes, note))


def with_lowest_default(case: Case, observed: Observed) -> Case:
    """Where the release is unsure, a lower utilization must be below that of every release."""
    if case.launch.gpu_memory_utilization or observed.outcome not in ("fails", "warmup", "serving"):
        return case
    flag, lowest = "--gpu-memory-utilization", release_of(OLDEST).utilization
    case = _with_implied(case, (flag, str(lowest)), f"The utilization is taken to be {lowest}.")
    return replace(case, usable_flags=frozenset({flag, *(case.usable_flags or ())}))


def without_defaults(case: Case) -> Case:
    """A log without its flags gives these limits whether or not the user chose them."""
    batch = Startup(case).plan.batch
    for flag in ("--max-model-len", "--max-num-seqs"):
        other = replace(case, launch=remove_flag(case.launch, flag))
        with suppress(Refusal):
            if Startup(other).plan.batch == batch:
                case = other
    return case


def with_implied_kv_dtype(case: Case, observed: Observed, run: Facts) -> Case:
    """In a log without its flags, half the predicted need shows an FP8 cache."""
    startup = Startup(case)
    if not startup.plan.kv_dtype.is_plain or _need_share(startup, observed, run) == 1:
        return case
    note = "The log gives no KV dtype, and the size of one request implies FP8."
    implied = _with_implied(case, ("--kv-cache-dtype", "fp8"), note)
    with suppress(Refusal):
        if _need_share(Startup(implied), observed, run) == 1:
            return implied
    return case


def _pool_shift(startup: Startup, observed: Observed, scenario: Scenario) -> int:
    run = startup.run(scenario)
    walked = run.walks[run.tightest]
    if observed.kv_available_gib is not None:
        return int(
            walked.pool_bytes - observed.kv_available_gib * GIB + _POOL_DOUBT_BYTES[scenario]
        )
    if observed.provisional_kv_gib is not None:
        # Warm-up takes more still, so this figure can only lower the pool.
        return max(int(walked.provisional_pool_bytes - observed.provisional_kv_gib * GIB), 0)
    if observed.kv_tokens and observed.outcome == "kv_cache":  # as old releases put it
        pool_bytes = startup.request_bytes(observed.kv_tokens, run.units[run.tightest].stage)
        return walked.pool_bytes - pool_bytes + _POOL_DOUBT_BYTES[scenario]
    return 0


def with_implied_utilization(case: Case, observed: Observed) -> Case:
    """In a log without its flags, a pool far from the prediction shows another utilization.

    A higher one is believed sooner, so that no fix offers what the launch already had.
    """
    startup = Startup(case)
    usual = startup.plan.utilization
    implied = usual - _pool_shift(startup, observed, BEST) / startup.plan.gpu.total_bytes
    is_lower = 0.01 < implied < usual - _LEAST_IMPLIED_SHARE
    is_higher = usual + 0.01 < implied < 1
    if case.launch.gpu_memory_utilization or not (is_lower or is_higher):
        return case
    share = f"{round(implied, 3 if is_lower else 2):g}"
    note = f"The log gives no utilization, and its KV pool implies {share}."
    return _with_implied(case, ("--gpu-memory-utilization", share), note)


def _spare_bytes(startup: Startup, phase: Phase, scenario: Scenario) -> float:
    peaks = [walked.peaks[phase] for walked in startup.run(scenario).walks if phase in walked.peaks]
    return min((-peak.excess_bytes for peak in peaks), default=math.inf)


def _failed_phase(startup: Startup, observed: Observed) -> Phase | None:
    if observed.outcome == "serving":  # the peak of traffic comes beside the full cache, too
        return "warmup"
    if observed.outcome == "fails" and not startup.run(BEST).phase:
        return min(_OOM_PHASES, key=lambda phase: _spare_bytes(startup, phase, BEST))
    return observed.phase


def _peak_shift(
    startup: Startup, phase: Phase, run: Facts, scenario: Scenario, is_oom: bool
) -> int:
    spare_bytes = _spare_bytes(startup, phase, scenario)
    if spare_bytes == math.inf:
        return 0
    shift_bytes = 0.0
    if is_oom:
        shift_bytes = spare_bytes + _SHORTFALL_BYTES + (run.tried_bytes or 0)
    elif spare_bytes >= 0:
        shift_bytes = spare_bytes + MIB
    if phase == "warmup" and run.cudagraph_estimate_gib:
        graph_bytes = max(walked.footprint.graphs for walked in startup.run(scenario).walks)
        shift_bytes = max(shift_bytes, run.cudagraph_estimate_gib * GIB - graph_bytes)
    return int(max(shift_bytes, 0))


def _anchor(case: Case, **figures: Any) -> Case:
    return replace(case, anchor=replace(case.anchor, **figures))


def anchored(case: Case, observed: Observed, run: Facts, is_oom: bool) -> Case:
    startup = Startup(case)
    case = _anchor(case, kv_share=_need_share(startup, observed, run))
    if observed.weights_gib is not None:
        loaded = max(walked.footprint.loaded for walked in startup.run(BEST).walks)
        case = _anchor(case, weights_bytes=int(observed.weights_gib * GIB - loaded))
    if not case.launch.has_fixed_cache:
        startup = Startup(case)
        shifts = tuple(_pool_shift(startup, observed, scenario) for scenario in Scenario)
        case = _anchor(case, resident_bytes=shifts)
    startup = Startup(case)
    if not (phase := _failed_phase(startup, observed)):
        return case
    case = _calibrate_load_peak(case, observed)
    shifts = tuple(_peak_shift(startup, phase, run, scenario, is_oom) for scenario in Scenario)
    return _anchor(case, phase=phase, peak_bytes=shifts, most_seqs=observed.mamba_blocks)
