"""The kernels that work row by row, and their fused forms, at any shape."""

import math
from functools import partial
from typing import Any

import attrs
import numpy as np

import tokenplane as tp
from tokenplane import Array, Buffer, Purpose, kernels
from tokenplane_conformance.envelope import ranges
from tokenplane_conformance.envelope.contents import (
    edge_rows,
    narrowest_first,
    noise,
    rows_to_reach,
    sparse_noise,
    summed_rows,
)
from tokenplane_conformance.envelope.kernel_run import Staged, kernel_subject
from tokenplane_conformance.envelope.sampling import row_subject, stage_sampled
from tokenplane_conformance.envelope.subject import Dimension, Shape
from tokenplane_conformance.harness.pages import head_size_near
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.rules import needs

ROWS, WIDTH, OFFSET = Dimension(ranges.ROWS, 3), Dimension(ranges.WIDTH, 64), Dimension(ranges.OFFSET, 0)
VOCABULARY = Dimension(ranges.VOCABULARY, 64)
HEAD_SIZE = Dimension(ranges.HEAD_SIZE, 0)
_EPS = 1e-5


def live_rows(rig: Rig, shape: Shape) -> Buffer | None:
    """Every row is live, whether a buffer says so or none is given."""
    return rig.live(shape["rows"], shape["rows"]) if shape.choose("live", [True, False]) else None


def result_of(rig: Rig, shape: Shape, x: Buffer) -> Buffer:
    return x if shape.choose("in_place", [False, True]) else rig.output(*x.shape)


def head_size(rig: Rig, shape: Shape) -> int:
    """Where the shape leaves it open, one of the two that most models have."""
    usual = [head_size_near(rig.capabilities, size) for size in (64, 128)]
    return shape["head_size"] or shape.choose("head_size", usual)


def picks(rig: Rig, rows: int, size: int) -> Buffer:
    """Indices below `size`. The last row picks the last entry."""
    return rig.indices(np.resize(edge_rows(size, 7), rows)[::-1], range(size), "indices")


def rotary_tables(rig: Rig, positions: Array, length: int, half: int) -> dict[str, Any]:
    """Tables of `length` rows, of which only `positions` are filled, and row 0, which padding may read."""
    rows = np.unique(np.append(positions.clip(0), 0))
    angles, dtype = noise(rig, len(rows), half, scale=3), rig.capabilities.activation_dtype
    return {
        name: rig.sparse(tp.BufferSpec(shape=(length, half), dtype=dtype, purpose=Purpose.CONSTANT), rows, table)
        for name, table in (("cos", np.cos(angles)), ("sin", np.sin(angles)))
    }


def embedding(rig: Rig, shape: Shape) -> Staged:
    rows, capabilities = shape["rows"], rig.capabilities
    width = max(shape["width"], shape["offset"] >> 18)
    size = max(shape["vocabulary"], rows_to_reach(shape["offset"], width))
    dtype = shape.choose("dtype", narrowest_first(capabilities.weight_dtypes))
    tied = shape.choose("tied", [False, capabilities.tied_embeddings])
    ids, purpose = picks(rig, rows, size), Purpose.WEIGHT if tied else Purpose.EMBEDDING
    table = sparse_noise(rig, (size, width), edge_rows(size, 7), purpose, dtype, name="table")
    return Staged(kernels.Embedding(table=table, ids=ids, out=rig.output(rows, width), live=live_rows(rig, shape)))


def gather(rig: Rig, shape: Shape) -> Staged:
    """A far offset takes as many rows as a step may have, and then as wide ones as it needs."""
    rows, most_rows = shape["rows"], rig.rows(2**14 + 1)
    width = max(shape["width"], 64 * math.ceil(shape["offset"] / max(1, most_rows - 1) / 64))
    size = max(shape["source_rows"], rows_to_reach(shape["offset"], width))
    needs(size <= max(most_rows, shape["source_rows"]) and width <= VOCABULARY.range.largest, "it declares fewer rows")
    dtype = rig.capabilities.activation_dtype
    x = sparse_noise(rig, (size, width), edge_rows(size, 7), Purpose.ACTIVATION, dtype, name="x")
    indices = picks(rig, rows, size)
    return Staged(kernels.Gather(x=x, indices=indices, out=rig.output(rows, width), live=live_rows(rig, shape)))


def rms_norm(rig: Rig, shape: Shape) -> Staged:
    rows, heads, size = shape["rows"], shape["heads"], shape["width"]
    x = rig.buffer(summed_rows(rig, rows * heads, size).reshape(rows, -1), name="x")
    weight, out = rig.constant(noise(rig, size)), result_of(rig, shape, x)
    return Staged(kernels.RmsNorm(x=x, weight=weight, eps=_EPS, out=out, live=live_rows(rig, shape)))


def add_rms_norm(rig: Rig, shape: Shape) -> Staged:
    terms = summed_rows(rig, 2 * shape["rows"], shape["width"])
    x, y = rig.buffer(terms[::2], name="x"), rig.buffer(terms[1::2], name="y")
    add = kernels.Add(x=x, y=y, out=x, live=live_rows(rig, shape))
    weight = rig.constant(noise(rig, shape["width"]))
    norm = kernels.RmsNorm(x=x, weight=weight, eps=_EPS, out=rig.output(*x.shape), live=add.live)
    return Staged(kernels.AddRmsNorm(add=add, norm=norm))


def _random_rows(rig: Rig, shape: Shape, name: str) -> Buffer:
    return rig.buffer(noise(rig, shape["rows"], shape["width"], scale=2), name=name)


def _activation(rig: Rig, shape: Shape) -> kernels.Activation:
    x, function = _random_rows(rig, shape, "x"), shape.choose("function", kernels.ACTIVATIONS)
    return kernels.Activation(x=x, function=function, out=result_of(rig, shape, x), live=live_rows(rig, shape))


