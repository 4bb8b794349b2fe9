"""What a few cells of text look like. `cells` parses whole columns."""

import re
from itertools import pairwise

from gmm_jax.data.reading.cells import MISSING, NEARLY, NUMBER, UNITS

type Row = list[str]
is_number = re.compile("|".join(NUMBER.values()), re.IGNORECASE).match
_are_plain = re.compile(r"(-?\d++(\.\d++)?\n)++").fullmatch
_is_nearly = re.compile(rf"{NEARLY}|^[-+−]?\d[\d\s'’.,]*$", re.IGNORECASE).match
_MORE_UNITS = "k|[mk]?bar|psi|rpm|deg ?[cf]|(min|sec|hr|yr)s|(second|minute|hour|day|year|degree)s"
_is_unit = re.compile(
    rf"[(\[].*[)\]]|({UNITS}|{_MORE_UNITS})[23²³]?(/.+)?|[%$€£]|°.?|units?|-", re.IGNORECASE
).fullmatch
# What programs and laboratories write where a number could not be had.
is_code = re.compile(r"#[A-Z/0]+[!?]|\.[a-z]|N\.?D\.?|n\.d\.|<? ?(BDL|LO[DQ])").fullmatch


def is_remark(row: Row) -> bool:
    return bool(row) and row[0].lstrip().startswith(("#", "```"))


def counts(cells: Row) -> bool:
    """Whether they are rising whole numbers."""
    return all(c.isdecimal() for c in cells) and all(int(a) < int(b) for a, b in pairwise(cells))


def is_blank(cell: str) -> bool:
    """Whether a cell that might be a heading is a missing one. "Na" is more likely sodium."""
    return cell.lower() in MISSING and cell != "Na"


def is_numberish(cell: str) -> bool:
    return bool(is_number(cell) or _is_nearly(cell))


def mostly_numbers(cells: Row) -> bool:
    # Nearly always, the first half settles it in one match.
    if _are_plain("\n".join(cells[: len(cells) // 2 + 1]) + "\n"):
        return True
    filled = [cell for cell in cells if cell.lower() not in MISSING]
    return bool(filled) and 2 * sum(map(is_numberish, filled)) >= len(filled)


def are_units(cells: Row) -> bool:
    return 2 * sum(bool(_is_unit(cell)) for cell in cells) >= len(cells)
