"""Missing cells, fixed parameters, known labels, priors, and saved models."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from reference import (
    FAITHFUL,
    IRIS,
    assert_same_mixture,
    groups,
    log_density,
    log_joint,
    moments_of,
    posterior,
    thirds,
)
from scipy import stats
from scipy.special import logsumexp
from sklearn.mixture import BayesianGaussianMixture

import gmm_jax as gj
from gmm_jax.data.archive import write_archive
from gmm_jax.data.checks import load

AIR = gj.read_table(gj.dataset("airquality")).values


def conditional(params, row, k):
    """A row's mean and covariance under component k, given its observed cells."""
    gap, mean, cov = np.isnan(row), params.means[k], params.covariances[k]
    gain = cov[:, ~gap] @ np.linalg.inv(cov[np.ix_(~gap, ~gap)])
    return mean + gain @ (row - mean)[~gap], cov - gain @ cov[~gap]


@pytest.mark.parametrize("family", ["full", "tied", "diag"])
def test_an_em_step_with_missing_cells_and_weights_matches_the_textbook(family):
    weights = np.random.default_rng(0).uniform(0.5, 3, len(AIR))
    options = {"family": family, "solver": "em", "tol": 0, "weights": weights}
    old = gj.fit(AIR, 2, init="kmeans++", max_passes=1, **options).params
    fit = gj.fit(AIR, 2, init=old, max_passes=1, **options)
    shares, means, covariances = posterior(old, AIR) * weights[:, None], [], []
    for k, share in enumerate(shares.T):
        filled, doubt = map(np.array, zip(*(conditional(old, row, k) for row in AIR), strict=True))
        means.append(np.average(filled, 0, share))
        covariances.append(
            np.cov(filled.T, aweights=share, bias=True) + np.average(doubt, 0, share)
        )
    if family == "tied":
        covariances = [np.average(covariances, 0, shares.sum(0))]
    covariances = np.array(covariances) * (np.eye(4) if family == "diag" else 1)
    assert_same_mixture(fit.params, gj.Params.from_moments(shares.sum(0), means, covariances), 1e-8)
    assert fit.log_likelihood == pytest.approx(weights @ log_density(fit.params, AIR), abs=1e-8)


def test_rows_with_gaps_are_used_scored_and_imputed():
    x = np.r_[AIR, np.full((1, 4), np.nan)]
    fit = gj.fit(x, 2)
    assert (fit.status, fit.rows) == ("converged", 153)
    assert fit.notes == ("Left out 1 row with no numbers.", "Marginalised 44 missing cells.")
    assert fit.log_likelihood == pytest.approx(log_density(fit.params, AIR).sum(), abs=1e-8)
    np.testing.assert_allclose(fit.score_samples(x), log_density(fit.params, x), atol=1e-9)
    shares = posterior(fit.params, x)
    expected = [
        sum(s[k] * conditional(fit.params, row, k)[0] for k in (0, 1))
        for s, row in zip(shares, x, strict=True)
    ]
    np.testing.assert_allclose(fit.impute(x), expected, rtol=1e-9)
    np.testing.assert_array_equal(fit.impute(x)[~np.isnan(x)], x[~np.isnan(x)])


def test_weights_that_are_not_counts_give_the_same_fit_and_criteria():
    plain, shares = gj.fit(FAITHFUL, 3), gj.fit(FAITHFUL, 3, weights=np.full(272, 1 / 272))
    assert shares.status == "converged"
    assert shares.bic == pytest.approx(plain.bic, abs=1e-3)


@pytest.mark.parametrize(
    "fixed", ["weights", "means", "covariances", [0], {"means": [1], "weights": [2]}]
)
def test_fixed_parts_stay_and_all_solvers_agree_on_the_rest(fixed):
    start = thirds(FAITHFUL)
    em, *others = (
        gj.fit(FAITHFUL, 3, init=start, fixed=fixed, solver=s) for s in ("em", "qn2", "lbfgs")
    )
    every = ("weights", "means", "covariances")
    held = {fixed: slice(None)} if isinstance(fixed, str) else fixed
    held = held if isinstance(held, dict) else dict.fromkeys(every, held)
    for fit in em, *others:
        assert fit.status == "converged"
        assert fit.log_likelihood == pytest.approx(em.log_likelihood, abs=1e-3)
        for part, which in held.items():
            np.testing.assert_allclose(
                getattr(fit.params, part)[which], getattr(start, part)[which], rtol=1e-10
            )
    assert log_density(start, FAITHFUL).sum() + 1 < em.log_likelihood < -1119.214
    assert em.parameters == {"weights": 15, "means": 11, "covariances": 8, "[0]": 11}.get(
        str(fixed), 14
    )


