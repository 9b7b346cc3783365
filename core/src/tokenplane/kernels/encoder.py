"""The kernels of the `encoder` feature set, for embedding models, rerankers and vision towers."""

from collections.abc import Iterator
from itertools import pairwise

import attrs

from tokenplane import checks
from tokenplane.buffers import Array, Buffer
from tokenplane.kernels.base import Kernel, RowKernel


@attrs.frozen(kw_only=True)
class PackedAttention(Kernel):
    """`softmax(scale * q @ K.T) @ V` for each row and head, over the rows of its own sequence. There is no cache.

    Sequence s owns rows `starts[s]` to `starts[s + 1]`, which may be none. The rows after the last sequence are
    padding: they may hold anything, NaN too, and their outputs are undefined. Query head h reads KV head
    `h // (heads / KV heads)`.
    """

    queries: Buffer
    """[rows, heads * head size], where the heads are a multiple of the KV heads."""
    keys: Buffer
    """[rows, KV heads * head size]."""
    values: Buffer
    """[rows, KV heads * head size]."""
    starts: Buffer
    """int32 [sequences + 1], from 0 and never falling."""
    out: Buffer
    """The result, in the shape of `queries`."""
    head_size: int = attrs.field(validator=checks.integer())
    """The columns of one head."""
    scale: float = attrs.field(validator=checks.number(0, above=True))
    """It multiplies each score, and is above 0."""
    causal: bool = attrs.field(default=False, validator=checks.flag)
    """Whether a row sees only itself and the rows before it."""

    @property
    def feature(self) -> str:
        return "encoder"

    @staticmethod
    def spans(starts: Array) -> Iterator[slice]:
        """From the contents of `starts`: the rows of each sequence that has any."""
        return (slice(start, stop) for start, stop in pairwise(starts.tolist()) if start < stop)

    def _check(self) -> None:
        rows, width = self._expect("queries", self.queries, None, None)
        _, kv_width = self._expect("keys", self.keys, rows, None)
        self._expect("values", self.values, rows, kv_width)
        if kv_width % self.head_size:
            self._refuse(f"needs {self.keys} to hold whole heads of {self.head_size}")
        if width % kv_width:
            self._refuse(f"needs {self.queries} to hold a multiple of {kv_width // self.head_size} heads")
        self._expect_indices("starts", self.starts, range(rows + 1), None)
        self._expect("out", self.out, rows, width)


@attrs.frozen(kw_only=True)
class LayerNorm(RowKernel):
    """`out = (x - mean(x)) / sqrt(variance(x) + eps) * weight + bias`, over each whole row. `out` may be `x`."""

    x: Buffer
    """[rows, width]."""
    weight: Buffer
    """[width]."""
    bias: Buffer | None = None
    """[width]."""
    eps: float = attrs.field(validator=checks.number(0))
    """It is added to the variance, and is 0 or more."""

    _in_place = ("x",)

    @property
    def feature(self) -> str:
        return "encoder"

    def _check(self) -> None:
        rows, width = self._expect("x", self.x, None, None)
        self._expect("weight", self.weight, width)
        if self.bias is not None:
            self._expect("bias", self.bias, width)
        self._expect_rows(rows, width)
