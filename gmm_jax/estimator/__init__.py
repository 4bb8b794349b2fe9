"""scikit-learn's `GaussianMixture`, fitted by gmm-jax."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ImportError("gmm_jax.estimator needs scikit-learn. Run: pip install scikit-learn")

from gmm_jax.estimator.mixture import GaussianMixture

__all__ = ["GaussianMixture"]


def __getattr__(name: str) -> None:
    if name == "BayesianGaussianMixture":
        raise ImportError(f"for {name}, use gmm_jax.fit(x, k, prior=Prior(variational=True))")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
