"""Which loader stages weights on the GPU. Mirrors the iterators in model_loader.weight_utils."""

from vramfit.engines.vllm.config.plan import Plan
from vramfit.memory import staging
from vramfit.memory.staging import Staging
from vramfit.model.record import Model

KNOWN_FORMATS = (
    "auto", "hf", "safetensors", "pt", "npcache", "mistral", "dummy", "sharded_state", "tensorizer",
    "bitsandbytes", "fastsafetensors", "instanttensor", "runai_streamer", "runai_streamer_sharded",
)  # fmt: skip


def staging_of(plan: Plan, model: Model, load_format: str) -> Staging:
    launch, release = plan.launch, plan.release
    if load_format == "instanttensor":
        return staging.instanttensor(model, launch.env.instanttensor, launch.parallelism.gpus)
    if load_format == "fastsafetensors" and release.pipelined_fastsafetensors:
        return staging.fastsafetensors(model, launch.env.fastsafetensors_queue_size + 2)
    if load_format == "fastsafetensors":
        return staging.fastsafetensors(model, 1)
    if load_format == "runai_streamer":
        options = launch.model_loader_extra_config
        if options.distributed or (release.runai_stages_alone and plan.layout.tp == 1):
            return staging.runai_streamer(model, options.memory_limit)
    return Staging(load_format=load_format)


def draft_load_format(plan: Plan) -> str:
    launch = plan.launch
    if launch.draft and plan.honours_draft_loader:
        return launch.draft.draft_load_config.load_format or launch.load_format
    return launch.load_format
