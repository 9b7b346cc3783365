"""The steps that the paged kernels are tested on. Positions are placed around the edges of pages."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tokenplane_conformance.harness.pages import IDLE, Batch, Pool, Span, blocks_for, fitted
from tokenplane_conformance.harness.rig import Rig

Chunks = list[tuple[int, int]]

SCENES: dict[str, Callable[[int], Chunks]] = {
    "decode_one": lambda page: [(2 * page + 3, 1)],
    "decode_first_token": lambda page: [(0, 1)],
    "decode_page_edges": lambda page: [
        (at, 1) for at in (page - 1, page, page + 1, 2 * page - 1, 2 * page, 0, 3 * page)
    ],
    "decode_idle_rows": lambda page: [(page + 2, 1), (0, 0), (page, 1), (0, 0), (0, 0)],
    "decode_long": lambda page: [(2100, 1), (511, 1), (512, 1)],
    "prefill_whole_pages": lambda page: [(0, 2 * page)],
    "prefill_ragged": lambda page: [(0, page + 1), (0, 1), (0, page - 1 or 2)],
    "prefill_continued": lambda page: [(page, page + 3), (2 * page - 1, 2), (page + 1, page)],
    "prefill_with_decode": lambda page: [(2 * page, 1), (3, 2 * page + 1), (page - 1, 1), (0, 0)],
    "prefill_long": lambda page: [(250, 70)],
}
"""For a page size, each sequence's first position and its rows."""


def stage(
    rig: Rig, scene: str, fill: Callable[[Pool, int, int], Span], **pool_options: Any
) -> tuple[Pool, Batch, list[Span]]:
    """A loaded batch for `scene`. `fill` makes each sequence from its first position and its rows."""
    page, decode = pool_options.get("block_size") or rig.capabilities.default_block_size, scene.startswith("decode")
    chunks = fitted(rig.capabilities, SCENES[scene](page), decode=decode)
    longest = max(128, *(rows for _, rows in chunks))
    pool = Pool(rig, blocks_for(chunks, page), max_chunk=longest, **pool_options)
    spans = [fill(pool, first, rows) if rows else IDLE for first, rows in chunks]
    batch = Batch(pool, [span.rows for span in spans], decode=decode)
    batch.load(spans)
    return pool, batch, spans


def before_write(pool: Pool, first: int, rows: int) -> Span:
    return pool.filled(first, rows, first)


def after_write(pool: Pool, first: int, rows: int) -> Span:
    return pool.filled(first, rows, first + rows)


def one_column_for_each_position(pool: Pool, first: int, rows: int) -> Span:
    """Under even weights, a position that is wrongly seen or missed then changes its column by all of its size."""
    length = first + rows
    values = np.eye(pool.head_size)[np.arange(length) % pool.head_size, None].repeat(pool.kv_heads, axis=1)
    return pool.span(first, rows, pool.random(length), values)
