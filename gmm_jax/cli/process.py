"""The process that a command runs in: its exit code, input, compilation cache and peers."""

import atexit
import contextlib
import gc
import os
import shutil
import sys
import tempfile
import time
import warnings
from argparse import Namespace
from collections.abc import Generator
from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn

import gmm_jax as gj

# Set for the tasks of an `srun` step and of `mpirun`, and not for a batch script around them.
LAUNCHERS = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")


class Exit(IntEnum):
    done = 0
    error = 2
    unsound = 3
    interrupted = 130
    broken_pipe = 141

    @classmethod
    def after(cls, *statuses: str) -> "Exit":
        """The code for results that ended in these ways."""
        if "interrupted" in statuses:
            return cls.interrupted
        return cls.done if {"converged", "budget"}.issuperset(statuses) else cls.unsound


def prepare() -> None:
    """Settings for the whole process. JAX reads its own when it is imported."""
    # Imports and tracing make many objects and little garbage: searching it slows a short command.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    _as_utf8(sys.stdout)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    # JAX would take three quarters of a GPU's memory, and leave too little for a second command.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    warnings.filterwarnings("ignore", message=".*persistent compilation cache")
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        import platformdirs

        # The cache holds machine code, so it is used only if it can be made private.
        with contextlib.suppress(OSError):
            folder = platformdirs.user_cache_path("gmm-jax", appauthor=False)
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.chmod(0o700)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder)
    import jax

    # Programs then run on the threads that call them. See `engine.compiling`.
    jax.config.update("jax_cpu_enable_async_dispatch", False)


def _as_utf8(stream: Any) -> Any:
    """A redirected table must be one that we can read. A terminal keeps its own encoding."""
    stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="backslashreplace")
    return stream


@contextlib.contextmanager
def piped_file_saved(options: Namespace) -> Generator[None]:
    """A command may read its table more than once, so a pipe is replaced by a copy."""
    if not (pipe := Path(getattr(options, "file", None) or "")).is_fifo():
        yield
        return
    with tempfile.TemporaryDirectory() as folder:
        options.file = str(Path(folder, pipe.name))
        with pipe.open("rb") as source, open(options.file, "wb") as copy:
            shutil.copyfileobj(source, copy)
        yield


def join(options: Namespace) -> bool:
    """Join a job of several processes, if the options or a launcher describe one."""
    place = options.coordinator, options.processes, options.process
    launched = any(int(os.environ.get(name) or 1) > 1 for name in LAUNCHERS)
    if options.processes == 1 or not (launched or any(part is not None for part in place)):
        return False
    try:
        gj.join(*place)
    except RuntimeError as error:
        raise ConnectionError(f"could not join the other processes: {error}") from error
    if sys.stdout is sys.__stdout__:
        # JAX's network library greets its peers on descriptor 1, which would spoil the JSON.
        sys.stdout = _as_utf8(os.fdopen(os.dup(1), "w"))
        silence(1)
    return True


def silence(descriptor: int) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def abandon(code: int) -> NoReturn:
    """Leave a job at once. An orderly exit would wait for peers that wait for this one's sums."""
    if gj.is_leader():
        # JAX aborts the others when the leader goes, so let them report their own errors first.
        time.sleep(2)
    os._exit(code)
