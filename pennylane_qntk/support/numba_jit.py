"""How this package compiles with Numba: once per machine, without the GIL, allocating nothing."""

from collections.abc import Callable
from typing import Any

from numba import config
from numba.extending import register_jitable

from pennylane_qntk.support import compat
from pennylane_qntk.support.forks import delay_forks_while_held
from pennylane_qntk.support.numba_cache import KernelCache, source_digest

_OPTIONS = {"error_model": "numpy", compat.NUMBA_ALLOCATES: False, "no_cfunc_wrapper": True}

delay_forks_while_held(compat.numba_compiler_lock)


class _Kernel(compat.NumbaDispatcher):
    """Compiles even under ``NUMBA_DISABLE_JIT``, because SIMD lanes cannot run as Python."""

    def compile(self, signature: Any) -> Any:
        with compat.numba_compiler_lock:
            was_disabled, config.DISABLE_JIT = config.DISABLE_JIT, False
            try:
                return super().compile(signature)
            finally:
                config.DISABLE_JIT = was_disabled


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It is cached beside the package, else in the user's cache."""
    compiled = _Kernel(function, targetoptions={"nopython": True, "nogil": True, **_OPTIONS})
    # The sources are read now: a file that is edited later is not the code that this process compiles.
    setattr(compiled, compat.NUMBA_CACHE, KernelCache(function, source_digest(function.__module__)))
    return compiled


def routine(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call."""
    return register_jitable(**_OPTIONS)(function)


def inlined(function: Callable[..., Any]) -> Any:
    """Compile a routine into each of its callers, so that unused results cost nothing."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)
