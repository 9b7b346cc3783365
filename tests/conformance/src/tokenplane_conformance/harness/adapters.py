"""Random adapters in their pages, and the kernel that applies them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.rig import Rig

MODULES = 3


def adapter_pages(
    rig: Rig, inputs: int, outputs: int, ranks: Sequence[int], *, width: int | None = None, dtype: str | None = None
) -> kernels.LoraPages:
    """An adapter of each rank in each module, at scattered slots of three blocks. Every other slot is NaN."""
    width, dtype = width or inputs + outputs, dtype or rig.capabilities.weight_dtypes[0]
    room = -(-max(ranks) * (inputs + outputs) // width) + 1
    each = -(-len(ranks) * MODULES // 3) + 1
    stored = np.full(((3 * each - 1) * room, width), np.nan)
    # The places that end a block are taken first, and each run of slots ends with its place.
    ends = [3 * each - 2, each - 1]
    places = ends + [place for place in rig.rng.permutation(3 * each - 1) if place not in ends]
    table = np.array([np.roll(ranks, module) for module in range(MODULES)]).T
    slots = np.zeros(table.shape, int)
    for place, entry in zip(places, np.ndindex(MODULES, len(ranks)), strict=False):
        rank = table[entry[::-1]]
        weights = np.append(rig.normal(rank * inputs, scale=inputs**-0.5), rig.normal(rank * outputs))
        slots[entry[::-1]] = slot = (place + 1) * room - max(1, -(-len(weights) // width))
        stored.reshape(-1)[slot * width :][: len(weights)] = weights
    return kernels.LoraPages(
        blocks=tuple(
            rig.buffer(block, Purpose.LORA_PAGES, dtype) for block in np.split(stored, [each * room, 2 * each * room])
        ),
        slots=rig.indices(slots, range(len(stored)), "slots"),
        ranks=rig.indices(table, range(max(ranks) + 1), "ranks"),
        scales=rig.buffer(rig.rng.choice([-1.5, 0.3, 2, 4], table.shape), Purpose.INPUT, "float32", name="scales"),
    )


def lora(
    rig: Rig,
    pages: kernels.LoraPages,
    inputs: int,
    outputs: int,
    choices: Sequence[int],
    *,
    module: int = 0,
    in_place: bool = True,
    **fields: Any,
) -> kernels.Lora:
    choices = choices[: rig.rows(len(choices))]
    base = rig.buffer(rig.normal(len(choices), outputs), name="base")
    return kernels.Lora(
        x=rig.buffer(rig.normal(len(choices), inputs), name="x"),
        base=base,
        out=base if in_place else rig.output(len(choices), outputs),
        choices=rig.indices(choices, range(-1, pages.slots.shape[0]), "choices"),
        pages=pages,
        module=module,
        **fields,
    )
