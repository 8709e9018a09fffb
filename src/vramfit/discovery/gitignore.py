"""What git ignores. Git itself is not run, since a repository's config can make it run programs."""

import os
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from vramfit.errors import InputError
from vramfit.files import find_work_tree, read_text

_Rules = list[tuple[Path, GitIgnoreSpec]]  # each with its folder, from the root down


def _rules_in(folder: Path, name: str = ".gitignore") -> _Rules:
    # Git does not follow a link in place of a .gitignore, and it could lead to any file.
    if not os.path.isfile(folder / name) or (folder / name).is_symlink():
        return []
    return [(folder, GitIgnoreSpec.from_lines(read_text(folder / name).splitlines()))]


def _rules_for(folder: Path) -> _Rules:
    root = find_work_tree(folder) or folder
    rules = _rules_in(root, ".git/info/exclude")
    for directory in (*reversed(folder.parents), folder):
        if directory.is_relative_to(root):
            rules += _rules_in(directory)
    return rules


def _ignores(rules: _Rules, path: Path, is_folder: bool) -> bool:
    for base, spec in reversed(rules):
        name = path.relative_to(base).as_posix() + ("/" if is_folder else "")
        if (verdict := spec.check_file(name).include) is not None:
            return verdict
    return False


def is_ignored(path: Path) -> bool:
    whole = Path(os.path.realpath(path))
    return _ignores(_rules_for(whole.parent), whole, is_folder=False)


def _walk(folder: Path, rules: _Rules) -> Iterator[Path]:
    whole = folder.resolve()
    for path in sorted(folder.iterdir()):
        is_folder = os.path.isdir(path) and not path.is_symlink()
        if path.name == ".git" or _ignores(rules, whole / path.name, is_folder):
            continue
        if os.path.isfile(path):
            yield path
        elif is_folder and not os.path.exists(path / "pyvenv.cfg"):
            yield from _walk(path, rules + _rules_in(whole / path.name))


def unignored_files(folder: Path) -> Iterator[Path]:
    """Virtual environments are left out too."""
    try:
        yield from _walk(folder, _rules_for(folder.resolve()))
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
