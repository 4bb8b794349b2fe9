import dataclasses
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import multivariate_normal
from reference import (
    FAITHFUL,
    assert_same_mixture,
    log_density,
    log_joint,
    posterior,
    random_mixture,
)
from scipy.special import entr

import gmm_jax as gj

LAYOUTS = ["full", "tied", "diag"]


def case(layout="full", dims=3, rows=150):
    rng = np.random.default_rng(dims)
    return random_mixture(rng, 3, dims, layout), 2 * rng.normal(size=(rows, dims))


@pytest.mark.parametrize(
    ("layout", "dims"), [*((a, 3) for a in LAYOUTS), ("full", 1), ("full", 40)]
)
def test_densities_and_responsibilities_match_scipy(layout, dims):
    params, x = case(layout, dims)
    np.testing.assert_allclose(gj.log_prob(params, x), log_density(params, x), rtol=1e-11)
    np.testing.assert_allclose(gj.responsibilities(params, x), posterior(params, x), atol=1e-11)
    assert gj.log_likelihood(params, x) == pytest.approx(log_density(params, x).sum(), rel=1e-12)


def test_one_component_steps_to_the_sample_moments():
    start = gj.Params.from_moments([1.0], [[0.0, 0.0]], [np.eye(2)])
    expected = gj.Params.from_moments([1.0], [FAITHFUL.mean(0)], [np.cov(FAITHFUL.T, bias=True)])
    assert_same_mixture(gj.m_step(gj.e_step(start, FAITHFUL)), expected, 1e-10)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_bound_equals_expected_log_joint_plus_entropy_and_lies_between_likelihoods(layout):
    params, x = case(layout)
    for _ in range(5):
        stats = gj.e_step(params, x)
        new, q = gj.m_step(stats), posterior(params, x)
        bound = gj.lower_bound(new, stats)
        assert bound == pytest.approx((q * log_joint(new, x)).sum() + entr(q).sum(), rel=1e-11)
        assert gj.log_likelihood(params, x) < bound < gj.log_likelihood(new, x)
        params = new


@pytest.mark.parametrize("family", ["tied", "diag", "spherical"])
def test_m_step_into_a_narrower_family_pools_the_full_estimate(family):
    stats = gj.e_step(*case())
    full = gj.m_step(stats)
    expected = {
        "tied": np.tensordot(full.weights, full.covariances, 1)[None].repeat(3, 0),
        "diag": full.covariances * np.eye(3),
        "spherical": np.trace(full.covariances, axis1=1, axis2=2)[:, None, None] / 3 * np.eye(3),
    }
    narrow = gj.m_step(stats, family)
    np.testing.assert_allclose(narrow.covariances, expected[family], atol=1e-10)
    assert gj.lower_bound(narrow, stats) < gj.lower_bound(full, stats)


def test_one_row_under_vmap_and_a_data_frame_are_scored_like_a_matrix():
    params, x = case()
    each = jax.vmap(lambda row: gj.log_prob(params, row))(x)
    np.testing.assert_allclose(each, log_density(params, x), rtol=1e-4)
    np.testing.assert_allclose(
        gj.log_prob(params, pd.DataFrame(x)), log_density(params, x), rtol=1e-11
    )


def test_statistics_add_across_rows():
    params, x = case(rows=300)
    halves = gj.e_step(params, x[:150]) + gj.e_step(params, x[150:])
    for part, whole in zip(halves.sums, gj.e_step(params, x).sums, strict=True):
        np.testing.assert_allclose(part, whole, rtol=1e-10)


def plain_log_likelihood(params, x):
    each = jax.vmap(multivariate_normal.logpdf, (None, 0, 0))(x, params.means, params.covariances)
    return jax.nn.logsumexp(each + params.log_weights[:, None], 0).sum()


@pytest.mark.parametrize(
    ("layout", "order"), [("full", jax.hessian), *((a, jax.grad) for a in LAYOUTS)]
)
def test_derivatives_in_parameters_and_data_match_plain_autodiff(layout, order):
    with jax.enable_x64():
        flat, unravel = ravel_pytree(case(layout, dims=2, rows=7))
        ours, plain = (
            jax.jit(order(lambda v, f=f: f(*unravel(v))))(flat)
            for f in (gj.log_likelihood, plain_log_likelihood)
        )
    np.testing.assert_allclose(ours, plain, atol=1e-9)


