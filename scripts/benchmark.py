"""Time whole processes against an empty typer command, and print the table of docs/speed.md.

    python scripts/benchmark.py

modelinfo-cli joins the comparison if it is on PATH.
"""

import compileall
import itertools
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from launches import MODELS
from loopback_hub import Hub
from sparse_checkpoint import lay_out, snapshot_of, unfolded, write_folder

import vramfit

REPEATS = 7
KIMI, LLAMA = "moonshotai/Kimi-K2.5", "meta-llama/Llama-3.1-8B-Instruct"
KIMI_FLAGS = [
    "--tp",
    "8",
    "--gpu",
    "h100",
    "--vllm",
    "0.20.2",
    "--kv-cache-dtype",
    "fp8",
    "--max-num-seqs",
    "16",
    "--gpu-memory-utilization",
    "0.95",
]
EMPTY_TYPER = "import typer\napp = typer.Typer()\n@app.command()\ndef main(): pass\napp()"
VRAMFIT = str(Path(sys.executable).with_name("vramfit"))
# A fork of this process would start with this process's peak memory, so a small one measures.
MEASURE = """import os, subprocess, sys, time
began = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - began, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status))"""
SCRIPT = """source "$(dirname "$0")/lib.sh"
ARGS=(--max-model-len $((ISL + 1024)) --max-num-seqs "$CONC")
if [ "$TP" -gt 1 ]; then ARGS+=(-tp "$TP"); fi
command -v nvidia-smi > /dev/null && nvidia-smi
vllm serve "$MODEL" "${ARGS[@]}" --port "${PORT:-8000}" > server.log 2>&1 &
step1 "localhost:$PORT"
"""
GATE_MODELS = (
    "Qwen/Qwen3-8B", "Qwen/Qwen3-0.6B", "Qwen/Qwen3-4B-AWQ", "Qwen/Qwen3.5-4B", LLAMA, KIMI,
    "Qwen/Qwen3-30B-A3B", "google/gemma-2-2b-it", "openai/gpt-oss-20b",
    "deepseek-ai/DeepSeek-V2-Lite",
)  # fmt: skip


def measure(
    command: list[str], env: dict[str, str], before: Callable[[], object], code: int
) -> tuple[float, float]:
    """Median seconds and peak MiB."""
    runs = []
    for _ in range(REPEATS):
        before()
        done = subprocess.run(
            [sys.executable, "-S", "-c", MEASURE, *command],
            env=env,
            capture_output=True,
            text=True,
            check=True,
        )
        runs.append([float(figure) for figure in done.stdout.split()])
    if any(run[2] != code for run in runs):
        raise SystemExit(f"{command} did not exit with {code}.")
    return statistics.median(run[0] for run in runs), max(run[1] for run in runs)


def write_gate(path: Path) -> None:
    """A hundred different launches of each model. Kimi's fail, and get their fixes."""
    launches = [
        {
            "command": (
                f"vllm serve {MODELS / model} -tp {8 if model == KIMI else tp} --max-num-seqs "
                f"{seqs + tp}"
            )
            + ("" if model == KIMI else f" --max-model-len {length}")
            + f" --max-num-batched-tokens {length + 2048}",
            "vllm": release,
        }
        for model, tp, seqs, length, release in itertools.product(
            GATE_MODELS,
            (1, 2),
            (8, 16, 32, 64, 128),
            (1024, 2048, 4096, 6144, 8192),
            ("0.30.0", "0.36.0"),
        )
    ]
    path.write_text(json.dumps({"defaults": {"gpu": "h100"}, "launches": launches}, indent=1))


def write_script_gate(root: Path) -> None:
    """A benchmark script, with a library of a hundred functions, over a matrix."""
    function = 'step{0}() {{\n  local url=$1\n  until curl "$url/{0}"; do sleep 1; done\n}}\n'
    (root / "lib.sh").write_text("".join(map(function.format, range(100))))
    (root / "serve.sh").write_text(SCRIPT)
    matrix = {"TP": [1, 2], "CONC": list(range(1, 51)), "ISL": list(range(1024, 11264, 1024))}
    entry = {"script": "serve.sh", "gpu": "h100", "vars": {"MODEL": str(root / LLAMA)}}
    (root / "scripts.yaml").write_text(json.dumps({"launches": [entry | {"matrix": matrix}]}))


