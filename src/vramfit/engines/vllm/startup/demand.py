"""Everything about one pipeline stage that follows from formulas alone."""

from functools import lru_cache

from msgspec import Struct

from vramfit.engines.vllm.config.draft import Method
from vramfit.engines.vllm.config.graphs import Graphs
from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.kv.cache import Cache
from vramfit.engines.vllm.startup import weights, workspaces
from vramfit.engines.vllm.startup.exchange import Exchange, exchange_of
from vramfit.engines.vllm.startup.forward import (
    Forward,
    forward_of,
    full_block,
)
from vramfit.engines.vllm.startup.loaders import draft_load_format, staging_of
from vramfit.memory.encoder import EncoderLoad, encoder_load, with_cache
from vramfit.memory.staging import Staging
from vramfit.memory.weights import Loaded
from vramfit.model.record import Layer, Model
from vramfit.units import GIB, ceil_div

_LOGPROB_ROWS = 1024
_READ_LAYERS = 3  # of the target, by EAGLE3, DFlash and DSpark
_PARALLEL_DRAFTS = (Method.DFLASH, Method.DSPARK)


class Sampler(Struct, frozen=True):
    profiled_bytes: int = 0
    warmed_bytes: int = 0
    kept_bytes: int = 0
    logits_bytes: int = 0  # one float32 row for each sequence
    prompt_logits_bytes: int = 0
    logprob_bytes: int = 0
    hidden_bytes: int = 0  # the last layer's output, which it reads


class DraftDemand(Struct, frozen=True):
    weights: weights.DraftWeights
    staging: Staging
    forward: Forward
    read_bytes: int  # the target's hidden states that it reads, which outlive their layers
    logit_bytes: int  # of a draft that proposes all its tokens at once


class Demand(Struct, frozen=True, kw_only=True):
    target: Loaded
    target_bytes: int  # on the GPU, after the offload
    offloaded_bytes: int
    buffer_bytes: int
    staging: Staging
    draft: DraftDemand | None
    runner_bytes: int
    exchange: Exchange
    forward: Forward
    encoder: EncoderLoad
    sampler: Sampler
    attention_builder_bytes: int
    attention_kernel_bytes: int
    layers: int

    @property
    def draft_bytes(self) -> int:
        return self.draft.weights.kept_bytes if self.draft else 0

    @property
    def draft_dropped_bytes(self) -> int:
        return self.draft.weights.dropped_bytes if self.draft else 0


@lru_cache(maxsize=1024)
def _distinct_layers(model: Model, span: range) -> tuple[Layer, ...]:
    return tuple(dict.fromkeys(model.layers[span.start : span.stop]))


def _verifying_bytes(plan: Plan) -> int:
    """Mirrors v1.worker.gpu.warmup:warmup_kernels, where every sequence brings a whole draft."""
    if not (plan.v2_runner and plan.draft.tokens):
        return 0
    rows = min(plan.batch.seqs * (1 + plan.draft.tokens), plan.batch.tokens)
    values = rows * plan.model.vocab
    cast_bytes = min(4 * values, GIB) if plan.release.verifies_in_chunks else 4 * values
    return values * plan.dtype_bytes + cast_bytes


def _sampler(plan: Plan) -> Sampler:
    """Mirrors v1.sample.sampler and v1.worker.gpu.sample. TP gathers the logits whole."""
    batch, vocab, value_bytes = plan.batch, plan.model.vocab, plan.dtype_bytes
    logits = min(batch.seqs, batch.tokens) * vocab
    greedy_bytes = logits * (value_bytes + 4)  # the logits, and a float32 copy
    random_bytes = greedy_bytes + logits * 8  # probabilities and noise too
    profiled_bytes, kept_bytes = random_bytes, 0
    if not plan.v2_runner:  # its top-k kernel keeps a row for each multiprocessor
        kept_bytes = min(plan.gpu.multiprocessors, batch.seqs) * vocab * 4
    elif not plan.release.v2_profiles_full_sampler:
        profiled_bytes = greedy_bytes
    prompt_logits_bytes = 0
    if plan.launch.max_logprobs != 0:
        copies = 2 if plan.layout.tp == 1 else 3  # gathering makes one more
        rows = min(_LOGPROB_ROWS, batch.tokens, batch.length)
        prompt_logits_bytes = copies * rows * vocab * value_bytes
    # Mirrors sample.prompt_logprob: an id and a logprob for each of a prompt's top tokens.
    logprobs = vocab if plan.launch.max_logprobs < 0 else min(plan.launch.max_logprobs, vocab)
    logprob_bytes = min(batch.tokens, batch.length) * (logprobs + 1) * 8
    return Sampler(
        profiled_bytes=profiled_bytes,
        warmed_bytes=max(random_bytes, _verifying_bytes(plan)),
        kept_bytes=kept_bytes,
        logits_bytes=4 * logits,
        prompt_logits_bytes=prompt_logits_bytes,
        logprob_bytes=logprob_bytes,
        hidden_bytes=batch.tokens * plan.model.hidden * value_bytes,
    )


