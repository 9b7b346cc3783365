import numpy as np

import tokenplane as tp
from tokenplane_engine.layers.rope import LongScaling, Rope, RotaryTable
from tokenplane_engine.running import rotary_tables


def test_a_table_that_is_written_in_parts_has_every_row_in_its_place(monkeypatch):
    monkeypatch.setattr(rotary_tables, "_ROWS_PER_WRITE", 4)
    scaling = LongScaling(factor=2, original_length=5, factors=(1, 1), long_factors=(2, 4), attention_factor=1)
    table = RotaryTable(Rope(head_size=4, size=4, theta=100, scaling=scaling), np.sin)
    with tp.open_device("reference") as device:
        found = device.read(rotary_tables.upload_rotary_table(device, table, 10, with_long=True))
    angles = np.arange(10)[:, None] * [1, 0.1]
    np.testing.assert_allclose(found, np.sin(np.concatenate([angles, angles / [2, 4]])), atol=1e-6)
