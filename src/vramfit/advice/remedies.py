"""Advice that is not a flag, and what an unused lever is worth."""

from collections.abc import Iterator

from msgspec.structs import replace

from vramfit.advice.fixes import find_changes, on_more_cards
from vramfit.advice.layouts import too_few
from vramfit.advice.probe import Prober
from vramfit.advice.repairs import repaired
from vramfit.advice.search import LENGTH_STEP, length_of, shortened
from vramfit.advice.share import least_utilization
from vramfit.engines.case import Anchor
from vramfit.engines.change import (
    MILD_PENALTY,
    OFFLOAD,
    Changes,
    args_of,
    env_of,
    moves,
    penalty_of,
)
from vramfit.engines.outcome import Refusal, Startup, Topic
from vramfit.hardware.catalog import cards_of, common_cards
from vramfit.memory.ranges import BAD, BEST
from vramfit.model.dtypes import ASSUMED_SCHEMES
from vramfit.units import GIB, gib

_WORTH_MENTIONING = 1.25
_MODEST_CONTEXT = 8192
_NEEDS = {Topic.GPU: "another GPU or checkpoint", Topic.RELEASE: "another release"}


def _format_flags(prober: Prober, changes: Changes) -> str:
    assignments = [f"{name}={value}" for name, value in env_of(changes).items()]
    return " ".join((*assignments, *prober.get_redacted_args(changes)))


