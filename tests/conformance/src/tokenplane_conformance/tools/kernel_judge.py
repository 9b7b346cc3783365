"""Checks each kernel of a real model against float64, for `tokenplane compare`."""

from collections.abc import Generator
from typing import Any

import tokenplane as tp
from tokenplane import hookimpl, kernels
from tokenplane_conformance.oracle import own_formats
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.oracle.page_tails import open_page_tails
from tokenplane_conformance.oracle.precision import Precision
from tokenplane_conformance.oracle.step import WrongResult, check_step
from tokenplane_conformance.rules import RuleBroken

# A trained model's sums are less like a random walk than the suite's, so a kernel gets this many times its slack.
_KERNEL_MARGIN = 4

Wrapper = Generator[None, Any, Any]


class KernelJudge:
    """An extension that checks each kernel on the inputs that it really got, so no error is blamed on a later one."""

    contract_version = 2

    def __init__(self) -> None:
        self.checked = 0
        self.divergence: str | None = None
        self.saw_quantized_weights = self.saw_own_formats = False
        self._weights_checked = 0
        self._step = 0
        self._first_table: tp.Buffer | None = None

    def counts(self) -> str:
        """What it has checked so far."""
        weights = f"{self._weights_checked} weights checked"
        return f"{weights}, step {self._step}, {self.checked} kernels checked" if self._step else weights

    @hookimpl
    def device_opened(self, device: tp.Device) -> None:
        self._device, self._precision = device, Precision.of(device.capabilities)

    @hookimpl
    def capture_trace(self, step: tp.Step) -> tp.Step:
        return step

    @hookimpl(wrapper=True)
    def write(self, buffer: tp.Buffer, data: tp.Array | tp.QuantizedArray) -> Wrapper:
        result = yield
        loaded = buffer.spec.purpose in (tp.Purpose.WEIGHT, tp.Purpose.EMBEDDING, tp.Purpose.CONSTANT)
        if loaded and data.shape == buffer.shape and self.divergence is None:
            self.saw_quantized_weights |= isinstance(data, tp.QuantizedArray)
            self.saw_own_formats |= buffer.spec.own_format is not None
            try:
                self._check_loaded(buffer, data)
            except RuleBroken as error:
                self.divergence = f"First divergence: the weight {buffer.spec.name}, as it was loaded\n{error}"
            self._weights_checked += 1
        return result

    @hookimpl
    def launch_fallback(self, kernel: kernels.Kernel) -> None:
        self._count_step(kernel)

    @hookimpl(wrapper=True)
    def launch(self, kernel: kernels.Kernel) -> Wrapper:
        self._count_step(kernel)
        if self.divergence is not None:
            return (yield)
        state = {buffer: self._held(buffer) for buffer in kernel.reads}
        if self._device.capabilities.whole_page_writes:
            open_page_tails([kernel], state)
        result = yield
        try:
            check_step([kernel], state, self._device.read, self._precision, _KERNEL_MARGIN)
        except WrongResult as error:
            scope, _, name = error.kernel.label.partition(".")
            where = f"layer {name.partition('.')[0]}" if scope == "layers" else "outside the layers"
            whole = "" if error.kernel is kernel else f", within {type(kernel).__name__}"
            # A Scatter prepares the inputs of a step, so it comes before the embedding that starts it.
            step = self._step + isinstance(kernel, kernels.Scatter)
            self.divergence = (
                f"First divergence: {where}, kernel {type(error.kernel).__name__} ({error.kernel.label}{whole}), "
                f"in step {step}\n{error}"
            )
        self.checked += 1
        return result

    def _check_loaded(self, buffer: tp.Buffer, data: tp.Array | tp.QuantizedArray) -> None:
        rule = "a buffer holds exactly what was written to it"
        if isinstance(data, tp.QuantizedArray):
            found = self._device.read_quantized(buffer).arrays
            for name, array in data.arrays.items():
                Estimate.exactly(array).check(found[name], rule, f"{name} of {buffer}")
        elif buffer.spec.own_format is not None:
            bits = self._device.capabilities.own_formats[buffer.spec.own_format]
            own_formats.kept_in(bits, data).check(self._device.read(buffer), own_formats.RULE, buffer)
        else:
            held = self._device.read(buffer)
            if not (data == held).all():
                Estimate.exactly(data).check(held, rule, buffer)

    def _count_step(self, kernel: kernels.Kernel) -> None:
        """A step starts with its embedding, or with the first part of one that is split over several buffers."""
        if isinstance(kernel, kernels.Embedding):
            self._first_table = self._first_table or kernel.table
            self._step += kernel.table is self._first_table

    def _held(self, buffer: tp.Buffer) -> Estimate:
        device = self._device
        return Estimate.exactly(device.read_quantized(buffer) if buffer.spec.quantization else device.read(buffer))
