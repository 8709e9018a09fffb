"""The tables of `fit` and `gpus`."""

import re
from collections.abc import Iterator, Sequence

from rich.text import Text

from vramfit.hardware.catalog import catalog, entries_named, instances, slices
from vramfit.hardware.gpu import Gpu
from vramfit.report.lines import number, table, wrapped
from vramfit.report.terminal import engine_text
from vramfit.result import Placement, Placements
from vramfit.units import GIB

_NODE_CARDS = 8
_MOST_UNIFIED_CARDS = 2


def _short(name: str) -> str:
    return (
        name.removeprefix("NVIDIA ")
        .removeprefix("GeForce ")
        .removesuffix(" Edition")
        .replace(" Blackwell", "")
        .replace(" Workstation", "")
    )


def _placement_row(one: Placement) -> tuple[str, ...]:
    assert one.capacity
    layout, args = one.layout, one.args or []
    if "--max-num-seqs" in args:
        layout = f"{layout}, {args[args.index('--max-num-seqs') + 1]} seqs"
    return (
        _short(one.gpu),
        f"{one.total_bytes / GIB:.0f}",
        str(one.cards),
        f"{layout}{'*' if one.env else ''}",
        f"{one.max_model_len:,}",
        f"{one.capacity.requests:,.1f}",
    )


def _is_sensible(one: Placement) -> bool:
    """Without NVLink, one replica does not usefully span machines."""
    links = {entry.gpu.link for entry in entries_named(one.gpu)}
    most_cards = _MOST_UNIFIED_CARDS if "unified" in links else _NODE_CARDS
    return "nvlink" in links or (one.cards or 0) <= most_cards * (one.replicas or 1)


def _fitted_table(rows: list[tuple[str, ...]], width: int) -> list[Text]:
    """On a narrow terminal, columns go before any line wraps."""
    header = "GPU", "GiB", "Cards", "Layout", "Context", "Requests"
    for columns in ((0, 1, 2, 3, 4, 5), (0, 2, 3, 4, 5), (0, 2, 3, 5), (0, 2, 3)):
        right = [at for at, column in enumerate(columns) if column not in (0, 3)]
        cells = [[row[column] for column in columns] for row in (header, *rows)]
        lines = list(table(cells[0], cells[1:], right))
        if max(map(len, lines)) <= width:
            break
    return lines


def placement_lines(found: Placements, width: int, is_short: bool = False) -> Iterator[Text]:
    fitting = [one for one in found.gpus if one.cards]
    if is_short:
        fitting = list(filter(_is_sensible, fitting)) or fitting
    title = f"The fewest cards for {found.model} on {engine_text(found)}:"
    yield from wrapped("", title, width, indent=0)
    if fitting:
        yield from _fitted_table(list(map(_placement_row, fitting)), width)
    for one in fitting:
        for name, value in (one.env or {}).items():
            yield from wrapped("*", f"{_short(one.gpu)}: with {name}={value}", width)
    by_reason: dict[str, list[str]] = {}
    for one in found.gpus:
        if one.reason and not (is_short and fitting):
            by_reason.setdefault(one.reason, []).append(_short(one.gpu))
    for reason, names in by_reason.items():
        yield from wrapped("No fit", f"{', '.join(names)}: {reason}", width)
    for note in found.notes:
        yield from wrapped("Note", note, width)
    if is_short:
        yield from wrapped("", "These are the common cards. --all shows the rest.", width, indent=0)


def gpu_lines(local: Sequence[Gpu], local_error: str | None, width: int) -> Iterator[Text]:
    def row(gpu: Gpu, last: str) -> tuple[str, ...]:
        return _short(gpu.name), f"sm_{gpu.capability}", number(gpu.total_bytes), last

    rows = [row(entry.gpu, "" if entry.measured else "estimated") for entry in catalog()]
    yield from table(("Catalog", "Arch", "GiB", ""), rows, right=(2,))
    yield Text()
    yield from wrapped("MIG", f"As in 'h100 mig 3g.40gb': {', '.join(slices())}.", width)
    families = sorted({re.split(r"\.|-(?=\d)|(?<=_N[CD])", name)[0] for name in instances()})
    yield from wrapped("Cloud", f"As in g5.12xlarge: {', '.join(families)}.", width)
    yield Text()
    if local_error:
        yield from wrapped("", local_error, width, indent=0)
    if not local:
        return
    rows = [row(gpu, ", ".join((f"{number(gpu.used_bytes)} GiB", *gpu.holders))) for gpu in local]
    yield from table(("Local", "Arch", "GiB", "In use"), rows, right=(2,))
