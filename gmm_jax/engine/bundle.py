"""A pytree of runs as one matrix for each dtype, so that moving runs takes few copies."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Int, Shaped

from gmm_jax.core.pytree import pytree, static
from gmm_jax.data.sources import aligned


def _columns(matrix: Any, begin: int, end: int) -> Any:
    return matrix[:, begin:end]


@pytree
class Bundle:
    """``places`` gives each leaf's matrix, its first and last columns there, and its shape."""

    matrices: dict[int, Shaped[Any, "runs numbers"]]
    structure: Any = static(None)
    places: tuple[tuple[int, int, int, tuple[int, ...]], ...] = static(())

    @classmethod
    def of(cls, tree: Any, xp: Any = np) -> "Bundle":
        leaves, structure = jax.tree.flatten(tree)
        columns: dict[int, list[Any]] = {}
        ends: dict[int, int] = {}
        places = []
        for leaf in map(xp.asarray, leaves):
            kind, shape = leaf.dtype.num, leaf.shape[1:]
            begin = ends.get(kind, 0)
            ends[kind] = end = begin + math.prod(shape)
            places.append((kind, begin, end, shape))
            columns.setdefault(kind, []).append(leaf.reshape(len(leaf), end - begin))
        matrices = {kind: xp.concatenate(some, 1) for kind, some in columns.items()}
        return cls(matrices, structure, tuple(places))

    def take(self, runs: Int[np.ndarray, " taken"]) -> "Bundle":
        matrices = {
            kind: matrix.take(runs, 0, aligned((len(runs), matrix.shape[1]), matrix.dtype), "clip")
            for kind, matrix in self.matrices.items()
        }
        return Bundle(matrices, self.structure, self.places)

    def open(self, cut: Callable[[Any, int, int], Any] = _columns) -> Any:
        """The pytree. Its leaves are views, if the matrices are NumPy's."""
        return self.structure.unflatten(
            cut(matrix := self.matrices[kind], begin, end).reshape(len(matrix), *shape)
            for kind, begin, end, shape in self.places
        )


def bundled(runs: Any) -> Bundle:
    return runs if isinstance(runs, Bundle) else Bundle.of(runs)


def opened(runs: Any) -> Any:
    return runs.open() if isinstance(runs, Bundle) else runs
