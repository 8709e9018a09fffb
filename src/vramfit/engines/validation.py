"""Checks of a flag's text that hold for any engine."""

from collections.abc import Iterable

from vramfit.errors import InputError
from vramfit.redaction.value_types import ValueType


def require_single_keyword(flag: str, value_type: ValueType | None, values: Iterable[str]) -> None:
    """Reject a keyword that has further arguments joined to it, since reports quote it whole."""
    if value_type not in (ValueType.KEYWORD, ValueType.NAME):
        return
    if any(len(value.split()) > 1 for value in values):
        raise InputError(
            f"{flag} takes one keyword, but its value contains whitespace.",
            "Give each flag and each value as a separate argument.",
        )
