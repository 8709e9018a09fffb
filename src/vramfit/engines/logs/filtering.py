"""Read a log without the text that only resembles a failure.

That text is the content of requests, errors in warnings, and exceptions that the server handled.
"""

import re
from collections.abc import Iterator
from typing import IO

from vramfit.engines.logs.signs import TRACEBACK_HEADER, Kind, SignMatcher
from vramfit.units import KIB, MIB

BLOCK_BYTES = 64 * KIB
_MAX_LINE_BYTES = MIB
_COLOUR = re.compile(rb"\x1b\[[0-9;?]{0,20}[A-Za-z]")

_REQUEST_MARKERS = (b"Receive", b"Finish: ", b"rompt: ", b"Generated ", b"input", b'"event": ')
_STRING = rb"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
# SGLang shortens a long string to 'start' ... 'end'.
_REQUEST_TEXT = re.compile(
    rb"""(Prompt|prompt|text|content|output|input|input_value|arguments|stop|bad_words)"""
    rb"""(['"]?(?:: |=))(?:%b(?: \.\.\. %b)?|\[(?:%b(?:, | \.\.\. )?)++\])"""
    % (_STRING, _STRING, _STRING)
)
# pydantic's validation error ends with the whole request body.
_REJECTED_INPUT = re.compile(rb"'input': [{[][^\n]*(?=\n)")

_HTTP_SERVER_STARTED = b"Application startup complete"
_TRACEBACK = TRACEBACK_HEADER.encode()
_MARKERS = (_TRACEBACK, b"rror", b"xception", b"of memory", _HTTP_SERVER_STARTED)
_MARKER = re.compile(b"|".join(map(re.escape, _MARKERS)))
# Without it, a name is no longer a sign of an exception, and the rest of the line is kept.
_EXCEPTION_COLON = re.compile(rb": (?:(?<=\wError: )|(?<=Exception: ))")
_WARNING = re.compile(rb"\b(?:WARNING|DEBUG)\b|Warning: |\[W\d{3,4} ")
# After a warning, these show that the line has several log records.
_NEXT_RECORD = re.compile(rb"\b(?:INFO|ERROR)[ :]|most recent call last\):(?!\\n\")\s*\S")
_HANDLED_ERROR = re.compile(
    rb"Exception in ASGI application|Exception ignored|exception was never retrieved"
    rb"|Error in (?:[\w ]{0,40}generator|request|preprocessing)|Request \S+ failed"
    rb"|Invocation of \w+ method failed|error pre-processing request|Failed to compile grammar"
    rb"|Ignore import error|Error in (?:extracting|streaming) tool call|Tool call parsing error"
    rb"|Error trying to handle streaming tool call|\(_report_usage_worker\)"
    rb"|Exception while exporting"
)
# vLLM's API server logs what it caught. What is fatal there has a sign of its own.
_API_SERVER_ERROR = re.compile(rb"\(A(?:PI|pi)Server\w* pid=\d+\) ERROR \d")
# SGLang's records have a timestamp and no level.
_FAILURE_RECORD = re.compile(rb"\d:\d\d(?:\.\d+)?\] .*\b[Ff]ailed\b")
_CHAINED = re.compile(rb"During handling of the above|was the direct cause of|\+-{8,} \d+ -")
# The outermost frame of an exception that no function caught.
_ENTRY_FRAME = re.compile(rb", in (?:<module>|_run_module_as_main|_bootstrap)\s*$")


def remove_request_text(text: bytes) -> bytes:
    if not any(marker in text for marker in _REQUEST_MARKERS):
        return text
    return _REQUEST_TEXT.sub(rb"\1\2''", _REJECTED_INPUT.sub(b"", text))


