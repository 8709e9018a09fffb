"""Turn a flag's text into a checked value."""

import json
import math
import re
from collections.abc import Callable
from typing import Any

from vramfit.checkpoint.record import Json
from vramfit.model.dtypes import Dtype
from vramfit.units import MAX_SIZE_BYTES

AUTO_LENGTH = -1
MAX_TOKENS = 2**31
MAX_WAYS = 4096
Converter = Callable[[str], Any]
_STRING_OR_SUFFIXED = re.compile(r'("(?:[^"\\]|\\.)*")|\b\d{1,18}(?:(?:\.\d+)?[kmgt]|[KMGT])\b')
_SUFFIXED = re.compile(r"(\d{1,18}(?:\.\d+)?)([kmgt])|(\d{1,18})([KMGT])")


def suffixed_int(text: str) -> int:
    """`32k` is 32,000 and `32K` is 32,768. Mirrors utils.argparse_utils:human_readable_int."""
    if not (match := _SUFFIXED.fullmatch(text.strip())):
        return int(text)
    if match[1]:
        return int(float(match[1]) * 1000 ** ("kmgt".index(match[2]) + 1))
    return int(match[3]) << 10 * ("KMGT".index(match[4]) + 1)


def whole(low: int, high: int, parse: Callable[[str], int] = int) -> Converter:
    def convert(text: str) -> int:
        try:
            value = parse(text)
        except ValueError:
            value = low - 1
        if not low <= value <= high:
            raise ValueError(f"a whole number from {low:,} to {high:,}")
        return value

    return convert


def real(low: float, high: float) -> Converter:
    def convert(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not low <= value <= high:
            raise ValueError(f"a number from {low:g} to {high:g}")
        return value

    return convert


def optional(convert: Converter) -> Converter:
    return lambda text: None if text in ("", "None") else convert(text)


def expanded_numbers(text: str) -> str:
    """JSON with each `1k` outside its strings as a number."""
    return _STRING_OR_SUFFIXED.sub(lambda match: match[1] or str(suffixed_int(match[0])), text)


def json_object(text: str) -> Json | None:
    try:
        value = None if text in ("", "None") else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"a JSON object ({error})") from None
    if not isinstance(value, dict | None):
        raise ValueError("a JSON object")
    return value


def model_length(text: str) -> int:
    return AUTO_LENGTH if text.strip().lower() in ("auto", "-1") else int(tokens(text))


def dtype(text: str) -> Dtype | None:
    if text == "auto":
        return None
    return Dtype({"half": "float16", "float": "float32"}.get(text, text))


tokens = whole(1, MAX_TOKENS, suffixed_int)
ways = whole(1, MAX_WAYS)
_gibibytes = real(0, 65536)


# Flags of a `Launch` that are not here are switches, JSON, or text as it stands.
CONVERTERS: dict[str, Converter] = {
    "dtype": dtype,
    "quantization": optional(str.lower),
    "revision": optional(str),
    "model_impl": str.lower,
    "load_format": str.lower,
    "gpu_memory_utilization": real(0.001, 1),
    "kv_cache_memory_bytes": optional(whole(1, MAX_SIZE_BYTES, suffixed_int)),
    "num_gpu_blocks_override": optional(whole(1, MAX_TOKENS)),
    "max_model_len": optional(model_length),
    "max_num_batched_tokens": optional(tokens),
    "max_num_seqs": optional(whole(1, 2**20)),
    "long_prefill_token_threshold": whole(0, MAX_TOKENS),
    "mamba_block_size": optional(tokens),
    "encoder_cache_size": optional(tokens),
    "cp_kv_cache_interleave_size": tokens,
    "max_cpu_loras": optional(tokens),
    "async_scheduling_depth": whole(1, 64),
    "max_logprobs": whole(-1, MAX_TOKENS),
    "block_size": optional(whole(1, 2**20)),
    "kv_offloading_size": optional(_gibibytes),
    "data_parallel_size_local": optional(whole(0, MAX_WAYS)),
    "data_parallel_rank": optional(whole(0, MAX_WAYS)),
    "optimization_level": whole(0, 3),
    "cudagraph_capture_sizes": whole(1, 2**20),
    "max_cudagraph_capture_size": optional(whole(1, 2**20)),
    "attention_backend": optional(str.upper),
    "moe_backend": lambda text: text.lower().replace("-", "_"),
    "spec_tokens": optional(whole(1, 256)),
    "cpu_offload_gb": _gibibytes,
    "offload_group_size": whole(0, MAX_WAYS),
    "offload_prefetch_step": whole(0, MAX_WAYS),
    "mm_ipc_gpu_memory_gb": _gibibytes,
    "max_lora_rank": ways,
    "max_expert_lora_rank": optional(ways),
    **dict.fromkeys(("nnodes", "max_loras", "offload_num_in_group"), ways),
    **{
        f"{kind}_parallel_size": ways
        for kind in ("tensor", "pipeline", "data", "decode_context", "prefill_context")
    },
}
