"""`starts` requires a ready sign, and no fatal error after it."""

import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from sample_logs import (
    ENGINE_LOGS,
    HTTP_READY,
    LOADED,
    MANGLINGS,
    OOM,
    READY,
    SGLANG_INITIALIZED,
    SGLANG_LOADED,
    SGLANG_READY,
    STARTED,
    VLLM_INITIALIZED,
    VLLM_READY,
    error,
    explain,
    log,
)

import vramfit
from vramfit.engines.logs import filtering
from vramfit.engines.vllm.logs import observation, scan

pytestmark = pytest.mark.usefixtures("isolated", "in_models")

API_ERROR = "(APIServer pid=7) ERROR 01-02 10:30:00 [serving.py:9] "
CORE_ERROR = "(EngineCore pid=9) ERROR 01-02 10:30:00 [core.py:9] "
CORE_WARNING = "(EngineCore pid=9) WARNING 01-02 10:30:00 [core.py:9] "
TIMESTAMP = "[2027-01-02 10:30:00] "
SUCCESS = 'INFO:     127.0.0.1:5 - "POST /v1/completions HTTP/1.1" 200 OK\n'
HEALTH = 'INFO:     127.0.0.1:5 - "GET /health HTTP/1.1" 200 OK\n'
CHAIN = "\nDuring handling of the above exception, another exception occurred:\n\n"


def build_traceback(exception, function="step", prefix=""):
    lines = [
        "Traceback (most recent call last):",
        f'  File "/app/x.py", line 1, in {function}',
        "    run()",
        exception,
    ]
    return "".join(f"{prefix}{line}\n" for line in lines)


def get_outcome(text):
    """Without a GPU nothing is predicted, which keeps the tests fast."""
    return vramfit.explain_log(io.BytesIO(text.encode())).observed.outcome


