"""The tensors that a network declares, and the rearranged forms in which kernels take them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import attrs
import numpy as np

from tokenplane import Array
from tokenplane_engine.checkpoints.tensors import Rows, Weight


@attrs.frozen(kw_only=True)
class RowPart:
    """One of the outputs that a fused projection packs into its rows.

    The rows are `groups` equal runs, such as one for each head. The part has `size` rows of each, from `offset` on.
    """

    offset: int
    size: int
    group_size: int
    groups: int = 1

    @property
    def count(self) -> int:
        return self.groups * self.size

    def rows(self) -> Rows:
        if self.groups == 1:
            return slice(self.offset, self.offset + self.size)
        starts = self.offset + self.group_size * np.arange(self.groups)
        return (starts[:, None] + np.arange(self.size)).ravel()


@attrs.define(eq=False)
class Parameter:
    """A tensor of the checkpoint, or a form that is derived from one. It holds no data."""

    shape: tuple[int, ...]
    name: str = ""
    """The path of attributes that leads to it, such as `model.norm.weight`. `Module.name_parameters` sets it."""
    keep_float32: bool = attrs.field(default=False, kw_only=True)
    """Whether it stays float32 on a device whose activations are narrower."""
    source: Parameter | None = attrs.field(default=None, kw_only=True)
    """The parameter that it is derived from."""
    part: RowPart | None = attrs.field(default=None, kw_only=True)
    """Which of the source's rows it has, if it has only some."""
    _derive: Callable[[Mapping[str, Weight]], Weight] | None = attrs.field(default=None, kw_only=True)

    @property
    def module(self) -> str:
        """The name without its last part: `model.norm` for `model.norm.weight`."""
        return self.name.rpartition(".")[0]

    def find(self, tensors: Mapping[str, Weight]) -> Weight:
        """Return its weight, still unread, from the checkpoint's `tensors`."""
        if self._derive:
            return self._derive(tensors)
        if self.keep_float32:
            return attrs.evolve(tensors[self.name], keep_float32=True)
        return tensors[self.name]

    def mapped(self, function: Callable[[Array], Array]) -> Parameter:
        """Apply `function` to the tensor once, as it loads. The shape stays the same."""
        return self._derived(self.name, self.shape, lambda weight: weight.mapped(function, self.shape))

    def reshaped(self, *shape: int) -> Parameter:
        return self._derived(self.name, shape, lambda weight: weight.mapped(lambda data: data.reshape(shape), shape))

    def rows(self, name: str, part: RowPart) -> Parameter:
        """Take some rows, as a tensor of their own."""
        shape = (part.count, *self.shape[1:])
        return self._derived(self._part_name(name), shape, lambda weight: weight.rows(part.rows()), part)

    def columns(self, name: str, start: int, stop: int) -> Parameter:
        """Take some columns of a matrix, as a tensor of their own."""
        shape = (self.shape[0], stop - start)

        def select(weight: Weight) -> Weight:
            return weight.mapped(lambda data: data[:, start:stop], shape)

        return self._derived(self._part_name(name), shape, select)

    @staticmethod
    def ones(size: int) -> Parameter:
        """A vector of ones, which no checkpoint holds."""
        return Parameter((size,), f"ones_{size}.weight", derive=lambda _: Weight.of(np.ones(size, np.float32)))

    def _derived(
        self, name: str, shape: tuple[int, ...], change: Callable[[Weight], Weight], part: RowPart | None = None
    ) -> Parameter:
        return Parameter(shape, name, source=self, part=part, derive=lambda tensors: change(self.find(tensors)))

    def _part_name(self, part: str) -> str:
        module, _, role = self.name.rpartition(".")
        return f"{module}.{part}.{role}"
