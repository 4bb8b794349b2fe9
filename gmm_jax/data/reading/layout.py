"""Finding the table in the first rows of a text file or a worksheet: title, header, units, data."""

from statistics import mode
from typing import NamedTuple

from gmm_jax.data.reading.axes import is_axis, stands_apart
from gmm_jax.data.reading.looks import (
    Row,
    are_units,
    counts,
    is_blank,
    is_code,
    is_numberish,
    is_remark,
    mostly_numbers,
)


class Layout(NamedTuple):
    header: Row  # Blank where a column has no name.
    title: int  # The number of rows above the table.
    start: int  # The first row of data.
    units: int | None = None
    doubt: bool = False  # The first row of data may be a header of numbers.


def find_layout(head: list[Row]) -> Layout:
    rows = {i: [*map(str.strip, row)] for i, row in enumerate(head) if any(map(str.strip, row))}
    if not rows:
        return Layout([], 0, len(head))
    body = _body(list(rows.values()))
    width = len(body[0])
    numeric = [j for j in range(width) if mostly_numbers([row[j] for row in body[:40]])]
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
        cells = [row[j] for j in numeric if j < len(row) and not is_blank(row[j])]
        headed = any(sum(map(bool, rows[above])) >= sum(map(bool, row)) for above in found)
        numbers = sum(is_numberish(cell) or bool(headed and is_code(cell)) for cell in cells)
        # Dashes right under a header say "no unit". Anywhere else they are missing cells.
        below = found[-1:] == [i - 1]
        dashes = below and set(row) <= {"-", ""}
        if dashes or (is_remark(row) and len(row) != width) or (not headed and is_axis(row, body)):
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

    first = next((i for i, row in rows.items() if all(map(is_numberish, numeric_cells(row)))), 0)
    cells = numeric_cells(rows.get(first - 1, []))
    names = {c for c in cells if any(map(str.isalpha, c)) and not (is_blank(c) or is_code(c))}
    words = len(names) == len(cells) and not any(map(is_numberish, cells))
    return first - 1 if words and first - 2 not in rows and not are_units(cells) else 0


def _header_and_units(
    rows: dict[int, Row], above_data: list[int], width: int, lone: bool
) -> tuple[int, int | None]:
    """The last of those rows is the header, unless it is units or a row above has more names."""
    top, units = above_data[-1], None
    for above in reversed(above_data[:-1]):
        lower, upper = ([cell for cell in rows[i] if cell] for i in (top, above))
        if is_remark(rows[above]) and not are_units(lower):
            break
        if top == above_data[-1] and are_units(lower) and len(upper) >= len(lower):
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
    row_names = len(set(firsts)) == len(firsts) and (not numeric_first or counts(firsts))
    if len(row) == width - 1 and row_names and all(cells[-1] for cells in body):
        return ["", *row]  # R's write.table gives its row names no heading.
    if row[0] and not any(row[1:]) and any(any(cells[1:]) for cells in body):
        return None
    return row


def _with_header_of_numbers(layout: Layout, rows: dict[int, Row], numeric: list[int]) -> Layout:
    """Test whether the first row of data is an axis, such as wavelengths, and not data."""
    data = {i: row for i, row in rows.items() if i >= layout.start and len(row) > numeric[-1]}
    names = [name for name in layout.header if name]
    spanning = len(set(names)) < len(numeric) - 1 or len(set(names)) < len(names)
    if len(data) < 10 or (names and not spanning):
        return layout
    top, later = min(data), list(data.values())[1:]
    measured = [j for j in numeric if not counts([row[j] for row in later])]
    first, *others = ([row[j] for j in measured] for row in data.values())
    labelled = not names and not all(map(is_numberish, data[top]))
    sure, possible = stands_apart(first, others, labelled)
    return (
        Layout(data[top], top, top + 1) if sure and not names else layout._replace(doubt=possible)
    )
