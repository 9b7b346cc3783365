"""Finds the kernels of the engine's last step, and times them on the card with no host in between."""

import re
import time
from collections import defaultdict
from collections.abc import Generator, Sequence
from typing import Any

import tokenplane as tp
from tokenplane import hookimpl, kernels


class ReplayWatcher:
    """An extension that notes when each trace is replayed, and which one was the last."""

    contract_version = 2  # Beside an older extension, steps would not overlap.

    def __init__(self) -> None:
        self.times: list[float] = []
        self.last_kernels: Sequence[kernels.Kernel] = ()
        self._kernels: dict[int, Sequence[kernels.Kernel]] = {}  # By the identity of the backend's record.

    @hookimpl(wrapper=True)
    def capture_trace(self, step: tp.Step) -> Generator[None, Any, Any]:
        record = yield
        self._kernels[id(record)] = step.kernels
        return record

    @hookimpl(wrapper=True)
    def replay_trace(self, record: Any) -> Generator[None, Any, Any]:
        self.times.append(time.perf_counter())
        self.last_kernels = self._kernels[id(record)]
        return (yield)


def profile(device: tp.Device, step: Sequence[kernels.Kernel], repeats: int) -> tuple[float, dict[str, float]]:
    """The seconds of the whole step, and of each kind of kernel in it. The step's inputs must still be in place.

    A kind has one launch from each layer, so its weights do not stay in L2 from one launch to the next.
    """
    kinds = defaultdict(list)
    for kernel in step:
        kinds[re.sub(r"layers\.\d+\.", "", kernel.label)].append(kernel)
    by_kind = {}
    with device.capture(step) as whole:
        for kind, members in kinds.items():
            device.replay(whole)  # A kernel that is repeated in place can overflow, so the activations are made anew.
            with device.capture(members) as trace:
                by_kind[kind] = replay_seconds(device, trace, repeats)
        return replay_seconds(device, whole, repeats), by_kind


def replay_seconds(device: tp.Device, trace: tp.Trace, repeats: int) -> float:
    """The mean time of one replay."""
    device.replay(trace)  # The first replay uploads the graph.
    device.wait()
    start = time.perf_counter()
    for _ in range(repeats):
        device.replay(trace)
    device.wait()
    return (time.perf_counter() - start) / repeats
