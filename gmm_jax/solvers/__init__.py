"""The solvers: one file an algorithm, each a pytree with `init` and `step`."""

from typing import Any, cast

import jax

from gmm_jax.core.pytree import pytree, static
from gmm_jax.solvers.anderson import Anderson
from gmm_jax.solvers.base import Solver
from gmm_jax.solvers.ecg import ECG
from gmm_jax.solvers.em import EM
from gmm_jax.solvers.gradient import Optax, adam
from gmm_jax.solvers.lbfgs import LBFGS
from gmm_jax.solvers.overrelaxed import OverRelaxed
from gmm_jax.solvers.qn2 import QN2
from gmm_jax.solvers.riemannian import RiemannianLBFGS
from gmm_jax.solvers.squarem import Squarem
from gmm_jax.solvers.stepwise import StepwiseEM

__all__ = [
    "ECG", "EM", "LBFGS", "QN2", "SOLVERS", "Anderson", "Optax", "OverRelaxed", "RiemannianLBFGS",
    "Solver", "Squarem", "StepwiseEM", "adam", "name_of", "resolve",
]  # fmt: skip

_BUILT_IN: list[Any] = [
    EM(), adam(), LBFGS(), QN2(), Squarem(), Anderson(), OverRelaxed(), ECG(), RiemannianLBFGS(),
    StepwiseEM(),
]  # fmt: skip
SOLVERS: dict[str, Solver] = {s.name: s for s in _BUILT_IN} | {"minibatch": adam(batch_size=256)}
DEFAULT = "qn2"


class _Identity:
    """Compares by identity, so that any object can be static."""

    def __init__(self, solver: Any) -> None:
        self.solver = solver


@pytree
class _Opaque:
    """A solver that is not a pytree of numbers, carried as a constant of the program."""

    held: _Identity = static(None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.held.solver, name)


def resolve(solver: Any) -> Solver:
    """A solver from its name, an optax optimiser, or any object with `init` and `step`."""
    if isinstance(solver, str):
        if solver.lower() not in SOLVERS:
            raise ValueError(f"unknown solver {solver!r}: choose from {', '.join(SOLVERS)}")
        return SOLVERS[solver.lower()]
    if isinstance(solver, type):
        raise ValueError(f"solver {solver.__name__} is a class: pass {solver.__name__}()")
    if isinstance(solver, Solver):
        leaves = jax.tree.leaves(solver)
        numeric = all(isinstance(a, int | float) or hasattr(a, "dtype") for a in leaves)
        return solver if numeric else cast(Solver, _Opaque(_Identity(solver)))
    if hasattr(solver, "update") or callable(solver):
        return Optax(solver)
    raise ValueError(f"{solver!r} is not a solver: it needs init and step, or init and update")


def is_built_in(solver: Any) -> bool:
    return type(solver) in map(type, _BUILT_IN)


def name_of(solver: Any) -> str:
    """What reports call a solver, given in any form that `resolve` takes."""
    if isinstance(solver, str):
        return solver.lower()
    named = solver if isinstance(solver, Solver) else resolve(solver)
    return str(getattr(named, "name", type(named).__name__))
