"""Each fused kernel equals its parts, whether the backend takes it whole or core splits it."""

import numpy as np
import pytest

from tokenplane import kernels
from tokenplane_conformance.harness.layer import rotary_tables
from tokenplane_conformance.harness.scenes import SCENES, before_write, stage

SHAPES = [(1, 1, 576), (32, 32, 128), (9, 5, 67), (4, 0, 64)]


def padded_input(rig, rows, live, width, name):
    data = rig.normal(rig.rows(rows), width, scale=2)
    data[live:] = np.nan
    return rig.buffer(data, name=name)


def live_count(rig, rows, live):
    return None if live == rows else rig.live(rig.rows(live), rig.rows(rows))


@pytest.mark.parametrize("sum_in", ["x", "y", "another"])
@pytest.mark.parametrize(("rows", "live", "width"), SHAPES)
def test_add_and_norm(rig, rows, live, width, sum_in):
    inputs = {name: padded_input(rig, rows, live, width, name) for name in "xy"}
    total = inputs.get(sum_in) or rig.output(rig.rows(rows), width, name="sum")
    add = kernels.Add(**inputs, out=total, live=live_count(rig, rows, live))
    weight = rig.constant(rig.normal(width))
    norm = kernels.RmsNorm(x=total, weight=weight, eps=0.5, out=rig.output(*total.shape), live=add.live)
    rig.run(kernels.AddRmsNorm(add=add, norm=norm))


@pytest.mark.parametrize("outputs", [(64,), (96, 32, 32), (17, 50, 1, 33)], ids=["one", "three", "four_awkward"])
@pytest.mark.parametrize(("rows", "live", "width"), SHAPES)
def test_projections_with_their_own_dtypes_and_biases(rig, rows, live, width, outputs):
    x, count, dtypes = (
        padded_input(rig, rows, live, width, "x"),
        live_count(rig, rows, live),
        rig.capabilities.weight_dtypes,
    )
    linears = tuple(
        kernels.Linear(
            x=x,
            weight=rig.weight(rig.normal(size, width, scale=0.1), dtypes[index // 2 % len(dtypes)]),
            bias=rig.constant(rig.normal(size)) if index % 2 else None,
            out=rig.output(x.shape[0], size, name=f"output {index}"),
            live=count,
        )
        for index, size in enumerate(outputs)
    )
    rig.run(kernels.MultiLinear(linears=linears))


@pytest.mark.parametrize("function", kernels.ACTIVATIONS)
@pytest.mark.parametrize(("rows", "live", "width"), SHAPES[:3])
def test_gated_activation(rig, rows, live, width, function):
    gate, up = (padded_input(rig, rows, live, width, name) for name in ("gate", "up"))
    out, count = rig.output(*gate.shape) if live < rows else gate, live_count(rig, rows, live)
    activation = kernels.Activation(x=gate, function=function, out=out, live=count)
    rig.run(kernels.GatedActivation(activation=activation, multiply=kernels.Multiply(x=out, y=up, out=out, live=count)))


@pytest.mark.parametrize("rotated", ["whole", "half"])
@pytest.mark.parametrize("scene", [scene for scene in SCENES if "long" not in scene])
def test_rope_and_kv_write(rig, scene, rotated):
    pool, batch, _ = stage(rig, scene, before_write)
    rows, size = len(batch.live_rows()), pool.head_size
    queries = batch.activations(rig.normal(rows, 3 * pool.kv_heads * size), "queries")
    keys, values = (batch.activations(pool.random(rows), name) for name in ("keys", "values"))
    tables = rotary_tables(rig, pool.capacity, size // (2 if rotated == "whole" else 4))
    ropes = [
        kernels.Rope(x=x, out=x, positions=batch.positions, head_size=size, live=batch.live, **tables)
        for x in (queries, keys)
    ]
    rig.run(kernels.RopeKVWrite(queries=ropes[0], keys=ropes[1], write=batch.kv_write(keys, values)))
