"""Read values out of a YAML document whose shape nothing has checked."""

import re
from collections.abc import Iterator
from typing import Any

from vramfit.discovery.text import Reason, Text, substituted, unknown
from vramfit.errors import InputError

TEMPLATE = re.compile(r"\{\{[^{}]*\}\}")


def at(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items(value: Any) -> list[Any]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]


def table(value: Any) -> dict[Any, Any]:
    return value if isinstance(value, dict) else {}


def scalar(value: Any) -> str:
    if isinstance(value, dict | list):
        line = getattr(value, "line", None)
        where = f"Line {line}" if line else "A command"
        raise InputError(
            f"{where} has a mapping or list where text belongs.",
            "Put JSON values in quotes.",
            line=line,
        )
    return str(value).lower() if isinstance(value, bool) else str(value)


def untemplated(text: str, line: int) -> Text:
    return substituted(TEMPLATE, lambda _: unknown("", Reason.TEMPLATE, line), text)


def line_of(owner: Any, *keys: str) -> int:
    """Of the first of these keys that it has."""
    lines = {str(key): getattr(key, "line", 1) for key in table(owner)}
    return next((lines[key] for key in keys if key in lines), getattr(owner, "line", 1))


def descendants(value: Any) -> Iterator[Any]:
    yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from descendants(child)


def variables_in(*mappings: Any) -> dict[str, Text]:
    return {str(name): scalar(value) for one in mappings for name, value in table(one).items()}
