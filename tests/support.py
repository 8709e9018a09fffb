import json
import sys

from launches import FIXTURES, MODELS

import vramfit
from vramfit.checkpoint.snapshot_directory import get_default_path

QWEN = "Qwen/Qwen3-8B"
LLAMA = "meta-llama/Llama-3.1-8B-Instruct"
KIMI = "moonshotai/Kimi-K2.5"
EXAMPLE = FIXTURES / "example-repo"
VRAMFIT = [sys.executable, "-m", "vramfit"]


MOE = "Qwen/Qwen3-30B-A3B"
MLA = "deepseek-ai/DeepSeek-V2-Lite"
SPARSE = "deepseek-ai/DeepSeek-V3.2"
COMPRESSED = "deepseek-ai/DeepSeek-V4-Flash"
HYBRID = "Qwen/Qwen3.5-4B"
MAMBA = "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"
GEMMA = "google/gemma-3-27b-it"
GPT_OSS = "openai/gpt-oss-20b"
MTP = "--speculative-config.method mtp --speculative-config.num_speculative_tokens 1"


def connector(name, **more):
    config = {"kv_connector": name, "kv_role": "kv_both", **more}
    return f"--kv-transfer-config '{json.dumps(config)}'"


def overrides(**fields):
    return f"--hf-overrides '{json.dumps(fields)}'"


def draft(model, **more):
    config = {"model": str(MODELS / model), "num_speculative_tokens": 3, **more}
    return f"--speculative-config '{json.dumps(config)}'"


def check(model, args="", gpu="h100", **options):
    return vramfit.check(MODELS / model, args, gpu=gpu, **{"env": {}, **options})


def snapshot_file(model):
    return get_default_path(FIXTURES / "snapshots", model, None)


def config_of(model):
    return json.loads((MODELS / model / "config.json").read_text())


def write_config(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def item(verdict, name):
    return next((one.bytes for one in verdict.ranks[-1].items if one.name == name), 0)


def weights(verdict):
    return max(rank.weights_bytes for rank in verdict.ranks)
