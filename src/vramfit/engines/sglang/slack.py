"""What SGLang does not budget, and so must fit in the memory that its fraction leaves."""

import json
from functools import cache

from msgspec import Struct

from vramfit.engines.sglang.plan import Plan
from vramfit.engines.sglang.reserve import Graphs, decode_count
from vramfit.files import package_data
from vramfit.hardware.gpu import Gpu
from vramfit.memory.activations import attention_values, mlp_values, projection_values
from vramfit.memory.layout import Layout
from vramfit.memory.ranges import Scenario, values_at
from vramfit.model.record import Layer
from vramfit.units import GIB, MIB

_WORKSPACE_MIB = {"flashinfer": 384, "trtllm_mha": 1024, "trtllm_mla": 534, "cutedsl_mla": 534}
# Bytes of a decode graph's page table, for each token of context of each row.
_INDEX_BYTES = {"flashinfer": 5, "triton": 8, "trtllm_mha": 4, "dsa": 8, "dsv4": 1}
_RESIDUAL_COPIES = 4


class Constants(Struct, frozen=True):
    """data/calibration.json says what each is, and what it rests on."""

    context_mib_per_sm: float
    server_context_mib_per_sm: float
    nvlink_mib: float
    pcie_link_mib_per_sm: float
    weights_factor: float
    fp4_growth: float
    fp4_growth_with_wide_scales: float
    fp4_growth_on_marlin: float
    fp4_growth_on_sm12x: float
    unified_load_mib: float
    load_mib: float
    graph_mib_per_layer: float
    graph_factor: float
    activation_factor: float
    exchange_factor: float


@cache
def constants(scenario: Scenario) -> Constants:
    return Constants(
        **values_at(json.loads(package_data("calibration.json", __package__)), scenario)
    )


class Slack(Struct, frozen=True, kw_only=True):
    request_table_bytes: float
    workspace_bytes: float
    exchange_bytes: float
    graph_bytes: float
    activation_bytes: float  # of a full prefill, beyond what the graphs hold

    @property
    def at_start_bytes(self) -> float:
        return (
            self.request_table_bytes + self.workspace_bytes + self.exchange_bytes + self.graph_bytes
        )


def context_bytes(plan: Plan, gpu: Gpu, known: Constants) -> float:
    """What is gone before the first reading of free memory."""
    is_server_card = gpu.capability == 80 or gpu.is_sm90_or_sm10x
    each_mib = known.server_context_mib_per_sm if is_server_card else known.context_mib_per_sm
    size_mib = each_mib * gpu.multiprocessors
    if plan.launch.parallelism.replica_gpus > 1:
        size_mib += (
            known.nvlink_mib
            if gpu.link == "nvlink"
            else known.pcie_link_mib_per_sm * gpu.multiprocessors
        )
    return size_mib * MIB


def _layer_values(plan: Plan, layer: Layer) -> float:
    """For each token of a rank's own chunk. Under DP attention the MLP sees every group's."""
    model, tp = plan.model, plan.launch.tp_size
    values = [mlp_values(model, layer) * plan.groups / tp]
    if layer.attention:
        values.append(
            attention_values(
                layer.attention, Layout(plan.attention_tp, 1, 1, False, 0, ()), latent=False
            )
        )
    if layer.state:
        values.append(3 * projection_values(layer.state) / plan.attention_tp)
    if experts := layer.experts:
        gathered = plan.groups if plan.launch.moe_a2a_backend == "none" else 1 / plan.attention_tp
        row_values = experts.input_width + 2 * experts.width * plan.expert_ranks / tp
        values.append(
            gathered
            * experts.top_k
            * row_values
            / (plan.expert_ranks if plan.gpu.is_sm10x and gathered >= 1 else 1)
        )
    return max(values) + _RESIDUAL_COPIES * model.hidden * model.streams


def token_bytes(plan: Plan) -> float:
    """Of activations, at the peak of a forward pass."""
    return plan.dtype.size_bytes * max(_layer_values(plan, x) for x in set(plan.model.layers))


def _exchange_bytes(plan: Plan) -> float:
    launch, experts, env = plan.launch, plan.model.experts, plan.launch.env
    size_bytes: float = 0
    if launch.enable_symm_mem and launch.tp_size > 1:
        size_bytes += env.symm_mem_prealloc_gb_size * GIB
    if experts and launch.moe_a2a_backend == "deepep":
        if launch.deepep_mode != "normal":  # two buffers to send and two to receive, in BF16
            size_bytes += (
                8
                * env.deepep_num_max_dispatch_tokens_per_rank
                * experts.count
                * experts.input_width
            )
        if launch.deepep_mode != "low_latency":
            size_bytes += GIB / 2
    if experts and launch.moe_a2a_backend == "megamoe":  # the inputs of both projections, in FP8
        rows = launch.tp_size * env.opt_deepgemm_mega_moe_num_max_tokens_per_rank
        size_bytes += (
            rows
            * min(experts.top_k, experts.count // launch.tp_size)
            * (experts.input_width + experts.width)
        )
    return size_bytes


def _decode_graph_bytes(plan: Plan, batch: int, each_token_bytes: float, known: Constants) -> float:
    model, draft = plan.model, plan.draft
    rows = batch * draft.tokens
    # A draft has a page table for each of its steps, and one to extend with.
    table_rows = 2 * rows + batch * draft.steps if plan.launch.algorithm else rows
    table_bytes = table_rows * plan.context * _INDEX_BYTES.get(plan.backend, 4 / plan.page)
    kernels = len(model.layers) / len(plan.stages) * model.streams * (2 if model.experts else 1)
    count = decode_count(batch, bool(plan.launch.algorithm))
    graph_bytes = count * kernels * known.graph_mib_per_layer * MIB
    return (
        table_bytes
        + (graph_bytes + rows * (8 * model.vocab + each_token_bytes)) * known.graph_factor
    )


def slack_of(
    plan: Plan,
    graphs: Graphs,
    requests: int,
    tokens: int,
    each_token_bytes: float,
    known: Constants,
) -> Slack:
    """`tokens` is the pool's size, which no prefill can exceed."""
    launch = plan.launch
    workspace_bytes = _WORKSPACE_MIB.get(plan.backend, 0) * MIB
    if plan.backend == "flashinfer":
        workspace_bytes = launch.env.flashinfer_workspace_size or workspace_bytes
    graph_bytes, batch = 0.0, max(min(graphs.batch, requests), 1)
    if graphs.decodes:
        graph_bytes += _decode_graph_bytes(plan, batch, each_token_bytes, known)
    graph_bytes += (
        graphs.prefill_tokens * each_token_bytes + 8 * MIB * graphs.prefill_count
    ) * known.graph_factor
    prefill_tokens = min(plan.prefill_tokens, tokens)
    if launch.disaggregation_mode == "decode":
        prefill_tokens = requests * plan.draft.tokens
    elif prefill_tokens <= graphs.prefill_tokens:  # it is replayed in the graphs' own memory
        prefill_tokens = 0
    logits_bytes = 2 * 4 * batch * plan.draft.tokens * plan.model.vocab
    return Slack(
        request_table_bytes=4 * (requests + 1) * plan.context,
        workspace_bytes=workspace_bytes,
        exchange_bytes=_exchange_bytes(plan) * known.exchange_factor,
        graph_bytes=graph_bytes,
        activation_bytes=(prefill_tokens * each_token_bytes + logits_bytes)
        * known.activation_factor,
    )
