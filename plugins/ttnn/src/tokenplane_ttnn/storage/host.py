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

    def form(self, form: Form, *arguments: float) -> Tensor:
        if (form, arguments) not in self._forms:
            data = form.derive(self.array, *arguments)
            format = Format(data.shape, form.dtype, form.tiled)
            tensor = self._chip.allocate(format, self._memory)
            self._chip.upload(tensor, format, data)
            self._forms[form, arguments] = tensor, format
        return self._forms[form, arguments][0]

    def write(self, data: Array, start: int) -> None:
        super().write(data, start)
        for (form, arguments), (tensor, format) in self._forms.items():
            self._chip.upload(tensor, format, form.derive(self.array, *arguments))

    def free(self) -> None:
        self._forms.clear()
        self.derived.clear()

    def enter_l1(self) -> None:
        """For a page table, whose only form is the verbatim one."""
        self._move("l1")
        self.form(VERBATIM)

    def leave_l1(self) -> None:
        self._move(self.spec.memory)

    def _move(self, memory: str) -> None:
        self._memory = memory
        self._forms.clear()
        self._chip.note_placement()
