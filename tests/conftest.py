import gc
import os

import pytest

# Several processes share a GPU here, and JAX would give the first most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Optimising machine code would take half of the suite's time, on programs that run for an instant.
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
# Tracing makes many objects and little garbage.
gc.set_threshold(200_000)

import jax  # noqa: E402


@pytest.fixture(scope="module")
def optimised():
    """The machine code that users run: for tests of the kernels, of races, and of long runs."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "0")
        yield
    jax.config.update("jax_disable_most_optimizations", before)
    jax.clear_caches()


@pytest.fixture
def on_the_cpu():
    """For a test of what only the CPU does."""
    with jax.default_device("cpu"):
        yield


def pytest_collection_modifyitems(items):
    """`optimised` drops every compiled program, so its tests go after those that share them."""
    items.sort(key=lambda item: "optimised" in item.fixturenames)
