"""The tensors that a network declares, and the rearranged forms in which kernels take them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import attrs
import numpy as np
from numpy.typing import DTypeLike

from tokenplane import Array
from tokenplane_engine.checkpoints.tensors import Rows, Weight


@attrs.frozen
class RowPart:
    """Some rows of a matrix, in some order, such as one of the outputs that a fused projection packs."""

    count: int
    rows: Callable[[], Rows]
    """It makes the indices only when they are needed, because no checkpoint has confirmed a config's sizes yet."""

    @staticmethod
    def run(start: int, count: int) -> RowPart:
        return RowPart(count, lambda: slice(start, start + count))

    @staticmethod
    def strided(offset: int, size: int, group_size: int, groups: int) -> RowPart:
        """Take `size` rows, from `offset` on, of each of `groups` equal runs, such as one for each head."""
        if groups == 1:
            return RowPart.run(offset, size)
        return RowPart(
            groups * size, lambda: np.add.outer(offset + group_size * np.arange(groups), range(size)).ravel()
        )

    @staticmethod
    def joined(*parts: RowPart) -> RowPart:
        return RowPart(sum(part.count for part in parts), lambda: np.r_[tuple(part.rows() for part in parts)])


@attrs.define(eq=False)
class Parameter:
    """A tensor of the checkpoint, or a form that is derived from one. It holds no data."""

    shape: tuple[int, ...]
    name: str = ""
    """The path of attributes that leads to it, such as `model.norm.weight`. `Module.name_parameters` sets it."""
    keep_float32: bool = attrs.field(default=False, kw_only=True)
    """Whether it stays float32 on a device whose activations are narrower."""
    quantize: bool = attrs.field(default=True, kw_only=True)
    """Whether it may be quantised, if it is a matrix. If not, one that a file stores so is widened."""
    is_table: bool = attrs.field(default=False, kw_only=True)
    """Whether it is an embedding other than the tokens' own."""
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
        weight = tensors[self.name] if self.quantize else tensors[self.name].widened()
        if self.keep_float32 or self.is_table or not self.quantize:
            return attrs.evolve(weight, keep_float32=self.keep_float32, quantize=self.quantize, is_table=self.is_table)
        return weight

    def mapped(self, function: Callable[[Array], Array]) -> Parameter:
        """Apply `function` to the tensor once, as it loads. The shape stays the same."""
        return self._derived(self.name, self.shape, lambda weight: weight.mapped(function, self.shape))

    def reshaped(self, *shape: int) -> Parameter:
        return self._derived(self.name, shape, lambda weight: weight.mapped(lambda data: data.reshape(shape), shape))

    def rearranged(self, name: str, shape: tuple[int, ...], function: Callable[[Array], Array]) -> Parameter:
        """Make a tensor of another shape from this one, as it loads. A matrix must have `quantize=False`."""

        def rearrange(weight: Weight) -> Weight:
            return weight.mapped(lambda data: function(data).reshape(shape), shape)

        return self._derived(self._part_name(name), shape, rearrange)

    def rows(self, name: str, part: RowPart) -> Parameter:
        """Take some rows, as a tensor of their own."""
        shape = (part.count, *self.shape[1:])
        return self._derived(self._part_name(name), shape, lambda weight: weight.rows(part.rows()), part)

    def columns(self, name: str, start: int, stop: int) -> Parameter:
        """Take some columns of a matrix, as a tensor of their own."""
        shape = (self.shape[0], stop - start)
        return self._derived(self._part_name(name), shape, lambda weight: weight.columns(slice(start, stop)))

    @staticmethod
    def constant(
        name: str, shape: tuple[int, ...], dtype: DTypeLike, make: Callable[[], Array], *, keep_float32: bool = False
    ) -> Parameter:
        """Declare a tensor that no checkpoint holds. Those of one name share a buffer, and none is quantised."""
        weight = Weight(
            shape=shape,
            dtype=np.dtype(dtype),
            load=lambda: make().astype(dtype),
            keep_float32=keep_float32,
            quantize=False,
        )
        return Parameter(shape, f"{name}.weight", quantize=False, derive=lambda _: weight)

    @staticmethod
    def full(shape: tuple[int, ...], value: float, *, keep_float32: bool = False) -> Parameter:
        """Declare a constant that holds one value throughout."""
        name = f"{'x'.join(map(str, shape))}_of_{value}{'_float32' if keep_float32 else ''}".replace(".", "_")
        return Parameter.constant(name, shape, np.float32, lambda: np.full(shape, value), keep_float32=keep_float32)

    def _derived(
        self, name: str, shape: tuple[int, ...], change: Callable[[Weight], Weight], part: RowPart | None = None
    ) -> Parameter:
        return Parameter(shape, name, source=self, part=part, derive=lambda tensors: change(self.find(tensors)))

    def _part_name(self, part: str) -> str:
        module, _, role = self.name.rpartition(".")
        return f"{module}.{part}.{role}"
