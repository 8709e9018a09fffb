"""Other ways to spread a launch over the same ranks."""

import math

from msgspec.structs import replace

from vramfit.engines.change import FREE, Change, Changes
from vramfit.engines.vllm.flags.record import Case
from vramfit.engines.vllm.levers.changes import (
    layout_change,
)
from vramfit.engines.vllm.startup.ranks import Startup
from vramfit.memory.kv import KvDtype
from vramfit.memory.layout import context_ways
from vramfit.memory.ranges import BAD

_PLAIN_CACHE = Change("kv_dtype", ("--kv-cache-dtype", "auto"), FREE, 0.5)


def context_splits(startup: Startup) -> list[Changes]:
    """Decode context parallelism, from the fewest ways to the most."""
    plan, before = startup.plan, startup.case.launch.parallelism
    most = context_ways(plan.model, plan.layout.tp)
    also: Changes = ()
    if plan.latent and plan.kv_dtype.is_fp8 and not plan.release.mla_dcp_with_fp8:
        also = (_PLAIN_CACHE,)
        if plan.launch.kv_cache_dtype is KvDtype.AUTO:  # the checkpoint asks for FP8
            also = (replace(_PLAIN_CACHE, args=("--kv-cache-dtype", plan.dtype.value)),)
    ways = [dcp for dcp in range(before.dcp + 1, most + 1) if most % dcp == 0]
    return [(layout_change(before, replace(before, dcp=dcp)), *also) for dcp in ways]


def _stages_change(rooms: list[float], layers: int) -> Change:
    """Each stage gets layers in proportion to its room, and at least one."""
    counts = [1] * len(rooms)
    for _ in range(layers - len(rooms)):
        stage = max(range(len(rooms)), key=lambda stage: rooms[stage] / (counts[stage] + 1))
        counts[stage] += 1
    partition = ",".join(map(str, counts))
    return Change("stages", (), FREE, 0.5, (("VLLM_PP_LAYER_PARTITION", partition),))


def even_stages(case: Case, stages: int) -> Changes:
    """To replace a partition of the launch's own that is for another number of stages."""
    if case.launch.env.pp_layer_partition is None or not 1 < stages <= len(case.model.layers):
        return ()
    return (_stages_change([1] * stages, len(case.model.layers)),)


def balanced_stages(startup: Startup) -> Changes:
    """The pipeline split that gives the largest cache, if that is not the launch's own.

    A layer costs its weights and its part of every block, so the stages hold the same number of
    blocks when their layers are in proportion to the room that they have for both.
    """
    stages = startup.plan.layout.stages
    if len(stages) == 1:
        return ()
    rooms = [math.inf] * len(stages)
    for unit, walked in zip(startup.units, startup.run(BAD).walks, strict=True):
        for_layers_bytes = walked.pool_bytes + unit.demand.target.layer_bytes
        # On a card that is partly taken, the budget may be more than is there.
        beyond_card_bytes = max(walked.warm_bytes + walked.pool_bytes - walked.total_bytes, 0)
        rooms[unit.stage] = min(rooms[unit.stage], max(for_layers_bytes - beyond_card_bytes, 1))
    change = _stages_change(rooms, len(startup.plan.model.layers))
    if change.env[0][1] == ",".join(str(len(stage)) for stage in stages):
        return ()
    return (change,)
