"""Reads the keys of a GGUF file's architecture, checks their types, and remembers which ones were read."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from tokenplane import InvalidInputError, UnsupportedError, checks
from tokenplane_engine.checkpoints.gguf import GgufFile
from tokenplane_engine.models.validation import MAX_LAYERS

_NO_EFFECT = ("vocab_size", "pooling_type", "rope.scaling.finetuned", "tensor_data_layout")
"""These never change the logits. The embedding's rows give the size of the vocabulary."""
_ROTATED_WEIGHTS = "prism.hadamard."
"""It starts the keys of a file whose matrices only make sense with a Hadamard transform of their inputs."""


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 2**31


class GgufKeys:
    """A file's keys, named without the architecture: "block_count" stands for `llama.block_count`.

    A key with no `default` must be in the file. A key that nothing reads is refused, unless it is 0.
    """

    def __init__(self, file: GgufFile) -> None:
        self.architecture = file.architecture
        self._file = file
        self._prefix = f"{file.architecture}."
        self._read = set(_NO_EFFECT)

    def __contains__(self, key: str) -> bool:
        return self._prefix + key in self._file.metadata

    def value(self, key: str, default: Any, is_valid: Callable[[Any], bool], rule: str) -> Any:
        """Return a key of any type. `rule` says in words what `is_valid` accepts."""
        self._read.add(key)
        if key not in self:
            checks.require(default is not None, f"it has no {self._prefix}{key}")
            return default
        value = self._file.metadata[self._prefix + key]
        if not is_valid(value):
            raise InvalidInputError(f"{self._prefix}{key} must be {rule}, not {value!r:.60}")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        """Return an integer from 0. If the file has one for each layer, those that are not 0 must be equal."""
        if not isinstance(self._file.metadata.get(self._prefix + key), list):
            return int(self.value(key, default, _is_count, "an integer from 0 to 2**31 - 1"))
        distinct = set(self.counts(key)) - {0}
        if len(distinct) > 1:
            raise self.unsupported(key, "it differs between layers")
        return max(distinct, default=0)

    def size(self, key: str, default: int | None = None) -> int:
        """Return an integer from 1."""
        size = self.count(key, default)
        checks.require(size > 0, f"{self._prefix}{key} must be above 0")
        return size

    def counts(self, key: str, default: int | None = None) -> list[int]:
        """Return an integer for each layer. The file may have one for all of them. False and true are 0 and 1."""

        def is_valid(value: object) -> bool:
            if not isinstance(value, list):
                return _is_count(value)
            return len(value) >= self.layers and all(type(entry) is bool or _is_count(entry) for entry in value)

        value = self.value(key, default, is_valid, f"an integer from 0, or one for each of the {self.layers} layers")
        return [int(entry) for entry in value[: self.layers]] if isinstance(value, list) else [value] * self.layers

    def number(self, key: str, default: float | None = None) -> float:
        """Return a float. A float32 becomes the shortest decimal that rounds to it, such as 1e-05."""

        def is_valid(value: Any) -> bool:
            return type(value) in (int, float) and 0 <= value < 1e38

        return float(str(np.float32(self.value(key, default, is_valid, "a finite number from 0"))))

    def flag(self, key: str, *, default: bool) -> bool:
        return bool(self.value(key, default, lambda value: type(value) is bool, "true or false"))

    def expect(self, key: str, *supported: object) -> None:
        """Refuse a key unless it is absent, or has one of the `supported` values."""
        self._read.add(key)
        if key in self and self._file.metadata[self._prefix + key] not in supported:
            raise self.unsupported(key, f"it must be {supported[0]!r}")

    def ignore(self, *keys: str) -> None:
        """Accept keys that do not change this family's output."""
        self._read.update(keys)

    def unsupported(self, key: str, reason: str) -> UnsupportedError:
        value = self._file.metadata.get(self._prefix + key, "(absent)")
        return UnsupportedError(f"{self._prefix}{key} {value!s:.60} is not supported: {reason}")

    def refuse_unread(self) -> None:
        for name, value in self._file.metadata.items():
            key = name.removeprefix(self._prefix)
            is_off = type(value) in (int, float) and value == 0
            if name.startswith((self._prefix, _ROTATED_WEIGHTS)) and key not in self._read and not is_off:
                raise UnsupportedError(f"the key {name!r:.80} is not supported, and may change the model's output")

    @cached_property
    def layers(self) -> int:
        """The decoder's layers, without the last blocks, which predict further tokens (MTP)."""
        blocks = self.value(
            "block_count", None, lambda value: _is_count(value) and 0 < value <= MAX_LAYERS, f"from 1 to {MAX_LAYERS}"
        )
        predicting = self.value(
            "nextn_predict_layers", 0, lambda value: _is_count(value) and value < blocks, "an integer below block_count"
        )
        return int(blocks - predicting)

    @property
    def head_size(self) -> int:
        usual = self.size("embedding_length") // self.size("attention.head_count")
        size = self.size("attention.key_length", usual)
        self.expect("attention.value_length", size)
        return size

    def sliding_layers(self, period: int) -> list[bool]:
        """Whether each layer has a window. Unless the file says otherwise, the last of each `period` has none."""
        key = "attention.sliding_window_pattern"
        if isinstance(self._file.metadata.get(self._prefix + key), list):
            return [bool(slides) for slides in self.counts(key)]
        period = self.count(key, period)
        return [period == 0 or (layer + 1) % period != 0 for layer in range(self.layers)]

    def windows(self, period: int = 0, default: int = 0) -> dict[str, Any]:
        """Return `sliding_window` and `layer_types`, for a family that has windows. A period of 0 is every layer."""
        size = self.count("attention.sliding_window", default)
        kinds = ["sliding_attention" if slides and size else "full_attention" for slides in self.sliding_layers(period)]
        return {"sliding_window": size or None, "layer_types": kinds}

    def has_tensor(self, name: str, layer: int | None = None) -> bool:
        """Whether the file has a tensor in that layer, or by default in any, or outside them."""
        layers = range(self.layers) if layer is None else [layer]
        return name in self._file.shapes or any(f"blk.{index}.{name}" in self._file.shapes for index in layers)

    def rows(self, name: str) -> int:
        """Return the rows of a matrix."""
        checks.require(len(self._file.shapes.get(name, ())) == 2, f"it has no matrix {name}")
        return self._file.shapes[name][0]

    def factors(self, name: str, count: int) -> list[float]:
        """Read a small tensor that holds a setting: `count` numbers above 0."""
        checks.require(self._file.shapes.get(name) == (count,), f"it must have a tensor {name} of {count} numbers")
        factors: list[float] = self._file.tensors[name].widened().load().astype(np.float32).ravel().tolist()
        checks.require(all(0 < factor < math.inf for factor in factors), f"{name} must hold finite numbers above 0")
        return factors
