"""The state of one server run: whether it became ready, and whether it failed."""

from vramfit.engines.logs.signs import Event, Kind

_FAILURE_KINDS = (
    Kind.TRACEBACK, Kind.UNCAUGHT, Kind.EXCEPTION, Kind.ENGINE_ERROR, Kind.GPU_OOM, Kind.CRASH,
    Kind.FATAL,
)  # fmt: skip
# A process raises these when its peer exits or its task is cancelled.
_DISCONNECT_EXCEPTIONS = (
    "BrokenPipeError", "CancelledError", "ConnectionError", "ConnectionRefusedError",
    "ConnectionResetError", "DistNetworkError", "EOFError", "EngineDeadError", "ZMQError",
)  # fmt: skip


class Lifecycle:
    """An error counts as a failure until a later event shows that the server survived it."""

    def __init__(self) -> None:
        self.is_ready = False
        self.has_served = False
        self._is_shutting_down = False
        self._has_exited = False
        self._is_in_worker_traceback = False  # of a shutdown
        self._errors: dict[Kind, str] = {}  # the first description of each kind

    @property
    def has_failed(self) -> bool:
        return bool(self._errors)

    @property
    def is_fatal(self) -> bool:
        return Kind.FATAL in self._errors

    @property
    def is_gpu_oom(self) -> bool:
        return Kind.GPU_OOM in self._errors

    @property
    def has_root_cause(self) -> bool:
        """Whether the log has an error besides the `RuntimeError` that reports a dead engine."""
        exception_name = self._errors.get(Kind.EXCEPTION)
        return Kind.CRASH in self._errors or exception_name not in (None, "RuntimeError")

    def record_progress(self) -> None:
        """Record a completed startup step. After a fatal error, it is from another rank."""
        if not self.is_fatal:
            self._errors.clear()

    def record_ready(self) -> None:
        if self.is_ready:
            self._clear_errors(Kind.TRACEBACK, Kind.EXCEPTION)
        else:
            self.record_progress()
        self.is_ready = True

    def record_event(self, event: Event) -> None:
        if event.kind is Kind.TRACEBACK and self._is_shutting_down:
            self._is_in_worker_traceback = True
        elif event.kind is Kind.MAIN_FRAME:
            self._record_main_frame()
        elif event.kind in _FAILURE_KINDS:
            if not self._is_caused_by_shutdown(event):
                self._errors.setdefault(event.kind, event.description)
        elif event.kind is Kind.READY:
            self.record_ready()
        elif event.kind in (Kind.SHUTDOWN, Kind.INTERRUPT):
            self._is_shutting_down = self.is_ready
            if event.kind is Kind.INTERRUPT:
                self._clear_errors(Kind.TRACEBACK, Kind.UNCAUGHT)
        elif event.kind is Kind.EXITED:
            self._has_exited = True
        else:
            self._record_activity(event.kind)

    def _record_main_frame(self) -> None:
        """Count the main process's traceback after a shutdown as a failed restart."""
        if self._is_in_worker_traceback:
            self._is_in_worker_traceback = False
            self._errors.setdefault(Kind.UNCAUGHT, "")

    def _is_caused_by_shutdown(self, event: Event) -> bool:
        """Return whether `event` may be one process that reports the requested exit of another.

        Any other error is a crash during the shutdown, or a restart that failed early.
        """
        if not self._is_shutting_down or event.kind is Kind.GPU_OOM:
            return False
        if event.kind is not Kind.EXCEPTION:
            return event.is_shutdown_noise
        if self._is_in_worker_traceback:
            return True
        if event.description == "RuntimeError":  # torch.distributed's error for a lost peer
            return not self._has_exited
        return event.description in _DISCONNECT_EXCEPTIONS

    def _record_activity(self, kind: Kind) -> None:
        if kind is Kind.INFERENCE:
            self.has_served = True
        if self.is_gpu_oom and Kind.EXCEPTION in self._errors:
            return
        if kind is Kind.INFERENCE:
            self._clear_errors(Kind.UNCAUGHT, Kind.ENGINE_ERROR, Kind.GPU_OOM)
        # Any other response shows only that the HTTP server survived.
        if Kind.UNCAUGHT not in self._errors:
            self._clear_errors(Kind.TRACEBACK, Kind.EXCEPTION)

    def _clear_errors(self, *kinds: Kind) -> None:
        """Clear `kinds`, unless the server has crashed: then they describe the crash."""
        if self.is_fatal or Kind.CRASH in self._errors:
            return
        for kind in kinds:
            self._errors.pop(kind, None)

    def format_failure(self, engine_label: str, has_started: bool) -> str:
        """Return the cause of a failure that is not a GPU out-of-memory error."""
        stopped = "started, then stopped" if has_started else "stopped"
        causes = [self._errors.get(Kind.EXCEPTION), self._errors.get(Kind.CRASH)]
        if any(causes):
            return (
                f"{engine_label} {stopped} with an error that is not about GPU memory "
                f"({': '.join(filter(None, causes))}), so vramfit does not diagnose it."
            )
        report = self._errors.get(Kind.FATAL) or self._errors.get(Kind.ENGINE_ERROR)
        return (
            f"{engine_label} {stopped}: {report or 'an exception was not handled'}. The log shows "
            "no GPU out-of-memory error, so vramfit does not diagnose it."
        )
