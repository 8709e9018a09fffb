"""Where a launch's paths lead on this machine."""

import os
from pathlib import Path

from msgspec import Struct

from vramfit.discovery.boundary import RepositoryBoundary
from vramfit.discovery.text import Text, shown


class Place(Struct, frozen=True):
    folders: tuple[Path, ...] = (Path(),)  # a relative path is looked for in each
    mounts: tuple[tuple[str, str], ...] = ()  # a container's path, and the host's
    written: tuple[tuple[str, Text], ...] = ()  # files that the script writes, and their text
    downloads: tuple[tuple[str, str], ...] = ()  # folders that it fills, and from which model
    boundary: RepositoryBoundary | None = None  # None for a command that the user typed

    def written_text(self, name: str) -> str | None:
        return next((shown(text) for file, text in self.written if file == name), None)

    def paths(self, name: str) -> list[Path]:
        """Where it may be on the host."""
        for inside, outside in self.mounts:
            if name == inside or name.startswith(inside.rstrip("/") + "/"):
                name = outside + name[len(inside.rstrip("/")) :]
                break
        if "\0" not in name:  # no path has one, and the look-up of a user would raise
            name = os.path.expanduser(name)
        return [folder / name for folder in self.folders]

    def locate(self, name: str) -> Path:
        paths = self.paths(name)
        return next((path for path in paths[:-1] if os.path.exists(path)), paths[-1])

    def locate_config_file(self, name: str) -> Path:
        """Return the path of a --config file, which must not resolve outside the repository."""
        path = self.locate(name)
        if self.boundary and self.written_text(name) is None:
            self.boundary.require_inside(path)
        return path


HERE = Place()
