"""Save the driver's state between blocks, so that a killed job resumes where it was."""

import hashlib
import numbers
import os
import sys
import time
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from gmm_jax.data import blocks, cluster
from gmm_jax.data.archive import read_archive, write_archive
from gmm_jax.data.checks import Dataset
from gmm_jax.engine.monitor import Run, Status, Task
from gmm_jax.engine.tasks import Budget
from gmm_jax.engine.traces import PACKAGES

type State = tuple[Any, ...]
VERSION = 1
SAVE_SECONDS = 2.0
# Relative. Starts that differ by less are the same starts.
ROUNDING = 1e-11
LIBRARIES = {*PACKAGES, *sys.stdlib_module_names}


def _is_users(code: type | FunctionType) -> bool:
    """A user's code may be edited between runs. A library's globals differ by the process."""
    return str(code.__module__).partition(".")[0] not in LIBRARIES


def _is_own(name: str) -> bool:
    """Whether a class's member is its author's, and not Python's bookkeeping."""
    return name == "__call__" or not name.startswith(("__", "_abc", "_is_"))


def digest(tree: Any) -> str:
    """A fingerprint of settings, solvers and arrays, the same in every process."""
    hashed = hashlib.sha256()

    def add(value: Any, within: tuple[int, ...]) -> None:
        if isinstance(value, np.ndarray | jax.Array):
            hashed.update(np.asarray(value).tobytes())
            return
        plain = isinstance(value, numbers.Number | str | bytes | None)
        name = getattr(value, "__qualname__", type(value).__qualname__)
        hashed.update((repr(value) if plain else name).encode())
        if id(value) in within or isinstance(value, type | ModuleType):
            return
        # An optax optimiser keeps its settings in closures, and a user's solver in attributes.
        if isinstance(value, FunctionType):
            code, inner = value.__code__, [cell.cell_contents for cell in value.__closure__ or ()]
            named = map(value.__globals__.get, code.co_names)
            inner += [code, value.__defaults__, value.__kwdefaults__]
            kinds: Any = numbers.Number | str
            if _is_users(value):
                kinds |= dict | list | tuple | FunctionType | np.ndarray | jax.Array
            inner += [setting for setting in named if isinstance(setting, kinds)]
        elif isinstance(value, CodeType):
            inner = [value.co_code, value.co_names, value.co_consts]
        elif isinstance(value, partial):
            inner = [value.func, value.args, value.keywords]
        elif isinstance(value, tuple | list):
            inner = list(value)
        else:
            fields = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            inner = list(fields.items())
            for kind in filter(_is_users, type(value).__mro__):
                inner += [member for name, member in vars(kind).items() if _is_own(name)]
        for part in inner:
            add(part, (*within, id(value)))

    add(tree, ())
    return hashed.hexdigest()[:32]


class Checkpoint:
    """A folder that belongs to one job: its data and settings are checked before any use.

    A job may drive several sets of runs. Each is a `Stage`, with a file of its own. Of the
    ``settings``, only the passes of their `Budget` may change, and only upwards.
    """

    def __init__(self, folder: str | os.PathLike[str], data: Dataset, settings: tuple) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a folder, not {folder!r}")
        self.folder, self._stages = Path(folder).expanduser(), 0
        (budget,) = (one for one in settings if isinstance(one, Budget))
        rows, most = _digest_of(data), int(budget.max_passes)

        def job(passes: int) -> dict[str, str]:
            then = budget if passes == most else replace(budget, max_passes=passes)
            return {
                "data": rows,
                "settings": digest(tuple(then if s is budget else s for s in settings)),
            }

        manifest, found = self.folder / "job.gmm", job(most)
        # A job that was refused before its first run has no claim on the folder.
        if manifest.exists() and any(self.folder.glob("stage-*.gmm")):
            found = read_archive(manifest, "checkpoint", VERSION)[0]
        if (before := int(found.get("max_passes", most))) > most:
            raise _refusal(f"the checkpoint in {self.folder} was given max_passes of {before}")
        for what, value in job(before).items():
            if found.get(what) != value:
                raise _refusal(f"the checkpoint in {self.folder} was made from other {what}")
        self._extended = bool(found.get("extended")) or before < most
        if cluster.is_leader():
            meta = job(most) | {"max_passes": most, "extended": self._extended}
            write_archive(manifest, "checkpoint", VERSION, meta, {})

    def stage(self, tasks: Task) -> "Stage":
        self._stages += 1
        return Stage(self.folder / f"stage-{self._stages}.gmm", tasks, self._extended)


