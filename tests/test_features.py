"""Missing cells, fixed parameters, known labels and priors."""

import dataclasses

import numpy as np
import pytest
from reference import (
    FAITHFUL,
    IRIS,
    assert_same_mixture,
    further,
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

AIR = gj.read_table(gj.dataset("airquality")).values


def conditional(params, row, k):
    """A row's mean and covariance under component k, given its observed cells."""
    gap, mean, cov = np.isnan(row), params.means[k], params.covariances[k]
    gain = cov[:, ~gap] @ np.linalg.inv(cov[np.ix_(~gap, ~gap)])
    return mean + gain @ (row - mean)[~gap], cov - gain @ cov[~gap]


@pytest.mark.parametrize("family", ["full", *further("tied", "diag")])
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


@pytest.mark.parametrize("family", ["full", *further("tied", "diag")])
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


@pytest.mark.parametrize("fixed", [{"means": np.array([False, False, True])}, [False, False, True]])
def test_a_mask_fixes_the_components_that_it_marks(fixed):
    start = gj.Params.from_moments([1, 1, 1], IRIS[[0, 60, 120]], [np.eye(4)] * 3)
    moved = gj.fit(IRIS, init=start, fixed=fixed, max_passes=3).params.means - start.means
    assert (np.abs(moved).max(1) < 1e-12).tolist() == [False, False, True]


@pytest.mark.parametrize("family", ["tied", "spherical", *further("diag", "VEV", "VVE")])
def test_only_covariances_of_the_family_can_be_fixed(family):
    outside = moments_of(IRIS, np.arange(150) // 50)
    with pytest.raises(ValueError, match="not in the family"):
        gj.fit(IRIS, init=outside, fixed="covariances", family=family)
    inside = gj.fit(IRIS, init=outside, family=family, solver="em", max_passes=3).params
    held = gj.fit(IRIS, init=inside, fixed="covariances", family=family, max_passes=3).params
    np.testing.assert_allclose(held.covariances, inside.covariances, atol=1e-8)


def test_a_free_component_can_collapse_beside_a_fixed_one():
    x, means = np.r_[FAITHFUL, [[8, 20]] * 10], [[2, 55], [4.5, 80], [8, 20]]
    start = gj.Params.from_moments([0.3, 0.6, 0.1], means, [np.diag([0.1, 30])] * 3)
    assert [gj.fit(x, init=start, fixed=[k]).sound for k in (0, 2)] == [False, True]


def test_the_default_prior_copes_with_collinear_columns_and_few_rows():
    plain, summed = (
        gj.fit(x, 2, prior=gj.Prior()) for x in (FAITHFUL, np.c_[FAITHFUL, FAITHFUL.sum(1)])
    )
    assert summed.status == "converged"
    assert_same_mixture(gj.marginal(summed.params, [0, 1]), plain.params, 1e-4)
    assert gj.fit(IRIS[::40], 1, prior=gj.Prior()).status == "converged"


def test_spelling_out_the_priors_mean_changes_nothing_beside_a_constant_column():
    x = np.c_[FAITHFUL, np.ones(272)]
    default, spelled = (gj.fit(x, 2, prior=gj.Prior(mean=m)) for m in (None, x.mean(0)))
    assert spelled.bic == pytest.approx(default.bic, abs=1e-4)


def test_components_that_a_prior_leaves_on_single_values_are_named():
    x = np.c_[FAITHFUL[:, 0] > 3, FAITHFUL[:, 1]]
    fit = gj.fit(x, 2, prior=gj.Prior())
    assert '2 components are narrower than the step that column "x1"' in fit.notes[-1]
