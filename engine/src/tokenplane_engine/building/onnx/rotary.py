"""Finds a graph's rotary frequencies, which it holds as they are or as tables of cos and sin."""

import attrs
import numpy as np

from tokenplane import Array
from tokenplane_engine.building.onnx.attention import FoundRotation
from tokenplane_engine.building.onnx.constants import Constant, rounding_error
from tokenplane_engine.building.onnx.graph import OnnxGraph
from tokenplane_engine.layers.rope import Rope

_FLOAT16_STEP = 2.0**-24
"""The distance between neighbouring float16 numbers near zero."""
_FLOAT32_ERROR = 2e-6
"""The relative error allowed for the exporter's own float32 arithmetic."""


@attrs.frozen(kw_only=True)
class FoundFrequencies:
    """The rotary frequencies that a graph holds, and how precisely it holds them."""

    frequencies: Array
    """The radians per position of each pair of a head."""
    errors: Array
    """How far rounding may have moved each frequency."""
    gain: float
    """The factor on cos and sin, which scalings such as YaRN have."""
    gain_error: float

    def difference(self, rope: Rope) -> tuple[str, float, float] | None:
        """Return the first thing that differs from `rope` by more than rounding: its name, this value and `rope`'s."""
        cos, sin = (table.astype(np.float64) for table in rope.tables(2))
        wanted = np.arctan2(sin[1], cos[1])
        if len(wanted) != len(self.frequencies):
            return "size", 2 * len(self.frequencies), 2 * len(wanted)
        agrees = abs(wanted - self.frequencies) <= self.errors
        if not agrees.all():
            pair = np.flatnonzero(~agrees)[0]
            return f"frequency {pair}", self.frequencies[pair], wanted[pair]
        if abs(cos[0, 0] - self.gain) <= self.gain_error:
            return None
        return "gain", self.gain, cos[0, 0]


def read_rotary(graph: OnnxGraph, rotation: FoundRotation, head_size: int) -> FoundFrequencies | None:
    """Return the frequencies of a rotation, or None if the graph holds them in a form that is not recognised."""
    cos = graph.stored.get(_sole_array(graph, rotation.cos))
    sin = graph.stored.get(_sole_array(graph, rotation.sin))
    if not cos or not sin:
        return None
    if cos is sin:  # Both are computed from one array, which holds the frequencies.
        return _from_frequencies(graph, rotation, cos) if cos.size <= head_size // 2 else None
    width = cos.shape[-1]
    if cos.shape != sin.shape or width > head_size or cos.size < 2 * width:
        return None
    pairs = width // 2 if width == head_size else width  # A table as wide as the head holds each pair twice.

    def by_position(table: Constant) -> Array:
        # A batch axis may come first. The last two axes are positions and pairs.
        return np.asarray(table.load().reshape(-1, *table.shape[-2:])[0, :, :pairs])

    return _from_tables(by_position(cos), by_position(sin))


def unrounded_tables(graph: OnnxGraph, rotation: FoundRotation, rope: Rope, length: int) -> dict[str, Constant]:
    """Return float32 replacements for the graph's 16-bit rotary frequencies or tables.

    An entry gets its exact value if it differs from that only by rounding. In a model with large keys, such rounding
    moves the logits more than many real faults do, so the probe runs without it.
    """
    cos_name = _sole_array(graph, rotation.cos)
    sin_name = _sole_array(graph, rotation.sin)
    cos, sin = rope.tables(max(length, 2))
    exact_arrays = {cos_name: cos, sin_name: sin}
    if cos_name == sin_name:  # The graph holds the frequencies, which are the angles at position 1.
        exact_arrays = {cos_name: np.arctan2(sin[1:2], cos[1:2])}

    replacements = {}
    for name, exact in exact_arrays.items():
        stored = graph.stored.get(name)
        pairs = exact.shape[1]
        if not stored or stored.dtype.itemsize != 2 or stored.size % pairs:
            continue
        widened = stored.widened().reshape(-1, pairs)
        copies = 2 if stored.shape[-1] == rope.head_size else 1  # A table as wide as the head holds each pair twice.
        exact = np.repeat(exact, copies, axis=0)[: len(widened)]
        rows = widened[: len(exact)]
        is_rounding = abs(rows - exact) <= 1.01 * rounding_error(stored.dtype) * abs(exact) + 1e-5
        np.copyto(rows, exact, where=is_rounding)
        replacements[name] = Constant.of(widened.reshape(stored.shape))
    return replacements


def _sole_array(graph: OnnxGraph, value: str) -> str:
    """Return the name of the one float array that `value` is computed from. It is empty unless there is just one."""
    stored = {name: graph.stored.get(name) for name in graph.ancestry(value)}
    names = [name for name, constant in stored.items() if constant and constant.is_float and constant.size > 1]
    return names[0] if len(names) == 1 else ""


def _from_frequencies(graph: OnnxGraph, rotation: FoundRotation, stored: Constant) -> FoundFrequencies:
    """Read the frequencies of a graph that computes cos and sin as it runs."""
    frequencies = stored.load().astype(np.float64).reshape(-1)
    errors = (rounding_error(stored.dtype) + _FLOAT32_ERROR) * abs(frequencies)
    if stored.dtype == np.float16:
        errors += _FLOAT16_STEP
    gain = 1.0
    if product := graph.producer(graph.source(rotation.cos, "Unsqueeze"), "Mul"):
        for name in product.inputs:
            number = graph.scalar(name)
            if number is not None:
                gain *= number
    return FoundFrequencies(frequencies=frequencies, errors=errors, gain=gain, gain_error=_FLOAT32_ERROR * gain)


def _from_tables(cos: Array, sin: Array) -> FoundFrequencies | None:
    """Recover the frequencies from tables of shape [positions, pairs].

    It reads positions 1, 2, 4 and so on. Each doubling halves the error that rounding leaves in a frequency, and the
    estimate so far tells how many whole turns the next angle has made.
    """
    if len(cos) < 2:
        return None
    relative_error = 2 * rounding_error(cos.dtype)
    absolute_error = _FLOAT16_STEP if cos.dtype == np.float16 else 0.0
    frequencies = np.zeros(cos.shape[1])
    position = 1
    while position < len(cos):
        angles = np.arctan2(sin[position].astype(np.float64), cos[position].astype(np.float64))
        turns = np.round((frequencies * position - angles) / (2 * np.pi))
        frequencies = (angles + 2 * np.pi * turns) / position
        errors = (relative_error * np.minimum(abs(frequencies * position), 1) + absolute_error) / position
        position *= 2
    return FoundFrequencies(
        frequencies=frequencies,
        errors=errors + _FLOAT32_ERROR * abs(frequencies),
        gain=float(cos[0, 0]),
        gain_error=relative_error + _FLOAT32_ERROR,
    )
