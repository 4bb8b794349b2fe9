import os

import pytest

# Several processes share a GPU here, and JAX would give the first most of its memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@pytest.fixture
def on_the_cpu():
    """For a test of what only the CPU does."""
    import jax

    with jax.default_device("cpu"):
        yield