GPU_OOMS = [
    OOM,
    "torch.cuda.OutOfMemoryError",
    "RuntimeError: Triton Error [CUDA]: out of memory",
    "CUDA Error: out of memory at csrc/cumem_allocator.cpp:62",
    "torch.AcceleratorError: CUDA error: out of memory",
    "decode-host:1:2 [0] NCCL WARN Cuda failure 2 'out of memory'",
    "NCCL WARN Failed to CUDA calloc 536870912 bytes",
    "RuntimeError: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "RuntimeError: BatchDecodeWithPagedKVCache failed with error out of memory",
    "RuntimeError: cuMemCreate: CUDA_ERROR_OUT_OF_MEMORY",
    "Search for `cudaErrorMemoryAllocation' in the documentation",
]
# These are fatal even if responses that were in flight follow them.
CRASHES = [
    "an illegal memory access was encountered",
    "device-side assert triggered",
    "RuntimeError: CUDA error: no kernel image is available for execution on the device",
    "CUDA Error: invalid argument at csrc/cumem_allocator.cpp:119",
    "RuntimeError: Triton Error [CUDA]: device kernel image is invalid",
    "OutOfResources: out of resource: shared memory, Required: 131072, Hardware limit: 101376",
    "RuntimeError: NCCL error: unhandled system error",
    "Watchdog caught collective operation timeout: WorkNCCL(SeqNum=1)",
    "RuntimeError: DefaultCPUAllocator: not enough memory",
    "OSError: [Errno 12] Cannot allocate memory",
    "MemoryError: std::bad_alloc",
    "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
    "kernel error: Memory cgroup out of memory: Killed process 9 (python3)",
    "CUDA error: cudaHostRegister failed: out of memory",
    "run.sh: line 3: 9 Killed",
    "Segmentation fault",
    "!!!!!!! Segfault encountered !!!!!!!",
    "Bus error",
    "Illegal instruction",
    "Floating point exception",
    "run.sh: line 3:    77 Aborted                 vllm serve",
    "zsh: killed     vllm serve",
    "[1]    77 segmentation fault  python -m sglang",
    "*** SIGSEGV received at time=1 on cpu 6 ***",
    "srun: error: node1: task 0: Exited with exit code 1",
    "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0.",
    "      Exit Code:    137",
    "Fatal Python error: Aborted",
    "terminate called after throwing an instance of 'c10::Error'",
    "Aborted (core dumped)",
    "server-1 exited with code 137",
    "llm.service: Main process exited, code=killed, status=9/KILL",
    "ERROR:    [Errno 98] error while attempting to bind on address ('0.0.0.0', 8000)",
    "ERROR:    Application startup failed. Exiting.",
]
ENGINE_CRASHES = {
    "vllm": [
        f"{CORE_ERROR}EngineCore encountered a fatal error.",
        f"{CORE_ERROR}Worker proc VllmWorker-1 died unexpectedly (exit code: -9)",
        f"{CORE_ERROR}WorkerProc failed.",
        f"{CORE_ERROR}Dumping input data for V1 LLM engine (v0.19.0)",
        f"{CORE_WARNING}WorkerProc was terminated",
        f"{CORE_WARNING}[shutdown] MPClient: engine core exited unexpectedly; starting cleanup",
        f"{CORE_WARNING}Error: Engine core proc EngineCore died unexpectedly",
        f"{API_ERROR}AsyncLLM output_handler failed.",
        f"{API_ERROR}Process ApiServer_1 (PID: 9) died with exit code 1",
        build_traceback("vllm.v1.engine.exceptions.EngineDeadError: x", prefix=API_ERROR),
    ],
    "sglang": [
        f"{TIMESTAMP}DetokenizerManager hit an exception: {build_traceback('Unknown')}",
        f"{TIMESTAMP}Received sigquit from a child process.",
        f"{TIMESTAMP}SIGQUIT received. signum=None, frame=None.",
        f"{TIMESTAMP}Subprocess x (pid=9) crashed. Triggering SIGQUIT for cleanup...",
        f"{TIMESTAMP}Scheduler watchdog timeout (self.watchdog_timeout=300, self.soft=False)",
        f"{TIMESTAMP}Scheduler or DataParallelController 9 terminated with -9",
        f"{TIMESTAMP}Rank 0 scheduler is dead.",
        f"{TIMESTAMP}Rust server hit a fatal error: x",
        f"{TIMESTAMP}Dummy health check server failed to start: x",
        "RuntimeError: Prefill out of memory. Try to lower your batch size.",
    ],
}
QUOTED = f"it's {OOM}\nKilled. EngineDeadError: Scheduler hit an exception: x"
NON_FATAL = [
    SUCCESS,
    "ERROR:    Exception in ASGI application\n" + build_traceback("KeyError: 'x'"),
    "ERROR:    Exception in ASGI application\n"
    + build_traceback("starlette.requests.ClientDisconnect")
    + CHAIN
    + build_traceback("RuntimeError: x"),
    "ERROR:    Exception in ASGI application\n"
    "  + Exception Group Traceback (most recent call last):\n"
    "  | ExceptionGroup: unhandled errors in a TaskGroup (1 sub-exception)\n"
    "  +-+---------------- 1 ----------------\n" + build_traceback("KeyError: 1", prefix="    | "),
    f"{API_ERROR}Error building prompts\n" + build_traceback("ValueError: x", prefix=API_ERROR),
    f"{TIMESTAMP}Error in request: x\n" + build_traceback("ValueError: 3 must be divisible by 2"),
    f"{TIMESTAMP}post-warmup freeze_gc failed\n" + build_traceback("ConnectionError: x"),
    "INFO 01-02 10:30:00 [async_llm.py:9] Request cmpl-1 failed due to KeyError: 1.\n",
    build_traceback(OOM, prefix=CORE_WARNING),
    f"{CORE_WARNING}Using the fallback\n" + build_traceback("ImportError: x"),
    build_traceback("ValueError: x") + SUCCESS.replace("200 OK", "400 Bad Request"),
    f"{TIMESTAMP}Using a smaller buffer: CUDA out of memory\n{SUCCESS}",
    f"{TIMESTAMP}reducing max_m to 4096 to avoid out of memory\n",
    f"INFO Received request cmpl-1: prompt: {QUOTED!r}, params: x\n",
    f"INFO Generated response cmpl-1: output: {QUOTED!r}, finish_reason: stop\n",
    f"{TIMESTAMP}Receive: obj=GenerateReqInput(text=['x', 'y' ... {QUOTED!r}], stream=False)\n",
    json.dumps({"event": "request.received", "obj": {"text": QUOTED}}) + "\n",
    f"{TIMESTAMP}Scheduler watchdog timeout (self.watchdog_timeout=30, self.soft=True)\n",
    f"{TIMESTAMP}Scheduler or DataParallelController 9 terminated with 0\n",
    "server-1 exited with code 143\n",
    "      Exit Code:    143\n",
    "INFO 01-02 10:30:00 [async_llm.py:9] Aborted request cmpl-1.\n",
    "ERROR Error in extracting tool call from response.\n"
    + build_traceback("KeyError: 1", prefix="ERROR "),
    f"{TIMESTAMP}Tool call parsing error: JSONDecodeError: x\n",
    "Exception in thread Thread-1 (_report_usage_worker):\n" + build_traceback("OSError: x"),
    "Received request cmpl-1: params: SamplingParams(stop=['Killed'], bad_words=[])\n",
    "{'loc': ('body', 'messages'), 'input': {'query': 'Segmentation fault'}}\n",
    "llm.service: Main process exited, code=killed, status=15/TERM\n",
]
ENGINE_CASES = [(engine, text) for engine, texts in ENGINE_CRASHES.items() for text in texts]
CRASH_CASES = [*ENGINE_CASES, *((engine, text) for engine in ENGINE_LOGS for text in CRASHES)]


