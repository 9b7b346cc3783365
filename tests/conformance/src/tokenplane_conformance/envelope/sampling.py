"""Runs a row-by-row kernel on very many rows, of which only a sample is filled and judged.

The contract allows that: a row that is not finite never affects another.
"""

import itertools
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import attrs
import numpy as np

from tokenplane import Array, Buffer, Purpose
from tokenplane_conformance.envelope.kernel_run import Staged, kernel_subject
from tokenplane_conformance.envelope.subject import Dimension, Shape, Subject
from tokenplane_conformance.harness.rig import Rig

_MOST_ELEMENTS = 1 << 17  # Up to about this many in a buffer, every row is judged.
_SAMPLE, _END_ROWS = 25, 8  # The rest of the sample is one run somewhere between the two ends.


def row_subject(
    name: str, stage: Callable[[Rig, Shape], Staged], dimensions: Mapping[str, Dimension], **fields: Any
) -> Subject:
    """A subject whose kernel has the dimension `rows`."""
    return kernel_subject(name, partial(stage_sampled, stage), dimensions, **fields)


def stage_sampled(
    stage: Callable[[Rig, Shape], Staged], rig: Rig, shape: Shape, most_elements: int = _MOST_ELEMENTS
) -> Staged:
    rows, others = shape["rows"], [size for name, size in shape.sizes.items() if name not in ("rows", "offset")]
    if rows <= 4 * _SAMPLE or rows * max(others) <= most_elements:
        return stage(rig, shape)
    # No other axis has this size, so it tells which buffers have a row for each row of the kernel.
    count = next(count for count in itertools.count(_SAMPLE) if count not in others)
    sample = stage(rig, attrs.evolve(shape, sizes={**shape.sizes, "rows": count})).kernel
    middle = rig.rng.integers(_END_ROWS, rows - count) + np.arange(count - 2 * _END_ROWS)
    places = np.array([*range(_END_ROWS), *middle, *range(rows - _END_ROWS, rows)])
    whole = {buffer: _spread(rig, buffer, places, rows) for buffer in sample.buffers}
    return Staged(sample.with_buffers(whole.__getitem__), sample=sample)


def _spread(rig: Rig, buffer: Buffer, places: Array, rows: int) -> Buffer:
    """The buffer for all `rows`, with the sample's own at `places`."""
    spec = buffer.spec
    if spec.name == "live":
        return rig.live(rows, rows)
    if spec.shape[0] != len(places) or spec.purpose not in (Purpose.ACTIVATION, Purpose.INPUT):
        return buffer
    if spec.purpose is Purpose.ACTIVATION:
        return rig.sparse(attrs.evolve(spec, shape=(rows, *spec.shape[1:])), places, rig.contents(buffer))
    data = np.resize(rig.contents(buffer), (rows, *spec.shape[1:]))  # Indices and settings must be valid in every row.
    data[places] = rig.contents(buffer)
    return rig.buffer(data, Purpose.INPUT, spec.dtype, bounds=spec.bounds, name=spec.name)
