"""Any optax optimiser, on the same objective as EM."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gmm_jax.core.chart import Vector
from gmm_jax.core.estep import Stats
from gmm_jax.core.model import Model, Scalar
from gmm_jax.core.params import Params
from gmm_jax.core.pytree import pytree, static

type State = tuple[Vector, Any]
UNTUNED_RATE = 0.05


@pytree
class Optax:
    """Descend the negated objective with ``optimiser``, in whitened log-Cholesky coordinates.

    ``optimiser`` is a finished one, such as ``optax.sgd(0.1)``, or a function of the learning
    rate, such as ``optax.sgd``. With a function the rate is data: a new one compiles nothing, and
    `compare` tunes it if it is None. With ``batch_size``, gradients come from minibatches.
    """

    optimiser: Any = static(None)
    learning_rate: Any = None
    batch_size: int | None = static(None)

    @property
    def tunable(self) -> bool:
        return callable(self.optimiser) and self.learning_rate is None

    @property
    def name(self) -> str:
        name = getattr(self.optimiser, "__name__", "optax").replace("<lambda>", "optax")
        return name.strip("_") + ("-minibatch" if self.batch_size else "")

    def _transform(self) -> Any:
        import optax

        rate = UNTUNED_RATE if self.learning_rate is None else self.learning_rate
        built = self.optimiser(rate) if callable(self.optimiser) else self.optimiser
        if not hasattr(built, "init"):
            raise ValueError(
                "a function as solver must turn a learning rate into an optimiser, as optax.sgd "
                "does. Give a schedule to an optimiser: optax.adam(schedule)."
            )
        return optax.with_extra_args_support(built)

    def _begin(self, vector: Vector) -> State:
        return vector, jax.tree.map(_as_plain, self._transform().init(vector))

    def _update(
        self, state: State, loss: Scalar, slope: Vector, loss_at: Callable[..., Scalar]
    ) -> State:
        vector, inner = state
        transform = self._transform()
        inner = jax.tree.map(_as_typed, inner, jax.eval_shape(transform.init, vector))
        extras = {"value": loss, "grad": slope, "value_fn": loss_at}
        # Some optimisers, such as `sam`, take extra arguments but not just any.
        taken = inspect.signature(transform.update).parameters
        if not any(one.kind is one.VAR_KEYWORD for one in taken.values()):
            extras = {name: extra for name, extra in extras.items() if name in taken}
        change, inner = transform.update(slope, inner, vector, **extras)
        return vector + change, jax.tree.map(_as_plain, inner)

    def init(self, model: Model, params: Params) -> State:
        return self._begin(model.origin)

    def step(self, model: Model, state: State, stats: Stats) -> tuple[State, Params]:
        loss, slope = -model.objective(stats), -model.gradient(state[0], stats)
        state = self._update(state, loss, slope, _loss_function(model))
        return state, model.params_at(state[0])

    def needs_data(self) -> bool:
        """Whether the optimiser calls ``value_fn``, found by tracing one update."""
        calls: list[None] = []

        def spy(vector: Vector) -> Scalar:
            calls.append(None)
            return vector.sum()

        def update(v: Vector) -> State:
            return self._update(self._begin(v), v[0], v, spy)

        _, inner = jax.eval_shape(update, jax.ShapeDtypeStruct((2,), jnp.result_type(float)))
        if calls and not _searches(inner):
            raise ValueError(
                "this optimiser calls value_fn but keeps no num_linesearch_steps in its state, "
                "so its passes cannot be counted; write it as a solver with init and step"
            )
        return bool(calls)

    def cost(self, state: State) -> Any:
        """A line search's last evaluation is the next step's first, so it is counted once."""
        return jnp.maximum(sum(_searches(state[1])), 1)


def _is_key(leaf: Any) -> bool:
    return jnp.issubdtype(getattr(leaf, "dtype", float), jax.dtypes.prng_key)


def _as_plain(leaf: Any) -> Any:
    """The driver keeps state in NumPy, which cannot hold a typed random key."""
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf


def _as_typed(leaf: Any, like: Any) -> Any:
    return jax.random.wrap_key_data(leaf) if _is_key(like) else leaf


def _searches(inner: Any) -> list[Any]:
    import optax

    return [count for _, count in optax.tree.get_all_with_path(inner, "num_linesearch_steps")]


def _loss_function(model: Model) -> Callable[[Vector], Scalar]:
    def evaluate(vector: Vector) -> Stats:
        assert model.evaluate is not None
        return model.evaluate(model.params_at(vector))

    @jax.custom_jvp
    def loss(vector: Vector) -> Scalar:
        return -model.objective(evaluate(vector))

    @loss.defjvp
    def _(primals: tuple[Vector], tangents: tuple[Vector]) -> tuple[Scalar, Scalar]:
        stats = evaluate(*primals)
        return -model.objective(stats), -(model.gradient(*primals, stats) * tangents[0]).sum()

    return loss


def _adam(rate: Any) -> Any:
    # Checkpoints know this solver by its bytecode, which even moving the import would change.
    import optax

    return optax.adam(rate)


def _decaying_adam(rate: Any) -> Any:
    # At a constant rate, minibatch noise would keep it from settling.
    return _adam(lambda step: rate / jnp.sqrt(1 + step / 100))


def adam(learning_rate: float | None = None, batch_size: int | None = None) -> Optax:
    """Adam, with a decaying rate if it is on minibatches."""
    return Optax(_decaying_adam if batch_size else _adam, learning_rate, batch_size)
