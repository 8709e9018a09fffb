"""Refit the constants that have a `prior` in data/calibration.json, and their ranges.

python scripts/calibrate.py
"""

import copy
import json
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np
from config_fields import PACKAGE
from launches import REAL, case_of, judges_pool, load, source_of

from vramfit.engines.outcome import Refusal
from vramfit.engines.vllm.calibration import Calibration, calibration_of
from vramfit.engines.vllm.flags.record import Case
from vramfit.engines.vllm.startup.ranks import Startup
from vramfit.memory.ranges import BEST
from vramfit.units import GIB

FILE = PACKAGE / "engines" / "vllm" / "data" / "calibration.json"
COVERAGE = 0.95  # of the pools of sources that were left out
NOISE_GIB = 0.03  # logs round their figures, and a repeated launch differs a little
PRIOR_SPREAD = 0.3  # of a constant that no launch shows, as a share of it
TAIL = 3  # Student's degrees of freedom: some reports lack a flag, and miss by far
LINK_CONSTANTS = ("nvlink_group_mib", "nvlink_lazy_mib", "multicast_mib")


def misses(launch: dict, case: Case, calibration: Calibration) -> Iterator[tuple[str, float]]:
    """Predicted less logged GiB, for each figure that depends on the constants."""
    seen = launch["observed"]
    startup = Startup(case, calibration)
    run, plan = startup.run(BEST), startup.plan
    walked = run.walks[run.tightest]
    # A miss in the weights is a formula's, and must not bend a constant.
    in_weights = 0.0
    if len(run.walks) == 1 and "weights_gib" in seen:
        in_weights = walked.footprint.loaded / GIB - seen["weights_gib"]
    if judges_pool(launch) and seen["kv_available_gib"]:
        yield "pool", walked.pool_bytes / GIB + in_weights - seen["kv_available_gib"]
    if "free_at_start_gib" in seen and "others_use_gib" not in launch:
        yield "free", walked.free_bytes / GIB - seen["free_at_start_gib"]
    if not launch["args_complete"]:
        return
    if "profiled_kv_gib" in seen:
        yield "profiled", walked.profiled_pool_bytes / GIB + in_weights - seen["profiled_kv_gib"]
    # Where the V2 runner has profiled its graphs first, it logs only what the second capture adds.
    profiled_first = plan.v2_runner and plan.release.v2_estimates_graphs and not plan.is_extensible
    if seen.get("cudagraph_gib") and not profiled_first:
        yield "graphs", walked.footprint.graphs / GIB - seen["cudagraph_gib"]
    if seen.get("cudagraph_estimate_gib"):
        yield "estimate", walked.graph_estimate_bytes / GIB - seen["cudagraph_estimate_gib"]


