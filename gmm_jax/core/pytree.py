"""Frozen dataclasses that JAX treats as pytrees."""

from dataclasses import dataclass, field
from typing import Any, dataclass_transform

import jax
from jaxtyping import Array, Bool


@dataclass_transform(frozen_default=True)
def pytree[T](cls: type[T]) -> type[T]:
    """Make ``cls`` a frozen dataclass whose fields are pytree children, unless `static`."""
    return jax.tree_util.register_dataclass(dataclass(frozen=True)(cls))


def static(default: Any) -> Any:
    """A field that is part of the compiled program: a new value compiles again."""
    return field(default=default, metadata={"static": True})


def choose[T](condition: Bool[Array, ""], yes: T, no: T) -> T:
    """``yes if condition else no``, leaf by leaf."""
    return jax.tree.map(lambda a, b: a if a is b else jax.numpy.where(condition, a, b), yes, no)
