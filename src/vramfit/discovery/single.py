"""The launch inside one typed command."""

from collections.abc import Mapping, Sequence

from vramfit.discovery.boundary import find_boundary
from vramfit.discovery.command import Command, Recogniser, Search
from vramfit.errors import InputError

_CONTAINER_PROGRAMS = {"docker", "podman", "nerdctl", "apptainer", "singularity"}


def launch_in(
    words: Sequence[str],
    engine: Recogniser,
    env: Mapping[str, str] = frozendict(),
    aliases: Mapping[str, str] = frozendict(),
) -> Command | None:
    """The server that a `docker run` line or its kin starts. None for any other command.

    `env` is the caller's, of which the container gets what the line passes on.
    """
    if _CONTAINER_PROGRAMS.isdisjoint(word.rpartition("/")[2] for word in words[:3]):
        return None
    from vramfit.discovery.shell.reader import launches_in

    search = Search(engine, aliases=aliases, boundary=find_boundary(allowed_files=aliases.values()))
    found = launches_in(Command(line=1, words=tuple(words), env=env), search)
    if len(found) != 1 or found[0].sides:
        raise InputError(
            "The container must start exactly one server.", "`vramfit gate` reads longer scripts."
        )
    if problem := found[0].fault or found[0].unread:
        raise InputError(problem)
    return found[0]
