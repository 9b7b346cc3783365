"""How a core's matrix unit multiplies and sums, after Tenstorrent's instruction manual and its simulator.

A multiplier takes 7 bits of its left operand and 5 of its right one. Higher fidelities make further passes for the
bits that remain. Each pass over 16 products is added to a register, which is bfloat16 unless sums are float32.
The fourth pass adds under 2 ** -10 of a product, and the shadow does not tell HiFi4 from HiFi3.
Nothing here is fitted to a measurement.
"""

from typing import NamedTuple

import numpy as np

from tests.plugins.ttnn.shadow.formats import TILE, rounded
from tests.plugins.ttnn.shadow.violation import require

PASSES = {"LoFi": 1, "HiFi2": 2, "HiFi3": 3, "HiFi4": 4}
LEFT_BITS, RIGHT_BITS = 7, 5
"""The significant bits that the first pass takes. The second adds the right's others, and the third the left's."""
FACE = 16
"""The products that one instruction adds to a register."""

# A sum is rounded to 11 bits and then to 8, each time with ties away from zero. So it grows by 1/16 of a place.
_ROUNDING, _BFLOAT16 = np.array(0x1000 + 0x8000, np.uint32), np.array(0xFFFF0000, np.uint32)
_MASKS = {bits: np.array(-1 << (24 - bits), np.int32) for bits in (LEFT_BITS, RIGHT_BITS)}
_MAX_TERMS = 1 << 20
"""The elements of partial products that are held at once."""


class Arithmetic(NamedTuple):
    """What a compute kernel config asks for."""

    passes: int
    float32_sums: bool
    sums_in_l1: bool = False
    approximates: bool = False

    @classmethod
    def of(cls, call, default):
        """`default` is the op's own. A meaning that is called with no `Call` is exact."""
        return EXACT if call is None else cls.asked(call.compute_config, default)

    @classmethod
    def asked(cls, config, default):
        if config is None:
            return default
        passes = PASSES[config.math_fidelity.name]
        return cls(passes, config.fp32_dest_acc_en, config.packer_l1_acc, config.math_approx_mode)

    def check(self, device, right_dtype):
        """Refuses the settings that spoil a product on a chip, and that ttnn accepts."""
        reads_all = self.passes > PASSES["LoFi"] or right_dtype.name == "BFLOAT4_B"
        require(reads_all, f"LoFi reads {RIGHT_BITS} bits of a {right_dtype.name} operand, and gives 2% too little")
        is_faulty = device.arch().name == "WORMHOLE_B0" and self.float32_sums and self.passes == PASSES["HiFi4"]
        require(not is_faulty, "a Wormhole's fourth pass may spoil float32 sums: use HiFi3")

    def add(self, left, right):
        return left + right if self.float32_sums else _round_in_register(left + right)

    def multiply(self, left, right):
        """Element by element. Here the 7 bits are the right operand's."""
        if self.float32_sums:
            right, left = self._bits_that_count(right, left)
            return left * right
        (first, second), *further = self._passes(right, left)
        total = _round_in_register(first * second)
        for first, second in further:
            total = _round_in_register(total + first * second)
        return total

    def product(self, left, right, start=None):
        """`left @ right`, added to what the registers hold at the `start`."""
        if self.float32_sums:
            left, right = self._bits_that_count(left, right)
            return left @ right if start is None else start + left @ right
        shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
        total = np.zeros(shape, np.float32) if start is None else start.copy()
        depth = TILE * max(1, _MAX_TERMS // (total.size * self.passes * TILE // FACE))
        bits = total.view(np.uint32)
        for first in range(0, left.shape[-1], depth):
            for term in self._terms(left[..., first : first + depth], right[..., first : first + depth, :]):
                total += term
                bits += _ROUNDING
                bits &= _BFLOAT16
        return total

    def row_sums(self, x):
        """A product with ones."""
        if self.float32_sums:  # NumPy's own sum does not depend on the count of rows.
            return self._bits_that_count(x, x)[0].sum(axis=-1, keepdims=True)
        return self.product(x, np.ones((x.shape[-1], 1), np.float32))

    def _bits_that_count(self, left, right):
        """The operands whose plain product is the sum of all the passes."""
        if self.passes < PASSES["HiFi3"]:
            left = _leading(left, LEFT_BITS)
        if self.passes < PASSES["HiFi2"]:
            right = _leading(right, RIGHT_BITS)
        return left, right

    def _passes(self, left, right):
        left_high, right_high = _leading(left, LEFT_BITS), _leading(right, RIGHT_BITS)
        pairs = [(left_high, right_high), (left_high, right - right_high), (left - left_high, right_high)]
        return pairs[: self.passes]

    def _terms(self, left, right):
        """What is added to the registers, in order: for each tile every pass, and for each pass both faces."""
        left, right = _faces(left), _faces(right.swapaxes(-1, -2)).swapaxes(-1, -2)
        faces_first = (-3, *range(-max(left.ndim, right.ndim), -3), -2, -1)
        passes = [(first @ second).transpose(faces_first) for first, second in self._passes(left, right)]
        faces, per_tile = len(passes[0]), TILE // FACE
        for tile in range(0, faces, per_tile):
            for terms in passes:
                yield from terms[tile : tile + per_tile]


EXACT = Arithmetic(PASSES["HiFi4"], float32_sums=True)


def spilled_product(arithmetic, left, right, block, dtype):
    """A product that leaves the registers after each `block` of inputs, for a buffer in L1 of `dtype`."""
    if arithmetic.float32_sums:  # The buffer is then float32 too.
        return arithmetic.product(left, right)
    total = None
    for first in range(0, left.shape[-1], block):
        operands = left[..., first : first + block], right[..., first : first + block, :]
        is_last = first + block >= left.shape[-1]
        if total is None or is_last or not arithmetic.sums_in_l1:
            total = arithmetic.product(*operands, start=total)
        else:
            total = total + arithmetic.product(*operands)
        total = rounded(total, "bfloat16" if arithmetic.sums_in_l1 else dtype)
    return total


def fast_exp(x):
    """Schraudolph's exponential, which is off by up to 3%: a line in `x`, read as a float's exponent and fraction."""
    bits = np.rint(np.maximum(x * np.float32(256 / np.log(2)) + np.float32(32500.818), 0))
    return np.where(np.isnan(x), x, (bits.astype(np.uint32) << 15).view(np.float32))


def _leading(x, bits):
    return (np.asarray(x, np.float32).view(np.int32) & _MASKS[bits]).view(np.float32)


def _faces(x):
    """[..., rows, inputs] as [..., faces, rows, 16]."""
    if short := -x.shape[-1] % FACE:
        x = np.concatenate([x, np.zeros((*x.shape[:-1], short), np.float32)], axis=-1)
    return x.reshape(*x.shape[:-1], -1, FACE).swapaxes(-2, -3)


def _round_in_register(x):
    """In place."""
    bits = x.view(np.uint32)
    bits += _ROUNDING
    bits &= _BFLOAT16
    return x
