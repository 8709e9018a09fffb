"""What an engine makes of a case: a startup, a refusal, or something that is not modelled."""

from enum import Enum, auto
from typing import Protocol

from msgspec import Struct

from vramfit.engines.case import Case
from vramfit.memory.ranges import Scenario
from vramfit.result import Capacity, KvCache, Phase


class Topic(Enum):
    """What a refusal is about, which tells the fix search what to try."""

    ALLOCATOR = auto()
    BACKEND = auto()
    BATCH = auto()
    BLOCK = auto()
    DEPRECATED = auto()
    DRAFT = auto()
    DTYPE = auto()
    EXPERTS = auto()
    GPU = auto()
    HYBRID = auto()
    KV_DTYPE = auto()
    LENGTH = auto()
    MOE_BACKEND = auto()
    PARALLEL = auto()
    QUANTIZATION = auto()
    RELEASE = auto()
    SIZING = auto()
    OTHER = auto()


class Refusal(Exception):
    """The engine refuses the settings or the GPU."""

    def __init__(self, topic: Topic, message: str) -> None:
        super().__init__(message)
        self.topic = topic


class Unmodelled(Struct, frozen=True):
    parts: tuple[str, ...]


class Run(Protocol):
    """A startup in one scenario."""

    @property
    def phase(self) -> Phase | None:
        """Where it fails."""

    @property
    def dies_under_load(self) -> bool:
        """It starts, and then has too little memory for a full batch."""

    @property
    def passes(self) -> bool:
        """It starts, and is large enough for the job."""

    @property
    def rank(self) -> int:
        """The rank that fails, or else the one with the smallest cache."""

    @property
    def shortfall_bytes(self) -> float: ...

    @property
    def weights_bytes(self) -> float: ...

    @property
    def length(self) -> int: ...

    @property
    def concurrency(self) -> float: ...


class Startup(Protocol):
    @property
    def case(self) -> Case: ...

    @property
    def fits(self) -> bool: ...

    @property
    def length(self) -> int:
        """The context that the flags ask for."""

    @property
    def pool_follows_length(self) -> bool:
        """Whether a shorter context leaves a larger cache."""

    def run(self, scenario: Scenario) -> Run: ...

    def held_length(self, scenario: Scenario) -> int:
        """The longest context at which this cache holds the requests that the job needs."""

    def share_window(self) -> tuple[float, float] | None:
        """The least and the largest share that fit, for an engine that fails both ways."""

    def capacity(self, scenario: Scenario) -> Capacity: ...

    def kv_cache(self) -> KvCache: ...


Outcome = Startup | Refusal | Unmodelled
