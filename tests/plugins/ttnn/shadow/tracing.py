"""Traces under Tenstorrent's rules. On the mock device an op inside a real capture crashes the process.

An empty one does not. So each trace has an empty real twin, by which ttnn's own tracker finds the tensors that a
replay could overwrite.
"""

import numpy as np

from tests.plugins.ttnn.shadow.tensors import clock
from tests.plugins.ttnn.shadow.violation import Violation, require

BYTES_PER_OP = 23_000
"""On Tenstorrent's simulator 57 programs took 1.3 MB. The mock device does not give the size."""


class Trace:
    def __init__(self, programs):
        self.began = next(clock)
        self.twin = None
        self.programs = programs
        self.actions = []
        self.inputs = set()


class Traces:
    """Those of one open device."""

    def __init__(self, real, device, region_bytes):
        self._real, self._region_bytes = real, region_bytes
        self.device = device
        self.live = {}
        self.open = None
        self.computes = True
        """Off for a model that is too large to compute here. Its calls are judged all the same."""

    def forbid_in_capture(self, what):
        require(self.open is None, f"{what} is not allowed during a capture")

    def submit(self, action, memories):
        """Run an op's work now, or record it with its addresses and scalars."""
        if self.open is None:
            return _run([action])
        require(self._programs() == self.open.programs, "no op is compiled during a capture")
        self.open.actions.append(action)
        self.open.inputs.update(memory for memory in memories if memory.born < self.open.began)

    def begin(self):
        self.forbid_in_capture("another capture")
        require(self._region_bytes, "a device that traces is opened with a trace region")
        self.open = Trace(self._programs())
        self.live[self.open.began] = self.open
        return self.open.began

    def end(self, trace_id, cq_id):
        require(self.open is self.live.get(trace_id), "the capture that ends is the open one")
        trace, self.open = self.open, None
        trace.twin = self._real.begin_trace_capture(self.device, cq_id=cq_id)
        self._real.end_trace_capture(self.device, trace.twin, cq_id=cq_id)
        size = BYTES_PER_OP * sum(len(live.actions) for live in self.live.values())
        if size > self._region_bytes:
            raise RuntimeError(f"Traces take {size}B, but only {self._region_bytes}B is allocated for trace region.")

    def execute(self, trace_id):
        self.forbid_in_capture("a replay")
        require(trace_id in self.live, "a released trace is not replayed")
        trace = self.live[trace_id]
        freed = [memory.description for memory in trace.inputs if not memory.owners]
        require(not freed, f"a trace's tensors outlive it, but these were freed: {freed}")
        require(self._programs() == trace.programs, "a replay may overwrite an op that was compiled after its capture")
        try:
            self._real.tools.trace_allocation_tracker.TraceAllocationTracker.verify_before_replay(
                self.device, trace.twin
            )
        except RuntimeError as error:
            raise Violation(f"a replay may overwrite tensors that were made after its capture: {error}") from None
        _run(trace.actions)

    def release(self, trace_id):
        self.forbid_in_capture("releasing a trace")
        require(trace_id in self.live, "a trace is released once")
        self._real.release_trace(self.device, self.live.pop(trace_id).twin)

    def _programs(self):
        return self.device.num_program_cache_entries()


def _run(actions):
    with np.errstate(all="ignore"):
        for action in actions:
            action()
