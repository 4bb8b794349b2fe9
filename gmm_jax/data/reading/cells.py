"""Text cells to numbers: missing values, decimal marks, and what is not a number at all."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Bool, Float

MISSING = frozenset({"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "-nan", "null", "none"}) | {
    *("missing", "\\n", ".", "?", "-", "--", "–", "—")
}
TOTAL = r"(grand |sub[- ]?)?totals?( result)?"
UNITS = "[kmcnµμ]?(m|g|s|l|v|w|a|j|n|pa|hz|mol)|h|hr|min|sec|yr|in|ft|lbs?|ppm|ppb|mph|deg"


def _number(decimal: str, group: str) -> str:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{group}]\d{{3}})+)"
    return rf"^[-+]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[-+]?\d+)?$|^[-+]?inf(inity)?$"


NUMBER = {".": _number(".", ","), ",": _number(",", ".")}
_DIGITS = r"\d+((,\d{3})*(\.\d+)?|(\.\d{3})*,\d+)"
# A number wearing a unit, a currency, an accountant's sign or Fortran's D. These are not text.
NEARLY = (
    rf"^([(<>~≤≥$€£¥+-]{{0,2}}|[a-z]{{1,2}}\$|(usd|eur|gbp|chf) ) *\(?{_DIGITS} *([%)$€£¥-]|°.?)?$"
    r"|^[-+]?\d?\.\d+d[-+]\d+$"
    rf"|^[-+]?{_DIGITS}( [a-zµμ/]{{1,7}}[23]?|{UNITS})$"
)


class Cells(NamedTuple):
    values: Float[np.ndarray, " rows"]
    words: Bool[np.ndarray, " rows"] | None = None  # Neither a number nor missing.
    nearly: int = 0  # How many of the words match NEARLY.
    ambiguous: Bool[np.ndarray, " rows"] | None = None
    totals: Bool[np.ndarray, " rows"] | None = None  # Among the words.


class Notation:
    """How one file writes numbers. The first batch that shows a decimal mark settles it."""

    def __init__(self, decimal: str | None = None, doubt_points: bool = False) -> None:
        self.decimal = decimal
        self.doubt_points = doubt_points  # Between semicolons, 1.234 is as likely to be 1234.
        self._read_a_point = False

    def settle(self, columns: list[pa.Array]) -> None:
        """Call it with a batch's columns before parsing any."""
        self._judge([column[:1000] for column in columns])
        if self.decimal is None:
            self._judge([_having(column, ",") for column in columns])
        if self.decimal is None and not self.doubt_points:
            cells = (_tidy(_having(column, ".")[:1000]) for column in columns)
            self._read_a_point = self._read_a_point or any(
                _matches(some, NUMBER["."]).any() for some in cells
            )

    def _judge(self, columns: list[pa.Array]) -> None:
        if self.decimal is None and columns:
            cells = _tidy(pa.concat_arrays(columns).unique())
            point, comma = _matches(cells, NUMBER["."]), _matches(cells, NUMBER[","])
            if (point ^ comma).any():
                self.decimal = "," if comma.sum() > point.sum() and not self._read_a_point else "."

    def parse(self, column: pa.Array) -> Cells:
        with suppress(pa.ArrowInvalid):
            # A cast that fails in every cell is slow, so a few cells go first.
            self._cast(column[:32])
            return Cells(self._cast(column))
        coded = column.fill_null("").dictionary_encode()
        cells, rows = _tidy(coded.dictionary), coded.indices.to_numpy()
        if self.decimal is None:
            self._judge([_having(cells, ",")])
        decimal = self.decimal or "."
        numeric = _matches(cells, NUMBER[decimal])
        words = ~numeric & ~_flags(pc.is_in(cells, pa.array(MISSING)))
        plain = pc.replace_substring(cells.filter(numeric), "," if decimal == "." else ".", "")
        values = np.full(len(cells), np.nan)
        values[numeric] = pc.replace_substring(plain, ",", ".").cast(pa.float64()).to_numpy()
        marks = "[.,]" if self.doubt_points else ","
        ambiguous = None if self.decimal else (numeric & _matches(cells, marks))[rows]
        if decimal == "," and not self.doubt_points and not _matches(cells, ",").any():
            # The commas that settled the mark were in another column, and may part a list.
            ambiguous = (numeric & _matches(cells, r"\."))[rows]
        nearly = (words & _matches(cells, NEARLY))[rows].sum()
        return Cells(values[rows], words[rows], int(nearly), ambiguous, _totals(cells)[rows])

    def is_plain(self, column: pa.Array) -> bool:
        """Whether it has numbers, and nothing that needs more than a cast."""
        try:
            return not np.isnan(self._cast(column)).all()
        except pa.ArrowInvalid:
            return False

    def _cast(self, column: pa.Array) -> Float[np.ndarray, " rows"]:
        """The quick way, for columns of plain numbers and the usual spellings of missing."""
        if self.decimal == "," or (self.decimal is None and self.doubt_points):
            if pc.any(pc.match_substring(column, ".")).as_py():
                raise pa.ArrowInvalid("A point here may group thousands.")
            column = pc.replace_substring(column, ",", ".") if self.decimal else column
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.float64()).to_numpy(zero_copy_only=False)
        column = pc.ascii_lower(pc.ascii_trim_whitespace(column))
        column = pc.if_else(pc.is_in(column, pa.array(MISSING)), None, column)
        return column.cast(pa.float64()).to_numpy(zero_copy_only=False)


def _tidy(cells: pa.Array) -> pa.Array:
    """Fold case, full-width digits, typographic minus signs, and thousands set off by spaces.

    A leading apostrophe is how a CSV keeps a cell from being a formula.
    """
    if not pc.all(pc.string_is_ascii(cells), min_count=0).as_py():
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "−", "-")
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(pc.utf8_ltrim(cells, "'")))
    spaced = pc.match_substring_regex(cells, r"^[-+]?[1-9]\d{0,2}([ '’]\d{3})+([.,]\d+)?$")
    if pc.any(spaced).as_py():
        cells = pc.if_else(spaced, pc.replace_substring_regex(cells, "[ '’]", ""), cells)
    return cells


def _totals(cells: pa.Array) -> Bool[np.ndarray, " rows"]:
    """Also "North Total" where there is a "North", as a spreadsheet labels its subtotals."""
    if not len(_having(cells, "total")):
        return np.zeros(len(cells), bool)
    stems = pc.replace_substring_regex(cells, " total$", "")
    of_a_group = pc.and_(pc.not_equal(stems, cells), pc.is_in(stems, cells))
    return _matches(cells, f"^({TOTAL}):?$") | _flags(of_a_group)


def _having(cells: pa.Array, mark: str) -> pa.Array:
    return cells.filter(pc.match_substring(cells, mark))


def _matches(cells: pa.Array, pattern: str) -> Bool[np.ndarray, " rows"]:
    return _flags(pc.match_substring_regex(cells, pattern))


def _flags(flags: pa.Array) -> Bool[np.ndarray, " rows"]:
    return flags.fill_null(False).to_numpy(zero_copy_only=False)
