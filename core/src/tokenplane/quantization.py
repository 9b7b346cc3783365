"""Quantised weights, in the form in which they cross the contract.

One equation covers every format. A format says which of its terms are stored, and the others drop out:

    weight = (level - zero) * (scale * scale_factor) + offset * offset_factor

The level is a small integer, an entry of a codebook, or an 8-bit float. The other terms belong to its group.
"""

import math
from typing import Any, NamedTuple

import attrs
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tokenplane import checks

FORMAT_FEATURES = ("int4", "int8", "affine", "codebook", "float8", "reordered")
"""The values of `QuantFormat.feature`."""

_SCALE_DTYPES: dict[str, np.dtype[Any]] = {
    "float16": np.dtype(np.float16),
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float32": np.dtype(np.float32),
}
_INT8 = np.dtype(np.int8)
_FLOAT8_LEVELS = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def _is_codebook(levels: object) -> bool:
    if levels is None:
        return True
    return isinstance(levels, tuple) and len(levels) == 16 and all(type(n) is int and -128 <= n < 128 for n in levels)


class ArrayLayout(NamedTuple):
    """The shape and dtype of one of the arrays of a `QuantizedArray`."""

    shape: tuple[int, int]
    dtype: np.dtype[Any]


@attrs.frozen(kw_only=True)
class QuantFormat:
    """How a matrix is quantised. Each run of `group_size` weights along a row is a group, which has one scale."""

    bits: int = attrs.field(validator=checks.one_of((2, 3, 4, 5, 6, 8)))
    """The width of a value: 2, 3, 4, 5, 6 or 8."""
    group_size: int = attrs.field(validator=checks.integer())
    """The weights that share a scale."""
    scale_dtype: str = attrs.field(default="float16", validator=checks.one_of(tuple(_SCALE_DTYPES)))
    """The dtype of the scales and the offsets: "float16", "bfloat16" or "float32"."""
    zero_points: bool = attrs.field(default=False, validator=checks.flag)
    """Whether each group has an integer zero point. It excludes offsets and supergroups."""
    offsets: bool = attrs.field(default=False, validator=checks.flag)
    """Whether a float is added to each group's weights. The values are then unsigned, and have under 8 bits."""
    supergroup_size: int | None = attrs.field(default=None, validator=checks.integer(optional=True))
    """If set, so many weights share a stored scale and offset, which each group multiplies by integer factors."""
    factor_bits: int = attrs.field(default=8, validator=checks.one_of((4, 8)))
    """The width of those factors: 8 for any int8, or 4 for 0 to 15. 4 needs supergroups and offsets."""
    codebook: tuple[int, ...] | None = attrs.field(
        default=None, validator=checks.rule(_is_codebook, "None or a tuple of 16 integers from -128 to 127")
    )
    """If set, a value of 4 bits is an index into these 16 levels. It excludes zero points and offsets."""
    float8: bool = attrs.field(default=False, validator=checks.flag)
    """Whether a value is the byte of a finite float8 e4m3fn. Such a format has plain scales, and nothing else."""
    column_orders: int = attrs.field(default=0, validator=checks.integer(0))
    """If not 0, integer values are stored with their columns reordered, so a group's columns need not be neighbours.
    It is 1 if all rows have one order. In the matrices of `Experts`, it may also be the number of experts."""

    def __attrs_post_init__(self) -> None:
        supergroups = self.supergroup_size is not None
        is_integer = self.codebook is None and not self.float8
        checks.require(self.block_size % self.group_size == 0, "supergroup_size must be a multiple of group_size")
        checks.require(
            not (self.zero_points and (self.offsets or supergroups)), "zero_points excludes offsets and supergroups"
        )
        checks.require(not self.offsets or self.bits < 8, "offsets need values of under 8 bits")
        checks.require(
            self.factor_bits == 8 or (supergroups and self.offsets), "factor_bits 4 needs supergroups and offsets"
        )
        checks.require(
            is_integer or not (self.zero_points or self.offsets or self.column_orders),
            "zero_points, offsets and column_orders need integer values, and not a codebook or float8",
        )
        checks.require(self.codebook is None or self.bits == 4, "a codebook needs values of 4 bits")
        checks.require(not self.float8 or (self.bits == 8 and not supergroups), "float8 needs 8 bits and plain scales")

    @property
    def feature(self) -> str:
        """The feature set of the kernels that read this format: one of `FORMAT_FEATURES`."""
        if self.column_orders:
            return "reordered"
        if self.codebook:
            return "codebook"
        if self.float8:
            return "float8"
        is_simple = not self.offsets and self.supergroup_size is None and self.scale_dtype != "bfloat16"
        return f"int{self.bits}" if is_simple and self.bits in (4, 8) else "affine"

    @property
    def block_size(self) -> int:
        """The weights that share a stored scale: a supergroup, or else a group. A row has a whole number of them."""
        return self.supergroup_size or self.group_size

    @property
    def value_range(self) -> range:
        """The values that a weight may have. They are unsigned with offsets or a codebook, and otherwise signed."""
        if self.offsets or self.codebook:
            return range(1 << self.bits)
        return range(-(1 << self.bits - 1), 1 << self.bits - 1)

    @property
    def bits_per_weight(self) -> float:
        """The bits of a weight, with its share of what its group and its supergroup store."""
        terms = 2 if self.offsets else 1
        per_block = 8 * _SCALE_DTYPES[self.scale_dtype].itemsize * terms
        per_group = self.factor_bits * terms if self.supergroup_size else 8 * self.zero_points
        return self.bits + per_block / self.block_size + per_group / self.group_size

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """The size of a matrix of this format and shape, packed with no padding."""
        rows, columns = shape
        return math.ceil(rows * columns * self.bits_per_weight / 8) + 4 * columns * self.column_orders

    def layout(self, shape: tuple[int, ...]) -> dict[str, ArrayLayout]:
        """The arrays that a matrix of this format and shape has, under the names of `QuantizedArray`'s fields."""
        rows, columns = shape
        of_blocks = ArrayLayout((rows, columns // self.block_size), _SCALE_DTYPES[self.scale_dtype])
        of_groups = ArrayLayout((rows, columns // self.group_size), _INT8)
        arrays = {"values": ArrayLayout((rows, columns), _INT8), "scales": of_blocks}
        if self.zero_points:
            arrays["zeros"] = of_groups
        if self.offsets:
            arrays["offsets"] = of_blocks
        if self.supergroup_size:
            arrays["scale_factors"] = of_groups
        if self.supergroup_size and self.offsets:
            arrays["offset_factors"] = of_groups
        if self.column_orders:
            arrays["order"] = ArrayLayout((self.column_orders, columns), np.dtype(np.int32))
        return arrays


@attrs.frozen(kw_only=True, eq=False)
class QuantizedArray:
    """A quantised matrix. It has the arrays that `format.layout` names, and the other fields are None.

    Scales, offsets and factors may be negative or zero.
    """

    format: QuantFormat
    """How it is quantised."""
    values: NDArray[np.int8]
    """[rows, columns]: one weight a byte whatever the format's bits, anywhere in the format's `value_range`."""
    scales: NDArray[Any]
    """[rows, columns / block_size], in the format's `scale_dtype`."""
    zeros: NDArray[np.int8] | None = None
    """[rows, groups]: any int8."""
    offsets: NDArray[Any] | None = None
    """Like `scales`."""
    scale_factors: NDArray[np.int8] | None = None
    """[rows, groups]: what each group multiplies its supergroup's scale by."""
    offset_factors: NDArray[np.int8] | None = None
    """[rows, groups]: what each group multiplies its supergroup's offset by."""
    order: NDArray[np.int32] | None = None
    """[column_orders, columns]: a permutation for each equal run of rows. Column j of `values` is column `order[j]`
    of the matrix."""

    def __attrs_post_init__(self) -> None:
        format = self.format
        checks.require(
            self.values.dtype == np.int8 and self.values.ndim == 2 and self.values.shape[1] % format.block_size == 0,
            f"values must be an int8 matrix whose columns are a multiple of {format.block_size}",
        )
        layout = format.layout(self.shape)
        for field in attrs.fields(QuantizedArray)[1:]:
            array, expected = getattr(self, field.name), layout.get(field.name)
            if expected is None:
                checks.require(array is None, f"{field.name} must be None, since the format has none")
            else:
                checks.require(
                    array is not None and (array.shape, array.dtype) == expected,
                    f"{field.name} must be {expected.dtype} of shape {expected.shape}",
                )
        if self.values.size:
            self._check_contents()

    def _check_contents(self) -> None:
        format = self.format
        if format.bits < 8:
            _check_range(f"{format.bits}-bit values", self.values, format.value_range)
        if format.float8:
            has_nan = self.values.max() == 0x7F or self.values.view(np.uint8).max() == 0xFF
            checks.require(not has_nan, "float8 values must not be NaN")
        for factors in (self.scale_factors, self.offset_factors):
            if factors is not None and format.factor_bits == 4:
                _check_range("4-bit factors", factors, range(16))
        if self.order is not None:
            checks.require(len(self) % len(self.order) == 0, "the rows must be a multiple of column_orders")
            is_permutation = (np.sort(self.order) == np.arange(self.shape[1])).all()
            checks.require(is_permutation, "each row of order must name every column once")

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the matrix."""
        return tuple(self.values.shape)

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        """The arrays that it has, by the names of their fields."""
        return {name: getattr(self, name) for name in self.format.layout(self.shape)}

    def __len__(self) -> int:
        return len(self.values)

    def levels(self) -> NDArray[np.float32]:
        """[rows, columns]: the number that each value stands for, in the order of `values`."""
        if self.format.float8:
            return np.asarray(_FLOAT8_LEVELS[self.values.view(np.uint8)])
        if self.format.codebook:
            return np.array(self.format.codebook, np.float32)[self.values]
        return self.values.astype(np.float32)

    def group_scales(self) -> NDArray[np.float32]:
        """[rows, groups]: each group's scale, times its factor if it has one."""
        return self._of_groups(self.scales, self.scale_factors)

    def group_offsets(self) -> NDArray[np.float32] | None:
        """[rows, groups]: each group's offset, times its factor if it has one. None in a format with no offsets."""
        return None if self.offsets is None else self._of_groups(self.offsets, self.offset_factors)

    def _of_groups(self, stored: NDArray[Any], factors: NDArray[np.int8] | None) -> NDArray[np.float32]:
        wide = stored.astype(np.float32)
        if factors is None:
            return wide
        return wide.repeat(self.format.block_size // self.format.group_size, axis=1) * factors.astype(np.float32)

    def dequantize(self) -> NDArray[np.float32]:
        """The matrix that this stands for."""
        scales = self.group_scales()
        groups = self.levels().reshape(*scales.shape, self.format.group_size)
        if self.zeros is not None:
            groups -= self.zeros[..., None]
        groups *= scales[..., None]
        if (offsets := self.group_offsets()) is not None:
            groups += offsets[..., None]
        if self.order is None:
            return groups.reshape(self.shape)
        runs = groups.reshape(len(self.order), -1, self.shape[1])
        for run, order in zip(runs, self.order, strict=True):
            run[:] = run.take(np.argsort(order), axis=1)
        return runs.reshape(self.shape)


def _check_range(what: str, array: NDArray[np.int8], allowed: range) -> None:
    checks.require(
        array.min() >= allowed[0] and array.max() <= allowed[-1], f"{what} must be from {allowed[0]} to {allowed[-1]}"
    )
