"""Read files of any kind into jobs: launches with the options to check them under."""

import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vramfit.checkpoint.snapshot import DEFAULT_FOLDER
from vramfit.discovery.boundary import OutsideRepositoryError, RepositoryBoundary, find_boundary
from vramfit.discovery.command import Command, Search
from vramfit.discovery.envfiles import interpolate
from vramfit.discovery.launch_files import YAML_ENDINGS, files_under, text_launches
from vramfit.discovery.place import Place
from vramfit.discovery.shell.reader import read_script
from vramfit.discovery.text import Text, shown
from vramfit.discovery.yaml_kinds import kind_of, yaml_launches
from vramfit.engines.registry import EVERY_ENGINE
from vramfit.errors import InputError, VramfitError
from vramfit.files import Name, find_work_tree, read_text
from vramfit.gate import matrix
from vramfit.yamlfile import Documents, load_documents

_STREAM_DIRECTORIES = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))
_RELEASES = {"vllm", "sglang"}
_SETTINGS = (
    "gpu", "gpu_total", "gpu_used", "gpu_count", "vllm", "sglang",
    "image", "min_concurrency",
    "min_kv_tokens", "request_len", "expect",
)  # fmt: skip


class NoLaunch(InputError):
    """A file was read, and starts nothing."""


class Job(Struct, frozen=True, kw_only=True):
    """`found` is an error where a file could not be read."""

    file: str
    line: int
    found: Command | VramfitError
    name: str | None = None
    row: tuple[str, ...] = ()  # the variables that the matrix gives
    row_number: int = 1
    settings: Mapping[str, Text] = {}
    default_releases: Mapping[str, Text] = {}  # by engine
    variables: Mapping[str, str] = {}
    aliases: Mapping[str, str] = {}
    snapshots: Path = Path(DEFAULT_FOLDER)
    boundary: RepositoryBoundary


def _is_gate_file(content: str | Documents, path: Path) -> bool:
    if isinstance(content, str) or len(content) != 1:
        return False
    keys = set(content[0]) if isinstance(content[0], dict) else set()
    return path.stem == "vramfit" or "launches" in keys or keys - {"version"} == {"defaults"}


def _from_folder(folder: Path, target: str) -> str:
    """An alias may name a Hub id, or a path that starts at the gate file."""
    path = folder / target
    return os.path.abspath(path) if os.path.exists(path) else target


def _template_launches(text: str) -> list[Command]:
    reason = "This file is a template: gate what it renders, or its values."
    for number, line in enumerate(text.splitlines(), 1):
        if EVERY_ENGINE.is_mentioned(line) or EVERY_ENGINE.is_mentioned(f"vllm {line.strip(' -')}"):
            return [Command(line=number, unread=reason)]
    return []