@pytest.mark.parametrize(("engine", "crash"), CRASH_CASES)
def test_crash_after_ready_is_other_error(engine, crash):
    assert get_outcome(f"{ENGINE_LOGS[engine]}{crash}\n{SUCCESS}") == "other_error"


@pytest.mark.parametrize("message", GPU_OOMS)
@pytest.mark.parametrize(
    ("start", "expected"),
    [
        (VLLM_READY, "serving"),
        (SGLANG_READY, "serving"),
        (VLLM_INITIALIZED, "warmup"),
        (SGLANG_INITIALIZED, "warmup"),
    ],
    ids=["vllm-ready", "sglang-ready", "vllm-initialized", "sglang-initialized"],
)
def test_gpu_oom_is_attributed_to_its_phase(start, expected, message):
    assert get_outcome(f"{start}{message}\n{HEALTH}") == expected


@pytest.mark.parametrize("text", NON_FATAL)
@pytest.mark.parametrize("engine", ENGINE_LOGS)
def test_non_fatal_text_keeps_starts_and_hides_no_later_error(engine, text):
    assert get_outcome(ENGINE_LOGS[engine] + text) == "starts"
    assert get_outcome(f"{ENGINE_LOGS[engine]}{text}Done\nNewError: x\n") == "other_error"


@pytest.mark.parametrize(
    "text",
    [
        build_traceback("some.library.Timeout"),
        build_traceback("KeyError: 1", prefix=CORE_ERROR),
        "Exception: x\n",
        "KeyError: 1\n" + SUCCESS.replace("200 OK", "500 Internal Server Error"),
        "KeyError: 1\nKeyboardInterrupt\n",
        f"{CORE_WARNING}Slow request\n" + build_traceback("Unknown", function="<module>"),
        f"{CORE_WARNING}Slow request {CORE_ERROR}KeyError: 1\n",
        f"{CORE_WARNING}Slow request\n" + build_traceback("Unknown", prefix=CORE_ERROR),
        f"{TIMESTAMP}RuntimeError: the kernel launch failed\n",
        "KeyError: 1, see the WARNING above\n",
        f"Exception ignored in x\n{build_traceback('KeyError: 1')}{build_traceback('Unknown')}",
        f"Exception ignored in x\n{build_traceback('Unknown')}KeyError: 1\n",
    ],
)
@pytest.mark.parametrize("engine", ENGINE_LOGS)
def test_unhandled_exception_is_other_error(engine, text):
    assert get_outcome(ENGINE_LOGS[engine] + text) == "other_error"


