"""Pick vLLM's own sentences out of a log, in constant memory.

Nothing here depends on where lines begin or end, so prefixes, timestamps and joined lines do no
harm.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from msgspec import Struct

from vramfit.engines.logs.signs import CONTEXT_BYTES, Event, PhraseIndex
from vramfit.engines.vllm.logs.facts import Facts
from vramfit.engines.vllm.logs.signs import LOAD_OOM_PHRASES, MATCHER
from vramfit.units import GIB, KIB, MIB

CHUNK_BYTES = 512 * KIB
_LONGEST_BYTES = 24 * KIB  # of a sentence, the engine's config line included
_N = r"(-?\d{1,9}(?:\.\d{1,9})?)"
_SIZE = rf"{_N} (?:[KMG]iB|bytes)"
_COUNT = r"(\d[\d,]{0,17})"
# What vLLM says when it refuses its settings, and what that means.
REFUSALS = {
    "is greater than the derived max_model_len": "--max-model-len is more than the model allows",
    "must be divisible by tensor parallel size": "the TP size does not divide the attention heads",
    "is not supported for the current GPU. Minimum": "the quantization needs a newer GPU",
    "is not supported for quantization method": "the dtype does not go with the quantization",
    "is smaller than max_model_len": "without chunked prefill, the batch cannot hold one request",
    "must be greater than or equal to max_num_seqs": "the batch has fewer tokens than sequences",
    "Bfloat16 is only supported on GPUs": "BF16 needs sm_80",
    "is not divisible by weight quantization block": (
        "a rank's share is not in whole quantization blocks"
    ),
}
# The words to look for, and the pattern that follows them. A group's name is a fact's name.
_SENTENCES: dict[str, str] = {
    "vLLM API server version ": r"(?P<banner>\d+\.\d+[\w.+]{0,40})(?P<has_frontend>)",
    "▀  version ": r"(?P<banner>\d+\.\d+[\w.+]{0,40})(?P<has_frontend>)",
    "non-default args: ": r"(?=(?P<args>\{.{0,16000}))",
    "'model_tag': ": r"(?P<has_frontend>)",
    "Starting vLLM ": r"(?:API )?server(?P<has_frontend>)",
    "vLLM gRPC server ": r"(?P<has_frontend>)(?:args|(?P<serving>started))",
    "headless": r"(?:': True| mode, with head node)(?P<is_frontend_silent>)",
    "'uvicorn_log_level': ": r"'(?:warning|error|critical)(?P<is_frontend_silent>)",
    "Launching Rust frontend": r"(?P<is_frontend_silent>)",
    " LLM engine (v": (
        r"(?P<dump>(?<=data for V1 LLM engine \(v))?(?P<version>\d+\.\d+[\w.+]{0,40}|dev)\)"
        r"(?: with config: (?=(?P<config>.{0,16000})))?"
    ),
    "vLLM Version": r" ?: (?P<installed>\d+\.\d+[\w.+]{0,40})",
    "GPU 0": r" ?: (?=(?P<gpu_name>(?:NVIDIA|Tesla|Quadro) [\w -]{1,80}))",
    "device_config=": r"(?P<platform>[a-z]{1,10})",
    "detected platform ": r"(?P<platform>[a-z]{1,10})",
    "_worker.py": r"(?<=(?P<platform>[cxt]pu)_worker\.py)",
    "max_num_batched_tokens=": r"(?P<batch_tokens>\d{1,9})",
    "Using AttentionBackendEnum.": r"(?P<named_backend>[A-Z_]{1,40}) backend",
    "multimodal inputs are configuration-disabled": r"(?P<text_only>)",
    "running in text-only mode": r"(?P<text_only>)",
    "Disabling the extensible KV cache": r"(?P<classic>)",
    "Loading drafter model": r"(?P<drafting>)",
    "Loading model weights took ": rf"(?P<weights_gib>{_N}) ?Gi?B",
    "reserved for KV Cache is ": rf"(?P<first_pool_gib>{_N}) ?GiB",
    "total_gpu_memory (": (
        rf"(?P<total_gib>{_N})GiB\) x gpu_memory_utilization \((?P<utilization>{_N})"
    ),
    "Directly load ": r"(?P<warm_cache>)(?:AOT compilation|the compiled graph)",
    "Compiling a graph for ": r"(?P<cold_cache>)",
    "Model loading took ": rf"(?P<weights_gib>{_N}) Gi?B",
    "attention block size to ": r"(?P<attention_block_size>\d{1,9})",
    "Estimated CUDA graph memory: ": rf"(?P<cudagraph_estimate_gib>{_N}) GiB",
    "Available KV cache memory: ": rf"(?P<first_pool_gib>{_N}) GiB",
    "The current --gpu-memory-utilization=": rf"(?P<utilization>{_N})(?P<classic>)",
    "Memory after warmup: ": rf".{{0,400}}?KV cache blocks \((?P<final_pool_gib>{_N}) GiB",
    "Extended KV cache to ": rf"\d+ blocks \((?P<final_pool_gib>{_N}) GiB",
    "GPU KV cache size: ": rf"(?P<kv_tokens>{_COUNT}) tokens",
    "Maximum concurrency for ": (
        rf"(?P<length>{_COUNT}) tokens per request: (?P<max_concurrency>{_N})x"
    ),
    "Graph capturing finished in ": rf"\d+ secs, took (?P<cudagraph_gib>{_N}) GiB",
    "torch peak memory increase: ": rf"(?P<activation_gib>{_N}) ?GiB",
    "Free memory on device ": (
        rf"(?:cuda:\d+ )?\((?P<free_at_start_gib>{_N})/(?P<total_gib>{_N}) GiB\) on startup"
        rf"(?P<free_memory> is less(?P<classic>))?[^(]{{0,120}}\((?P<utilization>{_N}),"
        rf"(?:.{{0,200}}? (?P<activation_gib>{_N}) GiB for peak activation)?"
    ),
    "init engine (profile": r"(?P<engine_ready>)",
    "Application startup complete": r"(?P<serving>)",
    "No available memory for the cache blocks": r"(?P<kv_cache>)",
    "Cannot auto-fit max_model_len": r"(?P<kv_cache>)",
    "To serve at least one request with": (
        r"(?P<kv_cache>)[^(]{0,60}\((?P<length>\d{1,10})\), \("
        rf"(?P<kv_needed_gib>{_N}) GiB[^(]{{0,120}}\((?P<error_pool_gib>{_N}) GiB"
        r"(?:\)\. Based on[^\d]{0,90}(?P<estimated_max_model_len>\d{1,10}))?"
    ),
    "The model's max seq len (": (
        r"(?P<length>\d{1,10})\) is larger than the max(?P<kv_cache>)"
        r"(?:[^(]{0,80}\((?P<kv_tokens>\d{1,10})\))?"
    ),
    "CUDA graphs and warmup": r"(?P<after_warmup>)",
    "xtensible KV cache already takes": r"(?P<extensible>)",
    "The KV cache gets what is left after": r"(?P<extensible>)",
    "max_num_seqs (": (
        r"(?P<seqs>\d{1,9})\) exceeds available Mamba cache blocks "
        r"\((?P<mamba_blocks>\d{1,9})(?P<mamba_cache>)"
    ),
    "out of memory": (
        r"(?P<in_sampler> occurred when warming up sampler)?"
        rf"(?:\. Tried to allocate (?P<tried_bytes>{_SIZE})"
        rf"(?:\. GPU \d+ has a total capacity of (?P<total_gib>{_N}) GiB"
        rf"(?: of which (?P<left_bytes>{_SIZE}) is free)?)?)?"
    ),
    "HIP out of memory": r"(?<=(?P<platform>HIP) out of memory)",
    "EngineCore encountered a fatal error": r"(?P<was_serving>)",
    "EngineDeadError": r"(?P<was_serving>)",
    "instanttensor": r"(?<=(?P<loader>instanttensor))(?:\.safe_open|_weights_iterator|/_impl)",
    "fastsafetensors": r"(?<=(?P<loader>fastsafetensors))(?:_weights_iterator|/\w+\.py)",
    "runai_": r"(?<=(?P<loader>runai)_)(?:safetensors_weights_iterator|streamer_loader\.py)",
    **dict.fromkeys(LOAD_OOM_PHRASES, r"(?P<in_load>)"),
    '", line ': (
        r"\d+, in (?:"
        r"(?P<in_load>load_model|load_weights|create_weights|process_weights_after_loading)"
        r"|(?P<was_serving>run_busy_loop|_process_engine_step)"
        r"|(?P<drafting>load_eagle_model)"
        r"|(?P<in_profile>profile_run|determine_available_memory|profile_cudagraph_memory)"
        r"|(?P<in_warmup>compile_or_warm_up_model|capture_model|initialize_from_config))"
    ),
    "drafter.load_model(": r"(?P<drafting>)",
    "speculator.load_model(": r"(?P<drafting>)",
    "Engine core initialization failed": r"(?P<engine_failed>)",
    "/vllm/": r"(?P<vllm_frame>)(?=[\w/]{1,80}\.py\", line)",
    **dict.fromkeys(REFUSALS, r"(?P<refused>)"),
}
_PATTERNS = {
    words.encode(): re.compile(rest.encode(), re.DOTALL) for words, rest in _SENTENCES.items()
}
_UNIT_BYTES = {"bytes": 1, "KiB": KIB, "MiB": MIB, "GiB": GIB}
_OPENING = b"non-default args: "


class Sentence(Struct):
    position: int
    facts: Facts


def _typed(name: str, text: str) -> Any:
    kind = Facts.__annotations__[name]
    if name.endswith("_bytes"):
        number, unit = text.split()
        return int(abs(float(number)) * _UNIT_BYTES[unit])
    if kind is bool:
        return True
    if kind == int | None:
        return int(text.replace(",", ""))
    if kind == float | None:
        return float(text)
    return text


def _facts(words: bytes, match: re.Match[bytes]) -> Facts:
    found = {name: value for name, value in match.groupdict().items() if value is not None}
    facts = Facts(**{name: _typed(name, found[name].decode(errors="replace")) for name in found})
    if "refused" in found:
        facts.refused = REFUSALS[words.decode()]
    return facts


def _sentences_in(text: bytes, start: int, end: int) -> list[Sentence | Event]:
    # Only the last run counts. Its version stands just before its flags, so one run more is read.
    start = max(start, text.rfind(_OPENING, start, max(text.rfind(_OPENING, start, end), 0)))
    found: list[Sentence | Event] = []
    index = PhraseIndex(text)
    for words, pattern in _PATTERNS.items():
        if not index.may_contain(words):
            continue
        at = text.find(words, start)
        while 0 <= at < end:
            if match := pattern.match(text, at + len(words)):
                found.append(Sentence(at, _facts(words, match)))
            at = text.find(words, at + len(words))
    found += MATCHER.find_events(text, start, end, index)
    return sorted(found, key=lambda sentence: sentence.position)


def scan(blocks: Iterable[bytes]) -> Iterator[Facts | Event]:
    """Yield the facts of each sentence and the lifecycle events, in order."""
    text, start = b"", 0
    for block in chain(blocks, [b""]):
        text += block
        if block and len(text) < CHUNK_BYTES:
            continue
        end = max(len(text) - _LONGEST_BYTES, start) if block else len(text)
        for entry in _sentences_in(text, start, end):
            yield entry.facts if isinstance(entry, Sentence) else entry
        kept = max(end - CONTEXT_BYTES, 0)
        text, start = text[kept:], end - kept
