"""What vramfit returns. These records are the JSON documents, field for field."""

from dataclasses import dataclass, field
from typing import Literal, TypedDict, get_args

Phase = Literal[
    "config", "free_memory", "load", "draft_load", "profile", "kv_cache", "mamba_cache", "warmup"
]
EngineName = Literal["vllm", "sglang"]
Answer = Literal["fits", "fails", "tight", "unknown"]
EXIT_CODES = {"fits": 0, "fails": 1, "error": 2, "tight": 3, "unknown": 3}
_WORST_FIRST = tuple(EXIT_CODES[answer] for answer in ("error", "fails", "tight", "fits"))


class Releases(TypedDict):
    engine: EngineName
    vllm_version: str | None
    sglang_version: str | None


def releases(engine: EngineName, version: object) -> Releases:
    """The members that name a result's engine. The other engine's release is null."""
    text = None if version is None else str(version)
    if engine == "sglang":
        return Releases(engine=engine, vllm_version=None, sglang_version=text)
    return Releases(engine=engine, vllm_version=text, sglang_version=None)


def exit_code(answer: str, allow_tight: bool = False) -> int:
    return 0 if allow_tight and answer == "tight" else EXIT_CODES[answer]


@dataclass(frozen=True)
class Problem:
    """Why the launch fails, or the phase at risk. `phase` is null for `unknown`.

    `serving` is a server that starts, and then runs out of memory.
    """

    phase: Phase | Literal["serving"] | None
    rank: int
    message: str


@dataclass(frozen=True)
class Settings:
    """What vLLM resolves the flags to. `defaults` names the fields that no flag set."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    gpu_memory_utilization: float
    dtype: str
    kv_cache_dtype: str
    tensor_parallel_size: int
    pipeline_parallel_size: int
    data_parallel_size: int
    decode_context_parallel_size: int
    enable_expert_parallel: bool
    enable_chunked_prefill: bool
    attention_backend: str
    defaults: list[str]


@dataclass(frozen=True)
class SglangSettings:
    """What SGLang resolves the flags to. The chunk and the requests are one attention group's."""

    mem_fraction_static: float
    chunked_prefill_size: int
    page_size: int
    cuda_graph_max_bs: int
    context_length: int
    max_running_requests: int
    dtype: str
    kv_cache_dtype: str
    attention_backend: str
    tp_size: int
    pp_size: int
    dp_size: int
    attn_dp_size: int
    ep_size: int
    defaults: list[str]


@dataclass(frozen=True)
class KvCache:
    """The pool of the tightest rank. `available_bytes` is negative when overdrawn."""

    available_bytes: int
    available_low_bytes: int
    available_high_bytes: int
    needed_bytes: int
    bytes_per_block: int
    max_concurrency: float
    tokens: int
    longest_context: int
    bytes_per_token: int | None = None


@dataclass(frozen=True)
class Capacity:
    """What the whole server runs at once: all its `engines`, each up to its limit on sequences.

    `requests` of `request_len` tokens fit by the engine's own worst case. `decoding_requests` fit
    once they are past their prompts, which is more with sliding windows or recurrent states.
    `tokens` is null for a model without a KV cache.
    """

    engines: int
    request_len: int
    requests: float
    decoding_requests: float
    tokens: int | None
    capped_by_max_num_seqs: bool


@dataclass(frozen=True)
class Item:
    """One use of a rank's memory, with its range and formula."""

    name: str
    bytes: int
    low_bytes: int
    high_bytes: int
    basis: Literal["exact", "calibrated", "observed"]
    why: str


@dataclass(frozen=True)
class WeightPart:
    part: str
    precision: str
    bytes: int


@dataclass(frozen=True)
class PhasePeak:
    name: Phase
    peak_bytes: int
    limit_bytes: int


@dataclass(frozen=True)
class Card:
    name: str
    total_bytes: int
    used_bytes: int


@dataclass(frozen=True)
class Rank:
    """Ranks that are alike. `weights_bytes` is vLLM's "Model loading took"."""

    ranks: list[int]
    gpu: Card
    weights_bytes: int
    weights: list[WeightPart]
    items: list[Item]
    phases: list[PhasePeak]


