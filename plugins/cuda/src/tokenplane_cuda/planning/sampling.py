"""Sample, LogProbabilities and Scatter. Each is one launch."""

import math

from tokenplane import kernels
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div
from tokenplane_cuda.planning.arguments import ints, pointer
from tokenplane_cuda.planning.site import Site

_SCATTER = Unit("scatter.cu")
UNITS = (_SCATTER,)

_SCATTER_THREADS = 128
_EVERY_INT32 = range(-(2**31), 2**31)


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
