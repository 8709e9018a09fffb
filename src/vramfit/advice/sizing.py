"""The fewest cards of a kind that a launch fits on."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from vramfit.advice.fixes import fix_of
from vramfit.advice.layouts import MOST_CARDS, NODE_CARDS, balanced, card_counts, layouts
from vramfit.advice.probe import Prober
from vramfit.advice.replicas import replicated
from vramfit.advice.verdict import notes_of
from vramfit.engines.case import Case
from vramfit.engines.change import Changes, merged
from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.seam import Engine
from vramfit.hardware.gpu import Cards
from vramfit.memory.ranges import BAD, BEST
from vramfit.result import Answer, Placement, Placements, releases

_WORTH_A_DEEPER_LAYOUT = 0.8  # the share of the cards that it may take


def _layouts(prober: Prober) -> Iterator[Changes]:
    """From the fewest cards on. A layout that the flags give is kept."""
    case = prober.case
    if case.launch.names_layout:
        yield ()
        return
    most = MOST_CARDS
    if case.cards.limit:
        most = case.cards.limit // case.launch.parallelism.dp
    for count in card_counts(case, 1, most):
        yield from layouts(prober, count)


def _reason(prober: Prober, last: Changes | None) -> str:
    if last is None:
        cards = prober.case.cards.limit or MOST_CARDS
        return f"The weights alone overflow {cards} of these cards."
    if startup := prober.startup(last):
        return prober.engine.cause(startup, BAD)
    return str(prober.outcome(last))


def _fitting(prober: Prober, layout: Changes, most_cards: int | None) -> Changes | None:
    if not (startup := prober.startup(layout)):
        return None
    changes = balanced(prober, merged(*layout, *prober.levers.lighter_defaults(startup)))
    if prober.fits(changes):
        return changes
    if prober.case.launch.parallelism.dp > 1:
        return None
    return replicated(prober, changes, most_cards)


def _placement(prober: Prober, changes: Changes) -> Placement:
    gpu, startup = prober.case.cards.gpus[0], prober.startup(changes)
    assert startup, "it has been checked"
    fix, parallelism = fix_of(prober, changes), startup.case.launch.parallelism
    return Placement(
        gpu=gpu.name,
        total_bytes=gpu.total_bytes,
        cards=parallelism.gpus,
        layout=", ".join(parallelism.words()) or "single",
        replicas=parallelism.dp,
        args=fix.args,
        env=fix.env,
        command=fix.command,
        max_model_len=fix.max_model_len,
        kv_cache=startup.kv_cache(),
        capacity=startup.capacity(BEST),
    )


def place(prober: Prober) -> Placement:
    gpu = prober.case.cards.gpus[0]
    if unknown := prober.engine.unmodelled(prober.case):
        reason = f"vramfit does not model {unknown[0]}."
        return Placement(gpu=gpu.name, total_bytes=gpu.total_bytes, reason=reason)
    layout = best = most_cards = None
    deepest = MOST_CARDS
    for layout in _layouts(prober):
        parallelism = prober.changed(layout).launch.parallelism
        if parallelism.replica_gpus > deepest:
            break
        outcome = prober.outcome(layout)
        if isinstance(outcome, Refusal) and outcome.topic is not Topic.PARALLEL:
            break
        if (changes := _fitting(prober, layout, most_cards)) is None:
            continue
        # A deeper layout holds fewer copies of the weights, but each card of it is slower.
        if best is None:
            deepest = max(NODE_CARDS, 2 * parallelism.replica_gpus)
        best = changes
        most_cards = int(prober.changed(best).launch.parallelism.gpus * _WORTH_A_DEEPER_LAYOUT)
        deepest = min(deepest, most_cards // parallelism.dp)
    if best is None:
        return Placement(gpu=gpu.name, total_bytes=gpu.total_bytes, reason=_reason(prober, layout))
    return _placement(prober, best)


def placements_of(
    engine: Engine, case: Case, kinds: Sequence[Cards], card_notes: tuple[str, ...]
) -> Placements:
    found = [place(Prober(engine, replace(case, cards=cards))) for cards in kinds]
    found.sort(key=lambda one: (one.cards is None, one.cards, one.total_bytes))
    verdict: Answer = "fails"
    if found[0].cards:
        verdict = "fits"
    elif engine.unmodelled(case):
        verdict = "unknown"
    noted = replace(case, cards=replace(case.cards, notes=card_notes))
    return Placements(
        verdict=verdict,
        model=case.model.name,
        **releases(engine.name, case.launch.version),
        gpus=found,
        notes=notes_of(engine, noted, None),
    )
