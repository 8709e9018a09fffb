"""The small programs with which scripts build text. None is a use that is not modelled."""

import posixpath
import re
import shlex
import string
from collections.abc import Callable
from itertools import groupby

from vramfit.discovery.shell import patterns
from vramfit.discovery.shell.braces import MAX_WORDS
from vramfit.discovery.shell.printf import unescaped

_SETS = {
    "[:upper:]": string.ascii_uppercase, "A-Z": string.ascii_uppercase, "0-9": string.digits,
    "[:lower:]": string.ascii_lowercase, "a-z": string.ascii_lowercase,
    "[:space:]": string.whitespace,
}  # fmt: skip


def _text(lines: list[str]) -> str:
    return "".join(f"{line}\n" for line in lines)


def _dirname(words: list[str]) -> str | None:
    match [word for word in words if word != "--"]:
        case [path]:
            return (posixpath.dirname(path.rstrip("/") or path) or ".") + "\n"
    return None


def _basename(words: list[str]) -> str | None:
    match [word for word in words if word != "--"]:
        case [path, *suffix] if not path.startswith("-"):
            return posixpath.basename(path.rstrip("/")).removesuffix("".join(suffix)) + "\n"
    return None


def _seq(words: list[str]) -> str | None:
    match = re.fullmatch(
        r"(?:-s ?(.) )?(?:(-?\d{1,9}) )?(?:(-?[1-9]\d{0,8}) )?(-?\d{1,9})", " ".join(words)
    )
    if not match:
        return None
    step = int(match[3] or 1)
    numbers = range(int(match[2] or 1), int(match[4]) + (1 if step > 0 else -1), step)
    if len(numbers) > MAX_WORDS:
        return None
    return (match[1] or "\n").join(map(str, numbers)) + "\n" if numbers else ""


def _sort(words: list[str], text: str) -> str | None:
    """Only numbers: the order of other text depends on the locale."""
    letters, lines = set("".join(words)), text.splitlines()
    if not {"n"} <= letters <= set("-nur") or not all(
        re.fullmatch(r"-?\d{1,18}", x) for x in lines
    ):
        return None
    return _text(sorted(set(lines) if "u" in letters else lines, key=int, reverse="r" in letters))


def _uniq(words: list[str], text: str) -> str | None:
    return None if words else _text([line for line, _ in groupby(text.splitlines())])


def _paste(words: list[str], text: str) -> str | None:
    match = re.fullmatch(r"-s(?: -)?d ?(.)(?: -)?", " ".join(words))
    return match[1].join(text.splitlines()) + "\n" if match else None


def _head(words: list[str], text: str) -> str | None:
    match = re.fullmatch(r"-(?:n ?)?(\d{1,9})", " ".join(words))
    return _text(text.splitlines()[: int(match[1])]) if match else None


def _tail(words: list[str], text: str) -> str | None:
    match = re.fullmatch(r"-(?:n ?)?([1-9]\d{0,8})", " ".join(words))
    return _text(text.splitlines()[-int(match[1]) :]) if match else None


def _wc(words: list[str], text: str) -> str | None:
    counts = {"-l": text.count("\n"), "-w": len(text.split())}
    return f"{counts[words[0]]}\n" if len(words) == 1 and words[0] in counts else None


def _cut(words: list[str], text: str) -> str | None:
    if not (match := re.fullmatch(r"-d ?(.) -f ?([1-9]\d{0,3})", " ".join(words))):
        return None
    index = int(match[2]) - 1
    rows = [line.split(match[1]) for line in text.splitlines()]
    return _text(["".join(row[index : index + 1]) if row[1:] else row[0] for row in rows])


def _tr(words: list[str], text: str) -> str | None:
    sets = [_SETS.get(word) or unescaped(word) for word in words]
    if any(re.search(r".-.|\[.", one) for one in sets):
        return None
    match sets:
        case ["-d", removed]:
            return text.translate(str.maketrans("", "", removed))
        case [old, new] if new and not re.match("-.", old):
            return text.translate(str.maketrans(old, new.ljust(len(old), new[-1])[: len(old)]))
    return None


def _xargs(words: list[str], text: str) -> str | None:
    try:
        return None if words else " ".join(shlex.split(text)) + "\n"
    except ValueError:
        return None


def _grep(words: list[str], text: str) -> str | None:
    letters = set("".join(words[:-1]))
    if not words or not letters <= set("-vqE") or words[-1].startswith("-"):
        return None
    if "E" not in letters and re.search(r"[+?|(){}]|\\[^s.]", words[-1]):
        return None
    if not (pattern := patterns.regex(words[-1])):
        return None
    return _text([x for x in text.splitlines() if bool(pattern.search(x)) != ("v" in letters)])


SOURCES: dict[str, Callable[[list[str]], str | None]] = {
    "basename": _basename, "dirname": _dirname, "seq": _seq,
}  # fmt: skip
FILTERS: dict[str, Callable[[list[str], str], str | None]] = {
    "cut": _cut, "grep": _grep, "head": _head, "paste": _paste, "sort": _sort, "tail": _tail,
    "tr": _tr, "uniq": _uniq, "wc": _wc, "xargs": _xargs,
}  # fmt: skip
