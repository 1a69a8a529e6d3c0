"""How this package compiles with Numba: once per machine, without the GIL, allocating nothing."""

from collections.abc import Callable
from typing import Any

from numba.core import config
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.extending import register_jitable

from pennylane_qntk.forks import delay_forks_while_held
from pennylane_qntk.jit_cache import KernelCache, source_digest

_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

delay_forks_while_held(global_compiler_lock)


class _Kernel(CPUDispatcher):
    """Compiles even under ``NUMBA_DISABLE_JIT``, because SIMD lanes cannot run as Python."""

    def compile(self, signature: Any) -> Any:
        with global_compiler_lock:
            was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
            try:
                return super().compile(signature)
            finally:
                config.DISABLE_JIT = was_disabled


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It is cached beside the package, else in the user's cache."""
    compiled = _Kernel(function, targetoptions={"nopython": True, "nogil": True, **_OPTIONS})
    # The sources are read now: a file that is edited later is not the code that this process compiles.
    compiled._cache = KernelCache(function, source_digest(function.__module__))
    return compiled


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return register_jitable(**_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a routine into each of its callers, so that unused results cost nothing."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)