@pytest.mark.parametrize(
    ("engine", "message", "activity"),
    [
        ("vllm", "WorkerProc hit an exception.", "Avg generation throughput: 3.0 tokens/s"),
        ("sglang", "Health check failed. Server couldn't get a response", "Decode batch, #run"),
    ],
)
def test_only_inference_clears_an_engine_error(engine, message, activity):
    text = f"{ENGINE_LOGS[engine]}{message}\n{HEALTH}Avg generation throughput: 0.0 tokens/s\n"
    assert get_outcome(text) == "other_error"
    assert get_outcome(text + activity) == "starts"
    assert get_outcome(text + SUCCESS) == "starts"


@pytest.mark.parametrize("engine", ENGINE_LOGS)
@pytest.mark.parametrize("message", [OOM, "CUDA Error: out of memory at cumem_allocator.cpp:62"])
def test_response_in_flight_does_not_clear_an_oom_error(engine, message):
    assert get_outcome(f"{ENGINE_LOGS[engine]}{message}\n{SUCCESS}") == "serving"


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Failed to load model - not enough GPU memory", "load"),
        ("The buffer exceeds device memory budget", "load"),
        ("Device memory is not enough", "load"),
        ("Engine core initialization failed", "other_error"),
    ],
)
def test_vllm_startup_error_without_a_traceback(message, expected):
    assert get_outcome(log("0.30.0", message)) == expected


@pytest.mark.parametrize(
    ("engine", "shutdown"),
    [
        ("vllm", "Shutdown initiated (timeout=0)"),
        ("vllm", "[shutdown] API server: shutdown triggered"),
        ("vllm", "[shutdown] EngineCore: trigger received signal=SIGTERM"),
        ("vllm", "Shutting down FastAPI HTTP server."),
        ("vllm", build_traceback("KeyboardInterrupt", function="<module>")),
        ("sglang", "SIGTERM received. signum=None frame=None. Draining requests"),
        ("sglang", "INFO:     Shutting down"),
        ("sglang", build_traceback("KeyboardInterrupt", function="_bootstrap")),
    ],
)
def test_only_errors_before_a_requested_shutdown_count(engine, shutdown):
    start, crash = ENGINE_LOGS[engine], ENGINE_CRASHES[engine][0]
    assert get_outcome(f"{start}{shutdown}\n{crash}\nKilled\n") == "starts"
    assert get_outcome(f"{start}{crash}\n{shutdown}\n") == "other_error"
    assert get_outcome(f"{start}{shutdown}\n{OOM}\n") == "serving"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (build_traceback("ImportError: libcudart.so.13", function="<module>"), "other_error"),
        (build_traceback("RuntimeError: No accelerator", function="<module>"), "other_error"),
        (build_traceback("AssertionError", function="_run_module_as_main"), "other_error"),
        (build_traceback("ConnectionError: x", function="<module>"), "other_error"),
        (build_traceback("KeyboardInterrupt", function="<module>"), "starts"),
        ("Finished server process [1]\n" + build_traceback("RuntimeError: cancelled"), "starts"),
        (build_traceback("KeyError: '/psm_1'", function="main"), "starts"),
        ("vllm: command not found\nserver-1 exited with code 127\n", "other_error"),
        ("vllm: error: unrecognized arguments: --no-such-flag\n", "other_error"),
        ("RuntimeError: CUDA error: an illegal memory access was encountered\n", "other_error"),
        ("Finished server process [1]\nRuntimeError: Failed to infer device\n", "other_error"),
        ("RuntimeError: Connection closed by peer\nFinished server process [1]\n", "starts"),
        (build_traceback("BrokenPipeError: x") + "server-1 exited with code 137\n", "starts"),
    ],
)
@pytest.mark.parametrize(
    "start",
    [f"{VLLM_READY}Shutdown initiated\n", f"{SGLANG_READY}SIGTERM received\n"],
    ids=["vllm", "sglang"],
)
def test_shutdown_hides_only_the_errors_that_it_causes(start, text, expected):
    assert get_outcome(start + text) == expected