@pytest.mark.parametrize("family", [None, "VVE"])
def test_gradient_through_an_em_step_matches_a_finite_difference(family):
    params, x = case(dims=2)
    with jax.enable_x64():

        @jax.jit
        @jax.value_and_grad
        def after(shift):
            stats = gj.e_step(dataclasses.replace(params, means=params.means + shift), x)
            new = gj.m_step(stats, family)
            return gj.lower_bound(new, stats) + gj.sample(new, jax.random.key(0), 1)[0].sum()

        slope = (after(1e-6)[0] - after(-1e-6)[0]) / 2e-6
        assert float(after(0.0)[1]) == pytest.approx(float(slope), rel=1e-5)


def test_vmapped_em_step_in_float32_equals_one_at_a_time():
    rng, x = np.random.default_rng(0), case()[1]
    starts = [random_mixture(rng, 3, 3) for _ in range(2)]
    batch = jax.tree.map(lambda *a: jnp.stack(a), *starts)
    stepped = jax.jit(jax.vmap(lambda p: gj.m_step(gj.e_step(p, x))))(batch)
    assert stepped.means.dtype == jnp.float32
    for i, start in enumerate(starts):
        one = jax.tree.map(lambda a, i=i: a[i], stepped)
        assert_same_mixture(one, gj.m_step(gj.e_step(start, x)), 1e-4)


def test_long_float32_sums_keep_their_digits():
    x = np.random.default_rng(0).normal(size=(2_000_000, 1)).astype("f4")
    params = gj.Params.from_moments(jnp.ones(1), jnp.zeros(1), jnp.ones(1))
    exact = -(x.astype(float) ** 2 + np.log(2 * np.pi)).sum() / 2
    assert float(gj.log_likelihood(params, x)) == pytest.approx(exact, rel=5e-7)


def test_numpy_float64_survives_a_large_offset_without_x64():
    params, x = case()
    moved = dataclasses.replace(params, means=params.means + 1e9)
    np.testing.assert_allclose(gj.log_prob(moved, x + 1e9), log_density(params, x), atol=1e-4)


def test_narrow_far_components_are_scored_exactly_in_float32():
    params = gj.Params.from_moments(jnp.ones(2), jnp.array([0.0, 1e4]), jnp.ones(2))
    x = np.array([0.5, 1e4 + 0.5], "f4")
    np.testing.assert_allclose(gj.log_prob(params, x), log_density(params, x), atol=1e-5)


def test_far_rows_get_probabilities_that_sum_to_one():
    params, x = case()
    x[:3] = [[1e10, 0, 0], [1e200, -1e200, 0], [1e308, 1e308, 1e308]]
    np.testing.assert_allclose(gj.responsibilities(params, x).sum(1), 1)
    assert gj.log_prob(params, x)[2] == -np.inf


