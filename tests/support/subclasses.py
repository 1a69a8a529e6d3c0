"""Finds every implementation of an abstract class, so that a contract suite can prove that it misses none."""

import importlib
import inspect
import pkgutil

import pennylane_qntk as pq


def concrete_subclasses(base):
    """Import the whole package, and return its classes that derive from `base` and can be made."""
    names = [module.name for module in pkgutil.walk_packages(pq.__path__, f"{pq.__name__}.")]
    return {
        kind
        for module in map(importlib.import_module, names)
        for kind in vars(module).values()
        if isinstance(kind, type(base)) and issubclass(kind, base) and not inspect.isabstract(kind)
    }
