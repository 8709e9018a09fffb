"""The tables that scripts/vllm_tables generates from each release's source."""

import json
from functools import cache
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from vramfit.files import package_data

Spans = str  # of releases, as `0.19-0.22 0.30-0.36`
Condition = Literal["experts", "media", "several ranks"]


class Setting(Struct, frozen=True):
    """A flag, a key of a JSON flag, or a variable."""

    effect: Literal["modelled", "harmless", "unmodelled", "unclassed"] = field(name="class")
    releases: Spans
    kind: Literal["int", "float", "literal", "enum", "open", "record"] | None = None
    choices: dict[str, Spans] = {}
    harmless_values: tuple[str, ...] = ()
    only_with: Condition | None = None  # without which it has no effect
    after_load: bool = False  # it cannot change the model or shrink its weights


@cache
def table(name: str) -> dict[str, Any]:
    rows: dict[str, Any] = json.loads(package_data(f"{name}.json", __package__))
    return rows


@cache
def _settings() -> dict[str, msgspec.Raw]:
    data = package_data("settings.json", __package__)
    return msgspec.json.decode(data, type=dict[str, msgspec.Raw])


def setting_paths() -> list[str]:
    return list(_settings())


def setting(path: str) -> Setting | None:
    """By a variable's name, a long flag, or a long flag with its dotted keys."""
    return _decoded(path) if path in _settings() else None


@cache
def _decoded(path: str) -> Setting:
    return msgspec.json.decode(_settings()[path], type=Setting)
