"""Tells from a model's weights whether a float16 cache can hold its keys and values.

A norm comes before each projection, and gives it inputs whose root mean square is 1, times the norm's weights. So the
usual size of an output channel is the length of its row times those weights, and it never passes that by more than
the square root of the number of inputs. The sizes are carried through the graph from there to the cache.
Where the norms come after the projections, the sizes are those of the embedding and of each norm's output, summed.
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tokenplane import Array, kernels
from tokenplane_engine.checkpoints.quantize import convert
from tokenplane_engine.checkpoints.tensors import Weight, row_chunks
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.passes import drop_prompt_inputs
from tokenplane_engine.graph.recording import Graph, Node, Value

_LARGEST = 2.0**15
"""Half of float16's range, since a rotation adds two channels."""
_SMALLEST = 2.0**-12
"""Numbers of this usual size are mostly above 2^-14, where float16 starts to lose bits."""


class _Sizes(NamedTuple):
    """The size of each channel of a value."""

    usual: Array
    largest: Array


def kv_fits_float16(graph: Graph, weights: Mapping[str, Weight]) -> bool:
    """Whether every layer's keys and values fit. For most models only their projections' weights are read."""
    graph = drop_prompt_inputs(graph)
    estimator = _Estimator(graph, weights)
    writes = {node.operands["key_cache"]: node for node in graph.nodes if node.kernel is kernels.KVWrite}
    attentions = [node for node in graph.nodes if node.kernel is kernels.PagedAttention]
    with np.errstate(all="ignore"):  # A size that overflows float32 fails the comparisons, as it should.
        return all(estimator.layer_fits(writes[node.operands["key_cache"]], node) for node in attentions)


class _Estimator:
    def __init__(self, graph: Graph, weights: Mapping[str, Weight]) -> None:
        self._weights = weights
        self._sizes = functools.cache(self._estimate)
        self._producers = {node.out: node for node in graph.nodes}
        self._first_readers = {value: node for node in reversed(graph.nodes) for value in node.inputs}

    def layer_fits(self, write: Node, attention: Node) -> bool:
        head_size = write.operands["key_cache"].spec.head_size
        queries = attention.operands["queries"]
        keys_fit = _channels_fit(self._sizes(write.operands["keys"]), head_size, lambda: self._sizes(queries).usual)
        if not keys_fit:
            return False
        return _channels_fit(self._sizes(write.operands["values"]), head_size, lambda: self._output_gains(attention))

    def _estimate(self, value: Value) -> _Sizes:
        node = self._producers[value]
        operands = node.operands
        if node.kernel is kernels.RmsNorm:
            weight = self._magnitudes(operands["weight"])
            usual = np.tile(weight, value.width // len(weight))
            return _Sizes(usual, usual * math.sqrt(len(weight)))
        if node.kernel is kernels.Linear:
            gains = self._sizes(operands["x"]).usual.astype(np.float32)
            runs = self._weights[operands["weight"].name].row_runs()
            usual = np.concatenate([_row_lengths(rows, gains) for rows in runs])
            bias = self._magnitudes(operands["bias"]) if operands["bias"] else 0
            return _Sizes(usual + bias, usual * math.sqrt(operands["x"].width) + bias)
        if node.kernel is kernels.Rope:
            before, gain = self._sizes(operands["x"]), operands["cos"].rope.gain
            return _Sizes(before.usual * gain, before.largest * gain)
        if node.kernel is kernels.Add:
            x, y = self._sizes(operands["x"]), self._sizes(operands["y"])
            return _Sizes(np.hypot(x.usual, y.usual), x.largest + y.largest)
        if node.kernel is kernels.Multiply:
            x, y = self._sizes(operands["x"]), self._sizes(operands["y"])
            return _Sizes(x.usual * y.usual, x.largest * y.largest)
        if node.kernel is kernels.HeadLinear:
            inputs = self._sizes(operands["x"]).usual.astype(np.float32).reshape(-1, operands["weight"].shape[1])
            matrices = np.split(self._load(operands["weight"]), len(inputs))
            usual = np.concatenate([_row_lengths(*head) for head in zip(matrices, inputs, strict=True)])
            return _Sizes(usual, usual * math.sqrt(inputs.shape[1]))
        if isinstance(table := operands.get("table", operands.get("x")), Parameter):  # An embedding, or a broadcast.
            rows = self._load(table)
            largest = np.max([np.abs(rows[some].astype(np.float32)).max(axis=0) for some in row_chunks(rows.shape)], 0)
            return _Sizes(largest, largest)
        unbounded = np.full(value.width, np.inf)  # Nothing is known of it, so float16 is not risked.
        return _Sizes(unbounded, unbounded)

    def _output_gains(self, node: Node) -> Array:
        """Return what the output projection multiplies each channel of an attention's result by."""
        while node.kernel not in (kernels.Linear, kernels.HeadLinear):
            assert node.out is not None
            node = self._first_readers[node.out]
        weight = self._load(node.operands["weight"])
        matrices = np.split(weight, node.operands["x"].width // weight.shape[1])  # One, or one for each head.
        return np.concatenate([_row_lengths(matrix.T, np.float32(1)) for matrix in matrices])

    def _magnitudes(self, parameter: Parameter) -> Array:
        return np.abs(self._load(parameter).astype(np.float64))

    def _load(self, parameter: Parameter) -> Array:
        return np.asarray(convert(self._weights[parameter.name].load(), None))


def _channels_fit(cached: _Sizes, head_size: int, read_multipliers: Callable[[], Array]) -> bool:
    """`read_multipliers` gives the size of what each query head multiplies each cached channel by."""
    if cached.largest.max() > _LARGEST:
        return False
    if not cached.usual.min() < _SMALLEST:
        return True
    # Trained models have dead channels. They matter only as far as they are multiplied back up.
    multipliers = read_multipliers().reshape(-1, head_size)
    if not np.isfinite(multipliers).all():
        return False
    usual = cached.usual.reshape(-1, head_size)
    usual = usual.repeat(len(multipliers) // len(usual), axis=0)
    signal = np.square(usual * multipliers).sum()
    return not 0 < signal < np.square(_SMALLEST * multipliers).sum()


def _row_lengths(matrix: Array, gains: Array | np.float32) -> Array:
    """Return the Euclidean length of each row, once its columns are multiplied by `gains`."""
    squares = np.empty(len(matrix), np.float64)
    for rows in row_chunks(matrix.shape):
        scaled = matrix[rows].astype(np.float32)
        scaled *= gains
        squares[rows] = (scaled[:, None, :] @ scaled[:, :, None]).ravel()  # Twice as fast as `einsum`.
    return np.sqrt(squares)
