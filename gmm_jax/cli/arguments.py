"""The commands and their options. An option that is not given keeps the library's default."""

__lazy_modules__ = ["importlib.metadata"]

import argparse
from importlib.metadata import version
from typing import Any, NoReturn


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}. See {self.prog} --help.")


class Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        print("gmm-jax", version("gmm-jax"))
        parser.exit()


def components(text: str) -> list[int]:
    """5, 1-9 or 2,4,8."""
    spans = [[int(end) for end in part.split("-", 1)] for part in text.split(",")]
    if not all(1 <= span[0] <= span[-1] <= 2**14 for span in spans):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 5, 1-9 or 2,4,8")
    return [k for span in spans for k in range(span[0], span[-1] + 1)]


def address(text: str) -> str:
    host, _, port = text.rpartition(":")
    if not (host and port.isdigit() and 0 < int(port) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not HOST:PORT")
    return text


def words(lists: list[str] | None) -> list[str] | None:
    """The items of an option that takes them apart or with commas between."""
    return lists and [word.strip() for item in lists for word in item.split(",")]


def given(options: argparse.Namespace, *names: str) -> dict[str, Any]:
    """Those of these options that the user set, as keyword arguments."""
    return {name: value for name in names if (value := getattr(options, name)) is not None}


def _many(metavar: str, help: str) -> dict[str, Any]:
    return {"action": "extend", "nargs": "+", "metavar": metavar, "help": help}


def _whole(metavar: str, help: str) -> dict[str, Any]:
    return {"type": int, "metavar": metavar, "help": help}


FAMILIES = "full, tied, diag, spherical, or one of mclust's 14 names such as VEV"
OPTIONS: dict[str, dict[str, Any]] = {
    "file": {"metavar": "FILE", "help": "CSV, TSV, Parquet, .xlsx or .npy"},
    "model": {"metavar": "MODEL", "help": "a file written by fit --save or select --save"},
    "-k": _whole("K", "the number of components (default: chosen by BIC)"),
    "--family": {"help": f"{FAMILIES} (default: full)"},
    "--init": {"help": "the kind of start: kmeans++, random-rows or random-responsibilities"},
    "--seed": _whole("N", "the random seed (default: 0)"),
    "--max-passes": _whole("N", "the most passes over the data in one run (default: 2000)"),
    "--tol": {"type": float, "help": "stop when this much a row is left to gain (default: 1e-6)"},
    "--columns": _many("NAME", "the columns to use (default: all that hold numbers)"),
    "--drop": _many("NAME", "columns to leave out"),
    "--weights": {"metavar": "COLUMN", "help": "a column of row weights"},
    "--labels": {"metavar": "COLUMN", "help": "a column of known components, empty if unknown"},
    "--by": {"metavar": "COLUMN", "help": "fit one mixture for each value of this column"},
    "--prior": {
        "nargs": "?",
        "const": "conjugate",
        "choices": ["conjugate", "variational"],
        "help": "a conjugate prior against collapse, or variational Bayes for a given -k",
    },
    "--dtype": {"choices": ["float32", "float64"], "help": "the precision of a pass"},
    "--checkpoint": {"metavar": "DIR", "help": "save progress here, and resume from it"},
    "--json": {"action": "store_true", "help": "print the result as JSON"},
    "--save": {"metavar": "MODEL", "help": "save the model to this file"},
    "--coordinator": {"type": address, "metavar": "HOST:PORT", "help": "process 0's address"},
    "--processes": _whole("N", "how many processes share the rows"),
    "--process": _whole("I", "this process's number, from 0"),
    "--out": {"metavar": "FILE", "help": "a .csv, .tsv, .xlsx or .parquet file (default: print)"},
}
FITTING = "--columns --drop --weights --seed --dtype"
CLUSTER = "--coordinator --processes --process"
RUNNING = "--family --init --max-passes --tol --labels --prior --checkpoint"


def parser() -> Parser:
    top = Parser(
        prog="gmm-jax",
        description="Fit Gaussian mixtures, and compare the ways to fit them.",
        epilog="Exit codes: 0 done, 2 bad input, 3 no sound fit, 130 interrupted.",
    )
    top.add_argument("--version", action=Version, nargs=0, help="show the version and exit")
    commands = top.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(run: str, about: str, shared: str) -> Any:
        """``run`` is the module and function that carry the command out."""
        name = run.partition(":")[2]
        sub = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        sub.set_defaults(run=run)
        for option in shared.split():
            sub.add_argument(option, **OPTIONS[option])
        cluster = sub.add_argument_group("several machines")
        for option in CLUSTER.split() if FITTING in shared else ():
            cluster.add_argument(option, **OPTIONS[option])
        return sub.add_argument

    add = command("comparing:compare", "find which solver wins", f"-k {FITTING} {RUNNING}")
    add("file", nargs="?", metavar="FILE", help="the data (default: Old Faithful, with K = 2)")
    add("--solvers", "--solver", **_many("NAME", "the solvers (default: em adam lbfgs)"))
    add("--seeds", **_whole("N", "starts for each solver (default: 32)"))
    add("--out", metavar="DIR", default="results", help="the report's folder (default: results)")

    add = command("comparing:report", "rebuild a comparison's report without running it", "")
    add("study", metavar="STUDY", help="a folder written by compare, or the study file in it")
    add("--out", metavar="DIR", help="the report's folder (default: the study's)")

    shared = f"file -k --json --save --by {FITTING} {RUNNING}"
    add = command("fitting:fit", "fit one mixture, or one for each group", shared)
    add("--solver", metavar="NAME", help="em, adam, lbfgs, qn2, squarem... (default: qn2)")
    add("--seeds", **_whole("N", "take the best of N plain runs (default: a search)"))

    shared = f"file --json --save {FITTING} --max-passes --tol --prior --checkpoint"
    add = command("fitting:select", "choose the number of components and the family", shared)
    add("-k", type=components, help="the numbers to try, as 5, 1-9 or 2,4,8 (default: 1-9)")
    add("--families", "--family", **_many("NAME", f"{FAMILIES} (default: all)"))
    add("--criterion", choices=["bic", "icl", "aic", "cv"], help="(default: bic)")
    add("--out", metavar="DIR", help="write the whole table and its plot to this folder")

    add = command("applying:predict", "add each row's component to a table", "model file --out")
    add("--columns", **_many("NAME", "the file's columns, in the model's order (default: by name)"))
    add("--impute", action="store_true", help="fill missing cells with their conditional means")

    add = command("applying:sample", "draw rows from a model", "model --seed --out")
    add("-n", required=True, **_whole("N", "the number of rows"))
    return top
