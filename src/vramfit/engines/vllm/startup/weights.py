"""What "Model loading took" counts on each pipeline stage."""

from msgspec import Struct
from msgspec.structs import replace

from vramfit.engines.vllm.architectures import support_of
from vramfit.engines.vllm.config.draft import Method
from vramfit.engines.vllm.config.moe import Moe
from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.flags.record import Launch
from vramfit.engines.vllm.quirks import EveryStage, quirks_of
from vramfit.memory.encoder import tower_ways
from vramfit.memory.sharding import VOCAB_MULTIPLE, Sharding
from vramfit.memory.weights import Adapters, Build, Loaded, load
from vramfit.model.record import Model, Owner
from vramfit.units import GIB, round_up


class DraftWeights(Struct, frozen=True):
    loaded: Loaded
    kept_bytes: int
    dropped_bytes: int  # an embedding and head that the drafter builds, then swaps for the target's


def _build(plan: Plan, model: Model, moe: Moe, layers: range) -> Build:
    """A whole model's layers, with no embedding or head."""
    release = plan.release
    # The Transformers backend computes its rope as it goes.
    on_transformers = support_of(model.architecture, release).on_transformers
    how = Sharding(
        layout=plan.layout,
        dtype_bytes=plan.dtype_bytes,
        tower_ways=tower_ways(model.tower or model.audio_tower, plan.media),
        expert_format=moe,
        group=model.scheme.group if model.scheme else 0,
        requantized=plan.requantized if model is plan.model else None,
        widens_zero_points=plan.gpu.is_sm90 and bool(model.scheme and model.scheme.zero_points),
        scales_each_row=plan.gpu.capability < 89
        and bool(model.scheme and model.scheme.block_rows > 1),
        query_copies=plan.layout.dcp if plan.links.replicates_queries else 1,
        holds_ngrams=not plan.launch.engram_config.cpu_offload,
        splits_ngram_projection=release.splits_engram_projection,
    )
    return Build(
        how=how,
        owners=("target",),
        layers=layers,
        has_embedding=False,
        has_head=False,
        has_ropes=plan.launch.model_impl != "transformers" and not on_transformers,
        latent=plan.latent,
        interleaved_mrope_factor=release.interleaved_mrope_factor,
        splits_large_blocks=release.splits_large_blocks,
        offloads_towers=release.towers_offload,
    )


def _adapters(launch: Launch, model: Model) -> Adapters | None:
    if not launch.enable_lora:
        return None
    is_asked = launch.enable_lora_embedding_modules or launch.release.always_adapts_vocabulary
    return Adapters(
        slots=launch.max_loras,
        rank=launch.max_lora_rank,
        expert_rank=launch.max_expert_lora_rank or launch.max_lora_rank,
        fully_sharded=launch.fully_sharded_loras,
        targets=launch.lora_target_modules,
        on_vocabulary=is_asked and support_of(model.architecture, launch.release).adapts_vocabulary,
    )


def _owners(plan: Plan, stage: int) -> tuple[Owner, ...]:
    owners: list[Owner] = ["target"]
    if stage == 0 or plan.release.towers_on_every_stage:
        if "image" in plan.media.limits or "video" in plan.media.limits:
            owners.append("vision")
        if "audio" in plan.media.limits:
            owners.append("audio")
    return tuple(owners)


def _is_on_every_stage(plan: Plan, when: EveryStage) -> bool:
    if when is EveryStage.IN_EARLY_RELEASES:
        return plan.release.spare_embeddings
    return when is EveryStage.ALWAYS


def target_weights(plan: Plan, stage: int) -> Loaded:
    model, is_last = plan.model, stage == plan.layout.last_stage
    quirks = quirks_of(model)
    build = replace(
        _build(plan, model, plan.moe, plan.layout.stages[stage]),
        owners=_owners(plan, stage),
        has_embedding=stage == 0 or _is_on_every_stage(plan, quirks.embedding),
        has_head=(is_last or _is_on_every_stage(plan, quirks.head)) and not plan.pooling,
        adapters=_adapters(plan.launch, model),
        embedding_as_head=is_last and model.tied,
    )
    return load(model, build)


