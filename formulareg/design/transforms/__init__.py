"""The functions that a formula can call, with one module for each family.

A module registers its stateless functions in a `FUNCTIONS` dict, and those that must be fitted to
the training data in a `STATEFUL_TRANSFORMS` dict. `accumulators` describes the fitting protocol.
The parameter names of a registered function are the keywords that users write in formulas.
"""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules
from typing import Any


def collect_registry(registry_name: str) -> dict[str, Callable[..., Any]]:
    """Import every module of this package and merge their dicts named `registry_name`."""
    modules = (
        import_module(f"{__name__}.{module_info.name}") for module_info in iter_modules(__path__)
    )
    return {
        name: function
        for module in modules
        for name, function in getattr(module, registry_name, {}).items()
    }
