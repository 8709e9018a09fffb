"""The speculative method. Mirrors config.speculative:SpeculativeConfig."""

from enum import StrEnum, auto

from msgspec import Struct

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.flags.options import Speculation
from vramfit.engines.vllm.flags.record import WEIGHTLESS_DRAFTS, Case
from vramfit.engines.vllm.quirks import quirks_of

_SUFFIX_TOKENS = 24


class Method(StrEnum):
    MTP = auto()
    EAGLE = auto()
    EAGLE3 = auto()
    DRAFT_MODEL = auto()
    DFLASH = auto()
    DSPARK = auto()
    NGRAM = auto()
    NGRAM_GPU = auto()
    SUFFIX = auto()


class Draft(Struct, frozen=True):
    method: Method | None = None
    tokens: int = 0
    layers: int = 0
    longest: int | None = None  # the context that it can follow


def is_modelled(speculation: Speculation) -> bool:
    return speculation.method in ("", *Method)


def _method(case: Case, speculation: Speculation) -> Method:
    """vLLM tells the method from the draft's checkpoint where it can."""
    if not case.draft:
        return Method(speculation.method or Method.MTP)
    if speculation.method not in ("", Method.DRAFT_MODEL, Method.EAGLE):
        return Method(speculation.method)
    return {3: Method.EAGLE3, 2: Method.EAGLE}.get(case.draft.eagle_inputs, Method.DRAFT_MODEL)


def _own_layers(case: Case, method: Method) -> int:
    """How many of the target's own layers this method drafts with."""
    launch, model = case.launch, case.model
    if method in WEIGHTLESS_DRAFTS:
        return 0
    if method not in (Method.MTP, Method.DSPARK):
        raise Refusal(Topic.DRAFT, f"The speculative method {method} needs a draft model.")
    if not model.mtp_layers or (method is Method.MTP and model.shares_compressed_kv):
        raise Refusal(
            Topic.DRAFT, f"{model.name} has no layers for the speculative method {method}."
        )
    is_staged = launch.pipeline_parallel_size > 1 and launch.release.draft_must_support_pipeline
    if is_staged and not quirks_of(model).mtp_supports_pipeline:
        raise Refusal(Topic.DRAFT, "In this release, these MTP layers cannot run under PP.")
    return model.mtp_depth if method is Method.MTP else len(model.mtp_layers)


def draft_of(case: Case) -> Draft:
    speculation = case.launch.draft
    if not speculation or not is_modelled(speculation):
        return Draft()
    method = _method(case, speculation)
    layers = len(case.draft.layers) if case.draft else _own_layers(case, method)
    usual_tokens = {Method.MTP: case.model.mtp_depth, Method.SUFFIX: _SUFFIX_TOKENS}
    tokens = speculation.num_speculative_tokens or usual_tokens.get(method)
    if not tokens:
        raise Refusal(Topic.DRAFT, "--speculative-config needs num_speculative_tokens.")
    if speculation.draft_tensor_parallel_size not in (None, 1, case.launch.tensor_parallel_size):
        raise Refusal(Topic.DRAFT, "draft_tensor_parallel_size must be 1 or the target's TP size.")
    longest = speculation.max_model_len
    if case.draft and method is Method.DRAFT_MODEL:
        longest = longest or case.draft.lengths.scaled
        if case.draft.vocab != case.model.vocab:
            raise Refusal(
                Topic.DRAFT,
                f"The draft's vocabulary has {case.draft.vocab:,} tokens, and the target's "
                f"{case.model.vocab:,}.",
            )
    return Draft(method, tokens, layers, longest)
