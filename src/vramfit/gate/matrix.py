"""The rows of a matrix, from the gate file or from the JSON that a workflow generates."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from vramfit.discovery.boundary import RepositoryBoundary
from vramfit.errors import InputError, error_at
from vramfit.files import read_text

MAX_LAUNCHES = 100_000
Row = dict[str, list[str]]  # each variable's values


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return "" if value is None else json.dumps(value)


def _row(row: Mapping[str, Any]) -> Row:
    return {
        name: [_text(one) for one in (value if isinstance(value, list) and value else [value])]
        for name, value in row.items()
    }


def _combinations(row: Row) -> Iterator[dict[str, str]]:
    for values in product(*row.values()):
        yield dict(zip(row, values, strict=True))


def _size(rows: Sequence[Row]) -> int:
    return sum(math.prod(map(len, row.values())) for row in rows)


def check_size(launches: int, path: Path) -> None:
    if launches > MAX_LAUNCHES:
        raise InputError(
            f"{path}: the matrix has more launches than the limit of {MAX_LAUNCHES:,}."
        )


def _workflow_rows(matrix: dict[str, Any], path: Path) -> list[Any]:
    """GitHub Actions' `include` and `exclude`."""
    axes = _row(
        {name: value for name, value in matrix.items() if name not in ("include", "exclude")}
    )
    check_size(_size([axes]), path)
    added, removed = (
        [
            {name: _text(value) for name, value in row.items()}
            for row in _objects(matrix.get(key, []), path)
        ]
        for key in ("include", "exclude")
    )
    rows = [
        row
        for row in _combinations(axes)
        if row and not any(one.items() <= row.items() for one in removed)
    ]
    new = []
    for extra in added:
        fitting = [
            row for row in rows if all(row[name] == extra[name] for name in axes if name in extra)
        ]
        for row in fitting:
            row.update(extra)
        if not fitting:
            new.append(extra)
    return rows + new


def _objects(rows: Any, path: Path) -> list[dict[str, Any]]:
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{path} must hold JSON objects, one for each row.")
    return rows


def _file_rows(path: Path) -> list[Any]:
    rest, rows = read_text(path).strip(), list[Any]()
    line, decoder = 1, json.JSONDecoder(parse_float=str, parse_int=str)  # 0.20 is not 0.2
    while rest:
        try:
            value, end = decoder.raw_decode(rest)
        except (json.JSONDecodeError, RecursionError) as error:
            raise error_at(
                path, line - 1 + getattr(error, "lineno", 1), "not valid JSON."
            ) from None
        if isinstance(value, dict) and ("include" in value or "exclude" in value):
            value = _workflow_rows(value, path)
        rows += value if isinstance(value, list) else [value]
        after = rest[end:].lstrip()
        line, rest = line + rest.count("\n", 0, len(rest) - len(after)), after
    if not rows:
        raise InputError(f"{path} has no rows.")
    return _objects(rows, path)


def rows_of(
    matrix: Mapping[str, Any] | Sequence[Mapping[str, Any]] | str,
    folder: Path,
    boundary: RepositoryBoundary,
) -> list[Row]:
    if isinstance(matrix, str):
        matrix = _file_rows(boundary.require_inside(folder / matrix))
    return [_row(row) for row in ([matrix] if isinstance(matrix, Mapping) else matrix)]


def launch_count(shared: Sequence[Row], own: Sequence[Row]) -> int:
    return _size(shared) * _size(own)


def combinations(shared: Sequence[Row], own: Sequence[Row]) -> Iterator[dict[str, str]]:
    for first, second in product(shared, own):
        yield from _combinations(first | second)
