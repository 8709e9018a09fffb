"""The terminal: where text goes, how wide and whether in colour."""

import os
import shutil
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, TextIO

from rich.text import Text

from vramfit.errors import OutputError, VramfitError
from vramfit.report.lines import plain, render

if TYPE_CHECKING:
    from vramfit.checkpoint.reader import Progress

_NARROWEST, _WIDEST = 40, 100


def width() -> int:
    return min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST)


def ascii_only(stream: TextIO | None = None) -> bool:
    return not ((stream or sys.stdout).encoding or "").lower().startswith("utf")


def emit(text: str, stream: TextIO | None = None, encoding: str = "utf-8") -> None:
    """Documents are UTF-8 whatever the locale."""
    stream = stream or sys.stdout
    try:
        stream.buffer.write(f"{text}\n".encode(encoding, "backslashreplace"))
        stream.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())  # or the flush at exit fails too
        # A reader may have seen enough, and the exit code still tells the verdict.
        if not isinstance(error, BrokenPipeError):
            raise OutputError(f"Cannot write the output: {error.strerror}.") from None


def show(lines: Iterable[Text], stream: TextIO | None = None) -> None:
    stream = stream or sys.stdout
    wanted = os.environ.get("FORCE_COLOR") or (stream.isatty() and os.environ.get("TERM") != "dumb")
    colour = bool(wanted) and not os.environ.get("NO_COLOR")
    emit(render(lines, colour=colour), stream, stream.encoding)


@contextmanager
def header_progress() -> Iterator[Progress | None]:
    """A bar on standard error, drawn only on a terminal and once there are shards to wait for."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield None
        return
    with ExitStack() as stack:
        bars: list[Any] = []

        def update(done: int, total: int) -> None:
            if total < 8:
                return
            if not bars:
                from rich.console import Console
                from rich.progress import Progress

                bar = stack.enter_context(
                    Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
                )
                bars.append((bar, bar.add_task("Reading headers")))
            bar, task = bars[0]
            bar.update(task, completed=done, total=total)

        yield update


def show_error(error: VramfitError) -> None:
    lines = [Text.assemble(("Error: ", "bold red"), plain(error.message))]
    if error.tip:
        lines.append(plain(error.tip))
    show(lines, sys.stderr)
