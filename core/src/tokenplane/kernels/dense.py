"""The basic kernels that work row by row."""

import attrs

from tokenplane import checks
from tokenplane.buffers import Buffer, Purpose
from tokenplane.kernels.base import RowKernel

ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu", "relu2", "sigmoid")
"""The functions of `Activation`."""


@attrs.frozen(kw_only=True)
class Embedding(RowKernel):
    """`out[r] = table[ids[r]]`. The table may be quantised, but not reordered."""

    table: Buffer
    """[vocabulary, width]."""
    ids: Buffer
    """[rows]: a row of the table for each."""

    def _check(self) -> None:
        size, width = self._expect("table", self.table, None, None, purposes=(Purpose.EMBEDDING, Purpose.WEIGHT))
        self._expect_orders("table", self.table, 0)
        (rows,) = self._expect_indices("ids", self.ids, range(size), None)
        self._expect_rows(rows, width)


@attrs.frozen(kw_only=True)
class Gather(RowKernel):
    """`out[r] = x[indices[r]]`. `live` counts rows of `out`."""

    x: Buffer
    """[any, width]."""
    indices: Buffer
    """[rows]: a row of `x` for each."""

    def _check(self) -> None:
        size, width = self._expect("x", self.x, None, None)
        (rows,) = self._expect_indices("indices", self.indices, range(size), None)
        self._expect_rows(rows, width)


@attrs.frozen(kw_only=True)
class RmsNorm(RowKernel):
    """`out = x / sqrt(mean(x ** 2) + eps) * weight`, over each run of `len(weight)` columns.

    A weight shorter than the row norms each head by itself. `out` may be `x`.
    """

    x: Buffer
    """[rows, width]."""
    weight: Buffer
    """[size], where the size divides the width."""
    eps: float = attrs.field(validator=checks.number(0))
    """It is added to the mean, and is 0 or more."""

    _in_place = ("x",)

    def _check(self) -> None:
        rows, width = self._expect("x", self.x, None, None)
        (size,) = self._expect("weight", self.weight, None)
        if width % size:
            self._refuse(f"needs the length of {self.weight} to divide the width of {self.x}")
        self._expect_rows(rows, width)


@attrs.frozen(kw_only=True)
class Linear(RowKernel):
    """`out = x @ weight.T + bias`. The weight is [outputs, inputs], and may be quantised."""

    x: Buffer
    """[rows, inputs]."""
    weight: Buffer
    """[outputs, inputs]."""
    bias: Buffer | None = None
    """[outputs]."""

    def _check(self) -> None:
        rows, inputs = self._expect("x", self.x, None, None)
        outputs, _ = self._expect("weight", self.weight, None, inputs, purposes=(Purpose.WEIGHT,))
        self._expect_orders("weight", self.weight, 0, 1)
        if self.bias is not None:
            self._expect("bias", self.bias, outputs)
        self._expect_rows(rows, outputs)


@attrs.frozen(kw_only=True)
class HeadLinear(RowKernel):
    """Multiplies each head of `x` by a matrix of its own: `out[:, h] = x[:, h] @ weight[h].T`.

    Latent attention uses it to take queries into the space of its cache, and results out of that space.
    """

    x: Buffer
    """[rows, heads * inputs]."""
    weight: Buffer
    """[heads * outputs, inputs]: the heads' matrices, one below the other. It is not quantised."""

    @property
    def feature(self) -> str:
        return "head_linear"

    @property
    def heads(self) -> int:
        """The heads in a row."""
        return self.x.shape[1] // self.weight.shape[1]

    def _check(self) -> None:
        rows, width = self._expect("x", self.x, None, None)
        outputs, inputs = self._expect("weight", self.weight, None, None, purposes=(Purpose.WEIGHT,))
        if self.weight.spec.quantization is not None:
            self._refuse(f"needs a weight that is not quantised, not {self.weight}")
        if width % inputs or outputs % self.heads:
            self._refuse(f"needs {self.weight} to hold one matrix for each head of {self.x}")
        self._expect_rows(rows, outputs)


@attrs.frozen(kw_only=True)
class Activation(RowKernel):
    """`out = function(x)`. "gelu" is the exact form and "relu2" is ReLU squared. `out` may be `x`."""

    x: Buffer
    """[rows, width]."""
    function: str = attrs.field(validator=checks.one_of(ACTIVATIONS))
    """One of `ACTIVATIONS`."""

    _in_place = ("x",)

    def _check(self) -> None:
        self._expect_rows(*self._expect("x", self.x, None, None))


@attrs.frozen(kw_only=True)
class _Binary(RowKernel):
    x: Buffer
    """[rows, width]."""
    y: Buffer
    """[rows, width]."""

    _in_place = ("x", "y")

    def _check(self) -> None:
        shape = self._expect("x", self.x, None, None)
        self._expect("y", self.y, *shape)
        self._expect_rows(*shape)


@attrs.frozen(kw_only=True)
class Add(_Binary):
    """`out = x + y`. `out` may be either."""


@attrs.frozen(kw_only=True)
class Multiply(_Binary):
    """`out = x * y`. `out` may be either."""
