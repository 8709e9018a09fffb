"""Calibrated constants have a range, and a launch is walked at three points of it."""

from collections.abc import Mapping
from enum import IntEnum

Rows = Mapping[str, Mapping[str, float]]


class Scenario(IntEnum):
    GOOD = 0
    BEST = 1
    BAD = 2

    @property
    def luck(self) -> int:
        return BEST - self


GOOD, BEST, BAD = Scenario.GOOD, Scenario.BEST, Scenario.BAD


def values_at(rows: Rows, scenario: Scenario) -> dict[str, float]:
    """Each row has a `value`, and may have offsets `below` and `above` it."""
    if scenario is BEST:
        return {name: row["value"] for name, row in rows.items()}
    side = "below" if scenario is GOOD else "above"
    return {name: row["value"] + row.get(side, 0) for name, row in rows.items()}
