"""Kernels over integer weights, in each format that the backend declares."""

import attrs
import numpy as np
import pytest

from tokenplane import Purpose, QuantFormat, kernels
from tokenplane_conformance.harness.quantized import each_width, formats, random_weight


def linear(rig, x, weight, **fields):
    x = rig.buffer(x[: rig.rows(len(x))], name="x")
    return kernels.Linear(x=x, weight=rig.weight(weight), out=rig.output(x.shape[0], len(weight)), **fields)


@pytest.mark.parametrize(
    ("rows", "groups", "outputs"),
    [
        *(pytest.param(*shape, marks=pytest.mark.essential) for shape in ((1, 18, 192), (32, 8, 64))),
        *((1, 1, 1), (2, 3, 17), (5, 1, 65), (7, 5, 49), (33, 7, 130), (130, 2, 16), (3, 129, 8)),
    ],
)
@each_width
def test_linear(rig, bits, rows, groups, outputs):
    for format in formats(rig, bits):
        rig.run(linear(rig, rig.normal(rows, groups * format.group_size), random_weight(rig, format, outputs, groups)))


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("end", ["lowest", "highest"])
@each_width
def test_extremes_that_saturate_or_overflow_integer_sums(rig, bits, end, rows):
    """Every product has the largest size and one sign: in pairs, in a group, and along a whole long row."""
    value = -(1 << (bits - 1)) if end == "lowest" else (1 << (bits - 1)) - 1
    for format in formats(rig, bits):
        groups = -(-2048 // format.group_size)
        for sign in (1, -1):
            x = sign * rig.rng.uniform(0.98, 1, (rows, groups * format.group_size))
            rig.run(linear(rig, x, random_weight(rig, format, 16, groups, value)))


@pytest.mark.parametrize("inputs", ["zero_groups", "uneven_groups", "uneven_rows", "large", "small"])
@each_width
def test_inputs_that_are_hard_to_round(rig, bits, inputs):
    narrow = rig.precision.largest < 1e5
    for format in formats(rig, bits):
        x, weight = rig.normal(4, 4, format.group_size), random_weight(rig, format, 32, 4)
        if inputs == "zero_groups":
            x[0], x[:, 1] = 0, 0
        elif inputs == "uneven_groups":  # The large group counts for nothing, so it must not set the others' steps.
            x[:, 2] *= 1000
            weight.scales[:, 2] = 0
        elif inputs == "uneven_rows":
            x[1] *= 500
        else:
            x *= {"large": 500 if narrow else 1e25, "small": 0.02 if narrow else 1e-25}[inputs]
        rig.run(linear(rig, x.reshape(4, -1), weight))


@each_width
def test_subnormal_and_large_scales(rig, bits):
    for format in formats(rig, bits):
        weight = random_weight(rig, format, 32, 2)
        weight.scales[::2] = 3e-6 if rig.precision.largest > 1e5 else 1e-4
        weight.scales[1::4] = 1e4 if rig.precision.largest > 1e5 else 4
        rig.run(linear(rig, rig.normal(3, 2 * format.group_size), weight))


@each_width
def test_a_bias_padding_rows_and_a_row_that_is_not_finite(rig, bits):
    for format in formats(rig, bits):
        x, rows = rig.normal(8, 2 * format.group_size), rig.rows(8)
        x[1, 3], x[5:] = np.inf, np.nan
        fields = {"bias": rig.constant(rig.normal(40, scale=4)), "live": rig.live(min(5, rows), rows)}
        rig.run(linear(rig, x, random_weight(rig, format, 40, 2), **fields))


@pytest.mark.parametrize("purpose", ["embedding", "weight"])
@each_width
def test_embedding(rig, bits, purpose):
    tied = purpose == "weight" and rig.capabilities.tied_embeddings
    for format in formats(rig, bits):
        table = rig.buffer(random_weight(rig, format, 83, 3), Purpose.WEIGHT if tied else Purpose.EMBEDDING)
        ids = rig.indices([82, 0, 17, 16, 17][: rig.rows(5)], range(83))
        rig.run(kernels.Embedding(table=table, ids=ids, out=rig.output(*ids.shape, table.shape[1])))


@each_width
def test_projections_of_one_input_in_several_formats(rig, bits):
    for format in formats(rig, bits):
        first = linear(rig, rig.normal(6, 4 * format.group_size), random_weight(rig, format, 48, 4))
        weights = [random_weight(rig, format, 17, 4), rig.normal(32, first.x.shape[1])]
        others = [attrs.evolve(first, weight=rig.weight(w), out=rig.output(first.x.shape[0], len(w))) for w in weights]
        rig.run(kernels.MultiLinear(linears=(first, *others)))


@each_width
def test_a_format_that_is_not_declared_falls_back(rig, bits):
    sizes = {format.group_size for format in rig.capabilities.weight_formats}
    size = next(size for size in range(6, 1000, 2) if size not in sizes)
    format = QuantFormat(bits=bits, group_size=size, scale_dtype="float32", zero_points=True)
    rig.run(linear(rig, rig.normal(3, 5 * size), random_weight(rig, format, 20, 5)))
