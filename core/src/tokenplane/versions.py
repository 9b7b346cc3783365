"""The contract's version, and what each version added, so that an older plugin never meets it."""

import attrs

from tokenplane.buffers import BufferSpec
from tokenplane.kernels import Kernel

CONTRACT_VERSION = 1

ADDED_IN: dict[object, int] = {}
"""The version of all that is newer than version 1. A key is a kernel class, a `Purpose`, a dtype's name,
or a (class, field name) pair for a field that an older plugin may be shown only at its default."""


def version_needed(value: Kernel | BufferSpec) -> int:
    """The oldest contract version that can be offered `value`."""
    if not ADDED_IN:
        return 1
    keys: list[object] = [type(value)]
    keys += [(type(value), f.name) for f in attrs.fields(type(value)) if getattr(value, f.name) != f.default]
    parts: list[Kernel | BufferSpec] = []
    if isinstance(value, BufferSpec):
        keys += [value.purpose, value.dtype]
    else:
        parts += [*(value.decompose() or ()), *(buffer.spec for buffer in value.buffers)]
    return max([ADDED_IN.get(key, 1) for key in keys] + [version_needed(part) for part in parts])
