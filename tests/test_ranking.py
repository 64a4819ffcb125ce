"""The benchmark of methods calls one method ahead of another only if their intervals do not overlap."""

import pytest

from benchmarks.methods import ranking


def runs(*successes):
    return [{"tasks": {"a": success - 0.1, "b": success + 0.1}, "minutes": 2.0} for success in successes]


def test_a_method_is_ahead_only_of_those_whose_intervals_lie_below_its_own():
    table = ranking({"low": runs(0.2, 0.21, 0.22), "wild": runs(0.3, 0.6, 0.9), "high": runs(0.8, 0.81, 0.82)})
    assert list(table) == ["high", "wild", "low"]
    assert [row["ahead_of"] for row in table.values()] == [["low"], [], []]
    assert table["high"]["seeds"] == [80, 81, 82]
    assert table["high"]["interval"] == pytest.approx([81 - 4.303 / 3**0.5, 81 + 4.303 / 3**0.5], abs=0.05)


def test_one_seed_supports_no_difference():
    table = ranking({"low": runs(0.1), "high": runs(0.9)})
    assert (table["high"]["interval"], table["high"]["ahead_of"]) == ([None, None], [])
