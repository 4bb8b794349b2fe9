"""Mixture arithmetic done the slow, plain way with SciPy, to judge the package by."""

import numpy as np
import pytest
from scipy.special import logsumexp
from scipy.stats import multivariate_normal

import gmm_jax as gj

FAITHFUL = np.loadtxt(gj.dataset("faithful"), delimiter=",", skiprows=1)
IRIS = np.loadtxt(gj.dataset("iris"), delimiter=",", skiprows=1, usecols=range(4))


def log_joint(params, x):
    """log πₖ N(x; μₖ, Σₖ) as (rows, components), over the cells that each row has."""
    x = np.asarray(x, float).reshape(len(x), -1)
    out, seen = np.zeros((len(x), len(params.weights))), ~np.isnan(x)
    for pattern in np.unique(seen, axis=0):
        rows = (seen == pattern).all(1)
        for k, (mean, cov) in enumerate(zip(params.means, params.covariances, strict=True)):
            if pattern.any():
                root = np.linalg.cholesky(np.asarray(cov, float)[np.ix_(pattern, pattern)])
                white = np.linalg.solve(root, (x[rows][:, pattern] - np.asarray(mean)[pattern]).T)
                normal = multivariate_normal(np.zeros(pattern.sum()))
                out[rows, k] = normal.logpdf(white.T) - np.log(root.diagonal()).sum()
    return out + np.log(np.asarray(params.weights, float))


def log_density(params, x):
    return logsumexp(log_joint(params, x), 1)


def posterior(params, x):
    return np.exp(log_joint(params, x) - log_density(params, x)[:, None])


def moments_of(x, labels):
    x = np.asarray(x, float).reshape(len(x), -1)
    groups = [x[labels == k] for k in np.unique(labels)]
    return gj.Params.from_moments(
        [len(g) / len(x) for g in groups],
        [g.mean(0) for g in groups],
        [np.atleast_2d(np.cov(g.T, bias=True)) for g in groups],
    )


def thirds(x):
    """The start from splitting the rows in three by their first column."""
    rank = np.argsort(np.argsort(x[:, 0], kind="stable")) + 1
    return moments_of(x, np.ceil(3 * rank / len(x)))


def random_mixture(rng, k, dims, layout="full"):
    roots = rng.normal(size=(1 if layout == "tied" else k, dims, dims))
    covariances = roots @ roots.mT / dims + 0.3 * np.eye(dims)
    if layout == "diag":
        covariances = covariances.diagonal(axis1=1, axis2=2)
    weights = rng.dirichlet(np.full(k, 4.0))
    return gj.Params.from_moments(weights, 2 * rng.normal(size=(k, dims)), covariances)


def groups(rng, centres, sizes, widths=1.0):
    """Shuffled rows of round clusters, and their labels."""
    centres = np.asarray(centres, float)
    labels = rng.permutation(np.arange(len(centres)).repeat(sizes))
    noise = rng.normal(size=(len(labels), centres.shape[1]))
    return centres[labels] + (np.ones(len(centres)) * widths)[labels, None] * noise, labels


def assert_same_mixture(a, b, tolerance=1e-6):
    for name in ("weights", "means", "covariances"):
        np.testing.assert_allclose(
            getattr(a, name), getattr(b, name), tolerance, tolerance, err_msg=name
        )


def further(*cases):
    """Costly cases of a check that other cases make already."""
    cases = (case if isinstance(case, tuple) else (case,) for case in cases)
    return [pytest.param(*case, marks=pytest.mark.further) for case in cases]
