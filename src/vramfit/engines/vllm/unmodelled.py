"""What could move a verdict, and is not modelled."""

from collections.abc import Iterator

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.architectures import support_of
from vramfit.engines.vllm.config import draft, quantization
from vramfit.engines.vllm.config.attention import named_backend
from vramfit.engines.vllm.config.backends import BACKENDS
from vramfit.engines.vllm.config.connectors import unmodelled_connectors
from vramfit.engines.vllm.config.media import media_of
from vramfit.engines.vllm.config.moe import NAMED, named_moe_backends
from vramfit.engines.vllm.flags.record import Case
from vramfit.engines.vllm.flags.settings import Unread
from vramfit.engines.vllm.releases import NEWEST, Release
from vramfit.engines.vllm.startup.loaders import KNOWN_FORMATS
from vramfit.engines.vllm.startup.ranks import Startup
from vramfit.memory.kv import KvDtype
from vramfit.memory.ranges import GOOD
from vramfit.model.dtypes import Feature
from vramfit.model.record import Model

# Their buffers are sized inside their libraries.
_UNSIZED_ALL2ALL = (
    "deepep_v2", "moonep", "flashinfer_all2allv", "flashinfer_nvlink_two_sided", "passthrough",
    "mori", "mori_high_throughput", "mori_low_latency", "alltoall_batched",
)  # fmt: skip


def _unknown_parts(model: Model, release: Release) -> Iterator[str]:
    is_listed = model.family_name or support_of(model.architecture, release).registered
    if model.basis == "untested config" and not is_listed:
        yield f"the tensors of a {model.architecture}, without its safetensors headers"
    yield from model.unknown


def _in_target(case: Case) -> Iterator[str]:
    yield from _unknown_parts(case.model, case.launch.release)
    for modality in media_of(case.launch, case.model).limits:
        if not case.model.tower_for(modality):
            yield f"this model's {modality} encoder (--language-model-only leaves it out)"


def _in_release(case: Case) -> Iterator[Unread]:
    launch, architecture = case.launch, case.model.architecture
    support = support_of(architecture, launch.release)
    if launch.release.stands_in:
        yield Unread(f"vLLM {launch.version}, which is newer than {NEWEST.series}")
    elif not support.registered:
        arrival = f" before {support.arrives_in}" if support.arrives_in else ""
        what = f"a {architecture}, which vLLM does not register{arrival}"
        yield Unread(what, after_load=True)


def _in_weights(case: Case) -> Iterator[Unread]:
    launch = case.launch
    if not quantization.is_modelled(case):
        yield Unread(f"--quantization {launch.quantization}")
    is_weight_only = Feature.WEIGHT_ONLY_NVFP4 in case.model.quant_features
    if is_weight_only and not launch.release.weight_only_nvfp4:
        yield Unread("W4A16_NVFP4 on a release that does not know it")
    if launch.prefill_context_parallel_size > 1:
        yield Unread("--prefill-context-parallel-size")
    if launch.cpu_offload_params not in (None, ("experts",)):
        yield Unread("--cpu-offload-params other than experts")
    if launch.model_impl not in ("auto", "vllm", "transformers"):
        yield Unread(f"--model-impl {launch.model_impl}")
    for name in dict.fromkeys(named_moe_backends(launch)):
        if name not in ("auto", *NAMED):
            yield Unread(f"the MoE backend {name}", only_with="experts")


def _in_draft(case: Case) -> Iterator[str]:
    if not (speculation := case.launch.draft):
        return
    if not draft.is_modelled(speculation):
        yield f"the speculative method {speculation.method}"
    if speculation.draft_load_config.load_format not in (None, *KNOWN_FORMATS):
        yield f"the draft's load format {speculation.draft_load_config.load_format}"
    if speculation.kv_cache_dtype not in (None, *KvDtype):
        yield f"the draft's KV dtype {speculation.kv_cache_dtype}"
    is_whole_model = case.draft and not case.draft.eagle_inputs  # the others ignore this key
    if is_whole_model and speculation.draft_tensor_parallel_size == 1 < case.launch.parallelism.tp:
        yield "a draft model on fewer ranks than its target"


def _after_load(case: Case) -> Iterator[str]:
    launch, model = case.launch, case.model
    if launch.load_format not in KNOWN_FORMATS:
        yield f"--load-format {launch.load_format}"
    if (backend := named_backend(launch)) not in (None, *BACKENDS):
        yield f"the attention backend {backend}"
    has_fixed_block = model.has_compressed_attention and not model.shares_compressed_kv
    if has_fixed_block and launch.block_size not in (None, 256):
        yield "compressed attention with a --block-size other than 256"
    if model.index_top_k and launch.attention_config.indexer_kv_dtype in ("bf16", "nvfp4"):
        yield f"an indexer cache of {launch.attention_config.indexer_kv_dtype}"
    if model.states and launch.mamba_block_size:
        yield "--mamba-block-size"
    spreads_experts = launch.enable_expert_parallel and launch.data_parallel_size > 1
    if spreads_experts and launch.all2all_backend in _UNSIZED_ALL2ALL:
        yield f"--all2all-backend {launch.all2all_backend}"
    yield from unmodelled_connectors(launch)
    yield from _in_draft(case)


def _has_effect(unread: Unread, case: Case) -> bool:
    match unread.only_with:
        case "experts":
            return case.model.experts is not None
        case "media":
            return bool(media_of(case.launch, case.model).limits)
        case "several ranks":
            return case.launch.parallelism.gpus > 1
    return True


def _in_launch(case: Case) -> list[Unread]:
    found = [*_in_release(case), *case.launch.unread, *_in_weights(case)]
    found += [Unread(what, after_load=True) for what in _after_load(case)]
    return [unread for unread in found if _has_effect(unread, case)]


def unmodelled(case: Case) -> list[str]:
    parts = list(_in_target(case))
    if case.draft:
        parts += _unknown_parts(case.draft, case.launch.release)
    return parts + [unread.what for unread in _in_launch(case)]


def refusal_stands(case: Case, refusal: Refusal) -> bool:
    """The others rest on shapes or settings that we may have misread."""
    if case.launch.release.stands_in:
        return False
    if refusal.topic in (Topic.RELEASE, Topic.GPU, Topic.QUANTIZATION):
        return True
    if not all(unread.after_load for unread in _in_launch(case)):
        return False
    return refusal.topic is Topic.DTYPE or not any(_unknown_parts(case.model, case.launch.release))


def fails_regardless(startup: Startup) -> bool:
    """Whether it fails before any unmodelled part could have saved memory."""
    case, phase = startup.case, startup.run(GOOD).phase
    if phase != "load":
        return phase == "free_memory" and not case.launch.release.stands_in
    if not all(unread.after_load for unread in _in_launch(case)):
        return False
    if any(_in_target(case)):  # a part that we cannot place is counted whole on each rank
        return case.model.basis == "headers" and case.launch.parallelism.gpus == 1
    return True
