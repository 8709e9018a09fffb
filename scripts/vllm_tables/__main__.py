"""Rebuild vLLM's generated tables.

    PYTHONPATH=scripts python -m vllm_tables FOLDER

FOLDER holds one unzipped wheel for each minor release, in a folder named after its version.
Releases older than the oldest that is modelled only tell when a flag was removed.
"""

import json
import sys
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from pathlib import Path

from config_fields import PACKAGE

from vllm_tables.classes import CLOSED, HARMLESS_VALUES, LISTED, UNDECLARED, classes
from vllm_tables.flags import NO_DEFAULT, Setting, flags_of, settings_of
from vllm_tables.registries import architectures_of, connectors_of, variables_of
from vllm_tables.source import Source, tree_of
from vramfit.engines.behaviour import Behaviour
from vramfit.engines.vllm.releases import OLDEST, Release

DATA = PACKAGE / "engines" / "vllm" / "data"


class Tables:
    def __init__(self) -> None:
        self.series: list[str] = []
        self.flags: dict[str, tuple[str, str]] = {}
        self.spellings = defaultdict(set)
        self.settings: dict[str, dict[str, Setting]] = defaultdict(dict)
        self.architectures = defaultdict(lambda: defaultdict(set))
        self.connectors = defaultdict(lambda: defaultdict(set))

    def read(self, source: Source) -> None:
        series, flags = source.version.series, list(flags_of(source))
        self.series.append(series)
        for flag in flags:
            for name in flag.names:
                self.flags[name] = flag.names[0], flag.arity
                self.spellings[name].add(series)
        if source.version < OLDEST:
            return
        settings = list(variables_of(source))
        for flag in flags:
            settings += settings_of(flag.names[0], flag.field, source)
        undeclared = [Setting(path, "other", [], NO_DEFAULT) for path in UNDECLARED]
        for setting in undeclared + settings:
            self.settings[setting.path][series] = setting
        for table, found in (
            (self.architectures, architectures_of(source)),
            (self.connectors, connectors_of(source)),
        ):
            for name, traits in found.items():
                for trait in traits:
                    table[name][trait].add(series)

    def spans(self, held: Iterable[str]) -> str:
        """As `0.19-0.22 0.30-0.30`."""
        runs = [list(run) for holds, run in groupby(self.series, set(held).__contains__) if holds]
        return " ".join(f"{run[0]}-{run[-1]}" for run in runs)

    def setting_row(self, path: str, classed: dict) -> dict:
        by_series = self.settings[path]
        *_, newest = by_series.values()
        row = {"class": "unclassed", **classed, "releases": self.spans(by_series)}
        kinds = {setting.kind for setting in by_series.values()}
        if path in CLOSED:
            kinds = {"enum"}
        if kinds <= {"literal", "enum"} or path in LISTED:
            row["kind"] = min(kinds - {"literal"}, default="literal")
            choices = defaultdict(set)
            for series, setting in by_series.items():
                for choice in setting.choices:
                    choices[choice].add(series)
            row["choices"] = {choice: self.spans(held) for choice, held in choices.items()}
        elif len(kinds) == 1 and newest.kind in ("int", "float", "record"):
            row["kind"] = newest.kind
        if row["class"] == "unmodelled":
            row["harmless_values"] = list(HARMLESS_VALUES.get(path, []))
            defaults = {repr(setting.default) for setting in by_series.values()}
            if len(defaults) == 1 and isinstance(newest.default, str | int | float):
                row["harmless_values"].append(str(newest.default))
        return row

    def write(self) -> None:
        flags = {name: [*row, self.spans(self.spellings[name])] for name, row in self.flags.items()}
        write("flags.json", flags)
        classed = classes()
        rows = {path: self.setting_row(path, classed.get(path, {})) for path in self.settings}
        write("settings.json", rows)
        for name, table in (("architectures", self.architectures), ("connectors", self.connectors)):
            traits = {
                key: {trait: self.spans(held) for trait, held in row.items()}
                for key, row in table.items()
            }
            write(f"{name}.json", traits)
        print("Unclassed:", *(path for path in rows if path not in classed))


def write(name: str, rows: dict) -> None:
    lines = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in sorted(rows.items()))
    (DATA / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def lost_sources(sources: list[Source]) -> Iterable[str]:
    """The rows of the release table whose place is in no release."""
    for name, row in vars(Release).items():
        if isinstance(row, Behaviour):
            module, _, word = row.source.partition(":")
            stem = module.replace(".", "/")
            paths = [s.package / f for s in sources for f in (f"{stem}.py", f"{stem}/__init__.py")]
            if not any(path.exists() and word in path.read_text() for path in paths):
                yield name


def main(folder: str) -> None:
    tables, sources = Tables(), [Source(path) for path in Path(folder).glob("*/vllm")]
    for source in sorted(sources, key=lambda source: source.version):
        tables.read(Source(source.package))  # a fresh one, so that its trees are freed
        tree_of.cache_clear()
    tables.write()
    print("Release rows without their source:", *lost_sources(sources))


if __name__ == "__main__":
    main(sys.argv[1])
