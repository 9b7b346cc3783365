"""The kernels over states. Each is one launch, which reads a sequence's state once and writes it once."""

import math

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.planning.arguments import ints, matrix, pointer, real, record
from tokenplane_cuda.planning.site import Site

TAPS = (4, 16)
LENGTHS = (64, 128, 256)
_THREADS = 128
_BLOCK_LINES = 32
_SHORTEST_SEGMENT = 32


def conv_unit(taps: int) -> Unit:
    return Unit.of("causal_conv.cu", TAPS=_fitting(taps, TAPS, "taps"))


def recurrence_unit(length: int) -> Unit:
    return Unit.of("recurrence.cu", LENGTH=_fitting(length, LENGTHS, "elements of a key or a state"))


def causal_conv(k: kernels.CausalConv, site: Site) -> list[Call]:
    (rows, channels), (sequences,), taps = k.x.shape, k.batch.slots.shape, k.state.shape[2]
    parts = -(-channels // (2 * _THREADS))
    # As many as fill the card when one sequence has all the rows that the others could leave it.
    segments = max(1, min((rows - sequences + 1) // _SHORTEST_SEGMENT, -(-8 * site.card.multiprocessors // parts)))
    fields = record(*map(matrix, (k.x, k.weight, k.bias, k.out)), pointer(k.state), ints(channels, taps))
    grid, arguments = (sequences, parts, segments), (fields, _batch(k))
    return [Call(unit=conv_unit(taps), function="causal_conv", grid=grid, threads=_THREADS, arguments=arguments)]


def recurrence(k: kernels.GatedDelta | kernels.SelectiveScan, site: Site) -> list[Call]:
    ints(k.x.shape[1], math.prod(k.state.shape[2:]))  # Offsets within a row and within a head have 32 bits.
    gates: tuple[tp.Buffer | None, ...]
    if isinstance(k, kernels.GatedDelta):
        (_, heads, length, lines), function, groups = k.state.shape, "gated_delta", k.key_heads
        gates, limits = (k.a, k.b, k.a_log, k.dt_bias, None), (0.0, math.inf)
        columns = 0, groups * length, 2 * groups * length
    else:
        (_, heads, lines, length), function, groups = k.state.shape, "selective_scan", k.groups
        gates, limits = (k.dt, None, k.a_log, k.dt_bias, k.d), (k.dt_min, math.inf if k.dt_max is None else k.dt_max)
        columns = heads * lines + groups * length, heads * lines, 0
    sizes = ints(lines, length, heads // groups, *columns)
    fields = record(*map(matrix, (k.x, k.out, *gates)), pointer(k.state), sizes, *map(real, limits))
    grid, arguments = (*k.batch.slots.shape, heads, -(-lines // _BLOCK_LINES)), (fields, _batch(k))
    return [Call(unit=recurrence_unit(length), function=function, grid=grid, threads=_THREADS, arguments=arguments)]


def _batch(k: kernels.StateKernel) -> bytes:
    return record(*map(pointer, (k.batch.positions, k.batch.starts, k.batch.slots)))


def _fitting(size: int, choices: tuple[int, ...], what: str) -> int:
    if size > choices[-1]:
        raise tp.UnsupportedError(f"the kernel holds at most {choices[-1]} {what}, not {size}")
    return next(choice for choice in choices if choice >= size)
