"""GPTQ checkpoints: values of 2, 3, 4 or 8 bits, with those of neighbouring inputs in each word.

qweight is [inputs * bits / 32, outputs], qzeros is [groups, outputs * bits / 32], scales is [groups, outputs], and
g_idx has the group of each input.
"""

import re
from collections.abc import Iterator

import attrs
import numpy as np

from tokenplane import Array, QuantFormat, QuantizedArray, UnsupportedError
from tokenplane_engine.checkpoints.prequantized.bit_fields import unpack_signed, word_count
from tokenplane_engine.checkpoints.prequantized.column_order import read_column_order, require_order
from tokenplane_engine.checkpoints.prequantized.parts import FLOATS, Parts, only_fit, prefixes_of, quantized_weight
from tokenplane_engine.checkpoints.prequantized.scales import Grid, read_scales, scale_dtype
from tokenplane_engine.checkpoints.prequantized.settings import (
    Flag,
    Keys,
    check_scheme_count,
    choice,
    group_size,
    module_overrides,
    refuse_keys,
    setting,
)
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.checkpoints.tensors import Weight

_FORMATS = ("gptq", "gptq_v2")
_GPTQMODEL = re.compile(r"gptqmodel:(\d{1,4})\.(\d{1,4})")
_SOUND_AT_3_BITS = (7, 0)
"""GPTQModel 5 subtracts 4 from zero points of 3 bits, where this release and all other tools subtract 1."""


@attrs.frozen
class _Scheme:
    bits: int
    group_size: int
    symmetric: bool
    reordered: bool

    @staticmethod
    def from_config(keys: Keys) -> "_Scheme":
        return _Scheme(
            bits=choice(keys, "bits", (2, 3, 4, 8)),
            group_size=group_size(keys, -1),
            symmetric=bool(setting(keys, "sym", Flag, True)),
            reordered=bool(setting(keys, "desc_act", Flag, False)) and not setting(keys, "static_groups", Flag, False),
        )


@attrs.frozen
class GptqReader:
    schemes: frozenset[_Scheme]
    zeros_less_one: bool
    """Whether each zero point is stored less 1, as it is in all but the format gptq_v2."""

    @staticmethod
    def from_config(keys: Keys) -> "GptqReader":
        refuse_keys(keys, {"is_marlin_format": "Marlin's layout"})
        stated = {choice(keys, name, _FORMATS) for name in ("checkpoint_format", "format") if keys.get(name)}
        if len(stated) > 1:
            raise UnsupportedError("checkpoint_format and format differ: remove the one that is wrong")
        schemes = {_Scheme.from_config(one) for one in module_overrides(keys)}
        check_scheme_count("dynamic", schemes)
        reader = GptqReader(frozenset(schemes), zeros_less_one="gptq_v2" not in stated)
        if reader.zeros_less_one and any(scheme.bits == 3 and not scheme.symmetric for scheme in schemes):
            _refuse_old_gptqmodel(keys)
        return reader

    def __call__(self, unclaimed: dict[str, StoredTensor]) -> dict[str, Weight]:
        modules = prefixes_of(unclaimed, ".qweight")
        return {f"{module}.weight": self._matrix(Parts(unclaimed, f"{module}.")) for module in modules}

    def _matrix(self, parts: Parts) -> Weight:
        packed, zeros = parts.take("qweight", ["I32"]), parts.take("qzeros", ["I32"])
        scales, g_idx = parts.take("scales", FLOATS), parts.optional("g_idx", ["I32", "I64"], [1])
        fits = dict(self._fits(packed, zeros, scales, g_idx))
        bits, grid = only_fit(((scheme.bits, grid) for scheme, grid in fits.items()), packed, zeros, scales, g_idx)
        if all(scheme.reordered for scheme in fits):
            require_order(g_idx, grid, f"{parts.prefix}g_idx", "desc_act")
        # A symmetric matrix stores one zero point throughout. Tools disagree on how, but it means the middle value.
        may_be_symmetric = any(scheme.symmetric for scheme in fits)
        has_zeros = not may_be_symmetric or not _is_uniform(unpack_signed(zeros.read(), bits, grid.rows))
        format = QuantFormat(
            bits=bits,
            group_size=grid.group_size,
            scale_dtype=scale_dtype(scales),
            zero_points=has_zeros,
            column_orders=0 if read_column_order(g_idx, grid) is None else 1,
        )

        def load() -> QuantizedArray:
            order = read_column_order(g_idx, grid)
            return QuantizedArray(
                format=format,
                scales=grid.spread(read_scales(scales).T),
                zeros=grid.spread(self._zero_points(zeros.read(), bits, grid.rows).T) if has_zeros else None,
                values=unpack_signed(packed.read().T, bits, grid.columns, order),
                order=None if order is None else order[None],
            )

        return quantized_weight(packed, format, (grid.rows, grid.columns), load)

    def _fits(
        self, packed: StoredTensor, zeros: StoredTensor, scales: StoredTensor, g_idx: StoredTensor | None
    ) -> Iterator[tuple[_Scheme, Grid]]:
        """Yield the schemes that would give tensors of these shapes."""
        words, rows = packed.shape
        for scheme in self.schemes:
            columns = g_idx.shape[0] if g_idx else words * 32 // scheme.bits
            grid = Grid.over((rows, columns), (1, scheme.group_size))
            groups = grid.shape[1]
            expected = word_count(columns, scheme.bits), (groups, word_count(rows, scheme.bits)), (groups, rows)
            if (words, zeros.shape, scales.shape) == expected:
                yield scheme, grid

    def _zero_points(self, words: Array, bits: int, rows: int) -> Array:
        """Return [groups, rows], less half their range as the values are."""
        if not self.zeros_less_one:
            return unpack_signed(words, bits, rows)
        if bits == 3:  # The fields straddle words, so each wraps round alone.
            return np.asarray((unpack_signed(words, bits, rows) + 5) % 8 - 4)
        # The ones were subtracted from whole words, so a zero point of 0 has borrowed from its neighbour.
        ones = np.uint32(0xFFFF_FFFF // (2**bits - 1))
        return unpack_signed(words.view(np.uint32) + ones, bits, rows)


def _is_uniform(values: Array) -> bool:
    return bool(values.min() == values.max())


def _refuse_old_gptqmodel(keys: Keys) -> None:
    written_by = _GPTQMODEL.search(str(setting(keys, "meta", dict, {}).get("quantizer")))
    if written_by and (int(written_by[1]), int(written_by[2])) < _SOUND_AT_3_BITS:
        raise UnsupportedError(
            f"bits 3 with sym false is not supported from {written_by[0]}, which may store other zero points than "
            "checkpoint_format gptq has: save the model as gptq_v2"
        )
