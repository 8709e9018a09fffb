"""Ways to spread a model over a number of cards."""

from collections.abc import Iterator
from functools import lru_cache

from msgspec.structs import replace

from vramfit.advice.probe import Prober
from vramfit.engines.case import Case
from vramfit.engines.change import Changes, merged
from vramfit.memory.layout import context_ways
from vramfit.memory.ranges import BAD
from vramfit.model.record import Model

NODE_CARDS = 8
_MOST_STAGES = 8
_NEAR_MISS_SHARE = 0.1  # of a card: what moving layers between equal cards may find
MOST_CARDS = NODE_CARDS * _MOST_STAGES  # of one replica


def _tp_sizes(case: Case, cards: int) -> list[int]:
    """The usual choice first: TP within a node, and PP across nodes or where TP does not divide."""
    sizes = [tp for tp in range(min(cards, NODE_CARDS), 0, -1) if cards % tp == 0]
    if case.launch.speculates:  # most drafters do not run under PP
        sizes = [cards]
    attentions = case.model.attentions
    dividing = [
        tp
        for tp in sizes
        if cards // tp <= _MOST_STAGES and all(one.heads % tp == 0 for one in attentions)
    ]
    if case.cards.are_unequal(cards):  # under TP, the smallest card limits them all
        return list(dict.fromkeys((*dividing[:1], *dividing[-1:])))
    return dividing[:2]


def card_counts(case: Case, least: int, most: int) -> list[int]:
    """The counts in this range that one replica has a layout for, and that hold its weights."""
    counts = range(least, min(most, MOST_CARDS) + 1)
    return [count for count in counts if not too_few(case, count) and _tp_sizes(case, count)]


def layouts(prober: Prober, cards: int) -> Iterator[Changes]:
    case, levers = prober.case, prober.levers
    before = case.launch.parallelism
    for tp in _tp_sizes(case, cards):
        plain = replace(before, tp=tp, pp=cards // tp, dcp=1)
        variants = [plain]
        if tp > 1 and case.model.experts and not before.ep:
            variants.append(replace(plain, ep=True))
        if (dcp := context_ways(case.model, tp)) > 1:
            variants.append(replace(plain, dcp=dcp))
        for after in variants:
            yield levers.layout_change(before, after), *levers.even_stages(case, after.pp)


def balanced(prober: Prober, changes: Changes) -> Changes:
    """With the pipeline split that suits the cards, unless the launch fits without it."""
    startup = prober.startup(changes)
    if not startup or prober.fits(changes):
        return changes
    cards, parallelism = prober.case.cards, startup.case.launch.parallelism
    is_far_off = startup.run(BAD).shortfall_bytes > _NEAR_MISS_SHARE * cards.gpus[0].total_bytes
    if is_far_off and not cards.are_unequal(parallelism.gpus):
        return changes
    with_split = merged(*changes, *prober.levers.balanced_stages(startup))
    return with_split if prober.startup(with_split) else changes


@lru_cache(maxsize=64)
def _least_bytes(model: Model, most_bits: int) -> int:
    size_bytes = 0
    for weight in model.weights:
        if weight.owner == "target" and weight.is_linear:
            bits = weight.precision.bits if weight.precision else 16
            size_bytes += weight.elements * len(weight.layers) * min(bits, most_bits) // 8
    return size_bytes


def too_few(case: Case, cards: int) -> bool:
    """Whether the bare weights already overflow so many cards, which spares trying each layout."""
    if case.launch.offloads:
        return False
    most_bits = 4 if case.assumed_scheme or case.launch.quantization else 16
    card_bytes = max(gpu.total_bytes for gpu in case.cards.gpus)
    return _least_bytes(case.model, most_bits) > cards * case.launch.parallelism.dp * card_bytes
