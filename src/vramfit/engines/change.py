"""A move of one of a launch's levers."""

from collections.abc import Iterable
from enum import IntEnum

from msgspec import Struct

MILD_PENALTY = 3
COSTLY_PENALTY = 6
STATED_PENALTY = 7  # for giving up part of what the user asked for
FREE = "nothing"
# The levers that the search itself moves or treats apart.
LENGTH, LAYOUT, CACHE_SHARE, OFFLOAD = "length", "layout", "utilization", "offload"


class Loss(IntEnum):
    """What the user gives up. It ranks fixes before their penalties do."""

    LITTLE = 0  # some speed, precision or headroom
    MUCH = 1  # most of a default context, or the weights' precision
    CARDS = 2  # more of them, which the user may not have
    STATED = 3  # part of a length or concurrency that the user asked for
    OFFLOAD = 4


class Change(Struct, frozen=True):
    """`penalty` ranks it: 1 is hardly felt, and 10 is a last resort."""

    lever: str
    args: tuple[str, ...]
    cost: str
    penalty: float
    env: tuple[tuple[str, str], ...] = ()
    loss: Loss = Loss.LITTLE


Changes = tuple[Change, ...]
Ladder = list[Change]  # one lever, from its mildest setting to its strongest


def merged(*changes: Change) -> Changes:
    """A later move of a lever replaces an earlier one."""
    return tuple({change.lever: change for change in changes}.values())


def args_of(changes: Iterable[Change]) -> tuple[str, ...]:
    return tuple(word for change in changes for word in change.args)


def env_of(changes: Iterable[Change]) -> dict[str, str]:
    return dict(pair for change in changes for pair in change.env)


def penalty_of(changes: Iterable[Change]) -> float:
    return sum(change.penalty for change in changes)


def moves(changes: Iterable[Change], lever: str) -> bool:
    return any(change.lever == lever for change in changes)
