"""What SGLang resolves a launch's flags to. Mirrors arg_groups."""

from msgspec import Struct

from vramfit.engines.sglang.launch import Case, Launch
from vramfit.engines.sglang.releases import Release
from vramfit.hardware.gpu import Gpu
from vramfit.model.dtypes import Dtype
from vramfit.model.record import Model
from vramfit.units import GIB, MIB

# Backends that work in pages, with the sizes that each takes. The first is its default.
_PAGES = {
    "trtllm_mha": (64, 16, 32, 128), "trtllm_mla": (64, 32), "cutedsl_mla": (64, 32),
    "flashmla": (64,), "cutlass_mla": (128,), "dsa": (64,), "dsv4": (256,),
}  # fmt: skip
_BACKEND_NAMES = {"nsa": "dsa", "compressed": "dsv4"}
_TRTLLM_MLA_BY_DEFAULT = (
    "DeepseekV3ForCausalLM",
    "KimiK25ForConditionalGeneration",
    "MistralLarge3ForCausalLM",
)
_TRITON_BY_DEFAULT = ("GptOss", "Llama4")  # where neither FA3 nor TensorRT-LLM runs
_TRTLLM_HEAD_DIMS = (64, 128, 256, 512)
_DEEP_DRAFTS = ("LlamaForCausalLM", "Grok1ForCausalLM", "Grok1VForCausalLM")


class Draft(Struct, frozen=True):
    steps: int = 0
    top_k: int = 1
    tokens: int = 1  # verified for each request in one pass
    layers: int = 0


