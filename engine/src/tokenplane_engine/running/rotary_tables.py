"""Puts a rotation's cos or sin table on a device."""

import numpy as np

from tokenplane import Buffer, BufferSpec, Device, Purpose
from tokenplane_engine.layers.rope import RotaryTable

_ROWS_PER_WRITE = 1 << 18
"""A longer table is computed in parts, so that the host never holds a second copy of all of it."""


def upload_rotary_table(device: Device, table: RotaryTable, length: int, *, with_long: bool) -> Buffer:
    """Upload the rows of the first `length` positions. `with_long` appends those of a long sequence."""
    parts = [table, table.long] if with_long else [table]
    spec = BufferSpec(
        shape=(len(parts) * length, table.rope.size // 2),
        dtype=device.capabilities.activation_dtype,
        purpose=Purpose.CONSTANT,
        name=table.function.__name__,
    )
    buffer = device.allocate(spec)
    for index, part in enumerate(parts):
        for first in range(0, length, _ROWS_PER_WRITE):
            positions = np.arange(first, min(first + _ROWS_PER_WRITE, length))
            device.write(buffer, part.rows(positions), start=index * length + first)
    return buffer
