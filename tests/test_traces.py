"""Traced programs are kept between processes, and never outlive what they were made from."""

import os
import subprocess
import sys
from dataclasses import dataclass

import jax
import numpy as np
import optax
import pytest
from reference import FAITHFUL

import gmm_jax as gj
from gmm_jax.engine import traces

pytestmark = pytest.mark.usefixtures("on_the_cpu")


@pytest.fixture
def call(tmp_path):
    """A program as a new process would run it. Gives its answer, and whether it was traced."""

    def call(power, x, extra=None, where=tmp_path):
        traced = []

        def raised(power, x, extra):
            traced.append(None)
            return {"answer": x**power}

        program = jax.jit(traces.kept(raised, 1, "", where), static_argnums=0)
        return program(power, x, extra)["answer"].tolist(), bool(traced)

    return call


def test_only_the_same_constants_shapes_and_settings_share_a_trace(call):
    x = np.float32([2, 3])
    assert [call(2, x), call(2, x + 1)] == [([4, 9], True), ([9, 16], False)]
    assert [call(3, x), call(2, x[:1])] == [([8, 27], True), ([4], True)]
    assert call(2, x.astype("i4"))[1] and call(2, x, gj.solvers.QN2(memory=3))[1]
    assert [call(2, x, gj.solvers.QN2(memory=memory))[1] for memory in (3, 4)] == [False, True]
    with jax.default_matmul_precision("highest"):
        assert call(2, x)[1]


def test_new_code_is_traced_again(call, monkeypatch):
    call(2, 3)
    monkeypatch.setattr(traces, "INSTALLED", [(0, 0)])
    assert call(2, 3) == (9, True)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mine:
    pass


def mine(rate):
    return optax.sgd(rate)


@pytest.mark.parametrize("solver", [Mine(), *map(gj.solvers.Optax, [mine, mine(0.1)])])
def test_nothing_is_kept_that_rests_on_a_users_code(call, tmp_path, solver):
    assert call(2, 3, solver) == (9, True) and not os.listdir(tmp_path)


def test_a_damaged_or_unwritable_cache_only_costs_time(call, tmp_path):
    call(2, 3)
    (file,) = tmp_path.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert [call(2, 3), call(2, 3), call(2, 3, where=file)] == [(9, True), (9, False), (9, True)]


def test_a_second_command_adds_nothing_to_the_cache_and_gives_the_same_fit(tmp_path):
    cache, model = tmp_path / "gmm-jax", tmp_path / "m.gmm"
    env = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache), "JAX_PLATFORMS": "cpu"}
    env.pop("JAX_DEFAULT_DEVICE", None)
    words = ["fit", gj.dataset("faithful"), "-k", "2", "--save", model]
    files = []
    for _ in range(2):
        subprocess.run([sys.executable, "-m", "gmm_jax", *words], env=env, check=True)
        files.append({file: file.stat().st_ino for file in cache.rglob("*")})
    assert files[0] == files[1] and os.listdir(cache / "gmm-jax-traces")
    assert gj.load(model).log_likelihood == pytest.approx(gj.fit(FAITHFUL, 2).log_likelihood)
