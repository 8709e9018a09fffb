"""One release's source, as syntax trees."""

import ast
import re
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path

from vramfit.version import parse_version

OTHER_PLATFORMS = {"amd", "rocm", "xpu", "cpu", "tpu", "third_party", "benchmarks"}
# A release has over a million lines, so only the modules that these point to are parsed.
CLASS = re.compile(r"\nclass (\w+)\((.*?)\):", re.DOTALL)
DEFINITION = re.compile(r"\n(?:class )?(_?[A-Z]\w+)(?:[(:]| =)")


@cache
def tree_of(path: Path) -> ast.Module:
    return ast.parse(path.read_text())


def bases_of(node: ast.ClassDef) -> list[str]:
    return [ast.unparse(base).partition("[")[0].rpartition(".")[2] for base in node.bases]


def fields_of(node: ast.ClassDef) -> Iterator[tuple[str, ast.AnnAssign]]:
    for field in node.body:
        if isinstance(field, ast.AnnAssign) and isinstance(field.target, ast.Name):
            yield field.target.id, field


class Source:
    def __init__(self, package: Path) -> None:
        self.package = package
        self.version = parse_version(package.parent.name)

    def tree(self, name: str) -> ast.Module:
        return tree_of(self.package / name)

    @cached_property
    def texts(self) -> dict[Path, str]:
        """The modules that can run on NVIDIA's cards, the configs first."""
        paths = sorted(self.package.rglob("*.py"), key=lambda p: (p.parent.name != "config", p))
        return {
            path: path.read_text()
            for path in paths
            if OTHER_PLATFORMS.isdisjoint(path.relative_to(self.package).with_suffix("").parts)
        }

    @cached_property
    def parents(self) -> dict[str, list[str]]:
        """The bases of all classes of each name."""
        found: dict[str, list[str]] = {}
        for text in self.texts.values():
            for name, bases in CLASS.findall(text):
                found.setdefault(name, []).extend(re.findall(r"\w+", bases))
        return found

    @cached_property
    def _homes(self) -> dict[str, Path]:
        homes: dict[str, Path] = {}
        for path, text in self.texts.items():
            for name in DEFINITION.findall(text):
                homes.setdefault(name, path)
        return homes

    def definition(self, name: str) -> ast.ClassDef | ast.expr | None:
        """A class, or the value of a module-level alias."""
        for node in tree_of(self._homes[name]).body if name in self._homes else ():
            if isinstance(node, ast.ClassDef) and node.name == name:
                return node
            if isinstance(node, ast.Assign | ast.AnnAssign):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                if ast.unparse(target) == name:
                    return node.value
        return None

    def lacks(self, name: str, interface: str) -> bool:
        """Whether there is a class of this name, and none of them inherits the interface."""
        ancestors, pending = set(), [name]
        while pending:
            if (ancestor := pending.pop()) not in ancestors:
                ancestors.add(ancestor)
                pending += self.parents.get(ancestor, [])
        return name in self.parents and interface not in ancestors
