"""The startup phases that a log shows to be complete."""

from typing import get_args

from vramfit.result import Observed, Phase

_PHASES: tuple[Phase, ...] = get_args(Phase)


def _has_filled_gpu(observed: Observed) -> bool:
    """Return whether the weights took all free memory, so the rest may be in host memory."""
    if observed.weights_gib is None or observed.free_at_start_gib is None:
        return False
    return observed.weights_gib >= observed.free_at_start_gib


def get_passed_phases(observed: Observed) -> tuple[Phase, ...]:
    """Return the phases that the engine passed, in startup order."""
    if observed.outcome in ("starts", "serving"):
        return _PHASES
    failed_phase = observed.phase
    if failed_phase == "mamba_cache":  # the order of the two cache checks depends on the release
        failed_phase = "kv_cache"
    if observed.outcome == "fails":  # the engine allocates only after it has accepted its settings
        failed_phase = "free_memory"
    if failed_phase is None:
        return ()
    if _has_filled_gpu(observed) and failed_phase == "kv_cache":
        failed_phase = "load"
    return _PHASES[: _PHASES.index(failed_phase)]