def _load_draft(plan: Plan) -> Loaded:
    separate, layers = plan.case.draft, range(plan.draft.layers)
    build = _build(plan, separate or plan.model, plan.draft_moe, layers)
    if not separate:
        return load(plan.model, replace(build, owners=("mtp",), has_ropes=False))
    is_whole_model = plan.draft.method is Method.DRAFT_MODEL
    build = replace(
        build,
        has_embedding=is_whole_model or separate.hidden != plan.model.hidden,
        # Dummy weights name no tensors, so vLLM sees no head of the draft's own.
        has_head=is_whole_model or plan.launch.load_format != "dummy",
        has_ropes=build.has_ropes and separate.ropes != plan.model.ropes,
    )
    return load(separate, build)


def draft_weights(plan: Plan, target: Loaded) -> DraftWeights:
    """An MTP or EAGLE drafter shares the embedding and head that it has no version of."""
    loaded, model = _load_draft(plan), plan.model
    if plan.draft.method is Method.DRAFT_MODEL:
        return DraftWeights(loaded, loaded.total_bytes, 0)
    vocab_values = round_up(model.vocab, VOCAB_MULTIPLE) * model.hidden
    vocab_bytes = vocab_values * plan.dtype_bytes // plan.layout.tp
    kept_bytes, dropped_bytes = loaded.total_bytes, 0
    can_borrow_embedding = len(plan.layout.stages) == 1 or (
        plan.v2_runner and target.embedding_bytes > 0
    )
    if can_borrow_embedding:
        dropped_bytes += vocab_bytes
    else:
        kept_bytes += vocab_bytes
    has_own_head = loaded.parts["embeddings", None] > 0
    if not has_own_head:
        dropped_bytes += vocab_bytes
    return DraftWeights(loaded, kept_bytes, dropped_bytes)


def model_buffer_bytes(plan: Plan, stage: int) -> int:
    """Buffers of a batch's length that the model's own constructor makes."""
    model = plan.model
    values = model.per_layer_input * len(model.layers)
    keeps_streams = plan.draft.method or plan.release.always_keeps_mtp_streams
    if model.streams > 1 and stage == plan.layout.last_stage and keeps_streams:
        values += model.streams * model.hidden
    if plan.sees_media and model.tower:
        values += (model.tower.outputs_per_token - 1) * model.hidden
    top_k_bytes = 4 * model.index_top_k
    return plan.batch.tokens * (values * plan.dtype_bytes + top_k_bytes)


def runner_ignores_offload(plan: Plan) -> bool:
    return plan.v2_runner and not plan.release.v2_offloads


def offload_obstacle(plan: Plan) -> str | None:
    """Why offloading frees no GPU memory, if it does not."""
    if plan.gpu.link == "unified":
        return "the memory is unified"
    if plan.quantizes_at_load:  # offloader.uva skips meta tensors
        return "weights that are quantized at load stay on the GPU"
    if runner_ignores_offload(plan):
        return "this release's V2 runner ignores it"
    return None


def offloaded_bytes(plan: Plan, target: Loaded, layers: int) -> int:
    """Mirrors model_executor.offloader."""
    launch = plan.launch
    if offload_obstacle(plan):
        return 0
    if group := launch.offload_group_size:
        moved_layers = layers // group * min(launch.offload_num_in_group, group)
        freed_layers = max(moved_layers - launch.offload_prefetch_step, 0)
        return target.layer_bytes * freed_layers // layers
    asked_bytes = int(launch.cpu_offload_gb * GIB)
    if launch.cpu_offload_params == ("experts",):
        return min(asked_bytes, target.expert_bytes)
    return min(asked_bytes, target.layer_bytes)
