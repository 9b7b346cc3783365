"""The macros that specialise a kernel for the format of its weights. Formats with equal macros can share a launch."""

import attrs
import numpy as np

import tokenplane as tp
from tokenplane_cuda.layouts import is_general

_SCALE_TYPES = {"float16": "kFloat16", "bfloat16": "kBfloat16", "float32": "kFloat32"}


@attrs.frozen
class Decoder:
    """The code that reads a weight. It does not depend on the sizes of groups, or on column orders."""

    bits: int
    terms: tuple[tuple[str, int | str], ...] = ()
    """The macros of general_weights.cuh. The formats of simple_weights.cuh have none."""

    @classmethod
    def of(cls, format: tp.QuantFormat | None) -> "Decoder":
        """None stands for 16-bit floats."""
        if format is None:
            return cls(16)
        if not is_general(format):
            return cls(format.bits)
        levels = np.add(format.codebook, 128).astype(np.uint8).view(np.uint32).tolist() if format.codebook else [0]
        terms: dict[str, int | str] = {
            "SCALE_TYPE": _SCALE_TYPES[format.scale_dtype],
            "RUN_COLUMNS": 32 if format.group_size % 32 == 0 else 16,
            "ZERO_POINTS": int(format.zero_points),
            "OFFSETS": int(format.offsets),
            "FACTOR_BITS": format.factor_bits if format.supergroup_size else 0,
            "FLOAT8": int(format.float8),
            "CODEBOOK": int(format.codebook is not None),
            "LEVELS": ",".join(map(hex, levels)),
        }
        return cls(format.bits, tuple(terms.items()))

    @property
    def is_general(self) -> bool:
        return bool(self.terms)

    @property
    def macros(self) -> dict[str, int | str]:
        return {"WEIGHT_BITS": self.bits, **dict(self.terms)}

    @property
    def batch_columns(self) -> int:
        """The most that a warp of the thin product loads of a row at one time."""
        return 128 if self.bits >= 6 else 256
