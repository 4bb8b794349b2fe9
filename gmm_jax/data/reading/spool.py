"""Blocks of numbers gathered in memory, and in an unlinked temporary file once they are large."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np
from jaxtyping import Float

MEMORY_BYTES = 256 * 2**20


class Spool:
    """Each block says which columns it holds, since a column may be empty until late in a file."""

    def __init__(self, spill: bool = True) -> None:
        self._spill = spill
        self._held: list[np.ndarray] = []
        self._shapes: list[tuple[int, list[int], np.dtype]] = []
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def add(self, block: Float[np.ndarray, "rows dims"], columns: Sequence[int]) -> None:
        self._shapes.append((len(block), list(columns), block.dtype))
        self._held.append(block)
        self._bytes += block.nbytes
        if self._spill and self._bytes > MEMORY_BYTES:
            try:
                self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                while self._held:
                    self._file.write(np.ascontiguousarray(self._held.pop(0)).data)
                self._file.flush()
            except OSError as error:
                raise ValueError(
                    f"Cannot keep the parsed rows in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a folder with more room."
                ) from error

    def finish(self, columns: Sequence[int], dtype: np.dtype) -> Float[np.ndarray, "rows dims"]:
        """All rows of these columns, with NaN where a block lacked one."""
        if any((held, kind) != (list(columns), dtype) for _, held, kind in self._shapes):
            tidy = Spool(self._spill)
            for block, held in self._blocks():
                full = np.full((len(block), len(columns)), np.nan, dtype)
                _, to, at = np.intersect1d(columns, held, return_indices=True)
                full[:, to] = block[:, at]
                tidy.add(full, columns)
            self.close()
            return tidy.finish(columns, dtype)
        if self._file is None:
            return np.ascontiguousarray(np.concatenate(self._held))
        with self._file:
            rows = sum(rows for rows, _, _ in self._shapes)
            return np.memmap(self._file, dtype, "r", shape=(rows, len(columns)))

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _blocks(self) -> Iterator[tuple[np.ndarray, list[int]]]:
        if self._file:
            self._file.seek(0)
        for rows, held, kind in self._shapes:
            if self._file:
                flat = np.frombuffer(self._file.read(rows * len(held) * kind.itemsize), kind)
                yield flat.reshape(rows, len(held)), held
            else:
                yield self._held.pop(0), held
