"""Everything that a verdict depends on, in terms that any engine shares."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Protocol, Self

from msgspec import Struct, field

from vramfit.checkpoint.record import Json
from vramfit.discovery.command import Command
from vramfit.discovery.place import HERE, Place
from vramfit.discovery.text import Gap, Text, pieces_of
from vramfit.errors import VramfitError
from vramfit.hardware.gpu import Cards
from vramfit.memory.layout import Parallelism
from vramfit.model.dtypes import Scheme
from vramfit.model.record import Model
from vramfit.redaction.redactor import Redactor
from vramfit.result import Capacity, Phase
from vramfit.version import Version


class Invocation(Struct, frozen=True):
    """The server's own words, all of them known."""

    words: tuple[str, ...]
    env: Mapping[str, str]
    place: Place = HERE
    own_env: Mapping[str, str] = {}  # the part of `env` that the launch itself sets
    redactor: Redactor = field(default_factory=Redactor)
    in_process: bool = False  # the engine is a library, with that entry point's defaults

    @classmethod
    def from_command(cls, command: Command) -> Self:
        """Write each value that is not known as a reference, which a fix prints as a placeholder.

        The caller must check that none of those values can change the verdict.
        """
        redactor = Redactor()
        first_gaps: dict[str, Gap] = {}

        def format_piece(piece: str | Gap) -> str:
            if isinstance(piece, str):
                return piece
            if piece.is_variable and piece.is_same_value(first_gaps.setdefault(piece.name, piece)):
                return redactor.add_unresolved_variable(piece.name)
            return redactor.add_unresolved_expression()

        def format_text(text: Text) -> str:
            return "".join(map(format_piece, pieces_of(text)))

        env = {name: format_text(value) for name, value in command.env.items()}
        words = tuple(map(format_text, command.words))
        return cls(words, env, command.place, env, redactor, command.in_process)

    @contextmanager
    def redact_errors(self, *other_values: str) -> Iterator[None]:
        """Redact the errors of any work that may quote the launch or `other_values`."""
        self.redactor.add_variables(self.env, is_ambient=True)
        self.redactor.add_variables(self.own_env)
        try:
            yield
        except VramfitError as error:
            redact = partial(
                self.redactor.redact_message, quoted_values=(*self.words, *other_values)
            )
            raise error.reworded(redact) from None


class Source(Struct, frozen=True, kw_only=True):
    """A checkpoint that a launch loads."""

    name: str
    revision: str | None = None
    token: str | None = None
    overrides: Json | None = None
    reads_target: bool = False  # a draft that may take the target's hidden states


class Launch(Protocol):
    """An engine's typed flags."""

    @property
    def version(self) -> Version: ...

    @property
    def model(self) -> str: ...

    @property
    def redactor(self) -> Redactor: ...

    @property
    def variables(self) -> Mapping[str, str]:
        """Those of its environment that can change the verdict."""

    @property
    def target_source(self) -> Source: ...

    @property
    def draft_source(self) -> Source | None: ...

    @property
    def parallelism(self) -> Parallelism: ...

    @property
    def device_ids(self) -> str | None:
        """The launch's own choice among the visible cards."""

    @property
    def max_model_len(self) -> int | None: ...

    @property
    def names_layout(self) -> bool: ...

    @property
    def speculates(self) -> bool: ...

    @property
    def offloads(self) -> bool: ...

    @property
    def quantization(self) -> str | None: ...


class Needs(Struct, frozen=True):
    """What the job asks of a server that starts, over all its replicas."""

    concurrency: float = 0
    kv_tokens: int = 0
    request_tokens: int | None = None  # of a typical request; else the longest is meant

    def are_met_by(self, capacity: Capacity, length: int) -> bool:
        if (self.request_tokens or 0) > length or capacity.requests < self.concurrency:
            return False
        return capacity.tokens is None or capacity.tokens >= self.kv_tokens


class Anchor(Struct, frozen=True):
    """How far a real launch was from the prediction. The tuples have an entry for each scenario."""

    weights_bytes: int = 0
    resident_bytes: tuple[int, ...] = (0, 0, 0)
    phase: Phase | None = None
    peak_bytes: tuple[int, ...] = (0, 0, 0)
    kv_share: float = 1  # a logged request's need, over the predicted one
    most_seqs: int | None = None  # a limit that the engine's own error named


class CaseOf[LaunchT: Launch](Struct, frozen=True, kw_only=True):
    launch: LaunchT
    model: Model
    draft: Model | None = None
    cards: Cards
    needs: Needs = Needs()
    assumed_scheme: Scheme | None = None
    anchor: Anchor = Anchor()
    usable_flags: frozenset[str] | None = None  # in a fix, if not all
    notes: tuple[str, ...] = ()


Case = CaseOf[Launch]
