"""The kernels that have no matrix. A chip computes its own columns where it can, and else needs the whole row."""

import attrs
import numpy as np
import pytest

from tokenplane import kernels
from tokenplane_conformance.harness.adapters import adapter_pages, lora
from tokenplane_conformance.harness.layer import rotary_tables
from tokenplane_conformance.harness.pages import head_size_near
from tokenplane_conformance.harness.shards import COLUMNS, each_axis, run_on_chips
from tokenplane_conformance.harness.states import Recurrence, each_kind

pytestmark = pytest.mark.tensor_parallel


def activations(rig, width, axis, name="x"):
    """Later columns are larger, so that the mean of one shard is far from that of the row."""
    return rig.buffer(rig.normal(rig.rows(5), width) * np.geomspace(0.25, 4, width), name=name, shard_axis=axis)


def output_like(rig, x, axis):
    return rig.output(*x.shape, shard_axis=axis)


@each_axis("out")
@each_axis("x")
def test_element_wise_kernels(rig, x_axis, out_axis):
    x, y = activations(rig, rig.chips * 32, x_axis), activations(rig, rig.chips * 32, COLUMNS, "y")
    run_on_chips(
        rig,
        kernels.Add(x=x, y=y, out=output_like(rig, x, out_axis)),
        kernels.Multiply(x=y, y=x, out=output_like(rig, x, out_axis)),
        kernels.Activation(x=x, function="silu", out=output_like(rig, x, out_axis)),
    )


@each_axis("y")
@each_axis("x")
def test_a_sum_in_place(rig, x_axis, y_axis):
    x, y = activations(rig, rig.chips * 17, x_axis), activations(rig, rig.chips * 17, y_axis, "y")
    run_on_chips(rig, kernels.Add(x=x, y=y, out=x))


@each_axis("out")
@each_axis("x")
def test_gather(rig, x_axis, out_axis):
    x = activations(rig, rig.chips * 32, x_axis)
    indices = rig.indices(rig.rng.permutation(x.shape[0]), range(x.shape[0]))
    run_on_chips(rig, kernels.Gather(x=x, indices=indices, out=output_like(rig, x, out_axis)))


def test_gather_spreads_each_chips_columns_of_a_constant(rig):
    rows, width = rig.rows(3), rig.chips * 32
    zeros, out = rig.indices([0] * rows, range(1)), rig.output(rows, width, shard_axis=COLUMNS)
    rig.run(kernels.Gather(x=rig.constant(rig.normal(1, width)), indices=zeros, out=out))


@each_axis("out")
@each_axis("x")
@pytest.mark.parametrize("over", ["heads", "rows"])
def test_norms(rig, over, x_axis, out_axis):
    x = activations(rig, rig.chips * 128, x_axis)
    weight = rig.constant(1 + rig.normal(64 if over == "heads" else x.shape[1], scale=0.3))
    run_on_chips(rig, kernels.RmsNorm(x=x, weight=weight, eps=1e-5, out=output_like(rig, x, out_axis)))


def test_a_norm_of_heads_that_span_two_chips(rig):
    size = rig.chips * 32
    x = activations(rig, (rig.chips + 1) * size, COLUMNS)
    rig.run(kernels.RmsNorm(x=x, weight=rig.constant(1 + rig.normal(size, scale=0.3)), eps=1e-5, out=x))


def rope(rig, x, out, head_size):
    positions = rig.indices(rig.rng.integers(0, 40, x.shape[0]), range(-1, 40), "positions")
    tables = rotary_tables(rig, 40, head_size // 2)
    return kernels.Rope(x=x, out=out, positions=positions, head_size=head_size, **tables)


@each_axis("out")
@each_axis("x")
def test_rotation(rig, x_axis, out_axis):
    size = head_size_near(rig.capabilities, 64)
    x = activations(rig, 2 * rig.chips * size, x_axis)
    run_on_chips(rig, rope(rig, x, output_like(rig, x, out_axis), size))


def test_a_rotation_of_a_head_that_spans_the_chips(rig):
    x = activations(rig, rig.chips * 32, COLUMNS)
    rig.run(rope(rig, x, x, x.shape[1]))


@each_axis("x")
@each_axis("update")
def test_add_and_norm(rig, update_axis, x_axis):
    x, update = activations(rig, rig.chips * 64, x_axis), activations(rig, rig.chips * 64, update_axis, "update")
    weight = rig.constant(1 + rig.normal(x.shape[1], scale=0.3))
    norm = kernels.RmsNorm(x=x, weight=weight, eps=1e-5, out=output_like(rig, x, None))
    run_on_chips(rig, kernels.AddRmsNorm(add=kernels.Add(x=x, y=update, out=x), norm=norm))


@each_axis("out")
@each_axis("up")
def test_gated_activation(rig, up_axis, out_axis):
    gate, up = activations(rig, rig.chips * 64, COLUMNS, "gate"), activations(rig, rig.chips * 64, up_axis, "up")
    out = output_like(rig, gate, out_axis)
    activation = kernels.Activation(x=gate, function="silu", out=out)
    run_on_chips(rig, kernels.GatedActivation(activation=activation, multiply=kernels.Multiply(x=out, y=up, out=out)))


@each_axis("base")
@each_axis("x")
def test_adapters(rig, x_axis, base_axis):
    inputs, outputs = rig.chips * 64, rig.chips * 32
    kernel = lora(rig, adapter_pages(rig, inputs, outputs, [8, 3]), inputs, outputs, [1, 0, -1, 1, 0])
    x, base = activations(rig, inputs, x_axis), activations(rig, outputs, base_axis, "base")
    run_on_chips(rig, attrs.evolve(kernel, x=x, base=base, out=base))


@each_kind
def test_a_recurrence_takes_and_gives_shards(rig, kind):
    """Every chip holds all the states. The second step shows whether each chip advanced its own copy."""
    heads = 2 * rig.chips
    layer = Recurrence(rig, kind, (rig.chips * 32, 4) if kind == "conv" else (heads, 32, 32, rig.chips))
    turns = layer.turns([(3, 1), (0, 1)], decode=True)
    step = layer.step(turns, decode=True)
    x = rig.buffer(rig.contents(step.kernel.x), name="x", shard_axis=COLUMNS)
    kernel = attrs.evolve(step.kernel, x=x, out=output_like(rig, step.kernel.out, COLUMNS))
    rig.run(kernel)
    step.load([turn._replace(first=turn.first + 1) for turn in turns])
    rig.run(kernel)
