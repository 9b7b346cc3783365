"""Fused kernels. Each is made of its basic parts, which core launches for a backend that declines it."""

import attrs

from tokenplane.kernels.attention import KVWrite, Rope
from tokenplane.kernels.base import Kernel
from tokenplane.kernels.dense import Activation, Add, Linear, Multiply, RmsNorm


@attrs.frozen(kw_only=True)
class AddRmsNorm(Kernel):
    """A residual add, then the norm of the whole of each summed row."""

    add: Add
    """The sum."""
    norm: RmsNorm
    """The norm, whose input is the sum's output."""

    def decompose(self) -> tuple[Kernel, ...]:
        return (self.add, self.norm)

    def _check(self) -> None:
        add, norm = self.add, self.norm
        if norm.x is not add.out or norm.live is not add.live or norm.weight.shape != add.out.shape[1:]:
            self._refuse("needs a norm over the whole width and the same live rows of the add's output")
        if norm.out in add.buffers:
            self._refuse("needs a buffer of its own for the norm's output")


@attrs.frozen(kw_only=True)
class MultiLinear(Kernel):
    """Several projections of one input, each to an output of its own."""

    linears: tuple[Linear, ...]
    """The projections. Each has its own dtype or format, and bias."""

    def decompose(self) -> tuple[Kernel, ...]:
        return self.linears

    def _check(self) -> None:
        if len({(linear.x, linear.live) for linear in self.linears}) != 1:
            self._refuse("needs one or more projections of the same input and live rows")
        if len({linear.out for linear in self.linears}) != len(self.linears):
            self._refuse("needs a buffer of its own for each output")


@attrs.frozen(kw_only=True)
class GatedActivation(Kernel):
    """`out = function(gate) * up`: an activation into `out`, then `out` multiplied in place."""

    activation: Activation
    """The activation of the gate."""
    multiply: Multiply
    """The product, in place in the activation's output."""

    def decompose(self) -> tuple[Kernel, ...]:
        return (self.activation, self.multiply)

    def _check(self) -> None:
        out, multiply = self.activation.out, self.multiply
        if multiply.x is not out or multiply.out is not out or multiply.y is out:
            self._refuse("needs the activation's output to be multiplied in place by another buffer")
        if multiply.live is not self.activation.live:
            self._refuse("needs the same live rows in both parts")


@attrs.frozen(kw_only=True)
class RopeKVWrite(Kernel):
    """Rotates queries and keys in place with the same tables, then stores the keys and values."""

    queries: Rope
    """The rotation of the queries."""
    keys: Rope
    """The rotation of the keys."""
    write: KVWrite
    """The write of the rotated keys, and of the values."""

    def decompose(self) -> tuple[Kernel, ...]:
        return (self.queries, self.keys, self.write)

    @property
    def feature(self) -> str:
        return self.write.feature

    def _check(self) -> None:
        queries, keys, write = self.queries, self.keys, self.write
        if queries.out is not queries.x or keys.out is not keys.x or write.keys is not keys.x:
            self._refuse("needs both rotations in place, and the rotated keys to be the ones stored")
        if len({queries.x, keys.x, write.values}) != 3:
            self._refuse("needs queries, keys and values in buffers of their own")
        if len({(rope.positions, rope.cos, rope.sin, rope.head_size, rope.live) for rope in (queries, keys)}) != 1:
            self._refuse("needs both rotations to share positions, tables, head size and live rows")
        if keys.positions is not write.batch.positions or keys.head_size != write.key_cache.shape[3]:
            self._refuse("needs the rotations to use the positions and the head size of the write")
