"""AWQ checkpoints in the GEMM layout: 4-bit values, with those of eight neighbouring outputs in each word.

qweight is [inputs, outputs / 8], qzeros is [groups, outputs / 8] and scales is [groups, outputs].
"""

import attrs
import numpy as np

from tokenplane import Array, QuantFormat, QuantizedArray, UnsupportedError
from tokenplane_engine.checkpoints.prequantized.parts import FLOATS, Parts, only_fit, prefixes_of, quantized_weight
from tokenplane_engine.checkpoints.prequantized.scales import Grid, read_scales, scale_dtype
from tokenplane_engine.checkpoints.prequantized.settings import (
    Flag,
    Keys,
    check_scheme_count,
    choice,
    group_size,
    module_overrides,
    setting,
)
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.checkpoints.tensors import Weight, row_chunks

_OUTPUT_OF_FIELD = (0, 2, 4, 6, 1, 3, 5, 7)
_OLD_NAMES = {"w_bit": "bits", "q_group_size": "group_size"}


@attrs.frozen
class AwqReader:
    group_sizes: frozenset[int]
    symmetric: bool

    @staticmethod
    def from_config(keys: Keys) -> "AwqReader":
        keys = {_OLD_NAMES[name]: keys[name] for name in _OLD_NAMES if name in keys} | dict(keys)
        sizes = set()
        for scheme in module_overrides(keys):
            for name in ("version", "format", "checkpoint_format"):
                choice(scheme, name, ("gemm",), "gemm")
            if scheme.get("backend") == "llm-awq":
                raise UnsupportedError("backend llm-awq is not supported: use a checkpoint in the gemm layout")
            choice(scheme, "bits", (4,), 4)
            sizes.add(group_size(scheme, 128))
        check_scheme_count("dynamic", sizes)
        return AwqReader(frozenset(sizes), symmetric=not setting(keys, "zero_point", Flag, True))

    def __call__(self, unclaimed: dict[str, StoredTensor]) -> dict[str, Weight]:
        modules = prefixes_of(unclaimed, ".qweight")
        return {f"{module}.weight": self._matrix(Parts(unclaimed, f"{module}.")) for module in modules}

    def _matrix(self, parts: Parts) -> Weight:
        packed, zeros = parts.take("qweight", ["I32"]), parts.take("qzeros", ["I32"])
        scales = parts.take("scales", FLOATS)
        columns, words = packed.shape
        shape = (8 * words, columns)
        grids = (Grid.over(shape, (1, size)) for size in self.group_sizes)
        fits = (grid for grid in grids if (scales.shape, zeros.shape) == (grid.shape[::-1], (grid.shape[1], words)))
        grid = only_fit(fits, packed, zeros, scales)
        has_zeros = not self.symmetric or bool(_unpack(zeros.read()).any())
        format = QuantFormat(bits=4, group_size=grid.group_size, scale_dtype=scale_dtype(scales), zero_points=has_zeros)

        def load() -> QuantizedArray:
            return QuantizedArray(
                format=format,
                scales=grid.spread(read_scales(scales).T),
                zeros=grid.spread(_unpack(zeros.read())) if has_zeros else None,
                values=_unpack(packed.read()),
            )

        return quantized_weight(packed, format, shape, load)


def _unpack(words: Array) -> Array:
    """Turn [n, outputs / 8] into [outputs, n], less 8."""
    count, word_count = words.shape
    values = np.empty((word_count, 8, count), np.int8)
    for chunk in row_chunks((word_count, count)):
        of_outputs = np.ascontiguousarray(words[:, chunk].T)
        for field, output in enumerate(_OUTPUT_OF_FIELD):
            values[chunk, output] = ((of_outputs >> 4 * field).astype(np.int8) & 15) - 8
    return values.reshape(-1, count)
