"""Lora: a launch that shrinks each row to its adapter's rank, and one that expands it again."""

from itertools import product

from tokenplane import kernels
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.planning.arguments import DTYPE_CODES, ints, matrix, pointer, record, rows
from tokenplane_cuda.planning.site import PART_BYTES, Site

_BLOCKS = 64  # The blocks of pages whose addresses one launch takes.
_SHRINK_WARPS = 4
_EXPAND_THREADS = 64


def lora(k: kernels.Lora, site: Site) -> list[Call]:
    (count, inputs), outputs, pages = k.x.shape, k.out.shape[1], k.pages
    (block_slots, slot_width), bounds = pages.blocks[0].shape, pages.ranks.spec.bounds
    assert bounds is not None
    most_rank, all_slots = max(1, bounds.stop - 1), sum(block.shape[0] for block in pages.blocks)
    columns_each = 1 if (inputs | outputs | slot_width) % 8 else 8
    stages = (
        ("lora_shrink", -(-most_rank // _SHRINK_WARPS), 32 * _SHRINK_WARPS),
        ("lora_expand", -(-outputs // (columns_each * _EXPAND_THREADS)), _EXPAND_THREADS),
    )
    most_rows, calls = PART_BYTES // (4 * most_rank), []
    for first_row, first_block in product(range(0, count, most_rows), range(0, len(pages.blocks), _BLOCKS)):
        fields = record(
            b"".join(map(pointer, pages.blocks[first_block : first_block + _BLOCKS])).ljust(8 * _BLOCKS, b"\0"),
            *map(matrix, (k.x, k.out if first_block else k.base, k.out)),
            pointer(k.choices),
            *(pointer(table.handle.address + 4 * k.module) for table in (pages.slots, pages.ranks)),
            matrix(pages.scales),
            pointer(site.parts_address),
            ints(first_row, inputs, outputs, k.module, pages.slots.shape[1], most_rank),
            ints(first_block, block_slots, all_slots, slot_width, DTYPE_CODES[pages.blocks[0].dtype]),
        )
        calls += [
            Call(
                unit=Unit("lora.cu"),
                function=function,
                grid=(min(most_rows, count - first_row), parts),
                threads=threads,
                arguments=(fields, rows(count, k.live)),
            )
            for function, parts, threads in stages
        ]
    return calls
