"""Bounded reads and atomic writes, with errors that name the file."""

import glob
import os
import pkgutil
import time
from contextlib import suppress
from pathlib import Path

from vramfit.errors import InputError, VramfitError
from vramfit.units import MIB

MAX_TEXT_BYTES = 8 * MIB
_RANDOM_BYTES = 6
_STALE_AGE_S = 60
Name = str | os.PathLike[str]


def package_data(name: str, package: str = "vramfit") -> bytes:
    return pkgutil.get_data(package, f"data/{name}") or b""


def read_bytes(
    path: Path, limit_bytes: int = MAX_TEXT_BYTES, error: type[VramfitError] = InputError
) -> bytes:
    try:
        with path.open("rb") as file:
            if os.fstat(file.fileno()).st_size <= limit_bytes:
                data = file.read(limit_bytes + 1)  # a pipe has no size
                if len(data) <= limit_bytes:
                    return data
    except (OSError, ValueError) as cause:
        raise error(f"Cannot read {path}: {getattr(cause, 'strerror', cause)}.") from None
    raise error(f"{path} is larger than the limit of {limit_bytes // MIB} MiB.")


def read_text(path: Path) -> str:
    return read_bytes(path).decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def find_work_tree(directory: Path) -> Path | None:
    """Return the root of the git work tree that contains `directory`, without following links."""
    absolute = Path(os.path.abspath(directory))
    for candidate in (absolute, *absolute.parents):
        if os.path.exists(candidate / ".git"):
            return candidate
    return None


def _remove_stale_temporary_files(directory: Path, suffix: str) -> None:
    """Remove what a killed `write_atomically` left. A recent file may still have a writer."""
    random_digits = "[0-9a-f]" * 2 * _RANDOM_BYTES
    for path in directory.glob(f".*{glob.escape(suffix)}.{random_digits}.tmp"):
        with suppress(OSError):
            if time.time() - path.stat().st_mtime > _STALE_AGE_S:
                path.unlink()


def write_atomically(path: Path, data: bytes, temporary_directory: Path) -> None:
    """Replace `path`, so that readers see the old file or the new one, whole.

    `temporary_directory` must be on the same file system as `path`.
    """
    for directory in {path.parent, temporary_directory}:
        directory.mkdir(parents=True, exist_ok=True)
        _remove_stale_temporary_files(directory, path.suffix)
    temporary_path = temporary_directory / f".{path.name}.{os.urandom(_RANDOM_BYTES).hex()}.tmp"
    try:
        with temporary_path.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)
