"""Headers made of numbers, such as years or wavelengths, told from a first row of data."""

import re
from collections.abc import Iterable
from itertools import pairwise

from gmm_jax.data.reading.looks import Row, counts, is_number, is_numberish

_is_plain = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]?\d+)?", re.IGNORECASE).fullmatch


def is_axis(row: Row, body: list[Row]) -> bool:
    """Whether a row is a header made of numbers: pandas' 0, 1, 2, or years, or wavelengths."""
    cells = list(filter(is_numberish, row))
    others = [list(filter(is_number, other)) for other in body[:40] if other is not row]
    below = [cell for other in others for cell in other]
    if not cells or not below:
        return False
    if not row[0] and counts(row[1:]) and counts([other[0] for other in body]):
        return True
    if not counts(cells):
        return (
            all(row) and not any(map(is_number, cells)) and len(below) >= len(cells) * len(others)
        )
    if all(1900 <= int(cell) <= 2100 for cell in cells):
        return _are_years(cells, others)
    if (len(cells) > 3 and _evenly_spaced(cells)) or row == list(map(str, range(len(row)))):
        return not any(map(counts, others)) and (len(cells) > 5 or "." in "".join(below))
    return False


def _evenly_spaced(cells: Row) -> bool:
    return counts(cells) and len({int(b) - int(a) for a, b in pairwise(cells)}) == 1


def _are_years(cells: Row, others: list[Row]) -> bool:
    """Whether rising numbers near 2000 would be too great a chance as a row like the ``others``."""
    below = [cell for other in others for cell in other]
    if not any(re.match(r"[12],?\d{3}\b", cell) for cell in below):
        return True
    near = sum(bool(re.match(r"(1,?[89]|2,?[01])\d\d\b", cell)) for cell in below)
    if len(cells) > 2 and _evenly_spaced(cells) and not any(map(_evenly_spaced, others)):
        return 2 * near < len(below)
    return ((near + 1) / len(below)) ** len(cells) < 1e-3


def stands_apart(first: Row, others: list[Row], labelled: bool) -> tuple[bool, bool]:
    """Whether the first numbers are surely an axis, and whether they may be.

    ``labelled`` says that a word stands beside them, as it would in a header.
    """
    if not _in_order(first):
        return False, False
    far = _far_from(first, others)
    # A row of data is this orderly by chance, and this unlike the rest, next to never.
    sure = (len(first) > 3 and far) or (len(first) > 7 and _have_no_trend(others))
    whole = counts(first) and not any(all(map(str.isdecimal, other)) for other in others)
    return sure, sure or (whole and (far or (labelled and len(first) > 2)))


def _values(cells: Iterable[str]) -> list[float]:
    return [float(cell.replace(",", ".")) for cell in cells if _is_plain(cell)]


def _in_order(cells: Row) -> bool:
    steps = [b - a for a, b in pairwise(_values(cells))]
    return len(steps) == len(cells) - 1 > 0 and (min(steps) > 0 or max(steps) < 0)


def _have_no_trend(rows: list[Row]) -> bool:
    rises = [a < b for row in rows for a, b in pairwise(_values(row))]
    return abs(2 * sum(rises) - len(rises)) < len(rises) / 5


def _far_from(cells: Row, others: list[Row]) -> bool:
    """Whether each number lies several times their range away from those under it."""
    columns = map(_values, zip(*others, strict=True))
    return all(
        len(column) > 7 and max(min(column) - value, value - max(column)) > 3 * _range(column) > 0
        for value, column in zip(_values(cells), columns, strict=True)
    )


def _range(values: list[float]) -> float:
    return max(values) - min(values)
