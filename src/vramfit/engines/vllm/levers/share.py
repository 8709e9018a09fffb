"""The share of the card that vLLM takes: --gpu-memory-utilization."""

import math

from vramfit.engines.change import Change, Changes, Ladder
from vramfit.engines.vllm.levers.changes import USUAL_HIGH_UTILIZATION, utilization_change
from vramfit.engines.vllm.startup.ranks import Startup
from vramfit.memory.ranges import BAD

_HIGHEST_UTILIZATION = 0.97  # before 0.34, traffic needs room that startup does not measure
_SLACKS = (0, 0.01, 0.02, 0.03, 0.04, 0.06, 0.08, 0.11, 0.15, 0.2)


def share_change(share: float) -> Change:
    return utilization_change(1.0, share)


def takes_share(startup: Startup) -> bool:
    return not startup.case.launch.has_fixed_cache


def may_raise_share(startup: Startup) -> bool:
    """What vLLM leaves is the room that the host, or another process, has to grow in."""
    return not any(unit.gpu.is_shared for unit in startup.units)


def _highest_utilization(startup: Startup) -> float:
    """The most that passes the free-memory check, and leaves warm-up its room beside the cache."""
    plan = startup.plan
    shares = [1.0 if may_raise_share(startup) else plan.utilization]
    if plan.is_extensible:
        return shares[0]
    for unit, walked in zip(startup.units, startup.run(BAD).walks, strict=True):
        shares.append(walked.free_bytes / unit.gpu.total_bytes)
        if not plan.launch.has_fixed_cache:
            spare_bytes = unit.gpu.total_bytes - walked.warm_bytes - walked.pool_bytes
            spare_bytes = min(spare_bytes, -walked.peaks["warmup"].excess_bytes)  # by a log
            shares.append(plan.utilization + spare_bytes / unit.gpu.total_bytes)
    if min(shares) == plan.utilization:
        return plan.utilization
    return math.floor(min(shares) * 100) / 100


def largest_cache(startup: Startup) -> Changes:
    now = startup.plan.utilization
    usual = 1.0 if startup.plan.is_extensible else USUAL_HIGH_UTILIZATION
    best = min(_highest_utilization(startup), max(now, usual))
    if best == now or best <= 0:
        return ()
    return (utilization_change(now, best),)


def utilizations(startup: Startup) -> Ladder:
    now, highest = startup.plan.utilization, _highest_utilization(startup)
    if startup.run(BAD).phase in ("free_memory", "warmup"):
        # The later rungs leave slack for a failure that a log shows and the formulas do not.
        lower = min(highest, math.ceil(now * 100 - 1) / 100)
        steps = [round(lower - slack, 2) for slack in _SLACKS if lower > slack]
    else:
        top = 1.0 if highest == 1 else _HIGHEST_UTILIZATION
        steps = [
            step for step in (0.3, 0.5, 0.7, 0.8, 0.9, 0.93, 0.95, top) if now < step <= highest
        ]
    return [utilization_change(now, step) for step in steps]
