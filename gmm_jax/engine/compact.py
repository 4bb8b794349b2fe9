"""Compile one run of a small CPU program as one native function.

XLA's CPU runtime launches each operation by itself, which on a small mixture costs more than the
arithmetic. XLA compiles its own tiniest loops whole, and marks them for it. A run gets that mark.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata

from gmm_jax.engine.bundle import Bundle
from gmm_jax.engine.runtime import pick

# The operations that need nothing from the runtime. A run with any other is left unmarked.
SELF_CONTAINED = frozenset(
    """
    abs add add_any and argmax argmin atan2 broadcast_in_dim clamp closed_call concatenate cond
    convert_element_type copy cos custom_jvp_call custom_vmap_call digamma div dot_general
    dynamic_slice dynamic_update_slice eq exp expm1 floor gather ge gt integer_pow iota is_finite
    jit le lgamma log log1p logistic lt max min mul ne neg not optimization_barrier or pad
    platform_index pow random_bits random_fold_in random_seed random_split random_unwrap random_wrap
    reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum rem reshape rev round rsqrt
    scan select_n sign sin slice split sqrt square squeeze stack stop_gradient sub tanh transpose
    unstack while
    """.split()  # noqa: SIM905
)


def operations(jaxpr: Any) -> Iterator[str]:
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        # XLA turns a scatter to one place into a slice.
        lone = name.startswith("scatter") and equation.invars[1].aval.ndim == 1
        yield "dynamic_update_slice" if lone else name
        for inner in jax.tree.leaves(equation.params):
            if hasattr(inner, "eqns"):
                yield from operations(inner)


def opened(runs: Bundle) -> Any:
    """`Bundle.open`, with the places hidden from XLA. It compiles each distinct operation apart,
    and slices of one length are then one operation."""

    def cut(matrix: Any, begin: int, end: int) -> Any:
        at = lax.optimization_barrier(begin)
        part = lax.dynamic_slice_in_dim(matrix, at, end - begin, 1, allow_negative_indices=False)
        return lax.optimization_barrier(part)

    return runs.open(cut)


def run_by_run[T](function: Callable[..., T], runs: Any, *shared: Any) -> T:
    """``function(runs, *shared)``, one run at a time.

    The loop over runs stays outside the mark, which XLA ignores around large arrays.
    """

    @jax.jit
    def one(run: Any, *shared: Any) -> Any:
        return pick(function(pick(run, None), *shared), 0)

    def marked(run: Any) -> Any:
        if not SELF_CONTAINED.issuperset(operations(one.trace(run, *shared).jaxpr)):
            return one(run, *shared)
        return set_xla_metadata(one(run, *shared), xla_cpu_small_call="true", inlineable="false")

    return lax.map(marked, runs)
