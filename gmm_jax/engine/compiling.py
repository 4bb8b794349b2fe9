"""How the host layer compiles its programs."""

import functools
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gmm_jax.core.device import devices, on_cpu, platform
from gmm_jax.engine import compact, traces
from gmm_jax.engine.bundle import Bundle, bundled, opened

CPU_OPTIONS: dict[str, Any] = {
    # Use AVX-512 where there is one.
    "xla_cpu_prefer_vector_width": 512,
    # Leave only matrix products to the kernel library: XLA's own loops do the rest faster.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    # A quarter less compiling, and the loops run no slower.
    "xla_cpu_opt_preset": "CPU_OPT_PRESET_FAST_COMPILE",
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
}
ONE_THREAD: dict[str, Any] = {
    "xla_disable_hlo_passes": "tree_reduction_rewriter,cpu-parallel-task-assigner",
    "xla_cpu_multi_thread_eigen": False,
}
NO_LIBRARY = ONE_THREAD | {"xla_cpu_experimental_ynn_fusion_type": ""}
# What is hoisted out of a loop is compiled apart, which costs far more than a small step saves.
FEW_KERNELS = NO_LIBRARY | {
    "xla_disable_hlo_passes": ONE_THREAD["xla_disable_hlo_passes"]
    + ",while-loop-invariant-code-motion"
}
GPU_OPTIONS: dict[str, Any] = {
    # Choosing kernels by the clock takes long, and rounds otherwise in each process.
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    # A loop of steps as one CUDA graph, in which kernels that need nothing of each other overlap.
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,WHILE,CONDITIONAL,"
    "DYNAMIC_SLICE_FUSION",
    "xla_gpu_graph_min_graph_size": 2,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}


class Style(Enum):
    plain = auto()
    # For a program that every core runs at once.
    serial = auto()
    # Likewise, and without the kernel library, which shares out a large product regardless.
    unaided = auto()
    # See `compact`.
    compact = auto()
    # For an accelerator, where each array costs a transfer.
    remote = auto()

    @property
    def bundles(self) -> bool:
        return self in (Style.compact, Style.remote)

    def hold(self, runs: Any) -> Any:
        """A pytree or a bundle of runs, as programs of this style take and return them."""
        return bundled(runs) if self.bundles else opened(runs)

    def unless_bundled(self, other: "Style") -> "Style":
        """Runs that are bundled in one program are so in all."""
        return self if self.bundles else other


STYLE_OPTIONS: dict[Style, dict[str, Any]] = {
    Style.plain: {},
    Style.serial: ONE_THREAD,
    Style.unaided: NO_LIBRARY,
    Style.compact: FEW_KERNELS,
}


@functools.cache
def _options(style: Style, where: str) -> dict[str, Any] | None:
    """None if the backend refuses the style. XLA drops options freely. They only affect speed."""
    if where == "tpu":
        return None
    options = CPU_OPTIONS | STYLE_OPTIONS[style] if where == "cpu" else GPU_OPTIONS
    try:
        jax.jit(lambda: (), compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:
        return None
    return options


def _on_one_cpu() -> bool:
    return on_cpu() and len(devices()) == jax.process_count() == 1


def _wants_inline() -> bool:
    """JAX hands a CPU program to a worker thread, unless it holds a callback. The system then
    often wakes two workers on one core, which halves the speed of a pass. So programs carry a
    callback that is never reached, unless that would keep them out of a persistent cache."""
    settings = jax.config.values
    return (
        _on_one_cpu()
        and settings.get("jax_cpu_enable_async_dispatch", False)
        and not settings.get("jax_compilation_cache_dir")
    )


def _jit[T](function: Callable[..., T], static: int, style: Style) -> Callable[..., T]:
    options = _options(style, platform()) or _options(Style.plain, platform())
    jit = functools.partial(jax.jit, static_argnums=range(static), compiler_options=options)
    if _on_one_cpu() and (folder := traces.folder()):
        return jit(traces.kept(function, static, style.name, folder))
    if not _wants_inline():
        return jit(function)

    def inline(*args: Any, never: jax.Array) -> tuple[T, jax.Array]:
        unreached = functools.partial(jax.pure_callback, np.bool_, jax.ShapeDtypeStruct((), bool))
        found = function(*args)
        # Last of all: XLA would share many operations that are ready at once among its workers.
        never &= jax.tree.leaves(found)[0].ravel()[:1].any()
        return found, jax.lax.cond(never, unreached, lambda: False)

    inline.__name__ = function.__name__
    jitted, never = jit(inline), jax.device_put(False)
    return lambda *args: jitted(*args, never=never)[0]


def _in_bundles(function: Callable[..., Any], style: Style) -> Callable[..., Any]:
    """``function`` as `Program` calls it: bundles in, and bundles on the host out."""

    unpack = compact.opened if style is Style.compact else opened

    def packed(constants: tuple[Any, ...], *args: Any) -> Any:
        def on(stacks: tuple[Bundle, ...], *shared: Any) -> tuple[Bundle, ...]:
            found = function(*constants, *map(unpack, stacks), *shared)
            return tuple(Bundle.of(runs, jnp) for runs in found)

        return compact.run_by_run(on, *args) if style is Style.compact else on(*args)

    packed.__name__, packed.__module__ = function.__name__, function.__module__
    jitted = _jit(packed, 1, style)
    # `device_get` overlaps an accelerator's transfers, but is slow on a CPU.
    fetch = jax.device_get if style is Style.remote else functools.partial(jax.tree.map, np.asarray)
    return lambda *args: fetch(jitted(*args))


class Program[T]:
    """`jax.jit` for the host, put off until the first call so that import starts no backend.

    The first ``static`` arguments are constants. A program for runs takes ``stacked`` trees of
    them next, and returns a tuple of such trees: see `Style.hold`.
    """

    def __init__(self, function: Callable[..., T], static: int, stacked: int) -> None:
        self.function, self._static, self._end = function, static, static + stacked
        self._made: dict[tuple[Style, str], Callable[..., Any]] = {}

    def _compiled(self, style: Style) -> Callable[..., Any]:
        key = style, platform()
        # Of two threads that ask at once, both must get the one that is kept, with its cache.
        return self._made.get(key) or self._made.setdefault(key, self._make(style))

    def _make(self, style: Style) -> Callable[..., Any]:
        if style.bundles:
            return _in_bundles(self.function, style)
        return _jit(self.function, self._static, style)

    def __call__(self, *args: Any, style: Style = Style.plain) -> T:
        constants, shared = args[: self._static], args[self._end :]
        stacks = tuple(map(style.hold, args[self._static : self._end]))
        if style.bundles:
            return self._compiled(style)(constants, stacks, *shared)
        return self._compiled(style)(*constants, *stacks, *shared)

    def on_bundles(self, *args: Any, style: Style) -> tuple[Bundle, ...]:
        """A call whose runs come back as bundles on the host, whatever the style."""
        found: Any = self(*args, style=style)
        return tuple(map(bundled, found))


def program[T](static: int = 0, stacked: int = 0) -> Callable[[Callable[..., T]], Program[T]]:
    return lambda function: Program(function, static, stacked)


def can_be_compact() -> bool:
    return on_cpu() and _options(Style.compact, "cpu") is not None
