"""Folded checkpoints on disk. Any fault here is a miss, so the cache never changes an answer."""

import os
import zlib
from contextlib import suppress
from pathlib import Path

import msgspec

from vramfit import __version__
from vramfit.checkpoint.record import Checkpoint, from_json, to_json
from vramfit.errors import VramfitError
from vramfit.files import read_bytes, write_atomically
from vramfit.units import MIB

MAX_ENTRIES = 512
_MAX_ENTRY_BYTES = 64 * MIB


def get_cache_directory() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("VRAMFIT_CACHE") or Path(base, "vramfit"))


def _path(key: str) -> Path:
    return get_cache_directory() / f"{zlib.crc32(os.fsencode(key)):08x}.checkpoint"


def _stamp(key: str, identity: str) -> bytes:
    return ascii((__version__, key, identity)).encode() + b"\n"


def load(key: str, identity: str = "") -> Checkpoint | None:
    with suppress(OSError, RuntimeError, ValueError, VramfitError, msgspec.ValidationError):
        checksum, _, body = read_bytes(_path(key), _MAX_ENTRY_BYTES).partition(b"\n")
        stamp = _stamp(key, identity)
        if int(checksum) == zlib.crc32(body) and body.startswith(stamp):
            return from_json(body[len(stamp) :])
    return None


def store(key: str, identity: str, checkpoint: Checkpoint) -> None:
    body = _stamp(key, identity) + to_json(checkpoint)
    with suppress(OSError, RuntimeError):
        path = _path(key)
        write_atomically(path, b"%d\n%b" % (zlib.crc32(body), body), path.parent)
        entries = list(path.parent.glob("*.checkpoint"))
        if len(entries) > MAX_ENTRIES:
            min(entries, key=lambda entry: entry.stat().st_mtime_ns).unlink()