@pytest.mark.parametrize("layout", LAYOUTS)
def test_samples_have_their_components_moments(layout):
    params = case(layout)[0]
    points, labels = gj.sample(params, jax.random.key(0), 90_000)
    np.testing.assert_allclose(np.bincount(labels) / 90_000, params.weights, atol=0.01)
    for k in range(3):
        np.testing.assert_allclose(points[labels == k].mean(0), params.means[k], atol=0.05)
        np.testing.assert_allclose(np.cov(points[labels == k].T), params.covariances[k], atol=0.1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_marginal_times_conditional_is_the_joint(layout):
    params, x = case(layout, rows=4)
    given = gj.marginal(params, [2, 0])
    np.testing.assert_allclose(
        given.covariances, params.covariances[:, [2, 0]][..., [2, 0]], atol=1e-12
    )
    with jax.enable_x64():
        rest = jax.jit(
            jax.vmap(lambda row: gj.log_prob(gj.condition(params, [2, 0], row[::-2]), row[1:2]))
        )(x)
    joint = log_density(given, x[:, ::-2]) + np.asarray(rest)[:, 0]
    np.testing.assert_allclose(joint, log_density(params, x), rtol=1e-10)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda p: gj.Params.from_moments([1, 1], [[0, 0]], [np.eye(2)]), "shapes"),
        (lambda p: gj.Params.from_moments([1], [[0, 0]], [[[1, 2], [2, 1]]]), "positive definite"),
        (lambda p: gj.Params.from_moments([1], [[0, 0]], [[[1, 0.9], [0, 1]]]), "symmetric"),
        (lambda p: gj.Params.from_moments([-1, 2], [0, 1], [1, 1]), "negative"),
        (lambda p: gj.log_prob(p, np.zeros((4, 2))), "3 columns"),
        (lambda p: gj.marginal(p, [3]), "0 to 2"),
        (lambda p: gj.marginal(p, [0, -3]), "twice"),
        (lambda p: gj.condition(p, [0], [1.0, 2.0]), "1 values"),
    ],
)
def test_bad_arguments_name_their_cause(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(case()[0])


def test_importing_and_fitting_change_no_global_setting():
    script = """
import jax, numpy as np, threadpoolctl
before = dict(jax.config.values), threadpoolctl.threadpool_info()
import gmm_jax as gj
fit = gj.fit(np.arange(9.0), 1, solver="em")
assert fit.params.means.dtype == np.float64
assert before[0].items() <= jax.config.values.items()
assert all(pool in threadpoolctl.threadpool_info() for pool in before[1])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_float32_derivatives_pass_through_an_m_step_with_an_empty_component():
    x = jnp.asarray(np.random.default_rng(0).normal(size=(20, 2)), "float32")
    arrays = np.ones(2), np.array([[0, 0], [8, 8]]), np.ones((2, 2))
    start = gj.Params.from_moments(*(jnp.asarray(a, "float32") for a in arrays))
    slope = jax.grad(lambda x: gj.log_likelihood(gj.m_step(gj.e_step(start, x)), x))(x)
    np.testing.assert_allclose(slope, (x.mean(0) - x) / x.var(0), atol=1e-3)


@pytest.mark.parametrize("unit", [1e-15, 1.0, 1e10, 1e18])
def test_float32_responsibilities_hold_in_any_units_and_at_any_distance(unit):
    params = gj.Params(
        jnp.zeros(3), unit * jnp.array([[1.0], [2], [3]]), jnp.full((3, 1), unit / 9)
    )
    x = jnp.array([unit, 2 * unit, 3 * unit, 30 * unit])
    assert gj.responsibilities(params, x).argmax(1).tolist() == [0, 1, 2, 2]
    assert gj.responsibilities(params, jnp.array([1e36])).sum() == pytest.approx(1)


def test_each_column_has_a_range_of_its_own():
    means, scales = jnp.array([[1e12, 0], [2e12, 1e-6]]), jnp.array([[1e11, 1e-6]] * 2)
    params, x = gj.Params(jnp.zeros(2), means, scales), jnp.array([[1e12, 0], [1e12, 1e14]])
    assert gj.responsibilities(params, x * jnp.array([1, 1e16])).sum() == pytest.approx(2)
    assert np.isfinite(gj.e_step(params, x, jnp.array([1, 0])).log_likelihood)


def test_a_wild_row_has_no_likelihood_unless_its_weight_is_zero():
    params = jax.tree.map(jnp.asarray, random_mixture(np.random.default_rng(0), 3, 2))
    x = jnp.array([[0, 1], [1, 0], [1e20, 0], [np.nan, np.inf]])
    assert gj.log_likelihood(params, x[:3]) == -np.inf
    masked, plain = gj.e_step(params, x, jnp.array([1, 1, 0, 0])), gj.e_step(params, x[:2])
    for found, expected in zip(masked.sums, plain.sums, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("layout", ["full", "tied", "diag"])
def test_statistics_from_other_parameters_add_to_the_pooled_moments(layout):
    rng = np.random.default_rng(0)
    parts = [(random_mixture(rng, 7, 2, layout), rng.normal(size=(50, 2))) for _ in range(2)]
    new = gj.m_step(sum(gj.e_step(*part) for part in parts))
    shares, x = np.vstack([posterior(*part) for part in parts]), np.vstack([x for _, x in parts])
    np.testing.assert_allclose(new.means, shares.T @ x / shares.sum(0)[:, None], atol=1e-9)
    spread = np.einsum("nk,nkd->d", shares, (x[:, None] - new.means) ** 2) / len(x)
    np.testing.assert_allclose(new.weights @ new.covariances.diagonal(0, 1, 2), spread, rtol=1e-9)


def test_statistics_add_in_stacks_and_from_zeros():
    params = jax.tree.map(jnp.asarray, random_mixture(np.random.default_rng(0), 3, 2))
    x = np.random.default_rng(1).normal(size=(2, 40, 2))
    each = jax.vmap(gj.e_step, (None, 0))
    whole = each(params, x)
    total = jax.tree.map(jnp.zeros_like, whole) + each(params, x[:, :9]) + each(params, x[:, 9:])
    np.testing.assert_allclose(ravel_pytree(total)[0], ravel_pytree(whole)[0], 1e-4, 1e-4)


def test_sixteen_bit_parameters_are_sampled_by_their_weights():
    params = gj.Params(jnp.array([0, 0, -5]), jnp.zeros((3, 1)), jnp.ones((3, 1)))
    narrow = jax.tree.map(lambda a: a.astype("bfloat16"), params)
    labels = gj.sample(narrow, jax.random.key(0), 100_000)[1]
    assert (labels == 2).mean() == pytest.approx(0.00336, rel=0.2)


def test_arguments_of_the_wrong_kind_or_shape_are_refused():
    params, x = random_mixture(np.random.default_rng(0), 3, 3), np.ones((3, 3))
    for call, cause in [
        (lambda: gj.log_prob(x, params), "params must be Params"),
        (lambda: gj.m_step(params), "stats must be Stats"),
        (lambda: gj.log_prob(params, x[:, :1]), "rows of 3 columns"),
        (lambda: gj.log_prob(gj.Params(np.zeros(1), params.means, params.scales), x), "logits"),
        (lambda: gj.marginal(jax.tree.map(lambda a: np.stack([a] * 3), params), 0), "vmap"),
        (lambda: gj.sample(params, 0, 5), "random key"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()


def test_a_project_may_run_under_jaxs_strict_settings():
    script = """
import jax, jax.numpy as jnp, gmm_jax as gj
fit = gj.fit(gj.dataset("faithful"), 2)
p = gj.Params.from_moments(jnp.ones(2), jnp.eye(2, 3), jnp.stack([jnp.eye(3)] * 2))
x = gj.sample(p, jax.random.key(0), 50)[0]
loss = lambda p, x: gj.log_likelihood(gj.marginal(gj.m_step(gj.e_step(p, x)), [0, 1]), x[:, :2])
assert jnp.isfinite(jax.vmap(jax.grad(loss), (None, 0))(p, x[None]).means).all()
print(f"{fit.log_likelihood:.3f}")
"""
    strict = {"NUMPY_RANK_PROMOTION": "raise", "NUMPY_DTYPE_PROMOTION": "strict", "DEBUG_NANS": "1"}
    env = os.environ | {f"JAX_{name}": value for name, value in strict.items()}
    assert subprocess.check_output([sys.executable, "-c", script], env=env).strip() == b"-1130.264"


def test_a_square_that_could_be_shared_or_diagonals_is_refused():
    weights, means = [0.5, 0.5], np.eye(2)
    for correlation in 0.5, -0.5:
        shared = np.array([[1, 10 * correlation], [10 * correlation, 100]])
        with pytest.raises(ValueError, match=r"covariances\[None\]"):
            gj.Params.from_moments(weights, means, shared)
    for diagonals in np.ones((2, 2)), np.array([[4.0, 1], [2, 4]]):
        np.testing.assert_allclose(
            gj.Params.from_moments(weights, means, diagonals).scales ** 2, diagonals
        )


def test_a_weight_that_underflows_leaves_gradients_finite():
    means, x = 3 * jnp.eye(2), jnp.ones((2, 2))

    def height(logits):
        mixture = gj.Params.from_moments(jax.nn.softmax(logits), means, jnp.ones(2))
        return gj.log_likelihood(mixture, x)

    np.testing.assert_allclose(jax.grad(height)(jnp.array([0.0, -200])), 0, atol=1e-6)
