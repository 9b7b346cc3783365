"""The launch before the product of a reordered weight. It copies the inputs into the order of the weight's columns."""

import attrs

import tokenplane as tp
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div
from tokenplane_cuda.planning.arguments import ints, pointer, record

_THREADS = 128


def is_reordered(weight: tp.Buffer | None) -> bool:
    format = weight and weight.spec.quantization
    return bool(format and format.column_orders)


def reordered_row_bytes(weight: tp.Buffer | None) -> int:
    """The workspace that one row of a weight's inputs needs."""
    return 2 * weight.shape[1] if weight and is_reordered(weight) else 0


@attrs.frozen(kw_only=True)
class Reordering:
    """What the launches of one pass share. The pass takes `count` rows of the step, from `first_row`."""

    step_rows: bytes
    first_row: int
    count: int
    out_address: int
    """The reordered inputs go here, with a row for each pair."""
    pairs_per_row: int = 1
    matrices_address: int | None = None
    """For Experts: where the router leaves each pair's matrix."""
    live_address: int | None = None
    """For Linear: where the launch leaves the number of the pass's live rows."""

    def call(self, weight: tp.Buffer, x: bytes, pairs_per_input: int = 1) -> Call:
        """`x` is a packed matrix that starts at the pass's first row."""
        layout, width = weight.handle.layout, weight.shape[1]
        orders = weight.handle.address + layout.offsets.orders
        job = record(
            x,
            *map(pointer, (self.out_address, orders, self.matrices_address, self.live_address)),
            ints(self.first_row, self.pairs_per_row, pairs_per_input, width, layout.format.column_orders > 1),
        )
        return Call(
            unit=Unit("reorder.cu"),
            function="reorder_columns",
            grid=(self.count * self.pairs_per_row, ceil_div(width, 8 * _THREADS)),
            threads=_THREADS,
            arguments=(job, self.step_rows),
        )
