"""A checkpoint as a small file to commit. docs/gate.md describes the format."""

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from vramfit.checkpoint.cache import get_cache_directory
from vramfit.checkpoint.reader import CONFIG, MAX_CONFIG_BYTES
from vramfit.checkpoint.record import Checkpoint, LoadedCheckpoint, Origin
from vramfit.errors import InputError, ModelError
from vramfit.files import find_work_tree, read_bytes, write_atomically

FORMAT_VERSION = 1
DEFAULT_FOLDER = "vramfit-snapshots"
_MARKER = "vramfit_snapshot"


class SnapshotIdentity(msgspec.Struct, frozen=True):
    """The members that say which model a snapshot is of."""

    model: str = ""
    commit: str | None = None
    # Whether `model` is a host path, absolute or relative to the snapshots directory's parent.
    is_host_path: bool = False

    @property
    def is_from_hub(self) -> bool:
        return self.commit is not None and not self.is_host_path


def _read_document(path: Path) -> dict[str, object]:
    try:
        document = json.loads(read_bytes(path, MAX_CONFIG_BYTES, ModelError))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not a snapshot: it is not valid JSON ({error}).") from None
    if not isinstance(document, dict) or _MARKER not in document:
        raise ModelError(
            f"{path} is a file, but not a vramfit snapshot.", "Give the model's folder."
        )
    return document


def _read_record[RecordT](path: Path, record_type: type[RecordT]) -> RecordT:
    document = _read_document(path)
    if document[_MARKER] != FORMAT_VERSION:
        raise ModelError(
            f"{path} is a snapshot of format {document[_MARKER]!r}, and this vramfit reads format "
            f"{FORMAT_VERSION}.",
            "Upgrade vramfit.",
        )
    try:
        return msgspec.convert(document, record_type)
    except msgspec.ValidationError as error:
        raise ModelError(f"The snapshot {path} is damaged: {error}.", "Take it again.") from None


def read_identity(path: Path) -> SnapshotIdentity:
    return _read_record(path, SnapshotIdentity)


def read_snapshot(path: Path) -> Checkpoint:
    checkpoint = _read_record(path, Checkpoint)
    if CONFIG not in checkpoint.files:
        raise ModelError(f"The snapshot {path} is damaged: it has no {CONFIG}.", "Take it again.")
    return checkpoint


def _check_replaceable(path: Path, loaded: LoadedCheckpoint) -> None:
    if not os.path.exists(path) or (path.is_file() and not path.stat().st_size):
        return
    try:
        document = _read_document(path) if path.is_file() else {}
    except ModelError:
        document = {}
    if document.get(_MARKER) != FORMAT_VERSION or not {"files", "tensors"} <= document.keys():
        raise InputError(
            f"{path} exists and is no snapshot that this vramfit reads, so it was left as it is.",
            "Delete it first, or name another file.",
        )
    if document["tensors"] and not loaded.checkpoint.tensors:
        raise ModelError(
            f"{path} has the model's tensors, and no headers can be read now, so it was left as "
            "it is.",
            "Take it from the Hub or a whole download, or delete it first.",
        )
    if loaded.origin is Origin.CACHE_AFTER_HUB_ERROR:
        raise ModelError(
            f"The Hub is unreachable, and its local cache may be older than {path}, so that file "
            "was left as it is.",
            "Try again later.",
        )
    is_other_commit = document.get("commit") not in (None, loaded.checkpoint.commit)
    if loaded.origin is Origin.OFFLINE_CACHE and is_other_commit:
        raise ModelError(
            f"HF_HUB_OFFLINE is set, and the Hub's local cache has another commit than {path}, "
            "which may be older, so that file was left as it is.",
            "Unset HF_HUB_OFFLINE, or delete the file first.",
        )


def _format_snapshot(identity: SnapshotIdentity, checkpoint: Checkpoint) -> str:
    fields = {_MARKER: FORMAT_VERSION, "model": identity.model}
    if identity.is_host_path:
        fields["is_host_path"] = True
    members = fields | msgspec.to_builtins(checkpoint)
    # One tensor a line, so that a new revision makes a readable diff.
    rows = ",\n".join(json.dumps(row, separators=(",", ":")) for row in members.pop("tensors"))
    lines = [
        f'"{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in members.items()
    ]
    return "{\n" + ",\n".join(lines) + f',\n"tensors": [\n{rows}\n]\n}}\n'


def _find_uncommitted_directories(path: Path) -> Iterator[Path]:
    """Yield directories in which a killed process leaves nothing that the user would commit."""
    with suppress(RuntimeError):  # the user has no home directory
        yield get_cache_directory()
    if work_tree := find_work_tree(path.parent):
        yield work_tree / ".git"


def write_snapshot(path: Path, identity: SnapshotIdentity, loaded: LoadedCheckpoint) -> None:
    _check_replaceable(path, loaded)
    data = _format_snapshot(identity, loaded.checkpoint).encode()
    real_path = Path(os.path.realpath(path))
    for temporary_directory in _find_uncommitted_directories(real_path):
        with suppress(OSError):  # it is read-only, or on another file system
            write_atomically(real_path, data, temporary_directory)
            return
    try:
        write_atomically(real_path, data, real_path.parent)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