def _digest_of(data: Dataset) -> str:
    checksum = 0
    for _, block in blocks.walk(data.values, cluster.own_rows(len(data.values))):
        checksum = zlib.crc32(np.ascontiguousarray(block).data, checksum)
    cells = cluster.gather(np.array([checksum, *data.values.shape]))
    return digest((cells, data.weights, data.labels))


def _sketch(leaves: list[np.ndarray]) -> Float[np.ndarray, "2 leaves"]:
    """Each array's magnitude, and a sum that depends on where its numbers stand."""
    finite = (np.nan_to_num(np.ravel(a).astype(float), posinf=1, neginf=-1) for a in leaves)
    return np.array([(abs(a).sum(), a @ np.cos(np.arange(a.size))) for a in finite]).T


def _refusal(cause: str) -> ValueError:
    return ValueError(f"{cause}. Give another folder, or delete that one to start afresh.")


class Stage:
    """In a job that was ``extended``, longer runs may have changed what a later stage is."""

    def __init__(self, path: Path, tasks: Task, extended: bool) -> None:
        self.path, self._tasks, self._extended = path, tasks, extended
        self._passes, self._saved = tasks.rules.max_passes, time.monotonic()
        leaves = self._leaves(self._passes)
        self._meta = {
            "tasks": digest(leaves),
            "sketch": _sketch(leaves),
            "max_passes": self._passes,
        }

    def _leaves(self, passes: np.ndarray) -> list[np.ndarray]:
        rules = replace(self._tasks.rules, max_passes=passes)
        return jax.tree.leaves(replace(self._tasks, rules=rules))

    def _is_described_by(self, meta: dict[str, Any], passes: np.ndarray) -> bool:
        """Another machine or library rounds the starts otherwise, which changes their digest."""
        leaves = self._leaves(passes)
        ours, theirs = _sketch(leaves), np.array(meta.get("sketch", ()))
        close = ours.shape == theirs.shape and (abs(ours - theirs) <= ROUNDING * ours[0]).all()
        return bool(close) or meta.get("tasks") == digest(leaves)

    def load(self, fresh: State) -> State:
        """The saved state, or ``fresh`` if there is none yet. Its runs come first."""
        if len(set(cluster.gather(np.array(self.path.exists())).ravel().tolist())) > 1:
            raise ValueError(f"every process must see the checkpoint folder {self.path.parent}")
        if not self.path.exists():
            return fresh
        meta, arrays = read_archive(self.path, "checkpoint", VERSION)
        structure: Any = jax.tree.structure(fresh)
        before = np.array(meta.get("max_passes", self._passes), self._passes.dtype)
        same = self._is_described_by(meta, before) and len(arrays) == structure.num_leaves
        if not (same and (before <= self._passes).all()):
            if self._extended:
                return fresh
            raise _refusal(f"{self.path} was made from other starts, settings or versions")
        state = structure.unflatten([np.array(arrays[str(i)]) for i in range(len(arrays))])
        runs: Run = state[0]
        spent = (runs.passes >= before) & (runs.passes < self._passes)
        spent &= ~np.isin(runs.status, (Status.running, Status.converged))
        # A run that ends has chosen its next point already, but has not been charged for it.
        return replace(runs, status=runs.status * ~spent, passes=runs.passes + spent), *state[1:]

    def save(self, state: State, final: bool) -> None:
        if cluster.is_leader() and (final or time.monotonic() - self._saved > SAVE_SECONDS):
            arrays = {str(i): leaf for i, leaf in enumerate(jax.tree.leaves(state))}
            write_archive(self.path, "checkpoint", VERSION, self._meta, arrays)
            self._saved = time.monotonic()
