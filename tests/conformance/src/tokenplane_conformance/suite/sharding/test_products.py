"""Products and lookups whose matrix is sharded. Operands are gathered and sliced, and results also summed."""

import numpy as np
import pytest

from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.formats import FEATURE_IDS, declared_formats, describe
from tokenplane_conformance.harness.own_formats import each_own_format, own_format_spec, rounded_weight
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.harness.shards import COLUMNS, ROWS, each_axis, each_matrix_axis, run_on_chips
from tokenplane_conformance.oracle.estimate import computed
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.tensor_parallel

each_weight_layout = pytest.mark.parametrize("axis", [None, ROWS, COLUMNS], ids=["whole", "by_rows", "by_columns"])


def linear(rig, rows, weight, x_axis, out_axis, **fields):
    rows, (outputs, inputs) = rig.rows(rows), weight.shape
    x = rig.buffer(rig.normal(rows, inputs), name="x", shard_axis=x_axis)
    return kernels.Linear(x=x, weight=weight, out=rig.output(rows, outputs, shard_axis=out_axis), **fields)


def as_in_a_layer(rig, rows, weight, **fields):
    """A product by rows leaves its result in shards. One by columns takes shards, and gives the whole."""
    if weight.spec.shard_axis == ROWS:
        return linear(rig, rows, weight, None, COLUMNS, **fields)
    return linear(rig, rows, weight, COLUMNS, None, **fields)


def random_matrix(rig, outputs, inputs, axis, dtype=None):
    return rig.weight(rig.normal(outputs, inputs, scale=inputs**-0.5), dtype, axis)


def embedding(rig, table, out_axis, rows=32):
    """It looks up the first and the last row of each chip's share of the vocabulary, and random ones."""
    size, width = table.shape
    firsts = np.arange(0, size, size // rig.chips)
    ids = np.concatenate([firsts[::-1], (firsts - 1) % size, rig.rng.integers(0, size, rows)])[: rig.rows(rows)]
    out = rig.output(len(ids), width, shard_axis=out_axis)
    return kernels.Embedding(table=table, ids=rig.indices(ids, range(size)), out=out)


def each_shardable_format(rig, feature, *, reordered):
    formats = [format for format in declared_formats(rig, feature) if reordered or not format.column_orders]
    needs(formats, f"it declares no {feature} format that can be sharded so")
    for format in formats:
        rig.failed_at = f"format: {describe(format)}"
        yield format
        rig.free_all()


# Linear


@pytest.mark.essential
@each_matrix_axis
@pytest.mark.parametrize("rows", [1, 32])
def test_the_shapes_of_a_real_model(rig, rows, axis):
    shape = (rig.chips * 768, 576) if axis == ROWS else (576, rig.chips * 768)
    run_on_chips(rig, as_in_a_layer(rig, rows, random_matrix(rig, *shape, axis)))


@each_axis("out")
@each_axis("x")
@each_weight_layout
def test_a_product_with_a_bias_from_and_to_each_layout(rig, axis, x_axis, out_axis):
    weight, bias = random_matrix(rig, rig.chips * 32, rig.chips * 64, axis), rig.normal(rig.chips * 32, scale=4)
    run_on_chips(rig, linear(rig, 5, weight, x_axis, out_axis, bias=rig.constant(bias)))


@each_matrix_axis
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (5, 33, 17), (33, 50, 65)])
def test_awkward_shards_are_sliced_and_gathered(rig, rows, inputs, outputs, axis):
    for dtype in rig.capabilities.weight_dtypes:
        weight = random_matrix(rig, rig.chips * outputs, rig.chips * inputs, axis, dtype)
        run_on_chips(rig, linear(rig, rows, weight, None, None))
        run_on_chips(rig, linear(rig, rows, weight, COLUMNS, COLUMNS))
        rig.free_all()


@each_matrix_axis
def test_every_input_reaches_its_output_at_any_precision(rig, axis):
    """With one term in each sum, no declared precision can hide a chip that is left out or counted twice."""
    size = rig.chips * 64
    weight = rig.weight(np.eye(size)[rig.rng.permutation(size)], shard_axis=axis)
    kernel = linear(rig, 9, weight, COLUMNS, None)
    rig.write(kernel.x, rig.rng.choice([-2, -1, 1, 2], kernel.x.shape))
    expected = computed(kernel.out, rig.expected(kernel)[kernel.out].value, 0.0)
    run_on_chips(rig, kernel)
    rule = "Linear gives a product with one term, whose weight is 1, to within one rounding"
    expected.check(rig.contents(kernel.out), rule, kernel.out)


