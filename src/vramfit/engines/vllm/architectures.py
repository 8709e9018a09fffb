"""vLLM's registry of architectures."""

import re
from functools import cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from vramfit.engines.vllm.releases import Release
from vramfit.engines.vllm.tables import table
from vramfit.model.record import Model
from vramfit.version import bounds

# Mirrors config.model:_SUFFIX_TO_DEFAULTS: the endings of generators, then those of poolers.
_GENERATING = ("ForCausalLM", "ForConditionalGeneration", "ChatModel", "LMHeadModel")
_POOLING = (
    "ForTextEncoding", "EmbeddingModel", "ForSequenceClassification", "ForTokenClassification",
    "ForAudioClassification", "ForImageClassification", "ForVideoClassification",
    "ClassificationModel", "ForRewardModeling", "RewardModel", "Model",
)  # fmt: skip
_THINKER = "ThinkerForConditionalGeneration"  # the part of an omni model that writes text
_ENDING = re.compile(f"({'|'.join((*_GENERATING, *_POOLING))})$")


class Support(Struct, frozen=True, kw_only=True):
    """What one release has for an architecture."""

    registered: bool = False
    removed: bool = False
    pooling: bool = False
    on_transformers: bool = False
    lacks_lora: bool = False
    adapts_vocabulary: bool = False  # LoRA can have slots on its embedding and head
    lacks_pipeline: bool = False
    breakable_graphs: bool = False
    arrives_in: str | None = None


def _listed(architecture: str, release: Release) -> Support:
    row = table("architectures").get(architecture, {})
    later = (first for first, _ in bounds(row.get("registered", "")) if first > release.version)
    traits: dict[str, Any] = {trait: release.is_in(spans) for trait, spans in row.items()}
    if traits.get("registered"):
        return Support(**traits)
    return Support(**traits, arrives_in=next((first.series for first in later), None))


@cache
def support_of(architecture: str, release: Release) -> Support:
    """Mirrors models.registry:_normalize_arch: another head on a known body is converted."""
    own, ending = _listed(architecture, release), _ENDING.search(architecture)
    if own.registered or own.removed or not ending:
        return own
    for other in (*_GENERATING, *_POOLING, _THINKER):
        body = _listed(architecture[: ending.start()] + other, release)
        if body.registered:
            return replace(body, pooling=ending[0] in _POOLING)
    return replace(own, pooling=ending[0] in _POOLING)


def pools_by_default(model: Model, release: Release) -> bool:
    return model.embeds_sentences or support_of(model.architecture, release).pooling
