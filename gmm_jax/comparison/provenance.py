"""What it takes to repeat a comparison."""

import platform
from importlib import metadata
from typing import Any

import jax

from gmm_jax.comparison.arena import Arena
from gmm_jax.comparison.entrants import describe
from gmm_jax.core.device import devices, on_cpu
from gmm_jax.data.output import plural
from gmm_jax.engine.runtime import cores
from gmm_jax.solvers import SOLVERS

PACKAGES = ("gmm-jax", "jax", "jaxlib", "optax", "numpy", "scipy")


def settings_of(
    arena: Arena, named: dict[str, Any], seeds: int, held_out: float, given: dict[str, Any]
) -> dict[str, Any]:
    """JSON values. ``call`` repeats the comparison, with a name in place of each object given."""
    problem, data = arena.problem, arena.problem.ground.data
    options = {
        "seeds": seeds,
        "seed": arena.seed,
        "init": arena.init if isinstance(arena.init, str) else "given",
        "family": problem.family_name,
        "max_passes": int(arena.budget.max_passes),
        "tol": float(arena.budget.tol),
        "margin": arena.margin,
        "held_out": held_out,
        "dtype": problem.ground.precision.last,
    }
    built_in = {id(solver): repr(name) for name, solver in SOLVERS.items()}
    solvers = {repr(name): built_in.get(id(solver), "...") for name, solver in named.items()}
    listing = ", ".join(f"{name}: {solver}" for name, solver in solvers.items())
    plain = all(name == solver for name, solver in solvers.items())
    words = {"solvers": repr(list(named)) if plain else f"{{{listing}}}"}
    words |= {name: repr(value) for name, value in options.items()}
    if data.table.named:
        words["columns"] = repr(list(data.table.columns))
    else:
        words |= {n: repr(given[n]) for n in ("columns", "drop") if given[n] is not None}
    objects = {"weights": data.weights, "labels": data.labels, "prior": problem.prior}
    for name, value in (objects | {"fixed": problem.fixed, "init": arena.init}).items():
        if value is not None:
            words[name] = repr(given[name]) if isinstance(given.get(name), str) else name
    source = data.table.source
    first = repr(source) if source else "x"
    call = f"gj.compare({first}, {problem.k}, {', '.join(map('='.join, words.items()))})"

    with jax.default_device(arena.schedule.device):
        accelerators = f"{len(devices())} × {devices()[0].device_kind}"
        machine = plural(cores(), "CPU core") if on_cpu() else accelerators
    if jax.process_count() > 1:
        machine = f"{jax.process_count()} processes, each with {machine}"
    return {
        "source": source,
        "k": problem.k,
        **options,
        "solvers": {name: describe(solver) for name, solver in named.items()},
        "fixed": problem.fixed is not None,
        "prior": problem.prior and repr(problem.prior),
        "call": call,
        "machine": f"{machine}, {platform.system()} {platform.machine()}",
        "versions": {"python": platform.python_version()} | {p: _version(p) for p in PACKAGES},
    }


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
