"""Finding the table in the first rows of a text file or a worksheet: title, header, units, data."""

import re
from collections.abc import Iterable
from itertools import pairwise
from statistics import mode
from typing import NamedTuple

from gmm_jax.data.reading.cells import MISSING, NEARLY, NUMBER, UNITS

Row = list[str]
is_number = re.compile("|".join(NUMBER.values()), re.IGNORECASE).match
_is_plain = re.compile(r"[-+]?\d+([.,]\d+)?(e[-+]?\d+)?", re.IGNORECASE).fullmatch
_are_plain = re.compile(r"(-?\d++(\.\d++)?\n)++").fullmatch
_is_nearly = re.compile(rf"{NEARLY}|^[-+−]?\d[\d\s'’.,]*$", re.IGNORECASE).match
_MORE_UNITS = "k|[mk]?bar|psi|rpm|deg ?[cf]|(min|sec|hr|yr)s|(second|minute|hour|day|year|degree)s"
_is_unit = re.compile(
    rf"[(\[].*[)\]]|({UNITS}|{_MORE_UNITS})[23²³]?(/.+)?|[%$€£]|°.?|units?|-", re.IGNORECASE
).fullmatch
# What programs and laboratories write where a number could not be had.
_is_code = re.compile(r"#[A-Z/0]+[!?]|\.[a-z]|N\.?D\.?|n\.d\.|<? ?(BDL|LO[DQ])").fullmatch


class Layout(NamedTuple):
    header: Row  # Blank where a column has no name.
    title: int  # The number of rows above the table.
    start: int  # The first row of data.
    units: int | None = None
    doubt: bool = False  # The first row of data may be a header of numbers.


def is_remark(row: Row) -> bool:
    return bool(row) and row[0].lstrip().startswith(("#", "```"))


def find_layout(head: list[Row]) -> Layout:
    rows = {i: [*map(str.strip, row)] for i, row in enumerate(head) if any(map(str.strip, row))}
    if not rows:
        return Layout([], 0, len(head))
    body = _body(list(rows.values()))
    width = len(body[0])
    numeric = [j for j in range(width) if _mostly_numbers([row[j] for row in body[:40]])]
    if not numeric:
        top = next(i for i, row in rows.items() if len(row) == width)
        return Layout(rows[top], top, top + 1)

    layout = Layout([""] * width, 0, 0)
    if above := _above_the_data(rows, body, numeric):
        top, units = _header_and_units(rows, above, width, lone=len(numeric) == 1)
        start = (top if units is None else units) + 1
        data = [row for i, row in rows.items() if i >= start and len(row) == width]
        header = _header(rows[top], data or body, 0 in numeric)
        layout = Layout(header, top, start, units) if header else Layout([""] * width, start, start)
    return _with_header_of_numbers(layout, rows, numeric)


