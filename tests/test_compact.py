"""Small mixtures compile each run as one function. That may change results by rounding only."""

from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import IRIS, assert_same_mixture, further, thirds

import gmm_jax as gj
from gmm_jax.core.estep import Plan
from gmm_jax.data.checks import load
from gmm_jax.engine import compact, programs, runtime, schedule
from gmm_jax.engine.bundle import Bundle
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting.problem import Problem

pytestmark = pytest.mark.usefixtures("on_the_cpu", "optimised")


@pytest.mark.parametrize(
    ("solver", "family"), [("qn2", "tied"), *further(("qn2", "VEV"), ("adam", "tied"))]
)
def test_compact_runs_take_the_steps_of_vmapped_ones(monkeypatch, solver, family):
    options = {"solver": solver, "family": family, "max_passes": 8, "tol": 0}
    options |= {"init": "random-rows", "seeds": 5, "weights": 1 + np.arange(150) % 3}
    one = gj.fit(IRIS, 3, **options)
    monkeypatch.setattr(schedule, "can_be_compact", lambda: False)
    other = gj.fit(IRIS, 3, **options)
    assert_same_mixture(one.params, other.params, 1e-7)
    np.testing.assert_allclose(one.trace.objective, other.trace.objective, rtol=1e-9)


@pytest.mark.parametrize(
    ("solver", "family"),
    [(name, "full") for name in gj.solvers.SOLVERS] + [("lbfgs", "VVE"), ("qn2", "EEV")],
)
def test_no_named_solver_needs_the_runtime(solver, family):
    problem = Problem.of(load(IRIS), 3, family)

    def run(tasks, block):
        plan, begun = (
            Plan(False, "float64", 64, unrolled=True),
            programs.begin.function(False, tasks),
        )
        return programs.steps.function(plan, None, False, 1, 8, *begun, block, np.ones(2), 5)

    with runtime.precision():
        tasks = problem.tasks(gj.solvers.resolve(solver), problem.given(thirds(IRIS)), Budget())
        jaxpr = jax.make_jaxpr(run)(tasks, problem.ground.source.block(0))
    assert set(compact.operations(jaxpr)) <= compact.SELF_CONTAINED


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Demanding:
    """EM by way of a sort and of LAPACK, with state of no size and of an unusual type."""

    def init(self, model, params):
        return jnp.zeros((0, 2)), jnp.zeros(3, jnp.bfloat16)

    def step(self, model, state, stats):
        new = model.m_step(stats)
        order = jnp.argsort(new.logits)
        logits = new.logits[order][jnp.argsort(order)]
        return state, replace(new, logits=logits, scales=jnp.linalg.cholesky(new.covariances))


def test_a_solver_that_needs_the_runtime_still_runs():
    options = {"init": thirds(IRIS), "max_passes": 5, "tol": 0}
    ours, plain = (gj.fit(IRIS, 3, solver=solver, **options) for solver in (Demanding(), "em"))
    assert_same_mixture(ours.params, plain.params, 1e-10)


def test_a_bundle_gives_back_its_runs_as_views():
    rng = np.random.default_rng(0)
    tree = {
        "a": rng.normal(size=(4, 2, 3)),
        "b": (np.arange(4), rng.random(4) < 0.5, rng.random(4)),
    }
    bundle = Bundle.of(tree).take(np.array([3, 0, 3]))
    jax.tree.map(np.testing.assert_array_equal, bundle.open(), runtime.pick(tree, [3, 0, 3]))
    bundle.open()["a"][1, 1] = 7
    assert (bundle.open()["a"][1, 1] == 7).all()
