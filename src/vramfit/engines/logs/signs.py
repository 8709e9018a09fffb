"""Phrases that show whether a server is running or has failed, and the search for them."""

import re
from collections.abc import Iterable
from enum import Enum, auto

from msgspec import Struct

TRACEBACK_HEADER = "Traceback (most recent call last)"
CONTEXT_BYTES = 96  # before a phrase, for `Sign.before` and `Sign.unless_before`


class Kind(Enum):
    READY = auto()
    RESPONSE = auto()  # the HTTP server is running
    INFERENCE = auto()  # the engine is running too
    SHUTDOWN = auto()  # requested by a signal
    INTERRUPT = auto()  # a shutdown that also ends a traceback
    EXITED = auto()  # the server has finished its shutdown
    TRACEBACK = auto()
    MAIN_FRAME = auto()  # a traceback's frame in a program's entry point
    UNCAUGHT = auto()  # a traceback that ended a process or a thread of the engine
    EXCEPTION = auto()
    ENGINE_ERROR = auto()  # a failure, unless the engine serves another request
    GPU_OOM = auto()
    CRASH = auto()  # reported by a library, the runtime or the operating system
    FATAL = auto()  # reported by the engine, which does not recover


class Sign(Struct, frozen=True):
    """A literal `phrase`, with regular expressions for the text that is adjacent to it."""

    kind: Kind
    phrase: str
    description: str = ""
    before: str = ""
    after: str = ""
    unless_before: str = ""
    is_shutdown_noise: bool = True  # whether a requested shutdown can cause it


class Event(Struct, frozen=True):
    position: int
    kind: Kind
    description: str = ""
    is_shutdown_noise: bool = True


