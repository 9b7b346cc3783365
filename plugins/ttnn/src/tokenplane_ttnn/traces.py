"""Steps as ttnn traces.

A trace keeps the addresses of intermediate results that were freed when its capture ended. So a replay may
overwrite whatever took memory afterwards, the code of a newly compiled op included. The engine's warm-up puts
all of that first. Where something comes later all the same, a trace is out of date: its next replay launches
the kernels instead, and captures them again.
"""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

import attrs

from tokenplane import OutOfMemoryError, Step, kernels
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.launching import Launcher
from tokenplane_ttnn.paged import check_batch
from tokenplane_ttnn.sampling import STEERED_BY_HOST
from tokenplane_ttnn.sdk import NotWarm, translated, ttnn

log = logging.getLogger("tokenplane")


@attrs.define(eq=False)
class Record:
    step: Step
    batches: frozenset[kernels.PagedBatch]
    trace_id: Any = None
    epoch: tuple[int, int] | None = None
    """The chip's, when the trace was captured. None while there is no trace."""
    fits: bool = True
    """Whether a trace can hold the step. If not, each replay launches its kernels."""
    preparations: tuple[Callable[[], None], ...] = ()
    """The host's part of its kernels, which precedes each replay."""


class Tracer:
    def __init__(self, chip: Chip, launcher: Launcher) -> None:
        self._chip = chip
        self._launcher = launcher

    def capture(self, step: Step) -> Record:
        before = self._chip.epoch
        for buffer in (*step.inputs, *step.outputs):
            if buffer.spec.scratch:
                with translated(buffer):
                    buffer.handle.pin()
        record = Record(step, frozenset(k.batch for k in step.kernels if isinstance(k, kernels.PagedKernel)))
        if any(isinstance(kernel, STEERED_BY_HOST) for kernel in step.kernels):
            log.info("ttnn will launch a step kernel by kernel, because the host steers its sampling")
            record.fits = False
        elif self._chip.epoch == before:  # Else the copies into pinned scratch have yet to be compiled.
            self._record(record)
        return record

    def replay(self, record: Record) -> None:
        with translated("a replay"):
            for refresh in record.preparations:  # One may find that it needs more room, which changes the epoch.
                refresh()
        if record.epoch != self._chip.epoch:
            self._launch_and_record(record)
            return
        for batch in record.batches:
            check_batch(self._chip, batch)
        self._launcher.end_step()
        with translated("a replay"):
            ttnn.execute_trace(self._chip.device, record.trace_id, cq_id=0, blocking=False)

    def release(self, record: Record) -> None:
        trace_id, record.trace_id, record.epoch = record.trace_id, None, None
        if trace_id is not None:
            with translated("releasing a trace"):
                ttnn.synchronize_device(self._chip.device)  # A queued replay still reads it.
                ttnn.release_trace(self._chip.device, trace_id)

    def _launch_and_record(self, record: Record) -> None:
        self.release(record)
        for kernel in record.step.kernels:
            self._launcher.launch(kernel)
        try:
            if record.fits:
                log.info("ttnn is capturing a step again, after a new buffer or program")
                self._record(record)
        except OutOfMemoryError as error:
            record.fits = False
            log.warning("a step will run eagerly, because its capture failed: %s", error)

    def _record(self, record: Record) -> None:
        """Leaves no trace if the step has never run: compiling an op would run it."""
        chip, device = self._chip, self._chip.device
        self._launcher.end_step()
        chip.preparations.clear()
        with suppress(NotWarm), translated("a trace"), ExitStack() as on_failure:
            with ExitStack() as afterwards:  # The capture must end before a trace that failed can be released.
                trace_id = ttnn.begin_trace_capture(device, cq_id=0)
                on_failure.callback(ttnn.release_trace, device, trace_id)
                afterwards.callback(ttnn.end_trace_capture, device, trace_id, cq_id=0)
                afterwards.callback(self._set_capturing, False)
                self._set_capturing(True)
                for kernel in record.step.kernels:
                    self._launcher.launch(kernel)
            on_failure.pop_all()
            record.trace_id, record.epoch = trace_id, chip.epoch
            record.preparations = tuple(chip.preparations)

    def _set_capturing(self, capturing: bool) -> None:
        self._chip.capturing = capturing
        self._chip.device.set_program_cache_misses_allowed(not capturing)
        self._launcher.end_step()
