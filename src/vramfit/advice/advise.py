"""A case's whole verdict, with fixes and advice."""

from dataclasses import replace

from vramfit.advice.fixes import find_changes, fix_of
from vramfit.advice.probe import Prober
from vramfit.advice.remedies import offload_advice, remedies, smaller_checkpoint, unused_levers
from vramfit.advice.verdict import judge
from vramfit.engines.case import Case
from vramfit.engines.change import OFFLOAD, Changes
from vramfit.engines.seam import Engine
from vramfit.memory.ranges import BEST
from vramfit.result import Verdict
from vramfit.units import GIB

_BEARABLE_OFFLOAD_BYTES = 8 * GIB


def _offloads_much(prober: Prober, changes: Changes) -> bool:
    kept = tuple(change for change in changes if change.lever != OFFLOAD)
    before, after = prober.startup(kept), prober.startup(changes)
    if not (before and after):
        return False
    return before.run(BEST).weights_bytes - after.run(BEST).weights_bytes > _BEARABLE_OFFLOAD_BYTES


def advise(engine: Engine, case: Case) -> Verdict:
    verdict, outcome = judge(engine, case)
    if verdict.verdict == "unknown":
        return verdict
    prober = Prober(engine, case, outcome)
    if verdict.verdict == "fits":
        return replace(verdict, advice=list(unused_levers(prober)))
    if unknown := engine.unmodelled(case):
        reason = f"No fix can be checked, as vramfit does not model {unknown[0]}."
        return replace(verdict, advice=[reason])
    found = find_changes(prober)
    advice = list(remedies(prober, found))
    heavy = [changes for changes in found if _offloads_much(prober, changes)]
    if heavy and any(smaller_checkpoint(prober)):  # which is advised first
        found = [changes for changes in found if changes not in heavy]
        advice += [offload_advice(prober, changes) for changes in heavy]
    return replace(verdict, fixes=[fix_of(prober, changes) for changes in found], advice=advice)
