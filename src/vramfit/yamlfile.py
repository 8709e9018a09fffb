"""YAML with line numbers, and with limits on depth and alias expansion."""

from pathlib import Path
from typing import Any

import yaml

from vramfit.errors import InputError, error_at
from vramfit.files import read_bytes

MAX_NODES = 500_000
MAX_DEPTH = 100
REPLACING_TAGS = ("!override", "!reset")  # Compose's
_NUMBERS = ("tag:yaml.org,2002:int", "tag:yaml.org,2002:float", "tag:yaml.org,2002:timestamp")


class Text(str):
    """A scalar, with the line on which its text begins."""

    line = 1
    tag = ""


class Number(Text):
    """A number as it was typed, so that the release `0.20` does not become 0.2."""


class Table(dict[Any, Any]):
    line = 1
    tag = ""


class Items(list[Any]):
    line = 1
    tag = ""


class Documents(list[Any]):
    repeated_key: Text | None = None

    def check_keys(self, path: Path) -> None:
        """For the formats that refuse a key given twice. The others take its last value."""
        if key := self.repeated_key:
            raise error_at(path, key.line, f"not valid YAML: the key {key!r} is given twice.")


class _Loader(yaml.CSafeLoader):
    repeated_key: Text | None = None

    def text(self, node: yaml.Node) -> Text:
        assert isinstance(node, yaml.ScalarNode)
        text = (Number if node.tag in _NUMBERS else Text)(node.value)
        text.line = node.start_mark.line + (2 if node.style in ("|", ">") else 1)
        return text

    def table(self, node: yaml.MappingNode) -> Table:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    self.repeated_key = self.repeated_key or self.text(key)
                seen.add(key.value)
        return Table(self.construct_mapping(node, deep=True))

    def anything(self, node: yaml.Node) -> Any:
        value: Text | Table | Items
        if isinstance(node, yaml.MappingNode):
            value = self.table(node)
            value.line = node.start_mark.line + 1
        elif isinstance(node, yaml.SequenceNode):
            value = Items(self.construct_sequence(node, deep=True))
            value.line = node.start_mark.line + 1
        else:
            value = self.text(node)
        if node.tag in REPLACING_TAGS:
            value.tag = node.tag
        return value


for _tag in (*_NUMBERS, *(f"tag:yaml.org,2002:{kind}" for kind in ("str", "map", "seq")), None):
    _Loader.add_constructor(_tag, _Loader.anything)


def _check_size(data: bytes, path: Path) -> None:
    """Count what the aliases expand to from the event stream, before anything is built."""
    total = 0
    anchored: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(data, yaml.CSafeLoader):
        if isinstance(event, yaml.AliasEvent):
            recursive = any(anchor == event.anchor for anchor, _ in opened)
            total += MAX_NODES if recursive else anchored.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            anchored[anchor] = total - start
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = len(event.value) // 64  # long text counts as many values
            total += anchored[event.anchor]
        total += 1
        if total > MAX_NODES or len(opened) > MAX_DEPTH:
            raise InputError(
                f"{path} is past the YAML limits of {MAX_NODES:,} values, aliases expanded, "
                f"and {MAX_DEPTH} levels."
            )


def load_documents(path: Path, text: str | None = None, unique_keys: bool = False) -> Documents:
    """`text` stands in for a file that a script would write."""
    data = read_bytes(path) if text is None else text.encode(errors="replace")
    try:
        _check_size(data, path)
        loader, documents = _Loader(data), Documents()
        while loader.check_node():
            if (document := loader.get_data()) is not None:
                documents.append(document)
        documents.repeated_key = loader.repeated_key
        if unique_keys:
            documents.check_keys(path)
        return documents
    except yaml.MarkedYAMLError as error:
        # Not str(error): it quotes the line, which may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise error_at(
            path,
            line,
            f"not valid YAML: {error.problem}.",
            "Look there for a tab, a no-break space, a code fence or a missing quote.",
        ) from None
    except yaml.YAMLError as error:
        raise InputError(f"{path}: not valid YAML: {getattr(error, 'reason', error)}.") from None


def plain(value: Any) -> Any:
    """The value as an ordinary YAML reader gives it."""
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, Number):
        try:
            number = yaml.load(str(value), yaml.CSafeLoader)
        except ValueError:
            return str(value)
        return number if isinstance(number, int | float) else str(value)
    return value if isinstance(value, bool | None) else str(value)
