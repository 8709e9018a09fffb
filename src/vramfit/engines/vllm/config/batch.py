"""The context, and the size of a batch."""

from msgspec import Struct

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.config.draft import Draft, Method
from vramfit.engines.vllm.flags.record import Case, Launch
from vramfit.engines.vllm.flags.values import AUTO_LENGTH
from vramfit.hardware.gpu import Gpu
from vramfit.memory.encoder import Media, largest_item_tokens
from vramfit.memory.layout import Layout
from vramfit.units import GIB

_BATCHED_ALL2ALL = ("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched")
_BLOCKING_DRAFTS = (Method.NGRAM, Method.SUFFIX, Method.DRAFT_MODEL)
_FALLBACK_LENGTH = 2048


class Batch(Struct, frozen=True):
    length: int
    longest: int  # what the model allows
    tokens: int
    seqs: int
    chunked: bool
    in_flight_tokens: int


def longest_length(case: Case) -> int | None:
    """Mirrors config.model:_get_and_verify_max_len."""
    lengths = case.model.lengths
    longest = lengths.scaled
    if case.launch.release.yarn_scales_length:
        longest = lengths.scaled_with_yarn
    if case.launch.disable_sliding_window and lengths.window:
        return min(longest or lengths.window, lengths.window)
    return longest


def _lengths(case: Case) -> tuple[int, int]:
    asked, longest = case.launch.max_model_len, longest_length(case)
    if asked is None or asked == AUTO_LENGTH:
        longest = longest or _FALLBACK_LENGTH
        return case.model.lengths.default or longest, longest
    if longest and asked > longest and not case.launch.env.allow_long_max_model_len:
        raise Refusal(
            Topic.LENGTH, f"--max-model-len {asked} is more than the model's {longest:,} positions."
        )
    return asked, max(asked, longest or 0)


def _default_batch(launch: Launch, gpu: Gpu, layout: Layout) -> tuple[int, int]:
    """Tokens and sequences. Mirrors engine.arg_utils:get_batch_defaults."""
    release = launch.release
    is_slow = "a100" in gpu.name.lower() or (
        gpu.link == "unified" and release.small_batch_on_unified
    )
    if is_slow or gpu.total_bytes < 70 * GIB:
        tokens, seqs = 8192 if launch.in_process else 2048, 256
    elif launch.in_process or (gpu.total_bytes >= 160 * GIB and release.large_gpu_batch):
        tokens, seqs = 16384, 1024
    else:
        tokens, seqs = 8192, 1024
    if launch.all2all_backend in _BATCHED_ALL2ALL and layout.ep and layout.dp > 1:
        tokens = release.batched_dp_tokens or tokens
    if launch.performance_mode == "throughput":
        return 2 * tokens, 2 * seqs
    return tokens, seqs


def batches_in_flight(launch: Launch, pooling: bool, draft: Draft, v2_runner: bool) -> int:
    """Mirrors config.vllm:max_concurrent_batches."""
    release, stages = launch.release, launch.pipeline_parallel_size
    if not release.windows_hold_batches_in_flight:
        return 1
    overlaps = launch.async_scheduling
    if overlaps is None:
        draft_blocks = draft.method in _BLOCKING_DRAFTS and not release.async_with_any_draft
        overlaps = not (pooling or draft_blocks)
    if overlaps and (v2_runner or stages == 1):
        return stages + launch.async_scheduling_depth - 1
    return stages


def batch_of(
    case: Case, gpu: Gpu, layout: Layout, media: Media, in_flight: int, draft: Draft
) -> Batch:
    """Mirrors engine.arg_utils:_set_default_max_num_seqs_and_batched_tokens_args."""
    launch, model = case.launch, case.model
    length, longest = _lengths(case)
    can_chunk = not (model.family.encoder or model.cross_tokens)
    chunked = can_chunk and launch.enable_chunked_prefill is not False
    whole_item_tokens = 0
    if model.tower and model.tower.bidirectional:
        whole_item_tokens = largest_item_tokens(model, media, length)

    tokens, seqs = _default_batch(launch, gpu, layout)
    seqs = launch.max_num_seqs or seqs
    if not chunked:
        tokens = max(tokens, length)
    if launch.release.batch_holds_one_item:
        tokens = max(tokens, whole_item_tokens)
    tokens = launch.max_num_batched_tokens or min(tokens, seqs * length)
    seqs = launch.max_num_seqs or min(seqs, tokens)

    if not chunked and tokens < length:
        raise Refusal(
            Topic.BATCH,
            f"Without chunked prefill, a batch of {tokens:,} tokens cannot hold a request of "
            f"{length:,}.",
        )
    if tokens < seqs:
        raise Refusal(
            Topic.BATCH, f"--max-num-batched-tokens {tokens} is less than --max-num-seqs {seqs}."
        )
    if whole_item_tokens > tokens and launch.max_num_batched_tokens:
        raise Refusal(
            Topic.BATCH,
            f"A batch of {tokens:,} tokens cannot hold one multimodal item of "
            f"{whole_item_tokens:,}.",
        )
    if launch.long_prefill_token_threshold > length:
        message = f"--long-prefill-token-threshold is more than the context, {length:,}."
        raise Refusal(Topic.OTHER, message)
    item_tokens = largest_item_tokens(model, media, length)
    if launch.disable_chunked_mm_input and item_tokens > tokens:
        raise Refusal(
            Topic.BATCH,
            f"With --disable-chunked-mm-input, a batch of {tokens:,} tokens cannot hold one item "
            f"of {item_tokens:,}.",
        )
    if draft.longest and launch.release.draft_limits_length:
        length, longest = min(length, draft.longest), min(longest, draft.longest)
    return Batch(length, longest, tokens, seqs, chunked, in_flight * tokens)