_HOST_OOM = "host memory was exhausted"
_ZSH_JOB = r"zsh: |\[\d+\][ +-]+\d+ "
# Host memory, and the token slots of SGLang's KV pool
_NOT_DEVICE_MEMORY = (
    r"(?:cgroup|[Hh]ost|CPU|Prefill|Decode|alloc_req_slots runs) "
    r"|cu(?:da|daMalloc|Mem|MemAlloc)Host[^\n]{0,60}"
)
_SHARED_SIGNS = (
    Sign(Kind.RESPONSE, ' HTTP/1.1" ', after=r"[24]\d\d"),
    Sign(Kind.INFERENCE, '"POST /', after=r'(?:v\d/(?!\w+_lora)|generate)\S* HTTP/1\.1" 200'),
    Sign(Kind.INTERRUPT, "KeyboardInterrupt"),
    Sign(Kind.EXITED, "Finished server process"),
    Sign(Kind.TRACEBACK, TRACEBACK_HEADER),
    Sign(Kind.MAIN_FRAME, ", in <module>"),
    Sign(Kind.MAIN_FRAME, ", in _run_module_as_main"),
    # An exception has no description: the text that `before` matches completes its name.
    Sign(Kind.EXCEPTION, "Error: ", before=r"\b[A-Za-z_]\w{0,60}"),
    Sign(Kind.EXCEPTION, "Exception: ", before=r"(?<!\w)\w{0,60}"),
    # torch, Triton, NCCL, FlashInfer and the cuMem allocator all quote CUDA's error string.
    Sign(
        Kind.GPU_OOM,
        "out of memory",
        before=r"(?i:cuda|\bhip|\bgpu|error|failure)[^\n]{0,60}",
        unless_before=_NOT_DEVICE_MEMORY,
    ),
    Sign(Kind.GPU_OOM, "OutOfMemoryError", before=r"torch\.(?:cuda\.)?"),
    Sign(Kind.GPU_OOM, "CUDA_ERROR_OUT_OF_MEMORY", unless_before=_NOT_DEVICE_MEMORY),
    Sign(Kind.GPU_OOM, "cudaErrorMemoryAllocation", unless_before=_NOT_DEVICE_MEMORY),
    Sign(Kind.GPU_OOM, "_STATUS_ALLOC_FAILED", before="CUBLAS|CUDNN"),
    Sign(Kind.GPU_OOM, "Failed to CUDA ", after="[cm]alloc"),
    Sign(Kind.CRASH, "illegal memory access", "an illegal memory access", is_shutdown_noise=False),
    Sign(Kind.CRASH, "device-side assert", "a device-side assertion", is_shutdown_noise=False),
    Sign(Kind.CRASH, "CUDA error: ", "a CUDA error"),
    Sign(Kind.CRASH, "CUDA Error: ", "a CUDA error"),
    Sign(Kind.CRASH, "Triton Error [", "a Triton error"),
    Sign(Kind.CRASH, "out of resource: shared memory", "a kernel exceeds the shared memory limit"),
    Sign(Kind.CRASH, "NCCL error", "an NCCL error"),
    Sign(Kind.CRASH, "collective operation timeout", "an NCCL timeout"),
    Sign(Kind.CRASH, "DefaultCPUAllocator: ", _HOST_OOM),
    Sign(Kind.CRASH, "Cannot allocate memory", _HOST_OOM),
    Sign(Kind.CRASH, "std::bad_alloc", _HOST_OOM),
    Sign(Kind.CRASH, "running low on memory", _HOST_OOM),
    Sign(Kind.CRASH, "Killed", "a process received SIGKILL", after=r"\b"),
    Sign(Kind.CRASH, "Segmentation fault", "a segmentation fault"),
    Sign(Kind.CRASH, "Segfault encountered", "a segmentation fault"),
    Sign(Kind.CRASH, "Bus error", "a bus error"),
    Sign(Kind.CRASH, "Illegal instruction", "an illegal instruction"),
    Sign(Kind.CRASH, "Floating point exception", "a floating point exception"),
    # A shell reports the process ID and then the signal, which zsh writes in lower case.
    Sign(
        Kind.CRASH,
        "Aborted",
        "an abort",
        after=r"(?: {2}|\s*$|\s*\n| \S*(?:vllm|python|sglang))",
    ),
    Sign(Kind.CRASH, "killed ", "a process received SIGKILL", before=_ZSH_JOB),
    Sign(Kind.CRASH, "segmentation fault ", "a segmentation fault", before=_ZSH_JOB),
    # Ray's signal handler
    Sign(Kind.CRASH, " received at time=", "a fatal signal", before=r"\*\*\* SIG(?!TERM)[A-Z]+"),
    Sign(Kind.CRASH, "Fatal Python error", "a fatal Python error"),
    Sign(Kind.CRASH, "terminate called ", "an uncaught C++ exception"),
    Sign(Kind.CRASH, "(core dumped)", "a core dump"),
    # Docker Compose and systemd. 130 and 143 are the statuses for SIGINT and SIGTERM.
    Sign(Kind.CRASH, " exited with code ", "a nonzero exit status", after=r"(?!130|143)[1-9]"),
    Sign(
        Kind.CRASH,
        "Main process exited, code=",
        "a nonzero exit status",
        after=r"\w+, status=(?!0|2/INT|15/|130|143)",
    ),
    # The shell's statuses for a program that it cannot execute or find
    Sign(
        Kind.CRASH,
        " exited with code 12",
        "a nonzero exit status",
        after="[67]",
        is_shutdown_noise=False,
    ),
    # Slurm, and `kubectl describe`
    Sign(Kind.CRASH, "Exited with exit code ", "a nonzero exit status", after=r"(?!130|143)[1-9]"),
    Sign(Kind.CRASH, "kill event", _HOST_OOM, before="oom[-_]"),
    Sign(Kind.CRASH, "Exit Code: ", "a nonzero exit status", after=r" *(?!130|143)[1-9]"),
    # argparse, in a restart that ends before the engine logs anything
    Sign(
        Kind.CRASH,
        ": error: ",
        "the arguments were rejected",
        after="unrecognized arguments|argument -|ambiguous option|the following arguments",
        is_shutdown_noise=False,
    ),
    # uvicorn
    Sign(Kind.FATAL, "error while attempting to bind", "the port could not be bound"),
    Sign(Kind.FATAL, "Application startup failed", "the HTTP server failed to start"),
)
_HEX_DIGITS = b"0123456789abcdef"
_FREQUENT_KINDS = (Kind.RESPONSE, Kind.INFERENCE)


