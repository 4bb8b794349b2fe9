"""How the host layer runs programs: in which precision, and on which threads."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from threadpoolctl import ThreadpoolController

from gmm_jax.core.device import chosen, has_float64
from gmm_jax.core.promotion import usual_promotion

# In seconds.
MOMENT = 0.5


def widest() -> np.dtype:
    """The dtype of parameters and sums."""
    return np.dtype("float64" if has_float64() else "float32")


_blas_owner, _thread = threading.Lock(), threading.local()


@functools.cache
def _libraries(scipy_loaded: bool) -> ThreadpoolController:
    """JAX loads SciPy's own copy of BLAS when it first needs LAPACK."""
    return ThreadpoolController()


@contextmanager
def _one_blas_thread() -> Generator[None]:
    """Idle BLAS threads spin for a long time after each small product, on the cores that the pass
    needs. The limit is the whole process's, and only the thread that set it can lift it."""
    with ExitStack() as undo:
        if _blas_owner.acquire(blocking=False):
            undo.callback(_blas_owner.release)
            libraries = _libraries("scipy.linalg" in sys.modules)
            undo.enter_context(libraries.limit(limits=1, user_api="blas"))
        yield


@contextmanager
def _own_settings() -> Generator[None]:
    """JAX's settings for this thread. A run carries NaN and −∞ on purpose, so they stop nothing."""
    with (
        jax.enable_x64(widest() == np.float64),
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.transfer_guard("allow"),
        usual_promotion(),
    ):
        yield


@functools.cache
def _first_process() -> int:
    return os.getpid()


@contextmanager
def precision() -> Generator[None]:
    """The setting for host work: float64 in this thread and one BLAS thread, for the duration."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "This process was forked after gmm-jax had run, and JAX would hang in it. Start "
            'workers afresh, as with multiprocessing.get_context("spawn") or joblib.'
        )
    if getattr(_thread, "inside", False):
        yield
        return
    try:
        _thread.inside = True
        with _own_settings(), _one_blas_thread():
            yield
    finally:
        _thread.inside = False


@functools.cache
def cores() -> int:
    """Those of the CPU. One XLA loop over small chunks uses one of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(max(cores(), 2), "gmm-jax")


def _submit(work: Callable[[], None]) -> Future[None]:
    """Begin ``work`` on a thread of the pool, with this thread's device and our settings."""
    device = chosen()

    def as_here() -> None:
        with jax.default_device(device), _own_settings():
            work()

    return _pool().submit(as_here)


def spread[T](work: Callable[[Any], T], jobs: Sequence[Any], threads: int) -> list[T]:
    """``[work(job) for job in jobs]`` on several threads, this one among them, which
    must be inside `precision`.

    After an error or Ctrl-C no further job begins, and those under way finish first.
    """
    results: list[Any] = [None] * len(jobs)
    queue, stop = iter(range(len(jobs))), threading.Event()

    def drain() -> None:
        try:
            for i in queue:
                if stop.is_set():
                    return
                results[i] = work(jobs[i])
        except BaseException:
            stop.set()
            raise

    helpers = [_submit(drain) for _ in range(min(threads, len(jobs)) - 1)]
    try:
        drain()
    finally:
        helpers = [helper for helper in helpers if not helper.cancel()]
        try:
            for helper in helpers:
                helper.result()
        except BaseException:
            stop.set()
            wait(helpers)
            raise
    return results


@contextmanager
def if_slow(work: Callable[[], Any]) -> Generator[None]:
    """Do ``work`` on another thread, if the block is still going after a moment.

    The block is then most likely compiling, which leaves cores idle. No result may depend on
    ``work``, which may outlast the block, and whose errors are dropped.
    """
    done = threading.Event()

    def waiting() -> None:
        if not done.wait(MOMENT):
            work()

    _submit(waiting)
    try:
        yield
    finally:
        done.set()


def stack[T](trees: Sequence[T]) -> T:
    """Join pytrees whose leading axis is runs."""
    return trees[0] if len(trees) == 1 else jax.tree.map(lambda *a: np.concatenate(a), *trees)


def pick[T](tree: T, index: Any) -> T:
    return jax.tree.map(lambda a: a[index], tree)
