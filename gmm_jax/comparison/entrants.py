"""The solvers of a comparison, each under a name of its own."""

import re
from collections.abc import Mapping, Set
from typing import Any

from gmm_jax import solvers
from gmm_jax.data.output import printable


def named(given: Any) -> dict[str, Any]:
    """From one solver, a list or {name: solver}. A repeated name gets a suffix: em, em-2."""
    if isinstance(given, Mapping):
        pairs = [(printable(name), solver) for name, solver in given.items()]
    else:
        # An optax optimiser is itself a tuple.
        given = sorted(given, key=solvers.name_of) if isinstance(given, Set) else given
        several = isinstance(given, list | tuple) and not hasattr(given, "update")
        pairs = [(printable(solvers.name_of(s)), s) for s in (given if several else [given])]
    if not pairs:
        raise ValueError(f"solvers is empty: choose from {', '.join(solvers.SOLVERS)}")
    entrants: dict[str, Any] = {}
    for name, solver in pairs:
        free, count = name, 1
        while free in entrants:
            free = f"{name}-{(count := count + 1)}"
        entrants[free] = solvers.resolve(solver)
    return entrants


def describe(solver: Any) -> str:
    """A solver's class and settings, the same in every process."""
    return re.sub(r" at 0x[0-9a-f]+", "", repr(solver))
