"""The tables of a study: a row a run, a row a solver, a row an optimum."""

__lazy_modules__ = ["pandas"]


import numpy as np
import pandas as pd

from gmm_jax.comparison.duel import Record
from gmm_jax.engine.driver import Outcome
from gmm_jax.engine.monitor import Status

STATUSES = [status.name for status in Status if status not in (Status.running, Status.inexact)]


def run_table(
    outcomes: dict[str, Outcome],
    records: dict[str, Record],
    seconds_a_pass: dict[str, float],
    starts: list[int],
    margin: float,
) -> pd.DataFrame:
    """A start's target is the best sound objective that any solver reached, less ``margin``."""
    target, parts = np.max([record.height for record in records.values()], 0) - margin, []
    for name, outcome in outcomes.items():
        needed = records[name].passes_to(target)
        needed[np.isinf(needed)] = np.nan
        columns = {
            "solver": name,
            "seed": np.arange(len(starts)),
            "log_likelihood": outcome.log_likelihood,
            "passes": outcome.passes,
            "status": outcome.status,
            "seconds": outcome.passes * seconds_a_pass[name],
            "objective": outcome.objective,
            "sound": outcome.sound,
            "passes_to_target": needed,
            "seconds_to_target": needed * seconds_a_pass[name],
            "start": starts,
        }
        parts.append(pd.DataFrame(columns))
    runs = pd.concat(parts, ignore_index=True)
    return runs.assign(optimum=_number_optima(runs, margin))


def _number_optima(runs: pd.DataFrame, margin: float) -> np.ndarray:
    """From 1, the highest. Only a converged run shows an optimum, since one that was cut short
    may be anywhere. Any sound run level with an optimum has found it, and the rest get 0."""
    numbers, objective = np.zeros(len(runs), int), runs["objective"].to_numpy()
    sound, converged = runs["sound"].to_numpy(), (runs["status"] == "converged").to_numpy()
    while (left := sound & converged & (numbers == 0)).any():
        level = np.abs(objective - objective[left].max()) <= margin
        numbers[sound & level & (numbers == 0)] = numbers.max() + 1
    return numbers


def optimum_table(runs: pd.DataFrame) -> pd.DataFrame:
    found = runs[runs["optimum"] > 0]
    counts = pd.crosstab(found["optimum"], found["solver"])
    counts = counts.reindex(columns=runs["solver"].unique(), fill_value=0)
    heights = found.groupby("optimum")[["log_likelihood", "objective"]].max()
    return pd.concat([heights, counts], axis=1)


def solver_table(
    runs: pd.DataFrame, costs: pd.DataFrame, tuning: pd.DataFrame, held_out: pd.DataFrame
) -> pd.DataFrame:
    """Likelihoods are over sound runs, and costs are medians."""
    every, sound = runs.groupby("solver"), runs[runs["sound"]].groupby("solver")
    columns = {
        "best": sound["log_likelihood"].max(),
        "median": sound["log_likelihood"].median(),
        "passes": every["passes"].median(),
        "seconds": every["seconds"].median(),
        "reached_target": every["passes_to_target"].count(),
        "passes_to_target": every["passes_to_target"].median(),
        "seconds_to_target": every["seconds_to_target"].median(),
        **{status: (runs["status"] == status).groupby(runs["solver"]).sum() for status in STATUSES},
        "learning_rate": tuning[tuning["chosen"].astype(bool)].set_index("solver")["rate"],
        "held_out": held_out["held_out"].astype(float).groupby(held_out["solver"]).median(),
    }
    costs = costs.set_index("solver")
    return pd.DataFrame(columns, index=costs.index).join(costs).infer_objects().reset_index()


def few_starts(runs: pd.DataFrame) -> str | None:
    """How few of the starts are distinct, if it is half or fewer."""
    seeds, distinct = runs["seed"].nunique(), runs["start"].nunique()
    if distinct > seeds / 2:
        return None
    if distinct == 1:
        return f"all {seeds} starts were the same"
    return f"only {distinct} of the {seeds} starts were distinct"


def cautions(runs: pd.DataFrame, from_k_means: bool) -> list[str]:
    """What a reader should know before trusting the verdict."""
    seeds, notes = runs["seed"].nunique(), []
    if few := few_starts(runs):
        advice = " For more variety, use --init random-rows (init=)." * from_k_means
        notes.append(f"{few.capitalize()}.{advice}")
    if sum(name.partition("-")[0] == "optax" for name in runs["solver"].unique()) > 1:
        notes.append("Finished optimisers have no names. To name them, pass {name: optimiser}.")
    endings = {
        "budget": "Out of passes before converging: {}. --max-passes (max_passes=) allows more.",
        "degenerate": "A component collapsed, so the run cannot win: {}.",
        "non_finite": "Left the range of finite numbers, so the run cannot win: {}.",
    }
    for status, note in endings.items():
        counts = runs.loc[runs["status"] == status, "solver"].value_counts(sort=False)
        if listing := [f"{name} in {count} of {seeds} runs" for name, count in counts.items()]:
            notes.append(note.format(", ".join(listing)))
    return notes
