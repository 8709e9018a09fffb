"""Text as a file holds it, with gaps where a value cannot be known without running something."""

import re
import shlex
from collections.abc import Callable, Iterable
from enum import Enum
from itertools import count, groupby

from msgspec import Struct

from vramfit.errors import InputError

_FLAG = re.compile(r"--?[A-Za-z]")
_NAME = re.compile(r"[A-Za-z_]\w*")


Choice = tuple[int, ...]  # one visit to one branch of a script


class Reason(Enum):
    UNSET = "is not set"
    BRANCH = "depends on a branch"
    COMMAND = "depends on a command"
    UNREAD = "may be set by something that vramfit cannot read"
    MISSING = "may be set by a script that is missing from the repository"
    SECRET = "may come from a Secret"
    CLUSTER = "comes from the cluster"
    TEMPLATE = "is filled in by a template"


class Gap(Struct, frozen=True):
    name: str  # the variable that would fill it, if there is one
    reason: Reason
    line: int
    choice: Choice | None = None  # taking one side of this branch may close the gap
    splits: bool = False  # it may be any number of words
    may_launch: bool = False  # one side of its branch gives it a server's command
    may_call: bool = False  # or the name of a function
    is_derived: bool = False  # it is computed from `name`, or is only a part of that value

    @property
    def may_export(self) -> bool:
        """Whether what it hides may set the engine's own variables."""
        return self.reason not in (Reason.SECRET, Reason.MISSING)

    @property
    def is_variable(self) -> bool:
        """Whether it is the whole value of the variable `name`."""
        return not self.is_derived and _NAME.fullmatch(self.name) is not None

    def is_same_value(self, other: Gap) -> bool:
        """Return whether `other`, a gap of the same variable, stands for the same value."""
        if self.reason is not other.reason:
            return False
        is_assigned = self.reason in (Reason.COMMAND, Reason.BRANCH)
        return not is_assigned or self.line == other.line

    @property
    def placeholder(self) -> str:
        name = self.name if _NAME.fullmatch(self.name) else "VALUE"
        return f"${{{name}}}"

    def describe(self) -> str:
        where = f"{self.reason.value} (line {self.line})"
        if self.name.isdecimal():
            return f"Argument {self.name} {where}: supply it with `args` in the gate file."
        if self.name:
            return (
                f"{self.name} {where}: supply it with --var {self.name}=VALUE, or in the gate file."
            )
        if self.reason is Reason.TEMPLATE:
            return f"A value {where}: gate the rendered file."
        if self.reason is Reason.UNREAD:
            return (
                f"Line {self.line} may set any variable, from something that vramfit cannot read. "
                "If that is a file that is missing or outside the repository, name a copy, or an "
                "empty file, with --alias PATH=FILE."
            )
        return f"A value {where}: put it in a variable, and supply that with --var."


class Partial(Struct, frozen=True):
    """Text with at least one gap."""

    pieces: tuple[str | Gap, ...]


Text = str | Partial


def unknown(name: str, reason: Reason, line: int) -> Partial:
    return Partial((Gap(name, reason, line),))


def pieces_of(text: Text | Gap) -> tuple[str | Gap, ...]:
    return text.pieces if isinstance(text, Partial) else (text,)


def joined(parts: Iterable[Text | Gap], separator: str = "") -> Text:
    parts = list(parts)
    known = [part for part in parts if isinstance(part, str)]
    if len(known) == len(parts):
        return separator.join(known)
    flat: list[str | Gap] = []
    for index, part in enumerate(parts):
        if index:
            flat.append(separator)
        flat += pieces_of(part)
    pieces: list[str | Gap] = []
    for is_gap, run in groupby(flat, lambda piece: isinstance(piece, Gap)):
        if is_gap:
            pieces += run
        elif text := "".join(map(str, run)):
            pieces.append(text)
    return Partial(tuple(pieces))


def gaps_in(*texts: Text) -> list[Gap]:
    partial = [text for text in texts if isinstance(text, Partial)]
    return [piece for text in partial for piece in text.pieces if isinstance(piece, Gap)]


def first_gap(*texts: Text) -> Gap | None:
    return next(iter(gaps_in(*texts)), None)


def shown(text: Text) -> str:
    """With each gap as `${NAME}`."""
    if isinstance(text, str):
        return text
    return "".join(one if isinstance(one, str) else one.placeholder for one in text.pieces)


def partition(text: Text, separator: str) -> tuple[Text, bool, Text]:
    """At the first separator that is known to be there."""
    pieces = pieces_of(text)
    for index, piece in enumerate(pieces):
        if isinstance(piece, str) and separator in piece:
            before, _, after = piece.partition(separator)
            return joined((*pieces[:index], before)), True, joined((after, *pieces[index + 1 :]))
    return text, False, ""


def split(text: Text, separator: str) -> list[Text]:
    parts, found = [], True
    while found:
        part, found, text = partition(text, separator)
        parts.append(part)
    return parts


def is_flag(word: str) -> bool:
    return _FLAG.match(word) is not None


def flag_groups(words: Iterable[Text]) -> list[list[Text]]:
    """The words before any flag, then each flag with those that follow it."""
    groups: list[list[Text]] = [[]]
    for word in words:
        if is_flag(shown(word)):
            groups.append([])
        groups[-1].append(word)
    return groups


def assignments_in(words: Iterable[Text]) -> dict[str, Text]:
    assigned = {}
    for word in words:
        name, has_value, value = partition(word, "=")
        if has_value and isinstance(name, str) and _NAME.fullmatch(name):
            assigned[name] = value
    return assigned


def split_line(line: str) -> list[str]:
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", line))
    except ValueError as error:
        raise InputError(f"Cannot split the command into words: {error}.") from None


def marked(text: Text) -> tuple[str, dict[str, Gap]]:
    """For parsers that take only text: an unused character stands in for each gap."""
    if isinstance(text, str):
        return text, {}
    used = shown(text)
    unused = (chr(code) for code in count(0xE000) if chr(code) not in used)
    marks = dict(zip(dict.fromkeys(gaps_in(text)), unused, strict=False))
    source = "".join(one if isinstance(one, str) else marks[one] for one in text.pieces)
    return source, {mark: gap for gap, mark in marks.items()}


def split_words(line: Text) -> list[Text]:
    source, gaps = marked(line)
    if not gaps:
        return list(split_line(source))
    return [
        joined(gaps.get(character, character) for character in word) for word in split_line(source)
    ]


def substituted(
    pattern: re.Pattern[str], expand: Callable[[re.Match[str]], Text], text: str
) -> Text:
    parts: list[Text] = []
    end = 0
    for match in pattern.finditer(text):
        parts += [text[end : match.start()], expand(match)]
        end = match.end()
    return joined((*parts, text[end:]))
