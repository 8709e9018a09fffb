"""Expand words as bash does: parameters, substitutions, splitting and file names."""

import glob
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import Enum, auto

from msgspec.structs import replace

from vramfit.discovery.shell import syntax
from vramfit.discovery.shell.arithmetic import calculate
from vramfit.discovery.shell.patterns import edited
from vramfit.discovery.shell.scope import Scope
from vramfit.discovery.shell.state import (
    Array,
    Key,
    Value,
    array_of,
    as_given,
    items_of,
    open_length,
)
from vramfit.discovery.shell.syntax import Assignment, Literal, Node, Parameter, Part, Word
from vramfit.discovery.text import Gap, Partial, Text, gaps_in, joined, pieces_of

_REFERENCE = re.compile(r"(\w+|[@*#])(?:\[([^\]]+)\])?")


class Kind(Enum):
    QUOTED = auto()
    BARE = auto()  # typed without quotes, so it may be a pattern
    EXPANDED = auto()  # it is split too
    BREAK = auto()  # between the words of `"$@"`


Chunk = tuple[Text, Kind]
_BREAK: Chunk = (" ", Kind.BREAK)
_Found = Text | list[Text] | None  # a list for `[@]`


def _bucket(key: Key) -> int:
    """The order of an associative array. Mirrors hashlib.c:hash_string in bash 5.1."""
    digest = 2166136261
    for byte in str(key).encode(errors="replace"):
        digest = (digest * 16777619 ^ byte) % 2**32
    return digest % 1024


