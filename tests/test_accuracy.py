import statistics

import accuracy
import pytest
from calibrate import Fit
from launches import FIXTURES, REAL, load


@pytest.mark.parametrize("gather", [accuracy.gather, accuracy.left_out])
def test_real_launches(gather):
    figures = gather(load(*REAL))
    most_shares = {
        "unanswered": 0,
        "crashes that got `fits`": 0,
        "starts that got `fails`": 0,
        "false refusals": 0,
        "wrong needs": 0,
        "wrong outcomes": 0.04,
        "wrong phases": 0.12,
        "tight": 0.125,
        "pools outside the range": 0.05,
    }
    shares = {name: statistics.mean(figures[name]) for name in most_shares}
    assert {name: share for name, share in shares.items() if share > most_shares[name]} == {}
    assert accuracy.p90(figures["weights, %"]) <= 0.8
    assert statistics.median(figures["KV pool, GiB"]) <= 0.09
    assert accuracy.p90(figures["KV pool, GiB"]) <= 0.5
    assert statistics.median(figures["concurrency, %"]) <= 0.4
    assert statistics.median(figures["width of its range, GiB"]) <= 1.0


def test_the_shipped_constants_and_ranges_are_the_fitted_ones():
    fit = Fit()
    rows = fit.rows_with(fit.converge(), fit.scatter_mib())
    for name, row in rows.items():
        shipped = fit.rows[name]
        for key in ("value", "below", "above"):
            assert row.get(key, 0) == pytest.approx(shipped.get(key, 0), rel=0.02), name


def test_the_docs_state_the_current_table(capsys):
    accuracy.main()
    assert capsys.readouterr().out in (FIXTURES.parent / "docs" / "accuracy.md").read_text()
