"""What gets a launch past each of vLLM's refusals."""

from vramfit.engines.change import FREE, Change
from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.config.batch import longest_length
from vramfit.engines.vllm.flags.environment import ALLOCATOR
from vramfit.engines.vllm.flags.record import Case
from vramfit.engines.vllm.levers.changes import (
    CHUNKED,
    NO_DRAFT,
    batch_change,
    length_change,
    seqs_change,
)
from vramfit.engines.vllm.levers.spread import even_stages
from vramfit.units import ceil_div


def _flag(flag: str, *values: str, cost: str = FREE) -> Change:
    return Change(flag, (flag, *values), cost, 0.5)


_REPAIRS = {
    Topic.ALLOCATOR: [Change("allocator", (), FREE, 0.5, ((ALLOCATOR, ""),))],
    Topic.MOE_BACKEND: [_flag("--moe-backend", "auto")],
    Topic.BACKEND: [
        _flag("--attention-backend", "None"),
        _flag("--attention-backend", "TRITON_ATTN", cost="speed: a slower attention kernel"),
    ],
    Topic.BLOCK: [_flag("--block-size", "None")],
    Topic.DEPRECATED: [_flag("--allow-deprecated-quantization")],
    Topic.DRAFT: [NO_DRAFT],
    Topic.DTYPE: [_flag("--dtype", "auto"), _flag("--dtype", "bfloat16")],
    Topic.EXPERTS: [_flag("--no-enable-expert-parallel")],
    Topic.HYBRID: [_flag("--no-disable-hybrid-kv-cache-manager")],
    Topic.KV_DTYPE: [
        _flag("--kv-cache-dtype", "fp8", cost="precision: an FP8 KV cache"),
        _flag("--kv-cache-dtype", "auto", cost="concurrency: a 16-bit KV cache"),
        _flag("--kv-cache-dtype", "bfloat16", cost="concurrency: a 16-bit KV cache"),
    ],
    Topic.QUANTIZATION: [_flag("--quantization", "None")],
    Topic.SIZING: [_flag("--no-enable-extensible-kv-cache")],
}


def repairs(case: Case, refusal: Refusal) -> list[Change]:
    launch = case.launch
    if refusal.topic is Topic.LENGTH:
        return [length_change(launch.max_model_len, longest_length(case) or 1, is_stated=True)]
    if refusal.topic is Topic.BATCH:
        options = [batch_change(4096), batch_change(16384)]
        if launch.enable_chunked_prefill is False:
            options.insert(0, CHUNKED)
        if launch.max_num_batched_tokens:
            options.append(seqs_change(launch.max_num_batched_tokens))
        return options
    if refusal.topic is Topic.OTHER:
        return list(even_stages(case, launch.pipeline_parallel_size))
    return _REPAIRS.get(refusal.topic, [])


def refusal_advice(case: Case, refusal: Refusal) -> list[str]:
    asked, longest = case.launch.max_model_len, longest_length(case)
    if refusal.topic is not Topic.LENGTH or not (asked and longest):
        return []
    skips = (
        "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 only skips the check: positions past the limit give "
        "garbage or a crash."
    )
    if not case.model.ropes:
        return [f"The model has no rotary positions for YaRN to stretch. {skips}"]
    factor = ceil_div(asked, longest)
    return [
        f"A longer context needs YaRN, which stretches the model's positions {factor} times or "
        "more, at some cost in quality on short prompts. If the model's card gives YaRN settings, "
        'pass them in --hf-overrides as rope_parameters ("rope_type": "yarn", "factor", '
        '"original_max_position_embeddings" and the config\'s own "rope_theta"), with '
        f'"max_position_embeddings": {factor * longest}, and check again. {skips}'
    ]
