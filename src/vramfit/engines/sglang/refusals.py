"""What SGLang refuses, and what vramfit does not model of it."""

from collections.abc import Iterator

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.sglang.launch import Case
from vramfit.engines.sglang.plan import Plan, is_latent, is_sparse
from vramfit.engines.sglang.releases import NEWEST
from vramfit.memory.divisibility import Leeway, layout_problem
from vramfit.memory.layout import Layout
from vramfit.model.dtypes import MXFP4, MXFP8, NVFP4, Dtype
from vramfit.units import ceil_div

# The major compute capabilities that each attention backend runs on.
_BACKEND_CARDS = {
    "fa3": (8, 9), "fa4": (9, 10, 12), "flashmla": (9,), "trtllm_mha": (9, 10, 12),
    "trtllm_mla": (10, 12), "cutedsl_mla": (10,), "cutlass_mla": (10,), "dsa": (9, 10, 12),
    "dsv4": (9, 10, 12), "flashinfer": (7, 8, 9, 10, 12), "triton": (7, 8, 9, 10, 12),
}  # fmt: skip
_MODELLED_VALUES = {
    "kv_cache_dtype": ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2"),
    "moe_a2a_backend": ("none", "deepep", "megamoe"),
    "algorithm": ("", "EAGLE", "EAGLE3", "STANDALONE"),
    "disaggregation_mode": ("null", "prefill", "decode"),
    "cuda_graph_backend_decode": (None, "full", "disabled"),
    "cuda_graph_backend_prefill": (None, "breakable", "tc_piecewise", "disabled"),
}
_LEAST_CAPABILITY = {NVFP4: 80, MXFP4: 80, MXFP8: 100}


def _unmodelled_model(case: Case) -> Iterator[str]:
    launch, model = case.launch, case.model
    yield from model.unknown
    yield from case.draft.unknown if case.draft else ()
    if launch.release.row("architectures", model.architecture) is None:
        yield f"{model.architecture}, which SGLang {launch.version} does not register"
    traits = {
        "block-sparse attention": model.sparse_block,
        "cross-attention": model.cross_tokens,
        "an engram": any(layer.ngrams for layer in model.layers),
        "a compressed cache that layers share": model.shares_compressed_kv,
        "sparse attention beside recurrent layers": model.states and model.index_top_k,
        "sliding layers beside recurrent ones": model.states
        and any(one.window for one in model.attentions),
        "a model without attention": model.layers and not model.attentions,
    }
    yield from (f"{name} on SGLang" for name, has_it in traits.items() if has_it)
    if launch.quantization and not model.scheme and launch.quantization != "fp8":
        yield f"--quantization {launch.quantization} of a checkpoint that is not quantized"


def unmodelled(case: Case) -> list[str]:
    launch = case.launch
    parts = [*launch.unread, *_unmodelled_model(case)]
    if launch.enable_paged_experts != bool(launch.paged_experts_num_resident):
        parts.append("paged experts without both their switch and their count")
    if launch.release.stands_in:
        parts.append(f"SGLang {launch.version}, which is newer than {NEWEST}")
    for name, values in _MODELLED_VALUES.items():
        if (value := getattr(launch, name)) not in values:
            parts.append(f"the {name.replace('_', ' ')} {value}")
    for backend in (
        launch.attention_backend,
        launch.prefill_attention_backend,
        launch.decode_attention_backend,
    ):
        if backend not in (None, "nsa", "compressed", *_BACKEND_CARDS):
            parts.append(f"the attention backend {backend}")
    return parts


