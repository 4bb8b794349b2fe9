"""Feed rows to the pass in blocks: held on the devices, or read afresh from a large table."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from gmm_jax.core.device import chosen, devices, on_cpu
from gmm_jax.core.estep import Rows
from gmm_jax.data import blocks, cluster, limits
from gmm_jax.data.shear import Shear
from gmm_jax.data.tiles import tile_order, tile_rows

type Block = tuple[Rows, ...]
# A memory map past this size is streamed, as is any table past a quarter of the free memory.
STREAM_BYTES = 2**28
LEAST_ROWS_A_DEVICE = 1024
# Enough to repay compiling a kernel for each number of gaps.
MANY_GAPPY_ROWS = 8192
# In more columns, turning the rows afresh would take a CPU up to a quarter of each pass.
WIDE = 32


def bucket(rows: int) -> int:
    """The padded length for this many rows. A pass skips padding, so buckets can be few."""
    length = 1024
    while length < rows:
        length *= 4 if length < 2**16 else 2
    return length


def close_bucket(rows: int) -> int:
    """For an accelerator, which passes over padding too: two lengths in each octave."""
    step = 1 << max(rows.bit_length() - 2, 10)
    return max(-(-rows // step), 1) * step


def aligned(shape: tuple[int, ...], dtype: np.dtype, make: Any = np.empty) -> np.ndarray:
    """An array that JAX can use where it lies. It would copy any other, on another thread."""
    size = math.prod(shape) * dtype.itemsize
    raw = make(size + 64, np.uint8)
    return raw[-raw.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def padded(array: np.ndarray, pieces: int = 1, closely: bool = False) -> np.ndarray:
    """``array`` cut into ``pieces``, each padded to a bucket."""
    each = -(-len(array) // pieces)
    length = close_bucket(each) if closely else bucket(each)
    if len(array) == pieces * length and array.flags.c_contiguous:
        return array
    out = aligned((pieces * length, *array.shape[1:]), array.dtype, np.zeros)
    for i in range(pieces):
        piece = array[i * each : (i + 1) * each]
        out[i * length :][: len(piece)] = piece
    return out


def turned(x: np.ndarray) -> np.ndarray:
    """The transpose of `padded`, made a few rows at a time so that they stay in the cache."""
    out = aligned((x.shape[1], bucket(len(x))), x.dtype, np.zeros)
    for span in blocks.spans(range(len(x)), 128 if x.flags.c_contiguous else len(x)):
        out[:, span] = x[span].T
    return out


def most_gaps(absent: np.ndarray) -> int:
    """The most missing cells in a row, rounded up so that few kernels are compiled."""
    most = int(absent.sum(1).max(initial=0))
    return min(1 << (most - 1).bit_length(), absent.shape[1]) if most else 0


def by_gaps(absent: np.ndarray) -> list[np.ndarray]:
    """Row numbers, grouped so that few rows pay for the kernel that the gappiest rows need."""
    gaps = absent.sum(1)
    steps = [0, 1, 2] if np.count_nonzero(gaps) > MANY_GAPPY_ROWS else [0]
    kinds = np.searchsorted(steps, gaps)
    return [rows for kind in range(len(steps) + 1) if len(rows := np.flatnonzero(kinds == kind))]


def _room() -> float:
    """Free bytes on the host, or on its accelerators if they have fewer."""
    stats = [device.memory_stats() or {} for device in devices()]
    free = sum(s.get("bytes_limit", np.inf) - s.get("bytes_in_use", 0) for s in stats)
    return min(limits.free_memory(), free)


def mesh_for(rows: int) -> Mesh | None:
    """The devices that share so many rows, if they are more than one."""
    count = len(devices())
    return Mesh(devices(), "rows") if count > 1 and rows >= LEAST_ROWS_A_DEVICE * count else None


class Source:
    """This process's rows of a table. They stay in the table's units: the pass standardises.

    Unless ``shared`` is false, the processes of a distributed job split the rows between them.
    With ``tiled``, a block that is kept has its complete rows put in order of place.
    """

    def __init__(
        self,
        values: np.ndarray,
        weights: np.ndarray | None,
        labels: np.ndarray | None,
        *,
        kept: np.ndarray | slice,
        shift: np.ndarray,
        scale: np.ndarray,
        dtype: np.dtype,
        gaps: bool,
        shared: bool = True,
        tiled: bool = False,
        shear: Shear | None = None,
    ) -> None:
        self.values, self.weights, self.labels, self.shear = values, weights, labels, shear
        self.kept, self.shift, self.scale, self.dtype, self.gaps = kept, shift, scale, dtype, gaps
        self.distributed = shared and jax.process_count() > 1
        own = cluster.own_rows(len(values)) if shared else range(len(values))
        size = len(own) * values[:1].nbytes
        self.streamed = size > STREAM_BYTES and (
            isinstance(values, np.memmap) or size > _room() / 4
        )
        self.tiled = tiled and not self.streamed
        self.spans = blocks.spans(own, blocks.block_rows(values, None if on_cpu() else 2**28))
        self._own = len(own)
        # By `jax.default_device`, and by the number of a block or None for the whole.
        self._held: dict[tuple[Any, int | None], Block] = {}

    @property
    def mesh(self) -> Mesh | None:
        return mesh_for(self._own)

    @property
    def is_local(self) -> bool:
        """Whether threads may drive runs on it at once. Exchanges of sums must keep one order."""
        return self.mesh is None and not (self.distributed or self.streamed)

    def __len__(self) -> int:
        return len(self.values)

    def block(self, index: int) -> Block:
        """Complete rows and rows with gaps apart, since the second kind need a slower kernel."""
        if (key := (chosen(), index)) in self._held:
            return self._held[key]
        span = self.spans[index]
        for ahead in self.spans[index + 2 : index + 3]:
            blocks.advise(self.values, ahead, "MADV_WILLNEED")
        x, weights, labels = self._read(span)
        parts: list[Any] = [slice(None)]
        if self.gaps:
            used = np.flatnonzero(~self._empty(span))
            parts = [used[rows] for rows in by_gaps(np.isnan(x[used]))]
        if self.tiled and parts and not np.isnan(complete := x[parts[0]]).any():
            parts[0] = np.arange(len(x))[parts[0]][tile_order(complete, tile_rows(len(self)))]
        pieces = ([a if a is None else a[part] for a in (x, weights, labels)] for part in parts)
        turn = x.shape[1] > WIDE and not self.streamed and self.mesh is None and on_cpu()
        block = tuple(self._place(self.mesh, piece, turn, not on_cpu()) for piece in pieces)
        if not self.streamed:
            self._held[key] = block
        return block

    def release(self, index: int) -> None:
        if self.streamed:
            blocks.advise(self.values, self.spans[index], "MADV_DONTNEED")

    @property
    def whole(self) -> Block:
        """All rows in their order on one device, for work that picks among them."""
        if (key := (chosen(), None)) not in self._held:
            span = slice(0, len(self))
            x, weights, labels = self._read(span)
            if self.gaps and (empty := self._empty(span)).any():
                weights = ~empty * (np.ones(len(x), x.dtype) if weights is None else weights)
            self._held[key] = (self._place(None, (x, weights, labels)),)
        return self._held[key]

    def _empty(self, span: slice) -> np.ndarray:
        return np.isnan(self.values[span]).all(1)

    def _read(self, span: slice) -> tuple[np.ndarray, Any, Any]:
        x = np.asarray(self.values[span])[:, self.kept]
        x = x if self.shear is None else self.shear.rows(x)
        weights = None if self.weights is None else self.weights[span]
        if weights is not None and not weights.all():
            # Weight 0 must silence a row however wild it is, and 0 × inf would not.
            x = np.where(weights[:, None] > 0, x, self.shift.astype(x.dtype))
        if self._narrows:
            x = ((x - self.shift) / self.scale).astype(self.dtype)
        return x, weights, None if self.labels is None else self.labels[span]

    @property
    def _narrows(self) -> bool:
        return self.dtype.itemsize < self.values.itemsize

    def _place(
        self, mesh: Mesh | None, arrays: Sequence[Any], turn: bool = False, closely: bool = False
    ) -> Rows:
        x, *extras = arrays
        pieces = 1 if mesh is None else mesh.size
        each = -(-len(x) // pieces)
        stop = np.clip(len(x) - each * np.arange(pieces), 0, each).astype(np.int32)
        stop = stop[0] if mesh is None else stop
        where = None if mesh is None else NamedSharding(mesh, PartitionSpec("rows"))
        shift, scale = (
            (0 * self.shift, 0 * self.scale + 1) if self._narrows else (self.shift, self.scale)
        )
        gaps = most_gaps(np.isnan(x)) if self.gaps else 0
        extras = jax.tree.map(lambda a: padded(a, pieces, closely), extras)
        x, weights, labels = jax.device_put(
            (turned(x) if turn else padded(x, pieces, closely), *extras), where
        )
        return Rows(x, 0 * stop, stop, shift, scale, weights, labels, gaps, turn)


def portion(rows: Rows, index: int, count: int) -> Rows:
    """One of ``count`` equal stretches of the rows. Nothing is copied."""
    length = np.int64(1) * (rows.stop - rows.start)
    start, stop = (rows.start + (length * i // count).astype(np.int32) for i in (index, index + 1))
    return replace(rows, start=start, stop=stop)
