"""The one source of tolerances: the precision that a backend declares."""

from __future__ import annotations

import math
from typing import TypeVar

import attrs
import numpy as np

from tokenplane import Array, Capabilities

ROUNDOFF = {"float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8, "int32": 0.0, "int8": 2.0**-8}
"""The largest relative error of rounding to nearest. In an int8 KV cache it is relative to a head's largest value."""
UNDERFLOW = {"float32": 2.0**-126, "float16": 2.0**-24, "bfloat16": 2.0**-126, "int32": 0.0}
"""What may be lost near zero. Hardware may flush the subnormals of float32's range, but not float16's."""
LARGEST = {"float32": (2 - 2.0**-23) * 2.0**127, "float16": 65504.0, "bfloat16": (2 - 2.0**-7) * 2.0**127}

Terms = TypeVar("Terms", float, Array)


@attrs.frozen(kw_only=True)
class Precision:
    activation_dtype: str
    accumulation_dtype: str
    quantized_activation_bits: int | None
    tensor_parallel_size: int = 1

    @classmethod
    def of(cls, capabilities: Capabilities) -> Precision:
        return cls(**{name: getattr(capabilities, name) for name in attrs.fields_dict(cls)})

    @property
    def stored(self) -> float:
        """The relative error of a value that passes through an activation."""
        return ROUNDOFF[self.activation_dtype]

    @property
    def computed(self) -> float:
        """The relative error of one arithmetic operation."""
        return ROUNDOFF[self.accumulation_dtype]

    @property
    def largest(self) -> float:
        """The largest value that can be both computed and stored."""
        return min(LARGEST[self.activation_dtype], LARGEST[self.accumulation_dtype])

    def summed(self, terms: Terms) -> Terms:
        """The error of a sum in any order, relative to its partial sums. Roundings add up as a random walk."""
        error: Terms = self.computed * (2 * terms**0.5 + 8)
        return error

    def summed_rows(self, x: Array) -> float:
        """The same for sums that have a term for each element of a row of `x`. A zero adds no error."""
        return self.summed(int(np.count_nonzero(x, axis=-1).max(initial=0)))

    def summed_over_chips(self, terms: int) -> float:
        """The error of adding so many chips' results, relative to the sum of their magnitudes.

        Each result, and each running sum but the last, may pass between chips as an activation.
        """
        return 2 * self.stored * math.sqrt(terms - 1)

    def __str__(self) -> str:
        text = f"{self.activation_dtype} activations, {self.accumulation_dtype} accumulation"
        bits = self.quantized_activation_bits
        return f"{text}, {bits}-bit inputs to quantised weights" if bits else text


FLOAT32 = Precision(activation_dtype="float32", accumulation_dtype="float32", quantized_activation_bits=None)
"""For the kernels that must compute in float32 on every backend."""
