"""`[ ]`, `[[ ]]` and the patterns of `case`."""

import operator
import os
import re
from collections.abc import Sequence

from vramfit.discovery.shell import patterns
from vramfit.discovery.shell.arithmetic import calculate
from vramfit.discovery.shell.disk import Disk
from vramfit.discovery.shell.state import (
    Doubt,
    Status,
    array_of,
    as_given,
    doubt_about,
    negated,
    open_length,
)
from vramfit.discovery.shell.syntax import Test
from vramfit.discovery.text import Partial, Text, gaps_in

_NUMERIC = {
    "-eq": operator.eq, "-ne": operator.ne, "-lt": operator.lt,
    "-le": operator.le, "-gt": operator.gt, "-ge": operator.ge,
}  # fmt: skip
_TEXTUAL = {
    "=": operator.eq,
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    ">": operator.gt,
}
_FILE_TESTS = {
    "-e": os.path.exists,
    "-r": os.path.exists,
    "-f": os.path.isfile,
    "-d": os.path.isdir,
}
_INTEGER = re.compile(r"\s*[-+]?\d{1,19}\s*")
_MISUSE = 2


def status_of(holds: object) -> Status:
    return 0 if holds else 1


def _undecided(status_as_given: Status, *texts: Text) -> Status:
    """A variable that is not set may be the caller's to give. Empty is its likely value."""
    if any(gaps_in(as_given(text)) for text in texts):
        return doubt_about(*texts)
    return Doubt(likely=status_as_given == 0)


def matches(text: Text, pattern: Text) -> Status:
    if pattern == "*":
        return 0
    if isinstance(text, str) and isinstance(pattern, str):
        compiled = patterns.glob(pattern)
        return status_of(compiled.fullmatch(text)) if compiled else Doubt()
    given = as_given(text), as_given(pattern)
    if gaps_in(*given):
        return doubt_about(text, pattern)
    return _undecided(matches(*given), text, pattern)


def _unary(shell: Disk, sign: str, text: Text) -> Status:
    if sign == "-v" and isinstance(text, str) and text.isidentifier():
        value = shell.scalar(text)
        if isinstance(value, Partial):
            return doubt_about(value) if as_given(value) else 1
        return status_of(value is not None)
    if sign == "-z":
        return negated(_unary(shell, "-n", text))
    if sign == "-n":  # like `${X:-}`, this asks whether it was given
        text = as_given(text)
        if isinstance(text, Partial) and len(gaps_in(text)) == len(text.pieces):
            return doubt_about(text)
        return status_of(text)
    if sign in _FILE_TESTS and isinstance(text, str):
        if not text:
            return 1
        if sign != "-d" and shell.was_written(text):
            return 0
        if path := shell.own_path(text):
            return status_of(_FILE_TESTS[sign](path))
    return doubt_about(text, likely=False)


def _binary(left: Text, sign: str, right: Text) -> Status:
    if not (isinstance(left, str) and isinstance(right, str)):
        given = as_given(left), as_given(right)
        if gaps_in(*given):
            return doubt_about(left, right)
        return _undecided(_binary(given[0], sign, given[1]), left, right)
    if sign in _TEXTUAL:
        return status_of(_TEXTUAL[sign](left, right))
    if sign not in _NUMERIC:
        return Doubt()
    if not (_INTEGER.fullmatch(left) and _INTEGER.fullmatch(right)):
        return _MISUSE
    return status_of(_NUMERIC[sign](int(left), int(right)))


def _either(first: Status, second: Status) -> Status:
    if first == 0 or second == 0:
        return 0
    return first if isinstance(first, Doubt) else second


def single_brackets(shell: Disk, words: Sequence[Text]) -> Status:
    if open_length(*words):
        given = [word for word in map(as_given, words) if word]
        if gaps_in(*given):
            return doubt_about(*words)
        status = single_brackets(shell, given)
        return status if words[0] == "-z" else _undecided(status, *words)
    match words:
        case []:
            return 1
        case [text]:
            return _unary(shell, "-n", text)
        case [left, str(sign), right] if sign in _TEXTUAL or sign in _NUMERIC:
            return _binary(left, sign, right)
        case [str(sign), text] if sign.startswith("-"):
            return _unary(shell, sign, text)
        case _ if "(" in words:
            return Doubt()
        case _ if "-o" in words[1:]:
            at = words.index("-o", 1)
            return _either(
                single_brackets(shell, words[:at]), single_brackets(shell, words[at + 1 :])
            )
        case _ if "-a" in words[1:]:
            at = words.index("-a", 1)
            sides = single_brackets(shell, words[:at]), single_brackets(shell, words[at + 1 :])
            return negated(_either(*map(negated, sides)))
        case ["!", *rest]:
            return negated(single_brackets(shell, rest))
    return Doubt(likely=False)


def _searches(shell: Disk, text: Text, pattern: Text) -> Status:
    compiled = patterns.regex(pattern) if isinstance(pattern, str) else None
    if not (compiled and isinstance(text, str)):
        shell.store("BASH_REMATCH", array_of([shell.unknown(text, pattern, splits=True)]))
        return doubt_about(text, pattern)
    match = compiled.search(text)
    shell.store("BASH_REMATCH", array_of([match[0], *match.groups("")] if match else []))
    return status_of(match)


def double_brackets(shell: Disk, test: Test) -> Status:
    sign, left = test.operator, shell.text(test.operands[0])
    if len(test.operands) == 1:
        return _unary(shell, sign, left)
    if sign == "=~":
        return _searches(shell, left, shell.pattern(test.operands[1]))
    if sign in ("=", "==", "!="):
        status = matches(left, shell.pattern(test.operands[1]))
        return negated(status) if sign == "!=" else status
    right = shell.text(test.operands[1])
    if sign in _NUMERIC:
        left, right = calculate(left, shell), calculate(right, shell)
    return _binary(left, sign, right)