def _body(rows: list[Row]) -> list[Row]:
    """Rows that are surely data: those of the usual width, in the later half."""
    body = [row for row in rows if not is_remark(row)] or rows
    body = body[len(body) // 2 :]
    width = mode(map(len, body))
    return [row for row in body if len(row) == width]


def _above_the_data(rows: dict[int, Row], body: list[Row], numeric: list[int]) -> list[int]:
    """The rows before the first full row of numbers that have words where it has numbers."""
    found: list[int] = []
    width = len(body[0])
    after_preamble = _header_set_apart(rows, numeric)
    for i, row in rows.items():
        if i < after_preamble:
            continue
        cells = [row[j] for j in numeric if j < len(row) and not _is_blank(row[j])]
        headed = any(sum(map(bool, rows[above])) >= sum(map(bool, row)) for above in found)
        numbers = sum(_numberish(cell) or bool(headed and _is_code(cell)) for cell in cells)
        # Dashes right under a header say "no unit". Anywhere else they are missing cells.
        below = found[-1:] == [i - 1]
        dashes = below and set(row) <= {"-", ""}
        if dashes or (is_remark(row) and len(row) != width) or (not headed and _is_axis(row, body)):
            found.append(i)
        elif len(row) >= width and (numbers == len(numeric) or (numbers and headed and below)):
            break
        elif 2 * numbers < len(cells) or (not numbers and len(row) < width):
            found.append(i)
        elif numbers == len(cells) and 2 * numbers > len(numeric):
            break
    return found


def _header_set_apart(rows: dict[int, Row], numeric: list[int]) -> int:
    """A row of words between a blank line and the first full row of numbers, or else 0.

    An instrument's settings may have numbers in them, and so look like the table's first rows.
    """

    def numeric_cells(row: Row) -> Row:
        return [row[j] for j in numeric] if len(row) > numeric[-1] else [""]

    first = next((i for i, row in rows.items() if all(map(_numberish, numeric_cells(row)))), 0)
    cells = numeric_cells(rows.get(first - 1, []))
    words = not any(_is_blank(cell) or _numberish(cell) or _is_code(cell) for cell in cells)
    return first - 1 if words and first - 2 not in rows and not _are_units(cells) else 0


def _header_and_units(
    rows: dict[int, Row], above_data: list[int], width: int, lone: bool
) -> tuple[int, int | None]:
    """The last of those rows is the header, unless it is units or a row above has more names."""
    top, units = above_data[-1], None
    for above in reversed(above_data[:-1]):
        lower, upper = ([cell for cell in rows[i] if cell] for i in (top, above))
        if is_remark(rows[above]) and not _are_units(lower):
            break
        if top == above_data[-1] and _are_units(lower) and len(upper) >= len(lower):
            top, units = above, top
        # With a lone numeric column, a dirty first cell looks just like a header.
        elif len(set(upper)) > len(set(lower)) - (lone and above == top - 1):
            if len(rows[above]) != width and len(rows[top]) == width:
                break
            top = above
        else:
            break
    return top, units


def _header(row: Row, body: list[Row], numeric_first: bool) -> Row | None:
    """The names in `row`, or None if it is only a title or a comment."""
    width = len(body[0])
    if is_remark(row) and not (row[0] == "#" and len(row) == width):
        row = [first, *row[1:]] if (first := row[0].lstrip("#` ")) else row[1:]
        return row if len(row) == width and not body[0][0].startswith("#") else None
    firsts = [cells[0] for cells in body]
    row_names = len(set(firsts)) == len(firsts) and (not numeric_first or _counts(firsts))
    if len(row) == width - 1 and row_names and all(cells[-1] for cells in body):
        return ["", *row]  # R's write.table gives its row names no heading.
    if row[0] and not any(row[1:]) and any(any(cells[1:]) for cells in body):
        return None
    return row


def _counts(cells: Row) -> bool:
    return all(c.isdecimal() for c in cells) and all(int(a) < int(b) for a, b in pairwise(cells))


def _is_blank(cell: str) -> bool:
    """Whether a cell that might be a heading is a missing one. "Na" is more likely sodium."""
    return cell.lower() in MISSING and cell != "Na"


def _numberish(cell: str) -> bool:
    return bool(is_number(cell) or _is_nearly(cell))


def _mostly_numbers(cells: Row) -> bool:
    # Nearly always, the first half settles it in one match.
    if _are_plain("\n".join(cells[: len(cells) // 2 + 1]) + "\n"):
        return True
    filled = [cell for cell in cells if cell.lower() not in MISSING]
    return bool(filled) and 2 * sum(map(_numberish, filled)) >= len(filled)


def _are_units(cells: Row) -> bool:
    return 2 * sum(bool(_is_unit(cell)) for cell in cells) >= len(cells)


def _is_axis(row: Row, body: list[Row]) -> bool:
    """Whether a row is a header made of numbers: pandas' 0, 1, 2, or years, or wavelengths."""
    cells = list(filter(_numberish, row))
    others = [list(filter(is_number, other)) for other in body[:40] if other is not row]
    below = [cell for other in others for cell in other]
    if not cells or not below:
        return False
    if not row[0] and _counts(row[1:]) and _counts([other[0] for other in body]):
        return True
    if not _counts(cells):
        return (
            all(row) and not any(map(is_number, cells)) and len(below) >= len(cells) * len(others)
        )
    if all(1900 <= int(cell) <= 2100 for cell in cells):
        return _are_years(cells, others)
    if (len(cells) > 3 and _evenly_spaced(cells)) or row == list(map(str, range(len(row)))):
        return not any(map(_counts, others)) and (len(cells) > 5 or "." in "".join(below))
    return False


def _evenly_spaced(cells: Row) -> bool:
    return _counts(cells) and len({int(b) - int(a) for a, b in pairwise(cells)}) == 1


def _are_years(cells: Row, others: list[Row]) -> bool:
    """Whether rising numbers near 2000 would be too great a chance as a row like the ``others``."""
    below = [cell for other in others for cell in other]
    if not any(re.match(r"[12],?\d{3}\b", cell) for cell in below):
        return True
    near = sum(bool(re.match(r"(1,?[89]|2,?[01])\d\d\b", cell)) for cell in below)
    if len(cells) > 2 and _evenly_spaced(cells) and not any(map(_evenly_spaced, others)):
        return 2 * near < len(below)
    return ((near + 1) / len(below)) ** len(cells) < 1e-3


def _with_header_of_numbers(layout: Layout, rows: dict[int, Row], numeric: list[int]) -> Layout:
    """Test whether the first row of data is an axis, such as wavelengths, and not data."""
    data = {i: row for i, row in rows.items() if i >= layout.start and len(row) > numeric[-1]}
    names = [name for name in layout.header if name]
    spanning = len(set(names)) < len(numeric) - 1 or len(set(names)) < len(names)
    if len(data) < 10 or (names and not spanning):
        return layout
    top, later = min(data), list(data.values())[1:]
    measured = [j for j in numeric if not _counts([row[j] for row in later])]
    first, *others = ([row[j] for j in measured] for row in data.values())
    if not _in_order(first):
        return layout
    far = _far_from(first, others)
    # A row of data is this orderly by chance, and this unlike the rest, next to never.
    sure = (len(first) > 3 and far) or (len(first) > 7 and _have_no_trend(others))
    if sure and not names:
        return Layout(data[top], top, top + 1)
    whole = _counts(first) and not any(all(map(str.isdecimal, other)) for other in others)
    labelled = not names and len(first) > 2 and not all(map(_numberish, data[top]))
    return layout._replace(doubt=sure or (whole and (far or labelled)))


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
