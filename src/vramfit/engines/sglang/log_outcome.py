"""The outcome of one SGLang run: its startup step, and the signs of readiness and failure."""

import re

from vramfit.engines.logs.lifecycle import Lifecycle
from vramfit.engines.logs.signs import Event, Kind, Sign, SignMatcher

_WARMUP_FAILED = "the warm-up request failed"
_CHILD_FAILED = "a child process failed"
MATCHER = SignMatcher(
    (
        # uvicorn's "Application startup complete" precedes the port binding and the warm-up.
        Sign(Kind.READY, "The server is fired up"),
        # A node with a nonzero rank logs this once its schedulers are ready.
        Sign(Kind.READY, "Dummy health check server started"),
        Sign(Kind.INFERENCE, "Decode batch"),
        # This endpoint answers 200 only after the scheduler has responded.
        Sign(Kind.INFERENCE, '/health_generate HTTP/1.1" 200'),
        Sign(Kind.SHUTDOWN, "SIGTERM received"),
        # uvicorn, on Ctrl-C. A crash logs its cause before this line.
        Sign(Kind.SHUTDOWN, "Shutting down", after=r"\s*\n"),
        Sign(Kind.ENGINE_ERROR, "Health check failed", "the health check timed out"),
        Sign(
            Kind.CRASH,
            " of memory. Try to lower your batch size",
            "the KV pool had no free tokens",
        ),
        Sign(Kind.FATAL, " hit an exception", "a process raised an exception"),
        Sign(Kind.FATAL, "Rust server hit a fatal error", "the Rust server failed"),
        Sign(Kind.FATAL, "Received sigquit", _CHILD_FAILED),
        Sign(Kind.FATAL, "SIGQUIT ", _CHILD_FAILED, after="received|from|for cleanup"),
        Sign(Kind.FATAL, " scheduler ", "a scheduler died", after="is dead|died during"),
        Sign(
            Kind.FATAL,
            " terminated with ",
            "a scheduler died",
            before=r"(?:Scheduler|Controller) \d+|actor",
            after="(?!0)",
        ),
        Sign(
            Kind.FATAL, " watchdog timeout ", "the watchdog timed out", after=r"\((?!.*soft=True)"
        ),
        Sign(Kind.FATAL, "Initialization failed. warmup error", _WARMUP_FAILED),
        Sign(Kind.FATAL, "gRPC ", _WARMUP_FAILED, after="(?:server )?warmup (?:request )?failed"),
        # The ready line still follows these, but the server reports that it is unhealthy.
        Sign(Kind.FATAL, "Disaggregation warmup failed", _WARMUP_FAILED),
        Sign(Kind.FATAL, "disaggregation mode warm Up Failed", _WARMUP_FAILED),
        Sign(Kind.FATAL, "Dummy health check server failed", "the health server failed to start"),
    )
)
_STARTUP_FAILURES = {
    "memory capacity is unbalanced": "free_memory",
    "leave no GPU memory for the KV|Not enough memory. Please try|cannot hold even one request"
    "|leaves no room for the full KV|Memory pool size is too small": "kv_cache",
    "Not enough GPU memory for hybrid|state cache is too small"
    "|max_running_request is zero": "mamba_cache",
    "is greater than the derived context_length|must be divisible by|unrecognized arguments"
    "|ambiguous option|was removed in SGLang": "config",
}
_WARMUP_STEP = re.compile("Load weight end|Memory pool end|Capture .*graph (?:begin|end)")


class OutcomeTracker:
    def __init__(self) -> None:
        self.lifecycle = Lifecycle()
        self.has_captured_graphs = False
        self.startup_failure: str | None = None  # the phase of an error that SGLang itself raises
        self._phase = "fails"  # of an out-of-memory error at this point of the log
        self._oom_phase = "fails"

    def read_line(self, line: str, has_loaded_target: bool) -> None:
        if self.lifecycle.is_ready or self.startup_failure:
            return
        if "Load weight begin" in line:
            self._enter_phase("draft_load" if has_loaded_target else "load")
        elif _WARMUP_STEP.search(line):
            self._enter_phase("warmup")
        elif "available_gpu_mem=" in line:
            self._enter_phase("warmup")
            self.has_captured_graphs = True
        if self.lifecycle.is_gpu_oom:
            return
        for pattern, phase in _STARTUP_FAILURES.items():
            if re.search(pattern, line):
                self.startup_failure = phase
                return

    def _enter_phase(self, phase: str) -> None:
        self._phase = phase
        self.lifecycle.record_progress()

    def record_event(self, event: Event) -> None:
        if event.kind is Kind.GPU_OOM and not self.lifecycle.is_gpu_oom:
            self._oom_phase = "serving" if self.has_started else self._phase
        if event.kind is Kind.READY:
            if self.lifecycle.is_fatal:  # the warm-up request may reach another server on the port
                return
            self.startup_failure = None
        self.lifecycle.record_event(event)

    @property
    def has_started(self) -> bool:
        return self.lifecycle.is_ready or self.lifecycle.has_served

    @property
    def outcome(self) -> str:
        if self.startup_failure:
            return self.startup_failure
        if self.lifecycle.is_gpu_oom:
            return self._oom_phase
        if self.lifecycle.has_failed:
            return "other_error"
        return "starts" if self.lifecycle.is_ready else "incomplete"
