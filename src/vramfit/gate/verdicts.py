"""One launch's verdict, over every side, card and release that its file leaves open."""

import dataclasses
from collections.abc import Mapping, Sequence
from itertools import cycle, dropwhile, groupby

from msgspec import Struct
from msgspec.structs import replace

from vramfit.advice.advise import advise
from vramfit.advice.verdict import judge
from vramfit.discovery.boundary import OutsideRepositoryError
from vramfit.discovery.command import Command
from vramfit.discovery.text import shown
from vramfit.engines.case import Case
from vramfit.engines.registry import engine_named
from vramfit.errors import InputError, UnmodelledHardware, VramfitError
from vramfit.gate.jobs import Job
from vramfit.gate.setting import Undecided, build_invocation, cards_for, options_of, releases_of
from vramfit.library import Library
from vramfit.redaction.messages import format_value
from vramfit.redaction.redactor import Redactor
from vramfit.request import Options, make_case
from vramfit.result import Problem, Verdict, releases

_WORST_FIRST = ("unknown", "fails", "tight", "fits")


class Answer(Struct, frozen=True):
    verdict: Verdict
    case: Case | None = None  # as it would be alone on its cards

    def noted(self, note: str) -> Answer:
        return replace(
            self, verdict=dataclasses.replace(self.verdict, notes=[*self.verdict.notes, note])
        )


def unknown(message: str) -> Answer:
    return Answer(Verdict(verdict="unknown", starts=None, problem=Problem(None, 0, message)))


def devices_of(found: Command, gpus: int) -> Sequence[str]:
    """The host's ids of the cards that its ranks take."""
    return (found.claim.devices or [str(index) for index in range(gpus)])[:gpus]


def beside_others(case: Case, found: Command, held_bytes: Mapping[str, int | None]) -> Case:
    """With what earlier servers hold on each rank's card."""
    held = [held_bytes.get(one, 0) for one in devices_of(found, case.launch.parallelism.gpus)]
    if None in held:
        raise Undecided("It shares a card with an earlier server whose memory is unknown.")
    if not any(held):
        return case
    first, *others = (
        tuple(
            replace(gpu, used_bytes=gpu.used_bytes + (more or 0))
            for gpu, more in zip(cycle(gpus), held)
        )
        for gpus in case.cards.possible
    )
    return replace(case, cards=replace(case.cards, gpus=first, alternatives=tuple(others)))


def _too_small_a_group(found: Command, case: Case) -> Verdict | None:
    """An engine counts the cards of one machine. Only the file says how many machines there are."""
    claim, needed = found.claim, case.launch.parallelism.replica_gpus
    if not (claim.nodes and claim.per_node) or (cards := claim.nodes * claim.per_node) >= needed:
        return None
    return Verdict(
        verdict="fails",
        starts=False,
        problem=Problem("config", 0, f"The launch needs {needed} GPUs, and its group has {cards}."),
        model=case.model.name,
        **releases(engine_named(found.engine).name, case.launch.version),
    )


class Checker:
    def __init__(self, job: Job, given: Options, library: Library) -> None:
        self._job, self._given, self._library = job, given, library
        self.redactor = Redactor()  # of the last launch that was checked
        self.held_bytes: Mapping[str, int | None] = {}  # on each card, and None where unknown

    def _case(self, found: Command, kind: str | None, release: str | None) -> Case:
        engine = engine_named(found.engine)
        invocation = build_invocation(self._job, found)
        self.redactor = invocation.redactor
        with invocation.redact_errors(*map(shown, self._job.settings.values())):
            version = engine.release(release)
            if gap := engine.deciding_gap(found, version):
                raise Undecided(gap.describe())
            if found.stops_at:
                raise Undecided(
                    f"The script exits on line {found.stops_at}, before this launch: a variable "
                    "or an argument that it needs may be missing."
                )
            options = options_of(self._job, found, kind, self._given)
            launch = engine.parse(invocation, version)
            cards = cards_for(found.claim, options, launch)
            library = self._library.moved_to(found.place)
            return make_case(launch, cards, options, library)

    def _on_one_release(
        self, found: Command, kind: str | None, release: str | None, advises: bool = True
    ) -> Answer:
        try:
            alone = self._case(found, kind, release)
            case = beside_others(alone, found, self.held_bytes)
        except (Undecided, UnmodelledHardware, OutsideRepositoryError) as open_question:
            return unknown(str(open_question))
        engine = engine_named(found.engine)
        if refusal := _too_small_a_group(found, case):
            return Answer(refusal)
        if advises:
            return Answer(advise(engine, case), alone)
        return Answer(judge(engine, case)[0], alone)

    def _on_each_release(
        self, found: Command, kind: str | None, candidates: Sequence[str | None]
    ) -> Answer:
        verdicts: list[tuple[str | None, str]] = []
        for release in candidates:
            try:
                answer = self._on_one_release(found, kind, release, advises=False)
            except InputError:  # this release does not take the flags
                continue
            verdicts.append((release, answer.verdict.verdict))
        # The image is no older than the first release that knows the model.
        known = list(dropwhile(lambda pair: pair[1] == "unknown", verdicts))
        if not known:
            return self._on_one_release(found, kind, (verdicts or [(candidates[-1], "")])[-1][0])
        runs = [
            (verdict, [str(one) for one, _ in run])
            for verdict, run in groupby(known, lambda pair: pair[1])
        ]
        spans = [
            f"{verdict} on {' to '.join(dict.fromkeys((run[0], run[-1])))}" for verdict, run in runs
        ]
        image = format_value(shown(self._job.settings.get("image") or found.image or ""))
        engine = engine_named(found.engine)
        opening = f"The image {image} names no {engine.label} release"
        if len(runs) > 1:
            return unknown(
                f"{opening}, and the verdict is {', '.join(spans)}. Give a release with "
                f"--{engine.name}, or with `{engine.name}` in the gate file."
            )
        return self._on_one_release(found, kind, known[-1][0]).noted(
            f"{opening}: the verdict is {spans[0]}."
        )

    def _on_one_side(self, found: Command) -> Answer:
        if found.fault:
            raise InputError(found.fault)
        if found.unread:
            return unknown(found.unread)
        if vendor := found.claim.vendor:
            return unknown(f"This launch is for {vendor} hardware, which vramfit does not model.")
        try:
            candidates = releases_of(self._job, found, self._given)
        except Undecided as open_question:
            return unknown(str(open_question))
        answers = []
        for kind in found.claim.kinds or [None]:  # the scheduler may pick any of them
            if len(candidates) > 1:
                answers.append(self._on_each_release(found, kind, candidates))
            else:
                answers.append(self._on_one_release(found, kind, candidates[0]))
        return min(answers, key=lambda answer: _WORST_FIRST.index(answer.verdict.verdict))

    def answer(self, found: Command) -> Answer:
        if not found.sides:
            return self._on_one_side(found)
        outcomes: dict[str, Answer | VramfitError] = {}
        for side in (found, *found.sides):
            try:
                answer = self._on_one_side(side)
                outcomes.setdefault(answer.verdict.verdict, answer)
            except VramfitError as error:
                outcomes.setdefault("an error", error)
        first = outcomes.get("unknown") or next(iter(outcomes.values()))
        if len(outcomes) > 1 and "unknown" not in outcomes:
            return unknown(
                f"The branch on line {found.fork_line} cannot be decided, and its sides give "
                f"{' and '.join(outcomes)}. Supply what it tests, or what it sets, with --var."
            )
        if isinstance(first, VramfitError):
            raise first
        return first
