"""One rank's memory in one scenario: its demand, with the calibrated constants applied."""

from msgspec import Struct

from vramfit.engines.vllm.calibration import Constants
from vramfit.engines.vllm.config.connectors import connectors_of
from vramfit.engines.vllm.config.graphs import Graphs
from vramfit.engines.vllm.config.plan import Plan
from vramfit.engines.vllm.startup.activations import Activations, activations_of
from vramfit.engines.vllm.startup.captures import graph_bytes
from vramfit.engines.vllm.startup.communication import collective_bytes, communicator_bytes
from vramfit.engines.vllm.startup.demand import Demand
from vramfit.hardware.gpu import Gpu
from vramfit.model.record import Model
from vramfit.units import KIB, MIB

_CUBLAS_WORKSPACE_BYTES = 32 * MIB
_THREADS_PER_MULTIPROCESSOR = {70: 2048, 75: 1024, 80: 2048, 90: 2048, 100: 2048, 103: 2048}


class Footprint(Struct, frozen=True, kw_only=True):
    """Bytes. vLLM takes its snapshot of free memory after the first three."""

    context: float
    communicators: float
    early_libraries: float
    weights: float
    draft: float
    adapters: float
    runner: float
    slack: float
    libraries: float
    collectives: float
    exchange: float
    unexplained: float
    activations: Activations
    attention_workspace: float
    graphs: float
    residue: float
    connector: float  # taken once the cache exists

    @property
    def loaded(self) -> float:
        """What vLLM logs as "Model loading took"."""
        return self.weights + self.draft + self.adapters


def _weights_share(model: Model, constants: Constants) -> float:
    if model.basis == "untested config":
        return constants.untested_weights_share
    return constants.weights_share


def _library_bytes(gpu: Gpu, constants: Constants) -> float:
    if gpu.is_sm90_or_sm10x:
        return constants.datacenter_libraries_mib * MIB + _CUBLAS_WORKSPACE_BYTES
    return constants.libraries_mib * MIB + _CUBLAS_WORKSPACE_BYTES


def _slack_bytes(plan: Plan, demand: Demand, constants: Constants) -> float:
    size_bytes = constants.slack_mib * MIB
    if plan.release.splits_large_blocks:  # small tensors pin the segments that repacking frees
        size_bytes += min(constants.repack_slack_mib * MIB, demand.target.largest_repacked_bytes)
    return size_bytes


def footprint_of(
    plan: Plan, demand: Demand, graphs: Graphs, gpu: Gpu, constants: Constants, unexplained: int
) -> Footprint:
    case = plan.case
    threads = gpu.multiprocessors * _THREADS_PER_MULTIPROCESSOR.get(gpu.capability, 1536)
    communicators = communicator_bytes(plan, gpu, constants)
    libraries, late_share = _library_bytes(gpu, constants), 1.0
    if plan.release.libraries_before_snapshot:
        late_share = 0
    elif communicators:  # NCCL's first all-reduce loads most of them
        late_share = constants.late_libraries_share
    late_libraries = libraries * late_share + constants.scatter_mib * MIB
    if gpu.link == "unified":
        late_libraries += demand.target_bytes * constants.unified_host_share
    attention_bytes = demand.attention_builder_bytes + demand.attention_kernel_bytes
    exchange = demand.exchange
    exchange_bytes = exchange.sized_bytes + exchange.ring_bytes * constants.mega_ring_share
    weights = demand.target_bytes * _weights_share(case.model, constants)
    if plan.moe.repacks and not plan.launch.offload_group_size:
        weights += demand.offloaded_bytes * constants.offload_return_share
    activations = activations_of(plan, demand, graphs, gpu, constants)
    return Footprint(
        context=threads * constants.context_kib_per_thread * KIB,
        communicators=communicators,
        early_libraries=libraries * (1 - late_share),
        weights=weights + case.anchor.weights_bytes,
        draft=demand.draft_bytes * _weights_share(case.draft or case.model, constants),
        adapters=demand.target.adapter_bytes,
        runner=demand.runner_bytes,
        slack=_slack_bytes(plan, demand, constants),
        libraries=late_libraries,
        collectives=collective_bytes(plan, gpu, graphs, constants),
        exchange=exchange_bytes,
        unexplained=unexplained,
        activations=activations,
        attention_workspace=attention_bytes + exchange.context_bytes,
        graphs=graph_bytes(plan, demand, graphs, constants, activations.captured),
        connector=constants.connector_mib * MIB if connectors_of(plan.launch) else 0,
        residue=constants.warmup_residue_mib * MIB,
    )
