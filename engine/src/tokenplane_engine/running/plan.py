"""A step as plain data: what its input buffers must hold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenplane import Array
from tokenplane_engine.running.shapes import Shape
from tokenplane_engine.scheduling.sequence import Chunk


class StepPlan(NamedTuple):
    """Lists, not arrays: the runner compares each with the last one and uploads only what changed."""

    tokens: list[int]
    positions: list[int]
    live: int
    starts: list[int]
    output_rows: list[int]
    pages: list[list[int]]
    """For each live sequence, its pages up to the end of this step."""
    spans: list[tuple[int, int]]
    """For each live sequence, its first position in this step and its length afterwards."""


def make_plan(chunks: Sequence[Chunk], shape: Shape, block_size: int, *, packed: bool) -> StepPlan:
    """Lay chunks out in `shape`: end to end if `packed`, else each at the start of an equal share of the rows."""
    tokens, positions = [0] * shape.rows, [-1] * shape.rows
    share = shape.rows // shape.sequences if shape.decode or not packed else 0
    starts: list[int] = []
    output_rows: list[int] = []
    pages, spans = [], []
    live = 0
    for sequence, start, rows, outputs, draft in chunks:
        row, stop = len(starts) * share if share else live, start + rows
        live = row + rows
        tokens[row:live] = (
            sequence.tokens[start : stop - len(draft)] + draft.tokens if draft else sequence.tokens[start:stop]
        )
        positions[row:live] = range(start, stop)
        starts.append(row)
        output_rows += range(live - outputs, live)
        pages.append(sequence.pages[: -(-stop // block_size)])
        spans.append((start, stop))
    starts += [index * share if share else live for index in range(len(chunks), shape.sequences + 1)]
    return StepPlan(tokens, positions, live, starts, output_rows, pages, spans)


def adapter_rows(chunks: Sequence[Chunk], plan: StepPlan) -> list[int]:
    """Each row's adapter, or -1."""
    adapters = [-1] * len(plan.tokens)
    for chunk, row in zip(chunks, plan.starts, strict=False):
        adapters[row : row + chunk.rows] = [chunk.sequence.adapter_row] * chunk.rows
    return adapters


def rotary_positions(chunks: Sequence[Chunk], plan: StepPlan) -> list[int]:
    """A guess follows its ancestors, and a token follows the last position of a prompt that has its own."""
    positions = list(plan.positions)
    for (sequence, start, rows, _, draft), row in zip(chunks, plan.starts, strict=False):
        if draft:
            known = rows - len(draft)
            positions[row + known : row + rows] = [start + known - 1 + depth for depth in draft.depths]
        elif sequence.embedded:
            positions[row : row + rows] = range(first := start + sequence.embedded.shift, first + rows)
    return positions


def tree_mask(chunks: Sequence[Chunk], plan: StepPlan) -> Array:
    """A guess sees the sequence and its ancestors."""
    mask = np.ones((len(plan.tokens),) * 2, np.int32)
    for (_, _, rows, _, draft), row in zip(chunks, plan.starts, strict=False):
        if draft:
            known = rows - len(draft)
            nodes = mask[row + known : row + rows, known:rows]
            for node, parent in enumerate(draft.parents):
                nodes[node] = nodes[parent] if parent >= 0 else 0
                nodes[node, node] = 1
    return mask