def activation(rig: Rig, shape: Shape) -> Staged:
    return Staged(_activation(rig, shape))


def gated_activation(rig: Rig, shape: Shape) -> Staged:
    gate = _activation(rig, shape)
    multiply = kernels.Multiply(x=gate.out, y=_random_rows(rig, shape, "up"), out=gate.out, live=gate.live)
    return Staged(kernels.GatedActivation(activation=gate, multiply=multiply))


def binary(kind: type[kernels.Add | kernels.Multiply], rig: Rig, shape: Shape) -> Staged:
    x, y = (_random_rows(rig, shape, name) for name in "xy")
    return Staged(kind(x=x, y=y, out=result_of(rig, shape, x), live=live_rows(rig, shape)))


def rope(rig: Rig, shape: Shape) -> Staged:
    rows, size, length = shape["rows"], head_size(rig, shape), shape["context"]
    positions = np.resize(edge_rows(length, 7), rows)[::-1]
    x = rig.buffer(noise(rig, rows, shape["heads"] * size), name="x")
    kernel = kernels.Rope(
        x=x,
        positions=rig.indices(positions, range(-1, length), "positions"),
        head_size=size,
        out=result_of(rig, shape, x),
        live=live_rows(rig, shape),
        **rotary_tables(rig, positions, length, max(1, int(size * shape.choose("rotated", [1, 0.5])) // 2)),
    )
    return Staged(kernel)


def _logits(rig: Rig, rows: int, width: int, winners: int = 1) -> Buffer:
    """The last three rows have: a NaN in the last column; a tie between that and the middle; the winners at the end."""
    x = noise(rig, rows, width)
    x[np.arange(rows), rig.rng.integers(0, width, rows)] = 12
    x[-3:-2, -1] = np.nan
    x[-2:-1, [width // 2, -1]] = 13
    x[-1, -winners:] += 10
    x[-1, -1] = 16
    return rig.buffer(x, name="x")


def argmax(rig: Rig, shape: Shape) -> Staged:
    x = _logits(rig, shape["rows"], shape["vocabulary"])
    return Staged(kernels.Argmax(x=x, out=rig.output(shape["rows"], dtype="int32"), live=live_rows(rig, shape)))


def far_argmax(rig: Rig, shape: Shape) -> Staged:
    """Over logits of so many bytes, whose width ends at the largest vocabulary."""
    width, itemsize = max(64, shape["bytes"] >> 13), tp.DTYPES[rig.capabilities.activation_dtype].itemsize
    rows = rows_to_reach(shape["bytes"] // itemsize, width)
    needs(rig.rows(rows) == rows, "it declares fewer rows")
    return stage_sampled(argmax, rig, attrs.evolve(shape, sizes={"rows": rows, "vocabulary": width}))


def top_k(rig: Rig, shape: Shape) -> Staged:
    rows, k = shape["rows"], shape["k"]
    kernel = kernels.TopK(
        x=_logits(rig, rows, max(shape["vocabulary"], k), k),
        temperatures=rig.buffer(rig.rng.uniform(0.7, 1.5, rows), Purpose.INPUT, "float32", name="temperatures"),
        out=rig.output(rows, k, dtype="int32"),
        probabilities=rig.output(rows, k, dtype="float32", name="probabilities"),
        live=live_rows(rig, shape),
    )
    return Staged(kernel)


ELEMENTWISE = {"rows": ROWS, "width": Dimension(attrs.evolve(ranges.WIDTH, is_costly=False), 64)}
_HEADS = Dimension(ranges.HEADS, 1)
_ROPE = {"rows": ROWS, "context": Dimension(ranges.CONTEXT, 20), "heads": _HEADS, "head_size": HEAD_SIZE}
_SELECTION = {"rows": ROWS, "vocabulary": VOCABULARY}

# Each has over 2 ** 24 elements, and the heads of all its rows number over 2 ** 16.
_PREFILL = [{"rows": 2112, "width": 8192}]
_LOGITS = {"rows": 128, "vocabulary": 151_936}

SUBJECTS = [
    row_subject(
        "Embedding", embedding, {**ELEMENTWISE, "vocabulary": VOCABULARY, "offset": OFFSET}, real_steps=_PREFILL
    ),
    row_subject("Gather", gather, {**ELEMENTWISE, "source_rows": ROWS, "offset": OFFSET}, real_steps=_PREFILL),
    row_subject(
        "RmsNorm",
        rms_norm,
        {**ELEMENTWISE, "heads": _HEADS},
        real_steps=[*_PREFILL, {"rows": 2112, "heads": 64, "width": 128}],
    ),
    row_subject("AddRmsNorm", add_rms_norm, ELEMENTWISE, real_steps=_PREFILL),
    row_subject("Activation", activation, ELEMENTWISE, real_steps=_PREFILL),
    row_subject("GatedActivation", gated_activation, ELEMENTWISE, real_steps=_PREFILL),
    row_subject("Add", partial(binary, kernels.Add), ELEMENTWISE, real_steps=_PREFILL),
    row_subject("Multiply", partial(binary, kernels.Multiply), ELEMENTWISE, real_steps=_PREFILL),
    row_subject("Rope", rope, _ROPE, real_steps=[{"rows": 2112, "heads": 64, "head_size": 128, "context": 40_960}]),
    row_subject("Argmax", argmax, _SELECTION, real_steps=[_LOGITS]),
    kernel_subject("Argmax_logits", far_argmax, {"bytes": Dimension(ranges.LOGITS_BYTES, 1)}),
    row_subject("TopK", top_k, {**_SELECTION, "k": Dimension(ranges.TOP_K, 8)}, real_steps=[{**_LOGITS, "k": 64}]),
]
