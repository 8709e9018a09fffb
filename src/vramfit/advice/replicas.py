"""How many replicas of a layout hold a job."""

import math
from bisect import bisect_left

from vramfit.advice.probe import Prober
from vramfit.engines.case import Needs
from vramfit.engines.change import Changes, merged
from vramfit.memory.ranges import BAD

_MOST_SERVER_CARDS = 1024


def replicated(prober: Prober, layout: Changes, most_cards: int | None = None) -> Changes | None:
    """`layout` with the fewest replicas that fit, if a single one starts and is only too small."""
    case, startup = prober.case, prober.startup(layout)
    if not startup or startup.run(BAD).phase or case.needs == Needs():
        return None
    held, now = startup.capacity(BAD), startup.case.launch.parallelism
    if not held.requests:
        return None
    shares = [case.needs.concurrency / held.requests]
    if held.tokens:
        shares.append(case.needs.kv_tokens / held.tokens)
    estimate = math.ceil(now.dp * max(shares))
    most = min(most_cards or _MOST_SERVER_CARDS, case.cards.limit or _MOST_SERVER_CARDS)
    # Replicas of an MoE share their experts, so each holds more or less than it does alone.
    least = now.dp + 1 if case.model.experts else max(estimate, now.dp + 1)
    counts = range(least, min(estimate + estimate // 8 + 1, most // now.replica_gpus) + 1)

    def with_replicas(count: int) -> Changes:
        return merged(*layout, prober.levers.replicas_change(now, count))

    def is_enough(count: int) -> bool:
        other = prober.startup(with_replicas(count))
        return other is None or other.fits  # a count may be refused, such as for its experts

    for count in counts[bisect_left(counts, True, key=is_enough) :]:
        if prober.fits(with_replicas(count)):
            return with_replicas(count)
    return None
