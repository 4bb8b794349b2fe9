"""scikit-learn's `GaussianMixture`, fitted by gmm-jax."""

from importlib.util import find_spec

if find_spec("sklearn") is None:
    raise ImportError("gmm_jax.estimator needs scikit-learn. Run: pip install scikit-learn")

from gmm_jax.estimator.mixture import GaussianMixture

__all__ = ["GaussianMixture"]
