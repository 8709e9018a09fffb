"""Print the accuracy table of docs/accuracy.md.

python scripts/accuracy.py
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cache

from calibrate import Fit
from launches import REAL, case_of, judges_pool, load, source_of, verdict_of

from vramfit.engines.vllm.calibration import Calibration, calibration_of
from vramfit.errors import InputError
from vramfit.result import Verdict
from vramfit.units import GIB

Figures = dict[str, list[float]]


def phase_of(verdict: Verdict) -> str | None:
    return verdict.problem.phase if verdict.problem else None


def against_launch(launch: dict, verdict: Verdict) -> dict[str, float]:
    seen, cache = launch["observed"], verdict.kv_cache
    figures: dict[str, float] = {"unanswered": verdict.verdict == "unknown"}
    if "weights_gib" in seen:
        figures["false refusals"] = phase_of(verdict) == "config"
    if cache and "weights_gib" in seen:  # a log shows one pipeline stage, and not which
        ratios = (rank.weights_bytes / GIB / seen["weights_gib"] for rank in verdict.ranks)
        figures["weights, %"] = 100 * min(abs(ratio - 1) for ratio in ratios)
    if cache and "kv_needed_gib" in seen and launch["args_complete"]:
        figures["wrong needs"] = abs(cache.needed_bytes / GIB - seen["kv_needed_gib"]) > 0.011
    if not launch["args_complete"] or launch.get("rank_zero_alone") or "outcome" not in seen:
        return figures
    started = seen["outcome"] == "starts"
    excused = verdict.verdict == "tight" and launch.get("tight_is_right")
    if started:
        figures["starts that got `fails`"] = verdict.verdict == "fails"
    else:
        figures["crashes that got `fits`"] = verdict.verdict == "fits"
    figures["wrong outcomes"] = verdict.starts != started and not excused
    figures["wrong outcomes with none excused"] = verdict.starts != started
    figures["tight"] = verdict.verdict == "tight"
    if seen["outcome"] not in ("starts", "fails"):
        figures["wrong phases"] = phase_of(verdict) != seen["outcome"]
    if cache and judges_pool(launch):
        pool = seen["kv_available_gib"]
        low, high = cache.available_low_bytes / GIB, cache.available_high_bytes / GIB
        figures["KV pool, GiB"] = abs(cache.available_bytes / GIB - pool)
        figures["width of its range, GiB"] = high - low
        figures["pools outside the range"] = not low - 0.005 <= pool <= high + 0.005
    if cache and seen.get("max_concurrency", 0) >= 1 and launch.get("compile_cache") != "warm":
        figures["concurrency, %"] = 100 * abs(cache.max_concurrency / seen["max_concurrency"] - 1)
    return figures


def against_vllm(launch: dict) -> dict[str, float]:
    truth = launch["oracle"]
    try:
        verdict = verdict_of(launch)
    except InputError:  # a flag, key or value that the release lacks
        return {"missed refusals": False} if "refused" in truth else {"wrong arithmetic": True}
    if verdict.verdict == "unknown":
        return {"unanswered": True}
    if "refused" in truth:
        return {"unanswered": False, "missed refusals": phase_of(verdict) != "config"}
    if not (cache := verdict.kv_cache):
        return {"unanswered": False, "wrong arithmetic": True}
    sizes = [(stage["bytes_per_block"], stage["kv_needed_bytes"]) for stage in truth["stages"]]
    same_settings = truth["settings"].items() <= vars(verdict.settings).items()
    same_cache = (cache.bytes_per_block, cache.needed_bytes) in sizes
    figures = {"unanswered": False, "wrong arithmetic": not (same_settings and same_cache)}
    if built := max(stage.get("parameter_bytes", 0) for stage in truth["stages"]):
        ours = max(rank.weights_bytes for rank in verdict.ranks)
        figures["parameters off by over 2%"] = abs(ours - built) > max(0.02 * built, 0.2 * GIB)
    return figures


def gather(launches: Iterable[dict], predict: Callable[[dict], Verdict] = verdict_of) -> Figures:
    figures: Figures = defaultdict(list)
    for launch in launches:
        found = (
            against_vllm(launch) if "oracle" in launch else against_launch(launch, predict(launch))
        )
        for name, value in found.items():
            figures[name].append(value)
    return figures


def left_out(launches: list[dict]) -> Figures:
    """Each launch, with the constants refitted without any launch of its source."""
    refitted = _refitted()
    return gather(launches, lambda one: verdict_of(one, refitted[source_of(one)]))


@cache
def _refitted() -> dict[str, Calibration]:
    fit = Fit()
    fit.converge()
    scatter_mib, sources = fit.scatter_mib(), {source_of(launch) for launch in load(*REAL)}
    return {one: calibration_of(fit.rows_with(fit.solve(one), scatter_mib)) for one in sources}


def on_several_gpus(launch: dict) -> bool:
    return case_of(launch).launch.parallelism.gpus > 1


def p90(values: list[float]) -> float:
    return sorted(values)[int(0.9 * len(values))]


def summary(values: list[float]) -> str:
    if isinstance(values[0], bool):
        return f"{sum(values)} of {len(values)}"
    return (
        f"median {statistics.median(values):.2f}, mean {statistics.mean(values):.2f}, p90 "
        f"{p90(values):.2f}, of {len(values)}"
    )


def main() -> None:
    real = load(*REAL)
    several = [launch for launch in real if on_several_gpus(launch)]
    columns = left_out(real), left_out(several), gather(real)
    sources = len({source_of(launch) for launch in real})
    print(
        f"| {len(real)} launches of {sources} sources | Each source left out "
        "| The same, on several GPUs | As shipped |\n|---|---|---|---|"
    )
    for name in sorted(columns[0], key=lambda name: "," in name):
        print(f"| {name} | {' | '.join(summary(figures[name]) for figures in columns)} |")
    print("\n| vLLM's own arithmetic | As shipped |\n|---|---|")
    for name, values in gather(load("arithmetic")).items():
        print(f"| {name} | {summary(values)} |")


if __name__ == "__main__":
    main()
