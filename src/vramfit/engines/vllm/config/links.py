"""How the ranks exchange tensors. Mirrors distributed.device_communicators.cuda_communicator."""

from enum import Enum, auto

from msgspec import Struct

from vramfit.engines.vllm.config.moe import Kernel, Moe, named_moe_backends
from vramfit.engines.vllm.flags.record import Launch
from vramfit.engines.vllm.quirks import quirks_of
from vramfit.hardware.gpu import Gpu
from vramfit.memory.layout import Layout
from vramfit.model.dtypes import FP8, NVFP4
from vramfit.model.record import Model

_NODE_GPUS = 8
_RACK_NODE_GPUS = 4
_CUSTOM_WAYS = (2, 4, 6, 8)
_ONE_SIDED_TOP_K = (1, 2, 3, 4, 6, 8, 10, 12, 14, 16, 18, 22)


class Dispatch(Enum):
    """How tokens reach the experts of other data-parallel ranks."""

    NONE = auto()
    GATHER = auto()  # NCCL's all-gather and reduce-scatter
    HIGH_THROUGHPUT = auto()
    BATCHED = auto()  # a slot for every token at every expert
    ONE_SIDED = auto()
    FUSED = auto()  # inside the MoE kernel


NAMED_DISPATCH = {
    "deepep_high_throughput": Dispatch.HIGH_THROUGHPUT,
    "deepep_low_latency": Dispatch.BATCHED,
    "nixl_ep": Dispatch.BATCHED,
    "mooncake_ep": Dispatch.BATCHED,
    "flashinfer_nvlink_one_sided": Dispatch.ONE_SIDED,
}


class Links(Struct, frozen=True, kw_only=True):
    spans_nodes: bool
    reduces_with_nccl: bool  # none of vLLM's own all-reduce kernels can run
    through_host: bool  # the cards cannot reach each other's memory
    dispatch: Dispatch
    replicates_queries: bool
    combines_by_all_to_all: bool  # the parts of a context, under DCP


def _spans_nodes(launch: Launch, gpu: Gpu) -> bool:
    node_gpus = _NODE_GPUS
    if gpu.is_rack_scale:
        node_gpus = _RACK_NODE_GPUS
    elif gpu.link == "unified":
        node_gpus = 1
    return launch.nnodes > 1 or launch.parallelism.gpus > node_gpus


def _reduces_with_nccl(launch: Launch, gpu: Gpu, through_host: bool) -> bool:
    """Mirrors CustomAllreduce, SymmMemCommunicator and FlashInferAllReduce."""
    tp, has_nvlink = launch.tensor_parallel_size, gpu.link == "nvlink"
    if tp == 1:
        return False
    if tp not in _CUSTOM_WAYS or through_host:
        return True
    if not launch.disable_custom_all_reduce and (tp == 2 or has_nvlink):
        return False
    has_multicast = has_nvlink and gpu.is_sm90_or_sm10x
    return not (has_multicast and (launch.env.allreduce_use_symm_mem or asks_flashinfer(launch)))


def asks_flashinfer(launch: Launch) -> bool:
    """For every all-reduce, and not only those that a norm is fused into."""
    asked = launch.env.allreduce_use_flashinfer
    return launch.release.flashinfer_all_reduce if asked is None else asked


def _prefers_one_sided(launch: Launch, model: Model, gpu: Gpu, moe: Moe) -> bool:
    """Mirrors config.parallel:_prefers_one_sided_all2all, and config.vllm's reasons against it."""
    if not (launch.release.one_sided_by_default and gpu.is_sm10x and model.experts):
        return False
    if _spans_nodes(launch, gpu) and not gpu.is_rack_scale:
        return False
    if launch.enable_lora or launch.env.batch_invariant:
        return False
    if named_moe_backends(launch) != ("auto", "auto"):
        return False
    return moe.precision in (None, NVFP4, FP8) and model.experts.top_k in _ONE_SIDED_TOP_K


def _dispatch(launch: Launch, model: Model, gpu: Gpu, layout: Layout, moe: Moe) -> Dispatch:
    if moe.kernel is Kernel.MEGA:
        return Dispatch.FUSED
    if not moe.kernel or layout.dp == 1:
        return Dispatch.NONE
    if not layout.ep:
        return Dispatch.GATHER
    if launch.all2all_backend == "auto" and _prefers_one_sided(launch, model, gpu, moe):
        return Dispatch.ONE_SIDED
    return NAMED_DISPATCH.get(launch.all2all_backend, Dispatch.GATHER)


def links_of(launch: Launch, model: Model, gpu: Gpu, layout: Layout, moe: Moe) -> Links:
    spans_nodes = _spans_nodes(launch, gpu)
    through_host = "GeForce" in gpu.name or gpu.link == "unified"
    by_family = quirks_of(model).dcp_by_all_to_all and launch.release.family_dcp_defaults
    choices = (launch.env.dcp_q_replicate, launch.dcp_q_replicate, by_family)
    replicates_queries = next(choice for choice in choices if choice is not None)
    combine = launch.dcp_comm_backend or ("a2a" if by_family else "ag_rs")
    return Links(
        spans_nodes=spans_nodes,
        reduces_with_nccl=_reduces_with_nccl(launch, gpu, through_host),
        through_host=through_host,
        dispatch=_dispatch(launch, model, gpu, layout, moe),
        replicates_queries=replicates_queries and layout.dcp > 1,
        combines_by_all_to_all=combine == "a2a",
    )
