"""The files that a script sees: those beside it, and those that it has written."""

import os
from functools import lru_cache
from pathlib import Path

from msgspec.structs import replace

from vramfit.discovery.shell.expansion import Expander
from vramfit.discovery.text import Text, shown
from vramfit.files import read_text


@lru_cache(maxsize=64)
def _text_of(path: Path, version: tuple[int, int, int]) -> str:
    return read_text(path)


class Disk(Expander):
    @staticmethod
    def cached_text(path: Path) -> str:
        """A matrix sources the same library for each of its rows."""
        stat = path.stat()
        return _text_of(path, (stat.st_ino, stat.st_mtime_ns, stat.st_size))

    def _key_of(self, name: str) -> str:
        return os.path.abspath(self.state.context.place.paths(name)[-1])

    def was_written(self, name: str) -> bool:
        return bool(self.state.written) and self._key_of(name) in self.state.written

    def write_file(self, name: Text, text: Text) -> None:
        self.state.written = {**self.state.written, self._key_of(shown(name)): text}

    def host_path(self, name: Text) -> Path | None:
        """A container's own files are not this machine's."""
        if not isinstance(name, str):
            return None
        context = self.state.context
        if name in self.search.aliases:
            return Path(self.search.aliases[name])
        path = context.place.locate(name)
        if context.image and name.startswith("/") and str(path) == name:
            return None
        return path if os.path.exists(path) else None

    def own_path(self, name: Text) -> Path | None:
        """Only the repository is the same here and on the machine that runs the script."""
        path = self.host_path(name)
        return path if path and self.search.boundary.contains(path) else None

    def is_missing_script(self, name: Text) -> bool:
        """Named through the script's own folder, and neither there nor left out by git."""
        if not (
            isinstance(name, str)
            and name.endswith(".sh")
            and (own := self.state.sources[0]).startswith("/")
        ):
            return False
        if (
            not name.startswith(f"{Path(own).parent}/")
            or self.host_path(name)
            or self.was_written(name)
        ):
            return False
        from vramfit.discovery.gitignore import is_ignored

        return not self.state.context.image and not is_ignored(Path(name))

    def file_text(self, name: Text) -> Text:
        if name == "/dev/null":
            return ""
        if self.was_written(shown(name)):
            return self.state.written[self._key_of(shown(name))]
        path = self.own_path(name)
        return read_text(path) if path and path.is_file() else self.unknown(name)

    def change_folder(self, name: Text) -> None:
        place = self.state.context.place
        self.store("OLDPWD", self.value("PWD"))
        paths = place.paths(shown(name))
        folders = tuple(dict.fromkeys(filter(os.path.isdir, paths))) or (paths[-1],)
        self.state.context = replace(self.state.context, place=replace(place, folders=folders))
