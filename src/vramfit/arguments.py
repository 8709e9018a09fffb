"""The arguments of the Python interface, which no parser has checked."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from vramfit.discovery.text import split_line
from vramfit.errors import InputError


def _wrong(name: str, wanted: str, value: object) -> InputError:
    return InputError(f"`{name}` must be {wanted}, not {type(value).__name__}.")


def require_type(name: str, value: object, kind: Any) -> None:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise InputError(f"`{name}` has the wrong type: {error}.") from None


def path_text(name: str, value: object) -> str:
    if isinstance(value, str | os.PathLike) and isinstance(text := os.fspath(value), str):
        return text
    raise _wrong(name, "a string or a path", value)


def words_of(args: object) -> list[str]:
    if isinstance(args, str):
        return split_line(args)
    if not isinstance(args, Sequence) or isinstance(args, bytes | bytearray):
        raise _wrong("args", "a string or a list of words", args)
    for word in args:
        if not isinstance(word, str | int | float | os.PathLike):
            raise InputError(f"`args` must hold words, not {type(word).__name__}.")
    return [str(word) for word in args]


def variables_of(env: Mapping[str, str] | None) -> Mapping[str, str]:
    if env is None:
        return os.environ
    require_type("env", env, dict[str, str])
    return env


def require_callable(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise _wrong(name, "a function", value)


def aliases_of(aliases: Mapping[str, str] | None) -> Mapping[str, str]:
    require_type("aliases", aliases, dict[str, str] | None)
    return aliases or {}
