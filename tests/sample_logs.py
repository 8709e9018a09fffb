"""Small logs in vLLM's words, and the ways in which people mangle them."""

import io
import re
import textwrap

from support import LLAMA

import vramfit


def log(version, *lines, args="'max_model_len': 8192, 'gpu_memory_utilization': 0.95", model=LLAMA):
    opening = [f"non-default args: {{'model': '{model}', {args}}}"] if args else []
    engine = (
        f"Initializing a V1 LLM engine (v{version}) with config: model='{model}', "
        "max_seq_len=8192, tensor_parallel_size=1"
    )
    return "".join(
        f"INFO 01-02 03:04:05 [core.py:1] {line}\n" for line in (*opening, engine, *lines)
    )


def error(frame, text):
    return (
        "Traceback (most recent call last):\n  File "
        f'"/site-packages/vllm/v1/worker/gpu_worker.py", line 9, in {frame}\n{text}'
    )


LOADED = "Model loading took 14.99 GiB memory and 3 seconds"
OOM = (
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 786.00 MiB. GPU 0 has a total "
    "capacity of 79.19 GiB of which"
)
TOO_LONG = (
    "ValueError: To serve at least one request with the model's max seq len (8192), (1.0 GiB KV "
    "cache is needed, which is larger "
    "than the available KV cache memory (0.6 GiB). Based on the available memory, the estimated "
    "maximum model length is 4912."
)
READY = "init engine (profile, create kv cache, warmup model) took 3 s"
DUMP = f"Dumping input data for V1 LLM engine (v0.19.0) with config: model='{LLAMA}', x=1\n"
STARTED = log(
    "0.19.0",
    LOADED,
    "Available KV cache memory: 58.11 GiB",
    "Maximum concurrency for 8,192 tokens per request: 58.11x",
    READY,
)
HTTP_READY = "INFO:     Application startup complete.\n"
VLLM_INITIALIZED = STARTED.replace("{", f"{{'model_tag': '{LLAMA}', ")
VLLM_READY = VLLM_INITIALIZED + HTTP_READY
SGLANG_LOADED = (
    f"[10:00] server_args=ServerArgs(model_path='{LLAMA}', tp_size=1, mem_fraction_static=0.85)\n"
    "[10:00] Load weight begin. avail mem=78.50 GB\n"
    "[10:00] Load weight end. type=LlamaForCausalLM, avail mem=63.48 GB, mem usage=15.02 GB.\n"
)
SGLANG_INITIALIZED = SGLANG_LOADED + "max_total_num_tokens=423000, available_gpu_mem=9.20 GB\n"
SGLANG_READY = f"{SGLANG_INITIALIZED}{HTTP_READY}The server is fired up and ready to roll!\n"
ENGINE_LOGS = {"vllm": VLLM_READY, "sglang": SGLANG_READY}
LOGS = {
    "starts": STARTED,
    "serving": STARTED + f"Application startup complete.\n{DUMP}" + error("execute_model", OOM),
    "load": log("0.30.0", error("load_model", OOM)),
    "profile": log("0.30.0", LOADED, error("profile_run", OOM)),
    "warmup": log(
        "0.19.0",
        LOADED,
        "Available KV cache memory: 58.11 GiB",
        error("compile_or_warm_up_model", OOM),
    ),
    "kv_cache": log(
        "0.30.0", LOADED, "Available KV cache memory: 0.6 GiB", error("check", TOO_LONG)
    ),
    "free_memory": log(
        "0.30.0",
        error(
            "init_device",
            (
                "ValueError: Free memory on device cuda:0 (60.33/79.19 GiB) on startup is less "
                "than desired GPU memory utilization (0.95, 75.23 GiB)."
            ),
        ),
    ),
}
MANGLINGS = {
    "none": lambda text: text,
    "ranks": lambda text: re.sub(
        "(?m)^(.+)$", r"(Worker_TP0 pid=1) \1\n(Worker_TP1 pid=2) \1", text
    ),
    "colour": lambda text: re.sub(r"(\w+)", "\x1b[1;36m\\1\x1b[0m", text),
    "docker": lambda text: re.sub("(?m)^", "2027-01-02T03:04:05.678Z ", text),
    "journald": lambda text: re.sub("(?m)^", "Jan 02 03:04:05 node-7 vllm[99]: ", text),
    "bars": lambda text: text.replace("\n", "\nLoading:  50%|█████     | 1/2 [00:01<00:01]\r"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "between words": lambda text: "\n".join(textwrap.fill(line, 60) for line in text.splitlines()),
    "at a column": lambda text: re.sub("(.{71})(?=.)", "\\1\n", text),
    "quoted": lambda text: "It fails:\n" + re.sub("(?m)^", "> ", text),
    "one line": lambda text: text.replace("\n", " "),
    "restarts": lambda text: LOGS["kv_cache"] + STARTED + LOGS["load"] + text,
}


def explain(text, args="", **options):
    return vramfit.explain_log(io.BytesIO(text.encode()), args, **{"gpu": "h100", **options})