@each_matrix_axis
def test_padding_and_a_row_that_is_not_finite_harm_no_other_row(rig, axis):
    rows, weight = rig.rows(32), random_matrix(rig, rig.chips * 32, rig.chips * 32, axis)
    kernel = linear(rig, rows, weight, COLUMNS, None, live=rig.live(rows // 2, rows))
    x = rig.normal(*kernel.x.shape)
    x[2::8, -1], x[rows // 2 :] = np.inf, np.nan
    rig.write(kernel.x, x)
    run_on_chips(rig, kernel)


@each_matrix_axis
def test_rewritten_rows_of_a_weight_take_effect(rig, axis):
    kernel = as_in_a_layer(rig, 3, random_matrix(rig, rig.chips * 32, rig.chips * 32, axis))
    rig.run(kernel)
    rig.write(kernel.weight, rig.normal(5, kernel.weight.shape[1]), 30)
    run_on_chips(rig, kernel)


@each_matrix_axis
@pytest.mark.parametrize("feature", FEATURE_IDS)
def test_quantized_products(rig, feature, axis):
    for format in each_shardable_format(rig, feature, reordered=axis == ROWS):
        weight = rig.weight(random_weight(rig, format, rig.chips * 19, rig.chips * 2), shard_axis=axis)
        bias = rig.constant(rig.normal(weight.shape[0], scale=4))
        run_on_chips(rig, as_in_a_layer(rig, 1, weight), as_in_a_layer(rig, 9, weight, bias=bias))


@each_matrix_axis
def test_products_in_own_formats(rig, axis):
    for name in each_own_format(rig):
        weight = rounded_weight(rig, own_format_spec(rig, name, rig.chips * 32, rig.chips * 64, axis))
        run_on_chips(rig, as_in_a_layer(rig, 5, weight))


@each_axis("x")
def test_several_projections_each_with_its_own_layout(rig, x_axis):
    rows, inputs = rig.rows(5), rig.chips * 64
    x = rig.buffer(rig.normal(rows, inputs), name="x", shard_axis=x_axis)

    def project(outputs, axis, out_axis):
        weight, bias = random_matrix(rig, outputs, inputs, axis), rig.constant(rig.normal(outputs, scale=4))
        return kernels.Linear(x=x, weight=weight, bias=bias, out=rig.output(rows, outputs, shard_axis=out_axis))

    queries, keys, values = (project(rig.chips * heads * 64, ROWS, COLUMNS) for heads in (2, 1, 1))
    run_on_chips(rig, kernels.MultiLinear(linears=(queries, keys, values)))
    whole, summed, gathered = project(64, None, None), project(96, COLUMNS, None), project(inputs, ROWS, None)
    run_on_chips(rig, kernels.MultiLinear(linears=(queries, whole, summed, gathered)))


# Embedding


@each_axis("out")
@each_weight_layout
def test_a_lookup_to_each_layout(rig, axis, out_axis):
    data, dtype = rig.normal(rig.chips * 37, rig.chips * 32), rig.capabilities.weight_dtypes[0]
    run_on_chips(rig, embedding(rig, rig.buffer(data, Purpose.EMBEDDING, dtype, shard_axis=axis), out_axis))


def test_a_row_that_is_not_looked_up_may_hold_anything(rig):
    """A chip that lacks an id's row must give zeros for it, and not one of its own rows times zero."""
    data = np.full((rig.chips * 37, 64), np.nan)
    data[-2] = rig.normal(64)
    table = rig.buffer(data, Purpose.EMBEDDING, rig.capabilities.weight_dtypes[0], shard_axis=ROWS)
    ids = rig.indices([len(data) - 2], range(len(data)))
    run_on_chips(rig, kernels.Embedding(table=table, ids=ids, out=rig.output(1, 64)))


@each_matrix_axis
@pytest.mark.parametrize("feature", [feature for feature in FEATURE_IDS if feature != "reordered"])
def test_quantized_lookups(rig, feature, axis):
    for format in each_shardable_format(rig, feature, reordered=False):
        data = random_weight(rig, format, rig.chips * 19, rig.chips if axis == COLUMNS else 1)
        rig.run(embedding(rig, rig.buffer(data, Purpose.EMBEDDING, shard_axis=axis), None))


@each_matrix_axis
def test_one_tied_buffer_serves_embedding_and_linear(rig, axis):
    needs(rig.capabilities.tied_embeddings, "it declares tied_embeddings=False")
    lookup = embedding(rig, random_matrix(rig, rig.chips * 37, rig.chips * 32, axis), None)
    logits = rig.output(lookup.out.shape[0], rig.chips * 37, name="logits")
    run_on_chips(rig, lookup, kernels.Linear(x=lookup.out, weight=lookup.table, out=logits))


# HeadLinear


@each_axis("out")
@each_axis("x")
def test_each_chip_multiplies_its_own_heads(rig, x_axis, out_axis):
    rows, heads = rig.rows(5), 2 * rig.chips
    x = rig.buffer(rig.normal(rows, heads * 64), name="x", shard_axis=x_axis)
    out = rig.output(rows, heads * 32, shard_axis=out_axis)
    run_on_chips(rig, kernels.HeadLinear(x=x, weight=random_matrix(rig, heads * 32, 64, ROWS), out=out))
