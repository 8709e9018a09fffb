"""The launches in a Compose file. Mirrors the Compose Specification's merge and interpolation."""

import os
import re
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vramfit.discovery.boundary import OutsideRepositoryError
from vramfit.discovery.claims import count_of, first_cards, narrowed, vendor_in
from vramfit.discovery.command import Claim, Command, Search
from vramfit.discovery.containers import container_command, mounts_of
from vramfit.discovery.dockerfile import Image, read_image
from vramfit.discovery.documents import at, items, line_of, scalar, table
from vramfit.discovery.envfiles import dotenv, environment_of, interpolate
from vramfit.discovery.place import Place
from vramfit.discovery.shell.reader import launches_in
from vramfit.discovery.text import Gap, Reason, Text, first_gap, joined, shown, split_words
from vramfit.errors import InputError
from vramfit.files import read_text
from vramfit.yamlfile import REPLACING_TAGS, load_documents

MAX_DEPTH = 8
OVERRIDE_NAME = re.compile(r"(docker-)?compose\.override\.ya?ml")
_REPLACED = ("command", "entrypoint")


def _as_table(entries: Any) -> dict[str, Any]:
    if isinstance(entries, dict):
        return entries
    pairs = (scalar(entry).partition("=") for entry in items(entries))
    return {name: value if has_value else None for name, has_value, value in pairs}


def _merged(base: Any, override: Any, key: str = "") -> Any:
    if getattr(override, "tag", None) == "!reset":
        return None
    if key in _REPLACED or base is None or getattr(override, "tag", None) in REPLACING_TAGS:
        return override
    if key in ("environment", "args"):
        return {**_as_table(base), **_as_table(override)}
    if isinstance(base, dict) and isinstance(override, dict):
        kept = {name: value for name, value in base.items() if name not in override}
        return kept | {
            name: _merged(base.get(name), value, name) for name, value in override.items()
        }
    if key == "env_file" or isinstance(override, list):
        return items(base) + items(override)
    return override


class _File(Struct, frozen=True):
    services: dict[str, Any]
    folders: tuple[Path, ...]
    variables: Mapping[str, Text]
    line: int | None = None  # of the `include` that leads here

    def text(self, value: Any, line: int = 1) -> Text:
        return interpolate(scalar(value), self.variables, self.line or getattr(value, "line", line))

    def words(self, value: Any, line: int) -> tuple[Text, ...]:
        if isinstance(value, str):
            return tuple(split_words(self.text(value)))
        return tuple(self.text(item, line) for item in items(value))

    def path(self, value: Any) -> Path:
        return Place(self.folders).locate(shown(self.text(value)))


def _load_document(path: Path, search: Search) -> dict[str, Any]:
    documents = load_documents(search.boundary.require_inside(path), unique_keys=True)
    return table(documents[0]) if documents else {}


def _extended(file: _File, name: str, search: Search, depth: int = 0) -> dict[str, Any]:
    if name not in file.services or depth > MAX_DEPTH:
        raise InputError(f"A service extends {name!r}, which is missing or extends itself.")
    service = table(file.services[name])
    if not (extends := service.get("extends")):
        return service
    if other := at(extends, "file"):
        path = file.path(other)
        services = table(_load_document(path, search).get("services"))
        file = replace(file, services=services, folders=(path.parent,))
    base = _extended(file, scalar(at(extends, "service") or extends), search, depth + 1)
    merged: dict[str, Any] = _merged(base, service)
    return merged | {"folders": (*base.get("folders", ()), *file.folders)}


def _claim(file: _File, service: dict[str, Any], env: Mapping[str, Text]) -> Claim | None:
    """None if it does not say that it uses a card."""
    requests = [
        *items(at(service, "deploy", "resources", "reservations", "devices")),
        *items(service.get("gpus")),
    ]
    ids = [file.text(one) for request in requests for one in items(at(request, "device_ids"))]
    counts = [file.text(at(request, "count")) for request in requests if at(request, "count")]
    devices = [
        shown(file.text(one)) for one in items(service.get("devices")) if isinstance(one, str)
    ]
    ids += [one for one in devices if one.startswith("nvidia.com/gpu=")]
    if vendor := vendor_in(devices):
        return Claim(vendor=vendor)
    if ids:
        listed = joined(
            [x.removeprefix("nvidia.com/gpu=") if isinstance(x, str) else x for x in ids], ","
        )
        return narrowed(Claim(), listed)
    if gap := first_gap(*counts):
        return Claim(count_gap=gap)
    if counts and (count := count_of(counts[-1])):
        return first_cards(count)
    if "NVIDIA_VISIBLE_DEVICES" in env:
        return narrowed(Claim(), env["NVIDIA_VISIBLE_DEVICES"])
    return Claim() if requests or service.get("runtime") == "nvidia" else None


