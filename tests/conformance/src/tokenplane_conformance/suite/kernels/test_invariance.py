"""A backend that declares `batch_invariant` gives a row the same bits in any company."""

import math

import pytest

from tokenplane import FORMAT_FEATURES, kernels
from tokenplane_conformance.harness.formats import each_format
from tokenplane_conformance.harness.invariance import attend_in_any_chunks, expect_same_bits, run_natively
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.rules import needs

KINDS = ["linear", "norm", "silu", *(pytest.param(name, marks=getattr(pytest.mark, name)) for name in FORMAT_FEATURES)]
WIDTH, OUTPUTS = 773, 70


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_in_batches_of_any_size(rig, kind):
    needs(rig.capabilities.batch_invariant, "it does not declare batch_invariant")
    if kind in FORMAT_FEATURES:
        for format in each_format(rig, kind):
            weight = random_weight(rig, format, OUTPUTS, math.ceil(WIDTH / format.block_size))
            run_one_row_among_others(rig, "linear", rig.weight(weight))
    else:
        weight = rig.constant(rig.normal(WIDTH)) if kind == "norm" else rig.weight(rig.normal(OUTPUTS, WIDTH))
        run_one_row_among_others(rig, kind, weight)


def run_one_row_among_others(rig, kind, weight):
    width = weight.shape[-1]
    row, results = rig.normal(width), []
    for rows in map(rig.rows, (1, 2, 5, 7, 16, 33, 70)):
        data, place = rig.normal(rows, width, scale=3), rig.rng.integers(rows)
        data[place] = row
        fields = {"x": rig.buffer(data), "out": rig.output(rows, width if kind in ("norm", "silu") else OUTPUTS)}
        if kind == "silu":
            kernel = kernels.Activation(function="silu", **fields)
        else:
            kernel = (
                kernels.RmsNorm(weight=weight, eps=1e-5, **fields)
                if kind == "norm"
                else kernels.Linear(weight=weight, **fields)
            )
        results.append(run_natively(rig, kernel)[place])
        expect_same_bits(results[0], results[-1], f"the row, among {rows},")


@pytest.mark.parametrize("window", [None, 50])
def test_attention_in_any_chunks_and_pages(rig, window):
    attend_in_any_chunks(rig, window=window)
