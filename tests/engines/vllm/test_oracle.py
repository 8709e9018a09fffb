"""Each case against what vLLM's own code computed for it, with no tolerance in the arithmetic."""

import tomllib

import pytest
from accuracy import against_vllm
from launches import FIXTURES, load

CASES = {case["id"]: case for case in load("arithmetic")}
KNOWN = tomllib.loads((FIXTURES / "launches" / "known-misses.toml").read_text())["miss"]
EXPECTED = {name: [miss["kind"]] for miss in KNOWN for name in miss["ids"]}


@pytest.mark.parametrize("name", CASES)
def test_case(name):
    """A known miss that is no longer one fails too, so that the list only shrinks."""
    wrong = [kind for kind, is_wrong in against_vllm(CASES[name]).items() if is_wrong]
    assert wrong == EXPECTED.get(name, []), CASES[name]["oracle"]


def test_each_known_miss_is_a_case_and_each_refusal_has_its_message():
    assert EXPECTED.keys() <= CASES.keys()
    assert all(isinstance(case["oracle"].get("refused", ""), str) for case in CASES.values())
