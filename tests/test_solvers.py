from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from reference import FAITHFUL, IRIS, groups, log_density, thirds

import gmm_jax as gj

START, OPTIMUM = thirds(FAITHFUL), -1119.213971  # mclust 6.0.0 from the same start
GUARDED = ["qn2", "squarem", "anderson", "overrelaxed", "lbfgs", "ecg"]


def run(solver, **options):
    return gj.fit(FAITHFUL, 3, solver=solver, init=START, **options)


@pytest.mark.parametrize("solver", [*GUARDED, "adam", "riemannian"])
def test_solver_converges_to_mclusts_optimum(solver):
    fit = run(solver)
    assert (fit.status, fit.solver) == ("converged", solver)
    assert fit.log_likelihood == pytest.approx(OPTIMUM, abs=1e-3)
    assert fit.log_likelihood == pytest.approx(log_density(fit.params, FAITHFUL).sum(), abs=1e-8)


@pytest.mark.parametrize("solver", GUARDED)
def test_guarded_objective_never_falls(solver):
    for seed in range(5):
        fit = gj.fit(
            FAITHFUL, 3, solver=solver, init="random-rows", seed=seed, max_passes=80, tol=0
        )
        assert len(fit.trace.objective) == 81
        assert np.diff(fit.trace.objective).min() > -1e-12


@pytest.mark.parametrize("solver", ["stepwise", "minibatch"])
def test_minibatch_solvers_approach_the_optimum_in_fractions_of_a_pass(solver):
    x = groups(np.random.default_rng(0), [[0, 0], [4, 1]], [2500, 1500])[0]
    start = gj.Params.from_moments([1, 1], [[1, 1], [2, 0]], [2.0, 2.0])
    fit = gj.fit(x, 2, solver=solver, init=start, max_passes=30)
    assert fit.trace.passes[1] == pytest.approx(7 * 256 / 4000)
    assert fit.log_likelihood / 4000 == pytest.approx(gj.fit(x, 2).log_likelihood / 4000, abs=5e-3)


def test_the_default_needs_far_fewer_passes_than_em_on_heavy_overlap():
    x = groups(np.random.default_rng(0), [[0, 0], [1.2, 0]], [2500, 1500], [1, 0.8])[0]
    em, default = (gj.fit(x, 2, solver=s, init="kmeans++", max_passes=10_000) for s in ("em", None))
    assert default.log_likelihood > em.log_likelihood - 1e-3
    assert 8 * default.passes < em.passes


def test_a_plain_gradient_step_is_the_autodiff_gradient():
    # The means' coordinates are whitened by the start, so a step of η moves them by η Σ ∇.
    slope = jax.grad(gj.log_likelihood)(jax.tree.map(jnp.asarray, START), FAITHFUL).means
    expected = 0.01 * np.einsum("kij,kj->ki", START.covariances, slope) / len(FAITHFUL)
    moved = run(optax.sgd(0.01), max_passes=1, tol=0).params.means - START.means
    np.testing.assert_allclose(moved, expected, rtol=1e-2)


def test_an_optimiser_with_its_own_line_search_has_its_evaluations_counted():
    fit = run(optax.lbfgs())
    assert fit.log_likelihood == pytest.approx(OPTIMUM, abs=1e-3)
    assert fit.passes > len(fit.trace.passes) - 1


def test_a_diverging_optimiser_is_reported_with_its_best_point():
    fit = run(gj.solvers.Optax(optax.sgd, 1e6))
    assert fit.status == "non_finite"
    assert fit.log_likelihood == pytest.approx(log_density(START, FAITHFUL).sum())


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Textbook:
    def init(self, model, params):
        return None

    def step(self, model, state, stats):
        return state, model.m_step(stats)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Idle(Textbook):
    def step(self, model, state, stats):
        return state, stats.params


class NotAPytree:
    init, step = Textbook.init, Textbook.step


def test_users_solvers_run_and_are_never_mistaken_for_each_other():
    em = run("em", max_passes=5, tol=0).log_likelihood
    assert run(Textbook(), max_passes=5, tol=0).log_likelihood == pytest.approx(em, abs=1e-9)
    assert run(NotAPytree(), max_passes=5, tol=0).log_likelihood == pytest.approx(em, abs=1e-9)
    stuck = run(Idle(), max_passes=50)
    assert stuck.status == "budget"
    assert stuck.log_likelihood == pytest.approx(log_density(START, FAITHFUL).sum())


@pytest.mark.parametrize(
    ("solver", "options", "cause"),
    [
        ("newton", {}, "unknown solver"),
        (Textbook, {}, "is a class"),
        (3, {}, "not a solver"),
        ("riemannian", {"family": "diag"}, "full family"),
        ("adam", {"ridge": 1e-3}, "needs solver em"),
        ("adam", {"prior": gj.Prior(variational=True)}, "variational"),
    ],
)
def test_a_solver_that_cannot_work_is_refused_by_name(solver, options, cause):
    with pytest.raises(ValueError, match=cause):
        run(solver, **options)


def test_an_optimiser_may_take_only_some_extra_arguments():
    sam = optax.contrib.sam(optax.sgd(0.3), optax.sgd(0.01))
    fit = gj.fit(FAITHFUL, 2, solver=sam, init="kmeans++")
    assert fit.log_likelihood == pytest.approx(-1130.264, abs=1e-2)


def test_an_optimiser_may_keep_a_random_key():
    fit = gj.fit(FAITHFUL, 2, solver=optax.noisy_sgd(0.3, eta=1e-8, key=0), init="kmeans++")
    assert fit.log_likelihood == pytest.approx(-1130.264, abs=0.01)


def test_gradient_solvers_can_turn_a_component_as_far_as_it_needs():
    study = gj.compare(
        IRIS, 3, solvers="lbfgs", family="VEV", init="random-rows", seeds=8, held_out=0
    )
    assert "budget" not in set(study.runs["status"])
