"""What gets compiled: how often, and how large."""

import contextlib
import threading

import jax
import numpy as np
import optax
import pytest
from reference import further, groups, random_mixture
from threadpoolctl import threadpool_info

import gmm_jax as gj
from gmm_jax.engine import compiling, runtime
from gmm_jax.engine.compiling import Style
from gmm_jax.fitting import finishing


@pytest.fixture
def compiles():
    """The name of each program that is compiled."""
    # An earlier test may still be compiling ahead.
    runtime._pool().shutdown()
    runtime._pool.cache_clear()
    names = []

    def listener(event, seconds, fun_name="", **_):
        names.extend([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield names
    jax.monitoring.unregister_event_duration_listener(listener)


def test_other_rows_seeds_and_learning_rates_compile_nothing_new(compiles):
    def fit(rows, seed):
        x = groups(np.random.default_rng(seed), [[0, 0], [5, 5]], rows // 2)[0]
        gj.fit(x, 2, seed=seed).predict(x)
        gj.fit(
            x,
            2,
            seed=seed,
            init="kmeans++",
            solver=gj.solvers.Optax(optax.sgd, 0.1 + seed / 10),
            max_passes=5 + seed,
        )

    fit(200, 0)
    assert compiles
    compiles.clear()
    for seed, rows in enumerate([60, 222, 400], 1):
        fit(rows, seed)
    assert not compiles


def test_the_search_and_the_last_run_share_one_program(compiles):
    gj.fit(groups(np.random.default_rng(0), 5 * np.eye(7)[:4], 700)[0], 4)
    assert sum("steps" in name for name in compiles) == 1


def test_a_trial_that_collapses_compiles_no_slower_kernel(optimised, compiles, on_the_cpu):
    x = groups(np.random.default_rng(0), 3 * np.eye(30)[:5], 600)[0]
    assert all(gj.fit(x, 8, seed=seed).sound for seed in range(3))
    assert sum("steps" in name for name in compiles) == 1


def test_programs_compiled_ahead_are_those_of_the_last_passes(compiles, monkeypatch):
    @contextlib.contextmanager
    def at_once(work):
        yield
        work()
        assert compiles
        compiles.clear()

    monkeypatch.setattr(finishing, "if_slow", at_once)
    monkeypatch.setattr(finishing, "cores", lambda: 2)
    x = groups(np.random.default_rng(0), [[0, 0, 0], [5, 5, 0]], 20_000)[0]
    assert gj.fit(x.astype("f4"), 2).status == "converged" and not compiles


def test_work_beside_a_block_is_done_only_if_that_is_slow(monkeypatch):
    done = threading.Event()
    monkeypatch.setattr(runtime, "MOMENT", 100)
    with runtime.if_slow(done.set):
        pass
    assert not done.is_set()
    monkeypatch.setattr(runtime, "MOMENT", 0)
    with runtime.if_slow(done.set):
        assert done.wait(100)


def test_a_gradient_holds_nothing_of_size_rows_by_components(on_the_cpu):
    params = jax.tree.map(np.float32, random_mixture(np.random.default_rng(0), 64, 4))

    def working_bytes(rows):
        x = jax.ShapeDtypeStruct((rows, 4), np.float32)
        return (
            jax.jit(jax.grad(gj.log_likelihood))
            .lower(params, x)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert working_bytes(10**7) <= working_bytes(10**5) < 4 * 10**6


@pytest.mark.parametrize("dims", [24, *further(16)], ids=["by LAPACK", "eliminated"])
def test_many_batched_factorisations_do_not_deadlock(dims, optimised):
    x = groups(np.random.default_rng(0), 9 * np.eye(16, dims), 40)[0]
    for seed in range(2):
        fit = gj.fit(
            x, 16, solver="em", init="random-rows", seeds=512, seed=seed, max_passes=2, tol=0
        )
        assert fit.passes == 2


def test_overlapping_calls_leave_blas_as_they_found_it():
    before, (inside, leave) = threadpool_info(), [threading.Event() for _ in range(2)]

    @runtime.precision()
    def other():
        inside.set()
        leave.wait()

    with runtime.precision():
        (thread := threading.Thread(target=other)).start()
        inside.wait()
    leave.set()
    thread.join()
    assert threadpool_info() == before


def test_xla_still_knows_the_options_that_the_speed_rests_on():
    for style, where in (Style.plain, "cpu"), (Style.compact, "cpu"), (Style.remote, "gpu"):
        assert compiling._options(style, where)


def test_threads_that_first_call_a_program_at_once_share_one_compilation(monkeypatch):
    traces, together, jit = [], threading.Barrier(2, timeout=30), compiling._jit
    program = compiling.program()(lambda x: traces.append(None) or x + 1)
    monkeypatch.setattr(compiling, "_jit", lambda *args: (together.wait(), jit(*args))[1])
    with runtime.precision():
        for compiled in runtime.spread(program._compiled, [Style.plain] * 2, 2):
            assert compiled(np.ones(1)) == 2
    assert len(traces) == 1
