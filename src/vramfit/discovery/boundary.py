"""The files that a launch may make vramfit read.

A pull request controls the launch files, and the report goes to a CI log. A file outside the
repository is therefore never interpreted.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from msgspec import Struct
from msgspec.structs import replace

from vramfit.errors import InputError
from vramfit.files import find_work_tree
from vramfit.redaction.messages import format_value


class OutsideRepositoryError(InputError):
    def __init__(self, path: Path) -> None:
        name = format_value(str(path))
        super().__init__(
            f"{name} resolves outside the repository, so vramfit does not read it.",
            f"Copy it into the repository, or allow it with --alias {name}={name}. Without git, "
            "the repository is the directory that you name.",
        )


class RepositoryBoundary(Struct, frozen=True):
    roots: tuple[Path, ...]  # with their symbolic links resolved, as are the allowed files
    allowed_files: frozenset[Path] = frozenset()

    def contains(self, path: Path) -> bool:
        real_path = Path(os.path.realpath(path))
        if real_path in self.allowed_files:
            return True
        for root in self.roots:
            if real_path.is_relative_to(root):
                # A CI checkout stores its access token in .git/config.
                return ".git" not in (part.lower() for part in real_path.relative_to(root).parts)
        return False

    def include_work_tree(self, path: Path) -> Self:
        """Return a copy that also contains the git work tree of `path`, if it has one."""
        if work_tree := find_work_tree(path.parent):
            return replace(self, roots=(Path(os.path.realpath(work_tree)), *self.roots))
        return self

    def require_inside(self, path: Path) -> Path:
        """Return `path`. A file that does not exist passes, so that its reader reports it."""
        if os.path.exists(path) and not self.contains(path):
            raise OutsideRepositoryError(path)
        return path


def find_boundary(
    directory: Path = Path(), allowed_files: Iterable[str] = ()
) -> RepositoryBoundary:
    """Return the git work tree of `directory`, or else `directory` itself."""
    root = find_work_tree(directory) or directory
    return RepositoryBoundary(
        (Path(os.path.realpath(root)),),
        frozenset(Path(os.path.realpath(name)) for name in allowed_files if os.path.isfile(name)),
    )
