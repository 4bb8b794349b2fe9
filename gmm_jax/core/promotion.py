"""JAX's usual rules for broadcasting and mixing dtypes, whatever the caller has set."""

from collections.abc import Generator
from contextlib import contextmanager

import jax


@contextmanager
def usual_promotion() -> Generator[None]:
    """Derivative and batching rules are traced after their caller returns, so each needs it too."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield
