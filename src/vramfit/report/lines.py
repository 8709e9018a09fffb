"""Styled lines, wrapped to a width. Everything that enters them is text, never markup."""

import io
import re
from collections.abc import Iterable, Iterator, Sequence

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from vramfit.quoting import escape_control_characters
from vramfit.units import GIB

# The terminal's own eight colours, which every theme keeps readable.
VERDICT_STYLES = {
    "fits": "bold green",
    "fails": "bold red",
    "error": "bold red",
    "tight": "bold yellow",
    "unknown": "bold magenta",
}
LABEL_WIDTH = 9
_GLUE = "\u2800"  # a blank that rich does not break at, as it does at a no-break space
_BEFORE_UNIT = re.compile(r"(?<=\d) (?=[GM]i?B|tokens|x )")

# It is wide enough to cut nothing: commands and paths must stay whole.
_CONSOLE = Console(
    file=io.StringIO(), width=2**20, force_terminal=True, color_system="standard", no_color=False
)


def plain(text: str, style: str = "") -> Text:
    return Text(escape_control_characters(text), style)


def labelled(label: str, text: Text, style: str = "bold") -> Text:
    return Text.assemble((f"{label} ".ljust(LABEL_WIDTH), style), text)


def wrapped(
    label: str,
    text: str,
    width: int,
    label_style: str = "bold",
    indent: int = LABEL_WIDTH,
    style: str = "",
) -> Iterator[Text]:
    """With the label in the margin, or at the head of the text if there is none."""
    body = Text()
    body.append(_BEFORE_UNIT.sub(_GLUE, escape_control_characters(text)), style)
    if label and not indent:
        body, label = Text.assemble((label, label_style), " ", body), ""
    longest_word = max(map(cell_len, body.plain.split()), default=0)  # which must stay whole
    for line in body.wrap(_CONSOLE, max(width - indent, longest_word)):
        line.plain = line.plain.replace(_GLUE, " ")
        yield Text.assemble((label, label_style), " " * (indent - len(label)), line)
        label = ""


def unbroken(text: str) -> str:
    return text.replace(" ", _GLUE)


def phrases(parts: Iterable[str]) -> str:
    """A list that wraps between its entries."""
    return ", ".join(map(unbroken, parts))


def number(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.2f}"


def table(
    header: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int] = ()
) -> Iterator[Text]:
    """Aligned columns, with those in `right` flush right. A verdict gets its colour."""
    from rich.table import Table

    grid = Table(box=None, pad_edge=False, header_style="bold")
    for index, title in enumerate(header):
        grid.add_column(Text(title), justify="right" if index in right else "left", no_wrap=True)
    for row in rows:
        grid.add_row(*(plain(cell, VERDICT_STYLES.get(cell, "")) for cell in row))
    for segments in _CONSOLE.render_lines(grid, pad=False):
        yield Text.assemble(*((segment.text, segment.style or "") for segment in segments))


def render(lines: Iterable[Text], colour: bool) -> str:
    if not colour:
        return "\n".join(line.plain.rstrip() for line in lines)
    text = Text("\n").join(lines)
    with _CONSOLE.capture() as captured:
        _CONSOLE.print(text, end="", soft_wrap=True)
    return captured.get()
