"""Choose the kernel and the chunk size for a shape and a device."""

from typing import NamedTuple

import numpy as np

from gmm_jax.core.device import on_cpu
from gmm_jax.core.estep import Plan
from gmm_jax.core.families import Family
from gmm_jax.core.lifted import lifts_squares
from gmm_jax.core.linalg import SMALL
from gmm_jax.core.params import Params

# On no more, the fixed costs of a step outweigh its pass.
FEW_ROWS = 1024


class Shape(NamedTuple):
    """A mixture's size, and its factors' layout: "full", "shared" or "diagonal".

    ``spherical`` says that it will stay in a family of spheres.
    """

    components: int
    dims: int
    layout: str
    spherical: bool = False

    @classmethod
    def of(cls, params: Params) -> "Shape":
        k, dims = params.means.shape[-2:]
        if params.scales.ndim == params.means.ndim:
            return cls(k, dims, "diagonal")
        return cls(k, dims, "shared" if params.scales.shape[-3] < k else "full")

    @classmethod
    def within(cls, family: Family, k: int, dims: int) -> "Shape":
        layout = "full" if family.layout == "shared" and k == 1 else family.layout
        return cls(k, dims, layout, bool(family.spherical))

    @property
    def features(self) -> int:
        quadratic = {"full": self.dims * (self.dims + 1) // 2, "diagonal": self.dims, "shared": 0}
        return 1 + self.dims + quadratic[self.layout]

    def seconds(self, rows: int) -> float:
        """A rough cost of one step of one run on one CPU core. Schedules rest on this and never
        on a clock, so that a command repeats exactly."""
        k, dims, layout, _ = self
        matrices = {"full": k, "shared": 1, "diagonal": 0}[layout]
        building = 4 * self.features if layout != "full" or lifts_squares(k, dims) else 24 * dims
        flops = 4 * (k * self.features + building) + (4 * dims**2 if layout == "shared" else 0)
        step = 1e-7 * k + 2e-8 * k * dims + matrices * dims**2 * (2e-8 + 4e-10 * dims)
        return rows * (flops / 8e10 + 1.5e-9 * k) + step

    def may_skip(self, rows: int) -> bool:
        """Whether `skipping` is worth its program. In more columns, a box bounds too little."""
        many = self.components >= 100 and rows * self.components >= 2**21
        return many and self.dims <= 4 and on_cpu()

    def is_small(self, rows: int, batched: bool) -> bool:
        """Whether `unrolled` beats matrix products, which cost more to call and less a term.
        ``batched`` runs would share their features."""
        k, dims, layout, _ = self
        if dims > (SMALL if rows <= FEW_ROWS else 12):
            return False
        if rows <= FEW_ROWS or layout == "diagonal":
            return k * dims <= 160
        return k * dims <= 48 and (dims <= 3 or not batched)

    def unrolled(self, dtype: str, rows: int) -> Plan:
        """Shorter chunks than 64 would be unrolled too, and no longer vectorised."""
        long = rows > FEW_ROWS and self.components * self.dims * np.dtype(dtype).itemsize <= 256
        return Plan(False, dtype, 128 if long else 64, unrolled=True)

    def plan(self, lifted: bool, dtype: str, rows: int, lanes: int = 1) -> Plan:
        """Chunks whose working arrays stay in a CPU's L2 cache, or fill an accelerator."""
        tall, itemsize = lanes * self.components, np.dtype(dtype).itemsize
        squares = lifted and (self.layout != "full" or lifts_squares(tall, self.dims))
        width = self.features + 2 * tall if squares else tall * (2 + (2 - lifted) * self.dims)
        fitting = 2**16 // (width + 2 * self.dims)
        if not on_cpu():
            longest = 2**20 if rows > FEW_ROWS else FEW_ROWS
            chunk = min(max(2**29 // (width * itemsize), 256), longest)
        else:
            # Sums are read and written once a chunk, so large ones need long chunks too.
            shortest = 128 if self.spherical else 512 // itemsize
            least = np.clip(4 * min(tall, self.features), shortest, 256) if squares else 128
            chunk = int(min(max(fitting, least), 2048, max(rows // 8, 64)))
        return Plan(
            lifted, dtype, 1 << (chunk.bit_length() - 1), lanes, spherical=lifted and self.spherical
        )
