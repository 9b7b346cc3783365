"""Kernels over quantised weights, in each format that the backend declares."""

import math

import attrs
import numpy as np
import pytest

from tokenplane import FORMAT_FEATURES, Purpose, QuantFormat, kernels
from tokenplane_conformance.harness.formats import declared_formats, each_feature, each_format, each_width, formats
from tokenplane_conformance.harness.quantized import (
    every_value,
    factor_limit,
    level_limit,
    one_term_at_a_time,
    random_weight,
    scaled,
)
from tokenplane_conformance.harness.quantized_kernels import linear, multi_linear, try_every_integer, try_lookups
from tokenplane_conformance.rules import needs

each_phase = pytest.mark.parametrize("rows", [1, 17])


def is_narrow(rig):
    """Whether it has only float16's range."""
    return rig.precision.largest < 1e5


def silence_group(weight, group):
    """Make all the weights of that stored group zero, in every row."""
    has_factors = weight.format.supergroup_size
    for terms in (weight.scale_factors, weight.offset_factors) if has_factors else (weight.scales, weight.offsets):
        if terms is not None:
            terms[:, group] = 0


@pytest.mark.parametrize(
    ("rows", "blocks", "outputs"),
    [
        *(pytest.param(*shape, marks=pytest.mark.essential) for shape in ((1, 18, 192), (32, 8, 64))),
        *((1, 1, 1), (2, 3, 17), (5, 1, 65), (7, 5, 49), (33, 7, 130), (130, 2, 16), (3, 129, 8)),
    ],
)
@each_feature
def test_linear(rig, feature, rows, blocks, outputs):
    for format in each_format(rig, feature):
        count = blocks if format.block_size <= 128 else math.ceil(blocks / 3)  # Large blocks make a long row sooner.
        rig.run(linear(rig, rig.normal(rows, count * format.block_size), random_weight(rig, format, outputs, count)))


@each_phase
@each_feature
def test_every_value_zero_point_and_factor(rig, feature, rows):
    """For float8, these include the subnormals and both zeros."""
    for format in each_format(rig, feature):
        try_every_integer(rig, format, rows)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("end", ["lowest", "highest"])
@each_feature
def test_extremes_that_saturate_or_overflow_integer_sums(rig, feature, end, rows):
    """Every product has the largest size and one sign: in pairs, in a group, and along a whole long row."""
    for format in each_format(rig, feature):
        value, blocks = every_value(format)[0 if end == "lowest" else -1], math.ceil(2048 / format.block_size)
        for sign in (1, -1):
            x = sign * rig.rng.uniform(0.98, 1, (rows, blocks * format.block_size))
            rig.run(linear(rig, x, random_weight(rig, format, 16, blocks, value)))


