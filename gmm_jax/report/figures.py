"""The report's figures, each as the address of an image that the page holds itself."""

import base64
import io
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from gmm_jax import plots
from gmm_jax.comparison.study import Study
from gmm_jax.plots.climb import em_trace

LOOK = {
    "font.size": 9.5,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.edgecolor": "#888888",
    "xtick.color": "#555555",
    "ytick.color": "#555555",
    # The browser sets the text, so names in any script show.
    "svg.fonttype": "none",
    "svg.hashsalt": "gmm-jax",
}
HALF, WHOLE = 4.6, 9.4
MOST_PROJECTED = 1000


def draw_all(study: Study) -> dict[str, str]:
    with matplotlib.style.context(["default", LOOK]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        return _images(study)


def _image(size: tuple[float, float], plot: Callable[..., Any], *args: Any, **options: Any) -> str:
    figure, file = Figure(figsize=size, layout="constrained"), io.BytesIO()
    plot(figure.subplots(), *args, **options)
    figure.savefig(file, format="svg", dpi=160, metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def _images(study: Study) -> dict[str, str]:
    half, rows = (HALF, 3.1), (HALF, 1.2 + 0.42 * len(study.solvers))
    images = {"endings": _image(rows, plots.endings, study)}
    if study.runs["sound"].any():
        images["finals"] = _image(rows, plots.finals, study)
        for against in ("passes", "seconds"):
            images[against] = _image(half, plots.objective, study, against)
    if len(study.pairs) and study.runs["sound"].any():
        images["paired"] = _image((WHOLE, 1 + 0.36 * len(study.pairs)), plots.paired, study)
        images["gap"] = _image(half, plots.objective, study, gap=True)
        images["profile"] = _image(half, plots.profile, study)
    if em_trace(study) is not None:
        images["bound"] = _image((WHOLE, 2.8), plots.bound, study)

    shown, dims = (study.best, study.sample), len(study.best.columns)
    if dims == 1:
        return images | {"model": _image((WHOLE, 3.4), plots.responsibilities, *shown)}
    level = np.fmin.reduce(study.sample) == np.fmax.reduce(study.sample)
    varying = np.argsort(level, kind="stable")[:2].tolist()
    first = varying if dims > MOST_PROJECTED else None
    images["model"] = _image((HALF, 3.9), plots.responsibilities, *shown, first)
    images["contours"] = _image((HALF, 3.9), plots.contours, *shown, varying)
    return images
