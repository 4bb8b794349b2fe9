"""Who won, in one sentence."""

__lazy_modules__ = ["pandas"]

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from gmm_jax.comparison.pairs import ALPHA, count_tests


@dataclass(frozen=True)
class Verdict:
    """``winner`` beat every other solver, or is None. ``leaders`` are those that none beat.

    ``alpha`` bounds the chance that any pair is given a winner when the solvers are equally good.
    """

    sentence: str
    winner: str | None = None
    leaders: tuple[str, ...] = ()
    alpha: float = ALPHA

    def __str__(self) -> str:
        return self.sentence

    def qualified(self, clause: str) -> Self:
        return replace(self, sentence=f"{self.sentence[:-1]}, though {clause}.")


def listed(names: Sequence[str]) -> str:
    return " and ".join(part for part in [", ".join(names[:-1]), *names[-1:]] if part)


def decide(names: Sequence[str], pairs: pd.DataFrame, sound: bool = True) -> Verdict:
    """The verdict on the solvers of a `pair_table`. ``sound`` is whether any run is."""
    if not sound:
        return Verdict("No solver wins, because no run ended in a sound fit.")
    if len(names) == 1:
        return Verdict(f"There is nothing to compare {names[0]} with.", None, (*names,))
    decided = list(pairs[pairs["winner"].notna()].itertuples())
    beaten = {name: [p for p in decided if p.winner == name] for name in names}
    leaders = tuple(name for name in names if all(_loser(p) != name for p in decided))
    split = [p for p in pairs.itertuples() if p.decided_by == "split" and {p.a, p.b} & {*leaders}]
    if not decided and not split:
        return Verdict(_no_difference(names, pairs), None, leaders)

    first = max(leaders or names, key=lambda name: len(beaten[name]))
    # The strongest rivals come first, and only two fit in a sentence.
    wins = sorted(beaten[first], key=lambda p: -len(beaten[_loser(p)]))
    if len(wins) == len(names) - 1:
        head = f"{first} wins" if len(wins) < 3 else f"{first} beats all {len(wins)} other solvers"
        return Verdict(f"{head}: it {', and '.join(map(_how, wins[:2]))}.", first, leaders)
    if split:
        return Verdict(f"No single winner: {_trade_off(split[0])}.", None, leaders)
    if len(leaders) > 1:
        state = f"the runs show no real difference between {listed(leaders)}"
    elif leaders:
        rest = [name for name in names if name != first and name not in map(_loser, wins)]
        state = f"the runs show no real difference between {first} and {' or '.join(rest)}"
    else:
        state = "every solver lost to another"
    shown = (wins or decided)[0]
    return Verdict(f"No single winner: {state}, but {shown.winner} {_how(shown)}.", None, leaders)


def _loser(pair: Any) -> str:
    return pair.b if pair.winner == pair.a else pair.a


def _how(pair: Any) -> str:
    order, other = 1 if pair.winner == pair.a else -1, _loser(pair)
    higher, _, lower = counts = (pair.higher, pair.level, pair.lower)[::order]
    if pair.decided_by == "passes":
        faster, _, _ = ties = (pair.faster, pair.as_fast, pair.slower)[::order]
        rest = f"; otherwise {higher} higher and {lower} lower" * (higher + lower > 0)
        detail = f"sooner in {faster} of {sum(ties)} ties{rest}"
        return f"matched {other} in {_times(pair.by)} fewer passes ({detail})"
    failed = pair.b_failed if order == 1 else pair.a_failed
    size = f"{'typically ' * int(higher - failed > 1)}by {pair.by:.2g} a row"
    if failed == higher:
        size = f"where {other} failed"
    elif failed:
        size = f"{failed} where {other} failed, and {higher - failed} {size}"
    return (
        f"ended higher than {other} from {higher} of {sum(counts)} starts "
        f"({size}; lower from {lower or 'none'})"
    )


def _trade_off(pair: Any) -> str:
    order = 1 if pair.faster > pair.slower else -1
    (quick, other), (higher, lower) = (pair.a, pair.b)[::order], (pair.higher, pair.lower)[::order]
    starts = higher + pair.level + lower
    return (
        f"where they tie, {quick} matched {other} in {_times(pair.by)} fewer passes, but it ended "
        f"lower from {lower} of {starts} starts and higher from {higher or 'none'}"
    )


def _times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 1.1 else 1}f}×"


def _no_difference(names: Sequence[str], pairs: pd.DataFrame) -> str:
    starts = int(pairs[["higher", "level", "lower"]].iloc[0].sum())
    # Even a clean sweep of n starts has p = 2 ÷ 2ⁿ.
    needed = math.ceil(math.log2(2 * count_tests(len(names)) / ALPHA))
    if starts < needed:
        return (
            f"Too few starts to tell {listed(names)} apart: a verdict needs at least {needed}, "
            f"and there {'was' if starts == 1 else 'were'} {starts}."
        )
    if (telling := starts - pairs["both_failed"].min()) < needed:
        return (
            f"Too few sound fits to tell {listed(names)} apart: a verdict needs {needed} starts "
            f"from which one of a pair is sound, and no pair had more than {telling}."
        )
    if (pairs["level"] - pairs["both_failed"]).mean() < telling / 2:
        reason = (
            f"they often end apart, but over {starts} starts none ended higher "
            "more often than chance allows, so more seeds may tell"
        )
    elif pairs[["higher", "lower", "faster", "slower"]].to_numpy().any():
        reason = f"over {starts} starts, none was ahead of another more often than chance allows"
    else:
        reason = f"they tied from all {telling} starts"
        reason += " that gave a sound fit" if telling < starts else ""
    return f"The runs show no real difference between {listed(names)}: {reason}."
