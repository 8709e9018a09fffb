"""The fitted constants, at the good end, the best guess and the bad end of their ranges."""

import json
from functools import cache

from msgspec import Struct

from vramfit.files import package_data
from vramfit.memory.ranges import BAD, BEST, GOOD, Rows, values_at


class Constants(Struct, frozen=True):
    """data/calibration.json says what each one means."""

    context_kib_per_thread: float
    libraries_mib: float
    datacenter_libraries_mib: float
    nvlink_group_mib: float
    pcie_group_mib: float
    nvlink_lazy_mib: float
    pcie_lazy_mib: float
    multicast_mib: float
    slack_mib: float
    sampler_share: float
    hidden_copies: float
    moe_hidden_copies: float
    state_projection_copies: float
    encoder_width_copies: float
    compile_share: float
    graphs_mib: float
    graph_mib: float
    graph_layer_kib: float
    graph_pool_share: float
    large_graph_factor: float
    large_moe_graph_mib: float
    warmup_residue_mib: float
    warmup_logits_share: float
    warmup_forward_share: float
    late_libraries_share: float
    gather_lazy_mib: float
    compressed_layer_kib: float
    unfused_layer_kib: float
    moe_layer_kib: float
    lora_layer_kib: float
    nccl_layer_kib: float
    nccl_batch_copies: float
    v1_estimate_share: float
    v2_estimate_share: float
    warmup_segment_share: float
    unified_host_share: float
    host_group_mib: float
    stream_copies: float
    weights_share: float
    untested_weights_share: float
    connector_mib: float
    moe_kernel_share: float
    sampler_fragments: float
    forward_fragment_share: float
    repack_copies: float
    stranded_share: float
    staging_share: float
    network_mib: float
    mega_ring_share: float
    repack_slack_mib: float
    through_host_graph_factor: float
    likely_share: float
    unlikely_share: float
    warm_cache: float
    short_estimate: float
    least_estimate_share: float
    scatter_mib: float
    offload_return_share: float
    nccl_saturating_tokens: float


Calibration = tuple[Constants, Constants, Constants]


def calibration_of(rows: Rows) -> Calibration:
    good, best, bad = (Constants(**values_at(rows, scenario)) for scenario in (GOOD, BEST, BAD))
    return good, best, bad


@cache
def shipped_calibration() -> Calibration:
    return calibration_of(json.loads(package_data("calibration.json", __package__)))
