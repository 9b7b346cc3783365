"""Tells from a model's weights whether a float16 cache can hold its keys and values.

A norm comes before each projection, and gives it inputs whose root mean square is 1, times the norm's weights. So the
usual size of an output channel is the length of its row times those weights, and it never passes that by more than
the square root of the number of inputs.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tokenplane import Array
from tokenplane_engine.checkpoints.quantize import convert
from tokenplane_engine.checkpoints.tensors import Weight, row_chunks
from tokenplane_engine.models.config import ModelConfig

_LARGEST = 2.0**15
"""Half of float16's range, since a rotation adds two channels."""
_SMALLEST = 2.0**-12
"""Numbers of this usual size are mostly above 2^-14, where float16 starts to lose bits."""


class _Channels(NamedTuple):
    """The sizes of a projection's outputs, each [heads, head_size]."""

    usual: Array
    largest: Array


def kv_fits_float16(config: ModelConfig, tensors: Mapping[str, Weight]) -> bool:
    """`tensors` are as a family arranges them. For most models only the key and value projections are read."""
    modules = [name.removesuffix(".v_proj.weight") for name in tensors if name.endswith(".v_proj.weight")]
    with np.errstate(all="ignore"):  # A size that overflows float32 fails the comparisons as it should.
        return all(_Attention(config, tensors, module).fits() for module in modules)


class _Attention:
    def __init__(self, config: ModelConfig, tensors: Mapping[str, Weight], module: str) -> None:
        self._config = config
        self._tensors = tensors
        self._module = module
        layer = module.rpartition(".")[0]
        norm = tensors.get(f"{layer}.input_layernorm.weight") or tensors[f"{layer}.norm.weight"]
        self._input_gains = norm.load().astype(np.float32).ravel()

    def fits(self) -> bool:
        keys = self._rotated("k_proj", "k_norm", self._config.kv_heads)
        values = self._projected("v_proj")
        return self._channels_fit(keys, self._query_sizes) and self._channels_fit(values, self._output_sizes)

    def _channels_fit(self, cached: _Channels, read_multipliers: Callable[[], Array]) -> bool:
        """`read_multipliers` gives the size of what each query head multiplies each cached channel by."""
        if cached.largest.max() > _LARGEST:
            return False
        if not cached.usual.min() < _SMALLEST:
            return True
        # Trained models have dead channels. They matter only as far as they are multiplied back up.
        multipliers = read_multipliers()
        if not np.isfinite(multipliers).all():
            return False
        usual = cached.usual.repeat(self._config.heads // self._config.kv_heads, axis=0)
        signal = np.square(usual * multipliers).sum()
        return not 0 < signal < np.square(_SMALLEST * multipliers).sum()

    def _query_sizes(self) -> Array:
        is_split = f"{self._module}.q_proj.queries.weight" in self._tensors
        return self._rotated("q_proj.queries" if is_split else "q_proj", "q_norm", self._config.heads).usual

    def _output_sizes(self) -> Array:
        columns = self._load("o_proj.weight").T
        return _row_lengths(columns, np.float32(1)).reshape(-1, self._config.head_size)

    def _rotated(self, projection: str, norm: str, heads: int) -> _Channels:
        """The sizes of keys or queries, after the norm of each head if there is one, and the rotation's gain."""
        if self._config.qk_norm:
            usual = np.tile(np.abs(self._load(f"{norm}.weight").astype(np.float64)), (heads, 1))
            largest = usual * math.sqrt(self._config.head_size)
        else:
            usual, largest = self._projected(projection)
        return _Channels(usual * self._config.rope.gain, largest * self._config.rope.gain)

    def _projected(self, projection: str) -> _Channels:
        usual = _row_lengths(self._load(f"{projection}.weight"), self._input_gains)
        largest = usual * math.sqrt(len(self._input_gains))
        if f"{self._module}.{projection}.bias" in self._tensors:
            bias = np.abs(self._load(f"{projection}.bias").astype(np.float64))
            usual, largest = usual + bias, largest + bias
        return _Channels(usual.reshape(-1, self._config.head_size), largest.reshape(-1, self._config.head_size))

    def _load(self, name: str) -> Array:
        return np.asarray(convert(self._tensors[f"{self._module}.{name}"].load(), None))


def _row_lengths(matrix: Array, gains: Array | np.float32) -> Array:
    """The Euclidean length of each row, once its columns are multiplied by `gains`."""
    squares = np.empty(len(matrix), np.float64)
    for rows in row_chunks(matrix.shape):
        scaled = matrix[rows].astype(np.float32)
        scaled *= gains
        squares[rows] = np.einsum("ij,ij->i", scaled, scaled)
    return np.sqrt(squares)
