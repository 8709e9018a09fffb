"""Flags that get a launch past its engine's refusals."""

from collections.abc import Iterator

from vramfit.advice.layouts import MOST_CARDS, NODE_CARDS, card_counts, layouts
from vramfit.advice.probe import Prober
from vramfit.engines.change import Changes, merged
from vramfit.engines.outcome import Refusal, Topic

_MOST_REPAIRS = 4


def _relayouts(prober: Prober) -> list[Changes]:
    """The same cards first, then fewer, then more."""
    case = prober.case
    now = case.launch.parallelism
    limit = case.cards.limit or MOST_CARDS
    fewer = list(range(min(now.replica_gpus - 1, limit, NODE_CARDS), 0, -1))
    if NODE_CARDS < limit < now.replica_gpus:
        fewer.insert(0, limit)
    more = card_counts(case, now.replica_gpus + 1, limit)
    counts = [count for count in (now.replica_gpus, *fewer, *more[:1]) if count <= limit]
    found = [layout for count in counts for layout in layouts(prober, count) if layout[0].args]
    if now.dp > 1:
        replicas = max(min(limit // now.replica_gpus, now.dp - 1), 1)
        found += [(prober.levers.replicas_change(now, dp),) for dp in dict.fromkeys((replicas, 1))]
    return found


def _repairs(prober: Prober, refusal: Refusal) -> list[Changes]:
    own: list[Changes] = [(change,) for change in prober.levers.repairs(prober.case, refusal)]
    if refusal.topic is Topic.PARALLEL:
        return own + _relayouts(prober)
    return own


def repaired(
    prober: Prober, base: Changes = (), passed: tuple[Topic, ...] = ()
) -> Iterator[Changes]:
    """The launch itself, or the ways past its refusals, or to a refusal that no flag gets past."""
    outcome = prober.outcome(base)
    if not isinstance(outcome, Refusal) or len(passed) == _MOST_REPAIRS:
        yield base
        return
    options = _repairs(prober, outcome)
    if not options:
        yield base
    passed = (*passed, outcome.topic)
    for repair in options:
        after = prober.outcome(more := merged(*base, *repair))
        if not isinstance(after, Refusal) or after.topic not in passed:
            yield from repaired(prober, more, passed)