@pytest.mark.parametrize("inputs", ["zero_groups", "uneven_groups", "uneven_rows", "large", "small"])
@each_feature
def test_inputs_that_are_hard_to_round(rig, feature, inputs):
    for format in each_format(rig, feature):
        blocks = math.ceil(4 * format.group_size / format.block_size)
        x = rig.normal(4, blocks * format.block_size // format.group_size, format.group_size)  # In the stored order.
        weight = random_weight(rig, format, 32, blocks)
        large = 500 * min(1, 512 / weight.shape[1])  # The sums stay within float16's range.
        if inputs == "zero_groups":
            x[0], x[:, 1] = 0, 0
        elif inputs == "uneven_groups":  # The large group counts for nothing, so it must not set the others' steps.
            x[:, 2] *= 1000
            silence_group(weight, 2)
        elif inputs == "uneven_rows":
            x[1] *= large
        elif inputs == "large":
            x *= large if is_narrow(rig) else 1e25
        else:
            x *= 0.02 if is_narrow(rig) else 1e-25
        x = x.reshape(4, -1)
        if weight.order is not None:
            x = x[:, np.argsort(weight.order[0])]
        rig.run(linear(rig, x, weight))


@each_feature
def test_subnormal_and_large_scales(rig, feature):
    for format in each_format(rig, feature):
        weight = random_weight(rig, format, 32, 2)
        narrow_limit = min(4, 512 / level_limit(format) / factor_limit(format))
        small, large = (1e-4, narrow_limit) if is_narrow(rig) else (3e-6, 1e4)
        weight.scales[::2], weight.scales[1::4] = small, large
        if weight.offsets is not None:
            weight.offsets[::2], weight.offsets[1::4] = -small, -large
        rig.run(linear(rig, rig.normal(3, 2 * format.block_size), weight))


@each_phase
@each_feature
def test_scales_outside_the_range_of_float16(rig, feature, rows):
    wide = [format for format in formats(rig, feature) if format.scale_dtype != "float16"]
    needs(wide, "its formats have float16 scales")
    for format in filter(wide.__contains__, each_format(rig, feature)):
        if is_narrow(rig):  # Such weights cannot be held, but a block of them must count as zeros.
            weight, factors = random_weight(rig, format, 32, 2, every_value(format)[-1]), np.tile([1, 1e-30], (32, 1))
        else:
            weight, factors = random_weight(rig, format, 32, 2), np.tile([[1e-20], [1e20]], (16, 2))
        rig.run(linear(rig, rig.normal(rows, 2 * format.block_size), scaled(weight, factors)))


@each_feature
def test_a_bias_padding_rows_and_a_row_that_is_not_finite(rig, feature):
    for format in each_format(rig, feature):
        x, rows = rig.normal(8, 2 * format.block_size), rig.rows(8)
        x[1, 3], x[5:] = np.inf, np.nan
        fields = {"bias": rig.constant(rig.normal(40, scale=4)), "live": rig.live(min(5, rows), rows)}
        rig.run(linear(rig, x, random_weight(rig, format, 40, 2), **fields))


@pytest.mark.parametrize("purpose", ["embedding", "weight"])
@each_feature
def test_embedding(rig, feature, purpose):
    needs(feature != "reordered", "no embedding is reordered")
    tied = purpose == "weight" and rig.capabilities.tied_embeddings
    for format in each_format(rig, feature):
        try_lookups(rig, format, Purpose.WEIGHT if tied else Purpose.EMBEDDING)


@each_feature
def test_an_embedding_of_every_value_zero_point_and_factor(rig, feature):
    needs(feature != "reordered", "no embedding is reordered")
    for format in each_format(rig, feature):
        table = rig.buffer(one_term_at_a_time(rig, format, 1), Purpose.EMBEDDING)
        size, width = table.shape
        ids = rig.indices(rig.rng.permutation(size)[: rig.rows(size)], range(size))
        rig.run(kernels.Embedding(table=table, ids=ids, out=rig.output(*ids.shape, width)))


@each_feature
def test_projections_of_one_input_in_several_formats(rig, feature):
    """Two reordered weights have different orders."""
    for format in each_format(rig, feature):
        x = rig.normal(6, 4 * format.block_size)
        weights = [random_weight(rig, format, 48, 4), random_weight(rig, format, 17, 4), rig.normal(32, x.shape[1])]
        rig.run(multi_linear(rig, x, weights))


@each_phase
@each_feature
def test_projections_whose_formats_group_one_input_differently(rig, feature, rows):
    """So an input that was rounded or reordered for one weight does not suit the next."""
    own = formats(rig, feature)
    earlier = FORMAT_FEATURES[: FORMAT_FEATURES.index(feature)]  # A fault in a later one must not fail this one.
    others = [format for name in earlier for format in declared_formats(rig, name)[-1:]]
    mixed = [format for format in (*own, *others) if 768 % format.block_size == 0]
    needs(len(mixed) > 1, "it declares no two such formats")
    weights = [random_weight(rig, format, 24, 768 // format.block_size) for format in mixed]
    x = rig.normal(rows, 768)
    x[:, :16] *= 1000
    for weight in weights:
        silence_group(weight, 0)
    rig.run(multi_linear(rig, x, weights))


@each_phase
@pytest.mark.reordered
def test_projections_that_share_one_column_order(rig, rows):
    """As those of a real checkpoint do. A backend may then reorder the input once."""
    for format in each_format(rig, "reordered"):
        first, second, third = (random_weight(rig, format, outputs, 2) for outputs in (48, 16, 17))
        almost = first.order.copy()
        almost[0, [format.group_size // 2, -1]] = almost[0, [-1, format.group_size // 2]]
        x = rig.normal(rows, first.shape[1])
        x[:, almost[0, -1]] = 30
        weights = [first, attrs.evolve(second, order=first.order), attrs.evolve(third, order=almost)]
        rig.run(multi_linear(rig, x, weights))


@each_width
def test_a_format_that_is_not_declared_falls_back(rig, bits):
    sizes = {format.group_size for format in rig.capabilities.weight_formats}
    size = next(size for size in range(6, 1000, 2) if size not in sizes)
    format = QuantFormat(bits=bits, group_size=size, scale_dtype="float32", zero_points=True)
    rig.run(linear(rig, rig.normal(3, 5 * size), random_weight(rig, format, 20, 5)))
