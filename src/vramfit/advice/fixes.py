"""The fixes for a launch, ranked by what the user loses."""

from collections.abc import Iterator
from itertools import islice

from vramfit.advice import search
from vramfit.advice.layouts import MOST_CARDS, NODE_CARDS, balanced, card_counts, layouts
from vramfit.advice.probe import Prober
from vramfit.advice.repairs import repaired
from vramfit.advice.replicas import replicated
from vramfit.engines.change import (
    COSTLY_PENALTY,
    FREE,
    LAYOUT,
    LENGTH,
    Changes,
    Loss,
    env_of,
    merged,
    moves,
    penalty_of,
)
from vramfit.memory.ranges import BEST
from vramfit.result import Fix

MOST_FIXES = 3
_MOST_COUNTS = 6  # of larger layouts to try


def _for_the_job(prober: Prober, base: Changes) -> Changes:
    if not (startup := prober.startup(base)):
        return base
    raised = merged(*base, *prober.levers.for_the_job(startup))
    return raised if prober.startup(raised) else base


def _respread(prober: Prober, base: Changes) -> Iterator[Changes]:
    """Other ways over the launch's own ranks."""
    startup = prober.startup(base)
    if not startup or prober.fits(base):
        return
    if (with_split := balanced(prober, base)) != base:
        yield with_split
    ranks = startup.case.launch.parallelism.replica_gpus
    if prober.case.cards.are_unequal(ranks):
        for layout in layouts(prober, ranks):
            if layout[0].args:
                yield balanced(prober, merged(*base, *layout))
    if not moves(base, LAYOUT):
        splits = [merged(*base, *split) for split in prober.levers.context_splits(startup)]
        splits = [split for split in splits if prober.startup(split)]
        if splits:
            yield next(filter(prober.fits, splits), splits[-1])


def on_more_cards(prober: Prober, base: Changes) -> Changes | None:
    """The fewest more cards that keep the whole context, with no more than mild levers."""
    case = prober.case
    now = prober.changed(base).launch.parallelism
    most = MOST_CARDS if case.cards.limit is None else case.cards.limit // now.dp
    replicas = replicated(prober, base)
    if replicas:
        most = min(most, prober.changed(replicas).launch.parallelism.gpus // now.dp - 1)
    counts = card_counts(case, now.replica_gpus + 1, most)
    if case.cards.limit is None:  # cards are rented in these counts
        counts = [count for count in counts if count in (2, 4) or count % NODE_CARDS == 0]
    options: list[Changes] = []
    for count in counts[:_MOST_COUNTS]:
        options = [balanced(prober, merged(*base, *layout)) for layout in layouts(prober, count)]
        if fitting := next(filter(prober.fits, options), None):
            return fitting
        for option in options:
            if stack := search.stacked(prober, option, 2):
                return stack
    if replicas or case.cards.limit is None:
        return replicas
    found = [changes for option in options for changes in search.keeping_context(prober, option)]
    found += [changes for option in options for changes in search.cutting_context(prober, option)]
    return min(found, key=lambda changes: _rank(prober, changes), default=None)


def _rank(prober: Prober, changes: Changes) -> tuple[Loss, float]:
    loss = max(change.loss for change in changes)
    if prober.needs_more_cards(changes):
        loss = max(loss, Loss.CARDS)
    return loss, penalty_of(changes)


def _makes_needless(prober: Prober, earlier: Changes, later: Changes) -> bool:
    """The later one only adds to it, or moves more levers for a shorter context."""
    if set(earlier) <= set(later):
        return True
    if not moves(earlier, LENGTH) or len(later) <= len(earlier):
        return False
    return search.length_of(prober, later) <= search.length_of(prober, earlier)


def _ranked(prober: Prober, candidates: list[Changes]) -> list[Changes]:
    """Least costly first, without those that an earlier one makes needless."""
    ranked: list[Changes] = []
    for changes in sorted(filter(None, candidates), key=lambda changes: _rank(prober, changes)):
        if not any(_makes_needless(prober, earlier, changes) for earlier in ranked):
            ranked.append(changes)
    return ranked


def find_changes(prober: Prober) -> list[Changes]:
    """The best fix that keeps the whole job, the best that gives some of it up, and the next."""
    bases = list(islice(filter(prober.startup, repaired(prober)), MOST_FIXES))
    bases = [_for_the_job(prober, base) for base in bases]
    if not bases:
        return []
    whole: list[Changes] = []
    cut: list[Changes] = []
    for base in bases:
        whole += search.keeping_context(prober, base)
        cut += search.cutting_context(prober, base)
        for start in _respread(prober, base):
            # Another split is there to keep the context, if it can.
            if kept := search.keeping_context(prober, start):
                whole += kept
            else:
                cut += search.cutting_context(prober, start)
    whole, cut = _ranked(prober, whole), _ranked(prober, cut)
    is_costly = not whole or penalty_of(whole[0]) - penalty_of(bases[0]) >= COSTLY_PENALTY
    has_idle_cards = (prober.case.cards.limit or 0) > prober.case.launch.parallelism.gpus
    last_resorts = []
    if (is_costly or has_idle_cards) and not prober.fits(bases[0]):
        last_resorts.append(on_more_cards(prober, bases[0]))
    if not (whole or cut):
        last_resorts.append(search.offloading(prober, bases[0]))
    chosen = _ranked(prober, [*whole[:1], *cut[:1], *filter(None, last_resorts)])
    for changes in _ranked(prober, [*whole, *cut]):
        if len(chosen) < MOST_FIXES:
            chosen = _ranked(prober, [*chosen, changes])
    return chosen


def fix_of(prober: Prober, changes: Changes) -> Fix:
    launch, startup = prober.case.launch, prober.startup(changes)
    assert startup, "a fix has been checked"
    costs = [change.cost for change in changes if change.cost != FREE]
    return Fix(
        args=prober.get_redacted_args(changes),
        env=env_of(changes),
        command=prober.engine.command(launch, changes),
        cost="; ".join(costs) or FREE,
        max_model_len=startup.run(BEST).length,
        kv_tokens=startup.kv_cache().tokens * startup.capacity(BEST).engines,
    )
