"""Sample, LogProbabilities and Scatter. Each is one launch."""

import math

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div, round_up
from tokenplane_cuda.planning.arguments import DTYPE_CODES, ints, matrix, pointer, record, rows
from tokenplane_cuda.planning.site import Site

WIDEST_ROW = 2**22 - 1
"""`Sample` counts columns in 22 bits."""
MOST_LOG_PROBABILITIES = 1024

_LIST_CAPACITIES = {"sample": 1024, "log_probabilities": 2 * MOST_LOG_PROBABILITIES}
_MOST_WARPS = 28
_MOST_SEGMENTS = 512
_SEGMENT_MULTIPLE = 512
_SUMMARY_BYTES = 8
_SCATTER_THREADS = 128
_EVERY_INT32 = range(-(2**31), 2**31)


def _row_unit(function: str, dtype: str) -> Unit:
    return Unit.of(f"{function}.cu", DTYPE=f"k{dtype.capitalize()}", LIST_CAPACITY=_LIST_CAPACITIES[function])


_SCATTER = Unit("scatter.cu")
UNITS = (
    _SCATTER,
    *(_row_unit(function, dtype) for function in _LIST_CAPACITIES for dtype in DTYPE_CODES),
)


def sample(k: kernels.Sample, site: Site) -> list[Call]:
    if k.x.shape[1] > WIDEST_ROW:
        raise tp.UnsupportedError(f"Sample takes rows of up to {WIDEST_ROW:,} columns, not {k.x.shape[1]:,}")
    draws = record(pointer(k.settings), pointer(k.top_k), pointer(k.keys), pointer(k.counters))
    tables = record(
        _table(k.counts, k.count_rows),
        _table(k.biases, k.bias_rows),
        _table(k.masks, k.mask_rows),
        pointer(k.recent),
        ints(0 if k.recent is None else k.recent.shape[1]),
    )
    return [_over_segments("sample", k, (draws, tables, pointer(k.out)), site)]


def log_probabilities(k: kernels.LogProbabilities, site: Site) -> list[Call]:
    size = k.out.shape[1]
    if size - 1 > MOST_LOG_PROBABILITIES:
        raise tp.UnsupportedError(f"LogProbabilities takes up to {MOST_LOG_PROBABILITIES} values, not {size - 1}")
    own = (pointer(k.tokens), pointer(k.wanted), matrix(k.out), pointer(k.columns), ints(size))
    return [_over_segments("log_probabilities", k, own, site)]


def scatter(k: kernels.Scatter, site: Site) -> list[Call]:
    bounds, count = k.out.spec.bounds or _EVERY_INT32, k.updates.shape[0]
    least, most = max(bounds[0], _EVERY_INT32[0]), min(bounds[-1], _EVERY_INT32[-1])
    arguments = (
        pointer(k.out),
        ints(math.prod(k.out.shape)),
        ints(least),
        ints(most),
        pointer(k.updates),
        ints(count),
        pointer(k.source),
        ints(0 if k.source is None else k.source.shape[0]),
    )
    grid = (ceil_div(count, _SCATTER_THREADS),)
    return [Call(unit=_SCATTER, function="scatter", grid=grid, threads=_SCATTER_THREADS, arguments=arguments)]


def _table(table: tp.Buffer | None, table_rows: tp.Buffer | None) -> bytes:
    return record(pointer(table), pointer(table_rows), ints(0 if table is None else table.handle.layout.pitch))


def _over_segments(
    function: str, k: kernels.Sample | kernels.LogProbabilities, own: tuple[bytes, ...], site: Site
) -> Call:
    """The launch of a kernel that is built on `logit_row.cuh`. A warp takes one segment at a time."""
    count, width = k.x.shape
    # These three must depend on the width alone, since they fix the order of a row's float sums.
    segment_width = round_up(ceil_div(width, _MOST_SEGMENTS), _SEGMENT_MULTIPLE)
    segments = ceil_div(width, segment_width)
    warps = min(segments, _MOST_WARPS)
    # A full block takes all of a multiprocessor's registers, so more parts than these would only queue.
    most_parts = min(ceil_div(segments, warps), site.card.multiprocessors // count)
    parts = site.splits(count, most=most_parts, part_bytes=segments * _SUMMARY_BYTES)
    logits = record(matrix(k.x), ints(width, segment_width, segments))
    return Call(
        unit=_row_unit(function, k.x.dtype),
        function=function,
        grid=(count, parts),
        threads=32 * warps,
        arguments=(logits, *own, rows(count, k.live), site.workspace),
    )
