"""A rank's memory as a stacked bar, readable without colour."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from rich.text import Text

from vramfit.report.lines import number
from vramfit.result import Rank, Verdict


class _Segment(NamedTuple):
    items: tuple[str, ...]
    glyph: str
    ascii_glyph: str
    colour: str = ""


_SEGMENTS = {
    "other processes": _Segment((), "×", "x"),  # noqa: RUF001
    "CUDA and NCCL": _Segment(
        ("cuda_context", "communication", "exchange_buffers", "runner_buffers"), "•", "o"
    ),
    "unexplained": _Segment(("unexplained",), "?", "?"),
    "weights": _Segment(("weights", "lora_slots"), "█", "#", "blue"),
    "draft": _Segment(("draft_weights",), "▓", "%", "magenta"),
    "workspaces": _Segment(
        ("moe_workspace", "activations", "attention_workspace"), "▒", "=", "yellow"
    ),
    "staging": _Segment(("load_staging", "draft_staging"), "▒", "=", "yellow"),
    "graphs": _Segment(("cuda_graphs",), "≡", "g", "cyan"),
    "KV cache": _Segment((), "░", "+", "green"),
    "unused": _Segment((), "·", ".", "dim"),
    "over": _Segment((), "!", "!", "bold red"),
}
_LOADING = ("other processes", "CUDA and NCCL", "weights", "draft", "staging")


def _sizes(verdict: Verdict, rank: Rank) -> tuple[dict[str, int], int]:
    """What the launch asks of the rank, and by how much its failing phase overflows."""
    items = {item.name: item.bytes for item in rank.items}
    sizes = {}
    for name, segment in _SEGMENTS.items():
        sizes[name] = max(sum(items.get(item, 0) for item in segment.items), 0)
    sizes["other processes"] = rank.gpu.used_bytes
    failing = verdict.problem.phase if verdict.problem else None
    over_bytes = needed_bytes = 0
    for phase in rank.phases:
        if phase.name == failing:
            over_bytes = max(phase.peak_bytes - phase.limit_bytes, 0)
        if phase.name == "kv_cache":
            needed_bytes = phase.peak_bytes
    if over_bytes and failing in ("load", "draft_load"):
        return {name: sizes[name] for name in _LOADING}, over_bytes
    sizes["staging"] = 0
    sizes["KV cache"] = max(items.get("kv_cache", 0), needed_bytes)
    if failing == "mamba_cache":
        sizes["KV cache"] += over_bytes
    return sizes, over_bytes


def _cells(sizes: dict[str, int], over_bytes: int, total_bytes: int, room: int) -> list[list[str]]:
    """The segment of each cell: those within the card, and those past its edge."""
    asked_bytes = sum(sizes.values())
    cell_bytes = max(asked_bytes, total_bytes) / room
    cells = []
    for name, size_bytes in sizes.items():
        if size_bytes:
            cells += [name] * max(round(size_bytes / cell_bytes), 1)
    edge = max(min(round(total_bytes / cell_bytes), room), 1)
    most_cells = room if asked_bytes > total_bytes else edge
    widest = max(sizes, key=sizes.__getitem__)
    while len(cells) > most_cells and widest in cells:
        cells.remove(widest)  # rounding up the small segments comes out of the largest
    if over_bytes:
        count = min(max(round(over_bytes / cell_bytes), 1), len(cells))
        cells[-count:] = ["over"] * count
    cells += ["unused"] * (edge - len(cells))
    return [cells[:edge], cells[edge:]]


def bar_lines(verdict: Verdict, rank: Rank, width: int, ascii_only: bool) -> Iterator[Text]:
    def drawn(names: list[str]) -> Text:
        text = Text()
        for name, run in groupby(names):
            segment = _SEGMENTS[name]
            glyph = segment.ascii_glyph if ascii_only else segment.glyph
            text.append(glyph * len(list(run)), segment.colour)
        return text

    sizes, over_bytes = _sizes(verdict, rank)
    within, past = _cells(sizes, over_bytes, rank.gpu.total_bytes, width - 3)
    yield Text.assemble(("[", "bold"), drawn(within), ("]", "bold"), drawn(past))
    legend = Text()
    for name, size_bytes in {**sizes, "over": over_bytes}.items():
        if size_bytes:
            entry = f" {name} {number(size_bytes)}  "
            if len(legend) + len(entry) > width:
                yield legend
                legend = Text()
            legend += drawn([name]) + entry
    yield legend
