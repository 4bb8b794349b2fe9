"""The estimator."""

import numbers
import re
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Self

import numpy as np
from jaxtyping import Float, Int
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metadata_routing import AutoRequestMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from gmm_jax.core import density
from gmm_jax.core.families import Family, family_named
from gmm_jax.core.params import Params
from gmm_jax.data import limits
from gmm_jax.data.checks import Dataset, check, checked_weights, counted
from gmm_jax.data.names import distinct
from gmm_jax.data.survey import GUARD
from gmm_jax.data.tables import Table, read_table
from gmm_jax.estimator import attributes
from gmm_jax.estimator.starts import init_options
from gmm_jax.fitting import online, options
from gmm_jax.fitting.fit import fit
from gmm_jax.fitting.result import Fit
from gmm_jax.fitting.scoring import draw, score

TOL, MAX_ITER = 1e-9, 2000
# scikit-learn's tolerance is the gain of one EM step, and that of `fit` is the gain of a thousand.
STEPS_IN_TOL = 1000
PREVENTION = " Setting reg_covar keeps components from collapsing."
# Advice in a fit's notes and errors that names options which this class lacks.
_OTHER_INTERFACES = re.compile(
    r' with --drop( ".*?")? \(drop=\)| A prior prevents that\.|, unless it has a prior \(.*?\)'
)


