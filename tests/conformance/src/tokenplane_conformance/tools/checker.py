"""The extension behind `--check`. It stops at the first misuse of the contract, or value that is not finite."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

import tokenplane as tp
from tokenplane import Array, Buffer, Purpose, hookimpl, kernels
from tokenplane_conformance.oracle.step import CACHES, basic_kernels
from tokenplane_conformance.tools.page_ledger import CheckError, PageLedger, kernel_name
from tokenplane_conformance.tools.sampling_ledger import SamplingLedger, check_updates, tables_of, undefined_scores
from tokenplane_conformance.tools.state_ledger import StateLedger

Wrapper = Generator[None, Any, Any]
Rows = tuple[Buffer, range]


class Checker:
    """The backend still captures each trace, but its kernels then run one by one, so that each can be checked."""

    contract_version = 2

    def __init__(self) -> None:
        self._pages = PageLedger()
        self._states = StateLedger()
        self._sampling = SamplingLedger()
        self._padding: dict[Buffer, Array] = {}  # For each buffer that has a value, its rows that are undefined.
        self._copies: list[tuple[Any, Rows, Rows]] = []  # Event, source and target of those in flight.
        self._steps: dict[int, tp.Step] = {}  # By the identity of the backend's record.
        self._capturing = self._launching = False

    @hookimpl
    def device_opened(self, device: tp.Device) -> None:
        self._device = device

    @hookimpl
    def allocate(self, spec: tp.BufferSpec) -> None:
        self._use(f"allocating {spec}")

    @hookimpl(wrapper=True)
    def free(self, buffer: Buffer) -> Wrapper:
        result = yield  # The buffer is freed even if that was a mistake.
        self._padding.pop(buffer, None)
        self._pages.forget(buffer)
        self._states.forget(buffer)
        self._sampling.forget(buffer)
        self._use(f"freeing {buffer}", writes=[_whole(buffer)])
        return result

    @hookimpl
    def write(self, buffer: Buffer, data: Array | tp.QuantizedArray, start: int) -> None:
        self._use(f"writing {buffer}", writes=[(buffer, range(start, start + len(data)))])
        self._note_written(buffer, start, len(data))

    @hookimpl
    def adopt_packed(self, buffer: Buffer) -> None:
        self._note_written(buffer, 0, buffer.shape[0])

    @hookimpl
    def read(self, buffer: Buffer, start: int, stop: int) -> None:
        self._use(f"reading {buffer}", reads=[(buffer, range(start, stop))])

    @hookimpl(wrapper=True)
    def copy(
        self, source: Buffer, target: Buffer, source_start: int, target_start: int, count: int, stream: int | None
    ) -> Wrapper:
        read = source, range(source_start, source_start + count)
        written = target, range(target_start, target_start + count)
        self._use(f"copying {source}", reads=[read], writes=[written])
        positions = self._states.positions(*read)
        event = yield
        self._note_written(target, target_start, count)
        if source in self._padding and target in self._padding:
            self._padding[target][target_start:][:count] = self._padding[source][source_start:][:count]
        self._states.note(*written, positions)
        if stream is not None and event is not True:
            self._copies.append((event, read, written))
        return event

    @hookimpl
    def wait_event(self, event: Any) -> None:
        self._use("waiting for a copy")
        self._copies = [copy for copy in self._copies if copy[0] is not event]

    @hookimpl(wrapper=True)
    def event_done(self, event: Any) -> Wrapper:
        if done := (yield):
            self.wait_event(event)
        return done

    @hookimpl
    def synchronize(self) -> None:
        self._use("waiting for the device")
        self._copies.clear()

    @hookimpl(wrapper=True)
    def launch(self, kernel: kernels.Kernel) -> Wrapper:
        return (yield from self._checked(kernel))

    @hookimpl(wrapper=True)
    def launch_fallback(self, kernel: kernels.Kernel) -> Wrapper:
        return (yield from self._checked(kernel))

    @hookimpl(wrapper=True)
    def capture_trace(self, step: tp.Step) -> Wrapper:
        self._use("another capture")
        self._capturing = True
        try:
            record = yield
        finally:
            self._capturing = False
        self._steps[id(record)] = step
        return record

    @hookimpl
    def replay_trace(self, record: Any) -> bool:
        step = self._steps[id(record)]
        for kernel in step.kernels:
            self._device.launch(kernel)
        for buffer in {buffer for kernel in step.kernels for buffer in kernel.writes} - set(step.outputs):
            del self._padding[buffer]
        return True

    @hookimpl
    def release_trace(self, record: Any) -> None:
        self._steps.pop(id(record), None)

    @hookimpl
    def apply_l2_policy(self) -> None:
        self._use("applying an L2 policy")

    def _use(self, action: str, reads: Sequence[Rows] = (), writes: Sequence[Rows] = ()) -> None:
        if self._capturing:
            raise CheckError(f"{action} is illegal during a capture")
        for copy in self._copies:
            _, source, target = copy
            if _overlaps(target, [*reads, *writes]) or _overlaps(source, writes):
                self._copies.remove(copy)
                raise CheckError(
                    f"{action} races with the copy from {source[0]} to {target[0]}: wait for its event first"
                )
        for buffer, _ in reads:
            if buffer.spec.scratch and buffer not in self._padding and not self._launching:
                raise CheckError(f"{action}: {buffer} is scratch, and has no value outside the step that wrote it")

    def _note_written(self, buffer: Buffer, start: int, count: int) -> None:
        if not self._launching:  # A fallback moves its data with writes.
            self._padding.setdefault(buffer, np.zeros(buffer.shape[0], bool))[start : start + count] = False
            self._pages.trust(buffer, range(start, start + count))
            self._states.note(buffer, range(start, start + count))
            self._sampling.note(buffer, range(start, start + count))

    def _has_live_rows(self, kernel: kernels.Kernel) -> bool:
        """A warm-up launches the sampling kernels with none, before anything has written their inputs."""
        if not isinstance(kernel, kernels.Sample | kernels.LogProbabilities) or kernel.live is None:
            return True
        return bool(self._device.read(kernel.live)[0])

    def _checked(self, kernel: kernels.Kernel) -> Wrapper:
        reads = [_whole(buffer) for buffer in kernel.reads if buffer.spec.purpose is not Purpose.LORA_PAGES]
        if isinstance(kernel, kernels.Lora):
            reads += self._adapter_slots(kernel)
        self._use(f"launching {kernel_name(kernel)}", reads, list(map(_whole, kernel.writes)))
        for buffer, _ in reads if self._has_live_rows(kernel) else ():
            has_a_ledger = _is_cache(buffer) or buffer in tables_of(kernel)
            if buffer not in self._padding and buffer.device is self._device and not has_a_ledger:
                raise CheckError(f"{kernel_name(kernel)} reads {buffer}, which nothing has written")
        parts = basic_kernels([kernel])
        for part in parts:
            if isinstance(part, kernels.PagedKernel):
                self._pages.admit(part, self._device.read)
            elif isinstance(part, kernels.KVMove):
                self._pages.move(part, self._device.read)
            elif isinstance(part, kernels.StateKernel):
                self._states.admit(part, self._device.read)
            elif isinstance(part, kernels.Sample):
                self._sampling.admit(part, self._device.read)
            elif isinstance(part, kernels.Scatter):
                check_updates(part, self._device.read, self._padding)
            elif isinstance(part, kernels.PackedAttention):
                self._check_starts(part)
        self._launching = True
        try:
            result = yield
        finally:
            self._launching = False
        for part in parts:
            for buffer in part.writes:
                if not (_is_cache(buffer) or buffer in tables_of(part) or isinstance(part, kernels.Scatter)):
                    self._check_output(part, buffer)
        return result

    def _check_starts(self, kernel: kernels.PackedAttention) -> None:
        starts = self._device.read(kernel.starts)
        if starts[0] != 0:
            raise CheckError(f"{kernel_name(kernel)} needs its starts to begin at 0, not at {starts[0]}")
        if len(falls := np.flatnonzero(np.diff(starts) < 0)):
            before, after = starts[falls[0] :][:2]
            raise CheckError(f"{kernel_name(kernel)} needs starts that never fall, and {after} follows {before}")

    def _check_output(self, kernel: kernels.Kernel, out: Buffer) -> None:
        """Note which rows of an output are padding. The others must be finite."""
        padding = self._padding[out] = self._padding_after(kernel, out)
        undefined = padding[:, None]
        if isinstance(kernel, kernels.LogProbabilities):
            undefined = undefined | undefined_scores(kernel, self._device.read)
        values = self._device.read(out).astype(np.float32).reshape(len(padding), -1)
        if len(wrong := np.argwhere(~np.isfinite(values) & ~undefined)):
            row, column = wrong[0]
            raise CheckError(f"{kernel_name(kernel)} gave {values[row, column]} at [{row}, {column}] of {out}")

    def _adapter_slots(self, kernel: kernels.Lora) -> list[Rows]:
        """What the live rows read. Other adapters may be on their way to the same blocks."""
        read, used = self._device.read, []
        choices = read(kernel.choices)[: None if kernel.live is None else read(kernel.live)[0]]
        slots, ranks = (read(table)[:, kernel.module].tolist() for table in (kernel.pages.slots, kernel.pages.ranks))
        for adapter in set(choices.tolist()) - {-1}:
            elements = ranks[adapter] * (kernel.x.shape[1] + kernel.out.shape[1])
            if elements and (place := kernel.pages.locate(slots[adapter], elements)):
                used.append((place[0], range(place[1].start, place[1].stop)))
        return used

    def _padding_after(self, kernel: kernels.Kernel, out: Buffer) -> Array:
        """The rows of `out` that are undefined: those marked as padding, and those computed from such rows."""
        read, rows = self._device.read, out.shape[0]
        padding = np.zeros(rows, bool)
        if isinstance(kernel, kernels.PagedAttention):
            return np.asarray(read(kernel.batch.positions) < 0)
        if isinstance(kernel, kernels.PackedAttention):
            return np.asarray(np.arange(rows) >= read(kernel.starts)[-1])
        if isinstance(kernel, kernels.StateKernel):
            batch, padding = kernel.batch, ~padding
            for _, live, _ in batch.spans(read(batch.positions), read(batch.starts), read(batch.slots)):
                padding[live] = False
            return padding
        if isinstance(kernel, kernels.Rope):
            padding |= read(kernel.positions) < 0
        if isinstance(kernel, kernels.RowKernel) and kernel.live is not None:
            padding[read(kernel.live)[0] :] = True
        if isinstance(kernel, kernels.Gather):
            return np.asarray(padding | self._padding[kernel.x][read(kernel.indices)])
        if isinstance(kernel, kernels.Experts):
            padding |= self._padding.get(kernel.routing.logits, False)
        for name in ("x", "y", "base"):
            padding |= self._padding.get(getattr(kernel, name, None), False)  # type: ignore[arg-type]
        return padding


def _is_cache(buffer: Buffer) -> bool:
    return buffer.spec.purpose in CACHES


def _whole(buffer: Buffer) -> Rows:
    return buffer, range(buffer.shape[0])


def _overlaps(one: Rows, others: Sequence[Rows]) -> bool:
    return any(one[0] is buffer and one[1].start < rows.stop and rows.start < one[1].stop for buffer, rows in others)
