"""Naming columns, and finding the ones that a user asks for."""

import unicodedata
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

from gmm_jax.data.output import printable

type Choice = str | int | Iterable[str | int] | None


def quoted(text: object) -> str:
    """A user's text, made fit for a one-line message."""
    text = printable(text)
    return f'"{text}"' if len(text) <= 80 else f'"{text[:77]}..."'


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - 30} more" if len(names) > 30 else ""
    return ", ".join(map(quoted, names[:30])) + more


def distinct(header: Iterable[str]) -> tuple[str, ...]:
    """The names, with x1, x2... for blank ones and a suffix on repeats."""
    given = list(header)
    taken, names = set(given), dict[str, None]()
    for position, name in enumerate(given, 1):
        stem = new = name or f"x{position}"
        count = 1
        while new in names or (new != name and new in taken):
            count += 1
            new = f"{stem}_{count}"
        names[new] = None
    return tuple(names)


def index_columns(schema: Any) -> list[Any]:
    """What pandas noted of its index in an Arrow schema: column names, or a range as a dict."""
    return (schema.pandas_metadata or {}).get("index_columns", [])


def choose(
    names: Sequence[str], columns: Choice, drop: Choice, keep: Choice
) -> tuple[list[int], dict[str, int]]:
    """Positions of the columns to model, and of the kept ones by the names that were given."""
    kept = {c if isinstance(c, str) else names[i]: i for c, i in _find(names, keep)}
    out = {i for _, i in _find(names, drop)} | set(kept.values())
    asked = range(len(names)) if columns is None else [i for _, i in _find(names, columns)]
    if len(set(asked)) < len(asked):
        raise ValueError(f"A column is chosen twice in {listed([names[i] for i in asked])}.")
    if not (used := [i for i in asked if i not in out]):
        raise ValueError(f"No column is left to model. Choose from {listed(names)}.")
    return used, kept


def several(choice: Choice) -> list[str | int]:
    if choice is None:
        return []
    if isinstance(choice, slice):
        raise ValueError("Columns are chosen by names or positions, not by a slice. Use a range.")
    return [choice] if isinstance(choice, str) or not isinstance(choice, Iterable) else list(choice)


def _find(names: Sequence[str], choice: Choice) -> list[tuple[str | int, int]]:
    exact = {name: i for i, name in enumerate(names)}
    found: list[tuple[str | int, int]] = []
    for one in several(choice):
        if isinstance(one, Integral) and not isinstance(one, bool):
            matches = [int(one) % len(names)] if -len(names) <= int(one) < len(names) else []
            if matches and exact.get(str(one), matches[0]) != matches[0]:
                raise ValueError(
                    f"{one} is one column's position and another's name. Give names as text."
                )
        elif one in exact:
            matches = [exact[str(one)]]
        else:
            matches = [i for i, name in enumerate(names) if _loose(name) == _loose(str(one))]
        if len(matches) != 1:
            problem = "More than one column matches" if matches else "There is no column"
            raise ValueError(f"{problem} {quoted(one)}. The columns are {listed(names)}.")
        found.append((one, matches[0]))
    return found


def _loose(name: str) -> str:
    # A leading apostrophe keeps a name from being a formula, and a leading # may mark a comment.
    name = name.lstrip("'#")
    return "".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())
