"""What a layer keeps between steps. Each layer makes its own specification, and the engine finds them in the graph."""

import math

import attrs

from tokenplane import DTYPES, Purpose


@attrs.frozen(kw_only=True, eq=False)
class KVCacheSpec:
    """The keys and values of one attention layer."""

    kv_heads: int
    head_size: int
    window: int | None = None
    """The most positions that a token attends to, its own included. None means all."""


@attrs.frozen(kw_only=True, eq=False)
class StateSpec:
    """One float32 state of a recurrent layer."""

    shape: tuple[int, ...]
    """For one sequence."""
    purpose: Purpose

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES["float32"].itemsize
