"""Each change in the release table, on a launch that shows it.

A row of fixtures/release-changes.tsv names the release that brought a change, and how one figure
moves. The launch is checked on that release as it is, and with that one behaviour as it was before.
"""

import csv
import json
import operator

import pytest
from launches import FIXTURES
from support import check, item, weights

from vramfit import InputError
from vramfit.engines.behaviour import Behaviour
from vramfit.engines.vllm import releases
from vramfit.engines.vllm.releases import Release
from vramfit.version import parse_version

with (FIXTURES / "release-changes.tsv").open() as file:
    ROWS = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
BEHAVIOURS = {name: row for name, row in vars(Release).items() if isinstance(row, Behaviour)}


def figures(row):
    try:
        verdict = check(
            row["model"],
            row["args"],
            row["gpu"],
            vllm=row["release"],
            env=json.loads(row["env"] or "{}"),
        )
    except InputError:
        return {"accepted": False}
    if not (cache := verdict.kv_cache):
        return {"accepted": False}
    last = verdict.ranks[-1]
    return {
        "accepted": True,
        **vars(verdict.settings),
        "need": cache.needed_bytes,
        "weights": weights(verdict),
        "last_weights": last.weights_bytes,
        **{one.name: item(verdict, one.name) for one in last.items},
        **{f"{one.name}_peak": one.peak_bytes for one in last.phases},
        **{f"{one.name}_limit": one.limit_bytes for one in last.phases},
        "pool": cache.available_bytes,
        "low_pool": cache.available_low_bytes,
        "concurrency": cache.max_concurrency,
    }


def figures_before(row):
    version = parse_version(row["release"])
    earlier = Release(parse_version(f"0.{version.minor - 1}"))
    releases.release_of.cache_clear()  # what is computed is cached by the release's identity
    setattr(releases.release_of(version), row["behaviour"], getattr(earlier, row["behaviour"]))
    try:
        return figures(row)
    finally:
        releases.release_of.cache_clear()


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['behaviour']}-{row['release']}")
def test_change(row, in_models, tmp_path):
    (tmp_path / "off.yaml").write_text("enable-chunked-prefill: false")
    row = row | {"args": row["args"].replace("off.yaml", str(tmp_path / "off.yaml"))}
    before, after = (found.get(row["figure"], 0) for found in (figures_before(row), figures(row)))
    moves = {"rises": operator.lt, "falls": operator.gt}.get(row["moves"])
    assert moves(before, after) if moves else before != after == row["moves"]


def test_every_change_has_a_row_and_a_meaning():
    changes = {(name, str(first)) for name, one in BEHAVIOURS.items() for first in one.changes}
    assert changes == {(row["behaviour"], row["release"]) for row in ROWS}
    assert all(":" in one.source and one.meaning.endswith(".") for one in BEHAVIOURS.values())
