"""Exact paired tests between every two solvers."""

__lazy_modules__ = ["pandas", "scipy.stats"]

from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binom, binomtest, quantile_test

from gmm_jax.comparison.duel import Duel, Record, duel

# The chance, over all pairs and both parts, of calling any difference real when none is.
ALPHA = 0.05
COLUMNS = [
    "a", "b", "winner", "decided_by", "by",
    "higher", "level", "lower", "p_height", "share", "share_low", "share_high",
    "gain", "gain_low", "gain_high",
    "faster", "as_fast", "slower", "p_passes", "speedup", "speedup_low", "speedup_high",
    "a_failed", "b_failed", "both_failed",
]  # fmt: skip


def count_tests(solvers: int) -> int:
    """Two parts for each pair. Bonferroni's correction shares `ALPHA` among them."""
    return max(solvers * (solvers - 1), 1)


def pair_table(records: dict[str, Record], margin: float) -> pd.DataFrame:
    """A row for each pair, from the side of ``a``. The p-values and intervals are corrected."""
    tests = count_tests(len(records))
    failed = {name: ~np.isfinite(record.height) for name, record in records.items()}
    rows = [
        _judge(a, b, duel(records[a], records[b], margin), tests)
        + np.bincount(failed[a] + 2 * failed[b], minlength=4)[1:].tolist()
        for a, b in combinations(records, 2)
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def _judge(a: str, b: str, result: Duel, tests: int) -> list[Any]:
    confidence, level = 1 - ALPHA / tests, np.isfinite(result.speedup)
    higher, tied, lower = (int((result.higher == side).sum()) for side in (1, 0, -1))
    faster, as_fast, slower = (int((result.faster[level] == side).sum()) for side in (1, 0, -1))
    p_height = p_passes = 1.0
    share = [np.nan] * 3
    if higher + lower:
        test = binomtest(higher, higher + lower)
        p_height = min(test.pvalue * tests, 1)
        share = [test.statistic, *test.proportion_ci(confidence)]
    if faster + slower:
        p_passes = min(binomtest(faster, faster + slower).pvalue * tests, 1)

    speedup = np.exp(_median(np.log(result.speedup), confidence))
    outcome: list[Any] = [None, None, np.nan]
    if p_height <= ALPHA:
        side = np.sign(higher - lower)
        leads = side * result.gain[(result.higher == side) & np.isfinite(result.gain)]
        outcome = [a if side > 0 else b, "height", np.median(leads) if len(leads) else np.nan]
    elif p_passes <= ALPHA:
        side = np.sign(faster - slower)
        ahead, behind = (higher, lower)[::side]
        # Speed where they are level cannot make up for tending to end lower elsewhere.
        fair = (
            abs(faster - slower) > behind - ahead and binom.cdf(ahead, ahead + behind, 0.5) > ALPHA
        )
        ratio = speedup[0] ** side
        outcome = [a if side > 0 else b, "passes", ratio] if fair else [None, "split", ratio]
    gain = _median(result.gain[result.higher != 0], confidence)
    height = [higher, tied, lower, p_height, *share, *gain]
    return [a, b, *outcome, *height, faster, as_fast, slower, p_passes, *speedup]


def _median(values: np.ndarray, confidence: float) -> list[float]:
    """The median and its exact interval, whose ends are NaN if there are too few values."""
    if not len(values := values[np.isfinite(values)]):
        return [np.nan] * 3
    return [np.median(values), *quantile_test(values).confidence_interval(confidence)]
