"""A revision's files on the Hub."""

import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import quote

import msgspec

from vramfit.checkpoint.folder import read_shard
from vramfit.checkpoint.headers import Shard, header_length, parse_header
from vramfit.checkpoint.hub_http import Connection
from vramfit.checkpoint.reader import INDEX, MAX_INDEX_BYTES
from vramfit.errors import ModelError
from vramfit.files import read_bytes
from vramfit.units import KIB, MIB

CONNECTIONS = 16
_FIRST_BYTES = 32 * KIB  # the whole header of most shards
_INDEX_START_BYTES = 64 * KIB  # the whole index of most dense models
_INDEX_END_BYTES = 16  # its closing braces, and less than any entry
_FIRST_ENTRIES = re.compile(rb'"weight_map"\s*:\s*\{\s*("([^"]+)"\s*:\s*"([^"]+)"\s*(,\s*))"')


class _File(msgspec.Struct):
    rfilename: str


class Revision(msgspec.Struct):
    sha: str
    siblings: list[_File]


def find_revision(connection: Connection, repo: str, revision: str) -> Revision:
    what = repo if revision == "main" else f"{repo} at {revision}"
    path = f"/api/models/{repo}/revision/{quote(revision, safe='')}"
    try:
        return msgspec.json.decode(connection.get(path, what, 64 * MIB)[0], type=Revision)
    except msgspec.DecodeError, UnicodeDecodeError:
        raise ModelError(
            f"The answer about {what} is not the Hub's.", "Check HF_ENDPOINT."
        ) from None


class Repository:
    """Files that the Hub's cache already holds are read from there."""

    def __init__(self, connection: Connection, repo: str, revision: Revision, local: Path) -> None:
        self.label = repo
        self.names = {file.rfilename for file in revision.siblings}
        self._connection = connection
        self._prefix = f"/{repo}/resolve/{quote(revision.sha, safe='')}/"
        self._local = local
        self._shards: dict[str, Shard] = {}
        self._index: bytes | None = None  # if its start was all of it
        self._index_bytes = 0
        self._first_entries: re.Match[bytes] | None = None

    def _get(self, name: str, limit: int, start: int | None = None) -> tuple[bytes, int]:
        return self._connection.get(
            self._prefix + quote(name), f"{self.label}/{name}", limit, start
        )

    def read(self, name: str, limit_bytes: int) -> bytes:
        if (self._local / name).is_file():
            return read_bytes(self._local / name, limit_bytes, ModelError)
        if name == INDEX and self._index:
            return self._index
        return self._get(name, limit_bytes)[0]

    def _read_shard(self, name: str) -> Shard:
        if name in self._shards:
            return self._shards[name]
        if (self._local / name).is_file():
            return read_shard(self._local / name)[0]
        label = f"{self.label}/{name}"
        data, size_bytes = self._get(name, _FIRST_BYTES, 0)
        end = 8 + header_length(data, size_bytes, label)
        if len(data) < end:
            data += self._get(name, end - len(data), len(data))[0]
        return parse_header(data[8:end], size_bytes, label)

    def read_shards(self, names: list[str]) -> Iterator[Shard]:
        pool = ThreadPoolExecutor(CONNECTIONS)
        try:
            for name, shard in zip(names, pool.map(self._read_shard, names), strict=True):
                self._shards[name] = shard
                yield shard
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def may_skip_index(self) -> bool:
        if (self._local / INDEX).is_file():
            return False
        path, label = self._prefix + INDEX, f"{self.label}/{INDEX}"
        start, self._index_bytes = self._connection.get(
            path, label, _INDEX_START_BYTES, 0, whole_limit=MAX_INDEX_BYTES
        )
        if len(start) == self._index_bytes:
            self._index = start
            return False
        self._first_entries = _FIRST_ENTRIES.search(start)
        return self._first_entries is not None

    def index_agrees(self) -> bool:
        """Whether the index is as long as one that lists just the tensors that were read.

        It repeats every header's names, so fetching it would nearly double the transfer.
        """
        assert self._first_entries
        entry, tensor, shard_name, separator = self._first_entries.groups()
        punctuation = len(entry) - len(tensor) - len(shard_name)
        size_bytes = self._first_entries.start(1) - len(separator)
        for name, shard in self._shards.items():
            size_bytes += shard.name_bytes + len(shard.name_hashes) * (len(name) + punctuation)
        return 0 < self._index_bytes - size_bytes <= _INDEX_END_BYTES
