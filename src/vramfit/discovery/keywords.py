"""Arguments given by name, as the flags that mean the same."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from vramfit.discovery.text import Text


def flag_of(name: object) -> str:
    return "--" + str(name).replace("_", "-")


def flag_words(
    arguments: Mapping[str, Any], has_negation: Callable[[str], bool] = lambda _: False
) -> list[Text]:
    """A switch that is false is left out, unless it has a `--no-` form."""
    words: list[Text] = []
    for name, value in arguments.items():
        flag = flag_of(name)
        if value is None or (value is False and not has_negation(flag)):
            continue
        if isinstance(value, bool):
            words.append(flag if value else f"--no-{flag[2:]}")
        elif isinstance(value, dict):
            words += [flag, json.dumps(value, default=str)]
        elif isinstance(value, list | tuple):
            words += [flag, *map(str, value)] if value else []
        else:
            words += [flag, str(value)]
    return words
