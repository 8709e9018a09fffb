"""What vLLM does with a family, beyond what its config says. Keys are those of `FAMILIES`."""

from enum import Enum, auto

from msgspec import Struct

from vramfit.model.record import Model


class EveryStage(Enum):
    """When each pipeline stage builds a module that only one of them uses."""

    NEVER = auto()
    IN_EARLY_RELEASES = auto()
    ALWAYS = auto()


class Quirks(Struct, frozen=True, kw_only=True):
    refuses_float16: bool = False
    fp8_kv_on_blackwell: bool = False
    captures_1024_tokens: bool = False
    mtp_supports_pipeline: bool = False
    dcp_by_all_to_all: bool = False  # with replicated queries
    embedding: EveryStage = EveryStage.NEVER
    head: EveryStage = EveryStage.NEVER


_EARLY, _ALWAYS = EveryStage.IN_EARLY_RELEASES, EveryStage.ALWAYS
_USUAL = Quirks()
QUIRKS = {
    "gemma2": Quirks(refuses_float16=True, embedding=_ALWAYS),
    "gemma3": Quirks(refuses_float16=True, embedding=_EARLY),
    "gemma4": Quirks(embedding=_ALWAYS),
    "gemma4_unified": Quirks(embedding=_ALWAYS),
    "glm4": Quirks(refuses_float16=True),
    "glm4_moe_lite": Quirks(mtp_supports_pipeline=True),
    "glm5_next": Quirks(fp8_kv_on_blackwell=True),
    "glm_moe_dsa": Quirks(fp8_kv_on_blackwell=True, dcp_by_all_to_all=True),
    "gpt_oss": Quirks(captures_1024_tokens=True, embedding=_EARLY, head=_EARLY),
    "granitemoe": Quirks(embedding=_ALWAYS),
    "lfm2": Quirks(embedding=_ALWAYS),
    "mixtral": Quirks(embedding=_ALWAYS, head=_ALWAYS),
    "nemotron_h": Quirks(mtp_supports_pipeline=True, embedding=_EARLY, head=_EARLY),
    "olmoe": Quirks(head=_EARLY),
    "phimoe": Quirks(embedding=_ALWAYS, head=_ALWAYS),
    "qwen2_moe": Quirks(embedding=_EARLY, head=_EARLY),
    "qwen3_5": Quirks(embedding=_EARLY),
    "qwen3_5_moe": Quirks(embedding=_EARLY),
    "qwen3_moe": Quirks(embedding=_EARLY, head=_EARLY),
    "qwen3_next": Quirks(embedding=_EARLY, head=_EARLY),
    "qwen3_vl_moe": Quirks(embedding=_EARLY, head=_EARLY),
}


def quirks_of(model: Model) -> Quirks:
    return QUIRKS.get(model.family_name, _USUAL)
