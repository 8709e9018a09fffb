"""What captured CUDA graphs take: a node for each kernel, and a pool for their tensors."""

from vramfit.engines.vllm.calibration import Constants
from vramfit.engines.vllm.config.graphs import Graphs
from vramfit.engines.vllm.config.links import Dispatch
from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.startup.demand import Demand
from vramfit.units import KIB, MIB


def _layer_kib(plan: Plan, graphs: Graphs, constants: Constants) -> float:
    """One layer of one graph. It follows the number of kernels that the layer launches."""
    size_kib = constants.graph_layer_kib
    if plan.model.has_compressed_attention:
        return size_kib + constants.compressed_layer_kib
    if not graphs.compiled:
        size_kib += constants.unfused_layer_kib
    if plan.moe.kernel:
        size_kib += constants.moe_layer_kib
    if plan.launch.enable_lora:
        size_kib += constants.lora_layer_kib
    return size_kib


def _nccl_bytes(plan: Plan, layers: int, graphs: Graphs, constants: Constants) -> float:
    """NCCL keeps a plan for each captured collective, and buffers that follow its size."""
    links = plan.links
    if not (links.reduces_with_nccl or links.dispatch is Dispatch.GATHER):
        return 0
    plan_bytes = (graphs.piecewise + graphs.full) * layers * constants.nccl_layer_kib * KIB
    tokens = sum(min(size, constants.nccl_saturating_tokens) for size in graphs.sizes)
    batch_bytes = tokens * plan.model.hidden * plan.dtype_bytes
    size_bytes = plan_bytes + batch_bytes * constants.nccl_batch_copies
    if links.through_host:
        return size_bytes * constants.through_host_graph_factor
    return size_bytes


def graph_bytes(
    plan: Plan, demand: Demand, graphs: Graphs, constants: Constants, captured_bytes: float
) -> float:
    count = graphs.piecewise + graphs.full
    if not count:
        return 0
    each_bytes, layers = constants.graph_mib * MIB, demand.layers
    if demand.draft:  # the drafter has a graph of its own for each size
        each_bytes *= 2
        layers += plan.draft.layers
    each_bytes += _layer_kib(plan, graphs, constants) * layers * KIB
    if plan.release.large_graphs:
        each_bytes *= constants.large_graph_factor
        if plan.moe.kernel:
            each_bytes += constants.large_moe_graph_mib * MIB
    pool_bytes = constants.graph_pool_share * captured_bytes * graphs.largest_tokens
    own_bytes = constants.graphs_mib * MIB + pool_bytes / plan.batch.tokens + count * each_bytes
    return own_bytes + _nccl_bytes(plan, layers, graphs, constants)
