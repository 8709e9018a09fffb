"""All that the rest of vramfit may ask of an engine."""

from collections.abc import Mapping, Sequence
from typing import IO, Any, Literal, Protocol, TypeVar

from vramfit.discovery.command import Command, Recogniser
from vramfit.discovery.text import Gap, Text
from vramfit.engines.case import CaseOf, Invocation, Launch
from vramfit.engines.change import Change, Changes, Ladder
from vramfit.engines.outcome import Refusal, Startup, Unmodelled
from vramfit.memory.layout import Parallelism
from vramfit.memory.ranges import Scenario
from vramfit.redaction.redactor import Redactor
from vramfit.result import EngineName, Observed, Problem, Rank, Settings, SglangSettings
from vramfit.version import Version

LaunchT = TypeVar("LaunchT", bound=Launch)
StartupT = TypeVar("StartupT", bound=Startup)
LaunchT_contra = TypeVar("LaunchT_contra", bound=Launch, contravariant=True)
StartupT_contra = TypeVar("StartupT_contra", bound=Startup, contravariant=True)


class Levers(Protocol[LaunchT_contra, StartupT_contra]):
    """The engine's flags for each thing that a fix can change."""

    def length_change(self, before: int | None, after: int, is_stated: bool = False) -> Change: ...

    def seqs_change(self, seqs: int) -> Change: ...

    def layout_change(self, before: Parallelism, after: Parallelism) -> Change: ...

    def replicas_change(self, before: Parallelism, replicas: int) -> Change: ...

    def share_change(self, share: float) -> Change:
        """The share of each card that the engine takes."""

    def takes_share(self, startup: StartupT_contra) -> bool:
        """Whether the cache's size follows from that share."""

    def may_raise_share(self, startup: StartupT_contra) -> bool: ...

    def context_splits(self, startup: StartupT_contra) -> list[Changes]:
        """Ways to divide each request's cache among the ranks, from the fewest to the most."""

    def balanced_stages(self, startup: StartupT_contra) -> Changes:
        """The pipeline split that suits the cards, if that is not the launch's own."""

    def even_stages(self, case: CaseOf[LaunchT_contra], stages: int) -> Changes:
        """To replace a split of the launch's own, when the number of stages changes."""

    def for_the_job(self, startup: StartupT_contra) -> Changes:
        """Raise the limits that keep a server below its job, whatever its memory."""

    def refusal_advice(self, case: CaseOf[LaunchT_contra], refusal: Refusal) -> list[str]: ...

    def offload_change(self, startup: StartupT_contra, gibibytes: int) -> Change: ...

    def offloadable_bytes(self, startup: StartupT_contra) -> int: ...

    def repairs(self, case: CaseOf[LaunchT_contra], refusal: Refusal) -> list[Change]:
        """What may get a launch past this refusal, other layouts aside."""

    def ladders(self, startup: StartupT_contra, loading_only: bool = False) -> list[Ladder]: ...

    def largest_cache(self, startup: StartupT_contra) -> Changes:
        """The share of the card that gives the largest cache, if that is not the launch's own."""

    def lighter_defaults(self, startup: StartupT_contra) -> Changes:
        """For a launch that fails only through a default that nobody asked for."""

    def unused(self, startup: StartupT_contra, worth_share: float) -> list[Change]:
        """What might enlarge a cache that is large enough by this share."""


class Observation(Protocol[LaunchT]):
    """What a log shows of its last startup."""

    @property
    def version(self) -> str | None: ...

    @property
    def gpu_name(self) -> str | None:
        """Text that begins with the card's name."""

    @property
    def total_bytes(self) -> int | None: ...

    @property
    def commands(self) -> Sequence[str]:
        """Lines that may be the launch, as its writer pasted it, the likeliest first."""

    @property
    def has_all_flags(self) -> bool: ...

    @property
    def is_memory_failure(self) -> bool: ...

    @property
    def comes_from_engine(self) -> bool: ...

    @property
    def other_platform(self) -> str | None:
        """What it ran on, if that is not modelled."""

    @property
    def compile_cache(self) -> Literal["warm", "cold"] | None: ...

    def release(self, version: str | None) -> tuple[Version, str | None]:
        """The release that stands for this version, and a note if they differ."""

    def usable_flags(self, version: str | None, case: CaseOf[LaunchT]) -> frozenset[str] | None:
        """The flags that a fix may use, if the version is too old or too unsure for all."""

    def notes(self, flags: Sequence[str]) -> list[str]: ...

    def model_and_flags(
        self, release: Version, pasted: Sequence[str], given: Sequence[str]
    ) -> tuple[str | None, list[str]]:
        """The launch's flags that touch memory: `given` over the log's, and those over `pasted`."""

    def figures(self, release: Version, flags: Sequence[str]) -> Observed: ...

    def cause(self, observed: Observed, predicted: Problem | None) -> str:
        """With the logged figures, and what the prediction adds to them."""

    def corrections(self, observed: Observed, flags: Sequence[str]) -> list[str]:
        """The usual advice that does not apply to this failure."""

    def completed(
        self, case: CaseOf[LaunchT], observed: Observed, has_all_flags: bool
    ) -> CaseOf[LaunchT]:
        """The case with what the figures imply of its setting, such as other processes."""

    def anchored(self, case: CaseOf[LaunchT], observed: Observed) -> CaseOf[LaunchT]:
        """The case bent to the logged figures."""


class EngineOf(Recogniser, Protocol[LaunchT, StartupT]):
    @property
    def levers(self) -> Levers[LaunchT, StartupT]: ...

    @property
    def name(self) -> EngineName: ...

    @property
    def label(self) -> str: ...

    # Words
    def known_releases(self) -> Sequence[str]:
        """One of each series, from the oldest."""

    def naming_words(self, words: Sequence[Text]) -> tuple[Text, ...]:
        """Of a launch's words, those that say which checkpoints it loads."""

    def release(self, text: str | None) -> Version:
        """The release named, else the installed one, else the newest."""

    def image_release(self, image: str) -> str | None: ...

    def invocation(self, words: Sequence[str], env: Mapping[str, str]) -> Invocation:
        """A whole command, or the flags that a user gave vramfit."""

    def deciding_gap(self, command: Command, release: Version) -> Gap | None:
        """The first gap that could change the verdict. A port or a key cannot."""

    def parse(self, invocation: Invocation, release: Version) -> LaunchT: ...

    def extend(self, launch: LaunchT, changes: Changes) -> LaunchT: ...

    def without_offload(self, launch: LaunchT) -> LaunchT: ...

    def command(self, launch: LaunchT, changes: Changes) -> str:
        """The changed launch, to paste into a shell."""

    def redact_args(self, args: Sequence[str], release: Version, redactor: Redactor) -> list[str]:
        """Return the flags in `args`, with placeholders for values that are not safe to print."""

    # Startup
    def unmodelled(self, case: CaseOf[LaunchT]) -> list[str]:
        """What could move the verdict, and is not modelled."""

    def start(self, case: CaseOf[LaunchT]) -> StartupT | Refusal | Unmodelled:
        """A launch with unmodelled parts gets an answer only if it fails whatever they do."""

    def cause(self, startup: StartupT, scenario: Scenario) -> str: ...

    def settings(self, startup: StartupT) -> Settings | SglangSettings: ...

    def ranks(self, startup: StartupT) -> list[Rank]: ...

    def notes(self, case: CaseOf[LaunchT], startup: StartupT | None) -> list[str]: ...

    # Logs
    def observe(self, log: IO[bytes]) -> Observation[LaunchT]: ...


Engine = EngineOf[Any, Any]
