"""`compare` and `report`."""

import filecmp
from argparse import Namespace
from pathlib import Path

import gmm_jax as gj
from gmm_jax.cli import display
from gmm_jax.cli.arguments import words
from gmm_jax.cli.inputs import check_targets, settings, sparing
from gmm_jax.cli.process import Exit
from gmm_jax.report import FILES


def compare(options: Namespace) -> Exit:
    if options.file is None:
        options.file, options.k = gj.dataset("faithful"), 2 if options.k is None else options.k
    check_targets([Path(options.out, name) for name in FILES], options.file)
    options.solvers = words(options.solvers)
    names = "solvers seeds init family max_passes tol labels prior checkpoint"
    study = gj.compare(options.file, options.k, **settings(options, *names.split()))
    _present(study, sparing(options.out, study.interrupted, FILES))
    if study.interrupted:
        return Exit.interrupted
    return Exit.done if study.runs["sound"].any() else Exit.unsound


def report(options: Namespace) -> Exit:
    path = Path(options.study).expanduser()
    path = path / FILES[-1] if path.is_dir() else path
    folder = Path(options.out or path.parent)
    check_targets([folder / name for name in FILES[:-1]], path)
    study, copy = gj.load_study(path), folder.expanduser() / FILES[-1]
    if copy.exists() and not filecmp.cmp(path, copy, shallow=False):
        raise ValueError(f"{copy} is another study, and would be replaced. Give another --out.")
    _present(study, folder)
    return Exit.done


def _present(study: "gj.Study", folder: Path) -> None:
    if gj.is_leader():
        gj.write_report(study, folder)
    shown = ["solver", "best", "median", "passes", "seconds", "converged", "degenerate"]
    notes = dict.fromkeys([*study.notes, *study.best.notes])
    display.say(display.used(study.best.rows, study.best.columns), *notes, "")
    display.say(*display.table(study.summary[shown]), "", str(study.verdict), "")
    display.say(f"Wrote {', '.join(str(folder / name) for name in FILES)}.")
