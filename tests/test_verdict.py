"""The paired verdict, on made-up runs whose right answer is known."""

from math import comb

import numpy as np
import pytest

from gmm_jax.comparison.duel import Record
from gmm_jax.comparison.pairs import pair_table
from gmm_jax.comparison.verdict import decide
from gmm_jax.fitting.result import Trace

MARGIN = 1e-4


def runs(heights, passes=10, count=32):
    """Runs that jump from far below to their height after ``passes``."""
    heights, passes = (np.broadcast_to(np.asarray(a, float), count) for a in (heights, passes))
    steps, values = np.c_[0 * passes, passes], np.c_[np.full(count, -99.0), heights]
    return Record(heights, Trace(steps, values, np.nan * steps))


def judge(**records):
    pairs = pair_table(records, MARGIN)
    return decide(list(records), pairs), pairs


def test_a_solver_ties_with_a_copy_of_itself():
    rng = np.random.default_rng(0)
    record = runs(rng.normal(size=32), rng.integers(1, 99, 32))
    verdict, pairs = judge(a=record, b=record)
    assert (verdict.winner, verdict.leaders) == (None, ("a", "b"))
    assert "no real difference" in str(verdict)
    assert pairs.loc[0, ["higher", "level", "lower", "as_fast"]].tolist() == [0, 32, 0, 32]


def test_ending_higher_beats_being_faster():
    verdict, pairs = judge(quick=runs(0, 5), high=runs(0.02, 500))
    assert (verdict.winner, pairs.loc[0, "decided_by"]) == ("high", "height")
    assert "from 32 of 32 starts" in str(verdict) and "0.02 a row" in str(verdict)


def test_within_the_margin_fewer_passes_win():
    verdict, pairs = judge(high=runs(0.9 * MARGIN, 30), quick=runs(0, 10))
    assert verdict.winner == "quick" and "3.0× fewer passes" in str(verdict)
    assert pairs.loc[0, "speedup"] == pytest.approx(1 / 3)


def test_passes_spent_after_reaching_the_margin_do_not_count():
    steps = np.tile([0.0, 5, 900], (32, 1))
    values = np.tile([-1, -MARGIN / 2, 0], (32, 1))
    lingering = Record(np.zeros(32), Trace(steps, values, np.nan * steps))
    assert judge(lingering=lingering, other=runs(0, 10))[0].winner == "lingering"


def test_an_unsound_run_loses_and_two_of_them_tie():
    verdict, pairs = judge(a=runs(-np.inf, 1), b=runs([-5] * 20 + [-np.inf] * 12))
    assert verdict.winner == "b" and "where a failed" in str(verdict)
    assert pairs.loc[0, ["higher", "level", "lower", "faster"]].tolist() == [0, 12, 20, 0]


@pytest.mark.parametrize(("higher", "level", "lower"), [(9, 7, 16), (4, 14, 14)])
def test_speed_on_ties_does_not_outweigh_tending_to_end_lower(higher, level, lower):
    a = runs([0] * level + [1] * higher + [-1] * lower, 1)
    verdict, pairs = judge(b=runs(0, 50), a=a)
    assert f"a matched b in 50.0× fewer passes, but it ended lower from {lower} of" in str(verdict)
    assert pairs.loc[0, "p_passes"] < 0.05 < pairs.loc[0, "p_height"]
    assert verdict.winner is None


def test_p_values_and_intervals_are_exact_and_corrected_for_six_tests():
    a = runs(np.r_[np.arange(1, 25), -np.arange(1, 7), 0, 0])
    pair = judge(a=a, b=runs(0), c=runs(0))[1].iloc[0]

    def at_least(wins, p):
        return sum(comb(30, i) * p**i * (1 - p) ** (30 - i) for i in range(wins, 31))

    assert pair["p_height"] == pytest.approx(6 * 2 * at_least(24, 0.5))
    assert at_least(24, pair["share_low"]) == pytest.approx(0.05 / 12)
    assert 1 - at_least(25, pair["share_high"]) == pytest.approx(0.05 / 12)
    # P(Binomial(30, ½) ≤ 7) = 0.0026 ≤ 0.05 ÷ 12 < P(≤ 8): the 8th least to the 8th greatest.
    assert pair[["gain_low", "gain", "gain_high"]].tolist() == [2, 9.5, 17]


def test_a_winner_must_beat_every_other_solver():
    verdict, _ = judge(a=runs(1), b=runs(1), c=runs(0))
    assert (verdict.winner, verdict.leaders) == (None, ("a", "b"))
    assert "no real difference between a and b, but a ended higher than c" in str(verdict)


@pytest.mark.parametrize(("count", "winner"), [(6, None), (7, "a")])
def test_too_few_starts_are_not_called_a_tie(count, winner):
    verdict, _ = judge(a=runs(1, count=count), b=runs(0, count=count))
    assert verdict.winner == winner
    assert ("needs at least 7" in str(verdict)) == (winner is None)


def test_false_wins_among_equal_noisy_solvers_stay_within_the_stated_rate():
    rng, trials, false = np.random.default_rng(0), 250, 0
    for _ in range(trials):
        # Two optima, so that about half the starts end level and both parts are put to the test.
        start = rng.normal(size=32)
        noisy = {n: runs(start + rng.integers(2, size=32), rng.integers(1, 999, 32)) for n in "abc"}
        verdict, pairs = judge(**noisy)
        false += pairs["winner"].notna().any()
    assert 0 < false <= verdict.alpha * trials


def test_wins_by_a_rivals_failure_are_told_apart_from_leads():
    verdict, pairs = judge(a=runs(0.5), b=runs([-np.inf] * 9 + [0] + [0.5] * 22))
    assert "10 of 32 starts (9 where b failed, and 1 by 0.5 a row;" in str(verdict)
    assert pairs.loc[0, ["a_failed", "b_failed", "both_failed"]].tolist() == [0, 9, 0]


def test_starts_from_which_all_failed_are_no_evidence_of_a_tie():
    few = runs([0] + [-np.inf] * 31)
    assert "Too few sound fits" in str(judge(a=few, b=few)[0])
