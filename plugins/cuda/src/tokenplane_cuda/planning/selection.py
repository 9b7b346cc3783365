"""Argmax and TopK, with each row split among blocks."""

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.planning.arguments import ints, matrix, pointer, rows
from tokenplane_cuda.planning.site import Site

_THREADS = 256
_LARGEST_K = 1024


def argmax(k: kernels.Argmax, site: Site) -> list[Call]:
    return _select("argmax", k, 1, (pointer(k.out),), site)


def top_k(k: kernels.TopK, site: Site) -> list[Call]:
    kept = k.out.shape[1]
    if kept > _LARGEST_K:
        raise tp.UnsupportedError(f"TopK takes up to {_LARGEST_K} values, not {kept}")
    own = (pointer(k.temperatures), ints(kept), pointer(k.out), matrix(k.probabilities))
    return _select("top_k", k, kept + 1, own, site)


def _select(
    function: str, k: kernels.Argmax | kernels.TopK, words: int, own: tuple[bytes, ...], site: Site
) -> list[Call]:
    """`words` of 8 bytes are what one part of a row leaves in the workspace."""
    count, width = k.x.shape
    parts = site.splits(count, most=min(_THREADS, -(-width // (8 * _THREADS))), part_bytes=8 * words)
    arguments = (matrix(k.x), ints(width), *own, rows(count, k.live), site.workspace)
    return [
        Call(unit=Unit("selection.cu"), function=function, grid=(count, parts), threads=_THREADS, arguments=arguments)
    ]
