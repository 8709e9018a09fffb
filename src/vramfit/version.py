"""An engine's release."""

import re
from dataclasses import dataclass, field
from functools import cache

_VERSION = re.compile(r"(\d{1,4})\.(\d{1,4})(?:\.(\d{1,9}))?(?:[-+._a-z][\w.+-]*)?")


@dataclass(frozen=True, order=True)
class Version:
    """A candidate, a post-release or a local build counts as the release that it is named after."""

    major: int
    minor: int
    patch: int = 0
    text: str = field(default="", compare=False)  # as it was typed

    def __str__(self) -> str:
        return self.text or f"{self.series}.{self.patch}"

    @property
    def series(self) -> str:
        return f"{self.major}.{self.minor}"


@cache
def parse_version(text: str) -> Version:
    """Raises `ValueError` for text that is no version."""
    text = text.strip().lstrip("vV")
    match = _VERSION.fullmatch(text)
    if not match:
        raise ValueError(f"{text!r} is no version")
    return Version(int(match[1]), int(match[2]), int(match[3] or 0), text)


def bounds(spans: str) -> list[tuple[Version, Version]]:
    """Of spans such as `0.19-0.22 0.30-0.36`."""
    pairs = (span.partition("-") for span in spans.split())
    return [(parse_version(first), parse_version(last)) for first, _, last in pairs]


@cache
def is_in(version: Version, spans: str) -> bool:
    series = Version(version.major, version.minor)
    return any(first <= series <= last for first, last in bounds(spans))
