"""Products that are large enough to be cut into blocks, strips and slices, over inputs that are hard to round."""

from contextlib import closing

import attrs
import numpy as np
import pytest

from tokenplane import QuantFormat, kernels
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.formats import REAL_FORMATS
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.harness.quantized_kernels import linear
from tokenplane_conformance.harness.rig import Rig
from tokenplane_cpu.native import usable_isas

FORMATS = {name: REAL_FORMATS[name] for name in ("Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q8_0", "IQ4_NL", "MXFP4")}
each_isa = pytest.mark.parametrize("isa", usable_isas())


def results_by_rows(isa, threads, format, shape, row_counts):
    """The same product's first rows, for each number of rows. The oracle checks the largest."""
    outputs, inputs = shape
    with closing(Claim("cpu", {"isa": isa, "threads": threads})) as claim:
        rig = Rig(claim, [0])
        x = rig.normal(max(row_counts), inputs)
        x[1, -5] = 1e7  # The other groups of this row are far smaller than its peak.
        if format is None:
            weight = rig.weight(rig.normal(outputs, inputs), "bfloat16")
            kernel = kernels.Linear(x=rig.buffer(x), weight=weight, out=rig.output(len(x), outputs))
        else:
            kernel = linear(rig, x, random_weight(rig, format, outputs, inputs // format.block_size))
        rig.run(kernel)
        results = []
        for rows in row_counts:
            fewer = attrs.evolve(kernel, x=rig.buffer(x[:rows]), out=rig.output(rows, outputs))
            rig.device.launch(fewer)
            results.append(rig.device.read(fewer.out))
        return results


@pytest.mark.parametrize("name", [*FORMATS, "bfloat16"])
@pytest.mark.parametrize(
    ("shape", "row_counts"), [((1630, 256), (270, 50, 8, 1)), ((40, 8448), (9, 4, 2, 1))], ids=["strips", "slices"]
)
@each_isa
def test_a_row_has_the_same_bits_however_the_product_is_cut(isa, shape, row_counts, name):
    expected, *_ = results_by_rows(isa, 1, FORMATS.get(name), shape, row_counts[:1])
    for threads in (1, 9):
        for result in results_by_rows(isa, threads, FORMATS.get(name), shape, row_counts):
            np.testing.assert_array_equal(result, expected[: len(result)])


@pytest.mark.parametrize("rows", [1, 7, 50])
@pytest.mark.parametrize("ratio", [1e2, 2e3, 2.1e3, 3e4, 1e6, 1e20])
@each_isa
def test_a_huge_input_that_meets_zero_weights_costs_the_other_groups_no_precision(isa, ratio, rows):
    with closing(Claim("cpu", {"isa": isa})) as claim:
        rig = Rig(claim, [0])
        weight = random_weight(rig, QuantFormat(bits=4, group_size=32), 32, 8)
        weight.scales[:, 0] = 0
        x = rig.normal(rows, 256)
        x[:, 0] = 2.5 * ratio
        kernel = linear(rig, x, weight)
        rig.device.launch(kernel)
        expected = x.astype(np.float64) @ weight.dequantize().astype(np.float64).T
        error = rig.device.read(kernel.out) - expected
    # Eight bits over a peak of about 2.5 leave an error of 2.5 / 127 / sqrt(12), which is 0.6%.
    assert np.linalg.norm(error) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(("outputs", "inputs"), [(208, 384), (48, 1536), (40, 384), (32, 200)])
@each_isa
def test_float32_rows_have_the_same_bits_in_a_large_step_as_in_a_small_one(isa, outputs, inputs):
    """With AVX2 and whole panels, a step of 24 rows or more takes other code, which does not pack them."""
    rng = np.random.default_rng(0)
    x, weights, bias = (
        rng.standard_normal(shape, np.float32) for shape in [(277, inputs), (2, outputs, inputs), outputs]
    )
    results = []
    for threads, rows in [(1, 277), (9, 277), (2, 25), (2, 23), (1, 1)]:
        with closing(Claim("cpu", {"isa": isa, "threads": threads})) as claim:
            rig = Rig(claim, [0])
            source = rig.buffer(x[:rows])
            linears = tuple(
                kernels.Linear(
                    x=source, weight=rig.weight(weight, "float32"), bias=added, out=rig.output(rows, outputs)
                )
                for weight, added in zip(weights, (rig.constant(bias), None), strict=True)
            )
            rig.device.launch(kernels.MultiLinear(linears=linears))
            results.append(np.hstack([rig.device.read(kernel.out) for kernel in linears]))
    expected = x.astype(np.float64) @ np.vstack(weights).T + np.pad(bias, (0, outputs))
    np.testing.assert_allclose(results[0], expected, rtol=0, atol=1e-5 * abs(expected).max())
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0][: len(result)])
