"""A log that a person copied: wrapped, quoted, and with their own words around it."""

import re
from collections import Counter

from msgspec import Struct

_QUOTE = re.compile(r"(?m)^[ \t]*(?:> ?)+")
# What a logger or a supervisor puts before each line, and so in the middle of a wrapped sentence.
_PREFIX = re.compile(
    r"(?m)^(?:[\w.-]{1,60} +\| )?(?:\d{4}-\d\d-\d\dT[\d:.+Z-]{8,30} )?"
    r"(?:\([\w =]{1,60}\) |\[rank\d+\]: )*"
    r"(?:[A-Z]{4,8} \d\d-\d\d [\d:.]{8,12} \[[\w./-]{1,80}:\d+\] )?"
)
_TERMINAL_WIDTHS = range(40, 300)
_NEARLY_FULL_COLUMNS = 12
_WORKER = re.compile(
    r"\((?:Worker|EngineCore|VllmWorker)((?:[_ ](?:[A-Z]{2,3}|rank=)\d{1,3})*)[ )]"
)
_RANK = re.compile(r"([A-Z]{2,3}|rank=)(\d+)")
_PROGRAM = re.compile(
    r"(?:[A-Z_][A-Z\d_]*=\S* +)*(?:(?:docker|podman) +run\b|(?<![\w/.-])(?:[\w/.-]*/)?"
    r"(?:vllm +serve|python[\d.]* +-m +vllm\.entrypoints\.[\w.]+) +[\w/.~$\"'-])"
)
_CONTINUED = re.compile(r"[ \t]*\\[ \t]*\n\s*|[ \t]*\n\s*(?=--[a-z])")
_JSON_VALUE = re.compile(r"'\{[^']{0,2000}\}'")
_COMMAND_END = re.compile(r"`| (?:\d?>|\||&|#)|; ")
_ERROR = re.compile(r"Error: |out of memory")
_LONGEST_COMMAND = 16000


class Paste(Struct, frozen=True):
    readings: tuple[str, ...] = ()  # on one line each, the likeliest first
    commands: tuple[str, ...] = ()  # the likeliest first
    ranks: dict[str, int] = {}  # how many of each kind, such as TP, the prefixes show
    names_vllm: bool = False
    has_frontend: bool = False  # a prefix names the API server's process


def _on_one_line(text: str) -> str:
    return " ".join(_PREFIX.sub("", text).split())


def _readings(text: str) -> tuple[str, ...]:
    """An editor wraps between words, and a terminal at its last column, wherever that falls."""
    lines = text.split("\n")
    lengths = Counter(map(len, lines))
    width = max(lengths)
    between_words = _on_one_line(text)
    if width not in _TERMINAL_WIDTHS:
        return (between_words,)
    at_column = _on_one_line("".join(line if len(line) == width else f"{line}\n" for line in lines))
    nearly_full = sum(lengths[width - short] for short in range(1, _NEARLY_FULL_COLUMNS))
    if lengths[width] > max(nearly_full, 1):
        return at_column, between_words
    return between_words, at_column


def _commands(text: str) -> tuple[str, ...]:
    """The one just above the error first, as a report may also show one that works."""
    text = _CONTINUED.sub(" ", _JSON_VALUE.sub(lambda value: " ".join(value[0].split()), text))
    error = _ERROR.search(text)
    error_at, at = error.start() if error else len(text), 0
    above: list[str] = []
    below: list[str] = []
    for line in text.split("\n"):
        is_near = "vllm" in line and len(line) < _LONGEST_COMMAND
        if is_near and (program := _PROGRAM.search(line)):
            command = _COMMAND_END.split(line[program.start() :], maxsplit=1)[0]
            found = above if at <= error_at else below
            found.append(command.strip())
        at += len(line) + 1
    return (*reversed(above), *below)


def _ranks(text: str) -> dict[str, int]:
    counts: dict[str, int] = {}
    for names in set(_WORKER.findall(text)):
        for kind, index in _RANK.findall(names.replace("rank=", "TP")):
            counts[kind] = max(counts.get(kind, 0), int(index) + 1)
    return counts


def read_paste(raw: bytes) -> Paste:
    text = raw.decode("utf-8", "replace").replace("\r\n", "\n").replace("\xa0", " ")
    text = _QUOTE.sub("", text)
    names_vllm = "vllm" in text.lower() or _WORKER.search(text) is not None
    return Paste(_readings(text), _commands(text), _ranks(text), names_vllm, "(APIServer " in text)