@pytest.mark.parametrize(
    "header", ["Process EngineCore_DP0:", "Exception in thread Thread-3 (process_input_sockets):"]
)
def test_health_response_does_not_clear_an_uncaught_engine_exception(header):
    text = f"{VLLM_READY}{header}\n{build_traceback('KeyError: 1')}{HEALTH}"
    assert get_outcome(text) == get_outcome(f"{text}KeyboardInterrupt\n") == "other_error"
    assert get_outcome(text + SUCCESS) == "starts"
    assert get_outcome(f"{VLLM_READY}{header}\n{build_traceback('KeyboardInterrupt')}") == "starts"


@pytest.mark.parametrize("engine", ENGINE_LOGS)
def test_abort_without_a_process_id_is_other_error(engine):
    assert get_outcome(f"{ENGINE_LOGS[engine]}Aborted\n") == "other_error"


def test_generating_health_check_clears_a_failed_one():
    text = f"{SGLANG_READY}Health check failed\n{HEALTH.replace('/health', '/health_generate')}"
    assert get_outcome(text) == "starts"


def test_shutdown_before_ready_does_not_hide_a_later_crash():
    assert get_outcome(f"KeyboardInterrupt\n{VLLM_READY}Killed\n") == "other_error"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (STARTED, "starts"),
        (VLLM_INITIALIZED, "incomplete"),
        (f"vLLM API server version 0.19.0\n{STARTED}", "incomplete"),
        (f"{STARTED}Starting vLLM server on http://0.0.0.0:8000\n", "incomplete"),
        (f"(APIServer pid=7) {STARTED}", "incomplete"),
        (f"vLLM gRPC server args: x\n{STARTED}", "incomplete"),
        (f"{VLLM_INITIALIZED}vLLM gRPC server started on 0.0.0.0:50051\n", "starts"),
        (VLLM_INITIALIZED + SUCCESS, "starts"),
        (VLLM_INITIALIZED.replace("{", "{'headless': True, "), "starts"),
        (VLLM_INITIALIZED.replace("{", "{'uvicorn_log_level': 'warning', "), "starts"),
        (f"{VLLM_INITIALIZED}Launching Rust frontend: x\n", "starts"),
        (f"{VLLM_INITIALIZED}KeyError: 1\n{HTTP_READY}", "starts"),
        (f"{VLLM_INITIALIZED}Killed\n{HTTP_READY}", "other_error"),
        (VLLM_INITIALIZED + build_traceback("KeyError: 1", prefix=API_ERROR), "other_error"),
        (SGLANG_INITIALIZED, "incomplete"),
        (SGLANG_INITIALIZED + HTTP_READY, "incomplete"),
        (f"{SGLANG_INITIALIZED}Dummy health check server started in background thread", "starts"),
        (SGLANG_LOADED + "Ignore import error when loading x: ImportError: y\n", "incomplete"),
    ],
    ids=lambda value: value[-50:],
)
def test_starts_requires_the_ready_sign_of_the_entry_point(text, expected):
    assert get_outcome(text) == expected


@pytest.mark.parametrize(
    "failure",
    [
        "[Errno 98] error while attempting to bind on address ('0.0.0.0', 30000)",
        "Initialization failed. warmup error: " + build_traceback("AssertionError"),
        "gRPC warmup request failed: x",
        "Disaggregation warmup failed (mode=prefill), status codes: [500]",
        "Prefill disaggregation mode warm Up Failed, status code: 500",
    ],
)
def test_sglang_ready_line_does_not_clear_a_fatal_error(failure):
    text = f"{SGLANG_INITIALIZED}{HTTP_READY}{TIMESTAMP}{failure}\nThe server is fired up\n"
    result = explain(text)
    assert (result.observed.outcome, result.verdict) == ("other_error", "unknown")
    assert result.problem.message.startswith("SGLang stopped")


@pytest.mark.parametrize("engine", ENGINE_LOGS)
def test_restart_clears_a_crash(engine):
    start = ENGINE_LOGS[engine]
    assert get_outcome(f"{start}{ENGINE_CRASHES[engine][0]}\n{start}") == "starts"


