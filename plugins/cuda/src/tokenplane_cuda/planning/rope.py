"""The kernels that rotate queries and keys, and write keys and values into the cache."""

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div
from tokenplane_cuda.planning.arguments import ints, matrix, pages, pointer, real, record, rows
from tokenplane_cuda.planning.site import Site

_ROPE_THREADS = 128
_LARGEST_NORMED_HEAD = 256


def rope(k: kernels.Rope, site: Site) -> list[Call]:
    return [_rotate_and_write(k, None, k.positions, k.head_size)]


def kv_write(k: kernels.KVWrite, site: Site) -> list[Call]:
    if k.key_cache.dtype == "int8":
        return [_with_a_warp_for_each_head("rope_and_write_int8", None, k)]
    return [_rotate_and_write(None, k, k.batch.positions, k.key_cache.shape[3])]


def rope_kv_write(k: kernels.RopeKVWrite, site: Site) -> list[Call]:
    if k.write.key_cache.dtype == "int8":
        return [_with_a_warp_for_each_head("rope_and_write_int8", k.queries, k.write)]
    return [_rotate_and_write(k.queries, k.write, k.queries.positions, k.queries.head_size)]


def can_take_on(norm: kernels.RmsNorm, k: kernels.RopeKVWrite) -> bool:
    """Whether `norm_rope_and_write` can do this norm's work."""
    size = k.keys.head_size
    is_of_each_head = norm.out is norm.x and norm.weight.shape == (size,) and norm.live is k.keys.live
    return is_of_each_head and size % 8 == 0 and size <= _LARGEST_NORMED_HEAD


def norm_rope_and_write(k: kernels.RopeKVWrite, of_queries: kernels.RmsNorm, of_keys: kernels.RmsNorm) -> Call:
    """One launch for both norms and then the kernel."""
    norms = b"".join(record(matrix(norm.weight), real(norm.eps)) for norm in (of_queries, of_keys))
    return _with_a_warp_for_each_head("norm_rope_and_write", k.queries, k.write, norms)


def _with_a_warp_for_each_head(function: str, rope: kernels.Rope | None, write: kernels.KVWrite, *more: bytes) -> Call:
    heads, arguments = _arguments(rope, write, write.batch.positions, write.key_cache.shape[3])
    return Call(
        unit=Unit("rope.cu"),
        function=function,
        grid=(write.keys.shape[0], ceil_div(32 * heads, _ROPE_THREADS)),
        threads=_ROPE_THREADS,
        arguments=(*arguments, *more),
    )


def _rotate_and_write(
    rope: kernels.Rope | None, write: kernels.KVWrite | None, positions: tp.Buffer, size: int
) -> Call:
    (count,), half = positions.shape, rope.cos.shape[1] if rope else 0
    heads, arguments = _arguments(rope, write, positions, size)
    live = rope.live if rope and not write else None  # A write goes by positions alone.
    return Call(
        unit=Unit("rope.cu"),
        function="rope_and_write",
        grid=(count, ceil_div(heads * (size - half), _ROPE_THREADS)),
        threads=_ROPE_THREADS,
        arguments=(*arguments, rows(count, live)),
    )


def _arguments(
    rope: kernels.Rope | None, write: kernels.KVWrite | None, positions: tp.Buffer, size: int
) -> tuple[int, tuple[bytes, ...]]:
    """The heads of a row, and the arguments that every kernel starts with."""
    half = rope.cos.shape[1] if rope else 0
    query_heads = rope.x.shape[1] // size if rope else 0
    kv_heads = write.key_cache.shape[1] if write else 0
    queries, out, cos, sin = (rope.x, rope.out, rope.cos, rope.sin) if rope else (None,) * 4
    keys, values = (write.keys, write.values) if write else (None, None)
    rotation = record(*map(matrix, (queries, out, keys, values, cos, sin)), ints(query_heads, size, half))
    is_prefill = write is not None and write.batch.use is tp.PageTableUse.PREFILL_WRITE
    return query_heads + 2 * kv_heads, (rotation, pointer(positions), pages(write), ints(is_prefill))
