"""Share one table's rows among the processes of `jax.distributed`, and add up their sums."""

__lazy_modules__ = ["jax.experimental.multihost_utils"]

import zlib

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather


def own_rows(rows: int) -> range:
    """The stretch of the table that this process works on."""
    index, processes = jax.process_index(), jax.process_count()
    return range(rows * index // processes, rows * (index + 1) // processes)


def gather(array: np.ndarray) -> np.ndarray:
    """Every process's array, stacked. All must call this at the same point."""
    if jax.process_count() == 1:
        return array[None]
    try:
        with jax.enable_x64():
            return np.asarray(process_allgather(array))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise ConnectionError(
            "another process of this job has stopped or is unreachable"
        ) from error


def joined(array: np.ndarray) -> np.ndarray:
    """Every process's rows, one after another. They may differ in number."""
    if not (lengths := gather(np.array([len(array)]))[:, 0]).any():
        return array
    parts = gather(np.pad(array, [(0, lengths.max() - len(array)), (0, 0)]))
    return np.concatenate([part[:length] for part, length in zip(parts, lengths, strict=True)])


def total(array: np.ndarray) -> np.ndarray:
    """The sum over processes, added in the same order on each so that they stay in step."""
    return array if jax.process_count() == 1 else gather(array).sum(0)


def agree_on(*arrays: np.ndarray | None) -> None:
    """Refuse to go on unless all processes hold the same rows, judging by a few."""
    if jax.process_count() == 1:
        return
    mark = 0
    for array in (a for a in arrays if a is not None):
        some = np.ascontiguousarray(array[:: len(array) // 64 + 1])
        mark = zlib.crc32(repr(array.shape).encode() + some.tobytes(), mark)
    if np.ptp(gather(np.array([mark]))):
        raise ValueError(
            "the processes of this job hold different data. Give each the whole table, or "
            "run them apart with --processes 1."
        )


def is_leader() -> bool:
    """Whether this is the one process that writes output."""
    return jax.process_index() == 0


def join(
    coordinator: str | None = None, processes: int | None = None, process: int | None = None
) -> None:
    """Become one process of a job over several machines. Call it before anything uses JAX.

    Give the coordinator's host:port, the number of processes and this one's number, or nothing
    under a launcher that JAX knows, such as Slurm or Open MPI.
    """
    if coordinator is not None and processes is not None and process is not None:
        if not 0 <= process < processes:
            raise ValueError(f"the process number must be from 0 to {processes - 1}, not {process}")
        method = "deactivate"
    elif processes is None and process is None:
        method = None
    else:
        raise ValueError("give the coordinator, the number of processes and this process's number")
    # That service would swallow SIGTERM, for a loop that polls it.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(
            coordinator,
            processes,
            process,
            cluster_detection_method=method,
            heartbeat_timeout_seconds=30,
        )
    except ValueError as error:
        raise ValueError(
            f"no launcher was found, so give a coordinator, processes and process ({error})"
        ) from None
