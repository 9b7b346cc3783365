"""How each kind of buffer is held. An instance of one of these classes is a buffer's handle."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tokenplane import Array, BufferSpec, InvalidInputError, Purpose
from tokenplane_ttnn.chip import Chip, Format
from tokenplane_ttnn.limits import MAX_MERGED_WIDTH, TABLE_ALIGNMENT, TILE
from tokenplane_ttnn.options import TtnnOptions
from tokenplane_ttnn.sdk import NotWarm, Tensor, ttnn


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


class Resident:
    """One tensor at a fixed address, with its elements in the buffer's order."""

    def __init__(self, chip: Chip, spec: BufferSpec, format: Format, memory: str) -> None:
        self.spec, self.format, self.memory = spec, format, memory
        self._chip = chip
        self._home_memory = memory
        self._home: Tensor = None  # Kept while it is in L1, so that the way back cannot fail.
        self.tensor: Tensor = None if spec.scratch else chip.allocate(format, memory)

    def write(self, data: Array, start: int) -> None:
        if len(data) < self.spec.shape[0]:  # ttnn transfers whole tensors only.
            whole = self._download()
            whole[start : start + len(data)] = data
            data = whole
        self._upload(data)

    def read(self, start: int, stop: int) -> Array:
        return self._download()[start:stop].astype(self.spec.numpy_dtype, order="C")

    def free(self) -> None:
        self.tensor = self._home = None

    def enter_l1(self) -> None:
        near = self._chip.allocate(self.format, "l1")
        ttnn.copy(self.tensor, near)
        self._home, self.tensor, self.memory = self.tensor, near, "l1"

    def leave_l1(self) -> None:
        if self._home is not None:
            ttnn.copy(self.tensor, self._home)
            self.tensor, self._home = self._home, None
        self.memory = self._home_memory
        self._chip.note_placement()

    def _upload(self, data: Array) -> None:
        self._chip.upload(self.tensor, self.format, data)

    def _download(self) -> Array:
        return self._chip.download(self.tensor, self.format).reshape(self.spec.shape)