class Fit:
    """Each launch is taken to have its own value of each constant, spread about the fitted one."""

    def __init__(self) -> None:
        self.rows = json.loads(FILE.read_text())
        self.names = [name for name, row in self.rows.items() if "prior" in row]
        self.prior = np.array([self.rows[name]["prior"] for name in self.names], float)
        self.spreads = np.full(len(self.names), PRIOR_SPREAD)  # as shares of the priors
        self.cases = []
        for launch in load(*REAL):
            try:
                Startup(case := case_of(launch))
            except Refusal:
                continue
            self.cases.append((launch, case))

    def rows_with(self, values: np.ndarray, scatter_mib: int) -> dict:
        """Each range is one spread wide on either side, and stops at zero."""
        rows = copy.deepcopy(self.rows)
        for name, value, reach in zip(self.names, values, self.spreads * self.prior, strict=True):
            figures = {"value": value, "below": -min(reach, value), "above": reach}
            rows[name] |= {key: float(f"{figure:.4g}") for key, figure in figures.items()}
        rows["scatter_mib"] |= {"below": -scatter_mib, "above": scatter_mib}
        return rows

    def _misses(self, values: np.ndarray) -> list[tuple[dict, str, float]]:
        rows = self.rows | {name: {"value": v} for name, v in zip(self.names, values, strict=True)}
        usual = calibration_of(rows)
        # Such a launch ran without NCCL.
        unlinked = calibration_of(
            rows
            | {name: {"value": 0} for name in LINK_CONSTANTS}
            | {"late_libraries_share": {"value": 1}}
        )
        return [
            (launch, *miss)
            for launch, case in self.cases
            for miss in misses(launch, case, unlinked if launch.get("rank_zero_alone") else usual)
        ]

    def _linearise(self, values: np.ndarray) -> None:
        found = self._misses(values)
        base = np.array([miss for _, _, miss in found])
        shifted = ([m for _, _, m in self._misses(values + s)] for s in np.diag(0.02 * self.prior))
        self.slopes = np.array([(np.array(one) - base) / 0.02 for one in shifted]).T
        self.offsets = base - self.slopes @ (values / self.prior - 1)
        self.sources = np.array([source_of(launch) for launch, _, _ in found])
        # A source with many launches must not outvote the others.
        counts = Counter((source_of(launch), kind) for launch, kind, _ in found)
        self.weights = np.array([counts[source_of(one), kind] ** -0.5 for one, kind, _ in found])

    def _variances(self) -> np.ndarray:
        return NOISE_GIB**2 + self.slopes**2 @ self.spreads**2

    def solve(self, without: str | None = None) -> np.ndarray:
        """Robust least squares, with each constant held near its prior."""
        weights, variances = self.weights * (self.sources != without), self._variances()
        pull = np.eye(len(self.names)) / PRIOR_SPREAD**2
        shift = np.zeros(len(self.names))
        for _ in range(20):
            errors = self.offsets + self.slopes @ shift
            trust = weights * (TAIL + 1) / (TAIL * variances + errors**2)
            normal = self.slopes.T @ (trust[:, None] * self.slopes) + pull
            shift = np.linalg.solve(normal, -self.slopes.T @ (trust * self.offsets))
        return self.prior * np.maximum(1 + shift, 0.05)

    def _fit_spreads(self) -> None:
        """Share each left-out error among the constants that could have caused it."""
        errors = self.offsets.copy()
        for source in set(self.sources):
            own = self.sources == source
            errors[own] += self.slopes[own] @ (self.solve(source) / self.prior - 1)
        for _ in range(30):
            variances = self._variances()
            shares = self.weights[:, None] * (self.slopes * self.spreads) ** 2 / variances[:, None]
            surprises = (TAIL + 1) * errors**2 / (TAIL * variances + errors**2)
            evidence = shares.sum(axis=0) + 1e-9
            shown = self.spreads * np.sqrt((shares.T @ surprises + 1e-9) / evidence)
            trust = evidence / (evidence + 0.25)  # with little of it, the prior's spread stays
            self.spreads = shown**trust * PRIOR_SPREAD ** (1 - trust)

    def converge(self) -> np.ndarray:
        values = self.prior
        for _ in range(3):
            self._linearise(values)
            self._fit_spreads()
            values = self.solve()
        return values

    def scatter_mib(self) -> int:
        """The least margin beyond those ranges that holds `COVERAGE` of the left-out pools."""
        refitted = {s: calibration_of(self.rows_with(self.solve(s), 0)) for s in set(self.sources)}
        beyond_gib = []
        for launch, case in self.cases:
            if judges_pool(launch) and not launch.get("rank_zero_alone"):
                cache = Startup(case, refitted.get(source_of(launch))).kv_cache()
                pool_bytes = launch["observed"]["kv_available_gib"] * GIB
                low, high = cache.available_low_bytes, cache.available_high_bytes
                beyond_gib.append(max(low - pool_bytes, pool_bytes - high, 0) / GIB)
        position = math.ceil(COVERAGE * (len(beyond_gib) + 1)) - 1
        return math.ceil(1024 * sorted(beyond_gib)[position])


def main() -> None:
    fit = Fit()
    rows = fit.rows_with(fit.converge(), fit.scatter_mib())
    for name in (*fit.names, "scatter_mib"):
        was, now = fit.rows[name], rows[name]
        print(f"{name:28}{was['value']:>9g} -> {now['value']:<9g} +{now['above']:g}")
    lines = (f"{json.dumps(name)}: {json.dumps(row)}" for name, row in rows.items())
    FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
