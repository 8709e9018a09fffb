"""What a log's sentences say, as a typed record."""

from msgspec import Struct, field
from msgspec.structs import astuple

from vramfit.engines.logs.lifecycle import Lifecycle


class Facts(Struct, kw_only=True):
    """Of one sentence, or of a whole startup. A switch says that its sentence was seen."""

    # The launch
    banner: str | None = None  # the version, as the server gives it
    version: str | None = None  # as the engine does
    installed: str | None = None  # as collect_env does
    gpu_name: str | None = None
    platform: str | None = None
    args: str | None = None
    config: str | None = None
    batch_tokens: int | None = None
    seqs: int | None = None
    length: int | None = None
    utilization: float | None = None
    named_backend: str | None = None
    loader: str | None = None
    text_only: bool = False
    classic: bool = False
    extensible: bool = False
    has_frontend: bool = False  # an HTTP or gRPC server starts after the engine
    is_frontend_silent: bool = False  # it is on another node, or logs no known ready line
    # Progress
    total_gib: float | None = None
    free_at_start_gib: float | None = None
    drafting: bool = False
    weights_gib: float | None = None
    attention_block_size: int | None = None
    activation_gib: float | None = None
    cudagraph_estimate_gib: float | None = None
    first_pool_gib: float | None = None
    cudagraph_gib: float | None = None
    final_pool_gib: float | None = None
    kv_tokens: int | None = None
    max_concurrency: float | None = None
    engine_ready: bool = False
    serving: bool = False
    warm_cache: bool = False
    cold_cache: bool = False
    # vLLM's own failures
    refused: str | None = None
    free_memory: bool = False
    kv_cache: bool = False
    kv_needed_gib: float | None = None
    error_pool_gib: float | None = None
    estimated_max_model_len: int | None = None
    after_warmup: bool = False
    mamba_cache: bool = False
    mamba_blocks: int | None = None
    # A crash
    tried_bytes: int | None = None
    left_bytes: int | None = None  # free when the allocation failed
    dump: bool = False  # the engine's config, repeated as it dies
    was_serving: bool = False
    in_load: bool = False
    in_profile: bool = False
    in_warmup: bool = False
    in_sampler: bool = False
    vllm_frame: bool = False
    engine_failed: bool = False

    def stated(self) -> set[str]:
        """The names of the facts that are known."""
        values = zip(self.__struct_fields__, astuple(self), strict=True)
        return {name for name, value in values if value is not None and value is not False}


class Run(Struct):
    """One startup, and what followed it."""

    facts: Facts = field(default_factory=Facts)
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    is_restarted: bool = False  # another startup began after this one, and the log ends in it

    @property
    def is_ready(self) -> bool:
        facts = self.facts
        if facts.serving:
            return True
        if facts.has_frontend and not facts.is_frontend_silent:
            return facts.engine_ready and self.lifecycle.has_served
        return facts.engine_ready

    @property
    def has_started(self) -> bool:
        """Whether it was ready, even if an excerpt omits the line that says so."""
        if self.facts.engine_failed:
            return False
        return (
            self.is_ready or self.lifecycle.has_served or self.facts.was_serving or self.facts.dump
        )
