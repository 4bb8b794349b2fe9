"""Save the driver's state between blocks, so that a killed job resumes where it was."""

import hashlib
import numbers
import os
import sys
import time
import zlib
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from gmm_jax.data import blocks, cluster
from gmm_jax.data.archive import read_archive, write_archive
from gmm_jax.data.checks import Dataset

VERSION = 1
SAVE_SECONDS = 2.0
LIBRARIES = {"gmm_jax", "jax", "jaxlib", "numpy", "optax", *sys.stdlib_module_names}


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

    A job may drive several sets of runs. Each is a `Stage`, with a file of its own.
    """

    def __init__(self, folder: str | os.PathLike[str], data: Dataset, settings: Any) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a folder, not {folder!r}")
        self.folder, self._stages = Path(folder).expanduser(), 0
        checksum = 0
        for _, block in blocks.walk(data.values, cluster.own_rows(len(data.values))):
            checksum = zlib.crc32(np.ascontiguousarray(block).data, checksum)
        cells = cluster.gather(np.array([checksum, *data.values.shape]))
        job = {"data": digest((cells, data.weights, data.labels)), "settings": digest(settings)}
        manifest = self.folder / "job.gmm"
        # A job that was refused before its first run has no claim on the folder.
        if manifest.exists() and any(self.folder.glob("stage-*.gmm")):
            found = read_archive(manifest, "checkpoint", VERSION)[0]
            for what in job:
                if found.get(what) != job[what]:
                    raise ValueError(
                        f"the checkpoint in {self.folder} was made from other {what}. "
                        "Give another folder, or delete that one to start afresh."
                    )
        elif cluster.is_leader():
            write_archive(manifest, "checkpoint", VERSION, job, {})

    def stage(self, tasks: Any) -> "Stage":
        self._stages += 1
        return Stage(self.folder / f"stage-{self._stages}.gmm", digest(jax.tree.leaves(tasks)))


class Stage:
    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path, self.fingerprint, self._saved = path, fingerprint, time.monotonic()

    def load(self, fresh: Any) -> Any:
        """The saved state, or ``fresh`` if there is none yet."""
        if len(set(cluster.gather(np.array(self.path.exists())).ravel().tolist())) > 1:
            raise ValueError(f"every process must see the checkpoint folder {self.path.parent}")
        if not self.path.exists():
            return fresh
        meta, arrays = read_archive(self.path, "checkpoint", VERSION)
        structure: Any = jax.tree.structure(fresh)
        if meta.get("tasks") != self.fingerprint or len(arrays) != structure.num_leaves:
            raise ValueError(
                f"{self.path} was made from other starts, settings or versions. "
                "Give another folder, or delete that one to start afresh."
            )
        return structure.unflatten([np.array(arrays[str(i)]) for i in range(len(arrays))])

    def save(self, state: Any, final: bool) -> None:
        if cluster.is_leader() and (final or time.monotonic() - self._saved > SAVE_SECONDS):
            arrays = {str(i): leaf for i, leaf in enumerate(jax.tree.leaves(state))}
            write_archive(self.path, "checkpoint", VERSION, {"tasks": self.fingerprint}, arrays)
            self._saved = time.monotonic()