class _HandledErrorFilter:
    def __init__(self, matcher: SignMatcher) -> None:
        self._matcher = matcher
        self._previous_line = b""
        self._is_serving = False
        self._is_handled = False  # the most recent traceback
        self._is_in_traceback = False  # only for a handled one
        self._is_first_frame = False
        self._is_chained = False

    def filter_block(self, block: bytes) -> bytes:
        if not (self._is_in_traceback or any(marker in block for marker in _MARKERS)):
            self._previous_line = block[block.rfind(b"\n", 0, -1) + 1 :]
            return block
        lines = []
        for line in block.splitlines(keepends=True):
            if self._is_in_traceback or _MARKER.search(line):
                lines.append(self._filter_line(line))
            else:
                lines.append(line)
            self._previous_line = line
        return b"".join(lines)

    def _filter_line(self, line: bytes) -> bytes:
        if _HTTP_SERVER_STARTED in line:
            self._is_serving = True
        if self._is_error_in_warning(line):
            return b"\n"
        if _TRACEBACK in line:
            return self._begin_traceback(line)
        if _CHAINED.search(line) or _CHAINED.search(self._previous_line):
            self._is_chained = True
        if self._is_in_traceback:
            return self._continue_traceback(line)
        if self._reports_handled_error(line):
            return _EXCEPTION_COLON.sub(b" ", line)
        return line

    def _is_error_in_warning(self, line: bytes) -> bool:
        warning = _WARNING.search(line)
        if not warning or _NEXT_RECORD.search(line, warning.end()):
            return False
        events = self._matcher.find_events(line)
        if not events or events[0].position < warning.start():
            return False
        return all(event.kind not in (Kind.FATAL, Kind.SHUTDOWN) for event in events)

    def _has_fatal_sign(self, text: bytes) -> bool:
        events = self._matcher.find_events(text)
        return any(event.kind in (Kind.FATAL, Kind.ENGINE_ERROR) for event in events)

    def _reports_handled_error(self, line: bytes) -> bool:
        if _HANDLED_ERROR.search(line):
            return True
        return self._is_serving and _API_SERVER_ERROR.search(line) is not None

    def _has_handled_header(self, traceback_line: bytes) -> bool:
        header = self._previous_line
        if self._has_fatal_sign(header + traceback_line):
            return False
        if self._reports_handled_error(traceback_line) or _HANDLED_ERROR.search(header):
            return True
        if not self._is_serving or b"ERROR" in traceback_line:
            return False
        patterns = (_WARNING, _API_SERVER_ERROR, _FAILURE_RECORD)
        return any(pattern.search(header) for pattern in patterns)

    def _begin_traceback(self, line: bytes) -> bytes:
        if _NEXT_RECORD.search(line, line.index(_TRACEBACK)):
            self._is_handled = False
        elif not (self._is_chained or _CHAINED.search(self._previous_line)):
            self._is_handled = self._has_handled_header(line)
        self._is_chained = False
        self._is_in_traceback = self._is_first_frame = self._is_handled
        return line.replace(_TRACEBACK, b"") if self._is_handled else line

    def _continue_traceback(self, line: bytes) -> bytes:
        is_uncaught = self._is_first_frame and _ENTRY_FRAME.search(line)
        self._is_first_frame = False
        if is_uncaught:
            self._is_handled = self._is_in_traceback = False
            return _TRACEBACK + b":\n" + line
        filtered_line = _EXCEPTION_COLON.sub(b" ", line)
        # Frames are indented, and the exception that ends them is not.
        if filtered_line != line or b"  " not in line:
            self._is_in_traceback = False
        return filtered_line


def _read_line_blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """Yield blocks that end at a line break, unless a line exceeds `_MAX_LINE_BYTES`."""
    remainder = b""
    while chunk := stream.read(BLOCK_BYTES):
        text = remainder + chunk
        end = text.rfind(b"\n") + 1
        if not end and len(text) > _MAX_LINE_BYTES:
            end = len(text)
        remainder = text[end:]
        if end:
            yield text[:end]
    if remainder:
        yield remainder


def read_filtered_blocks(stream: IO[bytes], matcher: SignMatcher) -> Iterator[bytes]:
    """Yield the log in blocks of whole lines, in constant memory. No block is empty."""
    error_filter = _HandledErrorFilter(matcher)
    for block in _read_line_blocks(stream):
        text = remove_request_text(_COLOUR.sub(b"", block))
        if filtered_text := error_filter.filter_block(text):
            yield filtered_text
