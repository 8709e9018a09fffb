"""From one layout, the levers that make a launch fit."""

from collections.abc import Callable, Iterator

from vramfit.advice.probe import Prober
from vramfit.engines.change import (
    CACHE_SHARE,
    COSTLY_PENALTY,
    MILD_PENALTY,
    STATED_PENALTY,
    Changes,
    Ladder,
    merged,
    penalty_of,
)
from vramfit.memory.ranges import BAD
from vramfit.units import GIB, ceil_div

LENGTH_STEP = 1024
_USEFUL_CONTEXT = 4096
_USEFUL_LONG_CONTEXT = 10240  # for someone who asked for eight times that or more
_OFFLOAD_CONTEXT = 8192
_MOST_OFFLOAD_GIB = 128
_WORTHWHILE_GAIN = 1.5  # in context, for a fix that moves more levers than another
_PENALTY_LEVELS = (2, MILD_PENALTY, 4, COSTLY_PENALTY, STATED_PENALTY)


def _last_passing(passes: Callable[[int], bool], good: int, bad: int) -> int:
    """Bisect from a value that passes towards one that does not, to within a sixteenth."""
    while abs(bad - good) > max(min(good, bad) // 16, 1):
        middle = (good + bad) // 2
        if passes(middle):
            good = middle
        else:
            bad = middle
    return good


def _stated_length(prober: Prober) -> int:
    return max(prober.case.launch.max_model_len or 0, 0)


def _useful_length(prober: Prober, length: int) -> int:
    """A server with a shorter context than this is of no use to its job."""
    if request_tokens := prober.case.needs.request_tokens:
        return request_tokens
    useful = max(_USEFUL_CONTEXT, min(_stated_length(prober) // 8, _USEFUL_LONG_CONTEXT))
    return min(useful, length // 2)


def _with_length(prober: Prober, base: Changes, before: int, after: int) -> Changes:
    stated = _stated_length(prober)
    return merged(*base, prober.levers.length_change(stated or before, after, stated > 0))


def shortened(prober: Prober, base: Changes, least: int | None = None) -> Changes | None:
    """`base`, with the longest useful context that fits if the launch's own does not."""
    if prober.fits(base):
        return base
    if not (startup := prober.startup(base)) or startup.run(BAD).phase in ("free_memory", "load"):
        return None
    length = startup.length

    def passes(steps: int) -> bool:
        return prober.fits(_with_length(prober, base, length, steps * LENGTH_STEP))

    fewest = max(ceil_div(least or _useful_length(prober, length), LENGTH_STEP), 1)
    most = ceil_div(length, LENGTH_STEP)
    # The pool seldom depends on the length, so what it holds now is usually the answer.
    steps = startup.held_length(BAD) // LENGTH_STEP
    if fewest <= steps < most and passes(steps):
        if startup.pool_follows_length:
            steps = _last_passing(passes, steps, most)
    elif fewest < most and passes(fewest):
        steps = _last_passing(passes, fewest, most)
    else:
        return None
    return _with_length(prober, base, length, steps * LENGTH_STEP)


def length_of(prober: Prober, changes: Changes | None) -> int:
    if changes is not None and (startup := prober.startup(changes)):
        return startup.length
    return 0


def _pruned(prober: Prober, changes: Changes, base: Changes) -> Changes:
    """Without the changes beyond `base` that the rest can do without, costliest first."""
    for change in sorted(changes, key=lambda change: -change.penalty):
        rest = merged(*base, *(other for other in changes if other is not change))
        if change not in base and prober.fits(rest):
            changes = rest
    return changes


def _softened(prober: Prober, changes: Changes, ladders: list[Ladder]) -> Changes:
    """With each lever back on its mildest rung that still fits."""
    for ladder in ladders:
        if ladder[0].lever != CACHE_SHARE and any(rung in changes for rung in ladder):
            changes = next(t for rung in ladder if prober.fits(t := merged(*changes, rung)))
    return changes


def _stacked(prober: Prober, base: Changes, ladders: list[Ladder], most_penalty: float) -> Changes:
    """Each lever on its strongest rung within `most_penalty`, where the engine accepts that."""
    stack = base
    for ladder in ladders:
        rungs = [r for r in ladder if r.penalty <= most_penalty and r.lever != CACHE_SHARE]
        if rungs and prober.startup(more := merged(*stack, rungs[-1])):
            stack = more
    startup = prober.startup(stack)
    if not startup:
        return stack
    largest = merged(*stack, *prober.levers.largest_cache(startup))
    return largest if prober.startup(largest) else stack


def _ladders(prober: Prober, base: Changes, loading_only: bool = False) -> list[Ladder]:
    startup = prober.startup(base)
    return prober.levers.ladders(startup, loading_only) if startup else []


def _tidied(prober: Prober, changes: Changes, base: Changes, ladders: list[Ladder]) -> Changes:
    return _softened(prober, _pruned(prober, changes, base), ladders)


def _single_levers(prober: Prober, base: Changes) -> Iterator[Changes]:
    startup = prober.startup(base)
    loading = startup is not None and startup.run(BAD).phase in ("load", "draft_load")
    for ladder in _ladders(prober, base, loading):
        rungs = [merged(*base, rung) for rung in ladder]
        # Utilization fails at both ends. For the others, the strongest rung shows if any will do.
        hopeful = ladder[0].lever == CACHE_SHARE or prober.fits(rungs[-1])
        if hopeful and (single := next(filter(prober.fits, rungs), None)):
            yield single


def stacked(prober: Prober, base: Changes, most_penalty: float = STATED_PENALTY) -> Changes | None:
    """The mildest mix of levers that fits with the whole context."""
    if prober.fits(base):
        return base
    ladders = _ladders(prober, base)
    for level in _PENALTY_LEVELS:
        if level <= most_penalty and prober.fits(stack := _stacked(prober, base, ladders, level)):
            return _tidied(prober, stack, base, ladders)
    return None


def keeping_context(prober: Prober, base: Changes) -> list[Changes]:
    if prober.fits(base):
        return [base]
    found = list(_single_levers(prober, base))
    if any(penalty_of(single) - penalty_of(base) <= MILD_PENALTY for single in found):
        return found
    if stack := stacked(prober, base):
        found.append(stack)
    return found


def cutting_context(prober: Prober, base: Changes) -> Iterator[Changes]:
    """The length alone, then with more levers while each mix gives clearly more."""
    if prober.fits(base):
        return
    if alone := shortened(prober, base):
        yield alone
    reached, ladders = length_of(prober, alone), _ladders(prober, base)
    for level in _PENALTY_LEVELS:
        stack = _stacked(prober, base, ladders, level)
        if prober.fits(stack) or (reached and level >= COSTLY_PENALTY):
            return
        changes = shortened(prober, stack)
        if changes and length_of(prober, changes) >= _WORTHWHILE_GAIN * reached:
            reached = length_of(prober, changes)
            yield _tidied(prober, changes, base, ladders)


def _least_offload(prober: Prober, stack: Changes) -> Changes | None:
    startup, levers = prober.startup(stack), prober.levers
    if not startup or not (offloadable_bytes := levers.offloadable_bytes(startup)):
        return None
    most = min(ceil_div(offloadable_bytes, GIB), _MOST_OFFLOAD_GIB)

    def passes(gibibytes: int) -> bool:
        return prober.fits(merged(*stack, levers.offload_change(startup, gibibytes)))

    if not passes(most):
        return None
    return merged(*stack, levers.offload_change(startup, _last_passing(passes, most, 0)))


def offloading(prober: Prober, base: Changes) -> Changes | None:
    """A context that the user did not state gives way before more weights do."""
    ladders, length = _ladders(prober, base), length_of(prober, base)
    stack = _stacked(prober, base, ladders, 2)
    options = [stack]
    if length > (short := max(_OFFLOAD_CONTEXT, _useful_length(prober, length))):
        options.append(_with_length(prober, stack, length, short))
    if not _stated_length(prober):
        options.reverse()
    for option in options:
        if changes := _least_offload(prober, option):
            return _tidied(prober, changes, base, ladders)
    return None
