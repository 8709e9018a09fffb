"""Will vLLM or SGLang start on these GPUs, with how much KV cache, and what to change if not."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vramfit.api import check, fit, snapshot
    from vramfit.errors import (
        HardwareError,
        InputError,
        ModelError,
        UnmodelledHardware,
        VramfitError,
    )
    from vramfit.explain.diagnose import explain_log
    from vramfit.gate.runner import check_files
    from vramfit.result import (
        Capacity,
        Card,
        Check,
        Checked,
        Explanation,
        Failure,
        Fix,
        GateReport,
        Item,
        KvCache,
        LoggedLaunch,
        Observed,
        PhasePeak,
        Placement,
        Placements,
        Problem,
        Rank,
        Settings,
        SglangSettings,
        Verdict,
        WeightPart,
    )

__version__ = "0.1.0"
__all__ = [
    "Capacity",
    "Card",
    "Check",
    "Checked",
    "Explanation",
    "Failure",
    "Fix",
    "GateReport",
    "HardwareError",
    "InputError",
    "Item",
    "KvCache",
    "LoggedLaunch",
    "ModelError",
    "Observed",
    "PhasePeak",
    "Placement",
    "Placements",
    "Problem",
    "Rank",
    "Settings",
    "SglangSettings",
    "UnmodelledHardware",
    "Verdict",
    "VramfitError",
    "WeightPart",
    "check",
    "check_files",
    "explain_log",
    "fit",
    "snapshot",
]
_MODULES = {
    **dict.fromkeys(__all__, "result"),
    **dict.fromkeys(("check", "fit", "snapshot"), "api"),
    **dict.fromkeys(
        ("HardwareError", "InputError", "ModelError", "UnmodelledHardware", "VramfitError"),
        "errors",
    ),
    "explain_log": "explain.diagnose",
    "check_files": "gate.runner",
}


def __getattr__(name: str) -> object:
    """Each command imports only what it runs."""
    if name not in _MODULES:
        raise AttributeError(f"module 'vramfit' has no attribute {name!r}")
    return getattr(import_module(f"vramfit.{_MODULES[name]}"), name)
