from itertools import product

import numpy as np
import pytest
from reference import further, moments_of
from scipy.stats import kstest

import gmm_jax as gj
from gmm_jax.engine.tasks import Budget
from gmm_jax.fitting.search import rounds as search
from gmm_jax.fitting.search.misfit import misfit


def one_gaussian(z):
    sets, _, dims = z.shape
    scales = np.broadcast_to(np.eye(dims), (sets, 1, dims, dims))
    params = gj.Params(np.zeros((sets, 1)), np.zeros((sets, 1, dims)), scales)
    return misfit(params, z, np.ones(z.shape[:2]))[:, 0]


@pytest.mark.parametrize("dims", [1, 2, 7])
def test_misfit_is_standard_normal_for_a_gaussian_and_large_for_two(dims):
    rng = np.random.default_rng(dims)
    z = rng.normal(size=(400, 1000, dims))
    assert kstest(one_gaussian(z), "norm").pvalue > 1e-3
    z[..., 0] = (z[..., 0] + rng.choice([-2, 2], z.shape[:2])) / 5**0.5
    assert np.mean(one_gaussian(z) > search.MISFIT) > 0.95


def test_a_mixture_that_is_right_is_not_searched_further(monkeypatch):
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=9000)
    x = rng.normal(size=(9000, 2)) + np.array([[0, 0], [2.2, 0], [0, 9]])[labels]
    rounds, drive = [], search.drive
    monkeypatch.setattr(search, "drive", lambda *a: rounds.append(1) or drive(*a))
    fit = gj.fit(x, 3)
    assert len(rounds) == 1
    best = gj.fit(x, 3, init=moments_of(x, labels))
    assert fit.log_likelihood == pytest.approx(best.log_likelihood, abs=0.02)


def test_the_search_goes_on_if_its_winner_collapses_while_converging(monkeypatch):
    rng = np.random.default_rng(0)
    x = np.r_[rng.normal(size=100), rng.normal(6, 1, 100), np.full(12, 0.5)]
    doomed = gj.Params.from_moments([0.9, 0.1], [3, 0.5], [10, 4e-4])
    assert gj.fit(x, init=doomed, max_passes=0).sound and not gj.fit(x, init=doomed).sound

    def misled(problem, seed, best):
        if best is None:
            yield problem.given(doomed), Budget(0)
        else:
            yield from search.explore(problem, seed, best)

    monkeypatch.setattr("gmm_jax.fitting.finishing.explore", misled)
    fit = gj.fit(x, 2)
    assert fit.status == "converged"
    np.testing.assert_allclose(fit.params.means[:, 0], [0, 6], atol=0.3)


@pytest.mark.parametrize("heavy_tails", [False, True])
def test_a_lone_start_is_trusted_only_if_it_looks_gaussian(monkeypatch, heavy_tails):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2400, 14))
    x /= np.sqrt(rng.gamma(3, 1 / 3, (2400, 1))) if heavy_tails else 1
    x[::2] += 8
    rounds, drive = [], search.drive
    monkeypatch.setattr(search, "drive", lambda *a: rounds.append(1) or drive(*a))
    assert gj.fit(x, 2).params.weights == pytest.approx(0.5, abs=0.01)
    assert (len(rounds) > 1) == heavy_tails


def test_runs_that_are_slow_to_settle_get_longer_trials(monkeypatch):
    rng = np.random.default_rng(0)
    x = rng.lognormal(size=(4000, 8)) @ rng.normal(size=(8, 8))
    lengths, drive = [], search.drive

    def watched(source, tasks, *rest):
        lengths.append(tasks.rules.max_passes[0])
        return drive(source, tasks, *rest)

    monkeypatch.setattr(search, "drive", watched)
    hard = gj.fit(x, 8)
    assert lengths[0] < lengths[-1]
    monkeypatch.setattr(search, "SLOW_CLIMB", np.inf)
    assert gj.fit(x, 8).log_likelihood < hard.log_likelihood


@pytest.mark.parametrize("seed", range(8))
def test_rows_of_exactly_zero_are_kept_apart_and_named(seed):
    x = np.r_[np.zeros(400), np.random.default_rng(seed).normal(10, 2, 600)]
    fit = gj.fit(x, 2)
    assert fit.status == "degenerate" and "exactly 0 in 40% of rows" in fit.notes[0]
    np.testing.assert_allclose(fit.params.means[:, 0], [0, x[400:].mean()], atol=1e-3)


def test_a_spike_does_not_take_a_component_that_a_cluster_needs():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 2)) + np.repeat([[0, 6], [4, 6]], 500, 0)
    x[::7, 1] = 0
    fit = gj.fit(x, 2)
    assert fit.status == "converged" and "exactly 0" in fit.notes[0]
    np.testing.assert_allclose(fit.params.means[:, 0], [0, 4], atol=0.8)
    assert gj.fit(gj.dataset("iris"), 3).notes == ('Left out "Species": text.',)


@pytest.mark.parametrize("seed", [0, *further(*range(1, 6))])
def test_with_too_few_components_the_right_clusters_share_one(seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(5, size=3000)
    x = 6 * rng.normal(size=(5, 10))[labels] + rng.normal(size=(3000, 10))

    def height(owners):
        parts = [x[np.take(owners, labels) == k] for k in range(3)]
        volumes = [np.linalg.slogdet(2 * np.pi * np.e * np.cov(p.T, bias=True))[1] for p in parts]
        return sum(
            len(p) * (np.log(len(p) / 3000) - v / 2) for p, v in zip(parts, volumes, strict=True)
        )

    best = max(height(o) for o in product(range(3), repeat=5) if len(set(o)) == 3)
    assert (best - gj.fit(x, 3).log_likelihood) / len(x) < 0.005


def test_components_that_are_no_clusters_are_named():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 2))
    assert "heavy tails" in gj.fit(x * np.repeat([[1], [4]], 300, 0), 2).notes[-1]
    assert "only 5 rows" in gj.fit(x + 12 * (np.arange(600) < 5)[:, None], 2).notes[-1]


def test_a_choice_of_k_says_when_the_next_collapsed():
    rng, labels = np.random.default_rng(0), np.arange(600) % 3
    x = np.c_[6 * labels + rng.normal(size=600), (4 * labels + 0.25 * rng.normal(size=600)).round()]
    (note,) = gj.select(x, range(1, 4), families="full").best.notes
    assert "was ruled out" in note and 'column "x2"' in note
