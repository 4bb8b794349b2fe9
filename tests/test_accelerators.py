"""What is done otherwise on a GPU or TPU. Without a GPU, the CPU runs the programs made for one."""

import multiprocessing

import jax
import numpy as np
import pytest
from reference import further, groups, log_density, thirds

import gmm_jax as gj
from gmm_jax.core import device
from gmm_jax.core.estep import Plan
from gmm_jax.data.checks import load
from gmm_jax.engine import programs, runtime
from gmm_jax.engine.schedule import Work
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting.problem import Problem


@pytest.fixture
def with_a_gpu(monkeypatch):
    """Enough of one for decisions. Nothing may be traced, since JAX would keep the trace."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    with jax.default_device(None):
        yield


def problem_of(rows):
    return Problem.of(load(groups(np.random.default_rng(0), 3 * np.eye(4), rows // 4)[0]), 4)


def test_small_work_stays_on_the_cpu(with_a_gpu):
    small, large = problem_of(400), problem_of(200_000)
    assert small.schedule(1).device == large.schedule(8, Work.search).device == "cpu"
    assert small.schedule(2**16).device is large.schedule(1).device is None


def test_a_callers_choice_of_device_stands_on_every_thread(with_a_gpu):
    problem, cpu = problem_of(200_000), jax.devices("cpu")[0]
    with jax.default_device(cpu), runtime.precision():
        assert problem.schedule(1).device == cpu
        assert runtime.spread(lambda _: device.devices(), range(2000), 2) == 2000 * [[cpu]]


CASES = {
    "em": {"solver": "em", "init": "random-rows", "seeds": 3},
    "gaps": {"solver": "qn2", "init": "kmeans++", "family": "VEE"},
    "disk": {"solver": "adam", "init": "kmeans++", "family": "diag"},
}


def on_both(path):
    """Runs in a process of its own, which may trace for a GPU that it lacks."""
    from gmm_jax.data import sources
    from gmm_jax.engine import placement

    jax.default_backend = lambda: "gpu"
    placement.LAUNCHING = placement.VISITING = sources.STREAM_BYTES = 0
    x = np.load(path)
    gappy = np.where(np.random.default_rng(0).random(x.shape) < 0.05, np.nan, x)
    found = []
    for where in None, "cpu":
        with jax.default_device(where):
            fits = [
                gj.fit(rows, 3, max_passes=6, tol=0, **options)
                for rows, options in zip((x, gappy, path), CASES.values(), strict=True)
            ]
            stats = gj.e_step(thirds(x), x)
            found.append(([f.trace.objective for f in fits], stats.sums, fits[1].impute(gappy)))
    return found


def test_programs_for_a_gpu_take_the_steps_of_those_for_the_cpu(tmp_path):
    x = groups(np.random.default_rng(0), 3 * np.eye(3, 5), 433)[0]
    np.save(path := tmp_path / "rows.npy", x)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        gpu, cpu = pool.apply(on_both, [path])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9), gpu, cpu)
    assert gpu[1][0] == pytest.approx(log_density(thirds(x), x).sum(), rel=1e-12)


@pytest.mark.parametrize(("platform", "dtype"), [("cuda", "float64"), ("tpu", "float32")])
@pytest.mark.parametrize(
    ("solver", "family", "dims"),
    [("em", "full", 20), ("qn2", "VVE", 3), *further(("adam", "diag", 3), ("lbfgs", "tied", 3))],
)
def test_the_main_programs_lower_for_accelerators(platform, dtype, solver, family, dims):
    x = np.random.default_rng(0).normal(size=(200, dims))
    x[0, 0] = np.nan
    problem = Problem.of(load(x), 2, family, dtype=dtype)
    with runtime.precision():
        tasks = problem.tasks(
            gj.solvers.resolve(solver), problem.starts("kmeans++", 0, range(2)), Budget()
        )
        data = jax.device_get((tasks, problem.ground.source.block(0)))

    @jax.default_device(platform.replace("cuda", "gpu"))
    def run(tasks, block):
        runs = programs.begin.function(False, tasks)[1]
        return [
            programs.steps.function(
                Plan(lifted, dtype, 256), None, False, 2, 8, tasks, runs, block, np.ones(2), 5
            )[1]
            for lifted in (True, False)
        ]

    with jax.enable_x64(dtype == "float64"):
        text = jax.export.export(jax.jit(run), platforms=[platform])(*data).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert ("xf64" in text) == (dtype == "float64")
