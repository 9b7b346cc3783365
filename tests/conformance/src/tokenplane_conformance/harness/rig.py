"""What every test is given: a device, and an account of what each of its buffers must hold."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

import tokenplane as tp
from tokenplane import Array, Buffer, BufferSpec, Purpose, QuantizedArray, kernels
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.oracle.page_tails import open_page_tails
from tokenplane_conformance.oracle.precision import Precision
from tokenplane_conformance.oracle.step import DEFINITIONS, check_step
from tokenplane_conformance.rules import NotDeclared, RuleBroken, expect

INTEGER_POISON = -0x5A5A5A5A


class Rig:
    """After each `run`, what the kernels wrote is checked against float64, and all else must be unchanged."""

    def __init__(self, claim: Claim, seed: Sequence[int]) -> None:
        self.claim = claim
        self.rng = np.random.default_rng(seed)
        self.capabilities = claim.capabilities
        self.precision = Precision.of(self.capabilities)
        self.fallbacks: Counter[str] = Counter()
        """What ran, or was stored, on the fallback backend."""
        self.cleanup = ExitStack()
        self._state: dict[Buffer, Estimate] = {}

    @property
    def device(self) -> tp.Device:
        return self.claim.device()

    def normal(self, *shape: int, scale: float = 1.0) -> Array:
        return self.rng.standard_normal(shape) * scale

    def rows(self, wanted: int) -> int:
        """`wanted`, cut to the declared limit."""
        return min(wanted, self.capabilities.max_rows or wanted)

    # Buffers

    def allocate(self, spec: BufferSpec) -> Buffer:
        """A buffer that is freed after the test. Past a declared limit it must be refused, and the test ends."""
        try:
            self.capabilities.check_buffer(spec, "the backend")
        except tp.UnsupportedError as limit:
            try:
                self.device.allocate(spec)
            except tp.UnsupportedError:
                self.verify_unchanged("a refused allocation changes nothing")
                raise NotDeclared(str(limit)) from None
            raise RuleBroken(f"rule: a buffer past a declared limit is refused\nfound: {limit}") from None
        buffer = self.cleanup.enter_context(self.device.allocate(spec))
        if buffer.device is not self.device:
            self.fallbacks["storage"] += 1
        return buffer

    def buffer(self, data: Any, purpose: Purpose = Purpose.ACTIVATION, dtype: str | None = None, **spec: Any) -> Buffer:
        """A checked buffer that holds `data`, by default as activations."""
        if isinstance(data, QuantizedArray):
            spec["quantization"] = data.format
        dtype = dtype or self.capabilities.activation_dtype
        shape = data.shape if isinstance(data, QuantizedArray) else np.shape(data)
        buffer = self.allocate(BufferSpec(shape=shape, dtype=dtype, purpose=purpose, **spec))
        self.write(buffer, data)
        return buffer

    def constant(self, data: Array) -> Buffer:
        return self.buffer(data, Purpose.CONSTANT)

    def weight(self, data: Array | QuantizedArray, dtype: str | None = None) -> Buffer:
        return self.buffer(data, Purpose.WEIGHT, dtype or self.capabilities.weight_dtypes[0])

    def indices(self, data: Any, bounds: range, name: str = "") -> Buffer:
        return self.buffer(data, Purpose.INPUT, "int32", bounds=bounds, name=name)

    def live(self, count: int, rows: int) -> Buffer:
        return self.indices([count], range(rows + 1), "live")

    def output(self, *shape: int, dtype: str | None = None, name: str = "out", scratch: bool = False) -> Buffer:
        """A poisoned buffer, allocated between two neighbours that nothing may write."""
        if scratch:
            return self.allocate(
                BufferSpec(shape=shape, dtype=self.precision.activation_dtype, scratch=True, name=name)
            )
        poison = np.full(shape, INTEGER_POISON if dtype == "int32" else np.nan)
        names = (f"the neighbour before {name}", name, f"the neighbour after {name}")
        return [self.buffer(poison, dtype=dtype, name=each) for each in names][1]

    def write(self, buffer: Buffer, data: Any, start: int = 0) -> None:
        if isinstance(data, QuantizedArray):
            self._state[buffer] = Estimate.exactly(data)
        else:
            data = np.asarray(data).astype(buffer.spec.numpy_dtype)
            self.note(buffer, data, start)
        self.device.write(buffer, data, start=start)

    def note(self, buffer: Buffer, data: Array, start: int = 0, slack: float = 0.0) -> None:
        """Record that the rows from `start` must now hold `data`."""
        before = self._state.get(buffer) or Estimate(np.zeros(buffer.shape), np.full(buffer.shape, np.inf))
        after = self._state[buffer] = Estimate(before.value.astype(buffer.spec.numpy_dtype), before.slack.copy())
        after.value[start : start + len(data)], after.slack[start : start + len(data)] = data, slack

    def contents(self, buffer: Buffer) -> Array:
        """What the buffer held when it was last written or checked."""
        return self._state[buffer].value

    def read(self, buffer: Buffer, start: int = 0, stop: int | None = None) -> Array:
        if buffer.spec.quantization:
            return Estimate.exactly(self.device.read_quantized(buffer)).value
        data = self.device.read(buffer, start=start, stop=stop)
        expect(data.dtype == buffer.spec.numpy_dtype, "a read gives the buffer's dtype", f"{data.dtype} from {buffer}")
        return data

    # Running and checking

    def expected(self, kernel: kernels.Kernel) -> dict[Buffer, Estimate]:
        """What a basic kernel would give if it ran now."""
        with np.errstate(all="ignore"):
            return DEFINITIONS[type(kernel)][0](kernel, self._state, self.precision)

    def run(self, *step: kernels.Kernel) -> None:
        for kernel in step:
            self.device.launch(kernel)
        self.verify(step)

    def replay(self, trace: tp.Trace, step: Sequence[kernels.Kernel]) -> None:
        self.device.replay(trace)
        self.verify(step)

    def verify(self, step: Sequence[kernels.Kernel]) -> None:
        """The device has been given `step`. Scratch is not read, so it is judged by what follows from it."""
        if self.capabilities.whole_page_writes:
            open_page_tails(step, self._state)
        check_step(step, self._state, lambda buffer: None if buffer.spec.scratch else self.read(buffer), self.precision)
        written = {buffer for kernel in step for buffer in kernel.writes}
        self.verify_unchanged("a kernel changes nothing but its outputs", written)

    def verify_unchanged(self, rule: str, skipped: Collection[Buffer] = ()) -> None:
        for buffer, estimate in self._state.items():
            if not (buffer.freed or buffer.spec.scratch or buffer in skipped):
                estimate.check(self.read(buffer), rule, buffer)
