"""The rows that the host gives a step that holds a prompt's embeddings."""

from collections.abc import Sequence

import numpy as np

from tokenplane import Array
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.scheduling.sequence import Chunk


def embedded_widths(config: ModelConfig) -> dict[str, int]:
    """A row's input is its token's embedding times "keep", plus "embeddings"."""
    names = ("keep", "embeddings", *(f"deepstack.{index}" for index in range(config.deepstack)))
    rotary = ("cos", "sin") if config.rope.sections else ()
    return dict.fromkeys(names, config.hidden_size) | dict.fromkeys(rotary, config.rotary_size // 2)


def embedded_rows(config: ModelConfig, chunks: Sequence[Chunk], starts: list[int], positions: list[int]) -> list[Array]:
    """In the order of `embedded_widths`. `positions` are the step's rotary ones, as if no prompt had its own."""
    given = np.zeros((2 + config.deepstack, len(positions), config.hidden_size), np.float32)
    given[0] = 1
    axes = np.tile(np.maximum(positions, 0), (3, 1))
    for (sequence, start, count, _, _), row in zip(chunks, starts, strict=False):
        if (embedded := sequence.embedded) is None:
            continue
        indices, rows = embedded.within(start, start + count)
        given[0, indices - start + row] = 0
        given[1 : 1 + len(rows), indices - start + row] = rows
        if embedded.positions is not None:
            own = embedded.positions[:, start : start + count]
            axes[:, row : row + own.shape[1]] = own
    return [*given, *(config.rope.rows(axes, config.head_size) if config.rope.sections else ())]
