"""Faults that show only over time, or only in a replay: rings and ids that wrap, and records that go stale."""

import itertools

import numpy as np

from tests.conformance_selftest.backends.broken_indices import low_bits, sweep_of
from tests.conformance_selftest.backends.broken_paged import with_batch
from tests.conformance_selftest.backends.broken_sizes import seeing_at_most
from tests.conformance_selftest.backends.registry import caught_by
from tests.support.low_precision import rounded
from tests.support.sound_backends import Plain, Queued, Tiled, held
from tokenplane import Purpose, hookimpl, kernels


@caught_by(sweep_of("launch-queued_launches", "traces"))
class StagesInputsInARingOf1024(Queued):
    """It takes the next entry of the ring without waiting for the write that is still queued from it."""

    def __init__(self, index, options):
        super().__init__(index, options)
        self._entries = itertools.cycle(range(1024))
        self._staged = {}

    @hookimpl
    def write(self, buffer, data, start):
        if buffer.spec.purpose is not Purpose.INPUT:
            return super().write(buffer, data, start)
        entry = (next(self._entries), data.shape, data.dtype)  # Only like overwrites like, so that nothing raises.
        self._staged[entry] = data.copy()
        return self.queue.append(lambda: Plain.write(self, buffer, self._staged[entry], start))


@caught_by(sweep_of("stream-queued_copies", "buffers"))
class OverwritesTheOldestOf64QueuedCopies(Queued):
    def __init__(self, index, options):
        super().__init__(index, options)
        self._copies = []

    @hookimpl
    def copy(self, source, target, source_start, target_start, count, stream):
        event = super().copy(source, target, source_start, target_start, count, stream)
        if stream is not None:
            self._copies = [queued for queued in (*self._copies, event) if queued in self.queue]
            if len(self._copies) > 64:
                self.queue.remove(self._copies[0])
        return event


@caught_by(sweep_of("replay-replays", "traces"))
class SkipsAReplayWhenIts11BitFenceWraps(Plain):
    """A fence of 0 reads as work that is already done."""

    fence = 0

    @hookimpl
    def replay_trace(self, record):
        self.fence = (self.fence + 1) % 2**11
        if self.fence:
            super().replay_trace(record)


@caught_by(sweep_of("step-kernels", "traces"))
class RecordsAtMost1024Kernels(Tiled):
    @hookimpl
    def replay_trace(self, record):
        (step,) = record
        Plain.replay_trace(self, step.kernels[:1024])


@caught_by(sweep_of("capture-live_traces", "traces"))
class EvictsTheOldestOf64LiveTraces(Plain):
    """An evicted trace is not captured again, so its replay does nothing."""

    live = ()

    @hookimpl
    def capture_trace(self, step):
        record = super().capture_trace(step)
        self.live = (*self.live, record)[-64:]
        return record

    @hookimpl
    def replay_trace(self, record):
        if any(kept is record for kept in self.live):
            super().replay_trace(record)

    @hookimpl
    def release_trace(self, record):
        self.live = tuple(kept for kept in self.live if kept is not record)


@caught_by(sweep_of("capture-captures", "traces"))
class NumbersItsTracesIn8Bits(Plain):
    """The 257th capture takes the id of the first, even if that one is still live."""

    def __init__(self, index, options):
        super().__init__(index, options)
        self._ids = itertools.cycle(range(256))
        self._records = {}

    @hookimpl
    def capture_trace(self, step):
        trace_id = next(self._ids)
        self._records[trace_id] = super().capture_trace(step)
        return [trace_id]

    @hookimpl
    def replay_trace(self, record):
        (trace_id,) = record
        super().replay_trace(self._records[trace_id])


@caught_by(sweep_of("PagedAttention_decode-context"))
class FreezesTheSplitsOfTheContextThatItCaptured(Plain):
    split = 4096

    @hookimpl
    def capture_trace(self, step):
        return [self._with_fixed_splits(kernel) for kernel in step.kernels]

    def _with_fixed_splits(self, kernel):
        if not isinstance(kernel, kernels.PagedAttention):
            return kernel
        last_position = max(0, int(held(kernel.batch.positions).max()))
        splits = last_position // self.split + 1
        return seeing_at_most(kernel, splits * self.split)


@caught_by(sweep_of("PagedAttention_decode-blocks"))
class PatchesARecordWith16BitBlockIds(Plain):
    @hookimpl
    def replay_trace(self, record):
        for kernel in record:
            if isinstance(kernel, kernels.PagedAttention):
                self.launch(with_batch(kernel, table=low_bits(held(kernel.batch.table), 16)))
            else:
                self.launch(kernel)


@caught_by(sweep_of("qwen3_5_text-tokens", "models"))
class KeepsStatesInBfloat16After256Replays(Plain):
    """Like a compiler that swaps in a faster kernel once a trace is hot."""

    replays = 0

    @hookimpl
    def replay_trace(self, record):
        super().replay_trace(record)
        self.replays += 1
        if self.replays <= 256:
            return
        for kernel in record:
            if isinstance(kernel, kernels.GatedDelta):
                held(kernel.state)[:] = rounded(held(kernel.state), "bfloat16")


@caught_by(sweep_of("launch-queued_launches", "traces"))
class SkipsALaunchWhenIts16BitFenceWraps(Plain):
    fence = 0

    @hookimpl
    def launch(self, kernel):
        self.fence = (self.fence + 1) % 2**16
        if self.fence:
            super().launch(kernel)


@caught_by(sweep_of("transfer-queued_bytes", "buffers"))
class StagesSmallWritesInARingOf8MiB(Queued):
    def __init__(self, index, options):
        super().__init__(index, options)
        self._ring, self._top = np.zeros(8 << 20, np.uint8), 0

    @hookimpl
    def write(self, buffer, data, start):
        if not isinstance(data, np.ndarray) or data.nbytes > 1 << 20:
            return super().write(buffer, data, start)
        if self._top + data.nbytes > len(self._ring):
            self._top = 0
        staged = self._ring[self._top : self._top + data.nbytes].view(data.dtype).reshape(data.shape)
        staged[:] = data
        self._top += data.nbytes
        return self.later(Plain.write, buffer, staged, start)
