"""vLLM's side of the seam's `Levers`."""

from vramfit.engines.vllm.levers.changes import (
    layout_change,
    length_change,
    offload_change,
    offloadable_bytes,
    replicas_change,
    seqs_change,
)
from vramfit.engines.vllm.levers.memory import for_the_job, ladders, lighter_defaults, unused
from vramfit.engines.vllm.levers.refusals import refusal_advice, repairs
from vramfit.engines.vllm.levers.share import (
    largest_cache,
    may_raise_share,
    share_change,
    takes_share,
)
from vramfit.engines.vllm.levers.spread import balanced_stages, context_splits, even_stages

__all__ = [
    "balanced_stages",
    "context_splits",
    "even_stages",
    "for_the_job",
    "ladders",
    "largest_cache",
    "layout_change",
    "length_change",
    "lighter_defaults",
    "may_raise_share",
    "offload_change",
    "offloadable_bytes",
    "refusal_advice",
    "repairs",
    "replicas_change",
    "seqs_change",
    "share_change",
    "takes_share",
    "unused",
]
