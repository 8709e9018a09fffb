"""Choose the reader for a file, and find the files under a folder."""

import re
from collections.abc import Iterator
from pathlib import Path

from vramfit.discovery.command import Command, Recogniser, Search
from vramfit.discovery.place import Place
from vramfit.discovery.shell.programs import SHEBANG
from vramfit.discovery.shell.reader import read_script
from vramfit.files import MAX_TEXT_BYTES, read_text

YAML_ENDINGS = (".yaml", ".yml", ".json")
_DOCKERFILE = re.compile(r"(?i)(docker|container)file([._-].*)?|.*\.dockerfile")
_SCRIPT_ENDINGS = (".sh", ".bash", ".sbatch", ".slurm", ".sub", ".job")
_OTHER_ENDINGS = (".yaml", ".yml", ".md", ".markdown", ".mdx", ".py", ".service")


def text_launches(text: str, path: Path, search: Search, place: Place) -> list[Command]:
    """In any file but YAML."""
    ending = path.suffix.lower()
    if ending in (".md", ".markdown", ".mdx"):
        from vramfit.discovery.markdown import markdown_launches

        return list(markdown_launches(text, path, search, place))
    if ending == ".py":
        return list(search.engine.python_launches(text, place))
    if ending == ".service":
        from vramfit.discovery.systemd import unit_launches

        return list(unit_launches(text, search, place))
    if _DOCKERFILE.fullmatch(path.name) and ending not in _SCRIPT_ENDINGS:
        from vramfit.discovery.dockerfile import dockerfile_launches

        return dockerfile_launches(text, search, place)
    return read_script(text, search, Command(line=1, place=place), str(path.absolute()))


def files_under(folder: Path, engine: Recogniser) -> Iterator[Path]:
    """Those that may hold a launch."""
    from vramfit.discovery.compose import OVERRIDE_NAME
    from vramfit.discovery.gitignore import unignored_files

    for path in unignored_files(folder):
        ending = path.suffix.lower()
        is_known = ending in _SCRIPT_ENDINGS + _OTHER_ENDINGS or _DOCKERFILE.fullmatch(path.name)
        if (ending and not is_known) or OVERRIDE_NAME.fullmatch(path.name):
            continue
        if path.stat().st_size > MAX_TEXT_BYTES:
            continue
        text = read_text(path)
        if not (is_known or SHEBANG.match(text)):
            continue
        if path.stem == "vramfit" or "compose" in path.stem or engine.is_worth_reading(text):
            yield path
