import numpy as np
import pytest
from reference import FAITHFUL, IRIS, further, log_density, thirds
from sklearn.mixture import GaussianMixture

import gmm_jax as gj

# Log-likelihood and parameter count on Old Faithful and on iris, from mclust 6.0.0's me() at
# K = 3 with tolerance 1e-12, started from `thirds`.
MCLUST = {
    "EII": [(-1663.5396, 9), (-401.802176, 15)],
    "VII": [(-1637.434418, 11), (-384.314095, 17)],
    "EEI": [(-1133.4554, 10), (-361.425522, 18)],
    "VEI": [(-1132.666843, 12), (-339.468727, 20)],
    "EVI": [(-1132.422439, 12), (-340.085581, 24)],
    "VVI": [(-1131.818535, 14), (-306.860461, 26)],
    "EEE": [(-1126.315928, 11), (-256.354043, 24)],
    "VEE": [(-1124.528182, 13), (-237.560163, 26)],
    "EVE": [(-1124.831852, 13), (-257.661888, 30)],
    "VVE": [(-1122.796845, 15), (-238.059623, 32)],
    "EEV": [(-1126.163266, 13), (-214.850379, 36)],
    "VEV": [(-1122.54939, 15), (-186.073283, 38)],
    "EVV": [(-1124.12724, 15), (-205.535881, 42)],
    "VVV": [(-1119.213971, 17), (-180.185477, 44)],
}


@pytest.mark.parametrize("table", [*further(0), 1], ids=["faithful", "iris"])
@pytest.mark.parametrize("family", MCLUST)
def test_em_reaches_mclusts_likelihood_monotonically(family, table):
    x, (expected, parameters) = (FAITHFUL, IRIS)[table], MCLUST[family][table]
    fit = gj.fit(x, 3, family=family, solver="em", init=thirds(x))
    assert (fit.status, fit.parameters) == ("converged", parameters)
    assert fit.log_likelihood == pytest.approx(log_density(fit.params, x).sum(), abs=1e-8)
    assert (fit.trace.objective[:-1] <= fit.trace.bound[1:] + 1e-12).all()
    assert (fit.trace.bound[1:] <= fit.trace.objective[1:] + 1e-12).all()
    assert_in_family(fit.params, family)
    # mclust's inner iteration stops short in VVE.
    assert expected - 1e-3 < fit.log_likelihood < (np.inf if family == "VVE" else expected + 1e-3)


def assert_in_family(params, family):
    covariances = params.covariances
    values = np.linalg.eigvalsh(covariances)
    volumes = values.prod(1, keepdims=True) ** (1 / values.shape[1])
    if family[0] == "E":
        np.testing.assert_allclose(volumes / volumes[0], 1, rtol=1e-8)
    if family[1] != "V":
        shape = 1 if family[1] == "I" else values[0] / volumes[0]
        np.testing.assert_allclose(values / volumes / shape, 1, rtol=1e-7)
    if family[2] == "E":
        np.testing.assert_allclose(
            covariances @ covariances[0], covariances[0] @ covariances, atol=1e-8
        )
    if family[2] == "I":
        assert not np.tril(covariances, -1).any()


@pytest.mark.parametrize("family", MCLUST)
def test_gradient_ascent_reaches_an_optimum_of_em_within_the_family(family):
    best = gj.fit(IRIS, 3, family=family, solver="em", init=thirds(IRIS))
    params, noise = best.params, np.random.default_rng(0).normal(size=(3, 4, 1)) / 20
    shaken = gj.Params.from_moments(
        params.weights, params.means + 0.03, params.covariances + noise @ noise.mT
    )
    fit = gj.fit(IRIS, 3, family=family, solver="lbfgs", init=shaken)
    assert fit.status == "converged"
    # It may find a higher optimum, but must end where EM, which matches mclust, gains nothing.
    assert fit.log_likelihood > best.log_likelihood - 1e-3
    polished = gj.fit(IRIS, 3, family=family, solver="em", init=fit.params)
    assert polished.log_likelihood == pytest.approx(fit.log_likelihood, abs=1e-4)
    assert_in_family(fit.params, family)


@pytest.mark.filterwarnings("ignore:Best performing initialization did not converge")
@pytest.mark.parametrize("family", ["full", "tied", "diag", "spherical"])
def test_twenty_iterations_match_scikit_learn(family):
    means, weights = IRIS[[10, 60, 110]], np.full(3, 1 / 3)
    precisions = {
        "full": [np.eye(4)] * 3,
        "tied": np.eye(4),
        "diag": np.ones((3, 4)),
        "spherical": np.ones(3),
    }
    theirs = GaussianMixture(
        3, covariance_type=family, reg_covar=0, tol=0, max_iter=20,
        weights_init=weights, means_init=means, precisions_init=precisions[family],
    ).fit(IRIS)  # fmt: skip
    start = gj.Params.from_moments(weights, means, [np.eye(4)] * 3)
    fit = gj.fit(IRIS, 3, family=family, solver="em", init=start, max_passes=20, tol=0)
    assert (fit.passes, fit.status) == (20, "budget")
    assert fit.log_likelihood / 150 == pytest.approx(theirs.score(IRIS), abs=1e-8)
    assert fit.bic == pytest.approx(theirs.bic(IRIS), abs=1e-5)
    np.testing.assert_allclose(fit.params.means, theirs.means_, atol=1e-7)