def _block_table_bytes(plan: Plan, cache: Cache) -> int:
    size_bytes = 0
    for table in cache.tables:
        if table.kind != "state":
            blocks = ceil_div(plan.batch.length, table.block)
            size_bytes += table.groups * plan.batch.seqs * blocks * 4
    if plan.v2_runner:  # it gathers each step's rows into a second table
        return 2 * size_bytes
    return size_bytes


def _runner_bytes(plan: Plan, cache: Cache, samples: bool) -> int:
    launch, batch, vocab = plan.launch, plan.batch, plan.model.vocab
    hidden_bytes = batch.tokens * plan.model.hidden * plan.dtype_bytes
    size_bytes = _block_table_bytes(plan, cache) + int(launch.mm_ipc_gpu_memory_gb * GIB)
    if plan.sees_media or not plan.v2_runner:
        size_bytes += hidden_bytes  # input embeddings
    if not samples:
        return size_bytes
    if plan.draft.layers:
        size_bytes += 2 * hidden_bytes  # the drafter's inputs
    if plan.v2_runner:
        size_bytes += batch.seqs * vocab * 17 // 4  # counts for penalties, and two bit masks
        if launch.draft and launch.draft.draft_sample_method != "greedy":
            size_bytes += batch.seqs * plan.draft.tokens * vocab * 4
    return size_bytes


def _draft_demand(plan: Plan, cache: Cache, target: Loaded) -> DraftDemand:
    separate = plan.case.draft
    drafter = separate or plan.model
    layers = separate.layers if separate else plan.model.mtp_layers[: plan.draft.layers]
    batch, method = plan.batch, plan.draft.method
    read_values = logit_values = 0
    if method in (Method.EAGLE3, *_PARALLEL_DRAFTS):
        read_values = _READ_LAYERS * batch.tokens * plan.model.hidden
    if method in _PARALLEL_DRAFTS:
        logit_values = min(batch.seqs * plan.draft.tokens, batch.tokens) * plan.model.vocab
    return DraftDemand(
        read_bytes=read_values * plan.dtype_bytes,
        logit_bytes=logit_values * plan.dtype_bytes,
        weights=weights.draft_weights(plan, target),
        staging=staging_of(plan, drafter, draft_load_format(plan)),
        forward=forward_of(plan, drafter, dict.fromkeys(layers), plan.draft_moe, cache),
    )


def demand_of(plan: Plan, cache: Cache, graphs: Graphs, stage: int) -> Demand:
    model, batch, span = plan.model, plan.batch, plan.layout.stages[stage]
    is_last = stage == plan.layout.last_stage
    samples = is_last and not plan.pooling
    target = weights.target_weights(plan, stage)
    buffer_bytes = weights.model_buffer_bytes(plan, stage)
    offloaded_bytes = weights.offloaded_bytes(plan, target, len(span))
    draft, encoder, sampler = None, EncoderLoad(), Sampler()
    if is_last and plan.draft.layers:
        draft = _draft_demand(plan, cache, target)
    if stage == 0 and plan.sees_media and not plan.launch.skip_mm_profiling:
        encoder = encoder_load(model, plan.media, batch.length, batch.tokens, batch.seqs)
        encoder = with_cache(encoder, model, plan.launch.encoder_cache_size or 0)
    if samples:
        sampler = _sampler(plan)
    return Demand(
        target=target,
        target_bytes=target.total_bytes + buffer_bytes - offloaded_bytes,
        offloaded_bytes=offloaded_bytes,
        buffer_bytes=buffer_bytes,
        staging=staging_of(plan, model, plan.launch.load_format),
        draft=draft,
        runner_bytes=_runner_bytes(plan, cache, samples),
        exchange=exchange_of(plan, graphs, stage, target, full_block(cache)),
        forward=forward_of(plan, model, _distinct_layers(model, span), plan.moe, cache),
        encoder=encoder,
        sampler=sampler,
        attention_builder_bytes=workspaces.builder_bytes(plan, cache),
        attention_kernel_bytes=workspaces.kernel_bytes(plan, cache),
        layers=len(span),
    )
