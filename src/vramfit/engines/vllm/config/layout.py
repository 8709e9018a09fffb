"""The ranks that a launch's flags ask for."""

from itertools import accumulate, pairwise

from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.vllm.config.refusals import redundant_experts
from vramfit.engines.vllm.flags.record import Launch
from vramfit.memory.layout import Layout
from vramfit.model.record import Model
from vramfit.units import ceil_div


def _stage_sizes(launch: Launch, layers: int) -> list[int]:
    """Mirrors distributed.utils:get_pp_indices."""
    stages, named = launch.pipeline_parallel_size, launch.env.pp_layer_partition
    if stages > layers:
        raise Refusal(Topic.PARALLEL, f"{layers} layers cannot fill {stages} pipeline stages.")
    if stages > 1 and named is not None:
        if len(named) != stages or sum(named) != layers:
            raise Refusal(
                Topic.OTHER,
                f"VLLM_PP_LAYER_PARTITION must split {layers} layers into {stages} stages.",
            )
        return list(named)
    sizes = [layers // stages] * stages
    for spare in range(layers % stages):  # from the last stage but one, backwards
        sizes[-2 - spare] += 1
    return sizes


def layout_of(launch: Launch, model: Model) -> Layout:
    bounds = accumulate(_stage_sizes(launch, len(model.layers)), initial=0)
    return Layout(
        tp=launch.tensor_parallel_size,
        dp=launch.data_parallel_size if model.experts else 1,
        dcp=launch.decode_context_parallel_size,
        ep=launch.enable_expert_parallel,
        redundant_experts=redundant_experts(launch, model),
        stages=tuple(range(start, stop) for start, stop in pairwise(bounds)),
    )


def local_gpu_count(launch: Launch) -> int:
    """How many of the launch's GPUs this machine must have."""
    parallelism = launch.parallelism
    spans_a_cluster = launch.distributed_executor_backend in ("ray", "external_launcher")
    if spans_a_cluster or launch.data_parallel_backend == "ray":
        return 1
    if launch.data_parallel_size_local is not None and launch.nnodes == 1:
        return parallelism.replica_gpus * launch.data_parallel_size_local
    if launch.data_parallel_rank is not None:
        return parallelism.replica_gpus
    return ceil_div(parallelism.gpus, launch.nnodes)