class PhraseIndex:
    """Rules out phrases without a search of the whole text, and never one that occurs.

    The lines of a long log mostly differ only in numbers and IDs, so few distinct ones remain.
    """

    def __init__(self, text: bytes) -> None:
        lines = text.translate(None, _HEX_DIGITS).split(b"\n")
        self._distinct_lines = b"\n".join(set(lines))

    def may_contain(self, phrase: bytes) -> bool:
        return phrase.translate(None, _HEX_DIGITS) in self._distinct_lines


def _compile_lookbehind(pattern: str) -> re.Pattern[bytes] | None:
    return re.compile(rf"(?:{pattern})\Z".encode()) if pattern else None


class _CompiledSign:
    def __init__(self, sign: Sign) -> None:
        self.sign = sign
        self.phrase = sign.phrase.encode()
        self._pattern = re.compile(f"{re.escape(sign.phrase)}(?:{sign.after})".encode())
        self._before = _compile_lookbehind(sign.before)
        self._unless_before = _compile_lookbehind(sign.unless_before)

    def find_first(self, text: bytes, start: int, end: int) -> Event | None:
        """Return the first occurrence of a sign without `before` that starts before `end`."""
        match = self._pattern.search(text, start, end + CONTEXT_BYTES)
        if match and match.start() < end:
            return Event(match.start(), self.sign.kind)
        return None

    def find_all(self, text: bytes, start: int, end: int) -> Iterable[Event]:
        position = text.find(self.phrase, start)
        while 0 <= position < end:
            if event := self._match_at(text, position):
                yield event
            position = text.find(self.phrase, position + len(self.phrase))

    def _match_at(self, text: bytes, position: int) -> Event | None:
        context_start = max(position - CONTEXT_BYTES, 0)
        if not self._pattern.match(text, position):
            return None
        if self._unless_before and self._unless_before.search(text, context_start, position):
            return None
        description = self.sign.description
        if self._before:
            prefix = self._before.search(text, context_start, position)
            if not prefix:
                return None
            if self.sign.kind is Kind.EXCEPTION:
                description = prefix[0].decode() + self.sign.phrase.removesuffix(": ")
        return Event(position, self.sign.kind, description, self.sign.is_shutdown_noise)


class SignMatcher:
    """Finds the shared signs and one engine's signs, regardless of line breaks."""

    def __init__(self, engine_signs: Iterable[Sign]) -> None:
        self._signs = [_CompiledSign(sign) for sign in (*_SHARED_SIGNS, *engine_signs)]

    def find_events(
        self, text: bytes, start: int = 0, end: int | None = None, index: PhraseIndex | None = None
    ) -> list[Event]:
        """Return the events that start in `text[start:end]`, in order."""
        end = len(text) if end is None else end
        index = index or PhraseIndex(text)
        events: list[Event] = []
        frequent_signs = []
        for candidate in self._signs:
            if not index.may_contain(candidate.phrase):
                continue
            if candidate.sign.kind in _FREQUENT_KINDS:
                frequent_signs.append(candidate)
            else:
                events += candidate.find_all(text, start, end)
        boundaries = sorted({end, *(event.position for event in events)})
        # A log may have millions of access lines. One between two other events has the same effect.
        for boundary in boundaries:
            for sign in frequent_signs:
                if event := sign.find_first(text, start, boundary):
                    events.append(event)
            start = boundary
        return sorted(events, key=lambda event: event.position)
