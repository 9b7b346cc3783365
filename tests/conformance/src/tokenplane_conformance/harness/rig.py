"""What every test is given: a device, and an account of what each of its buffers must hold."""

import copy
import math
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import attrs
import numpy as np

import tokenplane as tp
from tokenplane import Array, Buffer, BufferSpec, Purpose, QuantizedArray, kernels
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.oracle.int8_kv import as_stored
from tokenplane_conformance.oracle.page_tails import open_page_tails
from tokenplane_conformance.oracle.precision import Precision
from tokenplane_conformance.oracle.step import DEFINITIONS, check_step
from tokenplane_conformance.rules import NotDeclared, RuleBroken, TooLarge, expect
from tokenplane_conformance.running.messages import Envelope, Reach

INTEGER_POISON = -0x5A5A5A5A
_LARGEST_NEIGHBOUR = 1 << 18  # Elements.


class BufferRefused(tp.UnsupportedError):
    """The backend refused a buffer that is within what it declares."""


class Rig:
    """After each `run`, what the kernels wrote is checked against float64, and all else must be unchanged."""

    def __init__(self, claim: Claim, seed: Sequence[int], envelope: Envelope | None = None) -> None:
        self.claim, self.seed = claim, seed
        self.envelope = envelope or Envelope()
        self.reach: Reach | None = None
        """Set by a test of the envelope, for the report."""
        self.failed_at = ""
        """Set by a test that tries many cases, to name the one that failed."""
        self.rng = np.random.default_rng(seed)
        self.deadline = math.inf
        """On the monotonic clock. Past it the next transfer ends the test, for a device that moves rows very slowly."""
        self.capabilities = claim.capabilities
        self.precision = Precision.of(self.capabilities)
        self.chips = self.capabilities.tensor_parallel_size
        self.fallbacks: Counter[str] = Counter()
        """What ran, or was stored, on the fallback backend."""
        self.cleanup = ExitStack()
        self._state: dict[Buffer, Estimate] = {}
        self._quantized: dict[Buffer, QuantizedArray] = {}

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
        try:
            buffer = self.cleanup.enter_context(self.device.allocate(spec))
        except tp.UnsupportedError as error:
            raise BufferRefused(str(error)) from error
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

    def sparse(self, spec: BufferSpec, rows: Array, data: Array) -> Buffer:
        """A checked buffer of which only `rows`, in rising order, are written and read. So it may be huge."""
        buffer = self.allocate(spec)
        held = attrs.evolve(Estimate.exactly(as_stored(spec, data)), rows=rows)
        self.restore({buffer: held})
        return buffer

    def constant(self, data: Array) -> Buffer:
        return self.buffer(data, Purpose.CONSTANT)

    def weight(self, data: Array | QuantizedArray, dtype: str | None = None, shard_axis: int | None = None) -> Buffer:
        return self.buffer(data, Purpose.WEIGHT, dtype or self.capabilities.weight_dtypes[0], shard_axis=shard_axis)

    def indices(self, data: Any, bounds: range, name: str = "") -> Buffer:
        return self.buffer(data, Purpose.INPUT, "int32", bounds=bounds, name=name)

    def live(self, count: int, rows: int) -> Buffer:
        return self.indices([count], range(rows + 1), "live")

    def output(
        self,
        *shape: int,
        dtype: str | None = None,
        name: str = "out",
        scratch: bool = False,
        shard_axis: int | None = None,
    ) -> Buffer:
        """A poisoned buffer, allocated between two neighbours that nothing may write."""
        if scratch:
            dtype = self.precision.activation_dtype
            return self.allocate(BufferSpec(shape=shape, dtype=dtype, scratch=True, name=name, shard_axis=shard_axis))
        dtype = dtype or self.capabilities.activation_dtype
        poison = np.full(shape, INTEGER_POISON if dtype == "int32" else np.nan, tp.DTYPES[dtype])
        neighbour = poison[: max(1, _LARGEST_NEIGHBOUR // poison[0].size)]
        self.buffer(neighbour, dtype=dtype, name=f"the neighbour before {name}")
        out = self.buffer(poison, dtype=dtype, name=name, shard_axis=shard_axis)
        self.buffer(neighbour, dtype=dtype, name=f"the neighbour after {name}")
        return out

    def write(self, buffer: Buffer, data: Any, start: int = 0) -> None:
        if isinstance(data, QuantizedArray):
            self.note_quantized(buffer, data)
        else:
            data = as_stored(buffer.spec, data)
            self.note(buffer, data, start)
        self.device.write(buffer, data, start=start)

    def note(self, buffer: Buffer, data: Array, start: int = 0, slack: float = 0.0) -> None:
        """Record that the rows from `start` must now hold `data`."""
        if len(data) == buffer.shape[0] and not slack:
            self._state[buffer] = Estimate.exactly(np.array(data, buffer.spec.numpy_dtype))
            return
        before = self._state.get(buffer) or Estimate(np.zeros(buffer.shape), np.full(buffer.shape, np.inf))
        after = Estimate(before.value.astype(buffer.spec.numpy_dtype), before.slack.copy(), rows=before.rows)
        places = after.locate(np.arange(start, start + len(data)))
        after.value[places], after.slack[places] = data, slack
        self._state[buffer] = after

    def note_quantized(self, buffer: Buffer, data: QuantizedArray) -> None:
        """Record that a quantised buffer must now hold `data`."""
        kept = self._quantized[buffer] = copy.deepcopy(data)
        self._state[buffer] = Estimate.exactly(kept)

    def free_all(self) -> None:
        """Free every buffer so far, so that later kernels need not check that they are unchanged."""
        self.cleanup.close()
        self._state.clear()
        self._quantized.clear()

    def snapshot(self, buffers: Collection[Buffer]) -> dict[Buffer, Estimate]:
        """What those buffers must hold now."""
        return {buffer: self._state[buffer] for buffer in buffers}

    def restore(self, snapshot: Mapping[Buffer, Estimate]) -> None:
        """Write what a snapshot describes."""
        self._state.update(snapshot)
        for buffer, held in snapshot.items():
            for start, stop in _runs(buffer, held):
                self._check_deadline()
                place = held.locate(start)
                self.device.write(buffer, held.value[place : place + stop - start], start=start)

    def contents(self, buffer: Buffer) -> Array:
        """What the buffer held when it was last written or checked."""
        return self._state[buffer].value

    def read(self, buffer: Buffer, start: int = 0, stop: int | None = None) -> Array:
        if buffer.spec.quantization:
            found, written = self.device.read_quantized(buffer), self._quantized[buffer]
            is_unchanged = all(np.array_equal(getattr(found, name), array) for name, array in written.arrays.items())
            return self.contents(buffer) if is_unchanged else Estimate.exactly(found).value
        self._check_deadline()
        data = self.device.read(buffer, start=start, stop=stop)
        expect(data.dtype == buffer.spec.numpy_dtype, "a read gives the buffer's dtype", f"{data.dtype} from {buffer}")
        return data

    def read_checked_rows(self, buffer: Buffer) -> Array:
        """All of a buffer; or, of a sparse one, the rows that were written."""
        parts = [self.read(buffer, start, stop) for start, stop in _runs(buffer, self._state[buffer])]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def accept(self, buffer: Buffer) -> Array:
        """Read those rows, and record that they must stay as they are."""
        found = self.read_checked_rows(buffer)
        self._state[buffer] = attrs.evolve(Estimate.exactly(found), rows=self._state[buffer].rows)
        return found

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

    def verify(self, step: Sequence[kernels.Kernel], as_if: Mapping[Buffer, Array] | None = None) -> None:
        """The device has been given `step`. Scratch is not read, so it is judged by what follows from it.

        The oracle takes the index buffers in `as_if` to hold other values, and so judges only some of the rows.
        """
        if self.capabilities.whole_page_writes:
            open_page_tails(step, self._state)
        real = self.snapshot(as_if or ())
        for buffer, data in (as_if or {}).items():
            self.note(buffer, data)
        check_step(step, self._state, self._read_result, self.precision)
        self._state.update(real)
        written = {buffer for kernel in step for buffer in kernel.writes}
        self.verify_unchanged("a kernel changes nothing but its outputs", written)

    def verify_unchanged(self, rule: str, skipped: Collection[Buffer] = ()) -> None:
        for buffer, estimate in self._state.items():
            if not (buffer.freed or buffer.spec.scratch or buffer in skipped):
                estimate.check(self.read_checked_rows(buffer), rule, buffer)

    def _check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise TooLarge("too slow: it ran out of time (--dimension-seconds)")

    def _read_result(self, buffer: Buffer) -> Array | None:
        return None if buffer.spec.scratch else self.read_checked_rows(buffer)


def _runs(buffer: Buffer, held: Estimate) -> list[tuple[int, int]]:
    """The rows that `held` describes, as (start, stop) for each run of neighbours."""
    if held.rows is None:
        return [(0, buffer.shape[0])]
    runs = np.split(held.rows, np.flatnonzero(np.diff(held.rows) > 1) + 1)
    return [(int(run[0]), int(run[-1]) + 1) for run in runs]