def test_fixing_one_of_several_tied_covariances_is_refused():
    with pytest.raises(ValueError, match="ties the covariances"):
        gj.fit(FAITHFUL, 3, family="VEV", init=thirds(FAITHFUL), fixed={"covariances": [0]})


def test_known_labels_pin_their_rows_and_number_the_components():
    species = 2 - np.arange(150) // 50
    assert_same_mixture(gj.fit(IRIS, 3, labels=species).params, moments_of(IRIS, species))
    some = np.where(np.arange(150) % 10 == 0, species, -1)
    fit = gj.fit(IRIS, 3, labels=some)
    joint = log_joint(fit.params, IRIS)
    guided = np.where(some < 0, logsumexp(joint, 1), joint[np.arange(150), some])
    assert fit.trace.objective[-1] == pytest.approx(guided.mean(), abs=1e-7)
    assert fit.log_likelihood == pytest.approx(logsumexp(joint, 1).sum())
    assert (fit.predict(IRIS) == species).mean() > 0.95


@pytest.mark.parametrize("solver", ["em", "lbfgs"])
def test_a_prior_gives_the_mode_of_scipys_posterior(solver):
    mean, scale = np.array([3.0, 60.0]), np.array([[2.0, 1.0], [1.0, 90.0]])
    prior = gj.Prior(concentration=4, mean=mean, mean_strength=2, covariance=scale, dof=5)
    best = gj.fit(FAITHFUL, 3, prior=prior, solver=solver, init=thirds(FAITHFUL), tol=1e-9).params

    def log_posterior(p):
        parts = zip(p.means, p.covariances, strict=True)
        total = sum(
            stats.invwishart(5, scale).logpdf(c) + stats.multivariate_normal(mean, c / 2).logpdf(m)
            for m, c in parts
        )
        return total + stats.dirichlet([4] * 3).logpdf(p.weights) + log_density(p, FAITHFUL).sum()

    rng = np.random.default_rng(0)
    for part in "logits", "means", "scales":
        value = getattr(best, part)
        step = 1e-5 * rng.normal(size=value.shape)
        up, down = (
            log_posterior(dataclasses.replace(best, **{part: value + s})) for s in (step, -step)
        )
        assert abs(up - down) / 2e-5 < 5e-3


@pytest.mark.parametrize("solver", ["em", None])
def test_variational_bayes_matches_scikit_learn_and_switches_components_off(solver):
    x = groups(np.random.default_rng(0), [[0, 0], [8, 1], [2, 9]], [200, 150, 100])[0]
    theirs = BayesianGaussianMixture(
        n_components=6, weight_concentration_prior_type="dirichlet_distribution",
        weight_concentration_prior=1e-3, reg_covar=0, tol=1e-10, max_iter=5000, random_state=0,
    ).fit(x)  # fmt: skip
    fit = gj.fit(x, 6, prior=gj.Prior(concentration=1e-3, variational=True), solver=solver)
    order = np.argsort(theirs.means_[:, 0])
    expected = gj.Params.from_moments(
        theirs.weights_[order], theirs.means_[order], theirs.covariances_[order]
    )
    assert fit.status == "converged"
    assert_same_mixture(fit.params, expected, 1e-4)
    assert "switched off 3 of 6" in fit.notes[-1]
    assert fit.log_likelihood == pytest.approx(log_density(fit.params, x).sum())


@pytest.mark.parametrize("family", ["full", "tied", "diag"])
def test_variational_bayes_climbs_its_evidence_bound(family):
    fit = gj.fit(
        FAITHFUL,
        6,
        family=family,
        prior=gj.Prior(variational=True),
        solver="em",
        init="kmeans++",
        max_passes=100,
        tol=0,
    )
    assert np.diff(fit.trace.objective[1:]).min() > -1e-12


