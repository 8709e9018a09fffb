"""The class of each flag, key and variable, from classes.toml."""

import tomllib
from pathlib import Path

_FILE = tomllib.loads(Path(__file__).with_name("classes.toml").read_text())
HARMLESS_VALUES: dict[str, list[str]] = _FILE["harmless_values"]
CLOSED: list[str] = _FILE["closed"].split()
LISTED: list[str] = _FILE["listed"].split()
UNDECLARED: list[str] = _FILE["undeclared"].split()


def classes() -> dict[str, dict[str, object]]:
    found = {}
    for group in _FILE["group"]:
        row = {key: group[key] for key in ("class", "only_with", "after_load") if key in group}
        paths = group.get("names", "").split()
        for flag, keys in group.get("keys", {}).items():
            paths += [f"{flag}.{key}" for key in keys.split()]
        for path in paths:
            assert path not in found, f"{path} is classed twice"
            found[path] = row
    return found