class Matrix(Resident):
    """A weight, as [1, matrices, inputs, outputs]. It is one matrix, or one for each expert or head."""

    def stacked(self, count: int) -> Tensor:
        """The weight as `count` matrices. Its spec does not give that number, so its first kernel does."""
        if self.format.shape[1] != count:
            self._restack(count)
        return self.tensor

    def _restack(self, count: int) -> None:
        """Lay the weight out anew, through the host. It is unchanged if there is no room for the new tensor."""
        if self._chip.capturing:
            raise NotWarm(f"{self.spec} is not laid out as {count} matrices yet")
        outputs, inputs = self.spec.shape
        format = self.format._replace(shape=(1, count, inputs, outputs // count))
        tensor = self._chip.allocate(format, self._home_memory)
        data, was_moved_to_l1 = self._download(), self._home is not None
        self.format, self.tensor, self.memory, self._home = format, tensor, self._home_memory, None
        self._upload(data)
        if was_moved_to_l1:
            self.enter_l1()

    def _upload(self, data: Array) -> None:
        _, count, inputs, outputs = self.format.shape
        super()._upload(data.reshape(count, outputs, inputs).swapaxes(1, 2))

    def _download(self) -> Array:
        return self._chip.download(self.tensor, self.format).swapaxes(2, 3).reshape(self.spec.shape)


class Pages(Resident):
    """Keys or values. A cache is too large to cross whole for the sake of a few pages."""

    def write(self, data: Array, start: int) -> None:
        (count, heads, _, size), chip = data.shape, self._chip
        if count < self.spec.shape[0]:
            table = np.full((1, count + -count % TABLE_ALIGNMENT), -1)
            table[0, :count] = range(start, start + count)
            tokens = data.swapaxes(0, 1).reshape(1, heads, -1, size)
            staged = []
            for array, dtype, tiled in ((tokens, self.format.dtype, True), (table, "int32", False)):
                format = Format(array.shape, dtype, tiled)
                staged.append(chip.temporary(format))
                chip.upload(staged[-1], format, array)
            ttnn.experimental.paged_fill_cache(self.tensor, *staged, batch_idx=0)
        elif data.view(np.uint16).any():
            self._upload(data)
        else:  # A new cache is zeroed, and tiling gigabytes on the host would take a minute.
            ttnn.fill(self.tensor, 0.0, output_tensor=self.tensor)

    def read(self, start: int, stop: int) -> Array:
        if stop - start == self.spec.shape[0]:
            return super().read(start, stop)
        pages = ttnn.slice(self.tensor, [start, 0, 0, 0], [stop, *self.spec.shape[1:]])
        return self._chip.download(pages, self.format).astype(self.spec.numpy_dtype)


class Rows(Resident):
    """What kernels compute, as [1, 1, rows, width].

    Loose scratch is whichever tensor an op last returned. That may be split, as [1, heads, rows, head size],
    and stays so from one op that wants heads to the next. Scratch that must outlive a replay is pinned.
    """

    def __init__(self, chip: Chip, spec: BufferSpec, format: Format, memory: str) -> None:
        super().__init__(chip, spec, format, memory)
        self.loose = spec.scratch

    def rows(self) -> Tensor:
        if self.tensor is None:
            raise InvalidInputError(f"{self.spec} is scratch, and has no value in this step")
        return self._merged(self.tensor)

    def heads(self, size: int) -> Tensor:
        if self.tensor is not None and self.tensor.shape[3] == size:
            return self.tensor
        count = self.format.shape[3] // size
        if count == 1:
            return self.rows()
        if size % TILE:  # The op below moves whole tiles.
            by_row = ttnn.reshape(self.rows(), (1, self.format.shape[2], count, size), memory_config=self._chip.dram)
            return ttnn.transpose(by_row, 1, 2)
        return ttnn.experimental.nlp_create_qkv_heads(
            self.rows(), num_heads=count, num_kv_heads=0, transpose_k_heads=False, memory_config=self._chip.dram
        )[0]

    def store(self, result: Tensor) -> None:
        if not self.loose:
            ttnn.copy(self._merged(result), self.tensor)
        elif result.memory_config() == (wanted := self._chip.memories[self.memory]):
            self.tensor = result
        else:
            self.tensor = ttnn.to_memory_config(result, wanted)

    def pin(self) -> None:
        if self.loose:
            value, self.tensor = self.tensor, self._chip.allocate(self.format, self._home_memory)
            self.loose = False
            if value is not None:
                self.store(value)
            if self.memory != self._home_memory:
                super().enter_l1()

    def write(self, data: Array, start: int) -> None:
        self.pin()  # The host writes scratch between two parts of a split step.
        super().write(data, start)

    def enter_l1(self) -> None:
        if self.loose:
            self.memory = "l1"
            self._chip.note_placement()
        else:
            super().enter_l1()

    def leave_l1(self) -> None:
        super().leave_l1()
        if self.loose and self.tensor is not None:
            self.store(self.tensor)

    def _download(self) -> Array:
        if self.tensor is None:
            return np.zeros(self.spec.shape, self.format.host_dtype)
        return self._chip.download(self.tensor, self.format).swapaxes(1, 2).reshape(self.spec.shape)

    def _merged(self, tensor: Tensor) -> Tensor:
        _, heads, rows, size = tensor.shape
        if heads == 1:
            return tensor
        if size % TILE:  # The op below moves whole tiles.
            by_row = ttnn.transpose(tensor, 1, 2, memory_config=self._chip.dram)
            return ttnn.reshape(by_row, (1, 1, rows, heads * size))
        if heads * size <= MAX_MERGED_WIDTH:
            return ttnn.experimental.nlp_concat_heads(tensor, memory_config=self._chip.dram)
        # Too wide for one op: merge groups of heads, and put the groups side by side.
        group, dram = max(1, MAX_MERGED_WIDTH // size), self._chip.dram
        parts = []
        for first in range(0, heads, group):
            stop = min(first + group, heads)
            parts.append(self._merged(ttnn.slice(tensor, [0, first, 0, 0], [1, stop, rows, size], memory_config=dram)))
        return ttnn.concat(parts, dim=3, memory_config=dram)


def make_storage(chip: Chip, spec: BufferSpec, options: TtnnOptions) -> OnHost | Resident:
    shape, memory = spec.shape, spec.memory
    if memory == "host":
        return OnHost(spec)
    if spec.purpose in (Purpose.RECURRENT_STATE, Purpose.CONV_STATE):  # Only the fallback, on the host, reads them.
        return OnHost(spec)
    if spec.purpose is Purpose.CONSTANT or spec.bounds is not None:
        return Mirrored(chip, spec)
    if spec.purpose is Purpose.WEIGHT:
        return Matrix(chip, spec, Format((1, 1, shape[1], shape[0]), options.weight_dtype), memory)
    if spec.purpose is Purpose.EMBEDDING:  # A lookup would untile a tiled table in every step.
        return Resident(chip, spec, Format(shape, "bfloat16", tiled=False), memory)
    if spec.purpose is Purpose.PAGED_KV:
        return Pages(chip, spec, Format(shape, options.kv_dtype), memory)
    if spec.scratch and shape[0] <= TILE and options.activation_memory == "l1":
        memory = "l1"
    dtype = "float32" if spec.dtype == "float16" else spec.dtype
    return Rows(chip, spec, Format((1, 1, shape[0], math.prod(shape[1:])), dtype), memory)