def write_inputs(root: Path) -> None:
    lay_out(LLAMA, root / LLAMA, 4)
    lay_out(KIMI, root / KIMI, 64)
    kimi = snapshot_of(KIMI)
    kimi.files["config.json"]["text_config"]["n_routed_experts"] *= 10
    write_folder(root / "tenfold", kimi.files, unfolded(kimi, 10), 640)
    write_gate(root / "vramfit.yaml")
    write_script_gate(root)
    noise = (
        b"(EngineCore pid=248) DEBUG 04-22 00:58:57 [compilation/backends.py:1074] Traced a file\n"
    )
    (root / "large.log").write_bytes(
        noise * (200_000_000 // len(noise)) + b"No available memory for the cache blocks"
    )
    time.sleep(2)  # files that have just changed are not cached


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Hub(root := Path(folder)) as hub:
        compileall.compile_dir(Path(vramfit.__file__).parent, quiet=1)  # as an install does
        write_inputs(root)
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {
            "VRAMFIT_CACHE": f"{root}/cache",
            "HF_HOME": f"{root}/cache/hf",
            "HF_ENDPOINT": hub.url,
        }
        floor_s, floor_mib = measure([sys.executable, "-c", EMPTY_TYPER], env, list, 0)
        print("| Work | Seconds | x floor | MiB | Requests | MB |\n|---|--:|--:|--:|--:|--:|")
        print(f"| An empty typer command: the floor | {floor_s:.2f} | 1.0 | {floor_mib:.0f} | | |")

        def row(name: str, command: list[object], code: int = 0, cold: bool = False) -> None:
            def before() -> None:
                hub.requests.clear()
                hub.bytes_sent = 0
                if cold:
                    shutil.rmtree(root / "cache", ignore_errors=True)

            seconds, mib = measure([str(word) for word in command], env, before, code)
            print(
                (
                    f"| {name} | {seconds:.2f} | {seconds / floor_s:.1f} | {mib:.0f} | "
                    f"{len(hub.requests) or ''} | {round(hub.bytes_sent / 1e6) or ''} |"
                ),
                flush=True,
            )

        small = [VRAMFIT, "check", root / LLAMA, "--gpu", "h100"]
        row("`check`, an 8B model, local", small)
        row("The same for SGLang", [*small, "--sglang", "1.0.1"])
        call = f"import vramfit; vramfit.check({str(root / LLAMA)!r}, gpu='h100')"
        row("For vLLM, through `vramfit.check`", [sys.executable, "-c", call])
        for source, model in (("a folder", root / KIMI), ("a loopback Hub", KIMI)):
            command = [VRAMFIT, "check", model, *KIMI_FLAGS]
            row(f"`check` with fixes, Kimi-K2.5 from {source}, first time", command, 1, cold=True)
            row("The same again", command, 1)
        hub.latency_s, hub.bits_per_s = 0.1, 100e6
        row("The first time, at 100 Mbit/s with 100 ms of latency", command, 1, cold=True)
        hub.latency_s, hub.bits_per_s = 0, math.inf
        row(
            "`check` with fixes, ten times Kimi's tensors, first time",
            [VRAMFIT, "check", root / "tenfold", *KIMI_FLAGS],
            1,
            cold=True,
        )
        row(
            "`gate`, 1,000 launches of 10 models, a tenth failing",
            [VRAMFIT, "gate", root / "vramfit.yaml"],
            1,
        )
        row("`gate`, 1,000 launches of a script", [VRAMFIT, "gate", root / "scripts.yaml"])
        row("`fit`, an 8B model, the common cards", [VRAMFIT, "fit", root / LLAMA])
        row("`fit`, Kimi-K2.5, the common cards", [VRAMFIT, "fit", root / KIMI])
        row("`explain`, a 200 MB log", [VRAMFIT, "explain", root / "large.log"], 1)
        if shutil.which("modelinfo"):
            row(
                "modelinfo, Kimi-K2.5 from a folder",
                ["modelinfo", root / KIMI / "model.safetensors.index.json"],
            )


if __name__ == "__main__":
    main()