class GaussianMixture(AutoRequestMixin, DensityMixin, BaseEstimator):
    """`sklearn.mixture.GaussianMixture`, with weights, NaN cells, 14 families and `partial_fit`.

    The settings are the same, but five defaults differ. With ``n_init`` and ``init_params`` left
    as None it searches past local optima. With ``reg_covar`` as None the guard against collapse
    follows the data's units. ``tol`` and ``max_iter`` let it converge.
    """

    weights_: Float[np.ndarray, " components"]
    means_: Float[np.ndarray, "components dims"]

    def __init__(
        self,
        n_components: int = 1,
        *,
        covariance_type: str = "full",
        tol: float = TOL,
        reg_covar: float | None = None,
        max_iter: int = MAX_ITER,
        n_init: int | None = None,
        init_params: str | None = None,
        weights_init: Any = None,
        means_init: Any = None,
        precisions_init: Any = None,
        random_state: Any = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
    ) -> None:
        self.n_components, self.covariance_type = n_components, covariance_type
        self.tol, self.reg_covar, self.max_iter = tol, reg_covar, max_iter
        self.n_init, self.init_params, self.weights_init = n_init, init_params, weights_init
        self.means_init, self.precisions_init = means_init, precisions_init
        self.random_state, self.warm_start = random_state, warm_start
        self.verbose, self.verbose_interval = verbose, verbose_interval

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        warm = self.warm_start and hasattr(self, "means_")
        data = self._dataset(X, sample_weight, reset=not warm)
        try:
            result = self._solve(data, warm)
        except ValueError as error:
            error.args = (_OTHER_INTERFACES.sub("", str(error)),)
            raise
        return self._keep(result)

    def fit_predict(self, X: Any, y: Any = None, sample_weight: Any = None) -> np.ndarray:
        return self.fit(X, y, sample_weight).predict(X)

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the first batch in full, then take one step of stepwise EM on each later one."""
        if not hasattr(self, "means_"):
            data = self._dataset(X, sample_weight, reset=True)
            first = self._solve(data)
            # Later batches could not widen a component that collapsed on this one.
            return self._keep(
                self._solve(data, prior=options.Prior()) if first.status == "degenerate" else first
            )
        x = self._rows(X)
        weights = _weights(sample_weight, len(x)) * ~np.isnan(x).all(1)
        if weights.any():
            self._step(x, weights)
        return self

    def predict(self, X: Any) -> Int[np.ndarray, " rows"]:
        return self._answer(density.labels, X)

    def predict_proba(self, X: Any) -> Float[np.ndarray, "rows components"]:
        return self._answer(density.probabilities, X)

    def score_samples(self, X: Any) -> Float[np.ndarray, " rows"]:
        return self._answer(density.log_density, X)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The mean log-likelihood of a row."""
        scores = self.score_samples(X)
        weights = _weights(sample_weight, len(scores))
        return float(np.average(scores[weights > 0], weights=weights[weights > 0]))

    def bic(self, X: Any) -> float:
        scores = self.score_samples(X)
        return float(-2 * scores.sum() + self._n_parameters() * np.log(len(scores)))

    def aic(self, X: Any) -> float:
        return float(-2 * self.score_samples(X).sum() + 2 * self._n_parameters())

    def sample(self, n_samples: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Points and their components, grouped by component."""
        params, n = (
            self._params(attributes.SPREADS),
            limits.count("n_samples", n_samples, "samples"),
        )
        points, labels = draw(params, n, self._seed())
        order = np.argsort(labels, kind="stable")
        return points[order], labels[order]

    @property
    def params_(self) -> Params:
        """The mixture that the attributes describe, for gmm-jax's other functions."""
        return self._params(("precisions_cholesky_", "covariances_", "precisions_"))

    @property
    def _family(self) -> Family:
        return family_named(self.covariance_type)

    def _n_parameters(self) -> int:
        return options.parameter_count(self._family, *np.shape(self.means_))

    def _seed(self) -> int:
        if isinstance(self.random_state, numbers.Integral):
            return int(self.random_state)
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _rows(self, X: Any, reset: bool = False, fewest: int = 1) -> Float[np.ndarray, "rows dims"]:
        X = X.astype(float).filled(np.nan) if np.ma.is_masked(X) else X
        checks = {"dtype": [np.float64, np.float32], "ensure_all_finite": "allow-nan"}
        return validate_data(self, X, reset=reset, ensure_min_samples=fewest, **checks)

    def _dataset(self, X: Any, sample_weight: Any, reset: bool) -> Dataset:
        x = self._rows(X, reset, fewest=2)
        names = distinct(getattr(self, "feature_names_in_", [""] * x.shape[1]))
        weights = None if sample_weight is None else _weights(sample_weight, len(x))
        return counted(check(Table(x, names), weights))

    def _answer(self, answer: Callable[..., Any], X: Any) -> np.ndarray:
        params, x = self.params_, self._rows(X)
        if x.shape[1] != params.means.shape[1]:
            raise ValueError(f"X has {x.shape[1]} features, but means_ has {params.means.shape[1]}")
        return score(answer, params, read_table(x))

    def _solve(self, data: Dataset, warm: bool = False, prior: Any = None) -> Fit:
        for name, least in {"n_components": 1, "max_iter": 0, "verbose_interval": 1}.items():
            limits.count(name, getattr(self, name), least=least)
        limits.count("n_init", 1 if self.n_init is None else self.n_init)
        tol = limits.number("tol", self.tol) * STEPS_IN_TOL
        ridge = None if self.reg_covar is None else limits.number("reg_covar", self.reg_covar)
        x, guard = data.values, 0.0
        if ridge is None and self._family.spherical and (np.nanmin(x, 0) == np.nanmax(x, 0)).any():
            # A plain fit gives a constant column its own variance, but this family has only one.
            guard = GUARD * float(np.nanvar(x, 0).mean())
            ridge = guard or None
        seed = self._seed()
        start: Any = {"init": self.params_} if warm else init_options(self, data, seed, ridge)
        # Whoever sets both a start and an end expects the iterations to be EM's.
        plain_em = start and (self.tol, self.max_iter) != (TOL, MAX_ITER)
        most = min(self.max_iter, limits.LIMITS["passes"])
        result = fit(
            data, self.n_components, family=self.covariance_type, solver="em" if plain_em else None,
            seed=seed, max_passes=most, tol=tol, ridge=ridge, prior=prior,
            progress=bool(self.verbose), **start,
        )  # fmt: skip
        if plain_em and result.status == "budget" and result.passes:
            # A loop of warm starts may never take three steps in one call.
            calm = abs(np.diff(result.trace.objective[-2:])) < self.tol
            result = replace(result, status="converged") if calm.any() else result
        if guard and result.params.scales.min() ** 2 < 2 * guard:
            return replace(result, status="degenerate", notes=("Use fewer components.",))
        return result

    def _step(self, x: Float[np.ndarray, "rows dims"], weights: Float[np.ndarray, " rows"]) -> None:
        seen = getattr(self, "n_samples_seen_", weights.sum())
        old = online.revived(self.params_, self.covariance_type, x, weights, seen)
        self._guard: Any = online.guard_for(old, x, getattr(self, "_guard", None))
        ridge = self._guard if self.reg_covar is None else self.reg_covar
        new, bound = online.update(old, self._family, x, weights, seen, ridge)
        self._store(new)
        self.n_samples_seen_, self.n_iter_ = seen + weights.sum(), getattr(self, "n_iter_", 0) + 1
        self.converged_, self.lower_bound_, self.lower_bounds_ = False, bound, [bound]
        if (fell := online.collapsed(new, self._guard) & ~online.collapsed(old, self._guard)).any():
            message = (
                f"A component has collapsed in column {fell.any(0).argmax()}, counting from 0."
            )
            warnings.warn(message + PREVENTION, ConvergenceWarning, stacklevel=3)

    def _keep(self, result: Fit) -> Self:
        self._store(result.params)
        self._guard = None
        self.converged_, self.n_iter_ = result.status == "converged", int(result.passes)
        self.lower_bound_ = result.log_likelihood / result.weight
        self.lower_bounds_ = result.trace.objective[1:].tolist()
        self.n_samples_seen_ = result.weight
        if self.verbose:
            for i in range(
                self.verbose_interval, len(self.lower_bounds_) + 1, self.verbose_interval
            ):
                print(f"  Iteration {i}: {self.lower_bounds_[i - 1]:.6f}")
            print(result)
        if result.status == "interrupted":
            # A grid search must stop too. The attributes hold the best point so far.
            raise KeyboardInterrupt
        if result.status == "budget" and self.max_iter:
            message = f"The fit did not converge in {self.max_iter} iterations."
            message += f" Raise max_iter, or tol: it is {self.tol:g}, and scikit-learn's is 1e-3."
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        elif result.status in ("degenerate", "non_finite"):
            # Notes on the data come before the cause.
            notes = _OTHER_INTERFACES.sub("", " ".join(result.notes[::-1]))
            message = f"The fit is {result.status}. {notes}{PREVENTION * result.collapsed}"
            warnings.warn(message, ConvergenceWarning, stacklevel=3)
        return self

    def _store(self, params: Params) -> None:
        self.weights_, self.means_ = np.array(params.weights), np.array(params.means)
        self._scales, self._spreads = params.scales, attributes.spreads(params, self._family)
        for name, array in self._spreads.items():
            setattr(self, name, array.copy())

    def _params(self, preferred: tuple[str, ...]) -> Params:
        """The attributes as they are now. Of those for the covariances, one set by hand counts."""
        check_is_fitted(self, ["weights_", "means_"])
        means, fitted = np.asarray(self.means_, float), getattr(self, "_spreads", {})
        for name in preferred:
            if hasattr(self, name) and not np.array_equal(
                getattr(self, name), fitted.get(name, [])
            ):
                scales = attributes.scales_from(
                    name, getattr(self, name), self._family, *means.shape
                )
                return attributes.assemble(self.weights_, means, scales)
        check_is_fitted(self, "covariances_")
        attributes.checked("means_", means, (len(self.weights_), self._scales.shape[1]))
        attributes.checked(
            "covariances_", fitted["covariances_"], attributes.shape_of(self._family, *means.shape)
        )
        return attributes.assemble(self.weights_, means, self._scales)


def _weights(sample_weight: Any, rows: int) -> Float[np.ndarray, " rows"]:
    weights = np.asarray(1 if sample_weight is None else sample_weight, float)
    weights = np.full(rows, weights) if weights.ndim == 0 else weights
    return checked_weights(attributes.checked("sample_weight", weights, (rows,)))
