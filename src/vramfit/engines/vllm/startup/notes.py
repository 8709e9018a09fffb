"""The caveats that stand beside a verdict."""

from collections.abc import Iterator

from vramfit.engines.vllm.config.connectors import connectors_of, lacks_fabric
from vramfit.engines.vllm.config.links import Dispatch
from vramfit.engines.vllm.flags.record import Case
from vramfit.engines.vllm.flags.values import AUTO_LENGTH
from vramfit.engines.vllm.startup.ranks import Startup
from vramfit.engines.vllm.startup.weights import offload_obstacle
from vramfit.memory.ranges import BAD, BEST, GOOD
from vramfit.model.dtypes import Dtype
from vramfit.units import GIB, gib
from vramfit.wording import listed


def launch_notes(case: Case) -> Iterator[str]:
    launch, model = case.launch, case.model
    if launch.skip_mm_profiling and model.tower:
        yield (
            "--skip-mm-profiling hides the encoder's peak, which comes with the first large image."
        )


def _doubts(startup: Startup) -> Iterator[str]:
    plan, demand, graphs = startup.plan, startup.units[-1].demand, startup.graphs
    if plan.links.spans_nodes and (plan.layout.expert_ranks > 1 or plan.layout.last_stage):
        yield "NCCL's buffers between nodes"
    if plan.gpu.link == "unified":
        yield "what the host's own processes take of unified memory"
    if demand.forward.moe_kernel_bytes > GIB:
        yield f"the {plan.moe.kernel} MoE kernel's own buffers"
    if demand.exchange.ring_bytes:
        yield "mega-MoE's ring buffer"
    if plan.links.dispatch is Dispatch.GATHER and plan.gpu.link == "nvlink":
        yield "NCCL's buffers among data-parallel ranks"
    if plan.links.through_host and plan.links.reduces_with_nccl and graphs.largest_tokens:
        yield "the graphs of cards that reach each other through the host"
    if connectors_of(plan.launch):
        yield "a KV connector's buffers"


def _second_launch(startup: Startup) -> Iterator[str]:
    """Where the compile cache decides the verdict."""
    best, good, bad = startup.run(BEST), startup.run(GOOD), startup.run(BAD)
    gain_bytes = best.walks[best.tightest].footprint.activations.compile_excess
    if best.phase == "kv_cache" and good.passes and best.shortfall_bytes < gain_bytes:
        yield (
            f"A second launch finds the compile cache warm and gets {gib(gain_bytes)} more KV "
            "cache, so it may start where the first fails."
        )
    relaunch_bytes = bad.walks[bad.unit].relaunch_bytes
    if bad.phase == "warmup" and bad.shortfall_bytes < relaunch_bytes:
        yield (
            f"The risk is in a second launch: a warm compile cache gives it {gib(relaunch_bytes)} "
            "more KV cache, and that much less room for warm-up."
        )


def startup_notes(startup: Startup) -> Iterator[str]:
    plan, launch = startup.plan, startup.plan.launch
    if not launch.dtype and plan.model.dtype is Dtype.BFLOAT16:
        if plan.dtype is Dtype.FLOAT16:
            yield "Below sm_80, BF16 becomes FP16, which is the same size."
        elif plan.dtype is Dtype.FLOAT32:
            yield "Below sm_80, BF16 becomes FP32, which doubles the weights."
    if plan.release.extensible and not plan.is_extensible and lacks_fabric(launch, plan.gpu):
        yield (
            "The host is taken to have no IMEX channel, so NIXL turns the extensible cache off. "
            "With one, add --enable-extensible-kv-cache."
        )
    yield from _second_launch(startup)
    if doubts := list(_doubts(startup)):
        yield f"The ranges are wider here, as few launches or none have shown {listed(doubts)}."
    if launch.cpu_offload_gb and (why := offload_obstacle(plan)):
        yield f"--cpu-offload-gb frees nothing here: {why}."
    if launch.max_model_len == AUTO_LENGTH and startup.run(BAD).passes:
        yield (
            f"--max-model-len auto gives between {startup.run(BAD).length:,} and "
            f"{startup.run(GOOD).length:,} tokens."
        )
