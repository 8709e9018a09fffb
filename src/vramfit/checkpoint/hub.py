"""A checkpoint on the Hub, or in the Hub's local cache."""

import os
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants
from msgspec.structs import replace

from vramfit.checkpoint import cache
from vramfit.checkpoint.folder import Folder, read_folder
from vramfit.checkpoint.reader import CONFIG, Progress, read_checkpoint
from vramfit.checkpoint.record import Checkpoint, LoadedCheckpoint, Origin
from vramfit.errors import HubUnreachable, ModelError

_COMMIT = re.compile(r"[0-9a-f]{40}")


class _Download:
    """One revision in the Hub's cache.

    huggingface_hub's own look-up triples the time of a cached check, by what it imports. A test
    holds this one against it.
    """

    def __init__(self, repo: str, revision: str) -> None:
        folder = Path(constants.HF_HUB_CACHE, "--".join(("models", *repo.split("/"))))
        self.repo, self.commit = repo, revision
        with suppress(OSError, ValueError):
            self.commit = (folder / "refs" / revision).read_text().strip()
        self.path = folder / "snapshots" / self.commit

    def _identity(self) -> str | None:
        """Its files take the place of the Hub's, so an edit to one outdates our cache."""
        return Folder(self.path).identity() if self.path.is_dir() else ""

    def _key(self, revision: str) -> str:
        return f"hub {constants.ENDPOINT} {self.repo} {revision}"

    def remembered(self) -> Checkpoint | None:
        identity = self._identity()
        return None if identity is None else cache.load(self._key(self.commit), identity)

    def remember(self, checkpoint: Checkpoint, revision: str) -> None:
        identity = self._identity()
        if identity is not None and cache.load(self._key(revision), identity) != checkpoint:
            cache.store(self._key(revision), identity, checkpoint)

    def read(self, progress: Progress | None) -> Checkpoint | None:
        """As the same folder by its path."""
        if not os.path.exists(self.path / CONFIG):
            return None
        return replace(read_folder(self.path, progress), commit=self.commit)


def _read_remote(
    repo: str, revision: str, token: str | None, progress: Progress | None, patient: bool
) -> Checkpoint:
    from vramfit.checkpoint.hub_http import Connection
    from vramfit.checkpoint.repository import Repository, find_revision

    connection = Connection(token, patient)
    found = find_revision(connection, repo, revision)
    download = _Download(repo, found.sha)
    if not (checkpoint := download.remembered()):
        source = Repository(connection, repo, found, download.path)
        checkpoint = read_checkpoint(source, found.sha, progress)
        download.remember(checkpoint, found.sha)
    download.remember(checkpoint, revision)
    return checkpoint


def _read_offline(download: _Download, progress: Progress | None) -> Checkpoint:
    """What vLLM would find, else what vramfit last saw of this revision."""
    local = download.read(progress)
    if local and local.tensors:
        return local
    if found := download.remembered() or local:
        return found
    raise ModelError(
        f"{download.repo} is no local folder and is not in the Hub's cache, and HF_HUB_OFFLINE is "
        "set.",
        "Unset it, or use a folder or a snapshot.",
    )


def read_hub(
    repo: str, revision: str | None, token: str | None, progress: Progress | None
) -> LoadedCheckpoint:
    """Read `repo` from the Hub, or from its local cache if the Hub cannot be asked."""
    revision = revision or "main"
    download = _Download(repo, revision)
    is_pinned = _COMMIT.fullmatch(revision) is not None  # a cached commit cannot be outdated
    if constants.HF_HUB_OFFLINE:
        origin = Origin.CURRENT if is_pinned else Origin.OFFLINE_CACHE
        return LoadedCheckpoint(_read_offline(download, progress), origin)
    if is_pinned and (remembered := download.remembered()):
        return LoadedCheckpoint(remembered)
    local = None
    with suppress(ModelError):  # part of a download
        local = download.read(progress)
    whole = local if local and local.tensors else None
    try:
        return LoadedCheckpoint(
            _read_remote(repo, revision, token, progress, patient=whole is None)
        )
    except HubUnreachable:
        if not whole:
            raise
    note = f"The Hub is unreachable, so {repo} was read from its cache, as vLLM would."
    origin = Origin.CURRENT if is_pinned else Origin.CACHE_AFTER_HUB_ERROR
    return LoadedCheckpoint(whole, origin, (note,))
