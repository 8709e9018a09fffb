"""Find the unclassified values that a launch repeats under a classified name.

Classification alone would print a token that a script passes as `--served-model-name "$TOKEN"`.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vramfit.redaction.names import is_credential_name
from vramfit.redaction.value_types import ValueType

# A shorter value occurs inside other text by chance.
_MIN_SECRET_LENGTH = 8


class Secret(NamedTuple):
    value: str
    variable_name: str
    is_credential: bool  # its name says so, and it is then redacted in keywords too


def _is_path_or_flag(value: str) -> bool:
    """Return whether `value` is a path, a repository ID or a long flag."""
    is_path = "/" in value and ValueType.NAME.matches(value)
    return is_path or re.fullmatch(r"--[a-z][\w-]*", value) is not None


def select_secrets(named_values: Iterable[tuple[str, str]], is_ambient: bool) -> Iterator[Secret]:
    """Yield the values to search for, from pairs of a variable's name and its value.

    Of vramfit's own environment, only credentials count: a branch's name must not change a report.
    """
    for name, value in named_values:
        if len(value) < _MIN_SECRET_LENGTH or ValueType.NUMBER.matches(value):
            continue
        if is_credential_name(name):
            yield Secret(value, name, is_credential=True)
        elif not (is_ambient or _is_path_or_flag(value)):
            yield Secret(value, name, is_credential=False)
