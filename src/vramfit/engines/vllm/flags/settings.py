"""Check each flag, key and variable against the release, and find those that are not modelled."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from msgspec import Struct

from vramfit.engines.vllm.flags.classification import classify_flag
from vramfit.engines.vllm.flags.values import suffixed_int
from vramfit.engines.vllm.releases import Release
from vramfit.engines.vllm.tables import Condition, Setting, Spans, setting, setting_paths
from vramfit.errors import InputError
from vramfit.redaction.messages import format_value
from vramfit.version import bounds
from vramfit.wording import nearest_tip

# vLLM hands these on to a library, whatever their keys.
OPEN_RECORDS = (
    "--media-io-kwargs",
    "--media-io-kwargs.audio",
    "--media-io-kwargs.image",
    "--media-io-kwargs.video",
    "--mm-processor-kwargs",
    "--mm-processor-kwargs.size",
    "--model-loader-extra-config",
)
_UNSET: tuple[object, ...] = (None, "None", "", {}, [])
_SAME_VALUES = {"false": "0", "true": "1"}


class Unread(Struct, frozen=True):
    """A setting that could move the verdict, and is not modelled."""

    what: str
    after_load: bool = False  # it cannot change the model or shrink its weights
    only_with: Condition | None = None


def absent(what: str, releases: Spans, release: Release) -> InputError:
    """For something that other releases have."""
    earlier = [last for _, last in bounds(releases) if last < release.version]
    if earlier:
        when = f"it was removed after {earlier[-1].series}"
    else:
        when = f"it arrives in {bounds(releases)[0][0].series}"
    return InputError(
        f"vLLM {release.version.series} has no {what}: {when}.",
        "Remove it, or name another release with --vllm.",
    )


def matters(path: str) -> bool:
    """Whether the value of this flag, key or variable can change a verdict."""
    row = setting(path)
    return row is None or row.effect != "harmless"


def _loosely(value: object) -> str:
    text = str(value).strip().lower().replace("-", "_")
    return _SAME_VALUES.get(text, text)


def _quote_value(path: str, value: object) -> str:
    if classify_flag(path) is None:
        return "<redacted>"
    return repr(format_value(str(value))[:80])


def _check_choice(path: str, row: Setting, value: object, release: Release) -> None:
    if row.kind == "literal":
        releases = row.choices.get(str(value))
    else:
        alike = (spans for name, spans in row.choices.items() if _loosely(name) == _loosely(value))
        releases = " ".join(alike) or None
    if releases and not release.is_in(releases):
        raise absent(f"{path} {value}", releases, release)
    if not releases and not (row.kind == "enum" and _loosely(value) == "auto"):
        choices = [name for name, spans in row.choices.items() if release.is_in(spans)]
        tip = nearest_tip(str(value), choices) or f"It takes {', '.join(choices)}."
        raise InputError(f"{path} has no value {_quote_value(path, value)}.", tip)


def _check_number(path: str, row: Setting, value: object) -> None:
    with suppress(ValueError, TypeError):
        if isinstance(value, str):
            (suffixed_int if row.kind == "int" else float)(value)
        if isinstance(value, str | int | float):
            return
    raise InputError(f"{path} must be a number, not {_quote_value(path, value)}.")


def _keys_of(path: str, release: Release) -> list[str]:
    rows = {key: setting(key) for key in setting_paths() if key.rpartition(".")[0] == path}
    return [
        key.rpartition(".")[2] for key, row in rows.items() if row and release.is_in(row.releases)
    ]


def _unread_keys(path: str, row: Setting, keys: dict[str, Any], release: Release) -> list[Unread]:
    found: list[Unread] = []
    for key, value in keys.items():
        child = setting(f"{path}.{key}")
        if child and release.is_in(child.releases):
            found += unread_in(f"{path}.{key}", value, release)
        elif row.kind != "record" or release.stands_in:  # it takes any key
            found.append(Unread(f"the key {key[:80]} of {path}", row.after_load, row.only_with))
        elif child:
            raise absent(f"key {key} in {path}", child.releases, release)
        else:
            tip = nearest_tip(key, _keys_of(path, release))
            raise InputError(f"{path} has no key {key[:80]!r}.", tip)
    return found


def unread_in(path: str, value: Any, release: Release) -> Iterator[Unread]:
    """Raises `InputError` for a key or value that the release refuses."""
    if not (row := setting(path)):
        yield Unread(path)
        return
    if value in _UNSET:
        return
    is_placeholder = isinstance(value, str) and "${" in value
    if row.kind in ("literal", "enum") and not (is_placeholder or release.stands_in):
        _check_choice(path, row, value, release)
    elif row.kind in ("int", "float") and row.effect != "modelled" and not is_placeholder:
        _check_number(path, row, value)
    if row.kind == "record" and not isinstance(value, dict) and not is_placeholder:
        raise InputError(f"{path} must be a JSON object.")
    if isinstance(value, dict) and (row.kind == "record" or path in OPEN_RECORDS):
        keys = _unread_keys(path, row, value, release)
        if row.effect in ("modelled", "harmless"):
            yield from keys
    is_usual = _loosely(value) in map(_loosely, row.harmless_values)
    if row.effect in ("unmodelled", "unclassed") and not is_usual:
        yield Unread(path, row.after_load, row.only_with)
