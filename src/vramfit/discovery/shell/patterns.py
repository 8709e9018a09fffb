"""Shell patterns, and the `${NAME#...}` family of edits that use them."""

import re
from collections.abc import Iterable
from functools import lru_cache

_CLASSES = {
    "alnum": "a-zA-Z0-9", "alpha": "a-zA-Z", "blank": r" \t", "digit": "0-9", "lower": "a-z",
    "space": r"\s", "upper": "A-Z", "xdigit": "0-9a-fA-F",
}  # fmt: skip
_TOKEN = re.compile(r"\\.|\[[!^]?\]?(?:\[:\w+:\]|\\.|[^\]])*\]|[?*+@!]\(|\*+|.", re.DOTALL)
MAX_WILDCARDS = 6  # each one multiplies the time of a match that fails
MAX_SUBJECT_CHARACTERS = 4096


def with_classes(pattern: str) -> str:
    """POSIX's `[:digit:]` and its kin, in Python's terms."""
    return re.sub(r"\[:(\w+):\]", lambda match: _CLASSES.get(match[1], r"\q"), pattern)


@lru_cache(maxsize=1024)
def regex(pattern: str) -> re.Pattern[str] | None:
    """None for one that Python would read differently."""
    if "[[" in (pattern := with_classes(pattern)) or re.search(r"\[[^\]]*(--|&&|\|\||~~)", pattern):
        return None
    try:
        return re.compile(pattern, re.DOTALL)
    except re.error, OverflowError, RecursionError:
        return None


@lru_cache(maxsize=1024)
def glob(pattern: str) -> re.Pattern[str] | None:
    """A backslash in `pattern` quotes the next character. None for an extended pattern."""
    translated = []
    for token in _TOKEN.findall(pattern):
        if token.startswith("\\") or (len(token) == 1 and token not in "*?"):
            translated.append(re.escape(token[-1]))
        elif token.startswith("["):
            translated.append(re.sub(r"^\[!", "[^", token))
        elif token.endswith("("):
            return None
        else:
            translated.append("." if token == "?" else ".*")
    return regex("".join(translated)) if translated.count(".*") <= MAX_WILDCARDS else None


def _first_match(
    spans: Iterable[tuple[int, int]], text: str, pattern: re.Pattern[str]
) -> tuple[int, int] | None:
    return next((span for span in spans if pattern.fullmatch(text, *span)), None)


def edited(text: str, operator: str, pattern: str, replacement: str = "") -> str | None:
    """None for an edit that is not modelled."""
    if operator in ("^^", ",,", "^", ",") and not pattern:
        length = len(text) if len(operator) == 2 else 1
        change = str.upper if "^" in operator else str.lower
        return change(text[:length]) + text[length:]
    compiled = glob(pattern)
    if not compiled or "&" in replacement or len(text) > MAX_SUBJECT_CHARACTERS:
        return None
    if operator in ("/", "//"):
        if not pattern:
            return text
        return compiled.sub(
            lambda match: replacement if match[0] or not text else "", text, int(operator == "/")
        )
    prefixes = [(0, end) for end in range(len(text) + 1)]
    suffixes = [(start, len(text)) for start in range(len(text) + 1)]
    spans = {
        "#": prefixes, "##": prefixes[::-1], "/#": prefixes[::-1],
        "%": suffixes[::-1], "%%": suffixes, "/%": suffixes,
    }  # fmt: skip
    if operator not in spans:
        return None
    if span := _first_match(spans[operator], text, compiled):
        return text[: span[0]] + replacement + text[span[1] :]
    return text
