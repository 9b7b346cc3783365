"""The product on wgmma, against the conformance suite's float64 oracle."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.cuda.steps import launched_functions, linear
from tokenplane import kernels
from tokenplane_conformance.harness.experts import random_matrices
from tokenplane_conformance.harness.formats import REAL_FORMATS
from tokenplane_cuda.layouts import round_up
from tokenplane_cuda.planning import wgmma_product
from tokenplane_cuda.planning.decoders import Decoder

pytestmark = pytest.mark.usefixtures("nan_padding", "few_multiprocessors")
FORMATS = {
    "16_bits": None,
    "simple_int8": tp.QuantFormat(bits=8, group_size=64),
    "simple_int4": tp.QuantFormat(bits=4, group_size=32),
    **REAL_FORMATS,
}
QUICK = {("16_bits", "bfloat16", 128), ("16_bits", "float16", 64), ("simple_int4", "bfloat16", 128)}
QUICK |= {("int3_zeros", "float16", 128)}


def projection(rig, x, outputs, format=None, live=None):
    return kernels.Linear(
        x=x,
        weight=random_matrices(rig, outputs, x.shape[1], format),
        bias=rig.constant(rig.normal(outputs)),
        out=rig.output(x.shape[0], outputs),
        live=live,
    )


def run_on_wgmma(rig, kernel):
    has_wgmma = rig.device.backend._session.card.has_wgmma  # A real card may not.
    assert launched_functions(rig, kernel)[-1] == ("wgmma_matmul" if has_wgmma else "matmul")
    rig.run(kernel)


def variants():
    for name, format in FORMATS.items():
        for dtype in ("bfloat16", "float16"):
            for tile in wgmma_product.tiles_for(Decoder.of(format)):
                marks = () if (name, dtype, tile.rows) in QUICK else pytest.mark.slow
                yield pytest.param(name, dtype, tile, id=f"{name}-{dtype}-{tile.rows}", marks=marks)


@pytest.mark.parametrize(("name", "dtype", "tile"), list(variants()))
def test_each_variant_round_its_ring_for_several_turns(open_rig, monkeypatch, name, dtype, tile):
    monkeypatch.setattr(wgmma_product, "TILES", (tile,))
    rig, format, rows = open_rig({"dtype": dtype}), FORMATS[name], 2 * tile.rows + 40
    inputs = 611 if format is None else round_up(608, format.block_size)
    x = rig.buffer(rig.normal(rows, inputs))
    run_on_wgmma(rig, projection(rig, x, 3 * 128 + 13, format, rig.live(rows - 21, rows)))


@pytest.mark.parametrize("name", ["16_bits", "simple_int4"])
@pytest.mark.parametrize("inputs", [32, 128, 192])
def test_tiles_of_fewer_steps_than_the_ring_has_stages_in_two_bands(open_rig, name, inputs):
    rig = open_rig()
    run_on_wgmma(rig, projection(rig, rig.buffer(rig.normal(1024 + 260, inputs)), 200, FORMATS[name]))


def test_three_projections_share_a_launch_whatever_rows_are_live(open_rig):
    rig, rows = open_rig(), 300
    x, live = rig.buffer(rig.normal(rows, 72)), rig.live(rows, rows)
    kernel = kernels.MultiLinear(linears=tuple(projection(rig, x, outputs, live=live) for outputs in (136, 7, 129)))
    assert len(launched_functions(rig, kernel)) == 1
    for count in (rows, 0, 1, 128, 129):
        rig.write(live, [count])
        run_on_wgmma(rig, kernel)


def test_the_bits_do_not_depend_on_which_block_or_consumer_takes_a_tile(open_rig, monkeypatch):
    rig, call, results = open_rig(), wgmma_product._call, []
    kernel = linear(rig, 260, 200, 300)
    for blocks in (1, 2, 9):
        monkeypatch.setattr(wgmma_product, "_call", lambda product, tile, _, blocks=blocks: call(product, tile, blocks))
        run_on_wgmma(rig, attrs.evolve(kernel))
        results.append(rig.read(kernel.out))
    assert all(np.array_equal(result, results[0]) for result in results)
