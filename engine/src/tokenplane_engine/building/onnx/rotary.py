"""Finds a graph's rotary frequencies, which it holds as they are or as tables of cos and sin."""

import attrs
import numpy as np

from tokenplane import Array
from tokenplane_engine.building.onnx.attention import Rotation
from tokenplane_engine.building.onnx.constants import Constant, rounding
from tokenplane_engine.building.onnx.graph import Graph
from tokenplane_engine.layers.rope import Rope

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

    def difference(self, rope: Rope) -> tuple[str, float, float] | None:
        """What differs by more than rounding, its value here and its value in `rope`."""
        cos, sin = (table.astype(np.float64) for table in rope.tables(2))
        wanted = np.arctan2(sin[1], cos[1])
        if len(wanted) != len(self.frequencies):
            return "size", 2 * len(self.frequencies), 2 * len(wanted)
        for pair in np.flatnonzero(~(abs(wanted - self.frequencies) <= self.errors)):
            return f"frequency {pair}", self.frequencies[pair], wanted[pair]
        return None if abs(cos[0, 0] - self.gain) <= self.gain_error else ("gain", self.gain, cos[0, 0])


def read_rotary(graph: Graph, rotation: Rotation, head_size: int) -> Rotary | None:
    """None if the graph holds them in some other way."""
    cos, sin = rotation.cos, rotation.sin
    tables = [graph.stored.get(_sole_array(graph, value)) for value in (cos, sin)]
    if not tables[0] or not tables[1]:
        return None
    if tables[0] is tables[1]:
        if tables[0].size > head_size // 2:
            return None
        frequencies = tables[0].load().astype(np.float64).reshape(-1)
        errors = (rounding(tables[0].dtype) + 2e-6) * abs(frequencies) + _TINY * (tables[0].dtype == np.float16)
        gain = 1.0
        product = graph.maker(graph.source(cos, "Unsqueeze"), "Mul")
        for number in map(graph.scalar, product.inputs if product else ()):
            gain *= 1.0 if number is None else number
        return Rotary(frequencies=frequencies, errors=errors, gain=gain, gain_error=2e-6 * gain)
    width = tables[0].shape[-1]
    if tables[0].shape != tables[1].shape or width > head_size or tables[0].size < 2 * width:
        return None
    pairs = width // 2 if width == head_size else width  # A table as wide as the head holds each pair twice.
    # The batch may come first, so only the rows of the last two axes are positions.
    return _from_tables(*(table.load().reshape(-1, *table.shape[-2:])[0, :, :pairs] for table in tables if table))


def unrounded(graph: Graph, rotation: Rotation, rope: Rope, length: int) -> dict[str, Constant]:
    """The graph's half-precision frequencies or tables in float32, exact wherever only rounding set them apart.

    A model with large keys feels that rounding more than many a fault, so the probe runs without it.
    """
    names = [_sole_array(graph, value) for value in (rotation.cos, rotation.sin)]
    exact = list(rope.tables(max(length, 2)))
    if names[0] == names[1]:
        names, exact = names[:1], [np.arctan2(exact[1][1:2], exact[0][1:2])]
    restored = {}
    for name, values in zip(names, exact, strict=True):
        if (stored := graph.stored.get(name)) and stored.dtype.itemsize == 2 and stored.size % values.shape[1] == 0:
            wide = stored.widened().reshape(-1, values.shape[1])
            values = np.repeat(values, 2 if stored.shape[-1] == rope.head_size else 1, axis=0)[: len(wide)]
            rows = wide[: len(values)]
            np.copyto(rows, values, where=abs(rows - values) <= 1.01 * rounding(stored.dtype) * abs(values) + 1e-5)
            restored[name] = Constant.of(wide.reshape(stored.shape))
    return restored


def _sole_array(graph: Graph, value: str) -> str:
    """The name of the one array of floats that `value` is made from, or nothing."""
    stored = {name: graph.stored.get(name) for name in graph.ancestry(value)}
    names = [name for name, constant in stored.items() if constant and constant.is_float and constant.size > 1]
    return names[0] if len(names) == 1 else ""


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
