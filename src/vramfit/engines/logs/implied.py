"""Settings that a log omits, but without which the engine would have rejected the launch."""

from collections.abc import Callable, Iterable

from msgspec.structs import replace

from vramfit.engines.case import CaseOf, Launch
from vramfit.engines.logs.phases import get_passed_phases
from vramfit.engines.outcome import Refusal
from vramfit.errors import InputError
from vramfit.result import Observed


def find_config_error[LaunchT: Launch](
    case: CaseOf[LaunchT], simulate: Callable[[CaseOf[LaunchT]], object]
) -> str | None:
    try:
        simulate(case)
    except Refusal as refusal:
        return str(refusal)
    return None


def apply_implied_settings[LaunchT: Launch](
    case: CaseOf[LaunchT],
    observed: Observed,
    simulate: Callable[[CaseOf[LaunchT]], object],
    candidates: Iterable[tuple[str, Callable[[LaunchT], LaunchT]]],
) -> CaseOf[LaunchT]:
    """Apply each candidate that resolves a config error which the log shows did not occur.

    A candidate is a description and an edit of the launch. They are in the order of the checks.
    """
    if "config" not in get_passed_phases(observed):
        return case
    error = find_config_error(case, simulate)
    for description, edit_launch in candidates:
        if error is None:
            break
        note = f"The log shows that the settings were accepted, so {description} is assumed."
        try:
            edited = replace(case, launch=edit_launch(case.launch), notes=(*case.notes, note))
        except InputError:  # the release does not have the setting
            continue
        edited_error = find_config_error(edited, simulate)
        if edited_error != error:
            case, error = edited, edited_error
    return case
