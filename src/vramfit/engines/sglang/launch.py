"""SGLang's flags as a typed record. Fields have the names of its ServerArgs."""

from collections.abc import Mapping

from msgspec import Struct

from vramfit.checkpoint.record import Json
from vramfit.engines.case import CaseOf, Source
from vramfit.engines.sglang.releases import Release
from vramfit.memory.layout import Parallelism
from vramfit.redaction.redactor import Redactor
from vramfit.version import Version


class Argument(Struct, frozen=True):
    name: str  # the field that it sets
    value: object
    words: tuple[str, ...]
    kind: str  # modelled, harmless, unmodelled or unclassed
    flag: str  # the whole flag, of which `words` may have a prefix
    texts: tuple[str, ...]  # its values, as they were typed
    from_file: bool = False


class Variables(Struct, frozen=True, rename=lambda name: f"SGLANG_{name.upper()}"):
    allow_overwrite_longer_context_len: bool = False
    enable_tp_memory_inbalance_check: bool = True
    pp_layer_partition: str = ""
    flashinfer_workspace_size: int | None = None
    deepep_num_max_dispatch_tokens_per_rank: int = 128
    opt_deepgemm_mega_moe_num_max_tokens_per_rank: int = 1024
    symm_mem_prealloc_gb_size: int = 4
    vlm_cache_size_mb: int | None = None
    mamba_ssm_dtype: str = ""
    opt_use_online_compress: bool = False


class Launch(Struct, frozen=True, kw_only=True):
    version: Version
    release: Release
    arguments: tuple[Argument, ...]
    variables: Mapping[str, str]
    own_env: Mapping[str, str]
    env: Variables
    redactor: Redactor
    unread: tuple[str, ...]

    model_path: str
    revision: str | None = None
    json_model_override_args: Json | None = None
    dtype: str = "auto"
    quantization: str | None = None
    is_embedding: bool = False
    enable_multimodal: bool = False
    language_model_only: bool = False

    mem_fraction_static: float | None = None
    max_total_tokens: int | None = None
    context_length: int | None = None
    chunked_prefill_size: int | None = None
    max_prefill_tokens: int = 16384
    max_running_requests: int | None = None
    disable_overlap_schedule: bool = False
    disaggregation_mode: str = "null"

    kv_cache_dtype: str = "auto"
    page_size: int | None = None
    disable_radix_cache: bool = False
    swa_full_tokens_ratio: float | None = None
    disable_hybrid_swa_memory: bool = False
    max_mamba_cache_size: int | None = None
    mamba_full_memory_ratio: float = 0.9
    mamba_ssm_dtype: str | None = None
    mamba_radix_cache_strategy: str = "auto"
    enable_hierarchical_cache: bool = False

    tp_size: int = 1
    pp_size: int = 1
    dp_size: int = 1
    ep_size: int = 1
    attn_dp_size: int = 1
    enable_dp_attention: bool = False
    enable_dp_lm_head: bool = False
    moe_dense_tp_size: int | None = None
    moe_a2a_backend: str = "none"
    deepep_mode: str = "auto"
    ep_num_redundant_experts: int = 0
    enable_symm_mem: bool = False
    nnodes: int = 1
    enable_paged_experts: bool = False
    paged_experts_num_resident: int | None = None
    attention_backend: str | None = None
    prefill_attention_backend: str | None = None
    decode_attention_backend: str | None = None
    dsa_prefill_backend: str | None = None
    dsa_decode_backend: str | None = None
    moe_runner_backend: str = "auto"

    cuda_graph_max_bs_decode: int | None = None
    cuda_graph_bs_decode: tuple[int, ...] = ()
    cuda_graph_backend_decode: str | None = None
    cuda_graph_max_bs_prefill: int | None = None
    cuda_graph_bs_prefill: tuple[int, ...] = ()
    cuda_graph_backend_prefill: str | None = None
    disable_cuda_graph: bool = False
    disable_decode_cuda_graph: bool = False
    disable_prefill_cuda_graph: bool = False

    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    speculative_draft_model_revision: str | None = None
    speculative_num_steps: int | None = None
    speculative_eagle_topk: int | None = None
    speculative_num_draft_tokens: int | None = None

    @property
    def attention_groups(self) -> int:
        return self.dp_size if self.enable_dp_attention else self.attn_dp_size

    @property
    def algorithm(self) -> str:
        name = (self.speculative_algorithm or "").upper()
        return "EAGLE" if name == "NEXTN" else name

    # What the rest of vramfit asks of any launch

    @property
    def model(self) -> str:
        return self.model_path

    def _source(self, name: str, revision: str | None, is_draft: bool) -> Source:
        return Source(
            name=name,
            revision=revision,
            overrides=None if is_draft else self.json_model_override_args,
            reads_target=is_draft and self.algorithm != "STANDALONE",
        )

    @property
    def target_source(self) -> Source:
        return self._source(self.model_path, self.revision, is_draft=False)

    @property
    def draft_source(self) -> Source | None:
        path = self.speculative_draft_model_path
        if not (self.algorithm and path) or (path == self.model_path and self.algorithm == "EAGLE"):
            return None
        return self._source(path, self.speculative_draft_model_revision, is_draft=True)

    @property
    def parallelism(self) -> Parallelism:
        replicas = 1 if self.enable_dp_attention else self.dp_size
        has_ep = self.ep_size > 1 or self.moe_a2a_backend != "none"
        return Parallelism(tp=self.tp_size, pp=self.pp_size, dp=replicas, ep=has_ep)

    @property
    def device_ids(self) -> None:
        return None

    @property
    def max_model_len(self) -> int | None:
        return self.context_length

    @property
    def names_layout(self) -> bool:
        return any(argument.name in ("tp_size", "pp_size") for argument in self.arguments)

    @property
    def speculates(self) -> bool:
        return bool(self.algorithm)

    @property
    def offloads(self) -> bool:
        return False


FLAG_FIELDS = frozenset(Launch.__struct_fields__[Launch.__struct_fields__.index("model_path") :])
Case = CaseOf[Launch]
