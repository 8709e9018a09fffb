"""What a Dockerfile's last stage runs."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from vramfit.discovery.command import Command, Search
from vramfit.discovery.containers import container_command
from vramfit.discovery.envfiles import environment_of, interpolate
from vramfit.discovery.place import Place
from vramfit.discovery.shell.reader import launches_in
from vramfit.discovery.text import Text, partition, shown, split_words

_INSTRUCTION = re.compile(
    r"^[ \t]*([A-Za-z]+)[ \t]+((?:.*\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*)*.*)", re.MULTILINE
)
_CONTINUATION = re.compile(r"\\[ \t]*\n(?:[ \t]*(?:#.*)?\n)*")
_HERE_DOCUMENT = re.compile(r"""<<-?["']?(\w+)["']?.*\n((?:.*\n)*?)\t*\1$""", re.MULTILINE)


class Image(Struct, frozen=True):
    """`command` has its base image, environment, files and CMD."""

    command: Command
    entrypoint: tuple[Text, ...] | None = None


def _instructions(text: str) -> Iterator[tuple[int, str, str]]:
    text = _HERE_DOCUMENT.sub(lambda match: "\n" * match[0].count("\n"), text)
    for match in _INSTRUCTION.finditer(text):
        line = text.count("\n", 0, match.start()) + 1
        yield line, match[1].upper(), _CONTINUATION.sub("", match[2]).strip()


def _program(rest: str) -> tuple[Text, ...]:
    try:
        words = json.loads(rest)
    except ValueError, RecursionError:
        words = None
    if isinstance(words, list) and all(isinstance(word, str) for word in words):
        return tuple(words)
    return "/bin/sh", "-c", rest


def _copied(place: Place, words: list[str], workdir: str, context: Path) -> Place:
    *sources, target = [word for word in words if not word.startswith("--")] or [""]
    mounts = []
    for source in sources:
        inside = posixpath.join(workdir, target)
        if not (context / source).is_dir() and (target.endswith("/") or target == "."):
            inside = posixpath.join(inside, posixpath.basename(source))
        mounts.append((posixpath.normpath(inside), str((context / source).absolute())))
    return replace(place, mounts=(*mounts, *place.mounts))


def read_image(
    text: str,
    search: Search,
    context: Path,
    build_args: Mapping[str, Text],
    target: str | None = None,
) -> Image:
    stages: dict[str, Image] = {}
    command = Command(line=1, place=Place((context,)))
    entrypoint: tuple[Text, ...] | None = None
    arguments: dict[str, Text] = {}
    stage, workdir = "", "/"
    for line, name, rest in _instructions(text):
        filled = interpolate(rest, {**arguments, **command.env}, line)
        if name == "FROM":
            base, *alias = [w for w in split_words(filled) if not shown(w).startswith("--")] or [""]
            stage = shown(alias[-1]) if alias else ""
            start = Image(Command(line=line, image=base, place=Place((context,))))
            image = stages.get(shown(base), start)
            command, entrypoint = image.command, image.entrypoint
        elif name == "ARG":
            for word in split_words(filled):
                key, has_default, default = partition(word, "=")
                if has_default or shown(key) in build_args:
                    arguments[shown(key)] = build_args.get(shown(key), default)
        elif name == "ENV":
            key, _, value = partition(filled, " ")
            env = (
                environment_of(split_words(filled), {})
                if "=" in shown(key)
                else {shown(key): value}
            )
            command = replace(command, env={**command.env, **env})
        elif name == "RUN" and (release := search.engine.pinned_release(shown(filled))):
            command = replace(command, release=release)
        elif name == "WORKDIR":
            workdir = posixpath.join(workdir, shown(filled))
        elif name in ("COPY", "ADD") and "--from" not in rest:
            place = _copied(command.place, shown(filled).split(), workdir, context)
            command = replace(command, place=place)
        elif name == "CMD":
            command = replace(command, line=line, words=_program(rest))
        elif name == "ENTRYPOINT":
            command, entrypoint = replace(command, line=line), _program(rest)
        stages[stage] = Image(command, entrypoint)
    return stages.get(target or stage, Image(command, entrypoint))


def dockerfile_launches(text: str, search: Search, place: Place) -> list[Command]:
    image = read_image(text, search, place.folders[0], search.supplied)
    if image.entrypoint is None and not image.command.words:
        return []
    command = replace(image.command, env={**image.command.env, **search.supplied})
    return launches_in(container_command(command, image.entrypoint, search.engine), search)
