"""The pass's shortcuts for wide rows and many components, against plain NumPy."""

import functools
from dataclasses import replace

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import further, log_joint, random_mixture
from scipy.special import logsumexp

import gmm_jax as gj
from gmm_jax.core import linalg
from gmm_jax.core.estep import Plan, Rows, sweep
from gmm_jax.core.kernels import Gaussians
from gmm_jax.core.planning import Shape
from gmm_jax.core.skipping import among_near, score_range
from gmm_jax.data.tiles import tile_order

pytestmark = pytest.mark.usefixtures("optimised")


def scores(params, x):
    return log_joint(params, x).T


def assert_textbook_step(fit, start, x, weights):
    log_p = scores(start, x)
    r = np.exp(log_p - logsumexp(log_p, 0)) * weights
    counts, means = r.sum(1), r @ x / r.sum(1, keepdims=True)
    covariances = np.stack([np.cov(x.T, aweights=own, bias=True) for own in r])
    if fit.family == "tied":
        covariances[:] = np.average(covariances, 0, counts)
    if fit.family == "diag":
        covariances *= np.eye(x.shape[1])
    if fit.family == "spherical":
        covariances = covariances.trace(0, 1, 2)[:, None, None] / x.shape[1] * np.eye(x.shape[1])
    np.testing.assert_allclose(fit.params.weights, counts / counts.sum(), rtol=1e-9)
    np.testing.assert_allclose(fit.params.means, means, atol=1e-9)
    np.testing.assert_allclose(fit.params.covariances, covariances, atol=1e-8)
    final = logsumexp(scores(fit.params, x), 0)
    assert fit.log_likelihood == pytest.approx(weights @ final, rel=1e-11)
    np.testing.assert_allclose(fit.score_samples(x), final, rtol=1e-9)


@pytest.mark.parametrize(
    ("k", "dims", "family"), [(3, 101, "full"), *further((2, 33, "tied"), (1, 64, "diag"))]
)
def test_wide_rows_take_the_textbook_step(k, dims, family):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(3001, dims)), rng.random(3001)
    spreads = [np.cov(part.T) for part in np.split(x[1:], k if family == "full" else 1)]
    spreads = np.diagonal(spreads, 0, 1, 2) if family == "diag" else spreads
    start = gj.Params.from_moments(np.ones(k), rng.normal(size=(k, dims)) / 9, spreads)
    options = {"family": family, "solver": "em", "max_passes": 1, "tol": 0}
    assert_textbook_step(gj.fit(x, k, init=start, weights=weights, **options), start, x, weights)


@pytest.mark.parametrize(("k", "dims", "rows"), [(4, 45, 3001), *further((131, 2, 16_411))])
def test_spheres_take_the_textbook_step_from_their_traces(k, dims, rows):
    rng = np.random.default_rng(0)
    centres, weights = rng.normal(size=(k, dims)) * 40 / dims**1.5, rng.random(rows)
    x = centres[np.arange(rows) % k] + rng.normal(size=(rows, dims)) * rng.uniform(0.5, 2, dims)
    start = gj.Params.from_moments(np.ones(k), centres, rng.uniform(1, 2, k))
    options = {"family": "spherical", "solver": "em", "max_passes": 1, "tol": 0}
    assert_textbook_step(gj.fit(x, k, init=start, weights=weights, **options), start, x, weights)


def test_the_kernel_for_spheres_gives_no_total_for_other_shapes():
    x, plan = np.ones((8, 2), "f4"), Plan(True, "float32", 8, spherical=True)
    rows = Rows(x, 0, 8, np.zeros(2, "f4"), np.ones(2, "f4"))
    for widths, sound in ([1.0, 1.0], True), ([1.0, 1.1], False):
        params = gj.Params(*map(np.float32, ([0, 0], np.eye(2), [widths] * 2)))
        assert np.isfinite(sweep(Gaussians.of(params), rows, plan)[0]) == sound


def test_a_solver_that_leaves_the_spheres_is_put_back():
    class Stretching:
        def init(self, model, params):
            return None

        def step(self, model, state, stats):
            new = model.m_step(stats)
            return state, replace(new, scales=new.scales * np.linspace(0.9, 1.1, 14))

    x = np.random.default_rng(0).normal(size=(3000, 14)) * np.linspace(0.8, 1.2, 14)
    options = {"family": "spherical", "init": "kmeans++", "max_passes": 3, "tol": 0}
    fit = gj.fit(x, 2, solver=Stretching(), **options)
    assert np.ptp(fit.params.scales, axis=1).max() < 1e-12
    assert fit.log_likelihood == pytest.approx(logsumexp(scores(fit.params, x), 0).sum(), rel=1e-11)


