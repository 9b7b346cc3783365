"""Finds a graph's rotary frequencies, which it holds as they are or as tables of cos and sin."""

import attrs
import numpy as np

from tokenplane import Array
from tokenplane_engine.models.rope import RopeConfig
from tokenplane_engine.onnx_import.constants import Constant, rounding
from tokenplane_engine.onnx_import.graph import Graph

_TINY = 2.0**-24
"""The step of float16 near zero."""


@attrs.frozen(kw_only=True)
class Rotary:
    frequencies: Array
    """Radians a position, for each pair of a head."""
    errors: Array
    """How far rounding may have moved each."""
    gain: float
    gain_error: float

    def fits(self, rope: RopeConfig) -> bool:
        cos, sin = (table.astype(np.float64) for table in rope.tables(2, 2 * len(self.frequencies)))
        in_tune = abs(np.arctan2(sin[1], cos[1]) - self.frequencies) <= self.errors
        return bool(in_tune.all() and abs(cos[0, 0] - self.gain) <= self.gain_error)


def read_rotary(graph: Graph, cos: str, sin: str, head_size: int) -> Rotary | None:
    """None if the graph holds them in some other way."""
    pairs = head_size // 2
    tables = [_sole_array(graph, value) for value in (cos, sin)]
    if not tables[0] or not tables[1]:
        return None
    if tables[0] is tables[1]:
        if tables[0].size != pairs:
            return None
        frequencies = tables[0].load().astype(np.float64).reshape(-1)
        errors = (rounding(tables[0].dtype) + 2e-6) * abs(frequencies) + _TINY * (tables[0].dtype == np.float16)
        gain = 1.0
        product = graph.maker(graph.source(cos, "Unsqueeze"), "Mul")
        for number in map(graph.scalar, product.inputs if product else ()):
            gain *= 1.0 if number is None else number
        return Rotary(frequencies=frequencies, errors=errors, gain=gain, gain_error=2e-6 * gain)
    width = tables[0].shape[-1]
    if tables[0].shape != tables[1].shape or width not in (pairs, head_size) or tables[0].size < 2 * width:
        return None
    # The batch may come first, so only the rows of the last two axes are positions.
    return _from_tables(*(table.load().reshape(-1, *table.shape[-2:])[0, :, :pairs] for table in tables if table))


def _sole_array(graph: Graph, value: str) -> Constant | None:
    constants = {graph.stored.get(name) for name in graph.ancestry(value)}
    arrays = [constant for constant in constants if constant and constant.is_float and constant.size > 1]
    return arrays[0] if len(arrays) == 1 else None


def _from_tables(cos: Array, sin: Array) -> Rotary | None:
    """Each doubling of the position halves the error that rounding leaves in a frequency."""
    if len(cos) < 2:
        return None
    step, frequencies, position = 2 * rounding(cos.dtype), np.zeros(cos.shape[1]), 1
    while position < len(cos):
        angles = np.arctan2(sin[position].astype(np.float64), cos[position].astype(np.float64))
        turns = np.round((frequencies * position - angles) / (2 * np.pi))
        frequencies = (angles + 2 * np.pi * turns) / position
        errors = (step * np.minimum(abs(frequencies * position), 1) + _TINY * (cos.dtype == np.float16)) / position
        position *= 2
    gain = float(cos[0, 0])
    return Rotary(frequencies=frequencies, errors=errors + 2e-6 * abs(frequencies), gain=gain, gain_error=step + 2e-6)
