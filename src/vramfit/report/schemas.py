"""The schema of each JSON document. Any command may print an error in place of its own."""

from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter

from vramfit.result import ErrorDocument, Explanation, Placements, Verdict


@dataclass(frozen=True, kw_only=True)
class _Where:
    file: str
    line: int
    name: str | None
    expect: str
    passed: bool


@dataclass(frozen=True, kw_only=True)
class GateVerdict(_Where, Verdict):
    """One launch that was checked."""


@dataclass(frozen=True, kw_only=True)
class GateError(_Where, ErrorDocument):
    """One launch that could not be checked."""


@dataclass(frozen=True)
class GateDocument:
    """`--format jsonl` prints the launches alone, one a line."""

    launches: list[GateVerdict | GateError]


SCHEMAS = {
    "check": Verdict | ErrorDocument,
    "fit": Placements | ErrorDocument,
    "explain": Explanation | ErrorDocument,
    "gate-report": GateDocument | ErrorDocument,
    "error": ErrorDocument,
}


def schema_of(kind: Any) -> dict[str, Any]:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **TypeAdapter(kind).json_schema(),
    }
