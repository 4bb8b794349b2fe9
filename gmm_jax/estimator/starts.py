"""The starts that scikit-learn's ``init_params`` and ``*_init`` settings describe."""

from typing import Any

import numpy as np

from gmm_jax.core.params import Params
from gmm_jax.data.checks import Dataset
from gmm_jax.engine.runtime import pick
from gmm_jax.estimator.attributes import assemble, checked, scales_from
from gmm_jax.fitting import starts
from gmm_jax.fitting.problem import Problem

KINDS = {
    None: "kmeans++",
    "kmeans": "kmeans++",
    "k-means++": "kmeans++",
    "random": "random-responsibilities",
    "random_from_data": "random-rows",
}


def init_options(model: Any, data: Dataset, seed: int, ridge: float | None) -> dict[str, Any]:
    """Arguments for `fit`. There are none if no setting speaks of starts, so that it searches."""
    if not isinstance(model.init_params, str | None) or model.init_params not in KINDS:
        names = ", ".join(filter(None, KINDS))
        raise ValueError(f"init_params must be one of {names}, not {model.init_params!r}")
    kind, count = KINDS[model.init_params], model.n_init or 1
    weights, means, precisions = model.weights_init, model.means_init, model.precisions_init
    if weights is None and means is None and precisions is None:
        plain = model.init_params is not None or model.n_init is not None
        return {"init": kind, "seeds": count} if plain else {}

    k, dims = model.n_components, data.values.shape[1]
    problem = Problem.of(data, k, model.covariance_type, ridge=ridge)
    scaling, family = problem.ground.scaling, problem.family
    if weights is not None and not np.isclose(checked("weights_init", weights, (k,)).sum(), 1):
        raise ValueError(f"weights_init should sum to 1, but sums to {np.sum(weights):g}")
    if precisions is not None:
        scales = scales_from("precisions_init", precisions, family, k, dims)
    if means is None:
        points = problem.starts(kind, seed, range(count))
    else:
        # What is not given comes from the rows nearest each mean, so that the parts agree.
        means, z = checked("means_init", means, (k, dims)), scaling.z[None]
        centres = scaling.locate(means)[None]
        shares = problem.ground.sample.weights[None]
        points = starts.around(z, shares, centres, family.layout, scaling.floor)

    def completed(point: Params) -> Params:
        return assemble(
            point.weights if weights is None else weights,
            np.asarray(point.means) if means is None else means,
            point.scales if precisions is None else scales,
        )

    points = scaling.restore(points)
    return {"init": [completed(pick(points, i)) for i in range(len(points.logits))]}
