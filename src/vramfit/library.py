"""Find models by name, and read each one once."""

import copy
import json
import os
import re
from collections.abc import Collection, Mapping
from functools import cache
from pathlib import Path

from msgspec.structs import replace

from vramfit.checkpoint.folder import read_folder
from vramfit.checkpoint.reader import CONFIG, SIDE_FILES, Progress
from vramfit.checkpoint.record import LoadedCheckpoint
from vramfit.checkpoint.snapshot import (
    SnapshotIdentity,
    read_identity,
    read_snapshot,
    write_snapshot,
)
from vramfit.checkpoint.snapshot_directory import (
    find_by_host_path,
    find_by_name,
    get_default_path,
    select_output_path,
)
from vramfit.discovery.boundary import RepositoryBoundary
from vramfit.discovery.place import HERE, Place
from vramfit.engines.case import Source
from vramfit.errors import ModelError
from vramfit.model.build import build_model
from vramfit.model.record import Model
from vramfit.redaction.messages import format_value

_HUB_ID = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)


class Library:
    """A name is a folder, a snapshot file, a model saved in `snapshots`, or a Hub id."""

    def __init__(
        self,
        place: Place = HERE,
        snapshots: Path | None = None,
        progress: Progress | None = None,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        self._aliases = aliases or {}
        self._place = place
        self._snapshots = snapshots
        self._progress = progress
        self._ambiguous: Collection[str] = ()
        self._checkpoints: dict[tuple[str, str | None], LoadedCheckpoint | ModelError] = {}
        self._models: dict[tuple[object, ...], Model] = {}
        self._read_identity = cache(read_identity)

    def seen_from(
        self, snapshots: Path | None, aliases: Mapping[str, str], ambiguous: Collection[str] = ()
    ) -> Library:
        """The same models, for another gate file.

        The `ambiguous` names lead to different folders in different launches.
        """
        view = copy.copy(self)
        view._snapshots, view._aliases, view._ambiguous = snapshots, aliases, ambiguous
        return view

    def moved_to(self, place: Place) -> Library:
        """The same models, for a launch whose paths start somewhere else."""
        view = copy.copy(self)
        view._place = place
        return view

    def meant(self, source: Source) -> Source:
        """The model that an alias stands for, by the launch's name for it or the host's."""
        pairs = [*self._place.downloads, *self._aliases.items()]
        if not pairs:
            return source
        aliases = {os.path.normpath(name): model for name, model in pairs}
        for name in (source.name, *map(str, self._place.paths(source.name))):
            if model := aliases.get(os.path.normpath(name)):
                return replace(source, name=model)
        return source

    def _find_snapshot(self, source: Source, directory: Path) -> Path | None:
        paths = self._place.paths(source.name)
        if source.name in self._aliases.values():  # it does not start from the launch's directory
            paths.insert(0, directory.parent / source.name)
        for path in paths:
            host_path = _get_host_path(path, directory)
            snapshot_path = find_by_host_path(
                directory, host_path, source.revision, self._read_identity
            )
            if snapshot_path:
                return snapshot_path
        if source.name in self._ambiguous:
            return None
        return find_by_name(directory, source.name, source.revision, self._read_identity)

    def _path(self, source: Source) -> Path | None:
        if os.path.exists(path := self._place.locate(source.name)):
            return path
        if self._snapshots and os.path.isdir(self._snapshots):
            return self._find_snapshot(source, self._snapshots)
        return None

    def _read(self, source: Source, path: Path | None) -> LoadedCheckpoint:
        name, label = source.name, _format_label(source, path)
        if path and path.is_dir():
            return LoadedCheckpoint(read_folder(path, self._progress))
        if re.search(r"(?i)(\.gguf|gguf:\w+)$", name):
            tip = "Give the original safetensors repository."
            raise ModelError(f"{label} is a GGUF model.", tip)
        if path:
            checkpoint = read_snapshot(path)
            if path == self._place.locate(name):
                return LoadedCheckpoint(checkpoint)
            commit = f" of commit {checkpoint.commit[:12]}" if checkpoint.commit else ""
            note = f"{label} was read from its snapshot{commit}."
            return LoadedCheckpoint(checkpoint, notes=(note,))
        if not _HUB_ID.fullmatch(name) or ".." in name:
            tip = "If it is on another machine, say which model it holds with --alias NAME=MODEL."
            if re.search(r"\s--\w", name):
                tip = "Flags are joined to the model's name. Give each as a separate argument."
            raise ModelError(
                f"There is no folder {label}, and it is not a Hub id such as org/name.", tip
            )
        from vramfit.checkpoint.hub import read_hub

        return read_hub(name, source.revision, source.token, self._progress)

    def _describe_other_snapshot(self, source: Source) -> str:
        """Return a sentence on another model's snapshot that has this model's file name."""
        if not self._snapshots:
            return ""
        path = get_default_path(self._snapshots, source.name, source.revision)
        if source.name in self._ambiguous or not os.path.exists(path):
            return ""
        identity = self._read_identity(path)
        model = format_value(identity.model)
        if identity.is_host_path:
            model = os.path.abspath(self._snapshots.parent / model)
        return (
            f" {path} is not used, since it is the snapshot of {model}. If that is the same model, "
            "name the file with --alias NAME=FILE."
        )

    def _checkpoint(self, source: Source, path: Path | None) -> LoadedCheckpoint:
        key = str(path or source.name), source.revision
        if key not in self._checkpoints:
            try:
                self._checkpoints[key] = self._read(source, path)
            except ModelError as error:
                self._checkpoints[key] = error
        if isinstance(found := self._checkpoints[key], ModelError):
            other_snapshot = "" if path else self._describe_other_snapshot(source)
            raise ModelError(found.message + other_snapshot, found.tip)
        return found

    def _load_for_snapshot(self, source: Source) -> LoadedCheckpoint:
        path = self._path(source)
        if path and self._place.boundary:
            _require_model_files_inside(path, self._place.boundary)
        loaded = self._checkpoint(source, path)
        build_model(source.name, loaded.checkpoint)  # an unusable checkpoint is not worth saving
        return loaded

    def save_to_file(self, source: Source, output_path: Path) -> None:
        write_snapshot(output_path, SnapshotIdentity(source.name), self._load_for_snapshot(source))

    def find_host_path(self, source: Source, directory: Path) -> str | None:
        """Return a local model's path on the host, which two containers cannot confuse."""
        path = self._place.locate(source.name)
        return _get_host_path(path, directory) if os.path.exists(path) else None

    def save_to_directory(self, source: Source, directory: Path, host_path: str | None) -> Path:
        """Save `source` under `host_path`, or else under its name. Return the file written."""
        loaded = self._load_for_snapshot(source)
        identity = SnapshotIdentity(source.name, loaded.checkpoint.commit)
        # An absolute path that the launch itself spells means the same from any directory.
        if host_path and not (host_path == source.name and Path(host_path).is_absolute()):
            identity = replace(identity, model=host_path, is_host_path=True)
        output_path = select_output_path(directory, identity, source.revision)
        write_snapshot(output_path, identity, loaded)
        return output_path

    def model(self, source: Source, target: Model | None = None) -> Model:
        """`target` is given for a draft."""
        source = self.meant(source)
        path = self._path(source)
        reads = target if source.reads_target else None
        overrides = json.dumps(source.overrides) if source.overrides else None
        key = source.name, path, source.revision, overrides, reads
        if key not in self._models:
            loaded = self._checkpoint(source, path)
            self._models[key] = build_model(
                _format_label(source, path),
                loaded.checkpoint,
                source.overrides,
                reads,
                loaded.notes,
            )
        return self._models[key]


def _require_model_files_inside(model_directory: Path, boundary: RepositoryBoundary) -> None:
    """Reject a model in the repository that links to an outside file, which would be saved."""
    if not boundary.contains(model_directory):
        return
    for name in (CONFIG, *SIDE_FILES):
        path = model_directory / name
        is_hub_download = Path(os.path.realpath(path)).match("models--*/blobs/*")
        if not is_hub_download:
            boundary.require_inside(path)


def _format_label(source: Source, path: Path | None) -> str:
    """Return the model's name for reports. A name that leads to no file may be any text."""
    if path:
        return source.name
    return format_value(source.name)


def _get_host_path(path: Path, snapshots: Path) -> str:
    """Return `path` from the parent of `snapshots`, so that it is the same in every checkout."""
    root, whole = Path(os.path.abspath(snapshots.parent)), Path(os.path.abspath(path))
    if path.is_absolute() and not whole.is_relative_to(root):
        return str(whole)
    return os.path.relpath(whole, root)
