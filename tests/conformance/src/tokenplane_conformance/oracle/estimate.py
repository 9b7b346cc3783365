"""What a buffer must hold, element by element."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from tokenplane import Array, Buffer, QuantizedArray
from tokenplane_conformance.oracle.precision import ROUNDOFF, UNDERFLOW
from tokenplane_conformance.rules import RuleBroken, expect


@attrs.frozen(eq=False)
class Estimate:
    """Each element is within `slack` of `value`. An infinite slack means that it is undefined."""

    value: Array
    slack: Array
    reach: Array | None = None
    """For a quantised weight: the magnitudes that arithmetic on its integers may pass through."""

    @classmethod
    def exactly(cls, data: Array | QuantizedArray) -> Estimate:
        """`data` keeps its dtype, since a weight may be large. Indexing gives float64."""
        no_slack = np.broadcast_to(0.0, data.shape)
        if not isinstance(data, QuantizedArray):
            return cls(data, no_slack)
        size = data.format.group_size
        exact: Any = np.float32 if data.format.scale_dtype == "float16" else np.float64
        values, scales = data.values.astype(exact), data.scales.astype(exact).repeat(size, axis=1)
        zeros = 0 if data.zeros is None else data.zeros.astype(exact).repeat(size, axis=1)
        reach = (np.abs(values) + np.abs(zeros) + 2 ** (data.format.bits - 1)) * np.abs(scales)
        return cls((values - zeros) * scales, no_slack, reach)

    def __getitem__(self, index: Any) -> tuple[Array, Array]:
        """Copies of the value and the slack there, as float64."""
        return self.value[index].astype(np.float64), self.slack[index].astype(np.float64)

    def check(self, actual: Array, rule: str, what: object, margin: float = 1.0) -> None:
        """Raise `RuleBroken`, with the worst element, unless `actual` is within `margin` times the slack."""
        expect(actual.shape == self.value.shape, rule, f"{what} has shape {actual.shape}, not {self.value.shape}")
        with np.errstate(all="ignore"):
            got, (want, slack) = actual.astype(np.float64), self[...]
            error, allowed = np.abs(got - want), slack * margin
            wrong = ~((error <= allowed) | (got == want) | (np.isnan(got) & np.isnan(want)) | np.isinf(slack))
            if not wrong.any():
                return
            excess = np.where(wrong, np.nan_to_num(error / np.maximum(allowed, 1e-200), nan=np.inf), -1)
        at = np.unravel_index(excess.argmax(), excess.shape)
        raise RuleBroken(
            f"rule: {rule}\nworst element: {what} at {[int(i) for i in at]} is {got[at]:.9g}, expected "
            f"{want[at]:.9g} within {allowed[at]:.3g}; {wrong.sum()} of {wrong.size} elements are wrong"
        )


State: TypeAlias = Mapping[Buffer, Estimate]
Results: TypeAlias = dict[Buffer, Estimate]


def computed(buffer: Buffer, value: Array, slack: Array | float, rows: Array | None = None) -> Estimate:
    """A result that is rounded, either way, into `rows` of `buffer` (None: the first). The rest is undefined."""
    slack = slack + 2 * ROUNDOFF[buffer.dtype] * np.abs(value) + UNDERFLOW[buffer.dtype]
    return placed(buffer, value, slack, rows)


def placed(buffer: Buffer, value: Array, slack: Array | float, rows: Array | None = None) -> Estimate:
    """As `computed`, with no allowance for rounding. What follows from a non-finite input is undefined."""
    whole = Estimate(np.full(buffer.shape, np.nan), np.full(buffer.shape, np.inf))
    where = np.arange(len(value)) if rows is None else rows
    whole.value[where] = value
    whole.slack[where] = np.where(np.isfinite(value + slack), slack, np.inf)
    return whole


def conversion_slack(buffer: Buffer, value: Array) -> Array:
    """What moving `value` into `buffer` may change: nothing if it fits, and else a rounding to nearest."""
    fits = value.astype(buffer.spec.numpy_dtype).astype(np.float64) == value
    return np.where(fits, 0.0, ROUNDOFF[buffer.dtype] * np.abs(value) + UNDERFLOW[buffer.dtype])
