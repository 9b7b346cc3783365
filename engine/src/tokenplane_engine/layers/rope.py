"""Rotary position embeddings, and the scalings that stretch them to longer contexts."""

from __future__ import annotations

import math

import attrs
import numpy as np

from tokenplane import Array, kernels
from tokenplane_engine.graph.recording import StepInput, Value


@attrs.frozen(kw_only=True)
class LinearScaling:
    """Slows every frequency by `factor`. The other scalings spare the fast ones."""

    factor: float
    original_length: float
    """The context that the model was first trained on."""

    def context_length(self, stated: int) -> int:
        """Return the positions that the model can take, given its `max_position_embeddings`."""
        return max(stated, int(self.original_length * self.factor))

    @property
    def gain(self) -> float:
        return 1.0

    def apply(self, frequencies: Array, theta: float) -> Array:
        return frequencies / self.factor

    def _blend(self, frequencies: Array, kept: Array) -> Array:
        """Keep a share of each frequency, and slow the rest of it."""
        return np.asarray(kept * frequencies + (1 - kept) * (frequencies / self.factor))


@attrs.frozen(kw_only=True)
class BandScaling(LinearScaling):
    """Keeps a frequency by how often it turns over the original context. Its `rope_type` is "llama3"."""

    low_turns: float
    high_turns: float

    def context_length(self, stated: int) -> int:
        return stated

    def apply(self, frequencies: Array, theta: float) -> Array:
        turns = frequencies * self.original_length / math.tau
        kept = (turns - self.low_turns) / max(self.high_turns - self.low_turns, 1e-12)
        return self._blend(frequencies, np.clip(kept, 0, 1))


@attrs.frozen(kw_only=True)
class YarnScaling(LinearScaling):
    """Keeps a share that falls along the pairs, from the one with `beta_fast` turns to the one with `beta_slow`."""

    beta_fast: float
    beta_slow: float
    truncate: bool
    attention_factor: float

    @property
    def gain(self) -> float:
        return self.attention_factor

    def apply(self, frequencies: Array, theta: float) -> Array:
        pairs = len(frequencies)
        first = pairs * math.log(self.original_length / (self.beta_fast * math.tau), theta)
        last = pairs * math.log(self.original_length / (self.beta_slow * math.tau), theta)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, 2 * pairs - 1)
        ramp = (np.arange(pairs) - first) / (last - first or 1e-3)
        return self._blend(frequencies, 1 - np.clip(ramp, 0, 1))


@attrs.frozen(kw_only=True)
class ProportionalScaling(LinearScaling):
    """Stops all pairs but the fastest `fraction` of them. Those keep the frequencies that the whole head gives them."""

    fraction: float

    def context_length(self, stated: int) -> int:
        return stated

    def apply(self, frequencies: Array, theta: float) -> Array:
        turning = int(self.fraction * len(frequencies))
        return np.where(np.arange(len(frequencies)) < turning, frequencies / self.factor, 0)


@attrs.frozen(kw_only=True)
class PairScaling(LinearScaling):
    """Slows each pair by a factor of its own. Its `rope_type` is "per_pair", which only GGUF files give rise to."""

    factors: tuple[float, ...]

    def context_length(self, stated: int) -> int:
        return stated

    def apply(self, frequencies: Array, theta: float) -> Array:
        return np.asarray(frequencies / np.array(self.factors))


@attrs.frozen(kw_only=True)
class LongScaling(PairScaling):
    """Has two sets of factors. Its `rope_type` is "longrope".

    A sequence that is longer than `original_length` takes `long_factors` at all its positions, the early ones too.
    """

    long_factors: tuple[float, ...]
    attention_factor: float

    @property
    def gain(self) -> float:
        return self.attention_factor


@attrs.frozen
class PositionGain:
    """Scales a row by `1 + beta * log(1 + position // period)`, which sharpens attention in a long context."""

    beta: float
    period: int


def pairs_to_halves(head_size: int, rotated: int) -> Array:
    """Return the order of a head's columns in which `Rope` pairs 0 with 1, 2 with 3, and so on."""
    return np.concatenate([np.arange(0, rotated, 2), np.arange(1, rotated, 2), np.arange(rotated, head_size)])


@attrs.frozen(kw_only=True)
class Rope:
    """Rotates the first `size` columns of each head by its row's position. Equal ones share their tables."""

    head_size: int
    size: int
    theta: float
    scaling: LinearScaling | None = None
    sections: tuple[int, ...] = ()
    """For positions of three axes, how many pairs time, height and width have. Empty for one axis."""
    position_gain: PositionGain | None = None

    @property
    def long(self) -> Rope | None:
        """The rotation of a long sequence, if that is another one."""
        if not isinstance(self.scaling, LongScaling):
            return None
        return attrs.evolve(self, scaling=attrs.evolve(self.scaling, factors=self.scaling.long_factors))

    @property
    def gain(self) -> float:
        """The factor by which a rotation scales keys and queries."""
        return self.scaling.gain if self.scaling else 1.0

    def rotate(self, x: Value) -> Value:
        return x.recorder.emit(
            kernels.Rope,
            "rope",
            x.width,
            x=x,
            positions=StepInput.ROTARY_POSITIONS,
            cos=RotaryTable(self, np.cos),
            sin=RotaryTable(self, np.sin),
            head_size=self.head_size,
        )

    def tables(self, length: int) -> tuple[Array, Array]:
        """Return cos and sin for the first `length` positions, each [length, size / 2]."""
        positions = np.arange(length)
        return RotaryTable(self, np.cos).rows(positions), RotaryTable(self, np.sin).rows(positions)

    def frequencies(self) -> Array:
        """Return each pair's angle for one position."""
        frequencies: Array = self.theta ** -(np.arange(0, self.size, 2) / self.size)
        return self.scaling.apply(frequencies, self.theta) if self.scaling else frequencies


@attrs.frozen
class RotaryTable:
    """The cos table or the sin table of a rotation. In a graph it stands for that table's buffer."""

    rope: Rope
    function: np.ufunc

    @property
    def long(self) -> RotaryTable:
        """The table of a long sequence. Only longrope has one that differs."""
        return RotaryTable(self.rope.long or self.rope, self.function)

    def rows(self, positions: Array) -> Array:
        """Compute the rows for positions of one axis."""
        return self._rows(positions[:, None])

    def at(self, positions: Array) -> Array:
        """Compute the rows for positions of [3, rows]. The axes take turns at the pairs, and time has what is left."""
        axes = np.zeros(self.rope.size // 2, np.intp)
        for axis in (1, 2):
            axes[axis : 3 * self.rope.sections[axis] : 3] = axis
        return self._rows(positions[axes].T)

    def _rows(self, positions: Array) -> Array:
        # The angles are float32, as they were when these models were trained.
        values: Array = np.ascontiguousarray(positions, np.float32) * self.rope.frequencies().astype(np.float32)
        self.function(values, out=values)
        values *= np.float32(self.rope.gain)
        if gain := self.rope.position_gain:
            values *= (1 + gain.beta * np.log1p(positions // gain.period)).astype(np.float32)
        return values
