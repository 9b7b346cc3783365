"""Quick random contents for large buffers, and the few rows of a huge one that a test uses."""

import functools
import math

import numpy as np

import tokenplane as tp
from tokenplane import Array, Buffer, Purpose
from tokenplane_conformance.envelope.ranges import powers_of_two
from tokenplane_conformance.harness.rig import Rig

_PERIOD = 32_749  # A prime, so that an index that wraps at a power of two never finds the same values.
_DRAWN = 1 << 20  # The values from which each buffer takes its period.
_SUM_ERROR = 0.04
_NEGLIGIBLE = 12  # How far below the others a score is, for its weight to be lost in their rounding.

UNMARKED_LENGTH = 32
"""Up to this context, random keys give every position enough weight."""
QUERY_LEAD = 4.0
"""The first element of every query, through which the first element of a key sets its score."""


def noise(rig: Rig, *shape: int, scale: float = 1.0, dtype: str = "float32") -> Array:
    """Normal values that repeat after `_PERIOD` elements. Drawing each one would take most of a test's time."""
    count = math.prod(shape)
    start = int(rig.rng.integers(_DRAWN - _PERIOD))
    period: Array = _drawn(rig.seed[0])[start : start + min(count, _PERIOD)] * np.float32(scale)
    if dtype == "int32":  # With more bits than a float32 holds.
        period = rig.rng.integers(-(2**31), 2**31, len(period))
    return np.tile(period.astype(tp.DTYPES[dtype]), math.ceil(count / len(period)))[:count].reshape(shape)


@functools.cache
def _drawn(seed: int) -> Array:
    return np.random.default_rng(seed).standard_normal(_DRAWN, np.float32)


def summed_rows(rig: Rig, rows: int, terms: int) -> Array:
    """Rows in which no precision hides a sum that stops short: the last term weighs as much as all the others.

    A long sum in 16 bits may be wrong by more than its own size. All but a few terms are then zero, which add no error.
    """
    kept = min(terms, exact_enough_terms(rig))
    x = noise(rig, rows, terms, scale=min(1, 8 / math.sqrt(kept)))
    if kept < terms:
        x[:, rig.rng.permutation(terms)[kept:]] = 0
    x[:, -1] = rig.rng.uniform(4, 8, rows)
    return x


def exact_enough_terms(rig: Rig) -> int:
    """How many terms a sum may have, for its allowed error to stay below about a twentieth of its size."""
    return int((_SUM_ERROR / rig.precision.computed / 2) ** 2)


def unmarked_key_lead(rig: Rig, seen: int, head_size: int) -> float:
    """The first element of `seen` keys that together weigh about as much as one marked key, which is all zeros.

    No precision then hides the loss of a marked key. Where a sum of all the others would be too coarse, they weigh
    nothing.
    """
    below = math.log(seen) + (0.5 if seen <= exact_enough_terms(rig) else _NEGLIGIBLE)
    return -below * math.sqrt(head_size) / QUERY_LEAD


def edge_rows(size: int, count: int = 5) -> Array:
    """Up to `count` different rows below `size`: the last, the one that a narrow index takes it for, and others."""
    last = size - 1
    without_top_bit = last - (1 << last.bit_length() >> 1)
    rows = dict.fromkeys([last, without_top_bit, max(0, last - 1), last // 2, *range(min(count, size))])
    return np.array(list(rows)[:count])


def rows_at_every_edge(size: int) -> Array:
    """The edge rows below `size`, and the row at each power of two, in rising order."""
    return np.unique([*edge_rows(size), *powers_of_two(size - 1)])


def rows_to_reach(offset: int, *row_shape: int) -> int:
    """How many rows a buffer needs for its last one to start at the element `offset`, or after it."""
    return math.ceil(offset / math.prod(row_shape)) + 1


def sparse_noise(
    rig: Rig, shape: tuple[int, ...], rows: Array, purpose: Purpose, dtype: str, *, name: str, scale: float = 1.0
) -> Buffer:
    """A buffer in which only `rows` are ever touched."""
    rows = np.unique(rows)
    spec = tp.BufferSpec(shape=shape, dtype=dtype, purpose=purpose, name=name)
    return rig.sparse(spec, rows, noise(rig, len(rows), *shape[1:], scale=scale, dtype=dtype))


def float_kv_dtypes(rig: Rig) -> tuple[str, ...]:
    """An int8 cache is a feature set of its own, so only that set's subjects use one."""
    return tuple(dtype for dtype in rig.capabilities.kv_dtypes if dtype in tp.FLOAT_DTYPES)


def narrowest_first(dtypes: tuple[str, ...]) -> list[str]:
    """A narrow dtype reaches a given element in less memory."""
    return sorted(dtypes, key=lambda dtype: tp.DTYPES[dtype].itemsize)
