"""The tiled product in each shape, whole and split along its inputs, against the conformance suite's float64 oracle."""

import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.cuda.steps import plan, shrink_workspace
from tokenplane import kernels
from tokenplane_conformance.harness.experts import random_matrices
from tokenplane_conformance.harness.formats import REAL_FORMATS
from tokenplane_cuda import planning
from tokenplane_cuda.planning import tiled

pytestmark = pytest.mark.usefixtures("nan_padding")
FORMATS = {
    "16_bits": None,
    "int8": tp.QuantFormat(bits=8, group_size=32),
    "int4": tp.QuantFormat(bits=4, group_size=32),
    "general": REAL_FORMATS["int3_zeros"],
}


def projection(rig, rows, inputs, outputs, format=None):
    return kernels.Linear(
        x=rig.buffer(rig.normal(rows, inputs)),
        weight=random_matrices(rig, outputs, inputs, format),
        bias=rig.constant(rig.normal(outputs)),
        out=rig.output(rows, outputs),
        live=rig.live(rows - 3, rows),
    )


def shapes():
    """Every run has each tile in 16 bits on one card, and each format in one tile on both."""
    for tile in tiled.TILES:
        for name in FORMATS:
            for capability in (80, 90):
                is_quick = tile == (32, 128) or (name, capability) == ("16_bits", 90)
                label = f"{tile.rows}x{tile.outputs}-{name}-sm_{capability}"
                yield pytest.param(tile, name, capability, id=label, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize(("tile", "name", "capability"), list(shapes()))
def test_each_tile_round_its_pipeline_whole_and_split(open_rig, monkeypatch, tile, name, capability):
    rig = open_rig(capability=capability, shared_bytes=99 << 10)
    inputs = 1248 + 3 * (name == "16_bits")  # Over twice the deepest pipeline, and a ragged end.
    for splits in (1, 3):
        monkeypatch.setattr(tiled, "_choices", lambda *_, splits=splits: [(tile, splits)])
        kernel = projection(rig, tile.rows + 7, inputs, tile.outputs + 13, FORMATS[name])
        assert plan(rig, kernel)[0].grid == (4, splits)
        rig.run(kernel)


def test_a_split_product_gives_the_same_bits_again_and_again(open_rig):
    """Each run finds the counters as the last left them. The rows that are live change in between."""
    rig = open_rig()
    kernel, results = projection(rig, 40, 2048, 70), []
    assert plan(rig, kernel)[0].grid[1] > 2
    for live in (40, 0, 5, 40):
        rig.write(kernel.live, [live])
        rig.run(kernel)
        results.append(rig.read(kernel.out))
    np.testing.assert_array_equal(results[-1], results[0])


def test_splits_keep_to_the_workspace_that_reordered_inputs_leave(open_rig):
    rig = open_rig()
    kernel = projection(rig, 20, 2048, 40, REAL_FORMATS["int4_desc_act"])
    shrink_workspace(rig, 128 + 20 * 2048 * 2 + 3 * 4 * 32 * 64)
    assert plan(rig, kernel)[1].grid == (1, 3)
    rig.run(kernel)


@pytest.mark.parametrize("rows", [17, 32, 33, 64, 65, 128])
@pytest.mark.parametrize(
    ("inputs", "outputs"), [(2048, 2048), (8192, 2048), (4096, 6144), (14336, 4096), (4096, 28672)]
)
def test_up_to_128_rows_read_each_weight_once_and_nearly_fill_an_a100(plug, rows, inputs, outputs):
    plug(capability=80, multiprocessors=108)
    with tp.open_device("cuda") as device:
        x, out = (device.allocate(tp.BufferSpec(shape=(rows, width), dtype="bfloat16")) for width in (inputs, outputs))
        weight = device.allocate(tp.BufferSpec(shape=(outputs, inputs), dtype="bfloat16", purpose=tp.Purpose.WEIGHT))
        (call,) = planning.plan(kernels.Linear(x=x, weight=weight, out=out), device.backend._session.site)
    tiles, splits = call.grid
    assert tiles * dict(call.unit.macros)["TILE_OUTPUTS"] == outputs
    assert tiles * splits >= 0.8 * 108