class Expander(Scope, ABC):
    @abstractmethod
    def output_of(self, body: Node) -> Text: ...

    def text(self, word: Word) -> Text:
        """Without splitting, as in an assignment."""
        if isinstance(word, str):
            return word
        return joined([text for text, _ in self._chunks(word)])

    def pattern(self, word: Word) -> Text:
        """With a backslash before each quoted sign."""
        texts: list[Text] = []
        for text, kind in self._chunks(word):
            if kind is Kind.QUOTED and isinstance(text, str):
                texts.append(re.sub(r"(\W)", r"\\\1", text))
            else:
                texts.append(text)
        return joined(texts)

    def words(self, words: Iterable[Word]) -> list[Text]:
        fields: list[Text] = []
        for word in words:
            if isinstance(word, str):
                fields.append(word)
            else:
                fields += self._fields(self._chunks(word))
        return fields

    def separators(self) -> Text:
        ifs = self.scalar("IFS")
        return " \t\n" if ifs is None else ifs

    def split(self, text: str, limit: int = 0) -> list[str] | None:
        """At IFS, with an empty field for white space at an end. None if IFS is unknown."""
        ifs = self.separators()
        if not isinstance(ifs, str):
            return None
        if not ifs:
            return [text]
        blanks = "".join(one for one in ifs if one.isspace()) or "\0"
        return re.split(f"[{blanks}]*[{re.escape(ifs)}][{blanks}]*", text, maxsplit=limit)

    def _fields(self, chunks: list[Chunk]) -> list[Text]:
        if len(chunks) == 1 and chunks[0][1] is Kind.QUOTED:
            return [chunks[0][0]]
        fields: list[list[Chunk]] = [[]]
        for text, kind in chunks:
            if kind is Kind.BREAK:
                fields.append([])
            elif kind is not Kind.EXPANDED:
                fields[-1].append((text, kind))
            else:
                for piece in pieces_of(text):
                    self._add_split(fields, piece)
        return [word for field in fields if field for word in self._file_names(field)]

    def _add_split(self, fields: list[list[Chunk]], piece: str | Gap) -> None:
        if isinstance(piece, Gap):
            fields[-1].append((Partial((replace(piece, splits=True),)), Kind.QUOTED))
            return
        parts = self.split(piece)
        if parts is None:
            fields[-1].append((self.unknown(self.separators(), splits=True), Kind.QUOTED))
            return
        for index, part in enumerate(parts):
            if index:
                fields.append([])
            begins_with_sign = not index and piece.lstrip()[:1] in str(self.separators())
            if part or 0 < index < len(parts) - 1 or (begins_with_sign and piece.strip()):
                fields[-1].append((part, Kind.BARE))

    def _file_names(self, field: list[Chunk]) -> list[Text]:
        word = joined([text for text, _ in field])
        bare = "".join(text for text, kind in field if kind is Kind.BARE and isinstance(text, str))
        if not isinstance(word, str) or not ("*" in bare or "?" in bare):
            return [word]
        if not word.startswith("/") and word.count("*") <= 2:
            for folder in self.state.context.place.folders:
                names = glob.glob(word, root_dir=folder)  # noqa: PTH207
                if not all(self.search.boundary.contains((folder / name).parent) for name in names):
                    return [self.unknown(splits=True)]
                if names:
                    return [*sorted(names)]
        return [self.unknown(splits=True)] if "*" in bare and "/" in word else [word]

    def _chunks(self, word: Word) -> list[Chunk]:
        if isinstance(word, str):
            return [(word, Kind.QUOTED)]
        chunks: list[Chunk] = []
        for part in word:
            chunks += self._part(part)
        return chunks

    def _part(self, part: Part) -> list[Chunk]:
        if isinstance(part, Literal):
            if part.quoted:
                return [(part.text, Kind.QUOTED)]
            return [(part.text, Kind.BARE if isinstance(part.text, str) else Kind.EXPANDED)]
        if isinstance(part, syntax.ProcessSubstitution):
            name = f"/dev/fd/{len(self.state.written) + 100}"
            self.state.written = {**self.state.written, name: self.output_of(part.body)}
            return [(name, Kind.QUOTED)]
        kind = Kind.QUOTED if part.quoted else Kind.EXPANDED
        if isinstance(part, Parameter):
            return self._parameter(part, kind)
        if isinstance(part, syntax.Arithmetic):
            return [(calculate(self.text(part.expression), self), Kind.QUOTED)]
        *start, end = pieces_of(self.output_of(part.body))
        return [(joined([*start, end.rstrip("\n") if isinstance(end, str) else end]), kind)]

    def _key(self, array: Array, index: Word) -> Key | Partial:
        text = self.text(index)
        if gap := open_length(*items_of(array)):
            return self.unknown(Partial((gap,)))
        if array.keyed:
            return text
        number = calculate(text, self)
        if not isinstance(number, str):
            return number
        return int(number) + (self._end(array) if int(number) < 0 else 0)

    @staticmethod
    def _end(array: Array) -> int:
        return max((key for key in array.items if isinstance(key, int)), default=-1) + 1

    def _array(self, name: str) -> Array:
        """The environment holds no arrays, so one that nothing has set is empty."""
        value = self.value(name)
        if isinstance(value, Array):
            return value
        if value is None or (isinstance(value, Partial) and not as_given(value)):
            return Array({})
        if isinstance(value, Partial) and len(value.pieces) == 1:
            value = self.unknown(value, splits=True)
        return array_of([value])

    def _look_up(self, name: str, index: Word | None) -> _Found:
        if name in ("@", "*"):
            return list(self.state.arguments)
        if index is None:
            return self.scalar(name)
        array = self._array(name)
        if index in ("@", "*"):
            return list(array.items.values())
        key = self._key(array, index)
        return self.unknown(key) if isinstance(key, Partial) else array.items.get(key)

    def _found(self, part: Parameter) -> _Found:
        if not part.name:
            return self.unknown()
        found = self._look_up(part.name, part.index)
        if part.prefix == "#":
            if isinstance(found, list):
                return self.unknown(*found) if open_length(*found) else str(len(found))
            return self.unknown(found) if isinstance(found, Partial) else str(len(found or ""))
        if part.prefix != "!":
            return found
        if isinstance(found, list):
            if open_length(*found):
                return [self.unknown(*found, splits=True)]
            return [str(key) for key in self._array(part.name).items]
        if isinstance(found, str) and (reference := _REFERENCE.fullmatch(found)):
            return self._look_up(reference[1], reference[2])
        return self.unknown(found or "")

    def _parameter(self, part: Parameter, kind: Kind) -> list[Chunk]:
        found = self._found(part)
        if part.operator.endswith(("-", "=", "+")):
            if (chunks := self._alternative(part, found, kind)) is not None:
                return chunks
        elif part.operator == ":":
            found = self._slice(part, found)
        elif part.operator and not part.operator.endswith("?"):
            if isinstance(found, list):
                found = [self._edit(part, item) for item in found]
            else:
                found = self._edit(part, found or "")
        if not isinstance(found, list):
            return [(found or "", kind)]
        if part.quoted and "*" in (part.name, part.index):
            ifs = self.separators()
            return [(joined(found, ifs[:1]) if isinstance(ifs, str) else self.unknown(ifs), kind)]
        return [chunk for item in found for chunk in (_BREAK, (item, kind))][1:]

    def _alternative(self, part: Parameter, found: _Found, kind: Kind) -> list[Chunk] | None:
        """For `:-` and its kin. None where the value itself is used."""
        if isinstance(found, list):
            found = joined(found, " ") if found else None
        elif isinstance(found, Partial):
            found = as_given(found) or None
        if isinstance(found, Partial) and len(gaps_in(found)) == len(found.pieces):
            gap = self.unknown(found)
            if part.operator.endswith("="):
                self.store(part.name, gap)
            return [(gap, kind)]
        is_set = bool(found) if part.operator.startswith(":") else found is not None
        if part.operator.endswith("+"):
            if not is_set:
                return [] if "@" in (part.name, part.index) else [("", kind)]
        elif is_set:
            return None
        if part.operator.endswith("="):
            text = self.text(part.operands[0])
            self.assign(Assignment(part.name, part.index, False, (Literal(text, quoted=True),)))
            return [(text, kind)]
        chunks = self._chunks(part.operands[0]) if part.operands[0] else [("", kind)]
        return [(text, Kind.EXPANDED if own is Kind.BARE else own) for text, own in chunks]

    def _slice(self, part: Parameter, found: _Found) -> _Found:
        numbers = [calculate(self.text(operand), self) for operand in part.operands]
        items = found if isinstance(found, list) else [found or ""]
        if gaps_in(*numbers) or open_length(*items) or isinstance(found, Partial):
            gap = self.unknown(*numbers, *items, splits=isinstance(found, list))
            return [gap] if isinstance(found, list) else gap
        if part.name in ("@", "*"):
            items = [self.state.name, *items]
        start, *length = (int(str(number)) for number in numbers)
        size = len(items if isinstance(found, list) else found or "")
        if start < 0:
            start = start + size if start + size >= 0 else size
        end = size
        if length:
            end = start + length[0] if length[0] >= 0 else size + length[0]
        return items[start:end] if isinstance(found, list) else (found or "")[start:end]

    def _edit(self, part: Parameter, text: Text) -> Text:
        pattern = self.pattern(part.operands[0]) if part.operands else ""
        replacement = self.text(part.operands[1]) if part.operands[1:] else ""
        if isinstance(text, str) and isinstance(pattern, str) and isinstance(replacement, str):
            if part.operator == "@Q":
                return "'" + text.replace("'", "'\\''") + "'"
            operator = {"@U": "^^", "@L": ",,"}.get(part.operator, part.operator)
            if (result := edited(text, operator, pattern, replacement)) is not None:
                return result
        return self.unknown(text, pattern, replacement, splits=bool(open_length(text)))

    def assign(self, assignment: Assignment) -> None:
        name, source = assignment.name, assignment.value
        variable = self.state.variables.get(self.target(name))
        index = assignment.index
        if index is None and variable and isinstance(variable.value, Array):
            index = "0"
        value: Value
        if isinstance(source, list):
            old = self._array(name)
            value = self._with(old if assignment.appends else Array({}, old.keyed), source)
        else:
            value = self.text(source)
            before = self._look_up(name, index) if assignment.appends else None
            start = as_given(before) if isinstance(before, str | Partial) else ""
            if variable and "i" in variable.attributes:
                value = calculate(joined([start or "0", "+(", value or "0", ")"]), self)
            else:
                value = joined([start, value])
            if index is not None:
                value = self._with(
                    self._array(name), [syntax.Element(index, (Literal(value, True),))]
                )
        self.store(name, value)

    def _with(self, array: Array, elements: list[syntax.Element]) -> Array:
        items = dict(array.items)
        end = self._end(array)
        for element in elements:
            if element.key is None:
                for word in self.words([element.value]):
                    items[end] = self.unknown(splits=True) if array.keyed else word
                    end += 1
                continue
            key = self._key(Array(items, array.keyed), element.key)
            if isinstance(key, Partial):
                return array_of([self.unknown(key, splits=True)])
            items[key] = self.text(element.value)
            if isinstance(key, int):
                items, end = dict(sorted(items.items())), key + 1
        if array.keyed:
            items = {key: items[key] for key in sorted(items, key=_bucket)}
        return Array(items, array.keyed)

    def remove_element(self, name: str, index: str) -> None:
        array = self._array(name)
        key = self._key(array, index)
        if isinstance(key, Partial):
            self.store(name, array_of([self.unknown(key, splits=True)]))
        else:
            self.store(
                name, replace(array, items={k: v for k, v in array.items.items() if k != key})
            )
