"""What a buffer must hold, element by element."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import attrs
import numpy as np

from tokenplane import Array, Buffer, QuantizedArray
from tokenplane_conformance.oracle.precision import ROUNDOFF, UNDERFLOW
from tokenplane_conformance.oracle.quantized import decode
from tokenplane_conformance.rules import RuleBroken, expect

_PIECE = 1 << 15  # Elements that are compared at one time, so that the temporaries stay in the processor's cache.


class WrongElement(RuleBroken):
    """`row` is the row of the worst element."""

    def __init__(self, message: str, row: int) -> None:
        super().__init__(message)
        self.row = row


@attrs.frozen(eq=False)
class Estimate:
    """Each element is within `slack` of `value`. An infinite slack means that it is undefined."""

    value: Array
    slack: Array
    reach: Array | None = None
    """For a quantised weight: the magnitudes that arithmetic on its integers may pass through."""
    rows: Array | None = None
    """For a sparse buffer: the only rows that are described, in rising order. The others are undefined."""
    largest_terms: Array | None = None
    """For a quantised weight with offsets: the largest in magnitude of each weight and of the two terms in it."""
    orders: Array | None = None
    """For a reordered weight: the stored order of the columns, for each equal run of rows."""
    choices: Mapping[int, Array] = attrs.Factory(dict)
    """For drawn tokens: the rows in which several are right, each with all of those."""

    @classmethod
    def exactly(cls, data: Array | QuantizedArray) -> Estimate:
        """`data` keeps its dtype, since a weight may be large. Indexing gives float64."""
        no_slack = np.broadcast_to(0.0, data.shape)
        if not isinstance(data, QuantizedArray):
            return cls(data, no_slack)
        decoded = decode(data)
        return cls(decoded.weights, no_slack, decoded.reach, largest_terms=decoded.largest_terms, orders=data.order)

    def __getitem__(self, index: Any) -> tuple[Array, Array]:
        """Copies of the value and the slack there, as float64."""
        value = self.value[index].astype(np.float64)
        return value, np.zeros(value.shape) if self.is_exact else self.slack[index].astype(np.float64)

    @property
    def is_exact(self) -> bool:
        """Whether the slack is one zero, repeated, as `exactly` leaves it."""
        return not any(self.slack.strides) and not self.slack.item(0)

    def copy(self) -> Estimate:
        """A float64 copy, to be changed in place."""
        return Estimate(*self[...], rows=self.rows)

    def locate(self, rows: Any) -> Any:
        """Where those rows of the buffer are in `value` and `slack`."""
        if self.rows is None:
            return rows
        places = np.searchsorted(self.rows, rows)
        assert np.array_equal(self.rows[places], rows), "the test uses a row that it did not write"
        return places

    def part(self, rows: slice) -> Estimate:
        """A run of the buffer's rows, which are all described, with no copy. They have one column order."""
        start = self.locate(rows.start)
        places = slice(start, self.locate(rows.stop - 1) + 1)
        return Estimate(
            self.value[places],
            self.slack[places],
            None if self.reach is None else self.reach[places],
            largest_terms=None if self.largest_terms is None else self.largest_terms[places],
            orders=None if self.orders is None else self.orders[[start * len(self.orders) // len(self.value)]],
        )

    def check(self, actual: Array, rule: str, what: object, margin: float = 1.0) -> None:
        """Raise `RuleBroken`, with the worst element, unless `actual` is within `margin` times the slack."""
        expect(actual.shape == self.value.shape, rule, f"{what} has shape {actual.shape}, not {self.value.shape}")
        if self.choices:
            return self._chosen_as(actual).check(actual, rule, what, margin)
        if self.allows(actual, margin):
            return
        wrong = self._wrong(actual, ..., margin)
        with np.errstate(all="ignore"):
            got, (want, slack) = actual.astype(np.float64), self[...]
            error, allowed = np.abs(got - want), slack * margin
            excess = np.where(wrong, np.nan_to_num(error / np.maximum(allowed, 1e-200), nan=np.inf), -1)
        at = np.unravel_index(excess.argmax(), excess.shape)
        index = [int(i) for i in at]
        if self.rows is not None:
            index[0] = int(self.rows[index[0]])
        raise WrongElement(
            f"rule: {rule}\nworst element: {what} at {index} is {got[at]:.9g}, expected "
            f"{want[at]:.9g} within {allowed[at]:.3g}; {wrong.sum()} of {wrong.size} elements are wrong",
            index[0],
        )

    def allows(self, actual: Array, margin: float = 1.0) -> bool:
        """Whether every element of `actual`, which has the right shape, is within `margin` times its slack."""
        if self.choices:
            return self._chosen_as(actual).allows(actual, margin)
        if actual.dtype == self.value.dtype:
            bits = f"u{actual.itemsize}"
            if np.array_equal(actual.view(bits), self.value.view(bits)):
                return True
        step = max(1, _PIECE * len(actual) // max(1, actual.size))
        pieces = (slice(start, start + step) for start in range(0, len(actual), step))
        return not any(self._wrong(actual, piece, margin).any() for piece in pieces)

    def _chosen_as(self, actual: Array) -> Estimate:
        """The estimate that makes the same choices as `actual`, where those are right."""
        value = self.value.copy()
        for row, choices in self.choices.items():
            if actual[row] in choices:
                value[row] = actual[row]
        return attrs.evolve(self, value=value, choices={})

    def _wrong(self, actual: Array, piece: Any, margin: float) -> Array:
        with np.errstate(all="ignore"):
            got, want, slack = actual[piece].astype(np.float64), self.value[piece], self.slack[piece]
            want = want.astype(np.float64, copy=False)
            right: Array = np.abs(got - want) <= slack * margin
            if not right.all():
                right |= (got == want) | (np.isnan(got) & np.isnan(want)) | np.isinf(slack)
        return ~right


State: TypeAlias = Mapping[Buffer, Estimate]
Results: TypeAlias = dict[Buffer, Estimate]
Values: TypeAlias = tuple[Array, Array]
"""Float64 values and their slack, as indexing an `Estimate` gives them."""


def computed(buffer: Buffer, value: Array, slack: Array | float, rows: Array | None = None) -> Estimate:
    """A result that is rounded, either way, into `rows` of `buffer` (None: the first). The rest is undefined."""
    slack = slack + 2 * ROUNDOFF[buffer.dtype] * np.abs(value) + UNDERFLOW[buffer.dtype]
    return placed(buffer, value, slack, rows)


def placed(buffer: Buffer, value: Array, slack: Array | float, rows: Array | None = None) -> Estimate:
    """As `computed`, with no allowance for rounding. What follows from a non-finite input is undefined."""
    defined = np.where(np.isfinite(value + slack), slack, np.inf)
    if rows is None and value.shape == buffer.shape:
        return Estimate(value, defined)
    whole = Estimate(np.full(buffer.shape, np.nan), np.full(buffer.shape, np.inf))
    where = np.arange(len(value)) if rows is None else rows
    whole.value[where], whole.slack[where] = value, defined
    return whole


def conversion_slack(buffer: Buffer, value: Array) -> Array:
    """What moving `value` into `buffer` may change: nothing if it fits, and else a rounding to nearest."""
    fits = value.astype(buffer.spec.numpy_dtype).astype(np.float64) == value
    return np.where(fits, 0.0, ROUNDOFF[buffer.dtype] * np.abs(value) + UNDERFLOW[buffer.dtype])
