"""Measures the machine's read bandwidth and multiply-add rate. Each keeps its best round."""

import ctypes
import time
from contextlib import closing
from typing import Any

import numpy as np

from tokenplane import Peaks
from tokenplane_cpu.memory import Memory
from tokenplane_cpu.native import Pool, Program

_READ_BYTES = 1 << 30  # Far more than any cache holds.
_PARTS = 512
_ROUNDS = 3


def measure_peaks(pool: Pool) -> Peaks:
    data = Memory(huge_pages=True).streamed(_READ_BYTES).view(np.float32)
    data.fill(1)  # Pages that were never written are all one page.
    sink = np.zeros(_PARTS, np.float32)
    read = min(
        _seconds(pool, "read_probe", _PARTS, len(data) // _PARTS, streams, prefetch, data.ctypes.data, sink.ctypes.data)
        for streams in (1, 2, 4)
        for prefetch in (False, True)
    )
    sink.fill(0)
    operations = ctypes.c_double()
    turns = 25_000 * pool.threads
    arithmetic = _seconds(pool, "arithmetic_probe", _PARTS, turns, sink.ctypes.data, ctypes.byref(operations))
    return Peaks(read_bytes_per_second=_READ_BYTES / read, flops=operations.value / arithmetic)


def _seconds(pool: Pool, probe: str, *arguments: Any) -> float:
    with closing(Program(pool)) as program:
        program.add(probe, *arguments)
        times = []
        for _ in range(_ROUNDS):
            start = time.perf_counter()
            program.run()
            times.append(time.perf_counter() - start)
    return min(times)
