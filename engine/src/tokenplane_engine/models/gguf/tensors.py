"""Holds a GGUF file's tensors while they are put into the forms that a network declares."""

import math
from collections.abc import Sequence

import attrs
import numpy as np

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.checkpoints.gguf import GgufFile
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.models.gguf.keys import GgufKeys
from tokenplane_engine.models.gguf.layout import IN_A_LAYER, GgufLayout
from tokenplane_engine.models.gguf.rope import FACTORS, LONG_FACTORS, SHORT_FACTORS


class GgufTensors:
    """A file's tensors under our names, still unread. An error names a tensor as the file does."""

    def __init__(self, file: GgufFile, layout: GgufLayout) -> None:
        self._layout = layout
        self._weights: dict[str, Weight] = {}
        self._stored_names: dict[str, str] = {}
        keys = GgufKeys(file)
        predicting = range(keys.layers, keys.size("block_count"))
        for stored, weight in file.tensors.items():
            in_layer = IN_A_LAYER.fullmatch(stored)
            if stored in (FACTORS, SHORT_FACTORS, LONG_FACTORS) or (in_layer and int(in_layer[1]) in predicting):
                continue
            name = layout.ours(stored)
            if name is None or name in self._weights:
                raise _unsupported(stored)
            self._weights[name] = weight
            self._stored_names[name] = stored

    def __contains__(self, name: str) -> bool:
        return name in self._weights

    def take(self, name: str, shape: tuple[int, ...]) -> Weight:
        """Remove a tensor, and return it in `shape`. The file may differ in axes of 1, and in how it stacks rows."""
        if name not in self._weights:
            raise InvalidInputError(f"it has no tensor {self.stored_name(name)}")
        weight = self._weights.pop(name)
        if weight.shape == shape:
            return weight
        has_same_rows = len(shape) == 1 or weight.shape[-1:] == shape[-1:]
        if math.prod(weight.shape) != math.prod(shape) or not has_same_rows:
            raise InvalidInputError(
                f"{self.stored_name(name)} has shape {list(weight.shape)}, but the file's keys call for {list(shape)}"
            )
        return attrs.evolve(weight.mapped(lambda data: data.reshape(shape), shape), is_matrix=len(shape) == 2)

    def put(self, name: str, weight: Weight) -> None:
        """Add a tensor that is made from others, or put one back in another form."""
        if name in self._weights:
            raise _unsupported(self.stored_name(name))
        self._weights[name] = weight

    def rename(self, old: str, new: str) -> None:
        """Give a tensor another name, if the file has it."""
        if old in self._weights:
            self.put(new, self._weights.pop(old))
            self._stored_names[new] = self.stored_name(old)

    def discard(self, name: str) -> None:
        """Leave out a tensor that the model does not use, if the file has it."""
        self._weights.pop(name, None)

    def split_rows(self, name: str, parts: Sequence[tuple[str, tuple[int, ...]]]) -> None:
        """If the file has a tensor of that name, replace it with `parts`: the names and shapes of its runs of rows."""
        if name not in self._weights:
            return
        shapes = [shape for _, shape in parts]
        whole = self.take(name, (sum(shape[0] for shape in shapes), *shapes[0][1:]))
        stops = np.cumsum([shape[0] for shape in shapes]).tolist()
        for (part, shape), stop in zip(parts, stops, strict=True):
            self.put(part, whole.rows(slice(stop - shape[0], stop)))
            self._stored_names[part] = self.stored_name(name)

    def stored_name(self, name: str) -> str:
        """Return the file's name for a tensor."""
        return self._stored_names.get(name) or self._layout.stored(name)

    def refuse_the_rest(self) -> None:
        if self._weights:
            raise _unsupported(self.stored_name(next(iter(self._weights))))


def _unsupported(stored: str) -> UnsupportedError:
    return UnsupportedError(f"the tensor {stored!r:.80} is not supported: the model that the keys describe has none")
