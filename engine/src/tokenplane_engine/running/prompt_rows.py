"""The rows that the host gives a step that holds a prompt's embeddings."""

from collections.abc import Sequence

import numpy as np

from tokenplane import Array
from tokenplane_engine.layers.embedding import KEEP_TOKEN, PROMPT_EMBEDDINGS, deepstack_input
from tokenplane_engine.models.description import DecoderDescription
from tokenplane_engine.running.plan import StepPlan, rotary_positions
from tokenplane_engine.scheduling.sequence import Chunk


def prompt_inputs(model: DecoderDescription, chunks: Sequence[Chunk], plan: StepPlan) -> dict[str, Array]:
    """Return the contents of the graph's prompt inputs. Rows that are ordinary tokens stay as they are."""
    keep = np.ones((len(plan.tokens), model.hidden_size), np.float32)
    given = np.zeros((1 + model.deepstack, *keep.shape), np.float32)
    for (sequence, start, count, _, _), first_row in zip(chunks, plan.starts, strict=False):
        if sequence.embedded:
            indices, values = sequence.embedded.within(start, start + count)
            rows = indices - start + first_row
            keep[rows] = 0
            given[: len(values), rows] = values
    features = {deepstack_input(level): given[1 + level] for level in range(model.deepstack)}
    return {KEEP_TOKEN: keep, PROMPT_EMBEDDINGS: given[0], **features}


def position_axes(chunks: Sequence[Chunk], plan: StepPlan) -> Array:
    """Return each row's time, height and width, as [3, rows]. For a token of text, all three are its position."""
    axes = np.tile(np.maximum(rotary_positions(chunks, plan), 0), (3, 1))
    for (sequence, start, count, _, _), row in zip(chunks, plan.starts, strict=False):
        if sequence.embedded and sequence.embedded.positions is not None:
            own = sequence.embedded.positions[:, start : start + count]
            axes[:, row : row + own.shape[1]] = own
    return axes
