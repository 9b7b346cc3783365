"""Measures the card's read bandwidth and its rate of the tensor-core products that the kernels use."""

from collections.abc import Callable

import tokenplane as tp
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.driver import call
from tokenplane_cuda.launches import Call
from tokenplane_cuda.planning.arguments import ints, pointer
from tokenplane_cuda.session import Session

_THREADS = 256
_ROUNDS = 2048
_REPEATS = 5


def measure_peaks(session: Session) -> tp.Peaks:
    blocks, best_time = 8 * session.card.multiprocessors, _timer(session)
    # Far more than L2 holds, in whole sweeps of the grid.
    sweep = 4 * 16 * blocks * _THREADS
    size = sweep * max(1, min(32 * session.card.l2_bytes, call("cuMemGetInfo")[0] // 2) // sweep)

    def seconds(function: str, *arguments: bytes) -> float:
        planned = Call(unit=Unit("peaks.cu"), function=function, grid=(blocks,), threads=_THREADS, arguments=arguments)
        return best_time(session.prepare(planned).run)

    with session.temporary(size) as data:
        call("cuMemsetD8Async", data, 0x5A, size, session.streams.main)
        reading = seconds("read_memory", pointer(data), ints(size // 16), pointer(data))
        multiplying = seconds("multiply_in_registers", ints(_ROUNDS), pointer(data))
    products = blocks * _THREADS // 32 * _ROUNDS * 8
    return tp.Peaks(read_bytes_per_second=size / reading, flops=products * 2 * 16 * 8 * 16 / multiplying)


def _timer(session: Session) -> Callable[[Callable[[], None]], float]:
    start, stop = (session.streams.new_event(timed=True) for _ in range(2))

    def once(run: Callable[[], None]) -> float:
        call("cuEventRecord", start, session.streams.main)
        run()
        call("cuEventRecord", stop, session.streams.main)
        call("cuEventSynchronize", stop)
        return float(call("cuEventElapsedTime", start, stop)) / 1000

    return lambda run: min(once(run) for _ in range(_REPEATS))