def test_skipping_far_components_takes_the_textbook_step(on_the_cpu):
    rng, k, rows = np.random.default_rng(0), 131, 16_411
    centres, weights = rng.normal(size=(k, 2)) * 25, rng.random(rows)
    x = centres[np.arange(rows) % k] + rng.normal(size=(rows, 2))
    start = gj.Params.from_moments(np.ones(k), centres, [[[1.5, 0.5], [0.5, 1]]] * k)
    assert Shape.of(start).may_skip(rows)
    fit = gj.fit(x, k, init=start, weights=weights, solver="em", max_passes=1, tol=0)
    assert_textbook_step(fit, start, x, weights)
    np.testing.assert_array_equal(fit.predict(x), scores(fit.params, x).argmax(0))

    def used(chunk):
        count = lambda some: k if some is None else len(some)  # noqa: E731
        return among_near(Gaussians.of(start), chunk.T, np.ones(128, bool), count)

    chunks = x[tile_order(x, 128)][: 128 * 128].reshape(128, 128, 2)
    counts = np.asarray(jax.jit(jax.vmap(used))(chunks))
    assert len(set(counts)) == 3 and np.median(counts) < k / 4


@pytest.mark.parametrize("layout", ["full", "tied", "diag"])
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32 - 1))
def test_no_score_in_a_box_leaves_its_bounds(layout, seed):
    rng = np.random.default_rng(seed)
    params = random_mixture(rng, 4, 3, layout)
    low, high = np.sort(3 * rng.normal(size=(2, 3)), 0)
    x = low + (high - low) * np.clip(rng.uniform(-1, 2, (300, 3)), 0, 1)
    with jax.enable_x64():
        least, most = jax.device_get(_bounds(params, low, high))
    found = scores(params, x)
    assert (least - 1e-9 <= found.min(1)).all() and (found.max(1) <= most + 1e-9).all()


@jax.jit
def _bounds(params, low, high):
    return score_range(Gaussians.of(params), low, high)


@functools.partial(jax.jit, static_argnums=2)
def swept(params, x, plan):
    return sweep(Gaussians.of(params), Rows(x, 3, 190, np.zeros(4), np.ones(4)), plan)


@pytest.mark.parametrize("layout", ["full", "tied", "diag"])
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 2**32 - 1))
def test_the_two_kernels_agree(layout, seed):
    rng = np.random.default_rng(seed)
    params, x = random_mixture(rng, 5, 4, layout), 3 * rng.normal(size=(201, 4))
    with jax.enable_x64():
        exact = swept(params, x, Plan(False, "float64", 64))
        for plan in Plan(True, "float64", 32), Plan(True, "float64", 128, lanes=8):
            for a, b in zip(swept(params, x, plan), exact, strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9)
    assert np.asarray(exact[1]).sum() == pytest.approx(187)


@pytest.mark.parametrize("dims", [1, 2, 5, 12])
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 2**32 - 1))
def test_small_eigenproblems_match_lapack(dims, seed):
    rng = np.random.default_rng(seed)
    roots = rng.normal(size=(6, dims, dims)) * 10 ** rng.uniform(-5, 5, (6, dims, 1))
    # A sphere, two that are flat, and one whose squares would overflow.
    roots[0], roots[1], roots[2, :, 1:], roots[3] = np.eye(dims), 1, 0, roots[3] * 1e100
    a = roots @ roots.mT
    with jax.enable_x64():
        values, axes = map(np.asarray, linalg.eigh(a))
    size = np.abs(a).max((1, 2))[:, None]
    np.testing.assert_allclose(values / size, np.linalg.eigvalsh(a) / size, atol=1e-13)
    np.testing.assert_allclose(
        ((axes * values[:, None]) @ axes.mT - a).max(1) / size, 0, atol=1e-13
    )
    np.testing.assert_allclose(axes @ axes.mT - np.eye(dims), 0, atol=1e-13)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_repeated_eigenvalues_are_found(dtype):
    values = 1 + np.indices([3] * 5, dtype).reshape(5, -1).T
    with jax.enable_x64():
        found = linalg.eigh(values[..., None] * np.eye(5, dtype=dtype))[0]
    np.testing.assert_allclose(found, np.sort(values), rtol=1e-5)
