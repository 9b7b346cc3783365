"""Measures the card's read bandwidth and its rate of the tensor-core products that the kernels use."""

from collections.abc import Callable
from typing import NamedTuple

import tokenplane as tp
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.driver import call
from tokenplane_cuda.launches import Call
from tokenplane_cuda.planning.arguments import ints, pointer
from tokenplane_cuda.self_check import Trial, TrialBuffers
from tokenplane_cuda.session import Session

_THREADS = 256
_ROUNDS = 2048
_REPEATS = 5


class _Loop(NamedTuple):
    """A kernel that does nothing but products."""

    unit: Unit
    function: str
    columns: int
    """Of a warp's sums in one round, which have 16 rows and take 16 inputs."""
    shared_bytes: int = 0

    def call(self, blocks: int, rounds: int, total: tp.Buffer | int) -> Call:
        return Call(
            unit=self.unit,
            function=self.function,
            grid=(blocks,),
            threads=_THREADS,
            shared_bytes=self.shared_bytes,
            arguments=(ints(rounds), pointer(total)),
        )


_MMA_LOOP = _Loop(Unit("peaks.cu"), "multiply_in_registers", columns=64)
_WGMMA_LOOP = _Loop(Unit("wgmma_peak.cu"), "multiply_in_warpgroups", columns=256, shared_bytes=33 << 10)


def measure_peaks(session: Session) -> tp.Peaks:
    blocks, best_time = 8 * session.card.multiprocessors, _timer(session)
    # Far more than L2 holds, in whole sweeps of the grid.
    sweep = 4 * 16 * blocks * _THREADS
    size = sweep * max(1, min(32 * session.card.l2_bytes, call("cuMemGetInfo")[0] // 2) // sweep)

    with session.temporary(size) as data:
        call("cuMemsetD8Async", data, 0x5A, size, session.streams.main)
        arguments = (pointer(data), ints(size // 16), pointer(data))
        read = Call(
            unit=Unit("peaks.cu"), function="read_memory", grid=(blocks,), threads=_THREADS, arguments=arguments
        )
        self_check = session.site_for(0).wgmma
        loop = _WGMMA_LOOP if self_check and self_check.passes(_WGMMA_LOOP.unit, _trial) else _MMA_LOOP
        reading = best_time(session.prepare(read).run)
        multiplying = best_time(session.prepare(loop.call(blocks, _ROUNDS, data)).run)
    warps = blocks * _THREADS // 32
    flops = warps * _ROUNDS * 2 * 16 * loop.columns * 16
    return tp.Peaks(read_bytes_per_second=size / reading, flops=flops / multiplying)


def _trial(buffers: TrialBuffers) -> Trial:
    total = buffers.empty(tp.BufferSpec(shape=(1,), dtype="float32"))
    return Trial(wgmma=[_WGMMA_LOOP.call(1, 3, total)], reference=[_MMA_LOOP.call(1, 3, total)], out=total)


def _timer(session: Session) -> Callable[[Callable[[], None]], float]:
    start, stop = (session.streams.new_event(timed=True) for _ in range(2))

    def once(run: Callable[[], None]) -> float:
        call("cuEventRecord", start, session.streams.main)
        run()
        call("cuEventRecord", stop, session.streams.main)
        call("cuEventSynchronize", stop)
        return float(call("cuEventElapsedTime", start, stop)) / 1000

    return lambda run: min(once(run) for _ in range(_REPEATS))
