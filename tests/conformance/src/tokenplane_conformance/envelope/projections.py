"""Products with plain and quantised weights, and lookups in quantised tables, at any shape."""

from functools import partial

from tokenplane import FORMAT_FEATURES, Buffer, Purpose, QuantFormat, kernels
from tokenplane_conformance.envelope import ranges
from tokenplane_conformance.envelope.contents import noise, rows_at_every_edge, rows_to_reach, sparse_noise, summed_rows
from tokenplane_conformance.envelope.kernel_run import Staged
from tokenplane_conformance.envelope.row_kernels import ROWS, VOCABULARY, WIDTH, live_rows, picks
from tokenplane_conformance.envelope.sampling import row_subject
from tokenplane_conformance.envelope.subject import Declined, Dimension, Shape, Subject
from tokenplane_conformance.harness.formats import declared_formats, for_row
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.harness.rig import Rig

PREFILL_ROWS = 17  # Past the few rows that a backend's matrix-vector product takes.
_LAYER = {"rows": 544, "inputs": 1152, "outputs": 1152}
_LOGITS = {"rows": 288, "inputs": 32, "outputs": 65_536}


def declared_format(rig: Rig, shape: Shape, feature: str) -> QuantFormat:
    """The first option goes to the largest size. After those of `weight_formats`, it has the shortest rows."""
    declared = declared_formats(rig, feature)
    if not declared:
        raise Declined("storage")
    listed = [format for format in declared if format in rig.capabilities.weight_formats]
    samples = [format for format in declared if format not in listed]
    samples.sort(key=lambda format: for_row(rig, format, 1)[0].block_size)
    return shape.choose("format", listed + samples)


def _weights(rig: Rig, shape: Shape, feature: str | None, outputs: list[int]) -> list[Buffer]:
    """A weight for each of `outputs`. Its inputs are rounded up to whole blocks."""
    if feature:
        format, blocks = for_row(rig, declared_format(rig, shape, feature), shape["inputs"])
        return [rig.weight(random_weight(rig, format, size, blocks)) for size in outputs]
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


def linear(feature: str | None, rig: Rig, shape: Shape) -> Staged:
    if offset := shape.sizes.get("offset"):  # Only the outputs of the weight's few written rows are judged.
        inputs = max(shape["inputs"], offset >> 18)
        outputs, dtype = rows_to_reach(offset, inputs), rig.capabilities.weight_dtypes[0]
        written = rows_at_every_edge(outputs)
        weights = [sparse_noise(rig, (outputs, inputs), written, Purpose.WEIGHT, dtype, name="weight")]
    else:
        weights = _weights(rig, shape, feature, [shape["outputs"]])
    (kernel,) = _linears(rig, shape, weights)
    return Staged(kernel)


def multi_linear(feature: str | None, rig: Rig, shape: Shape) -> Staged:
    """The large projection comes before another, whose outputs a fused product numbers on from its own."""
    outputs = [64] * shape["projections"]
    outputs[-2:-1] = [shape["outputs"]]
    weights = _weights(rig, shape, feature, outputs[: shape["projections"]])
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


def quantized_embedding(feature: str, rig: Rig, shape: Shape) -> Staged:
    rows, size = shape["rows"], shape["vocabulary"]
    format, blocks = for_row(rig, declared_format(rig, shape, feature), shape["width"])
    table = rig.buffer(random_weight(rig, format, size, blocks), Purpose.EMBEDDING, name="table")
    out = rig.output(rows, table.shape[1])
    return Staged(kernels.Embedding(table=table, ids=picks(rig, rows, size), out=out, live=live_rows(rig, shape)))


_PRODUCT = {
    "rows": Dimension(ranges.ROWS, 1),
    "inputs": Dimension(ranges.WIDTH, 32),
    "outputs": Dimension(ranges.VOCABULARY, 32),
}
_PREFILL = {**_PRODUCT, "rows": Dimension(ranges.ROWS, PREFILL_ROWS)}
_FUSED = {**_PRODUCT, "outputs": Dimension(ranges.WIDTH, 32), "projections": Dimension(ranges.PROJECTIONS, 2)}
_FUSED_LAYER = {**_LAYER, "projections": 3}
_TABLE = {"rows": ROWS, "width": WIDTH._replace(usual=32), "vocabulary": VOCABULARY._replace(usual=8)}


def _float_subjects() -> list[Subject]:
    product = {**_PRODUCT, "offset": Dimension(ranges.WEIGHT_OFFSET, 0)}
    prefill = {**_PREFILL, "offset": Dimension(ranges.PREFILL_WEIGHT_OFFSET, 0)}
    return [
        row_subject("Linear", partial(linear, None), product, real_steps=[_LAYER, _LOGITS]),
        row_subject("Linear_prefill", partial(linear, None), prefill, swept=["inputs", "outputs", "offset"]),
        row_subject("MultiLinear", partial(multi_linear, None), _FUSED, real_steps=[_FUSED_LAYER]),
    ]


def _quantized_subjects(feature: str) -> list[Subject]:
    """A quantised weight is written whole, so it cannot be huge and mostly untouched."""
    make = partial(row_subject, feature=feature)
    product, fused = partial(linear, feature), partial(multi_linear, feature)
    prefill = {**_PREFILL, "outputs": _FUSED["outputs"]}  # The oracle would take seconds over a whole vocabulary.
    subjects = [
        make(f"Linear_{feature}", product, _PRODUCT, real_steps=[_LAYER, _LOGITS]),
        make(f"Linear_{feature}_prefill", product, prefill, swept=["inputs", "outputs"]),
        make(f"MultiLinear_{feature}", fused, _FUSED, swept=["outputs", "projections"], real_steps=[_FUSED_LAYER]),
    ]
    if feature != "reordered":
        subjects.append(make(f"Embedding_{feature}", partial(quantized_embedding, feature), _TABLE))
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


SUBJECTS = [
    *_float_subjects(),
    *(subject for feature in FORMAT_FEATURES for subject in _quantized_subjects(feature)),
    *_head_subjects(),
]
