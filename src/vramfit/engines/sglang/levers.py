"""SGLang's flags for each thing that a fix can change."""

import math

from vramfit.engines.change import (
    CACHE_SHARE,
    FREE,
    LAYOUT,
    LENGTH,
    STATED_PENALTY,
    Change,
    Changes,
    Ladder,
    Loss,
)
from vramfit.engines.outcome import Refusal, Topic
from vramfit.engines.sglang.flags import RENAMED
from vramfit.engines.sglang.launch import Case, Launch
from vramfit.engines.sglang.plan import make_plan
from vramfit.engines.sglang.startup import Startup
from vramfit.memory.layout import Parallelism
from vramfit.memory.ranges import BAD, BEST

_USEFUL_TOKENS = 2048


def _change(launch: Launch, name: str, value: object, cost: str, penalty: float) -> Change:
    """In the spelling that the launch's release takes."""
    names = [name, *(old for old, new in RENAMED.items() if new == name)]
    flags = [f"--{one.replace('_', '-')}" for one in names]
    flag = next((one for one in flags if launch.release.row("flags", one)), flags[0])
    return Change(name, (flag,) if value is True else (flag, str(value)), cost, penalty)


def length_change(before: int | None, after: int, is_stated: bool = False) -> Change:
    penalty, loss = (STATED_PENALTY, Loss.STATED) if is_stated else (4, Loss.LITTLE)
    return Change(
        LENGTH,
        ("--context-length", str(after)),
        f"requests past {after:,} tokens",
        penalty,
        loss=loss,
    )


def seqs_change(seqs: int) -> Change:
    args = "--max-running-requests", str(seqs)
    return Change("max_running_requests", args, f"more than {seqs:,} requests at once", 2)


def layout_change(before: Parallelism, after: Parallelism) -> Change:
    args: list[str] = []
    if after.tp != before.tp:
        args += ["--tp-size", str(after.tp)]
    if after.pp != before.pp:
        args += ["--pp-size", str(after.pp)]
    if after.ep and (args or not before.ep):
        args += ["--ep-size", str(after.tp)]
    if after.dcp > 1:
        args += ["--dcp-size", str(after.dcp)]
    if after.gpus > before.gpus:
        return Change(LAYOUT, tuple(args), f"{after.gpus} GPUs in place of {before.gpus}", 8)
    return Change(LAYOUT, tuple(args), "another split of the model", 2)


def replicas_change(before: Parallelism, replicas: int) -> Change:
    return Change(
        "dp_size", ("--dp-size", str(replicas)), f"{replicas * before.replica_gpus} GPUs", 8
    )


def share_change(share: float) -> Change:
    return Change(CACHE_SHARE, ("--mem-fraction-static", f"{share:g}"), FREE, 1)


def takes_share(startup: Startup) -> bool:
    return True


def may_raise_share(startup: Startup) -> bool:
    return all(unit.gpu.link != "unified" for unit in startup.units)


def largest_cache(startup: Startup) -> Changes:
    """On unified memory the fraction takes from the host, so there the least that serves."""
    if not (window := startup.share_window()):
        return ()
    lowest, highest = window
    share = max(int(highest * 100) / 100, lowest)
    useful_tokens = min(_USEFUL_TOKENS, startup.length)
    if not may_raise_share(startup):
        steps = (step / 100 for step in range(int(lowest * 100) + 1, int(share * 100)))
        share = next((x for x in steps if startup.run_with(x, BAD).tokens >= startup.length), share)
    if startup.run_with(share, BAD).tokens < useful_tokens:
        return ()
    return (share_change(share),)


def _smaller_pool_entries(startup: Startup) -> list[Change]:
    plan, launch, found = startup.plan, startup.case.launch, []
    if plan.kv_bytes > 1 and plan.gpu.capability >= 89:
        found.append(
            _change(launch, "kv_cache_dtype", "fp8_e4m3", "some precision in the cache", 3)
        )
    if startup.price.window_ratio > 0.2:
        found.append(
            _change(launch, "swa_full_tokens_ratio", 0.2, "prefix hits in the sliding layers", 2)
        )
    if plan.model.states and not launch.mamba_ssm_dtype:
        found.append(
            _change(launch, "mamba_ssm_dtype", "bfloat16", "some precision in the states", 3)
        )
    return found


