"""A command that a file would run, and what is needed to look for one."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from vramfit.discovery.boundary import RepositoryBoundary, find_boundary
from vramfit.discovery.place import HERE, Place
from vramfit.discovery.text import Gap, Text

if TYPE_CHECKING:
    from vramfit.discovery.kubernetes import Cluster

Site = tuple[int, ...]  # tells a launch from the others of its file


class Claim(Struct, frozen=True, kw_only=True):
    """The cards that a file asks for."""

    kinds: tuple[str, ...] = ()  # it may get any of these
    per_node: int | None = None
    nodes: int | None = None
    devices: tuple[str, ...] | None = None  # the host's own ids
    mig: str | None = None  # a slice, such as 3g.40gb, and empty for one of unknown size
    vendor: str | None = None  # if it is not NVIDIA
    count_gap: Gap | None = None
    is_scheduled: bool = False  # a scheduler gives it cards of its own


class Command(Struct, frozen=True, kw_only=True):
    """Once it is known to be a launch, `words` are the server's own."""

    line: int
    words: tuple[Text, ...] = ()
    engine: str | None = None  # None is the default one
    env: Mapping[str, Text] = {}
    open_env: Gap | None = None  # why `env` may lack any variable
    image: Text | None = None
    release: str | None = None  # where the file installs the engine itself
    claim: Claim = Claim()
    place: Place = HERE
    name: str | None = None  # where a file names its servers
    in_process: bool = False  # the engine is a library here, with that entry point's defaults
    unread: str | None = None  # why this looks like a launch, and cannot be checked
    fault: str | None = None  # why it cannot start, whatever its flags
    stops_at: int | None = None  # the line on which its script exits first
    sides: tuple[Command, ...] = ()  # the same launch, on the other sides of undecided branches
    fork_line: int = 0  # of the first of those branches
    site: Site = ()
    beside: tuple[Site, ...] = ()  # the servers already running on its machine

    def given_up(self, reason: str) -> Command:
        return replace(self, unread=reason)


class Recogniser(Protocol):
    """How an engine's server is told from other programs."""

    def server_position(self, words: Sequence[str]) -> int | None:
        """Where the server's own words begin in a command, or None if it starts no server."""

    def server_of(self, command: Command, position: int) -> Command | None:
        """The launch in a command that has that position. None if it only asks for help."""

    def image_entrypoint(self, image: str, arguments: Sequence[str]) -> tuple[str, ...]:
        """The words that start the server, if that is what this image does by itself."""

    def is_mentioned(self, text: str) -> bool:
        """Whether this text might hold a launch."""

    def is_named(self, text: str) -> bool:
        """Whether this name of an image, a program or a file might be the engine's."""

    def variable_matters(self, name: str) -> bool:
        """Whether it can change a verdict in any release."""

    def is_worth_reading(self, text: str) -> bool:
        """Whether a file with this text might describe a launch, in any format."""

    def pinned_release(self, text: str) -> str | None:
        """The release that this command installs."""

    def own_launches(self, document: Any, path: Path, cluster: Cluster) -> Iterable[Command] | None:
        """None unless this YAML document is of a kind that only this engine has."""

    def python_launches(self, text: str, place: Place) -> Iterable[Command]: ...


class Search(Struct, frozen=True):
    """What to look for, and what the user gave."""

    engine: Recogniser
    supplied: Mapping[str, str] = {}
    arguments: tuple[Text, ...] | None = None  # a script's
    aliases: Mapping[str, str] = {}
    boundary: RepositoryBoundary = field(default_factory=find_boundary)
