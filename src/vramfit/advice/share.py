"""The least share of its cards that a launch needs."""

from bisect import bisect_left

from vramfit.advice.probe import Prober
from vramfit.engines.case import Case
from vramfit.engines.seam import Engine
from vramfit.memory.ranges import BAD

_PERCENTS = range(1, 101)


def least_utilization(engine: Engine, case: Case) -> float | None:
    """The least, in hundredths, that gives `fits` with the same context and the job's needs.

    None if there is none, or if the cache has a fixed size.
    """
    prober = Prober(engine, case)
    startup = prober.startup(())
    if not startup or not prober.levers.takes_share(startup) or engine.unmodelled(case):
        return None
    length = startup.run(BAD).length

    def is_not_too_low(percent: int) -> bool:
        changes = (prober.levers.share_change(percent / 100),)
        if not (other := prober.startup(changes)):
            return False
        run = other.run(BAD)
        if run.phase in ("free_memory", "warmup") or run.dies_under_load:
            return True
        return prober.fits(changes) and run.length >= length

    least = (bisect_left(_PERCENTS, True, key=is_not_too_low) + 1) / 100
    if least <= 1 and prober.fits((prober.levers.share_change(least),)):
        return least
    return None
