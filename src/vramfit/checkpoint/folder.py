"""A checkpoint in a local folder."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

from vramfit.checkpoint import cache
from vramfit.checkpoint.headers import InconsistentHeader, Shard, header_length, parse_header
from vramfit.checkpoint.reader import INDEX, Progress, read_checkpoint
from vramfit.checkpoint.record import Checkpoint
from vramfit.errors import ModelError
from vramfit.files import read_bytes
from vramfit.units import MIB

_WORTH_CACHING_BYTES = MIB // 4
_SECOND_NS = 10**9


def _library_reason(path: Path) -> str | None:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy"):
            return None
    except ImportError:  # it accepted the file, and went on to look for numpy
        return None
    except (SafetensorError, OSError, MemoryError) as error:
        return str(error)


def read_shard(path: Path) -> tuple[Shard, int]:
    """The shard, and the length of its header."""
    try:
        with path.open("rb") as file:
            size_bytes = os.fstat(file.fileno()).st_size
            length = header_length(file.read(8), size_bytes, str(path))
            return parse_header(file.read(length), size_bytes, str(path)), length
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
    except InconsistentHeader as error:
        reason = _library_reason(path)
        said = f" safetensors refuses it: {reason}." if reason else ""
        raise ModelError(error.message + said, "Download it again.") from None


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.label = str(path)
        self.bytes_read = 0
        try:
            self.names = self._list(path)
        except OSError as error:
            raise ModelError(f"Cannot read {path}: {error.strerror}.") from None

    @staticmethod
    def _list(path: Path) -> dict[str, os.stat_result]:
        files = list(path.iterdir())
        if (path / INDEX).exists():  # only an index can point into a subfolder
            files += path.glob("*/*.safetensors")
        return {file.relative_to(path).as_posix(): file.stat() for file in files if file.is_file()}

    def read(self, name: str, limit_bytes: int) -> bytes:
        data = read_bytes(self.path / name, limit_bytes, ModelError)
        self.bytes_read += len(data)
        return data

    def may_skip_index(self) -> bool:
        return False

    def index_agrees(self) -> bool:
        return False

    def read_shards(self, names: list[str]) -> Iterator[Shard]:
        for name in names:
            shard, length = read_shard(self.path / name)
            self.bytes_read += length
            yield shard

    def identity(self) -> str | None:
        """What any edit changes, or None while a second edit could share the last one's
        timestamp."""
        newest = max((stat.st_ctime_ns for stat in self.names.values()), default=0)
        tick_ns = _SECOND_NS // 50 if newest % _SECOND_NS else 2 * _SECOND_NS
        if time.time_ns() - newest < tick_ns:
            return None
        stats = sorted(self.names.items())
        return repr([(n, s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for n, s in stats])


def read_folder(path: Path, progress: Progress | None = None) -> Checkpoint:
    folder = Folder(path)
    key, identity = f"folder {path.resolve()}", folder.identity()
    if identity and (cached := cache.load(key, identity)):
        return cached
    checkpoint = read_checkpoint(folder, None, progress)
    if identity and folder.bytes_read > _WORTH_CACHING_BYTES:
        cache.store(key, identity, checkpoint)
    return checkpoint
