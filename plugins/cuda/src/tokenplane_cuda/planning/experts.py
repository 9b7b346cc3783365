"""Experts, in four launches: the router, the gate and up projections, the down projection, and the weighted sum.

What passes between them stays in the workspace, so the host reads nothing. A step whose rows do not all fit there
takes several passes. A gate that cannot share the launch of `up` has its own, and a reordered matrix adds one.
"""

from collections.abc import Iterator
from itertools import accumulate

import attrs

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div, round_up
from tokenplane_cuda.planning import thin
from tokenplane_cuda.planning.arguments import ints, matrix, matrix_at, pointer, record, rows
from tokenplane_cuda.planning.grouped import GroupedProduct, Tiles
from tokenplane_cuda.planning.reordering import Reordering, is_reordered, reordered_row_bytes
from tokenplane_cuda.planning.site import Site

MOST_EXPERTS = 16_384
"""The router keeps a row's scores in shared memory."""
_ROUTER_SHARED_BYTES = 96 << 10
_ROUTER_WARPS = 8
_COMBINE_THREADS = 128
_FEW_PAIRS = 4  # For each expert, on average. Up to here few experts need a second tile of `thin.MOST_ROWS`.
_ALIGNMENT = 128


@attrs.frozen
class _Scratch:
    """The address of each array that a pass keeps in the workspace."""

    hidden: int
    results: int
    tiles: int
    pairs: int
    matrices: int
    weights: int
    reordered: int


_PADDING_BYTES = len(attrs.fields(_Scratch)) * _ALIGNMENT


def experts(k: kernels.Experts, site: Site) -> list[Call]:
    count, choices = k.routing.logits.shape
    if choices > MOST_EXPERTS:
        raise tp.UnsupportedError(f"the router takes up to {MOST_EXPERTS:,} experts, not {choices:,}")
    calls = []
    for first_row, pass_rows in site.passes(count, sum(_bytes_per_row(k)), _PADDING_BYTES, "Experts"):
        calls += _one_pass(k, first_row, pass_rows, site)
    return calls


def bytes_for_one_pass(k: kernels.Experts) -> int:
    """The workspace in which all the rows fit at once."""
    return k.x.shape[0] * sum(_bytes_per_row(k)) + _PADDING_BYTES


def _bytes_per_row(k: kernels.Experts) -> list[int]:
    """In each array of `_Scratch`. At worst each pair has a tile of its own."""
    hidden = round_up(k.down.shape[1], 8) * k.x.spec.numpy_dtype.itemsize
    reordered = max(map(reordered_row_bytes, (k.gate, k.up, k.down)))
    return [k.routing.top_k * size for size in (hidden, k.out.handle.layout.row_bytes, 16, 4, 4, 4, reordered)]


def _one_pass(k: kernels.Experts, first_row: int, count: int, site: Site) -> list[Call]:
    sizes = [round_up(count * size, _ALIGNMENT) for size in _bytes_per_row(k)]
    scratch = _Scratch(*accumulate(sizes[:-1], initial=site.parts_address))
    down = GroupedProduct(dtype=k.x.dtype, matrices=len(k.held), weight=k.down, bias=k.down_bias)
    up = attrs.evolve(
        down, weight=k.up, bias=k.up_bias, gate=k.gate, gate_bias=k.gate_bias, function=k.function, clamp=k.clamp
    )
    top_k, tiles = k.routing.top_k, _tiles(k, count, _tile_rows(k, count, (*up.launches(), down), site), scratch)
    choices = record(pointer(scratch.matrices), pointer(scratch.weights), ints(first_row, count, top_k))
    hidden = matrix_at(scratch.hidden, round_up(down.inputs, 8), k.x.dtype)
    results = matrix_at(scratch.results, k.out.handle.layout.pitch, k.out.dtype)
    reordering = Reordering(
        step_rows=rows(k.x.shape[0], k.live),
        first_row=first_row,
        count=count,
        out_address=scratch.reordered,
        pairs_per_row=top_k,
        matrices_address=scratch.matrices,
    )

    def multiply(product: GroupedProduct, x: bytes, out: bytes, pairs_per_input: int) -> Iterator[Call]:
        for part in product.launches():
            if is_reordered(part.weight):
                yield reordering.call(part.weight, x, pairs_per_input)
                yield part.call(tiles, site.card, x=matrix_at(scratch.reordered, part.inputs, k.x.dtype), out=out)
            else:
                yield part.call(tiles, site.card, x=x, out=out, pairs_per_input=pairs_per_input)

    return [
        _route(k, count, choices, tiles, scratch, site),
        *multiply(up, matrix(k.x, first_row), hidden, pairs_per_input=top_k),
        *multiply(down, hidden, results, pairs_per_input=1),
        Call(
            unit=Unit("routing.cu"),
            function="combine",
            grid=(count, ceil_div(down.outputs, 8 * _COMBINE_THREADS)),
            threads=_COMBINE_THREADS,
            arguments=(choices, results, matrix(k.out), rows(k.x.shape[0], k.live)),
        ),
    ]


def _tile_rows(k: kernels.Experts, count: int, products: tuple[GroupedProduct, ...], site: Site) -> int:
    """The size of tile that suits `count` rows which choose their experts evenly."""
    pairs_each = ceil_div(count * k.routing.top_k, k.routing.logits.shape[1])
    if count <= thin.MOST_ROWS or pairs_each <= _FEW_PAIRS:
        return thin.MOST_ROWS
    return min(product.largest_tile(pairs_each, site.card) for product in products)


def _tiles(k: kernels.Experts, count: int, size: int, scratch: _Scratch) -> Tiles:
    """Enough tiles for any choice of experts, since the grids are fixed before the router runs."""
    pairs = count * min(k.routing.top_k, len(k.held))
    # Each chosen expert's last tile may hold just one pair.
    most = (pairs + min(pairs, len(k.held)) * (size - 1)) // size
    source = pointer(scratch.tiles) + pointer(scratch.pairs) + rows(0, None)
    return Tiles(rows=size, count=min(most, len(k.held) * ceil_div(count, size)), source=source)


def _route(k: kernels.Experts, count: int, choices: bytes, tiles: Tiles, scratch: _Scratch, site: Site) -> Call:
    routing, (all_rows, all_experts) = k.routing, k.routing.logits.shape
    router = record(
        *map(matrix, (routing.logits, routing.choice_bias, routing.scales)),
        ints(all_experts, routing.groups, routing.top_groups, k.first_expert, len(k.held)),
        ints(routing.scoring == "softmax", routing.normalize),
    )
    lists = pointer(scratch.tiles) + pointer(scratch.pairs) + ints(tiles.rows, tiles.count)
    row_bytes = 4 * (all_experts + routing.groups)
    warps = min(_ROUTER_WARPS, _ROUTER_SHARED_BYTES // row_bytes)
    return Call(
        unit=Unit("routing.cu"),
        function="route",
        grid=(ceil_div(count, warps),),
        threads=32 * warps,
        shared_bytes=warps * row_bytes,
        arguments=(router, choices, lists, rows(all_rows, k.live), site.workspace),
    )
