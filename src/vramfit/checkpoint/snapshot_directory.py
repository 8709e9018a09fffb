"""Choose a model's file in a directory of snapshots.

A file name does not identify a model: `./models/chat`, `../models/chat` and `models--chat` all give
`models--chat.json`. The `model` member inside the file does.
"""

import os
import zlib
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from vramfit.checkpoint.snapshot import SnapshotIdentity, read_identity
from vramfit.errors import InputError, ModelError

IdentityReader = Callable[[Path], SnapshotIdentity]


def get_default_path(directory: Path, model: str, revision: str | None) -> Path:
    stem = quote(model.strip("./").replace("/", "--"), safe="")
    if revision not in (None, "main"):
        stem += f"@{quote(revision, safe='')}"
    return directory / f"{stem}.json"


def _get_alternative_path(default_path: Path, model: str, is_host_path: bool) -> Path:
    """Return the file for `model` when another model has `default_path`."""
    checksum = zlib.crc32(os.fsencode(f"{is_host_path}:{os.path.normpath(model)}"))
    return default_path.with_stem(f"{default_path.stem}+{checksum:08x}")


def _find_existing_paths(directory: Path, model: str, revision: str | None) -> list[Path]:
    default_path = get_default_path(directory, model, revision)
    paths = [
        _get_alternative_path(default_path, model, is_host_path=True),
        _get_alternative_path(default_path, model, is_host_path=False),
        default_path,
    ]
    return [path for path in paths if os.path.exists(path)]


def _is_same_name(first: str, second: str) -> bool:
    return os.path.normpath(first) == os.path.normpath(second)


def find_by_host_path(
    directory: Path, host_path: str, revision: str | None, get_identity: IdentityReader
) -> Path | None:
    """Return the snapshot of the model directory at `host_path`."""
    for path in _find_existing_paths(directory, host_path, revision):
        identity = get_identity(path)
        if _is_same_name(identity.model, host_path) and not identity.is_from_hub:
            return path
    return None


def find_by_name(
    directory: Path, name: str, revision: str | None, get_identity: IdentityReader
) -> Path | None:
    """Return the snapshot that was saved under `name`, as a launch or a user spelled it."""
    for path in _find_existing_paths(directory, name, revision):
        identity = get_identity(path)
        # `./chat` starts from the launch's working directory, and `chat` may start from another.
        has_same_base = identity.model.startswith(".") == name.startswith(".")
        if _is_same_name(identity.model, name) and has_same_base and not identity.is_host_path:
            return path
    return None


def _is_same_model(stored: SnapshotIdentity, new: SnapshotIdentity) -> bool:
    if stored.is_host_path and new.is_from_hub:
        return False
    if new.is_host_path and stored.is_from_hub:
        return False
    return _is_same_name(stored.model, new.model)


def select_output_path(directory: Path, identity: SnapshotIdentity, revision: str | None) -> Path:
    """Return the file that already has this model, or else one that no other model has."""
    other_paths = []
    for path in _find_existing_paths(directory, identity.model, revision):
        try:
            stored = read_identity(path)
        except ModelError:  # the writer decides whether it may replace this file
            return path
        if _is_same_model(stored, identity):
            return path
        other_paths.append(path)
    default_path = get_default_path(directory, identity.model, revision)
    alternative_path = _get_alternative_path(default_path, identity.model, identity.is_host_path)
    for path in (default_path, alternative_path):
        if path not in other_paths:
            return path
    raise InputError(
        f"{alternative_path} is the snapshot of another model, so it was left as it is.",
        "Delete it first, or name another file with --output.",
    )
