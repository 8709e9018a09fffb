"""Start a case again with some flags changed."""

from msgspec.structs import replace

from vramfit.advice.verdict import alternatives
from vramfit.engines.case import Anchor, Case
from vramfit.engines.change import Changes, args_of
from vramfit.engines.outcome import Outcome, Refusal, Startup, Topic, Unmodelled
from vramfit.engines.seam import Engine
from vramfit.errors import InputError


class Prober:
    def __init__(self, engine: Engine, case: Case, unchanged: Outcome | None = None) -> None:
        self.engine = engine
        self.levers = engine.levers
        self.case = case
        self._outcomes: dict[Changes, Outcome] = {(): unchanged} if unchanged else {}

    def on(self, case: Case) -> Prober:
        return Prober(self.engine, case)

    def changed(self, changes: Changes) -> Case:
        case = self.case
        launch, anchor = self.engine.extend(case.launch, changes), case.anchor
        if launch.parallelism.gpus != case.launch.parallelism.gpus:
            # A log's good news may not carry over to other cards.
            resident_bytes = tuple(max(size, 0) for size in anchor.resident_bytes)
            anchor = Anchor(
                max(anchor.weights_bytes, 0), resident_bytes, kv_share=max(anchor.kv_share, 1)
            )
        draft = case.draft if launch.speculates else None
        return replace(case, launch=launch, draft=draft, anchor=anchor)

    def get_redacted_args(self, changes: Changes) -> list[str]:
        """Return the flags of `changes`. A JSON flag among them repeats the user's members."""
        launch = self.case.launch
        return self.engine.redact_args(args_of(changes), launch.version, launch.redactor)

    def adds_gpus(self, changes: Changes) -> bool:
        return self.changed(changes).launch.parallelism.gpus > self.case.launch.parallelism.gpus

    def needs_more_cards(self, changes: Changes) -> bool:
        """Than the user is known to have."""
        return self.case.cards.limit is None and self.adds_gpus(changes)

    def _is_usable(self, changes: Changes) -> bool:
        usable = self.case.usable_flags
        if usable is None:
            return True
        return usable.issuperset(word for word in args_of(changes) if word.startswith("--"))

    def outcome(self, changes: Changes) -> Outcome:
        if not self._is_usable(changes):
            return Refusal(Topic.OTHER, "The release may lack this flag.")
        if changes not in self._outcomes:
            try:
                self._outcomes[changes] = self.engine.start(self.changed(changes))
            except InputError as error:  # such as a flag that this release lacks
                self._outcomes[changes] = Refusal(Topic.OTHER, error.message)
        return self._outcomes[changes]

    def startup(self, changes: Changes) -> Startup | None:
        outcome = self.outcome(changes)
        return None if isinstance(outcome, Refusal | Unmodelled) else outcome

    def fits(self, changes: Changes) -> bool:
        startup = self.startup(changes)
        if startup is None or not startup.fits:
            return False
        return all(self.on(other).fits(()) for other in alternatives(startup.case))