def _image(file: _File, service: dict[str, Any], search: Search, line: int) -> Image:
    if build := service.get("build"):
        context = file.path(at(build, "context") or ("." if isinstance(build, dict) else build))
        text = at(build, "dockerfile_inline")
        path = context / shown(file.text(at(build, "dockerfile") or "Dockerfile"))
        if not text and os.path.isfile(path) and not search.boundary.contains(path):
            if search.engine.is_worth_reading(read_text(path)):
                raise OutsideRepositoryError(path)
        elif text or os.path.isfile(path):
            given = _as_table(at(build, "args"))
            args = {name: file.text(value) for name, value in given.items() if value is not None}
            text = shown(file.text(text)) if text else read_text(path)
            return read_image(text, search, context, args, at(build, "target"))
    return Image(Command(line=line, image=file.text(service.get("image") or "") or None))


def _environment(
    file: _File, service: dict[str, Any], search: Search, line: int
) -> tuple[dict[str, Text], Gap | None]:
    env: dict[str, Text] = {}
    missing = None
    for entry in items(service.get("env_file")):
        name = at(entry, "path") or entry
        path = Path(search.aliases.get(shown(file.text(name))) or file.path(name))
        if os.path.isfile(path) and search.boundary.contains(path):
            env |= dotenv(read_text(path), file.variables, line)
        elif os.path.isfile(path) or at(entry, "required") is not False:
            missing = Gap("", Reason.UNREAD, getattr(name, "line", line))
    entries = _as_table(service.get("environment")).items()
    pairs = [
        name if value is None else joined([name, file.text(value, line)], "=")
        for name, value in entries
    ]
    return env | environment_of(pairs, file.variables), missing


def _service(
    file: _File, service: dict[str, Any], search: Search, line: int
) -> tuple[Command, bool]:
    """With whether it says that it uses a card."""
    image = _image(file, service, search, line)
    env, missing = _environment(file, service, search, line)
    claim = _claim(file, service, env)
    volumes = [
        file.text(f"{one.get('source')}:{one.get('target')}" if isinstance(one, dict) else one)
        for one in items(service.get("volumes"))
    ]
    entrypoint, words = image.entrypoint, image.command.words
    if service.get("entrypoint") is not None:
        entrypoint, words = file.words(service["entrypoint"], line), ()
    if service.get("command") is not None:
        words = file.words(service["command"], line)
    command = replace(
        image.command,
        line=line,
        words=words,
        env={**image.command.env, **env},
        open_env=missing,
        claim=claim or Claim(),
        place=Place(file.folders, mounts_of(reversed(volumes)) + image.command.place.mounts),
    )
    return container_command(command, entrypoint, search.engine), claim is not None


def _files(
    document: dict[str, Any], path: Path, search: Search, outer: _File | None, depth: int = 0
) -> Iterator[_File]:
    variables: dict[str, Text] = {**(outer.variables if outer else {}), **search.supplied}
    if os.path.isfile(env := path.parent / ".env"):
        variables = dotenv(read_text(search.boundary.require_inside(env)), variables, 1) | variables
    file = _File(
        table(document.get("services")), (path.parent,), variables, outer.line if outer else None
    )
    for entry in items(document.get("include")):
        if depth > MAX_DEPTH:
            raise InputError(f"{path} includes itself.")
        paths = [file.path(name) for name in items(at(entry, "path") or entry)]
        if not paths:
            raise InputError("An `include` names no file.")
        included: dict[str, Any] = {}
        for one in paths:
            included = _merged(included, _load_document(one, search))
        within = replace(file, line=file.line or line_of(document, "include"))
        for name in items(at(entry, "env_file")):
            env_path = search.boundary.require_inside(file.path(name))
            more = dotenv(read_text(env_path), variables, 1)
            within = replace(within, variables={**more, **within.variables})
        yield from _files(included, paths[0], search, within, depth + 1)
    yield file


def _start_order(services: Mapping[str, Any]) -> list[str]:
    needs = {
        name: [one for one in _as_table(at(service, "depends_on")) if one in services]
        for name, service in services.items()
    }
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError:
        raise InputError("The services depend on each other in a circle.") from None


def compose_launches(
    document: dict[str, Any], path: Path, search: Search, place: Place
) -> list[Command]:
    own = table(document.get("services"))
    if re.fullmatch(r"(docker-)?compose\.ya?ml", path.name):
        overrides = (path.with_name(f"{path.stem}.override.{end}") for end in ("yaml", "yml"))
        if override := next(filter(os.path.isfile, overrides), None):
            document = _merged(document, _load_document(override, search))
    services = {}
    for file in _files(document, path, search, None):
        for name in file.services:
            services[name] = file, _extended(file, name, search)
    found: list[Command] = []
    running: list[tuple[Command, set[str]]] = []
    for number, name in enumerate(_start_order({name: one for name, (_, one) in services.items()})):
        file, service = services[name]
        folders = (*file.folders, *service.get("folders", ()), *place.folders)
        file = replace(file, folders=tuple(dict.fromkeys(folders)))
        line = (
            line_of(own[name], "command", "entrypoint", "image") if name in own else file.line or 1
        )
        command, uses_card = _service(file, service, search, line)
        profiles = set(map(scalar, items(service.get("profiles"))))
        for launch in launches_in(replace(command, site=(number,)), search):
            if uses_card:
                sites = [
                    one.site for one, its in running if not (its and profiles) or its & profiles
                ]
                launch = replace(launch, beside=tuple(dict.fromkeys((*sites, *launch.beside))))
                running.append((launch, profiles))
            found.append(launch)
    return found
