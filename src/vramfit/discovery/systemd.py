"""The launches in a systemd unit. Mirrors "Command lines" in systemd.service(5)."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from vramfit.discovery.command import Command, Search
from vramfit.discovery.envfiles import dotenv, environment_of
from vramfit.discovery.place import Place
from vramfit.discovery.shell.reader import launches_in
from vramfit.discovery.text import (
    Gap,
    Partial,
    Reason,
    Text,
    split_line,
    split_words,
    substituted,
    unknown,
)
from vramfit.files import read_text

_SETTING = re.compile(r"^[ \t]*(\w+)[ \t]*=((?:.*\\\n(?:[ \t]*[#;].*\n)*)*.*)", re.MULTILINE)
_REFERENCE = re.compile(r"\$\$|%%|\$\{(\w+)\}|%[a-zA-Z]")


def _settings(text: str) -> Iterator[tuple[int, str, str]]:
    for match in _SETTING.finditer(text):
        value = re.sub(r"\\\n(?:[ \t]*[#;].*\n)*", " ", match[2]).strip()
        yield text.count("\n", 0, match.start()) + 1, match[1], value


def _words(value: str, context: Command) -> Iterator[Text]:
    def variable(name: str) -> Text:
        missing = context.open_env or Gap("", Reason.UNSET, context.line)
        return context.env.get(name, Partial((replace(missing, name=name),)))

    def expand(match: re.Match[str]) -> Text:
        if match[0] in ("$$", "%%"):
            return match[0][0]
        return variable(match[1]) if match[1] else unknown("", Reason.TEMPLATE, context.line)

    for word in split_line(value.lstrip("-+!:")):
        if re.fullmatch(r"\$\w+", word):
            yield from split_words(variable(word[1:]))
        else:
            yield substituted(_REFERENCE, expand, word)


def unit_launches(text: str, search: Search, place: Place) -> Iterator[Command]:
    settings = list(_settings(text))
    env: dict[str, Text] = dict(search.supplied)
    from_files: dict[str, Text] = {}  # these win, wherever they stand
    missing = None
    for line, name, value in settings:
        if name == "Environment":
            env |= environment_of(split_line(value), {})
        elif name == "WorkingDirectory":
            place = replace(place, folders=(*place.paths(value), *place.folders))
        elif name == "EnvironmentFile":
            file = value.removeprefix("-")
            path = Path(search.aliases.get(file) or place.locate(file))
            if os.path.isfile(path) and search.boundary.contains(path):
                from_files |= dotenv(read_text(path), {}, line)
            else:
                missing = Gap("", Reason.UNREAD, line)
    for line, name, value in settings:
        if name == "ExecStart" and value:
            context = Command(line=line, env=env | from_files, open_env=missing, place=place)
            yield from launches_in(replace(context, words=tuple(_words(value, context))), search)