class Reader:
    """Gives the jobs of each file together. A file is parsed once, however many rows name it."""

    def __init__(self, supplied: Mapping[str, str], aliases: Mapping[str, str]) -> None:
        self._supplied = supplied
        self._aliases = aliases
        self._contents: dict[Path, str | Documents] = {}
        # Named by the user and not in a git work tree, as a generated gate file is.
        self._standalone_files: set[Path] = set()

    def _create_search(self, path: Path) -> Search:
        """Return the search for a file or directory that the user names.

        The user's own aliases may name files anywhere. Those of a gate file may not.
        """
        if path.parent in _STREAM_DIRECTORIES:  # such as /dev/stdin, or bash's <(command)
            boundary = find_boundary(Path(), self._aliases.values())
            stream = Path(os.path.realpath(path))
            boundary = replace(boundary, allowed_files=boundary.allowed_files | {stream})
        else:
            directory = path if os.path.isdir(path) else path.parent
            boundary = find_boundary(directory, self._aliases.values())
        return Search(EVERY_ENGINE, self._supplied, aliases=self._aliases, boundary=boundary)

    def _content(self, path: Path, search: Search) -> str | Documents:
        search.boundary.require_inside(path)
        if path not in self._contents:
            self._contents[path] = text = read_text(path)
            if path.suffix.lower() in YAML_ENDINGS:
                try:
                    self._contents[path] = load_documents(path)
                except InputError:
                    if "{{" not in text or path.stem == "vramfit" or "\nlaunches:" in f"\n{text}":
                        del self._contents[path]
                        raise
        return self._contents[path]

    def _launches(self, path: Path, search: Search, base: Path) -> list[Command]:
        content = self._content(path, search)
        place = Place(tuple(dict.fromkeys((path.parent, base))))
        try:
            if isinstance(content, Documents):
                found = yaml_launches(content, path, search, place)
            elif path.suffix.lower() in YAML_ENDINGS:
                found = _template_launches(content)
            else:
                found = text_launches(content, path, search, place)
        except OutsideRepositoryError as error:
            return [Command(line=1, unread=str(error))]
        except InputError as error:
            line = error.line if error.file in (None, path) else None
            raise InputError(f"{path}: {error.message}", error.tip, line=line) from None
        if found:
            return found
        kind = f" is {kind_of(content)}, and" if isinstance(content, Documents) and content else ""
        raise NoLaunch(
            f"{path}{kind} holds no vLLM or SGLang launch.", "docs/gate.md lists the formats."
        )

    def _entry_jobs(
        self, job: Job, entry: Any, raw: Any, search: Search, folder: Path
    ) -> list[Job]:
        try:
            if entry.script is not None:
                script = folder / shown(interpolate(entry.script, search.supplied, 0))
                if Path(job.file) in self._standalone_files:
                    search = replace(search, boundary=search.boundary.include_work_tree(script))
                launches = self._launches(script, search, folder)
                job = replace(job, file=str(script), boundary=search.boundary)
            else:
                context = Command(line=getattr(raw["command"], "line", 1), place=Place((folder,)))
                launches = read_script(entry.command, search, context)
        except VramfitError as error:
            return [replace(job, found=error)]
        return [replace(job, line=found.line, found=found) for found in launches] or [job]

    def _gate_jobs(self, documents: Documents, path: Path, search: Search) -> Iterator[list[Job]]:
        from vramfit.gate.file import validate

        documents.check_keys(path)
        gate, folder = validate(documents[0], path), path.parent
        defaults = gate.defaults
        shared_rows = matrix.rows_of(defaults.matrix, folder, search.boundary)
        own_rows = [
            matrix.rows_of(entry.matrix, folder, search.boundary) for entry in gate.launches
        ]
        matrix.check_size(sum(matrix.launch_count(shared_rows, rows) for rows in own_rows), path)
        shared = defaults.model_dump(include=set(_SETTINGS) - _RELEASES, exclude_none=True)
        releases = defaults.model_dump(include=_RELEASES, exclude_none=True)
        empty = InputError(
            "The command holds no vLLM or SGLang launch.", "Begin it with `vllm serve`."
        )
        for entry, rows, raw in zip(gate.launches, own_rows, documents[0]["launches"], strict=True):
            settings = shared | entry.model_dump(include=set(_SETTINGS), exclude_none=True)
            args = defaults.args if entry.args is None else entry.args
            for row_number, row in enumerate(matrix.combinations(shared_rows, rows), 1):
                variables = {**defaults.vars, **entry.vars, **row, **search.supplied}
                filled = partial(interpolate, variables=variables, line=raw.line)
                aliases = {
                    shown(filled(name)): _from_folder(folder, shown(filled(target)))
                    for name, target in (defaults.aliases | entry.aliases).items()
                }
                aliases |= search.aliases
                job = Job(
                    file=str(path),
                    line=raw.line,
                    found=empty,
                    name=entry.name,
                    row=tuple(row),
                    row_number=row_number,
                    settings={key: filled(text) for key, text in settings.items()},
                    default_releases={name: filled(text) for name, text in releases.items()},
                    variables=variables,
                    aliases=aliases,
                    snapshots=folder / gate.snapshots,
                    boundary=search.boundary,
                )
                arguments = None if args is None else tuple(map(filled, args))
                row_search = Search(EVERY_ENGINE, variables, arguments, aliases, search.boundary)
                yield self._entry_jobs(job, entry, raw, row_search, folder)

    def _file_jobs(self, path: Path, search: Search) -> Iterator[list[Job]]:
        try:
            content = self._content(path, search)
            if isinstance(content, Documents) and _is_gate_file(content, path):
                yield from self._gate_jobs(content, path, search)
                return
            yield [
                Job(
                    file=str(path),
                    line=found.line,
                    found=found,
                    variables=search.supplied,
                    aliases=search.aliases,
                    boundary=search.boundary,
                )
                for found in self._launches(path, search, Path())
            ]
        except VramfitError as error:
            line = error.line if error.file in (None, path) else None
            yield [Job(file=str(path), line=line or 1, found=error, boundary=search.boundary)]

    def _folder_jobs(self, folder: Path, search: Search) -> list[list[Job]]:
        """A file that a gate file names is checked as that says, and not again."""
        groups: list[list[Job]] = []
        named: set[str] = set()
        for path in sorted(
            files_under(folder, EVERY_ENGINE), key=lambda one: one.stem != "vramfit"
        ):
            if os.path.realpath(path) in named:
                continue
            for jobs in self._file_jobs(path, search):
                named.update(os.path.realpath(job.file) for job in jobs)
                is_idle = isinstance(jobs[0].found, NoLaunch) or (
                    isinstance(jobs[0].found, InputError)
                    and not EVERY_ENGINE.is_mentioned(read_text(path))
                    and "compose" not in path.stem
                )
                if path.stem == "vramfit" or not is_idle:
                    groups.append(jobs)
        empty = InputError(f"No file under {folder} holds a launch.")
        return groups or [[Job(file=str(folder), line=1, found=empty, boundary=search.boundary)]]

    def groups(self, files: Sequence[Name]) -> Iterator[list[Job]]:
        """Each group is one run of one file, whose servers may share cards."""
        default = "vramfit.yml" if Path("vramfit.yml").exists() else "vramfit.yaml"
        for file in [files] if isinstance(files, str | os.PathLike) else files or [default]:
            path = Path(file)
            if files and not find_work_tree(path.parent):
                self._standalone_files.add(path)
            if os.path.isdir(path):
                yield from self._folder_jobs(path, self._create_search(path))
            else:
                yield from self._file_jobs(path, self._create_search(path))
