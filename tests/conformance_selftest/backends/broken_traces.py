"""Faults in trace capture."""

from contextlib import suppress

import tokenplane as tp
from tests.conformance_selftest.backends.registry import caught_by
from tests.support.sound_backends import Plain, Queued, held, holding
from tokenplane import Purpose, hookimpl, kernels

REPLAY, RELEASE = "traces/test_replay.py", "traces/test_release.py"


class NeverChecksItsTables(Plain):
    """Sound. As on real hardware, a wrong column then gives a wrong number and no error."""

    @hookimpl
    def fill_page_table(self, request):
        return request.table(0)

    def compute(self, kernel):
        with suppress(IndexError):
            super().compute(kernel)


def freezing(name, is_frozen):
    """A backend whose records keep what some inputs held at the capture."""

    @hookimpl
    def capture_trace(self, step):
        frozen = {buffer: holding(buffer, held(buffer).copy()) for buffer in step.inputs if is_frozen(buffer.spec)}
        return [kernel.with_buffers(lambda buffer: frozen.get(buffer, buffer)) for kernel in step.kernels]

    return caught_by(REPLAY)(type(name, (NeverChecksItsTables,), {"capture_trace": capture_trace}))


FreezesTheLengths = freezing("FreezesTheLengths", lambda spec: spec.name == "positions")
freezing("FreezesThePageTable", lambda spec: spec.name.endswith("table"))
freezing("FreezesTheLiveRows", lambda spec: spec.name == "live")
freezing("FreezesWhereSequencesStart", lambda spec: spec.name == "starts")
freezing("FreezesTheTemperatures", lambda spec: spec.name == "temperatures")
freezing("FreezesTheOutputRows", lambda spec: spec.name == "kept rows")
freezing("FoldsWeightsIntoConstants", lambda spec: spec.purpose is Purpose.WEIGHT)
freezing("FreezesTheTreeMask", lambda spec: spec.name == "mask")


@caught_by(REPLAY)
class RunsTheStepAsItCaptures(Plain):
    @hookimpl
    def capture_trace(self, step):
        self.replay_trace(step.kernels)
        return super().capture_trace(step)


@caught_by(REPLAY)
class ReusesTheRecordOfAStepOfTheSameShape(Plain):
    def __init__(self, index, options):
        super().__init__(index, options)
        self._records = {}

    @hookimpl
    def capture_trace(self, step):
        shape = tuple(buffer.spec for buffer in step.inputs)
        if not self._records.get(shape):
            self._records[shape] = super().capture_trace(step)
        return self._records[shape]


@caught_by(REPLAY)
class MergesEqualKernels(Plain):
    @hookimpl
    def capture_trace(self, step):
        return list(dict.fromkeys(step.kernels))


@caught_by(REPLAY)
class RecordsAtMost128Kernels(Plain):
    @hookimpl
    def capture_trace(self, step):
        return list(step.kernels[:128])


@caught_by(REPLAY)
class DropsScratchThatALaterPartNeeds(Plain):
    @hookimpl
    def replay_trace(self, record):
        super().replay_trace(record)
        for buffer in (buffer for kernel in record for buffer in kernel.writes if buffer.spec.scratch):
            held(buffer)[:] = 0


@caught_by(REPLAY)
class ReplaysOnlyWhenSomethingWaits(Queued):
    def __init__(self, index, options):
        super().__init__(index, options)
        self._replays = []

    @hookimpl
    def replay_trace(self, record):
        self._replays += record

    @hookimpl
    def synchronize(self):
        super().replay_trace(self._replays)
        self._replays.clear()
        super().synchronize()


@caught_by(REPLAY)
class ReplaysPaddingRowsIntoBlock0(Plain):
    @hookimpl
    def replay_trace(self, record):
        super().replay_trace(record)
        for write in (kernel.write for kernel in record if isinstance(kernel, kernels.RopeKVWrite)):
            if (held(write.batch.positions) < 0).any():
                held(write.key_cache)[0, :, 0] = 0


class KeepsRecordsOnTheDevice(Plain):
    """Sound: a record takes memory for each kernel, and gives it back."""

    @hookimpl
    def capture_trace(self, step):
        record = []
        for kernel in step.kernels:
            if self._used + 256 > self._total:
                self.abandon(record)
                raise tp.OutOfMemoryError("no room for the record")
            self._used += 256
            record.append(kernel)
        return record

    def abandon(self, record):
        self.release_trace(record)

    @hookimpl
    def release_trace(self, record):
        self._used -= 256 * len(record)


@caught_by(RELEASE)
class LeaksItsRecords(KeepsRecordsOnTheDevice):
    @hookimpl
    def release_trace(self, record):
        super().release_trace(record[1:])


@caught_by(RELEASE)
class LeaksAFailedCapture(KeepsRecordsOnTheDevice):
    def abandon(self, record):
        pass


@caught_by(RELEASE)
class StaysInCaptureAfterAFailure(KeepsRecordsOnTheDevice):
    capturing = False

    def abandon(self, record):
        super().abandon(record)
        self.capturing = True

    def compute(self, kernel):
        if not self.capturing:
            super().compute(kernel)


@caught_by(RELEASE)
class ReleasesTheNewestRecord(Plain):
    def __init__(self, index, options):
        super().__init__(index, options)
        self._records = []

    @hookimpl
    def capture_trace(self, step):
        self._records.append(super().capture_trace(step))
        return self._records[-1]

    @hookimpl
    def release_trace(self):
        self._records.pop().clear()
