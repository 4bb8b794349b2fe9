"""Tables laid out for people, in delimited text and worksheets, as batches of text cells."""

__lazy_modules__ = ["openpyxl"]

import csv
import gzip
import io
import re
from collections.abc import Callable, Collection, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.compute as pc

from gmm_jax.data.names import quoted
from gmm_jax.data.reading.delimited import (
    could_be_one_column,
    find_separator,
    plain_numbers,
    read_regular,
    reader,
)
from gmm_jax.data.reading.layout import Layout, find_layout
from gmm_jax.data.reading.looks import Row, is_number, is_remark
from gmm_jax.data.reading.summaries import find_summary

BLOCK_CHARS = 4 * 2**20
BLOCK_CELLS = 2**18
HEAD_LINES = 200

type Record = tuple[int, Row]  # A line number, and the cells that begin on that line.
type Block = tuple[pa.Table, np.ndarray]  # Cells, and the line number of each row.


class Sheet:
    """The header of a text file or a workbook, and then its rows in blocks.

    Cells are text. Given the header, ``parsed`` names the columns that may come as numbers instead,
    which is quicker. If any do, ``points`` says that the decimal mark is settled.
    """

    def __init__(
        self, path: Path, label: str, notes: list[str], parsed: Callable[[Row], Collection[int]]
    ) -> None:
        self.path, self.label, self.notes, self._parsed = path, label, notes, parsed
        self.header: Row = []
        self.separator: str | None = None
        self.points = False

    def __iter__(self) -> Iterator[Block]:
        raw = self._workbook() if self.path.suffix.lower() in (".xlsx", ".xlsm") else self._text()
        blocks: Iterator[Block] = (block for block in map(_without_blanks, raw) if len(block[1]))
        # The head alone may be too little to judge a file's decimal mark by.
        if (opening := list(islice(blocks, 2))) and not self.points:
            tables, lines = zip(*opening, strict=True)
            opening = [(pa.concat_tables(tables), np.concatenate(lines))]
        blocks = chain(opening, blocks)
        # Arrow releases the GIL, so one block is split while another is turned into numbers.
        with closing(raw), ThreadPoolExecutor(1) as pool:
            block, before, unseen = next(blocks, None), list[pa.Table](), 0
            pending = pool.submit(next, blocks, None)
            while block:
                following, pending = pending.result(), pool.submit(next, blocks, None)
                yield block if following else self._without_total(*block, before, unseen)
                unseen, before, block = unseen + sum(map(len, before)), [block[0]], following

    def _text(self) -> Generator[Block]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        with opener(self.path, "rt", encoding="utf-8-sig") as file:
            lines = list(islice(file, HEAD_LINES))
            stated = re.fullmatch(r'"?sep=(.)"?\s*', lines[0]) if lines else None
            filled = [line.strip() for line in lines if line.strip()]
            if not stated and could_be_one_column(filled):
                raise ValueError(
                    f"{self.label}: a line such as {quoted(filled[-1])} could be one number "
                    "with a decimal comma, or two. Add a first line: sep=; for one, sep=, for two."
                )
            self.separator = stated[1] if stated else find_separator(lines)
            head, line = self._split(["\n", *lines[1:]] if stated else lines, file, 1)
            first = self._block(self._lay_out(head))
            text = file.read(BLOCK_CHARS) + file.readline()
            floats = plain_numbers(first[0], self._parsed(self.header) if text else ())
            self.points = bool(floats)
            yield first
            while text:
                regular = partial(read_regular, text, self.separator, len(self.header))
                if (table := regular(floats)) is None and floats:
                    table = regular(floats := set())
                if table is not None:
                    yield table, np.arange(line, line + len(table))
                    line += len(table)
                else:
                    records, line = self._split(list(io.StringIO(text)), file, line)
                    yield self._block(records)
                text = file.read(BLOCK_CHARS) + file.readline()

    def _split(self, lines: list[str], rest: IO[str], line: int) -> tuple[list[Record], int]:
        """The records that begin in `lines`, and the next line's number. Quotes may run on."""
        assert self.separator
        padded = any(f'{self.separator} "' in text for text in lines)
        rows = reader(chain(lines, rest), self.separator, strict=True, skipinitialspace=padded)
        records = []
        while (done := rows.line_num) < len(lines):
            try:
                records.append((line + done, next(rows)))
            except csv.Error as error:
                raise ValueError(
                    f"{self.label}, line {line + done}: {error}. Look for a stray quotation mark, "
                    "or an overlong cell."
                ) from error
        return records, line + rows.line_num

    def _workbook(self) -> Generator[Block]:
        with closing(openpyxl.load_workbook(self.path, read_only=True, data_only=True)) as book:
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            heads = ([row for _, row in islice(_cells(s), HEAD_LINES)] for s in sheets)
            numeric = [sum(any(map(is_number, row)) for row in head) for head in heads]
            # A cover sheet may hold a number or two, but not a table's worth.
            sheet = next(
                s for s, n in zip(sheets, numeric, strict=True) if n >= min(10, max(numeric))
            )
            if len(sheets) > 1:
                self.notes.append(f"Read only the sheet {quoted(sheet.title)}, of {len(sheets)}.")
            records = _cells(sheet)
            head = list(islice(records, HEAD_LINES))
            width = max((len(row) for _, row in head), default=0)
            first = self._lay_out([(n, row + [""] * (width - len(row))) for n, row in head])
            yield self._block(first)
            while block := list(islice(records, BLOCK_CELLS // max(width, 1) + 1)):
                yield self._block([(n, row + [""] * (width - len(row))) for n, row in block])

    def _lay_out(self, head: list[Record]) -> list[Record]:
        """Take the header from the first records, note what is skipped, and return the data."""
        layout: Layout = find_layout([row for _, row in head])
        self.header = layout.header
        if layout.doubt:
            line, row = next(
                record for record in head[layout.start :] if "".join(record[1]).strip()
            )
            raise ValueError(
                f"{self.label}, line {line}: {_shown(row)} could be a header of numbers or an "
                "odd row. If it is a header, keep just one and begin each name with a letter. If "
                "it is data, move it lower down."
            )
        if title := [row for _, row in head[: layout.title] if any(row)]:
            self.notes.append(
                f"Skipped {len(title)} line(s) above the table, from {_shown(title[0])}."
            )
        if layout.units is not None:
            line, row = head[layout.units]
            self.notes.append(f"Skipped line {line}, which holds units: {_shown(row)}.")
        if any(map(is_number, self.header)):
            self.notes.append(f"Took line {head[layout.title][0]} as the header, numbers and all.")
        if not any(self.header):
            self.notes.append("Found no header, so the columns are called x1, x2 and so on.")
        return head[layout.start :]

    def _block(self, records: list[Record]) -> Block:
        width = len(self.header)
        least = max((i + 1 for i, name in enumerate(self.header) if name), default=width)
        lines, rows = [], []
        for line, row in records:
            if len(row) != width:
                if is_remark(row) and (len(row) < least or any(row[width:])):
                    continue
                if "".join(row if len(row) < least else row[width:]).strip():
                    raise ValueError(
                        f"{self.label}, line {line}: {_shown(row)} has {len(row)} cell(s), but the "
                        f"table has {width} column(s). Correct or remove the line."
                    )
                row = (row + [""] * width)[:width]
            lines.append(line)
            rows.append(row)
        columns = [pa.array(cells, pa.string()) for cells in zip(*rows, strict=True)]
        return pa.table({str(i): column for i, column in enumerate(columns)}), np.array(lines)

    def _without_total(
        self, table: pa.Table, lines: np.ndarray, before: list[pa.Table], unseen: int
    ) -> Block:
        """Cut off a summary row, with any further summaries and footnotes under it."""
        if not (found := find_summary(table, before, unseen)):
            return table, lines
        end, label, last, real = found
        if not real:
            self.notes.append(
                f"Took line {lines[end]} as data: it is labelled {quoted(label)}, but its numbers "
                "are not the table's means or sums."
            )
            return table, lines
        if not last:
            raise ValueError(
                f"{self.label}, line {lines[end]}: {quoted(label)} sums up the rows above it, but "
                "the numbers under it could be data. Remove the rows that are not."
            )
        rest = " and those under it" * (end < len(table) - 1)
        self.notes.append(f"Skipped line {lines[end]}{rest}, a summary row: {quoted(label)}.")
        return table[:end], lines[:end]


def _cells(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut the table short.
    for line, row in enumerate(sheet.iter_rows(values_only=True), 1):
        yield line, ["" if cell is None else str(cell) for cell in row]


def _without_blanks(block: Block) -> Block:
    table, lines = block
    if pa.float64() in table.schema.types:
        return block
    blank = np.arange(len(lines))
    for column in table.columns:
        cells = column if len(blank) == len(lines) else column.take(blank)
        empty = pc.or_(pc.equal(cells, ""), pc.utf8_is_space(cells))
        blank = blank[empty.fill_null(True).to_numpy()]
        if not len(blank):
            return block
    filled = np.delete(np.arange(len(lines)), blank)
    return (table.take(filled) if len(filled) else table[:0]), lines[filled]


def _shown(row: Row) -> str:
    return quoted(", ".join(cell for cell in row if cell))
