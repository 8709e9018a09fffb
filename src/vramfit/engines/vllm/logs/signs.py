"""What vLLM logs when it serves requests, shuts down or fails."""

from vramfit.engines.logs.signs import Kind, Sign, SignMatcher

_ENGINE_DIED = "the engine core died"
# From the model runner and the InstantTensor loader
LOAD_OOM_PHRASES = (
    "Failed to load model - not enough GPU memory",
    "exceeds device memory budget",
    "Device memory is not enough",
)
MATCHER = SignMatcher(
    (
        # v1.metrics.loggers
        Sign(Kind.INFERENCE, "Avg generation throughput: ", after=r"(?!0\.0 )"),
        # v1.engine.core, and entrypoints' launcher and gRPC server
        Sign(Kind.SHUTDOWN, "Shutdown initiated"),
        Sign(Kind.SHUTDOWN, "[shutdown] ", after="API server: shutdown|EngineCore: trigger"),
        Sign(Kind.SHUTDOWN, "Shutting down FastAPI HTTP server"),
        # The headers that multiprocessing and threading write before the traceback
        Sign(Kind.UNCAUGHT, "Process ", after=r"(?:EngineCore|VllmWorker)[\w-]*:"),
        Sign(Kind.UNCAUGHT, "put_sockets):", before=r"\(process_(?:in|out)"),
        # A worker also logs this for a failed utility call, such as loading an adapter.
        Sign(Kind.ENGINE_ERROR, "WorkerProc hit an exception", "a worker raised an exception"),
        Sign(Kind.FATAL, "WorkerProc failed", "a worker failed"),
        Sign(Kind.FATAL, "WorkerProc was terminated", "a worker was terminated"),
        Sign(Kind.FATAL, " died ", "a process died", after="unexpectedly|with exit code"),
        Sign(Kind.FATAL, "engine core exited unexpectedly", _ENGINE_DIED),
        Sign(Kind.FATAL, "EngineCore ", _ENGINE_DIED, after="failed to start|encountered a"),
        Sign(Kind.FATAL, "EngineDeadError", _ENGINE_DIED),
        Sign(Kind.FATAL, "Dumping input data for", _ENGINE_DIED),
        Sign(Kind.FATAL, "output_handler failed", "the output handler failed"),
        Sign(Kind.FATAL, "Engine core initialization failed", _ENGINE_DIED),
        *(Sign(Kind.GPU_OOM, phrase) for phrase in LOAD_OOM_PHRASES),
    )
)
