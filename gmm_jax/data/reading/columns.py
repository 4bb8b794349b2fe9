"""Which columns are numbers. The verdict waits for the last row, so batch sizes cannot sway it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from jaxtyping import Float

from gmm_jax.data import blocks
from gmm_jax.data.names import Choice, choose, distinct, listed, quoted, several
from gmm_jax.data.reading.batches import Batch, Batches
from gmm_jax.data.reading.cells import Cells

# A column with words in it is text only if fewer of its cells than this look like numbers.
NUMERIC_SHARE = 0.2
# What pandas calls a blank first heading, after any more rounds of saving, loading and merging.
_was_index = re.compile(r"Unnamed: 0(\.\d+|_[xy])*").fullmatch


@dataclass
class Tally:
    demanded: bool  # The user named the column, so it must be numbers.
    numbers: int = 0
    nearly: int = 0
    words: int = 0
    narrow: bool = True
    kind: str = "text"
    fault: tuple[int, str] | None = None  # The line of the first bad cell, and its message.


class Reader:
    """Yields each batch with its numbers and the positions of the columns that they came from.

    With ``verbatim``, the batches of a text file keep the text of those columns too.
    """

    def __init__(
        self, source: Any, columns: Choice, drop: Choice, keep: Choice, weights: str | None = None,
        verbatim: bool = False,
    ) -> None:  # fmt: skip
        columns, drop, keep = (c if c is None else several(c) for c in (columns, drop, keep))

        def parsed(header: list[str]) -> list[int]:
            return [] if verbatim else choose(distinct(header), *self.choice)[0]

        self.batches = Batches(source, parsed)
        self.source = source.name if isinstance(source, Path) else None
        self.choice, self.weights = (columns, drop, keep), weights
        self.explicit = columns is not None
        self.rows = 0

    def __iter__(self) -> Iterator[tuple[Batch, Float[np.ndarray, "rows dims"], list[int]]]:
        for batch in self.batches:
            if not self.rows:
                self._begin(batch)
            if batch.header != self.header:
                raise ValueError(
                    f"{self.batches.label}: the columns change at row {self.rows + 1}, from "
                    f"{listed(self.names)} to {listed(distinct(batch.header))}. Make them agree."
                )
            if len(batch.columns[0]):
                yield batch, *self._numbers(batch)
        if not self.rows:
            raise ValueError(
                f"{self.batches.label} has no rows. Give a table with at least one row of numbers."
            )

    def _begin(self, batch: Batch) -> None:
        if not batch.header:
            raise ValueError(f"{self.batches.label} has no columns.")
        self.header, self.names, self.named = (
            batch.header,
            distinct(batch.header),
            any(batch.header),
        )
        used, self.kept = choose(self.names, *self.choice)
        self.tallies = {i: Tally(self.explicit) for i in used}
        self.raw: dict[str, list[np.ndarray]] = {name: [] for name in self.kept}
        self.index = {i for i in used if self.header[i] in batch.index}
        blank = not self.header[0] and (self.named or batch.lines is not None)
        unnamed = {i for i in used if _was_index(self.header[i]) or (i == 0 and blank)}
        # Those that have held row numbers so far.
        self.counting = set() if self.explicit or len(used) == 1 else unnamed
        self.origin: float | None = None

    def _numbers(self, batch: Batch) -> tuple[Float[np.ndarray, "rows dims"], list[int]]:
        columns = list(map(_one_string_type, batch.columns))
        read = [*self.tallies, *(i for name, i in self.kept.items() if name == self.weights)]
        texts = [columns[i] for i in read if columns[i].type == pa.string()]
        self.batches.notation.settle(texts)
        parsed = {i: self._parse(batch, i, columns[i], t) for i, t in self.tallies.items()}
        if self.explicit:
            _refuse(self.tallies.values())
        self.counting = {i for i in self.counting if self._counts_rows(parsed[i])}
        for name, i in self.kept.items():
            if name == self.weights:
                self.raw[name].append(self._parse(batch, i, columns[i], tally := Tally(True)))
                _refuse([tally])
                continue
            self.raw[name].append(batch.cells(i))
        held = [i for i in parsed if self.explicit or self.tallies[i].numbers]
        block = np.empty((len(columns[0]), len(held)), self.dtype(held))
        # A stretch of rows at a time, so that it stays in the cache.
        for span in blocks.spans(range(len(block)), max(2**15 // max(len(held), 1), 2**10)):
            for j, i in enumerate(held):
                block[span, j] = parsed[i][span]
        self.rows += len(block)
        return block, held

    def _parse(
        self, batch: Batch, i: int, column: pa.Array, tally: Tally
    ) -> Float[np.ndarray, " rows"]:
        cells = self._cells(column, tally)
        tally.numbers += int(np.count_nonzero(~np.isnan(cells.values)))
        tally.words += 0 if cells.words is None else int(cells.words.sum())
        tally.nearly += cells.nearly
        if batch.lines is not None and cells.totals is not None and 0 < cells.totals.mean() < 0.3:
            at, name = int(cells.totals.argmax()), quoted(self.names[i])
            raise ValueError(
                f"{self.batches.label}, line {batch.lines[at]}: {quoted(column[at].as_py())} looks "
                f"like a sum of other rows. Remove such rows, or keep them with --drop {name}."
            )
        for bad, problem in (
            (cells.words, "is not a number. Correct the cell"),
            (np.isinf(cells.values), "is infinite. Correct or empty the cell"),
            (
                cells.ambiguous,
                "is ambiguous: the mark may start decimals or group thousands. Save the file "
                "with commas between cells, decimal points and no grouping",
            ),
        ):
            if tally.fault is None and bad is not None and bad.any():
                at = int(bad.argmax())
                line = self.rows + at + 1 if batch.lines is None else int(batch.lines[at])
                place = f"{'row' if batch.lines is None else 'line'} {line}"
                name = quoted(self.names[i])
                message = (
                    f"{self.batches.label}, {place}, column {name}: {quoted(column[at].as_py())} "
                    f"{problem}, or leave the column out with --drop {name}."
                )
                tally.fault = line, message
        return cells.values

    def _cells(self, column: pa.Array, tally: Tally) -> Cells:
        kind, types = column.type, pa.types
        tally.narrow &= kind in (pa.float32(), pa.float16())
        if types.is_dictionary(kind) and tally.demanded:
            return self._cells(column.dictionary_decode(), tally)
        if kind == pa.string():
            return self.batches.notation.parse(column)
        if types.is_decimal(kind):  # By way of text, which rounds correctly.
            return self._cells(column.cast(pa.string()).cast(pa.float64()), tally)
        if types.is_floating(kind):
            return Cells(column.to_numpy(zero_copy_only=False))
        if types.is_integer(kind) or (types.is_boolean(kind) and tally.demanded):
            return Cells(column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
        if types.is_temporal(kind):
            tally.kind = "dates or times"
        elif not types.is_null(kind):
            labels = types.is_dictionary(kind) or types.is_boolean(kind)
            tally.kind = "categories" if labels else "not numbers"
        return Cells(np.full(len(column), np.nan), column.is_valid().to_numpy(zero_copy_only=False))

    def _counts_rows(self, values: Float[np.ndarray, " rows"]) -> bool:
        if not self.named:
            self.origin = values[0] if self.origin is None else self.origin
            expected = self.origin + self.rows + np.arange(len(values))
            return self.origin in (0, 1) and np.array_equal(values, expected)
        # A blank first heading is a frame's index even if its rows were stacked or resampled.
        whole = np.array_equal(values, np.floor(values))
        steps = int(np.count_nonzero(np.diff(values) == 1))
        return whole and (2 * steps >= len(values) or 2 * len(np.unique(values)) > len(values))

    def verdict(self) -> tuple[list[int], tuple[str, ...]]:
        """The positions of the columns to use, and notes on everything that was left out."""
        used, left_out = [], dict[str, list[str]]()
        for i, tally in self.tallies.items():
            filled = tally.numbers + tally.words
            if self.explicit:
                reason = None
            elif i in self.index or (i in self.counting and (self.named or self.rows > 3)):
                reason = "a row index"
            elif not filled:
                reason = "empty"
            else:
                reason = (
                    None if tally.numbers + tally.nearly >= NUMERIC_SHARE * filled else tally.kind
                )
            if reason:
                left_out.setdefault(reason, []).append(self.names[i])
            else:
                used.append(i)
        _refuse(self.tallies[i] for i in used)
        notes = [f"Left out {listed(names)}: {reason}." for reason, names in left_out.items()]
        if not used:
            raise ValueError(f"{self.batches.label} has no column of numbers. {' '.join(notes)}")
        if self.batches.notation.decimal == ",":
            notes.append("Read commas as decimal marks.")
        return used, (*self.batches.notes, *notes)

    def dtype(self, positions: list[int]) -> np.dtype:
        return np.dtype("f4" if all(self.tallies[i].narrow for i in positions) else "f8")

    def extras(self) -> dict[str, np.ndarray]:
        return {name: np.concatenate(parts) for name, parts in self.raw.items()}


def _refuse(tallies: Iterable[Tally]) -> None:
    if faults := [tally.fault for tally in tallies if tally.fault]:
        raise ValueError(min(faults, key=lambda fault: fault[0])[1])


def _one_string_type(column: pa.Array) -> pa.Array:
    if pa.types.is_dictionary(column.type):
        return pa.DictionaryArray.from_arrays(column.indices, _one_string_type(column.dictionary))
    other = column.type in (pa.large_string(), pa.string_view())
    return column.cast(pa.string()) if other else column
