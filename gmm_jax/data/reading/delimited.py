"""Delimited text: which separator it uses, and Arrow's quick reading of its regular stretches."""

import csv
import io
import re
from collections.abc import Collection, Iterable
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from gmm_jax.data.reading.cells import MISSING, NUMBER, Notation
from gmm_jax.data.reading.looks import is_number, is_remark

SEPARATORS = (",", "\t", ";", "|", " ")  # In order of preference, where they fit equally well.
USUAL_MISSING = sorted({case(word) for word in MISSING for case in (str, str.upper, str.title)})
BYTES_A_THREAD = 2**18
_is_decimal = re.compile(r"-?\d+(,\d+)?").fullmatch


def find_separator(lines: list[str]) -> str:
    """The separator that gives a header of the right width, and then the most digits in numbers."""
    filled = [line[:100_000] for line in lines if line.strip()]
    sample = [line for line in filled if not is_remark([line])] or filled
    # The first lines may all be a preamble.
    sample = sample[:30] + sample[30:][-30:]

    def merit(separator: str) -> tuple[bool, int]:
        split = (next(reader([line], separator, skipinitialspace=True)) for line in sample)
        rows = [[cell.strip() for cell in row] for row in split]
        width = mode(map(len, rows[len(rows) // 2 :] or [[]]))
        rows = [row for row in rows if len(row) == width]
        numbers = ["".join(filter(is_number, row)) for row in rows]
        digits = sum(map("".join(numbers).count, "0123456789"))
        body = numbers[len(numbers) // 2 :]
        headed = sum(map(bool, body)) >= 0.9 * len(body) > 0 and not numbers[0]
        named = headed and re.search(r"[^\W\d]", top := "".join(rows[0]))
        return bool(named) and (width > 1 or "," not in top), digits or -(width == 1)

    # One will do for all that do not occur. Any white space counts as a space.
    text = "".join(line.strip("\n") for line in sample)
    found = [s for s in SEPARATORS if re.search(r"\s" if s == " " else re.escape(s), text)]
    # The usual case needs no contest: a lone candidate, with decimal points on both sides of it.
    between = len(found) == 1 and found != [" "] and rf"\d\.\d+[{found[0]}]-?\d+\.\d"
    if between and all(re.search(between, line) for line in sample[-3:]):
        return found[0]
    absent = [s for s in SEPARATORS if s not in found][:1]
    return max((s for s in SEPARATORS if s in found + absent), key=merit)


def could_be_one_column(lines: list[str]) -> bool:
    """As a spreadsheet saves one column of decimal commas. Two numbers seldom look like 4,05."""
    top, body = "".join(lines[:1]), lines[1:]
    one_heading = _is_decimal(top) or (", " in top and '"' not in top)
    return bool(one_heading and all(map(_is_decimal, body)) and re.search(r",0\d", " ".join(body)))


def reader(lines: Iterable[str], separator: str, **options: Any) -> Any:
    squeezed = map(_squeezed, lines) if separator == " " else lines
    return csv.reader(squeezed, delimiter=separator, **options)


def _squeezed(line: str) -> str:
    return " ".join(line.split()) + "\n"


def plain_numbers(head: pa.Table, among: Collection[int]) -> set[int]:
    """The columns that Arrow can parse by itself, if ``head`` shows that decimals take a point."""
    if not (head.num_rows and among):
        return set()
    columns, points = [column.combine_chunks() for column in head.columns], Notation(".")
    plain = {i for i in among if points.is_plain(columns[i])}
    others = "\n".join(cell for i in among if i not in plain for cell in columns[i].to_pylist())
    cells = (cell for i in plain for cell in columns[i][:40].to_pylist())
    shown = any(re.match(NUMBER["."], cell) and not re.match(NUMBER[","], cell) for cell in cells)
    return plain if shown and not re.search(r"\d,\d", others) else set()


def read_regular(text: str, separator: str, width: int, floats: Collection[int]) -> pa.Table | None:
    """Text cells, or numbers in the columns ``floats``, provided that each line is one full row."""
    if (quotes := '"' in text) and (
        f'{separator} "' in text or text[text.rfind("\n", 0, -1) + 1 :].count('"') % 2
    ):
        return None
    data = ("".join(map(_squeezed, io.StringIO(text))) if separator == " " else text).encode()
    types = {str(i): pa.float64() if i in floats else pa.string() for i in range(width)}
    # Threads would cut the text at any newline, even one within quotes.
    size = len(data) + 1 if quotes else max(BYTES_A_THREAD, 2**10 * width)
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(
                use_threads=size < len(data), block_size=size, column_names=list(types)
            ),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                check_utf8=False,
                column_types=types,
                null_values=USUAL_MISSING if floats else [""],
                strings_can_be_null=not floats,
            ),
        )
    except pa.ArrowInvalid:
        return None
    if len(table) != 1 + np.count_nonzero(np.frombuffer(data, "u1")[:-1] == ord("\n")):
        return None
    return None if floats and _needs_text([table[i] for i in floats]) else table


def _needs_text(numbers: list[pa.ChunkedArray]) -> bool:
    """Only text tells a blank row from one of missing cells, or can be quoted in a message."""
    if any(pc.any(pc.is_inf(column)).as_py() for column in numbers):
        return True
    gappy = all(column.null_count for column in numbers)
    return gappy and bool(np.all([column.is_null().to_numpy() for column in numbers], 0).any())
