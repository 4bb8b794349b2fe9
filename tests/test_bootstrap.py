import importlib
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import norm

import gmm_jax as gj

module = importlib.import_module("gmm_jax.fitting.bootstrap")
RNG = np.random.default_rng(0)
PARTS = [RNG.normal(0, [1, 5], (120, 2)), RNG.normal(40, [2, 1], (180, 2))]
X = np.vstack(PARTS)


@pytest.fixture(scope="module")
def fit():
    return gj.fit(X, 2)


def test_errors_of_far_components_are_those_of_sample_moments(fit):
    got = gj.bootstrap(fit, X, replicates=1000)
    assert got.degenerate == 0 and got.replicates.means.shape == (1000, 2, 2)
    np.testing.assert_allclose(got.weights.error, np.sqrt(0.4 * 0.6 / 300), rtol=0.08)
    for j, part in enumerate(PARTS):
        d = part - part.mean(0)
        error = d.std(0) / np.sqrt(len(d))
        np.testing.assert_allclose(got.means.error[j], error, rtol=0.08)
        for bound, normal in (got.means.low, -1.96), (got.means.high, 1.96):
            np.testing.assert_allclose((bound[j] - part.mean(0)) / error, normal, atol=0.3)
        products = d[:, None] * d[..., None]
        expected = products.std(0) / np.sqrt(len(d))
        np.testing.assert_allclose(got.covariances.error[j], expected, rtol=0.08)


def test_a_replicate_does_not_depend_on_the_batches(fit, monkeypatch):
    whole = gj.bootstrap(fit, X).replicates.means
    monkeypatch.setattr(module, "WEIGHTS_AT_ONCE", 150 * 1024)
    np.testing.assert_allclose(gj.bootstrap(fit, X).replicates.means, whole, rtol=1e-9)
    assert not np.allclose(gj.bootstrap(fit, X, seed=1).replicates.means, whole)


def test_whole_weights_are_counts_and_others_go_with_their_rows(fit):
    plain = gj.bootstrap(fit, X).means.error
    for weight, ratio in (4, 0.5), (0.01, 1):
        weights = np.full(300, weight)
        again = replace(fit, weight=weights.sum())
        got = gj.bootstrap(again, X, weights=weights).means.error
        np.testing.assert_allclose(got, ratio * plain, rtol=0.2)


def test_components_are_matched_even_with_one_mean():
    scales = np.array([1.0, 3, 9])[:, None, None] * np.eye(2)
    reference = gj.Params(np.log([0.2, 0.3, 0.5]), np.zeros((3, 2)), scales)
    orders = np.array([[1, 2, 0], [0, 2, 1]])
    shuffled = gj.Params(reference.logits[orders], np.zeros((2, 3, 2)), 1.2 * scales[orders])
    np.testing.assert_allclose(module._matched(shuffled, reference).weights, [[0.2, 0.3, 0.5]] * 2)


def test_degenerate_replicates_are_counted_and_left_out():
    rng = np.random.default_rng(0)
    x = np.vstack([rng.normal(size=(295, 2)), rng.normal(20, 1, (5, 2))])
    got = gj.bootstrap(gj.fit(x, 2), x)
    # A resample holds fewer than three of five given rows about a quarter of the time.
    assert 35 < got.degenerate < 110 and len(got.replicates.logits) == 200 - got.degenerate
    assert f"{got.degenerate} degenerate" in got.notes[0]
    assert np.linalg.eigvalsh(got.replicates.covariances).min() > 1e-7


def test_it_refits_the_same_model_or_refuses(fit):
    prior = gj.Prior(mean=[0, 0], mean_strength=120)
    pulled = gj.fit(X, 2, init=fit.params, prior=prior)
    got = gj.bootstrap(pulled, X, prior=prior)
    np.testing.assert_allclose(got.replicates.means.mean(0), pulled.params.means, atol=0.3)
    for model, x in (pulled, X), (fit, X[:200]), (fit, X + 1):
        with pytest.raises(ValueError, match="not the optimum"):
            gj.bootstrap(model, x)
    with pytest.raises(ValueError, match="level"):
        gj.bootstrap(fit, X, level=95)


def test_errors_of_a_billion_counts_match_the_fisher_information():
    grid = np.arange(-5, 8, 0.05)

    def shares(weight, *rest):
        p = weight * norm.pdf(grid, *rest[:2]) + (1 - weight) * norm.pdf(grid, *rest[2:])
        return p / p.sum()

    truth, total = np.array([0.4, 0, 1, 2, 1]), 10**9
    p, steps = shares(*truth), 1e-6 * np.eye(5)
    slopes = np.array([shares(*truth + h) - shares(*truth - h) for h in steps]) / 2e-6
    errors = np.linalg.inv(total * slopes / p @ slopes.T).diagonal() ** 0.5
    counts = np.random.default_rng(0).multinomial(total, p)
    got = gj.bootstrap(gj.fit(grid, 2, weights=counts), grid, weights=counts)
    np.testing.assert_allclose(got.means.error[:, 0], errors[[1, 3]], rtol=0.2)


def test_a_mean_that_no_row_shows_is_named_and_has_no_interval():
    x = X.copy()
    x[:120, 1] = np.nan
    fit = gj.fit(x, 2)
    got = gj.bootstrap(fit, x, replicates=20)
    for notes in fit.notes, got.notes:
        assert any('component 0 has a value in column "x2"' in note for note in notes)
    assert np.isnan(got.means.low).tolist() == [[False, True], [False, False]]
    assert np.isnan(got.covariances.error).sum((1, 2)).tolist() == [3, 0]


def test_labels_say_whose_rows_are_whose_and_a_light_row_still_shows_a_mean():
    def names_one(x, **options):
        return any("says nothing" in note for note in gj.fit(x, 2, **options).notes)

    x = np.random.default_rng(0).normal(size=(300, 2))
    x[:120, 1] = np.nan
    assert names_one(x, labels=np.repeat([0, 1], [120, 180]))
    x[120:, 0] += 10
    x[:6, 1] = np.arange(6)
    assert not names_one(x, weights=np.repeat([0.05, 1], [6, 294]))
