"""Performance profiles across problems (Dolan and Moré 2002)."""

__lazy_modules__ = ["pandas"]

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from gmm_jax.comparison.study import Study
from gmm_jax.data import limits


def performance_profile(
    studies: Study | Iterable[Study] | Mapping[Any, Study], cost: str = "passes"
) -> pd.DataFrame:
    """For each ratio, the share of starts from which each solver reached the target within that
    many times the least ``cost``, "passes" or "seconds". Every study counts equally."""
    if cost not in ("passes", "seconds"):
        raise ValueError(f"cost must be passes or seconds, not {cost!r}")
    studies = studies.values() if isinstance(studies, Mapping) else studies
    studies = list(studies) if isinstance(studies, Iterable) else [studies]
    for study in studies:
        limits.instance("each study", study, Study)
    if not studies or any(set(study.solvers) != set(studies[0].solvers) for study in studies):
        raise ValueError("a profile needs one or more studies, all of the same solvers")
    names, ratios = studies[0].solvers, []
    for study in studies:
        spent = study.runs.pivot(index="seed", columns="solver", values=f"{cost}_to_target")[names]
        least = spent.min(axis=1)
        ratio = spent.div(least, axis=0).mask(spent.eq(least, axis=0), 1)
        ratios.append(ratio.fillna(np.inf).to_numpy())
    steps = np.unique(np.concatenate([[1.0], *(r[np.isfinite(r)] for r in ratios)]))
    shares = [
        [np.searchsorted(np.sort(column), steps, side="right") / len(column) for column in r.T]
        for r in ratios
    ]
    return pd.DataFrame(np.mean(shares, 0).T, pd.Index(steps, name="ratio"), names)
