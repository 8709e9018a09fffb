"""The launches in a Markdown file's code blocks."""

import re
from collections.abc import Iterator
from pathlib import Path

from markdown_it import MarkdownIt
from msgspec.structs import replace

from vramfit.discovery.command import Command, Search
from vramfit.discovery.place import Place
from vramfit.discovery.shell.reader import read_script
from vramfit.discovery.yaml_kinds import yaml_launches
from vramfit.errors import InputError
from vramfit.yamlfile import load_documents

_SHELLS = ("", "sh", "bash", "shell", "zsh", "console", "shell-session", "text")
_PLACEHOLDER = re.compile(r"<[A-Za-z][\w ./|-]*>")
_SETS_VARIABLES = re.compile(r"(\s*((export\s+)?\w+=.*|#.*)?\n)+")


def _typed(code: str) -> str:
    """Without prompts and what the commands print, and with a variable for each `<placeholder>`."""
    code = _PLACEHOLDER.sub(lambda match: "${" + re.sub(r"\W", "_", match[0][1:-1]) + "}", code)
    if not re.search(r"(?m)^\$ ", code):
        return code
    lines, continues = [], False
    for line in code.split("\n"):
        is_typed = continues or line.startswith("$ ")
        lines.append(re.sub(r"^[$>] ", "", line) if is_typed else "")
        continues = is_typed and line.endswith("\\")
    return "\n".join(lines)


def _block_launches(
    language: str, text: str, path: Path, search: Search, place: Place
) -> list[Command]:
    """`text` has the block on its own lines of the file."""
    if language in _SHELLS:
        return read_script(text, search, Command(line=1, place=place))
    if language in ("python", "py"):
        return list(search.engine.python_launches(text, place))
    if language in ("yaml", "yml"):
        return yaml_launches(load_documents(path, text), path, search, place)
    if language == "dockerfile":
        from vramfit.discovery.dockerfile import dockerfile_launches

        return dockerfile_launches(text, search, place)
    raise InputError(f"vramfit does not read blocks of {language}.")


def markdown_launches(text: str, path: Path, search: Search, place: Place) -> Iterator[Command]:
    """Each block stands alone, but for the variables that earlier ones of its section only set."""
    earlier = ""
    for token in MarkdownIt("commonmark").disable(["inline", "html_block"]).parse(text):
        if token.type == "heading_open":
            earlier = ""
        if token.type not in ("fence", "code_block") or not token.map:
            continue
        language = re.split(r"[^\w-]", token.info.strip().lower())[0]
        start = token.map[0] + (1 if token.type == "fence" else 0)
        before, content = "", token.content
        if language in _SHELLS:
            before, content = earlier, _typed(content)
        code = before + "\n" * (start - before.count("\n")) + content
        if language in _SHELLS and _SETS_VARIABLES.fullmatch(content):
            earlier = code
        if not search.engine.is_worth_reading(token.content):
            continue
        try:
            for found in _block_launches(language, code, path, search, place):
                yield replace(
                    found,
                    site=(start, *found.site),
                    beside=tuple((start, *x) for x in found.beside),
                )
        except InputError as error:
            if search.engine.is_mentioned(token.content):
                yield Command(line=error.line or start + 1, unread=error.message)
