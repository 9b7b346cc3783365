"""What each op computes, in NumPy, under the name and with the arguments that ttnn gives it.

Every module of this package is collected, and may have any of the tables below. An op's name is its path under
`ttnn`, such as "experimental.paged_fill_cache".

A meaning is a function that gets an array in place of each tensor. It gets the options in `SETTINGS` only if it
has a parameter of that name. If it has a parameter `call`, it gets a `Call`, which describes its tensors. Where
a chip would read astray or give wrong numbers without a word, it raises `Violation`.
"""

import importlib
import pkgutil

SETTINGS = (
    "compute_kernel_config", "core_grid", "dtype", "layout", "memory_config", "optional_output_tensor",
    "output_tensor", "program_config", "sub_core_grids",
)  # fmt: skip
"""The options that say how an op runs and where its result lies."""

_MODULES = [importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]


def _merged(table):
    merged = {}
    for module in _MODULES:
        entries = getattr(module, table, {})
        if twice := merged.keys() & entries.keys():
            raise ValueError(f"{module.__name__}.{table} has {sorted(twice)}, which another module has too")
        merged |= entries
    return merged


def _listed(table):
    listed = {}
    for module in _MODULES:
        for name, entry in getattr(module, table, {}).items():
            listed.setdefault(name, []).append(entry)
    return listed


def _names(table):
    return {name for module in _MODULES for name in getattr(module, table, ())}


RETURNING = _merged("RETURNING")
"""Name to meaning. It returns an array, or a tuple of them, and each is rounded to the dtype that ttnn gives it."""

IN_PLACE = _merged("IN_PLACE")
"""Name to (the positions or keywords of the arguments that change, meaning). It may return new results too."""

COLLECTIVE = _merged("COLLECTIVE")
"""Name to a meaning that sees every chip. Any other meaning runs once for each chip, on that chip's values."""

RULES = _listed("RULES")
"""Name to every module's check of a call. It gets tensors and not arrays, and runs even if no values are computed."""

VIEWS = _names("VIEWS")
"""The ops that have run nothing if their result lies where their operand does."""

UNCHANGED = _names("UNCHANGED")
"""The names that the shadow takes from ttnn as they are."""
