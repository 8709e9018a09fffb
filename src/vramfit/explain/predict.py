"""What vramfit says of a logged launch, first by itself and then bent to the log's figures."""

from collections.abc import Iterator
from dataclasses import replace

from vramfit.advice.advise import advise
from vramfit.advice.verdict import judge
from vramfit.engines.case import Case
from vramfit.engines.logs.phases import get_passed_phases
from vramfit.engines.outcome import Outcome, Refusal, Unmodelled
from vramfit.engines.seam import Engine
from vramfit.explain.setting import Log
from vramfit.memory.ranges import BAD, BEST, Scenario
from vramfit.result import Fix, Observed, Phase, Problem, Verdict
from vramfit.units import GIB

_AGREEING_GIB = 0.25


def _figures(verdict: Verdict) -> Observed:
    outcome = "incomplete"
    if verdict.starts:
        outcome = "starts"
    elif verdict.problem and verdict.problem.phase:
        outcome = verdict.problem.phase
    if not (cache := verdict.kv_cache):
        return Observed(outcome=outcome)
    items = {item.name: item.bytes for item in verdict.ranks[-1].items}
    return Observed(
        outcome=outcome,
        weights_gib=round(max(rank.weights_bytes for rank in verdict.ranks) / GIB, 2),
        kv_available_gib=round(cache.available_bytes / GIB, 2),
        kv_needed_gib=round(cache.needed_bytes / GIB, 2),
        kv_tokens=cache.tokens,
        max_concurrency=round(cache.max_concurrency, 2),
        cudagraph_gib=round(items.get("cuda_graphs", 0) / GIB, 2),
    )


def _disagreements(observed: Observed, predicted: Observed, verdict: Verdict) -> Iterator[str]:
    is_later_failure = observed.outcome == "serving" and verdict.starts
    is_unplaced_failure = observed.outcome == "fails" and predicted.outcome != "config"
    if observed.outcome != predicted.outcome and not (is_later_failure or is_unplaced_failure):
        yield f"the outcome is {observed.outcome}, not {predicted.outcome}"
    if (
        observed.weights_gib
        and predicted.weights_gib
        and abs(observed.weights_gib - predicted.weights_gib) > _AGREEING_GIB
    ):
        yield f"the weights take {observed.weights_gib} GiB, not {predicted.weights_gib}"
    if (pool := observed.kv_available_gib) is not None and (cache := verdict.kv_cache):
        inside = cache.available_low_bytes <= pool * GIB <= cache.available_high_bytes
        if not inside and abs(pool - cache.available_bytes / GIB) > _AGREEING_GIB:
            yield f"the KV pool is {pool} GiB, not {predicted.kv_available_gib}"


def _same_failure(verdict: Verdict, observed: Observed) -> Problem | None:
    """The predicted cause, if it is of the failure that the log shows."""
    problem = verdict.problem
    if verdict.starts is False and problem and observed.outcome in (problem.phase, "fails"):
        return problem
    return None


def _find_contradicted_phase(
    outcome: Outcome, observed: Observed, scenario: Scenario
) -> Phase | None:
    """Return the phase in which `outcome` fails, if the log shows that the engine passed it."""
    if isinstance(outcome, Unmodelled):
        return None
    phase = "config" if isinstance(outcome, Refusal) else outcome.run(scenario).phase
    # A calibrated case represents a failure under load as one in warm-up.
    if phase == "warmup" and observed.outcome == "serving":
        return None
    return phase if phase in get_passed_phases(observed) else None


def _format_unchecked_advice(phase: Phase) -> str:
    return (
        f"No fix can be checked: the prediction fails at {phase}, but the log shows that the "
        "engine passed that phase, and the log is believed. Check the GPU, the release and the "
        "flags, and pass any that are missing after the log's name."
    )


def _find_fixes(engine: Engine, case: Case, observed: Observed) -> tuple[list[Fix], list[str]]:
    """Return the fixes and the advice, without those that rest on a contradicted failure."""
    outcome = engine.start(case)
    if phase := _find_contradicted_phase(outcome, observed, BEST):
        return [], [] if observed.outcome == "starts" else [_format_unchecked_advice(phase)]
    advised = advise(engine, case)
    if observed.outcome == "starts":
        return [], advised.advice if advised.verdict == "fits" else []
    if advised.verdict == "fits":
        return [], []
    # A fix must pass the pessimistic scenario too, so the advice is about that failure.
    if phase := _find_contradicted_phase(outcome, observed, BAD):
        return advised.fixes, [] if advised.fixes else [_format_unchecked_advice(phase)]
    return advised.fixes, advised.advice


def predict(engine: Engine, case: Case, log: Log, observed: Observed) -> tuple[Verdict, Observed]:
    """The verdict's `problem` is null unless the prediction explains the logged failure."""
    alone, _ = judge(engine, case)
    predicted, notes = _figures(alone), []
    if alone.verdict == "unknown" and alone.problem:
        notes.append(alone.problem.message)
    elif found := "; ".join(_disagreements(observed, predicted, alone)):
        notes.append(f"The log and the prediction disagree, and the log is believed: {found}.")
    shown = bent = case
    if alone.kv_cache and observed.phase != "config":
        shown = log.anchored(case, replace(observed, outcome="starts"))
        bent = log.anchored(case, observed)
    # A failure that the formulas miss is put in for the fixes, but its size is only a guess.
    verdict, outcome = judge(engine, shown)
    problem = _same_failure(verdict, observed)
    if phase := _find_contradicted_phase(outcome, observed, BEST):
        problem = None
        if phase == "config":
            notes.append(f"The config error that did not occur: {outcome}")
        elif phase != "warmup" and observed.kv_available_gib is None:
            # The cache size follows from the same wrong estimate.
            verdict = replace(verdict, kv_cache=None, capacity=None)
    fixes, advice = _find_fixes(engine, bent, observed)
    notes += verdict.notes
    return replace(verdict, problem=problem, fixes=fixes, advice=advice, notes=notes), predicted