def test_the_evidence_bound_of_one_component_is_the_exact_evidence():
    x, mean, scale, dof, strength = (
        FAITHFUL[:30],
        np.array([3.0, 70.0]),
        np.diag([1.0, 50.0]),
        4,
        0.5,
    )
    prior = gj.Prior(mean=mean, covariance=scale, dof=dof, mean_strength=strength, variational=True)
    evidence = 0.0
    for row in x:
        shape = scale * (strength + 1) / strength / (dof - 1)
        evidence += stats.multivariate_t(mean, shape, dof - 1).logpdf(row)
        scale = scale + strength / (strength + 1) * np.outer(row - mean, row - mean)
        mean, strength, dof = (strength * mean + row) / (strength + 1), strength + 1, dof + 1
    assert 30 * gj.fit(x, 1, prior=prior, solver="em", init="kmeans++").trace.objective[
        -1
    ] == pytest.approx(evidence)


def test_a_saved_model_comes_back_whole(tmp_path):
    fit = gj.fit(gj.dataset("iris"), 3)
    fit.save(tmp_path / "model")
    back = gj.load(tmp_path / "model")
    for field in dataclasses.fields(fit):
        ours, theirs = getattr(fit, field.name), getattr(back, field.name)
        np.testing.assert_equal(
            *((vars(ours), vars(theirs)) if field.name == "params" else (ours, theirs))
        )


def test_a_model_in_format_1_still_opens():
    fit = gj.load(Path(__file__).parent / "formats" / "model-1.gmm")
    assert (fit.columns, fit.family, fit.status) == (("eruptions", "waiting"), "full", "converged")
    assert fit.score_samples(FAITHFUL).sum() == pytest.approx(-1130.264, abs=1e-3)


def test_a_model_with_parts_missing_or_from_a_later_version_is_refused(tmp_path):
    meta, arrays = gj.fit(FAITHFUL, 3).to_arrays()
    for version, kept, cause in [
        (1, arrays | {"means": arrays["means"][:2]}, "damaged"),
        (99, arrays, "newer"),
    ]:
        write_archive(tmp_path / "model", "model", version, meta, kept)
        with pytest.raises(ValueError, match=cause):
            gj.load(tmp_path / "model")


def test_labels_know_every_spelling_of_missing():
    spelled = np.array(["a", "b", "?", " N/A", "nan", "-1", "", "NULL"] * 34)
    numbered = np.array([0, 1] + [-1] * 6)[np.arange(272) % 8]
    np.testing.assert_array_equal(load(FAITHFUL, labels=spelled).labels, numbered)


@pytest.mark.parametrize("fixed", [{"means": np.array([False, False, True])}, [False, False, True]])
def test_a_mask_fixes_the_components_that_it_marks(fixed):
    start = gj.Params.from_moments([1, 1, 1], IRIS[[0, 60, 120]], [np.eye(4)] * 3)
    moved = gj.fit(IRIS, init=start, fixed=fixed, max_passes=3).params.means - start.means
    assert (np.abs(moved).max(1) < 1e-12).tolist() == [False, False, True]


def test_tiny_weights_give_the_same_fit_or_are_refused():
    fit = gj.fit(FAITHFUL, 2, weights=np.full(272, 1e-22))
    assert (fit.status, round(fit.log_likelihood / 1e-22, 3)) == ("converged", -1130.264)
    with pytest.raises(ValueError, match="largest weight is 1e-40"):
        gj.fit(FAITHFUL, 2, weights=np.full(272, 1e-40))


@pytest.mark.parametrize("stored", ["float32", "float64"])
def test_float32_passes_lose_nothing_to_a_large_mean(stored):
    x = (FAITHFUL + 1e5).astype(stored)
    best = gj.fit(x.astype(float), 2).log_likelihood
    for fit in gj.fit(x, 2, dtype="float32"), gj.fit_groups(x, 2, [0] * 272, dtype="float32")[0]:
        assert fit.log_likelihood == pytest.approx(best, abs=2e-3)
        assert log_density(fit.params, x.astype(float)).sum() == pytest.approx(best, abs=2e-3)


@pytest.mark.parametrize("family", ["tied", "diag", "spherical", "VEV", "VVE"])
def test_only_covariances_of_the_family_can_be_fixed(family):
    outside = moments_of(IRIS, np.arange(150) // 50)
    with pytest.raises(ValueError, match="not in the family"):
        gj.fit(IRIS, init=outside, fixed="covariances", family=family)
    inside = gj.fit(IRIS, init=outside, family=family, max_passes=3).params
    held = gj.fit(IRIS, init=inside, fixed="covariances", family=family, max_passes=3).params
    np.testing.assert_allclose(held.covariances, inside.covariances, atol=1e-8)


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