class Plan(Struct, frozen=True, kw_only=True):
    case: Case
    gpu: Gpu  # the smallest, which sets the defaults
    traits: tuple[str, ...]  # the lists of SGLang's that name the architecture
    dtype: Dtype
    kv_dtype: str
    context: int
    whole_chunk: int  # before DP attention divides it
    requests: int | None  # over all attention groups
    backend: str
    page: int
    draft: Draft
    extra_buffer: bool
    stages: tuple[range, ...]

    @property
    def launch(self) -> Launch:
        return self.case.launch

    @property
    def model(self) -> Model:
        return self.case.model

    @property
    def release(self) -> Release:
        return self.case.launch.release

    @property
    def groups(self) -> int:
        return self.launch.attention_groups

    @property
    def attention_tp(self) -> int:
        return self.launch.tp_size // self.groups

    @property
    def expert_ranks(self) -> int:
        """An all-to-all backend spreads the experts over all TP ranks."""
        return self.launch.ep_size if self.launch.moe_a2a_backend == "none" else self.launch.tp_size

    @property
    def chunk(self) -> int:
        return self.whole_chunk // self.groups

    @property
    def prefill_tokens(self) -> int:
        """Of the largest forward pass. Without chunks, a prompt is never cut."""
        return self.chunk if self.chunk > 0 else max(self.launch.max_prefill_tokens, self.context)

    @property
    def group_requests(self) -> int | None:
        return self.requests and max(self.requests // self.groups, 1)

    @property
    def kv_bytes(self) -> int:
        if self.kv_dtype.startswith("fp8"):
            return 1
        return self.dtype.size_bytes if self.kv_dtype == "auto" else 2

    @property
    def sees_media(self) -> bool:
        is_on = self.launch.enable_multimodal or "media_off" not in self.traits
        return bool(self.model.modalities) and is_on and not self.launch.language_model_only


def is_latent(model: Model) -> bool:
    return any(attention.kv_rank and not attention.is_compressed for attention in model.attentions)


def is_sparse(model: Model) -> bool:
    return is_latent(model) and model.index_top_k > 0


def listed_mib(gpu: Gpu) -> float:
    """nvidia-smi's total, which counts what the driver reserves."""
    if gpu.link == "unified":
        return gpu.total_bytes / MIB
    return gpu.total_bytes / MIB + min(340 + 3 * gpu.total_bytes / GIB, 760)


def card_defaults(launch: Launch, gpu: Gpu) -> tuple[int, int]:
    """The chunk and the largest decode graph. Mirrors memory_hook:handle_gpu_memory_settings."""
    release, size_gib, is_wide = launch.release, listed_mib(gpu) / 1024, launch.tp_size >= 4
    if size_gib < 20:
        return 2048, 8
    if size_gib < 35:
        narrow, wide = release.small_card_batches
        return release.small_card_chunk, wide if is_wide else narrow
    if size_gib < 60:
        return 4096, 160 if is_wide else release.medium_card_batch
    if size_gib < 160:
        return 8192, 512 if is_wide else 256
    return 16384, 512


def _dtype(launch: Launch, model: Model) -> Dtype:
    """Mirrors configs.model_config:_get_and_verify_dtype."""
    named = {"half": "float16", "float": "float32"}.get(launch.dtype, launch.dtype)
    if named != "auto":
        return Dtype(named)
    if model.dtype is Dtype.FLOAT32:
        return Dtype.BFLOAT16 if model.architecture.startswith("Gemma") else Dtype.FLOAT16
    return model.dtype


def _kv_dtype(launch: Launch, model: Model, gpu: Gpu) -> str:
    """Mirrors mem_cache.kv_cache_dtype:configure_kv_cache_dtype."""
    if launch.kv_cache_dtype != "auto":
        return launch.kv_cache_dtype
    if is_sparse(model):
        return "fp8_e4m3" if gpu.generation >= 10 else "bfloat16"
    is_read = launch.release.reads_any_kv_scheme or "modelopt" in (model.quant_method or "")
    if model.has_compressed_attention or (is_read and "fp8" in (model.kv_dtype or "")):
        return "fp8_e4m3"
    return "auto"


def _draft(case: Case) -> Draft:
    """Mirrors speculative_hook."""
    launch = case.launch
    if not launch.algorithm:
        return Draft()
    steps, top_k, tokens = 3, 1, 4
    if case.model.architecture in _DEEP_DRAFTS and launch.algorithm != "STANDALONE":
        steps, top_k, tokens = 5, 4, 8
    if launch.speculative_num_steps is not None:
        steps, top_k = launch.speculative_num_steps, launch.speculative_eagle_topk or 1
        tokens = launch.speculative_num_draft_tokens or steps + 1
    if top_k == 1:
        tokens = steps + 1
    return Draft(steps, top_k, tokens, len(case.draft.layers) if case.draft else 1)


def _has_extra_buffer(launch: Launch, model: Model) -> bool:
    if launch.mamba_radix_cache_strategy != "auto":
        return launch.mamba_radix_cache_strategy.startswith("extra_buffer")
    supports_it = any(state.kind != "conv" for state in model.states)
    return launch.release.state_extra_buffer and supports_it and not launch.disable_radix_cache


def _default_backend(case: Case, gpu: Gpu, draft: Draft) -> str:
    """Mirrors model_override_base:get_default_attn_backend, and model_overrides."""
    launch, model = case.launch, case.model
    if is_latent(model):
        if gpu.is_sm10x:
            return "trtllm_mla" if model.architecture in _TRTLLM_MLA_BY_DEFAULT else "flashinfer"
        return "fa3" if gpu.is_sm90 else "triton"
    if model.architecture.startswith("Gemma4"):
        return "trtllm_mha" if gpu.is_sm10x else "triton"
    if gpu.is_sm90 and draft.top_k == 1:
        return "triton" if launch.kv_cache_dtype == "fp8_e5m2" else "fa3"
    if gpu.is_sm10x and draft.top_k == 1:
        kinds = {state.kind for state in model.states}
        needs_pages_of_one = not (_has_extra_buffer(launch, model) or launch.disable_radix_cache)
        # This model's override runs before `auto` becomes `extra_buffer`.
        is_told = launch.mamba_radix_cache_strategy.startswith("extra_buffer")
        if "gdn" in kinds and not (is_told or launch.disable_radix_cache or launch.algorithm):
            return "triton"
        if "conv" in kinds or ("mamba2" in kinds and needs_pages_of_one):
            return "flashinfer"
        dims = {(one.head_dim, one.value_dim) for one in model.attentions}
        is_odd = any(keys != values or keys not in _TRTLLM_HEAD_DIMS for keys, values in dims)
        return "fa4" if is_odd and launch.release.odd_heads_on_fa4 else "trtllm_mha"
    return "triton" if model.architecture.startswith(_TRITON_BY_DEFAULT) else "flashinfer"


def _backend(case: Case, gpu: Gpu, draft: Draft) -> str:
    """Of decoding."""
    if case.model.has_compressed_attention:
        return "dsv4"
    if named := case.launch.decode_attention_backend or case.launch.attention_backend:
        return _BACKEND_NAMES.get(named, named)
    return "dsa" if is_sparse(case.model) else _default_backend(case, gpu, draft)


def _page(launch: Launch, backend: str, gpu: Gpu) -> int:
    """Mirrors overrides:_mla_backend_page_constraints."""
    sizes = _PAGES.get(backend) or _PAGES.get(launch.prefill_attention_backend or "")
    if backend == "fa4" and gpu.is_sm10x:
        sizes = (128,)
    if sizes and launch.page_size not in sizes:
        return sizes[0]
    return launch.page_size or 1


def _stages(launch: Launch, layers: int) -> tuple[range, ...]:
    """Mirrors distributed.utils:get_pp_indices. The last stages take the remainder."""
    each, rest = divmod(layers, launch.pp_size)
    sizes = [each] * (launch.pp_size - rest) + [each + 1] * rest
    if named := launch.env.pp_layer_partition:
        sizes = [int(size) if size.strip().isdecimal() else 0 for size in named.split(",")]
    starts = [sum(sizes[:index]) for index in range(len(sizes))]
    return tuple(range(start, start + size) for start, size in zip(starts, sizes, strict=True))


def make_plan(case: Case) -> Plan:
    launch, model = case.launch, case.model
    gpu = min(case.cards.gpus, key=lambda card: card.total_bytes)
    draft, requests = _draft(case), launch.max_running_requests
    if not requests and launch.algorithm and not model.has_compressed_attention:
        requests = 48
    elif not requests and model.has_compressed_attention:
        requests = 256
    backend = _backend(case, gpu, draft)
    return Plan(
        case=case,
        gpu=gpu,
        traits=tuple(launch.release.row("architectures", model.architecture) or ()),
        dtype=_dtype(launch, model),
        kv_dtype=_kv_dtype(launch, model, gpu),
        context=launch.context_length or model.lengths.first_named,
        whole_chunk=launch.chunked_prefill_size or card_defaults(launch, gpu)[0],
        requests=requests,
        backend=backend,
        page=_page(launch, backend, gpu),
        draft=draft,
        extra_buffer=_has_extra_buffer(launch, model),
        stages=_stages(launch, len(model.layers)),
    )
