"""A row of an engine's table of releases."""

from collections.abc import Mapping
from typing import Protocol

from vramfit.version import Version, parse_version


class _Release(Protocol):
    version: Version


class Behaviour[T]:
    """A value that changed between releases. Read from a release, it gives that release's."""

    def __init__(self, oldest: T, changes: Mapping[str, T], source: str, meaning: str) -> None:
        self.oldest = oldest
        self.changes = {parse_version(first): value for first, value in changes.items()}
        self.source = source
        self.meaning = meaning

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, release: _Release, owner: type) -> T:
        value = self.oldest
        for first, changed in self.changes.items():
            if first <= release.version:
                value = changed
        setattr(release, self.name, value)  # later reads then pass this method by
        return value


def since(first: str, source: str, meaning: str) -> Behaviour[bool]:
    return Behaviour(False, {first: True}, source, meaning)


def before(first: str, source: str, meaning: str) -> Behaviour[bool]:
    return Behaviour(True, {first: False}, source, meaning)