def _layout_problems(plan: Plan) -> Iterator[str]:
    launch, model, tp = plan.launch, plan.model, plan.launch.tp_size
    needed, limit = ceil_div(launch.parallelism.gpus, launch.nnodes), plan.case.cards.limit
    if limit is not None and needed > limit:
        yield f"The launch needs {needed} GPUs, and has {limit}."
    if tp * launch.pp_size % launch.nnodes:
        yield f"{tp * launch.pp_size} ranks cannot be divided among {launch.nnodes} nodes."
    if tp % plan.groups:
        yield f"{tp} TP ranks cannot be divided into {plan.groups} attention groups."
    if tp % plan.expert_ranks:
        yield f"Expert parallelism of {plan.expert_ranks} must divide the TP size, {tp}."
    if (
        len(plan.stages) != launch.pp_size
        or not all(plan.stages)
        or plan.stages[-1].stop != len(model.layers)
    ):
        yield f"{len(model.layers)} layers cannot be laid over these {launch.pp_size} stages."
    if launch.pp_size > 1 and launch.algorithm and not plan.release.fraction_comes_last:
        yield "Pipeline parallelism does not work with speculative decoding."
    leeway = Leeway(
        latent=is_latent(model),
        requantized=False,
        dcp_spans_kv_heads=False,
        refines_expert_blocks=False,
    )
    if problem := layout_problem(
        model, Layout(plan.attention_tp, 1, 1, True, 0, plan.stages), leeway
    ):
        yield problem
    if experts := model.experts:
        count, ways = experts.count + launch.ep_num_redundant_experts, tp // plan.expert_ranks
        block = model.scheme.block_rows if model.scheme else 1
        if count % plan.expert_ranks:
            yield f"{count} experts cannot be divided among {plan.expert_ranks} ranks."
        if experts.width % ways:
            yield f"An expert width of {experts.width} cannot be divided among {ways} ranks."
        is_padded = plan.release.pads_fp8_experts and model.quant_method == "fp8"
        if experts.width // ways % block and not is_padded:
            yield (
                f"Each rank's experts would be {experts.width // ways} wide, which is not a "
                f"multiple of the quantization block, {block}."
            )


def _problems(plan: Plan) -> Iterator[tuple[Topic, str]]:
    launch, model, draft = plan.launch, plan.model, plan.case.draft
    yield from ((Topic.PARALLEL, problem) for problem in _layout_problems(plan))
    if not launch.env.allow_overwrite_longer_context_len:
        if plan.context > (limit := model.lengths.first_named):
            yield Topic.LENGTH, f"A context of {plan.context:,} is past the model's {limit:,}."
        if draft and plan.context > (limit := draft.lengths.first_named):
            yield Topic.LENGTH, f"A context of {plan.context:,} is past the draft's {limit:,}."
    if plan.chunk > 0 and plan.chunk % plan.page and launch.disaggregation_mode != "decode":
        yield Topic.BATCH, f"A chunk of {plan.chunk:,} tokens is not whole pages of {plan.page}."
    if (launch.mem_fraction_static or 0) > 1 or (launch.swa_full_tokens_ratio or 0) > 1:
        yield Topic.SIZING, "--mem-fraction-static and --swa-full-tokens-ratio are at most 1."
    gpu = min(plan.case.cards.gpus, key=lambda card: card.capability)
    for backend in (plan.backend, launch.prefill_attention_backend):
        if backend in _BACKEND_CARDS and gpu.generation not in _BACKEND_CARDS[backend]:
            yield Topic.BACKEND, f"The {backend} backend does not run here: {gpu.described}."
    if (
        plan.backend.endswith("mla") != is_latent(model)
        and plan.backend.endswith(("mla", "mha"))
        and not is_sparse(model)
    ):
        yield Topic.BACKEND, f"The {plan.backend} backend does not serve this kind of attention."
    if model.scheme and gpu.capability < _LEAST_CAPABILITY.get(model.scheme.precision, 0):
        yield Topic.GPU, f"{model.scheme.precision.label} weights do not run here: {gpu.described}."
    if plan.dtype is Dtype.BFLOAT16 and gpu.capability < 80 and launch.dtype != "auto":
        yield Topic.DTYPE, f"BF16 needs sm_80, and {gpu.described}."
    if launch.algorithm and not (draft or (launch.algorithm == "EAGLE" and model.mtp_layers)):
        yield Topic.DRAFT, f"{launch.algorithm} needs --speculative-draft-model-path here."
    caches_states = (
        any(state.kind == "gdn" for state in model.states) and not launch.disable_radix_cache
    )
    if (
        caches_states
        and launch.algorithm
        and plan.release.draft_needs_extra_buffer
        and not plan.extra_buffer
    ):
        yield Topic.HYBRID, "With the radix cache, speculation needs the `extra_buffer` strategy."


def check(plan: Plan) -> None:
    for topic, message in _problems(plan):
        raise Refusal(topic, message)
