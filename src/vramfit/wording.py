"""Pieces of sentences."""

from collections.abc import Iterable, Sequence


def listed(words: Sequence[str]) -> str:
    if len(words) < 2:
        return "".join(words)
    return f"{', '.join(words[:-1])} and {words[-1]}"


def nearest_tip(word: str, known: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    nearest = get_close_matches(word[:80], list(known), n=1, cutoff=0.65)
    return f"The nearest is {nearest[0]}." if nearest else None


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"
