"""Counts the programs that ttnn sends to the chip. One call may be several programs, or none."""

from collections import Counter
from contextlib import contextmanager

from tokenplane import hookimpl, kernels


@contextmanager
def device_programs(shadow):
    """Gives a counter by device operation, which is filled when the block ends.

    On a mesh it counts those of one chip. It sees only the calls of this thread, and nothing of a replay.
    """
    graph = shadow.real._ttnn.graph  # The Python wrapper of this module imports torch.
    programs = Counter()
    graph.begin_graph_capture(graph.RunMode.NORMAL)
    try:
        yield programs
    finally:
        nodes = graph.end_graph_capture()
    calls, counted = [], None
    for node in nodes:
        if node["node_type"] == "function_start":
            calls.append(node)
        elif node["node_type"] == "function_end":
            calls.pop()
        elif node["node_type"] == "program_execution" and calls[-1] is not counted:
            counted = calls[-1]
            programs[counted["params"]["name"].removesuffix("DeviceOperation")] += 1


def host_transfers(ttnn, device, kernel):
    """The transfers in ttnn's own record of the functions that a launch runs."""
    graph = ttnn.real._ttnn.graph  # The Python wrapper of this module needs torch.
    graph.begin_graph_capture(graph.RunMode.NORMAL)
    try:
        device.launch(kernel)
    finally:
        nodes = graph.end_graph_capture()
    names = {node["params"]["name"] for node in nodes if node["node_type"] == "function_start"}
    return {name for name in names if any(word in name for word in ("to_device", "cpu", "to_host"))}


class ProgramCounter:
    """An extension that counts the programs of a model's last step, on whichever thread that is launched."""

    contract_version = 2

    def __init__(self, shadow):
        self._shadow = shadow
        self.programs = Counter()
        self.rows = None

    @hookimpl(wrapper=True)
    def launch(self, kernel):
        if isinstance(kernel, kernels.Embedding):
            self.programs, self.rows = Counter(), kernel.out.shape[0]
        with device_programs(self._shadow) as programs:
            result = yield
        self.programs += programs
        return result


class TracedPrograms:
    """An extension that counts the programs in all of a device's traces."""

    contract_version = 2

    def __init__(self, shadow):
        self._shadow = shadow
        self.count = 0

    @hookimpl(wrapper=True)
    def capture_trace(self):
        with device_programs(self._shadow) as programs:
            record = yield
        self.count += programs.total()
        return record