def test_sglang_restart_without_server_args_is_a_new_run():
    assert get_outcome(f"{SGLANG_READY}Load weight begin. avail mem=1.00 GB\n{OOM}") == "load"


def test_sglang_errors_that_startup_survived_are_discarded():
    assert get_outcome(f"{SGLANG_LOADED}{OOM}\nMemory pool end.\nKilled\n") == "other_error"
    assert (
        get_outcome(f"{SGLANG_INITIALIZED}Error: 3 must be divisible by 2\nThe server is fired up")
        == "starts"
    )


def test_progress_of_another_rank_does_not_clear_a_fatal_error():
    failure = "WorkerProc failed to start.\n" + error("load_model", OOM)
    assert get_outcome(log("0.30.0", failure, LOADED)) == "load"
    assert get_outcome(log("0.30.0", error("load_model", OOM), LOADED, READY)) == "starts"


@pytest.mark.parametrize("start", [log("0.30.0", LOADED), SGLANG_LOADED], ids=["vllm", "sglang"])
def test_excerpt_with_served_requests_is_serving(start):
    assert get_outcome(f"{start}{SUCCESS}{OOM}") == "serving"


@pytest.mark.parametrize(
    ("text", "exit_code", "expected"),
    [
        (VLLM_READY + GPU_OOMS[2], 1, "The server started, and ran out of memory under load"),
        (
            f"{VLLM_READY}RuntimeError: CUDA error: x\n",
            3,
            "vLLM started, then stopped with an error that is not about GPU memory "
            "(RuntimeError: a CUDA error)",
        ),
        (f"{SGLANG_READY}Received sigquit", 3, "SGLang started, then stopped: a child process"),
        (SGLANG_INITIALIZED + OOM, 1, "ran out of memory in the warm-up request"),
        (VLLM_INITIALIZED, 3, "the log ends before the API server is ready"),
    ],
    ids=["triton", "cuda", "sigquit", "warmup", "incomplete"],
)
def test_exit_code_and_cause(cli, tmp_path, text, exit_code, expected):
    (tmp_path / "x.log").write_text(text)
    result = cli("explain", tmp_path / "x.log", "--gpu", "h100")
    assert result.code == exit_code
    assert expected in result.text


@pytest.mark.parametrize("mangling", MANGLINGS)
@pytest.mark.parametrize("crash", [*CRASHES[:3], build_traceback("Unknown")])
def test_crash_survives_reformatting(mangling, crash):
    text = f"{CORE_WARNING}Slow disk\n{VLLM_READY}{crash}\n"
    assert get_outcome(MANGLINGS[mangling](text)) == "other_error"


def test_wrapped_request_text_is_ignored():
    text = f"{VLLM_READY}Received request 1: prompt: 'why was it\nKilled', params: x\n"
    assert get_outcome(text) == "starts"


@given(
    case=st.sampled_from(CRASH_CASES),
    before=st.lists(st.sampled_from(NON_FATAL), max_size=4),
    after=st.lists(st.sampled_from(NON_FATAL[:7]), max_size=3),
    block_bytes=st.integers(1, 3000),
    is_streamed=st.booleans(),
)
def test_outcome_is_starts_exactly_without_a_crash(case, before, after, block_bytes, is_streamed):
    engine, crash = case
    start = ENGINE_LOGS[engine] + "".join(before)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(filtering, "BLOCK_BYTES", block_bytes)
        if is_streamed:
            patch.setattr(observation, "_LONGEST_PASTE_BYTES", 0)
            patch.setattr(scan, "CHUNK_BYTES", block_bytes)
            patch.setattr(scan, "_LONGEST_BYTES", 500)
        assert get_outcome(start + "".join(after)) == "starts"
        assert get_outcome(f"{start}{crash}\n{''.join(after)}") == "other_error"


def test_prompt_that_quotes_sglang_does_not_change_the_engine():
    request = "Received request 1: prompt: 'What is server_args= in sglang/srt/ for?'"
    result = explain(log("0.30.0", READY, request))
    assert (result.engine, result.observed.outcome) == ("vllm", "starts")
