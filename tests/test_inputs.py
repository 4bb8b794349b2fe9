"""Rows, weights and labels are matched as the user meant, or refused."""

import numpy as np
import pandas as pd
import pytest
from reference import FAITHFUL, assert_same_mixture, log_joint
from scipy.special import logsumexp

import gmm_jax as gj
from gmm_jax.data.checks import load


def test_labels_know_every_spelling_of_missing():
    spelled = np.array(["a", "b", "?", " N/A", "nan", "-1", "", "NULL"] * 34)
    numbered = np.array([0, 1] + [-1] * 6)[np.arange(272) % 8]
    np.testing.assert_array_equal(load(FAITHFUL, labels=spelled).labels, numbered)


def test_tiny_weights_give_the_same_fit_or_are_refused():
    fit = gj.fit(FAITHFUL, 2, weights=np.full(272, 1e-22))
    assert (fit.status, round(fit.log_likelihood / 1e-22, 3)) == ("converged", -1130.264)
    with pytest.raises(ValueError, match="largest weight is 1e-40"):
        gj.fit(FAITHFUL, 2, weights=np.full(272, 1e-40))


def surveyed(seed, rows, sigma):
    rng = np.random.default_rng(seed)
    groups = rng.random(rows) < 0.4
    x = rng.normal(size=(rows, 3)) + 4 * groups[:, None]
    return x, rng.lognormal(0, sigma, rows), groups


@pytest.mark.parametrize("seed", range(3))
def test_survey_weights_do_not_add_components(seed):
    x, weights, _ = surveyed(seed, 500, 1)
    fit = gj.select(x, range(1, 6), families="full", weights=1000 * weights).best
    kish = weights.sum() ** 2 / (weights**2).sum()
    assert (fit.k, fit.effective_rows) == (2, pytest.approx(kish))
    mean = np.average(logsumexp(log_joint(fit.params, x), 1), weights=weights)
    assert fit.log_likelihood == pytest.approx(mean * 1000 * weights.sum())
    assert fit.bic == pytest.approx(-2 * kish * mean + 19 * np.log(kish))


def test_a_few_heavy_rows_do_not_make_a_component():
    x, weights, groups = surveyed(14, 120, 1.5)
    assert (gj.fit(x, 2, weights=weights).predict(x) == groups).mean() > 0.9


def test_a_histogram_keeps_its_small_peak_however_its_heights_are_scaled():
    rng = np.random.default_rng(0)
    y = rng.normal(*np.repeat([[0, 4, 9], [1, 1, 0.3]], [60_000, 38_000, 2000], 1))
    density, edges = np.histogram(y, 60, density=True)
    centres = (edges[1:] + edges[:-1]) / 2
    fits = [gj.fit(centres, 3, weights=w) for w in (density, density * np.diff(edges) * len(y))]
    for fit in fits:
        np.testing.assert_allclose(fit.params.means[:, 0], [0, 4, 9], atol=0.03)
    assert fits[1].effective_rows == len(y)


def test_the_scale_of_shares_does_not_change_the_weight_of_a_prior():
    plain, shared = (
        gj.fit(FAITHFUL, 2, weights=w, prior=gj.Prior()) for w in (None, [1 / 272] * 272)
    )
    assert_same_mixture(plain.params, shared.params, 1e-5)


def test_each_group_has_its_own_effective_rows():
    x, weights, _ = surveyed(0, 400, 0.5)
    weights[200:] *= 50
    groups = gj.fit_groups(x, 2, [(row // 200, "a") for row in range(400)], weights=weights)
    got, alone = groups[1, "a"], gj.fit(x[200:], 2, weights=weights[200:])
    for name in "log_likelihood", "weight", "bic":
        assert getattr(got, name) == pytest.approx(getattr(alone, name))


def test_a_prior_whose_columns_are_in_another_order_is_refused():
    frame = pd.DataFrame(FAITHFUL, columns=["a", "b"])
    for prior in gj.Prior(mean=frame.mean()[::-1]), gj.Prior(covariance=frame[["b", "a"]].cov()):
        with pytest.raises(ValueError, match="columns in another order"):
            gj.fit(frame, 2, prior=prior)


def test_a_record_array_is_matched_by_name():
    frame = pd.DataFrame(FAITHFUL, columns=["a", "b"])
    scores = gj.fit(frame, 2).score_samples(frame[["b", "a"]].to_records(index=False))
    assert scores.sum() == pytest.approx(-1130.264, abs=1e-3)


@pytest.mark.parametrize("option", ["weights", "labels", "by"])
def test_a_series_in_another_order_than_the_frame_is_refused(option):
    frame = pd.DataFrame(FAITHFUL, columns=["a", "b"])
    fit = gj.fit_groups if option == "by" else gj.fit
    with pytest.raises(ValueError, match="index in another order"):
        fit(frame.sort_values("a"), 2, **{option: (frame["a"] > 3).astype(int)})


def test_masked_labels_are_unknown_and_masked_weights_are_refused():
    hidden, long = np.arange(272) % 2 == 0, (FAITHFUL[:, 0] > 3).astype(int)
    fit = gj.fit(FAITHFUL, 2, labels=np.ma.array(long * ~hidden, mask=hidden))
    np.testing.assert_allclose(fit.params.means[:, 0], [2.04, 4.29], atol=0.01)
    with pytest.raises(ValueError, match="row 1 has nan"):
        gj.fit(FAITHFUL, 2, weights=np.ma.array(long, mask=hidden))
    with pytest.raises(ValueError, match='"none" could be a class'):
        gj.fit(FAITHFUL, 2, labels=np.array(["none", "severe"])[long])


def test_numbered_columns_in_another_order_are_not_guessed():
    frame = pd.DataFrame(FAITHFUL)
    for fitted, scored in (frame, frame[[1, 0]]), (frame[[1, 0]], frame):
        with pytest.raises(ValueError, match="another order"):
            gj.fit(fitted, 1).predict(scored)
    with pytest.raises(ValueError, match="position and another's name"):
        gj.fit(frame.set_axis([1, 2], axis=1), 1, columns=[1])


def test_minus_zero_is_the_same_row_as_zero():
    rounded = np.round(np.random.default_rng(0).normal(size=500))
    with pytest.raises(ValueError, match=f"has {len(np.unique(rounded))}$"):
        gj.fit(rounded, 12)