def _modest(prober: Prober) -> tuple[Startup, str] | None:
    """The launch as it is if it fits, else with a short context and few sequences."""
    if (startup := prober.startup(())) and startup.fits:
        return startup, ""
    for length in (_MODEST_CONTEXT, _MODEST_CONTEXT // 2):
        changes = prober.levers.length_change(None, length), prober.levers.seqs_change(16)
        if (startup := prober.startup(changes)) and startup.fits:
            return startup, f" with {' '.join(args_of(changes))}"
    return None


def smaller_checkpoint(prober: Prober) -> Iterator[str]:
    case = prober.case
    capability = case.cards.gpus[0].capability
    stored_bits = case.model.scheme.precision.bits if case.model.scheme else 16
    kinds = {}
    if capability >= 89 and stored_bits > 8:
        kinds["fp8"] = "FP8"
    if capability >= 100:
        kinds["nvfp4"] = "NVFP4"
    else:
        kinds["int4"] = "INT4 (AWQ or GPTQ)"
    plain = replace(case, launch=prober.engine.without_offload(case.launch), anchor=Anchor())
    if case.assumed_scheme:
        stored_bits = case.assumed_scheme.precision.bits
        kinds = {
            name: kind
            for name, kind in kinds.items()
            if ASSUMED_SCHEMES[name].precision.bits < stored_bits
        }
    for name, kind in kinds.items():
        if found := _modest(prober.on(replace(plain, assumed_scheme=ASSUMED_SCHEMES[name]))):
            startup, flags = found
            yield (
                f"A checkpoint with every linear layer in {kind} would take about "
                f"{gib(startup.run(BEST).weights_bytes)} a rank, and fit{flags}."
            )
            return


def _larger_card(prober: Prober) -> Iterator[str]:
    case = prober.case
    parallelism = case.launch.parallelism
    now = min(case.cards.gpus[: parallelism.gpus], key=lambda gpu: gpu.total_bytes)
    entries = [one for one in common_cards() if one.gpu.link != "unified"]
    for entry in sorted(entries, key=lambda entry: (entry.gpu.total_bytes, -entry.gpu.capability)):
        gpu, other = entry.gpu, replace(case, cards=cards_of(entry), anchor=Anchor())
        is_better = gpu.total_bytes > 1.1 * now.total_bytes or gpu.capability > now.capability
        if not is_better or gpu.capability < 80 or too_few(other, parallelism.replica_gpus):
            continue
        if found := _modest(prober.on(other)):
            yield (
                f"A larger or newer card would do: it fits on {parallelism.gpus} x "
                f"{gpu.short_name} ({gib(gpu.total_bytes)}){found[1]}."
            )
            return


def _busy_cards(prober: Prober) -> Iterator[str]:
    case = prober.case
    busiest = max(case.cards.gpus[: case.launch.parallelism.gpus], key=lambda gpu: gpu.used_bytes)
    if busiest.used_bytes < GIB / 4 or busiest.link == "unified":
        return
    holders = ", ".join(busiest.holders[:5]) or "see nvidia-smi for their names"
    idle = tuple(replace(gpu, used_bytes=0, holders=()) for gpu in case.cards.gpus)
    outcome = "Freeing it is not enough."
    if prober.on(replace(case, cards=replace(case.cards, gpus=idle))).fits(()):
        outcome = "With the card free, the launch fits as it is."
    yield (
        f"Other processes hold {gib(busiest.used_bytes)} of the {busiest.short_name}: {holders}. "
        f"{outcome}"
    )


def _more_cards(prober: Prober) -> Iterator[str]:
    cards = prober.case.cards
    if cards.limit is None or cards.gpus[0].is_slice or cards.are_unequal(cards.limit):
        return
    unlimited = prober.on(replace(prober.case, cards=replace(cards, limit=None)))
    if more := on_more_cards(unlimited, ()):
        count = prober.changed(more).launch.parallelism.gpus
        yield f"With {count} such cards, it fits with {_format_flags(prober, more)}."


def _without_doubt(prober: Prober) -> Iterator[str]:
    """A fix must hold on whichever cards the launch gets, which may leave none."""
    cards = prober.case.cards
    if not cards.alternatives:
        return
    certain = prober.on(replace(prober.case, cards=replace(cards, alternatives=())))
    if certain.fits(()):
        yield f"{cards.doubt}, no flag helps. Otherwise it fits as it is."
        return
    for changes in find_changes(certain):
        if _adds_no_cards(certain, changes):
            flags = _format_flags(prober, changes)
            yield f"{cards.doubt}, no flag helps. Otherwise it fits with {flags}."
            return


def _shortfall(prober: Prober, startup: Startup, helped: bool) -> str | None:
    if startup.fits:  # only other cards than these are short
        return None
    run = startup.run(BEST) if startup.run(BEST).phase else startup.run(BAD)
    short = "the server stays too small for the job"
    if run.phase:
        short = f"rank {run.rank} is {gib(run.shortfall_bytes)} short"
    if run.phase == "load":
        return (
            f"No utilization, length or CUDA graph flag helps, as those act after loading: {short}."
        )
    if helped:
        return None
    if cramped := shortened(prober, (), LENGTH_STEP):
        length = length_of(prober, cramped)
        return f"It starts with a context of {length:,} tokens, which is too short to offer."
    if not prober.levers.may_raise_share(startup) and least_utilization(prober.engine, prober.case):
        return f"The memory is shared, so a larger part of it is not offered: {short}."
    return f"No flag helps on these GPUs: {short}."


def _adds_no_cards(prober: Prober, changes: Changes) -> bool:
    return not (prober.needs_more_cards(changes) or moves(changes, OFFLOAD))


def offload_advice(prober: Prober, changes: Changes) -> str:
    flags = _format_flags(prober, changes)
    return f"As a last resort, it also starts with {flags}, but decodes far more slowly."


def remedies(prober: Prober, fixes: list[Changes]) -> Iterator[str]:
    yield from _busy_cards(prober)
    helped = any(_adds_no_cards(prober, changes) for changes in fixes)
    if isinstance(refusal := prober.outcome(()), Refusal):
        yield from prober.levers.refusal_advice(prober.case, refusal)
        if helped:
            return
    if any(penalty_of(fix) <= MILD_PENALTY and _adds_no_cards(prober, fix) for fix in fixes):
        return
    if not helped and (if_certain := list(_without_doubt(prober))):
        yield from if_certain
        return
    base = next(repaired(prober), ())
    outcome, startup = prober.outcome(base), prober.startup(base)
    prober = prober.on(prober.changed(base))
    if isinstance(outcome, Refusal):
        needs = _NEEDS.get(outcome.topic, "another GPU, release or setting")
        later_refusal = f" {outcome}" if base else ""
        yield f"No flag helps: this needs {needs}.{later_refusal}"
    elif startup and (shortfall := _shortfall(prober, startup, helped)):
        yield shortfall
    else:
        return
    yield from smaller_checkpoint(prober)
    yield from _larger_card(prober)
    if not helped:
        yield from _more_cards(prober)


def unused_levers(prober: Prober) -> Iterator[str]:
    """For a launch that fits: the flags that would enlarge its KV cache by a quarter or more."""
    startup = prober.startup(())
    if not startup or not (now := startup.run(BEST)).concurrency:
        return
    for option in prober.levers.unused(startup, _WORTH_MENTIONING - 1):
        if not (other := prober.startup((option,))):
            continue
        then = other.run(BEST)
        gain = then.concurrency * then.length / now.concurrency / now.length
        if gain >= _WORTH_MENTIONING and other.fits:
            flags = " ".join(prober.get_redacted_args((option,)))
            yield f"{flags} would give {gain:.1f}x the KV tokens ({option.cost})."
