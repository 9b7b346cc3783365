"""A step as plain data: what its input buffers must hold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenplane import Array
from tokenplane_engine.running.shapes import Shape
from tokenplane_engine.scheduling.schedule import Schedule
from tokenplane_engine.scheduling.sequence import Chunk


class StepPlan(NamedTuple):
    """The rows of one step. They are lists, which the runner compares with the last step's to skip an upload."""

    tokens: list[int]
    """A pending token is negative, as in its sequence."""
    positions: list[int]
    live: int
    starts: list[int]
    output_rows: list[int]


def make_plan(schedule: Schedule, shape: Shape, *, packed: bool) -> StepPlan:
    """Lay chunks out in `shape`: end to end if `packed`, or else each at the start of an equal share of the rows."""
    share = shape.rows // shape.sequences if shape.decode or not packed else 0
    live = len(schedule.decodes)
    tokens = [sequence.tokens[-1] for sequence in schedule.decodes] + [0] * (shape.rows - live)
    positions = schedule.positions + [-1] * (shape.rows - live)
    starts = list(range(live))
    output_rows = starts.copy()
    for sequence, start, rows, outputs, draft in schedule.others:
        row = len(starts) * share if share else live
        live = row + rows
        stop = start + rows
        if draft:
            tokens[row:live] = sequence.tokens[start : stop - len(draft)] + draft.tokens
        else:
            tokens[row:live] = sequence.tokens[start:stop]
        positions[row:live] = range(start, stop)
        starts.append(row)
        output_rows += range(live - outputs, live)
    if share:
        starts += range(len(starts) * share, shape.rows + 1, share)
    else:
        starts += [live] * (shape.sequences + 1 - len(starts))
    return StepPlan(tokens, positions, live, starts, output_rows)


def adapter_rows(schedule: Schedule, plan: StepPlan) -> list[int]:
    """Return each row's adapter, or -1."""
    adapters = [sequence.adapter_row for sequence in schedule.decodes]
    adapters += [-1] * (len(plan.tokens) - len(adapters))
    for (sequence, _, rows, _, _), row in zip(schedule.others, plan.starts[len(schedule.decodes) :], strict=False):
        adapters[row : row + rows] = [sequence.adapter_row] * rows
    return adapters


def rotary_positions(chunks: Sequence[Chunk], plan: StepPlan, long_offset: int = 0) -> list[int]:
    """Return each row's rotary position, where that is not its position in the cache.

    A draft token follows its ancestors. After a prompt with positions of its own, a token follows the last of those.
    `long_offset` is added in a sequence that has outgrown the model's short context.
    """
    positions = list(plan.positions)
    for (sequence, start, rows, _, draft), row in zip(chunks, plan.starts, strict=False):
        if draft:
            known = rows - len(draft)
            positions[row + known : row + rows] = [start + known - 1 + depth for depth in draft.depths]
        elif sequence.embedded:
            first = start + sequence.embedded.shift
            positions[row : row + rows] = range(first, first + rows)
        if sequence.is_long:
            positions[row : row + rows] = [position + long_offset for position in positions[row : row + rows]]
    return positions


def tree_mask(chunks: Sequence[Chunk], plan: StepPlan) -> Array:
    """Return the attention mask under which a draft token sees only its sequence and its ancestors."""
    mask = np.ones((len(plan.tokens),) * 2, np.int32)
    for (_, _, rows, _, draft), row in zip(chunks, plan.starts, strict=False):
        if draft:
            known = rows - len(draft)
            nodes = mask[row + known : row + rows, known:rows]
            for node, parent in enumerate(draft.parents):
                nodes[node] = nodes[parent] if parent >= 0 else 0
                nodes[node, node] = 1
    return mask
