"""The rule that decides between two solvers from one start."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from gmm_jax.fitting.result import Trace

type Runs = Float[np.ndarray, " runs"]


class Record(NamedTuple):
    """One solver's runs. ``height`` is the final objective, or −∞ if the run is not sound."""

    height: Runs
    trace: Trace

    def passes_to(self, target: Runs) -> Runs:
        """The passes that each run took to reach its target, or ∞ if it did not."""
        passes, objective, _ = self.trace
        first = np.where(objective >= target[:, None], passes, np.inf).min(1)
        # A line search's best point can be a trial, which the trace does not follow.
        first = np.minimum(first, np.nan_to_num(passes).max(1))
        return np.where(np.isfinite(self.height) & (self.height >= target), first, np.inf)


class Duel(NamedTuple):
    """Start by start: +1 where the first solver won that part, −1 where it lost, else 0.

    ``gain`` is its lead in the objective, NaN unless both runs are sound. ``speedup`` is the
    other's passes over its own, NaN unless they ended level.
    """

    higher: Runs
    faster: Runs
    gain: Runs
    speedup: Runs


def duel(a: Record, b: Record, margin: float) -> Duel:
    """Who ends higher by over ``margin``, and failing that, who came within it in fewer passes."""
    target = np.maximum(a.height, b.height) - margin
    higher = 1 * (b.height < target) - 1 * (a.height < target)
    both = np.isfinite(a.height) & np.isfinite(b.height)
    with np.errstate(invalid="ignore"):
        gain = np.where(both, a.height - b.height, np.nan)
        # The floor keeps the ratio finite for a start that is at the target already.
        ratio = np.maximum(b.passes_to(target), 0.1) / np.maximum(a.passes_to(target), 0.1)
    speedup = np.where(both & (higher == 0), ratio, np.nan)
    return Duel(higher, 1 * (speedup > 1) - 1 * (speedup < 1), gain, speedup)
