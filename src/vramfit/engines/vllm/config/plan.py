"""Resolve a launch's flags as vLLM does: its defaults, and its refusals."""

from msgspec import Struct

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.architectures import pools_by_default, support_of
from vramfit.engines.vllm.config import connectors, precision
from vramfit.engines.vllm.config.attention import Wanted, attention_backend
from vramfit.engines.vllm.config.backends import Backend
from vramfit.engines.vllm.config.batch import Batch, batch_of, batches_in_flight
from vramfit.engines.vllm.config.draft import Draft, Method, draft_of
from vramfit.engines.vllm.config.layout import layout_of, local_gpu_count
from vramfit.engines.vllm.config.links import Links, links_of
from vramfit.engines.vllm.config.media import media_of
from vramfit.engines.vllm.config.moe import Moe, draft_moe, target_moe
from vramfit.engines.vllm.config.quantization import check_quantization, requantization
from vramfit.engines.vllm.config.refusals import check_rules
from vramfit.engines.vllm.flags.record import WEIGHTLESS_DRAFTS, Case, Launch
from vramfit.engines.vllm.releases import Release, Sizing
from vramfit.hardware.gpu import Gpu
from vramfit.memory.divisibility import Leeway, layout_problem
from vramfit.memory.encoder import Media
from vramfit.memory.kv import KvDtype
from vramfit.memory.layout import Layout
from vramfit.model.dtypes import Dtype, Scheme
from vramfit.model.record import Model


class Plan(Struct, frozen=True, kw_only=True):
    case: Case
    launch: Launch
    model: Model
    release: Release
    gpu: Gpu  # the oldest of the cards
    layout: Layout
    batch: Batch
    dtype: Dtype
    dtype_bytes: int
    kv_dtype: KvDtype
    requantized: Scheme | None
    pooling: bool
    latent: bool
    media: Media
    draft: Draft
    backend: Backend
    moe: Moe
    draft_moe: Moe
    links: Links
    v2_runner: bool
    sizing: Sizing
    utilization: float

    @property
    def sees_media(self) -> bool:
        return bool(self.media.limits)

    @property
    def is_extensible(self) -> bool:
        return self.sizing is Sizing.EXTENSIBLE

    @property
    def quantizes_at_load(self) -> bool:
        """An assumed scheme stands for a checkpoint that is already stored that way."""
        return self.requantized is not None and not self.case.assumed_scheme

    @property
    def honours_draft_loader(self) -> bool:
        return not self.v2_runner or self.release.v2_honours_draft_loader

    @property
    def gdn_uses_flashinfer(self) -> bool:
        named = self.launch.gdn_prefill_backend
        return self.gpu.capability >= 90 and named in (None, "auto", "flashinfer")


def _is_pooling(launch: Launch, model: Model) -> bool:
    if launch.runner == "pooling" or launch.convert not in ("auto", "none"):
        return True
    return launch.runner == "auto" and pools_by_default(model, launch.release)


def _uses_v2_runner(launch: Launch, model: Model, pooling: bool, draft: Draft) -> bool:
    """Mirrors config.vllm:use_v2_model_runner."""
    release = launch.release
    if not release.v1_exists:
        return True
    if launch.env.use_v2_model_runner is not None:
        return launch.env.use_v2_model_runner
    if draft.method in (*WEIGHTLESS_DRAFTS, Method.DRAFT_MODEL):
        return False
    if release.v2_everything:
        return True
    if release.v2_dense and not (model.experts or model.states or pooling):
        return True
    is_listed = model.architecture in release.v2_architectures
    return is_listed and (release.v2_quantized or not model.quant_method)


def _sizing(launch: Launch, model: Model, gpu: Gpu) -> Sizing:
    """Mirrors config.vllm:_resolve_extensible_kv_cache."""
    asked, classic = launch.enable_extensible_kv_cache, launch.release.classic_sizing
    is_impossible = launch.has_fixed_cache or connectors.needs_plain_memory(launch)
    if asked and is_impossible:
        raise Refusal(
            Topic.SIZING,
            "The extensible KV cache cannot be combined with a fixed cache size, or with a KV "
            "connector that needs plain memory.",
        )
    if is_impossible or asked is False or model.family.encoder or not launch.release.extensible:
        return classic
    if asked is None and connectors.lacks_fabric(launch, gpu):
        return classic
    return Sizing.EXTENSIBLE


def default_utilization(release: Release, sizing: Sizing) -> float:
    return 1.0 if sizing is Sizing.EXTENSIBLE else release.utilization


def check_platform(case: Case) -> None:
    launch, model = case.launch, case.model
    support = support_of(model.architecture, launch.release)
    if support.removed:
        raise Refusal(
            Topic.RELEASE, f"vLLM {launch.version} no longer runs a {model.architecture}."
        )
    # The Transformers backend can stand in for a plain model until vLLM has its own.
    if support.arrives_in and (model.states or model.index_top_k):
        raise Refusal(
            Topic.RELEASE, f"vLLM runs a {model.architecture} from {support.arrives_in} on."
        )
    needed, limit = local_gpu_count(launch), case.cards.limit
    if limit is not None and needed > limit:
        raise Refusal(Topic.PARALLEL, f"The launch needs {needed} GPUs, and has {limit}.")


def make_plan(case: Case) -> Plan:
    launch, model, release = case.launch, case.model, case.launch.release
    gpus = case.cards.gpus[: local_gpu_count(launch) or 1]
    gpu = min(gpus, key=lambda card: card.capability)
    check_rules(case)
    connectors.check_connectors(launch)
    pooling = _is_pooling(launch, model)
    dtype = precision.model_dtype(case, gpu, pooling)
    requantized = requantization(case)
    check_quantization(case, gpu, dtype, requantized)
    layout = layout_of(launch, model)
    has_latent = any(one.kv_rank or one.is_compressed for one in model.attentions)
    latent = has_latent and not launch.env.mla_disable
    draft = draft_of(case)
    v2_runner = _uses_v2_runner(launch, model, pooling, draft)
    media = media_of(launch, model)
    in_flight = batches_in_flight(launch, pooling, draft, v2_runner)
    batch = batch_of(case, gpus[0], layout, media, in_flight, draft)
    leeway = Leeway(
        latent=latent,
        requantized=requantized is not None,
        dcp_spans_kv_heads=release.dcp_spans_kv_heads,
        refines_expert_blocks=release.refines_expert_blocks and gpu.capability >= 89,  # in Triton
    )
    if problem := layout_problem(model, layout, leeway):
        raise Refusal(Topic.PARALLEL, problem)
    kv_dtype = precision.kv_dtype(case, gpu, dtype)
    sizing = _sizing(launch, model, gpu)
    backend = attention_backend(
        Wanted(
            case=case,
            gpu=gpu,
            dtype=dtype,
            kv_dtype=kv_dtype,
            latent=latent,
            sees_images=bool(media.limits),
        )
    )
    moe = target_moe(case, gpu, requantized)
    return Plan(
        case=case,
        launch=launch,
        model=model,
        release=release,
        gpu=gpu,
        layout=layout,
        batch=batch,
        dtype=dtype,
        dtype_bytes=dtype.size_bytes,
        kv_dtype=kv_dtype,
        requantized=requantized,
        pooling=pooling,
        latent=latent,
        media=media,
        draft=draft,
        backend=backend,
        moe=moe,
        links=links_of(launch, model, gpu, layout, moe),
        draft_moe=draft_moe(case, gpu, requantized, draft),
        v2_runner=v2_runner,
        sizing=sizing,
        utilization=launch.gpu_memory_utilization or default_utilization(release, sizing),
    )
