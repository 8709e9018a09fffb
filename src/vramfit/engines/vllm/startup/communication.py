"""What NCCL and the all-reduce kernels take, which no Python source sizes."""

from vramfit.engines.vllm.calibration import Constants
from vramfit.engines.vllm.config.graphs import Graphs
from vramfit.engines.vllm.config.links import Dispatch, asks_flashinfer
from vramfit.engines.vllm.config.plan import Plan
from vramfit.hardware.gpu import Gpu
from vramfit.units import MIB


def communicator_bytes(plan: Plan, gpu: Gpu, constants: Constants) -> float:
    """What the ranks' links take before the snapshot."""
    layout = plan.layout
    groups = [size for size in (layout.tp, len(layout.stages), layout.dp, layout.dcp) if size > 1]
    if not groups:
        return 0
    count = 1 + len(groups)  # the world's too
    if plan.moe.kernel and layout.expert_ranks > 1:
        count += 2 if plan.launch.enable_eplb else 1
    each_mib = constants.nvlink_group_mib if gpu.link == "nvlink" else constants.pcie_group_mib
    if plan.links.through_host:
        each_mib = constants.host_group_mib
    return count * each_mib * MIB


def _fuses_all_reduce(plan: Plan, graphs: Graphs) -> bool:
    """Mirrors config.vllm:enable_allreduce_rms_fusion."""
    asked = plan.launch.compilation_config.pass_config.fuse_allreduce_rms
    if asked is not None:
        return asked and graphs.compiled
    is_tp_alone = plan.layout.dp == 1 and len(plan.layout.stages) == 1
    return graphs.compiled and (is_tp_alone or plan.release.fuses_under_dp_or_pp)


def has_multicast_buffers(plan: Plan, gpu: Gpu, graphs: Graphs) -> bool:
    """FlashInfer's all-reduce makes them, each rounded up to the multicast granule."""
    if plan.layout.tp == 1 or gpu.link != "nvlink" or not gpu.is_sm90_or_sm10x:
        return False
    return asks_flashinfer(plan.launch) or _fuses_all_reduce(plan, graphs)


def _granules(plan: Plan, gpu: Gpu, constants: Constants) -> float:
    if not plan.release.trtllm_all_reduce:  # the quantizing fusions may have a workspace too
        return 1 + constants.unlikely_share
    # Whether its three buffers are rounded up too is the driver's choice, so the range holds both
    # at any TP. The best guess follows the logs, which show it on two and on four Hopper cards.
    is_logged = gpu.is_sm90 and plan.layout.tp <= 4
    return 1 + 3 * (constants.likely_share if is_logged else constants.unlikely_share)


def collective_bytes(plan: Plan, gpu: Gpu, graphs: Graphs, constants: Constants) -> float:
    """What the links take at their first use."""
    size_mib = 0.0
    if plan.layout.expert_ranks > 1:
        size_mib += constants.nvlink_lazy_mib if gpu.link == "nvlink" else constants.pcie_lazy_mib
    if has_multicast_buffers(plan, gpu, graphs):
        size_mib += _granules(plan, gpu, constants) * constants.multicast_mib
    if plan.links.dispatch is Dispatch.GATHER and gpu.link == "nvlink":
        size_mib += constants.gather_lazy_mib
    if plan.links.spans_nodes and (plan.layout.expert_ranks > 1 or plan.layout.last_stage):
        size_mib += constants.network_mib
    return size_mib * MIB
