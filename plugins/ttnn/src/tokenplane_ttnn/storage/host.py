"""Buffers whose contents the host keeps."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from tokenplane import Array, BufferSpec
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.sdk import Tensor


class OnHost:
    """A buffer in host memory, which no op reads."""

    def __init__(self, spec: BufferSpec) -> None:
        self.spec = spec
        self.array: Array = np.zeros(spec.shape, spec.numpy_dtype)

    def write(self, data: Array, start: int) -> None:
        self.array[start : start + len(data)] = data

    def read(self, start: int, stop: int) -> Array:
        return self.array[start:stop].copy()

    def free(self) -> None:
        pass


class Form(NamedTuple):
    """One way in which ops take a constant or an index buffer."""

    dtype: str
    tiled: bool
    derive: Callable[..., Array]


VERBATIM = Form("int32", False, np.asarray)
ROW = Form("bfloat16", True, lambda vector: vector.reshape(1, 1, 1, -1))


class Mirrored(OnHost):
    """A buffer that only the host writes: a constant, or indices.

    Ops want the same positions as int32, as uint32 without -1, and as a mask. So the host keeps the contents,
    each form gets a tensor when a kernel first asks for it, and a write refreshes them all in place.
    """

    def __init__(self, chip: Chip, spec: BufferSpec) -> None:
        super().__init__(spec)
        self._chip = chip
        self._memory = spec.memory
        self._forms: dict[tuple[Form, tuple[float, ...]], tuple[Tensor, Format]] = {}
        self.derived: dict[Hashable, Any] = {}
        """What kernels derive from this buffer together with others. It lives as long as the buffer."""
        self._views: dict[Hashable, _OnEachChip] = {}

    def form(self, form: Form, *arguments: float) -> Tensor:
        if (form, arguments) not in self._forms:
            shards = self._shards(form, arguments)
            format = Format(shards[0].shape, form.dtype, form.tiled)
            tensor = self._chip.allocate(format, self._memory)
            self._chip.upload_shards(tensor, format, shards)
            self._forms[form, arguments] = tensor, format
        return self._forms[form, arguments][0]

    def on_each_chip(self, take: Callable[[Array, int, int], Array], argument: int) -> "Mirrored":
        """The same buffer, with forms in which chip i of a mesh has `take(contents, i, argument)`."""
        if (take, argument) not in self._views:
            self._views[take, argument] = _OnEachChip(self._chip, self, take, argument)
        return self._views[take, argument]

    def write(self, data: Array, start: int) -> None:
        super().write(data, start)
        for view in (self, *self._views.values()):
            view._refresh()

    def free(self) -> None:
        self._forms.clear()
        self.derived.clear()
        self._views.clear()

    def enter_l1(self) -> None:
        """For a page table, whose only form is the verbatim one."""
        self._move("l1")
        self.form(VERBATIM)

    def leave_l1(self) -> None:
        self._move(self.spec.memory)

    def _shards(self, form: Form, arguments: tuple[float, ...]) -> list[Array]:
        """A form's array for each chip, or one for all of them."""
        return [form.derive(self.array, *arguments)]

    def _refresh(self) -> None:
        for (form, arguments), (tensor, format) in self._forms.items():
            self._chip.upload_shards(tensor, format, self._shards(form, arguments))

    def _move(self, memory: str) -> None:
        self._memory = memory
        self._forms.clear()
        self._chip.note_placement()


class _OnEachChip(Mirrored):
    def __init__(self, chip: Chip, source: Mirrored, take: Callable[[Array, int, int], Array], argument: int) -> None:
        super().__init__(chip, source.spec)
        self.array = source.array
        self._take = take
        self._argument = argument

    def _shards(self, form: Form, arguments: tuple[float, ...]) -> list[Array]:
        taken = (self._take(self.array, index, self._argument) for index in range(self._chip.count))
        return [form.derive(own, *arguments) for own in taken]
