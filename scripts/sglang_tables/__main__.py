"""python -m sglang_tables SOURCES PYTHON

SOURCES holds one unzipped wheel for each release, as SOURCES/1.0.1/sglang. PYTHON is an
interpreter with SGLang's dependencies. Each release's parser is kept as SOURCES/RELEASE.json.
"""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

from vramfit.version import parse_version

HERE = Path(__file__).parent
DATA = HERE.parents[1] / "src/vramfit/engines/sglang/data"
# Lists of architectures in configs.model_config, by the trait that each gives.
LISTS = {
    "hybrid_swa_archs": "swa_pool",
    "piecewise_cuda_graph_disabled_model_archs": "no_piecewise_graphs",
    "multimodal_piecewise_cuda_graph_supported_model_archs": "piecewise_with_media",
    "multimodal_breakable_cuda_graph_supported_model_archs": "breakable_with_media",
    "mm_disabled_models": "media_off",
}
INTEGER_TYPES = ("int", "human_readable_int")


def _flags(folder: Path, python: str) -> Iterator[tuple[str, list[Any]]]:
    dump = folder.with_name(f"{folder.name}.json")
    if not dump.exists():
        env = os.environ | {"PYTHONPATH": str(folder)}
        dump.write_bytes(subprocess.check_output([python, "-P", HERE / "parser.py"], env=env))
    for row in json.loads(dump.read_text().splitlines()[-1]):
        arity = {None: "one", 0: "switch", "?": "optional"}.get(row["nargs"], "many")
        if row["action"] == "DeprecatedAction":
            arity = "removed" if parse_version(folder.name).major else "ignored"
        kind = row["choices"] or (row["type"] if row["type"] in (*INTEGER_TYPES, "float") else None)
        for spelling in row["spellings"]:
            constant = True if row["const"] is None else row["const"]
            if row["action"] == "_StoreFalseAction" or spelling.startswith("--no-"):
                constant = False
            name = re.sub(r"^(tensor|pipeline|data|expert)_parallel_size", _short, row["dest"])
            yield spelling, [name, arity, constant if arity == "switch" else kind]


def _short(match: re.Match[str]) -> str:
    return f"{match[1][0]}p_size"


def _variables(folder: Path) -> set[str]:
    names = set(
        re.findall(r"(?m)^ +(SGL\w+) = Env", (folder / "sglang/srt/environ.py").read_text())
    )
    for path in (folder / "sglang/srt").rglob("*.py"):
        names.update(
            re.findall(r"""(?:env_var|getenv|environ\.get)\(\s*["'](SGL\w+)""", path.read_text())
        )
    return names


def _architectures(folder: Path) -> dict[str, list[str]]:
    traits: dict[str, list[str]] = {}
    for path in (folder / "sglang/srt/models").rglob("*.py"):
        for entry in re.findall(r"(?m)^EntryClass = (\[[^\]]*\]|\w+)", path.read_text()):
            traits |= {name: [] for name in re.findall(r"\b[A-Z]\w+", entry)}
    tree = ast.parse((folder / "sglang/srt/configs/model_config.py").read_text())
    assigned = [node for node in ast.walk(tree) if isinstance(node, ast.Assign)]
    values = {ast.unparse(node.targets[0]): ast.unparse(node.value) for node in assigned}
    for list_name in LISTS.keys() & values.keys():
        included = re.findall(r"\b[A-Z][A-Z\d_]+\b", values[list_name])
        text = " ".join(values.get(name, "") for name in (list_name, *included))
        for name in traits.keys() & set(re.findall(r"'(\w+)'", text)):
            traits[name] = sorted({*traits[name], LISTS[list_name]})
    return traits


def _write(name: str, by_release: dict[str, dict[str, Any]]) -> None:
    """Each row is runs of [first release, last release, value]."""
    lines = []
    for key in sorted({key for rows in by_release.values() for key in rows}):
        runs = []
        for value, run in groupby(by_release, lambda release: by_release[release].get(key)):  # noqa: B023
            releases = list(run)
            if value is not None:
                runs.append([releases[0], releases[-1], value])
        lines.append(f"{json.dumps(key)}: {json.dumps(runs, separators=(',', ':'))}")
    (DATA / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def main() -> None:
    folders = [path.parent for path in Path(sys.argv[1]).glob("[0-9]*/sglang")]
    folders.sort(key=lambda folder: parse_version(folder.name))
    lists = tomllib.loads((HERE / "classes.toml").read_text())
    classes = {name: kind for kind, names in lists.items() for name in names.split()}
    flags = {folder.name: dict(_flags(folder, sys.argv[2])) for folder in folders}
    for rows in flags.values():
        for row in rows.values():
            row.append(classes.get(row[0], "unclassed"))
    _write("flags", flags)
    variables = {
        one.name: {name: classes.get(name, "unclassed") for name in _variables(one)}
        for one in folders
    }
    _write("variables", variables)
    _write("architectures", {folder.name: _architectures(folder) for folder in folders})


if __name__ == "__main__":
    main()
