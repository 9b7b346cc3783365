"""The kernels that let a token go from logits to the next step without leaving the device."""

import attrs

from tokenplane.buffers import Buffer, Purpose
from tokenplane.kernels.base import Kernel, RowKernel

_INTEGERS = ("int32",)
_FLOATS = ("float32",)


@attrs.frozen(kw_only=True)
class Sample(RowKernel):
    """`out[r]`, int32, is a column drawn from the logits `x[r]`. It is -1 if they hold a NaN or an infinity.

    The logits are edited in float32, in this order. `x` itself does not change.

    1. A column that the prompt or the output holds is divided by the repetition penalty if it is above 0, and
       otherwise multiplied by it.
    2. A column that the output holds `n` times, for `n` above 0, loses `presence + frequency * n`.
    3. Its bias is added, and the sum is clamped to the finite values of float32.
    4. A column that the mask forbids is dropped. If none is left, `out[r]` is -1.

    The columns are then ranked by value, largest first, and then by column. With a temperature of 0, the first is
    the result. Otherwise each has the weight `exp((value - largest) / temperature)`, and three cuts follow in order.
    Top-k keeps the first `top_k`. Top-p keeps the fewest of those whose weights reach `top_p` of their sum. Min-p
    keeps those whose weight is at least `min_p`. The result is the first column at which the running sum of weights
    passes `u` times the sum of those that are kept.

    `u` is the high 32 bits of SplitMix64's output function of `key + counter * 0x9E3779B97F4A7C15`, divided by 2³².

    Weights and their sums have at least float32's precision, or are multiples of 2⁻³², on any backend. Rounding may
    move a boundary, but a column that is dropped, or whose weight underflows float32, is never the result. A row
    gives the same column whatever its place and the other rows are.
    """

    x: Buffer
    """[rows, width]."""
    settings: Buffer
    """float32 [rows, 6]: the temperature (0, or 1e-6 to 1e6), `top_p` (above 0, up to 1), `min_p` (0 to 1), and the
    repetition (1e-6 to 1e6), presence and frequency penalties (-2 to 2)."""
    top_k: Buffer
    """[rows]: 0 keeps every column."""
    keys: Buffer
    """int32 [rows, 2]: the low and the high 32 bits of each row's key."""
    counters: Buffer
    """int32 [rows]: 0 or more in a live row."""
    counts: Buffer | None = None
    """int32 [any, width]: twice the times that an output holds each column, plus 1 if its prompt holds it.
    Unless `recent` is given, 2 is added at each live row's result, and no two live rows may share a row of it.
    A result of -1 adds nothing."""
    count_rows: Buffer | None = None
    """[rows]: each row's row of `counts`. With -1 it has no penalties."""
    recent: Buffer | None = None
    """[rows, any]: more columns that each row's output holds, which `counts` lacks. They may repeat. -1 is none."""
    biases: Buffer | None = None
    """float32 [any, width]: finite values."""
    bias_rows: Buffer | None = None
    """[rows]: each row's row of `biases`, or -1."""
    masks: Buffer | None = None
    """int32 [any, width / 32, rounded up]: column c is allowed if bit `c % 32` of word `c // 32` is set."""
    mask_rows: Buffer | None = None
    """[rows]: each row's row of `masks`, or -1."""

    _written = ("out", "counts")
    _partly_written = ("counts",)

    @property
    def feature(self) -> str:
        return "sampling"

    def _check(self) -> None:
        rows, width = self._expect("x", self.x, None, None)
        self._expect("out", self.out, rows, dtypes=_INTEGERS)
        self._expect("settings", self.settings, rows, 6, dtypes=_FLOATS)
        self._expect_indices("top_k", self.top_k, range(width + 1), rows)
        self._expect("keys", self.keys, rows, 2, dtypes=_INTEGERS)
        self._expect("counters", self.counters, rows, dtypes=_INTEGERS)
        self._expect_table("counts", "count_rows", width, _INTEGERS)
        self._expect_table("biases", "bias_rows", width, _FLOATS)
        self._expect_table("masks", "mask_rows", (width + 31) // 32, _INTEGERS)
        if self.recent is not None:
            if self.counts is None:
                self._refuse("needs counts with recent")
            self._expect_indices("recent", self.recent, range(-1, width), rows, None)
        self._expect_live(rows)

    def _expect_table(self, name: str, rows_name: str, width: int, dtypes: tuple[str, ...]) -> None:
        table, table_rows = getattr(self, name), getattr(self, rows_name)
        if (table is None) != (table_rows is None):
            self._refuse(f"needs {name} and {rows_name} together")
        if table is not None:
            size, _ = self._expect(name, table, None, width, dtypes=dtypes, purposes=(Purpose.INPUT,))
            self._expect_indices(rows_name, table_rows, range(-1, size), self.x.shape[0])


@attrs.frozen(kw_only=True)
class LogProbabilities(RowKernel):
    """`out[r]`, float32 [1 + k], is `log(softmax(x[r]))` at the columns `columns[r]`.

    The first of those is `tokens[r]`. The next `wanted[r]` hold the largest values of `x[r]`: largest first, then by
    column. The rest of both outputs is undefined. If the row holds a NaN or an infinity, or if `tokens[r]` is no
    column, `columns[r, 0]` is -1 and all else is undefined. It computes with at least float32's precision on any
    backend.
    """

    x: Buffer
    """[rows, width]."""
    tokens: Buffer
    """int32 [rows]: any values, as `Sample` and `Argmax` leave them."""
    wanted: Buffer
    """[rows]: up to k. With -1, the row is skipped, and all of its outputs are undefined."""
    columns: Buffer
    """int32 [rows, 1 + k]: the second output. k is 0 to `width`."""

    _written = ("out", "columns")

    @property
    def feature(self) -> str:
        return "sampling"

    def _check(self) -> None:
        rows, width = self._expect("x", self.x, None, None)
        _, size = self._expect("out", self.out, rows, None, dtypes=_FLOATS)
        if size - 1 > width:
            self._refuse(f"cannot take {size - 1} values from each row of {self.x}")
        self._expect("columns", self.columns, rows, size, dtypes=_INTEGERS)
        self._expect("tokens", self.tokens, rows, dtypes=_INTEGERS)
        self._expect_indices("wanted", self.wanted, range(-1, size), rows)
        self._expect_live(rows)


@attrs.frozen(kw_only=True)
class Scatter(Kernel):
    """Changes single elements of an int32 buffer: entries of a page table, or the tokens of a step.

    Each update `(index, value)` stores `value`, or `source[value]`, at that index of `out`, counted row by row.
    An update is skipped if it points outside `out` or `source`, or if what it would store is outside the bounds of
    `out`. So this is the one kernel that may write a buffer that has bounds. No two updates may share an element.
    """

    out: Buffer
    """int32, of one or two axes and under 2³¹ elements. Its other elements stay as they are."""
    updates: Buffer
    """int32 [any, 2]. Padding has the index -1."""
    source: Buffer | None = None
    """int32 [any]."""

    _partly_written = ("out",)
    _keeps_bounds = True

    @property
    def feature(self) -> str:
        return "sampling"

    def _check(self) -> None:
        has_rows = isinstance(self.out, Buffer) and len(self.out.shape) > 1
        axes = (None, None) if has_rows else (None,)
        self._expect("out", self.out, *axes, dtypes=_INTEGERS)
        if self.out.spec.nbytes >= 4 << 31:
            self._refuse(f"cannot index {self.out} with int32")
        self._expect("updates", self.updates, None, 2, dtypes=_INTEGERS)
        if self.source is not None:
            self._expect("source", self.source, None, dtypes=_INTEGERS)
