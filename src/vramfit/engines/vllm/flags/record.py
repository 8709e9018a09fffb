"""The `Launch`: the flags that touch GPU memory, under vLLM's names. `None` means not given."""

from collections.abc import Mapping

from msgspec import Struct

from vramfit.checkpoint.record import Json
from vramfit.engines.case import CaseOf, Source
from vramfit.engines.vllm.flags.environment import Environment
from vramfit.engines.vllm.flags.options import (
    AttentionOptions,
    Compilation,
    Engram,
    Eplb,
    KernelOptions,
    LoaderOptions,
    ProcessorOptions,
    PromptLimits,
    Speculation,
    Transfer,
)
from vramfit.engines.vllm.flags.settings import Unread
from vramfit.engines.vllm.releases import Release
from vramfit.memory.kv import KvDtype
from vramfit.memory.layout import Parallelism
from vramfit.model.dtypes import Dtype
from vramfit.redaction.redactor import Redactor
from vramfit.version import Version

WEIGHTLESS_DRAFTS = ("ngram", "ngram_gpu", "suffix")
_LAYOUT_FLAGS = (
    "--tensor-parallel-size",
    "--pipeline-parallel-size",
    "--decode-context-parallel-size",
)


class Argument(Struct, frozen=True):
    """One flag: its long name, what it means, and the words it was typed as."""

    name: str
    values: tuple[str, ...]
    words: tuple[str, ...]
    negated: bool = False
    keys: tuple[str, ...] = ()  # the path of a dotted JSON key
    from_file: bool = False

    @property
    def path(self) -> str:
        return ".".join((self.name, *self.keys))


class Launch(Struct, frozen=True, kw_only=True):
    version: Version
    release: Release
    arguments: tuple[Argument, ...]
    variables: Mapping[str, str]  # those that can change the verdict, as they were given
    own_env: Mapping[str, str]  # what the launch itself sets
    in_process: bool = False  # `LLM(...)`, and not the server
    redactor: Redactor
    env: Environment
    draft: Speculation | None  # `--speculative-config` with its shorthands
    unread: tuple[Unread, ...]

    # Each field from here on is a flag.
    model: str
    revision: str | None = None
    hf_token: str | None = None
    hf_overrides: Json | None = None
    dtype: Dtype | None = None
    quantization: str | None = None
    runner: str = "auto"
    convert: str = "auto"
    model_impl: str = "auto"
    load_format: str = "auto"
    model_loader_extra_config: LoaderOptions = LoaderOptions()
    enable_sleep_mode: bool = False
    enable_cumem_allocator: bool = False
    allow_deprecated_quantization: bool = False
    fail_on_environ_validation: bool = False
    enable_auto_tool_choice: bool = False
    tool_call_parser: str | None = None

    gpu_memory_utilization: float | None = None
    kv_cache_memory_bytes: int | None = None
    num_gpu_blocks_override: int | None = None
    enable_extensible_kv_cache: bool | None = None

    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int | None = None
    enable_chunked_prefill: bool | None = None
    performance_mode: str = "balanced"
    async_scheduling: bool | None = None
    async_scheduling_depth: int = 2
    max_logprobs: int = 20
    long_prefill_token_threshold: int = 0
    enable_batch_sharded_sampling: bool = False

    kv_cache_dtype: KvDtype = KvDtype.AUTO
    block_size: int | None = None
    enable_prefix_caching: bool | None = None
    mamba_cache_dtype: str = "auto"
    mamba_ssm_cache_dtype: str = "auto"
    mamba_cache_mode: str | None = None
    disable_hybrid_kv_cache_manager: bool | None = None
    disable_sliding_window: bool = False
    mamba_block_size: int | None = None
    kv_transfer_config: Transfer | None = None
    kv_events_config: Json | None = None
    kv_offloading_backend: str = "native"
    kv_offloading_size: float | None = None

    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    data_parallel_size_local: int | None = None
    data_parallel_rank: int | None = None
    data_parallel_external_lb: bool = False
    data_parallel_backend: str = "mp"
    cp_kv_cache_interleave_size: int = 1
    dcp_comm_backend: str | None = None
    dcp_q_replicate: bool | None = None
    disable_custom_all_reduce: bool = False
    decode_context_parallel_size: int = 1
    prefill_context_parallel_size: int = 1
    nnodes: int = 1
    distributed_executor_backend: str | None = None
    device_ids: str | None = None
    enable_expert_parallel: bool = False
    enable_eplb: bool = False
    eplb_config: Eplb = Eplb()
    all2all_backend: str = "auto"
    enable_dbo: bool = False

    enforce_eager: bool = False
    optimization_level: int = 2
    compilation_config: Compilation = Compilation()
    cudagraph_capture_sizes: tuple[int, ...] | None = None
    max_cudagraph_capture_size: int | None = None
    attention_backend: str | None = None
    attention_config: AttentionOptions = AttentionOptions()
    moe_backend: str | None = None
    kernel_config: KernelOptions = KernelOptions()
    gdn_prefill_backend: str | None = None

    speculative_config: Json | None = None  # untyped, for a fix to repeat
    spec_method: str | None = None
    spec_model: str | None = None
    spec_tokens: int | None = None

    cpu_offload_gb: float = 0.0
    cpu_offload_params: tuple[str, ...] | None = None
    offload_group_size: int = 0
    offload_num_in_group: int = 1
    offload_prefetch_step: int = 1
    engram_config: Engram = Engram()
    language_model_only: bool = False
    limit_mm_per_prompt: PromptLimits = {}
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    skip_mm_profiling: bool = False
    mm_encoder_tp_mode: str = "weights"
    mm_ipc_gpu_memory_gb: float = 0.0
    encoder_cache_size: int | None = None
    disable_chunked_mm_input: bool = False

    enable_lora: bool = False
    max_loras: int = 1
    max_cpu_loras: int | None = None
    enable_lora_embedding_modules: bool = False
    specialize_active_lora: bool = False
    max_lora_rank: int = 16
    max_expert_lora_rank: int | None = None
    fully_sharded_loras: bool = False
    lora_target_modules: tuple[str, ...] | None = None

    @property
    def parallelism(self) -> Parallelism:
        return Parallelism(
            tp=self.tensor_parallel_size,
            pp=self.pipeline_parallel_size,
            dp=self.data_parallel_size,
            dcp=self.decode_context_parallel_size,
            ep=self.enable_expert_parallel,
            pcp=self.prefill_context_parallel_size,
        )

    @property
    def target_source(self) -> Source:
        return Source(
            name=self.model,
            revision=self.revision,
            token=self.hf_token,
            overrides=self.hf_overrides,
        )

    @property
    def draft_source(self) -> Source | None:
        draft = self.draft
        if not draft or not draft.model or draft.method in WEIGHTLESS_DRAFTS:
            return None
        is_whole_model = draft.method == "draft_model"
        if draft.model == self.model and not is_whole_model:  # the target's own MTP layers
            return None
        return Source(
            name=draft.model,
            revision=draft.revision,
            token=self.hf_token,
            reads_target=not is_whole_model,
        )

    @property
    def names_layout(self) -> bool:
        return any(argument.name in _LAYOUT_FLAGS for argument in self.arguments)

    @property
    def speculates(self) -> bool:
        return self.draft is not None

    @property
    def offloads(self) -> bool:
        return bool(self.cpu_offload_gb or self.offload_group_size)

    @property
    def has_fixed_cache(self) -> bool:
        return bool(self.kv_cache_memory_bytes or self.num_gpu_blocks_override)


Case = CaseOf[Launch]
