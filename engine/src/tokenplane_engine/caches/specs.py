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
    sharded: bool = False
    """Whether each chip of the device holds only its own KV heads."""

    @property
    def shard_axis(self) -> int | None:
        """That of its buffers, which are [blocks, KV heads, block size, head size]."""
        return 1 if self.sharded else None


@attrs.frozen(kw_only=True, eq=False)
class StateSpec:
    """One float32 state of a recurrent layer."""

    shape: tuple[int, ...]
    """For one sequence."""
    purpose: Purpose

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES["float32"].itemsize
