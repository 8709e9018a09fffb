"""Shell variables that stand for the values that are not printed."""

import re
from collections.abc import Callable

from vramfit.quoting import quote_shell_word
from vramfit.redaction.names import split_name

_VARIABLE_NAME = r"[A-Za-z_][A-Za-z\d_]*"
_PLACEHOLDER = rf"(\$\{{{_VARIABLE_NAME}:\?\}})"


def is_variable_name(name: str) -> bool:
    return re.fullmatch(_VARIABLE_NAME, name) is not None


def format_placeholder(name: str) -> str:
    """Return an expansion that stops the shell if `name` is unset or empty.

    An empty API key would start the server without authentication.
    """
    return f"${{{name}:?}}"


def to_variable_name(name: str) -> str:
    """Return a variable's name for a flag, a JSON path or a name that bash does not accept."""
    words = split_name(name)
    # A single word, such as HOST or USER, may already be set in the user's shell.
    if len(words) < 2 or not is_variable_name(words[0]):
        words.insert(0, "SERVER")
    return "_".join(words)


def quote_redacted_word(text: str) -> str:
    """Return `text` as one shell word, in which only the placeholders expand."""
    word = ""
    for index, part in enumerate(re.split(_PLACEHOLDER, text)):
        if index % 2:
            word += f'"{part}"'
        elif part:
            word += quote_shell_word(part)
    return word or "''"


class PlaceholderNames:
    """The variables of one launch's placeholders. A variable never stands for two values."""

    def __init__(self) -> None:
        self._values: dict[str, str] = {}

    def allocate(
        self, preferred_name: str, value: str, get_variable: Callable[[str], str | None]
    ) -> str:
        """Return `preferred_name`, numbered if a placeholder or a variable has another value."""
        name = preferred_name
        number = 1
        while self._values.get(name, get_variable(name)) not in (None, "", value):
            number += 1
            name = f"{preferred_name}_{number}"
        self._values[name] = value
        return name
