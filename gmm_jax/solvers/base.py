"""What a solver is."""

from typing import Any, Protocol, runtime_checkable

from gmm_jax.core.estep import Stats
from gmm_jax.core.model import Model
from gmm_jax.core.params import Params


@runtime_checkable
class Solver(Protocol):
    """One step is one pass, and the driver makes it: a solver is handed the statistics of the
    point that it asked for, and returns its state and the next point. State is arrays only.

    Optional members:

    - ``name``: how reports call it.
    - ``incumbent(state)``: the objective at its last accepted point, if it makes trial steps.
      The trace then follows that.
    - ``follows_em = True``: it steers by M steps alone. It can then do variational Bayes, and is
      quick enough to start for the short trials of a search.
    - ``bounded = True``: record EM's lower bound in the trace.
    - ``batch_size``: receive statistics of that many random rows, scaled up to all rows.
    - ``needs_data()`` and ``cost(state)``: it calls ``model.evaluate`` itself, and its last
      step made that many passes.
    - ``tunable = True``: `compare` tunes its ``learning_rate`` field.
    """

    def init(self, model: Model, params: Params) -> Any: ...

    def step(self, model: Model, state: Any, stats: Stats) -> tuple[Any, Params]: ...
