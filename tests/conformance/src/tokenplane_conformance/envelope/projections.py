"""Products with plain and quantised weights, and lookups in quantised tables, at any shape."""

import math
from functools import partial

from tokenplane import Buffer, Purpose, QuantFormat, kernels
from tokenplane_conformance.envelope import ranges
from tokenplane_conformance.envelope.contents import noise, rows_at_every_edge, rows_to_reach, sparse_noise, summed_rows
from tokenplane_conformance.envelope.kernel_run import Staged
from tokenplane_conformance.envelope.row_kernels import ROWS, VOCABULARY, WIDTH, live_rows, picks
from tokenplane_conformance.envelope.sampling import row_subject
from tokenplane_conformance.envelope.subject import Declined, Dimension, Shape, Subject
from tokenplane_conformance.harness.formats import declared_formats
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.harness.rig import Rig

PREFILL_ROWS = 17  # Past the few rows that a backend's matrix-vector product takes.
_LAYER = {"rows": 544, "inputs": 1152, "outputs": 1152}
_LOGITS = {"rows": 288, "inputs": 32, "outputs": 65_536}


def declared_format(rig: Rig, shape: Shape, bits: int) -> QuantFormat:
    declared = declared_formats(rig, f"int{bits}")
    if not declared:
        raise Declined("storage")
    return shape.choose("format", declared)


def _weights(rig: Rig, shape: Shape, bits: int | None, outputs: list[int]) -> list[Buffer]:
    """A weight for each of `outputs`. Its inputs are rounded up to whole groups."""
    if bits:
        format = declared_format(rig, shape, bits)
        groups = math.ceil(shape["inputs"] / format.group_size)
        return [rig.weight(random_weight(rig, format, size, groups)) for size in outputs]
    dtype = shape.choose("dtype", rig.capabilities.weight_dtypes[::-1])
    return [rig.weight(noise(rig, size, shape["inputs"], dtype=dtype), dtype) for size in outputs]


def _linears(rig: Rig, shape: Shape, weights: list[Buffer]) -> tuple[kernels.Linear, ...]:
    rows, live = shape["rows"], live_rows(rig, shape)
    x = rig.buffer(summed_rows(rig, rows, weights[0].shape[1]), name="x")
    has_bias = shape.choose("bias", [True, False])
    return tuple(
        kernels.Linear(
            x=x,
            weight=weight,
            bias=rig.constant(noise(rig, weight.shape[0], scale=4)) if has_bias else None,
            out=rig.output(rows, weight.shape[0]),
            live=live,
        )
        for weight in weights
    )


def linear(bits: int | None, rig: Rig, shape: Shape) -> Staged:
    if offset := shape.sizes.get("offset"):  # Only the outputs of the weight's few written rows are judged.
        inputs = max(shape["inputs"], offset >> 18)
        outputs, dtype = rows_to_reach(offset, inputs), rig.capabilities.weight_dtypes[0]
        written = rows_at_every_edge(outputs)
        weights = [sparse_noise(rig, (outputs, inputs), written, Purpose.WEIGHT, dtype, name="weight")]
    else:
        weights = _weights(rig, shape, bits, [shape["outputs"]])
    (kernel,) = _linears(rig, shape, weights)
    return Staged(kernel)


def multi_linear(bits: int | None, rig: Rig, shape: Shape) -> Staged:
    """The large projection comes before another, whose outputs a fused product numbers on from its own."""
    outputs = [64] * shape["projections"]
    outputs[-2:-1] = [shape["outputs"]]
    weights = _weights(rig, shape, bits, outputs[: shape["projections"]])
    return Staged(kernels.MultiLinear(linears=_linears(rig, shape, weights)))


def head_linear(rig: Rig, shape: Shape) -> Staged:
    rows, heads, inputs, outputs = (shape[name] for name in ("rows", "heads", "inputs", "outputs"))
    dtype = shape.choose("dtype", rig.capabilities.weight_dtypes[::-1])
    kernel = kernels.HeadLinear(
        x=rig.buffer(summed_rows(rig, rows * heads, inputs).reshape(rows, -1), name="x"),
        weight=rig.weight(noise(rig, heads * outputs, inputs, dtype=dtype), dtype),
        out=rig.output(rows, heads * outputs),
        live=live_rows(rig, shape),
    )
    return Staged(kernel)


def quantized_embedding(bits: int, rig: Rig, shape: Shape) -> Staged:
    format, rows, size = declared_format(rig, shape, bits), shape["rows"], shape["vocabulary"]
    groups = math.ceil(shape["width"] / format.group_size)
    table = rig.buffer(random_weight(rig, format, size, groups), Purpose.EMBEDDING, name="table")
    out = rig.output(rows, table.shape[1])
    return Staged(kernels.Embedding(table=table, ids=picks(rig, rows, size), out=out, live=live_rows(rig, shape)))


def _subjects(bits: int | None) -> list[Subject]:
    feature, suffix = (f"int{bits}", f"_int{bits}") if bits else ("dense", "")
    make = partial(row_subject, feature=feature)
    inputs = Dimension(ranges.WIDTH, 32)
    product = {"rows": Dimension(ranges.ROWS, 1), "inputs": inputs, "outputs": Dimension(ranges.VOCABULARY, 32)}
    fused = {**product, "outputs": Dimension(ranges.WIDTH, 32), "projections": Dimension(ranges.PROJECTIONS, 2)}
    prefill = {**product, "rows": Dimension(ranges.ROWS, PREFILL_ROWS)}
    if bits:
        prefill["outputs"] = fused["outputs"]  # The oracle would take seconds over a whole vocabulary.
    else:  # A quantised weight is written whole, so it cannot be huge and mostly untouched.
        product["offset"] = Dimension(ranges.WEIGHT_OFFSET, 0)
        prefill["offset"] = Dimension(ranges.PREFILL_WEIGHT_OFFSET, 0)
    subjects = [
        make(f"Linear{suffix}", partial(linear, bits), product, real_steps=[_LAYER, _LOGITS]),
        make(
            f"Linear{suffix}_prefill",
            partial(linear, bits),
            prefill,
            swept=[name for name in product if name != "rows"],
        ),
        make(
            f"MultiLinear{suffix}",
            partial(multi_linear, bits),
            fused,
            swept=["outputs", "projections"] if bits else list(fused),
            real_steps=[{**_LAYER, "projections": 3}],
        ),
    ]
    if bits:
        table = {"rows": ROWS, "width": WIDTH._replace(usual=32), "vocabulary": VOCABULARY._replace(usual=8)}
        subjects.append(make(f"Embedding{suffix}", partial(quantized_embedding, bits), table))
    return subjects


def _head_subjects() -> list[Subject]:
    side = Dimension(ranges.HEAD_MATRIX, 32)
    sizes = {"heads": Dimension(ranges.HEADS, 2), "inputs": side, "outputs": side}
    real_steps = [
        {"rows": 1, "heads": 128, "inputs": 192, "outputs": 576},
        {"rows": 40, "heads": 128, "inputs": 576, "outputs": 128},
    ]
    make = partial(row_subject, stage=head_linear, feature="head_linear")
    return [
        make("HeadLinear", dimensions={"rows": Dimension(ranges.ROWS, 1), **sizes}, real_steps=real_steps),
        make("HeadLinear_prefill", dimensions={"rows": Dimension(ranges.ROWS, PREFILL_ROWS), **sizes}, swept=[*sizes]),
    ]


SUBJECTS = [*(subject for bits in (None, 8, 4) for subject in _subjects(bits)), *_head_subjects()]
