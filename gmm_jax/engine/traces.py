"""Keep traced programs beside JAX's compilation cache.

JAX finds machine code there by the traced program, and tracing takes longer than a small fit.
"""

import functools
import hashlib
import io
import pickle
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax

from gmm_jax.data.output import atomic

# Code from elsewhere is a user's, here and in checkpoints. No kept trace may rest on it, since a
# change to it would go unnoticed.
PACKAGES = ("gmm_jax", "jax", "jaxlib", "numpy", "optax")


def folder() -> Path | None:
    """None unless JAX has a compilation cache on this machine."""
    settings = jax.config.values
    cache = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    return Path(cache, "gmm-jax-traces") if cache and Path(cache).is_dir() else None


def _installed() -> list[tuple[int, int]]:
    """What changes when a package is installed again, or when one of our files is edited."""
    specs: list[Any] = [*map(find_spec, PACKAGES)]
    files = [Path(spec.origin) for spec in specs] + sorted(Path(__file__).parents[1].rglob("*.py"))
    return [(stat.st_ctime_ns, stat.st_size) for stat in map(Path.stat, files)]


# Taken on import: what is on disk later may no longer be the code that runs.
INSTALLED = _installed()


class _Describer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if str(getattr(value, "__module__", "builtins")).split(".")[0] in (*PACKAGES, "builtins"):
            return NotImplemented
        raise pickle.PicklingError


def _name(*facts: Any) -> str | None:
    """None if a user's code is among the ``facts``, or something that cannot be described."""
    describer = _Describer(text := io.BytesIO())
    # Equal values then give equal bytes, whether or not they are one object.
    describer.fast = True
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        describer.dump((*facts, INSTALLED, repr(jax.config.values)))
        return hashlib.sha256(text.getvalue()).hexdigest()
    return None


def _traced(function: Callable[..., Any], structure: Any, leaves: list[Any]) -> bytes:
    """The program on the leaves, and the structure of its answer."""
    answers = []

    def flat(*leaves: Any) -> list[Any]:
        found, answer = jax.tree.flatten(function(*structure.unflatten(leaves)))
        answers.append(answer)
        return found

    program = jax.export.export(jax.jit(flat), platforms=["cpu"])(*leaves).serialize()
    return pickle.dumps((program, *answers))


def kept[T](function: Callable[..., T], static: int, key: str, where: Path) -> Callable[..., T]:
    """``function`` for `jax.jit` on the CPU, traced only if no earlier process has done so.

    The first ``static`` arguments are constants. ``key`` tells it from others of its name.
    """

    def recalled(*args: Any) -> T:
        constants, (leaves, structure) = args[:static], jax.tree.flatten(args[static:])
        types = [(a.shape, a.dtype.name, a.weak_type) for a in map(jax.typeof, leaves)]
        name = _name(function.__module__, function.__name__, key, constants, structure, types)
        if name is None:
            return function(*args)
        saved = None
        with suppress(OSError, zlib.error):
            # Its checksum also shows whether the file is whole.
            saved = zlib.decompress((where / name).read_bytes())
        if saved is None:
            saved = _traced(functools.partial(function, *constants), structure, leaves)
            with suppress(OSError, ValueError), atomic(where / name) as file:
                file.write_bytes(zlib.compress(saved))
        # A fresh trace goes the same way, or JAX would not know its machine code next time.
        program, answer = pickle.loads(saved)
        return answer.unflatten(jax.export.deserialize(program).call(*leaves))

    recalled.__name__ = function.__name__
    return recalled