def ladders(startup: Startup, loading_only: bool = False) -> list[Ladder]:
    if loading_only:
        return []
    plan, launch, graphs = startup.plan, startup.case.launch, startup.graphs
    found = [list(largest_cache(startup)), *([change] for change in _smaller_pool_entries(startup))]
    least_requests = startup.case.needs.concurrency
    if not launch.max_running_requests:
        counts = [
            n for n in (256, 64, 16) if least_requests <= n < startup.run_with(1, BEST).requests
        ]
        found.append([seqs_change(count * plan.groups) for count in counts])
    found.append([
        _change(launch, "chunked_prefill_size", tokens * plan.groups, "slower prompts", penalty)
        for tokens, penalty in ((8192, 1), (2048, 2), (512, 4))
        if tokens < plan.prefill_tokens
    ])  # fmt: skip
    if graphs.decodes:
        found.append([
            _change(launch, "cuda_graph_max_bs_decode", batch, "slower large batches", penalty)
            for batch, penalty in ((64, 2), (8, 3))
            if batch < graphs.batch
        ])  # fmt: skip
    if graphs.prefill_tokens:
        found.append(
            [_change(launch, "disable_prefill_cuda_graph", True, "slower short prompts", 2)]
        )
    if plan.model.states and not launch.disable_radix_cache:
        found.append([_change(launch, "disable_radix_cache", True, "prefix caching", 4)])
    return [ladder for ladder in found if ladder]


def for_the_job(startup: Startup) -> Changes:
    launch, needed = startup.case.launch, startup.case.needs.concurrency
    each = math.ceil(needed / launch.parallelism.dp)
    if startup.plan.requests and startup.plan.requests < each:
        return (_change(launch, "max_running_requests", each, FREE, 1),)
    return ()


def repairs(case: Case, refusal: Refusal) -> list[Change]:
    launch, plan = case.launch, make_plan(case)
    match refusal.topic:
        case Topic.LENGTH:
            limit = min(model.lengths.first_named for model in (case.model, case.draft) if model)
            return [length_change(None, limit, is_stated=launch.context_length is not None)]
        case Topic.BATCH:
            tokens = max(plan.chunk // plan.page, 1) * plan.page * plan.groups
            return [_change(launch, "chunked_prefill_size", tokens, FREE, 1)]
        case Topic.BACKEND if launch.attention_backend:
            return [
                _change(launch, "attention_backend", name, "another kernel", 2)
                for name in ("flashinfer", "triton")
            ]
        case Topic.DTYPE:
            return [_change(launch, "dtype", "float16", "BF16's range", 2)]
        case Topic.HYBRID:
            return [
                _change(launch, "mamba_radix_cache_strategy", "extra_buffer", "more state slots", 1)
            ]
        case Topic.SIZING:
            return [share_change(0.85)]
    return []


def lighter_defaults(startup: Startup) -> Changes:
    is_cramped = not startup.fits or startup.run(BAD).tokens < startup.length
    return (
        largest_cache(startup) if is_cramped and not startup.case.launch.mem_fraction_static else ()
    )


def unused(startup: Startup, worth_share: float) -> list[Change]:
    return [
        *(largest_cache(startup) if may_raise_share(startup) else ()),
        *_smaller_pool_entries(startup),
    ]


def even_stages(case: Case, stages: int) -> Changes:
    if not case.launch.env.pp_layer_partition:
        return ()
    return (Change("stages", (), FREE, 0, (("SGLANG_PP_LAYER_PARTITION", ""),)),)


# Levers that vramfit does not model for SGLang.


def context_splits(startup: Startup) -> list[Changes]:
    return []


def balanced_stages(startup: Startup) -> Changes:
    return ()


def refusal_advice(case: Case, refusal: Refusal) -> list[str]:
    return []


def offloadable_bytes(startup: Startup) -> int:
    return 0


def offload_change(startup: Startup, gibibytes: int) -> Change:
    return Change("offload", ("--cpu-offload-gb", str(gibibytes)), "much slower decoding", 10)