@dataclass(frozen=True)
class Fix:
    """`args`, appended to the same check with `env`, give `fits`, with this context and cache."""

    args: list[str]
    env: dict[str, str]
    command: str
    cost: str
    max_model_len: int | None = None
    kv_tokens: int | None = None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Whether a launch starts. Sizes are integer bytes for each rank."""

    schema_version: Literal[1] = 1
    verdict: Answer
    starts: bool | None
    problem: Problem | None = None
    model: str | None = None
    engine: EngineName = "vllm"
    vllm_version: str | None = None
    sglang_version: str | None = None
    settings: Settings | SglangSettings | None = None
    kv_cache: KvCache | None = None
    capacity: Capacity | None = None
    least_utilization: float | None = None
    fraction_window: list[float] | None = None
    ranks: list[Rank] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Check(Verdict):
    """A verdict that is true only for `fits`."""

    def __bool__(self) -> bool:
        return self.verdict == "fits"


@dataclass(frozen=True)
class Failure:
    """An error, as the `error` member of a document."""

    kind: str
    message: str
    tip: str | None = None


@dataclass(frozen=True)
class ErrorDocument:
    """What a command prints in place of its own document."""

    error: Failure


@dataclass(frozen=True, kw_only=True)
class Placement:
    """One kind of card. Where nothing fits, `cards` is null and `reason` says why."""

    gpu: str
    total_bytes: int
    cards: int | None = None
    layout: str | None = None
    replicas: int | None = None
    args: list[str] | None = None
    env: dict[str, str] | None = None
    command: str | None = None
    max_model_len: int | None = None
    kv_cache: KvCache | None = None
    capacity: Capacity | None = None
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class Placements:
    schema_version: Literal[1] = 1
    verdict: Answer
    model: str
    engine: EngineName = "vllm"
    vllm_version: str | None = None
    sglang_version: str | None = None
    gpus: list[Placement]
    notes: list[str]

    def __bool__(self) -> bool:
        return self.verdict == "fits"


@dataclass(frozen=True, kw_only=True)
class Observed:
    """GiB for each rank. `outcome` is `starts`, the phase that failed, `fails` for a memory failure
    in a phase that the log does not show, `serving` for one after the start, `other_error` or
    `incomplete`."""

    outcome: str
    weights_gib: float | None = None
    kv_available_gib: float | None = None
    provisional_kv_gib: float | None = None
    kv_needed_gib: float | None = None
    kv_tokens: int | None = None
    max_concurrency: float | None = None
    estimated_max_model_len: int | None = None
    activation_gib: float | None = None
    cudagraph_gib: float | None = None
    cudagraph_estimate_gib: float | None = None
    free_at_start_gib: float | None = None
    attention_block_size: int | None = None
    mamba_blocks: int | None = None

    @property
    def phase(self) -> Phase | None:
        phases: tuple[Phase, ...] = get_args(Phase)
        return next((phase for phase in phases if phase == self.outcome), None)


@dataclass(frozen=True, kw_only=True)
class LoggedLaunch:
    """With `observed`, this makes one line of fixtures/launches."""

    vllm: str | None
    model: str | None
    gpu: str | None
    cuda_total_gib: float | None
    args: list[str]
    args_complete: bool
    env: dict[str, str] = field(default_factory=dict)
    others_use_gib: float = 0
    compile_cache: Literal["warm", "cold"] | None = None
    engine: EngineName = "vllm"
    release: str | None = None  # for an engine other than vLLM


@dataclass(frozen=True, kw_only=True)
class Explanation(Check):
    """A check's document, by what the log shows.

    `predicted` is what vramfit says without the log.
    """

    observed: Observed
    predicted: Observed | None = None
    launch: LoggedLaunch


@dataclass(frozen=True, kw_only=True)
class Checked:
    """One launch of a gate. It has a `result` or an `error`, and `exit_code` is 0 if it passes."""

    file: str
    line: int
    name: str | None
    expect: str
    exit_code: int
    result: Verdict | None = None
    error: Failure | None = None


@dataclass(frozen=True)
class GateReport:
    launches: list[Checked]

    def __bool__(self) -> bool:
        return not self.exit_code

    @property
    def exit_code(self) -> int:
        return min(
            (launch.exit_code for launch in self.launches), key=_WORST_FIRST.index, default=0
        )
