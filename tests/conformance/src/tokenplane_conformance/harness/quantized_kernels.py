"""What is tried in each quantised format, by the tests of the kernels and by those of the envelope."""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from tokenplane import Array, Purpose, QuantFormat, QuantizedArray, kernels
from tokenplane_conformance.harness.experts import mixture, random_routing
from tokenplane_conformance.harness.formats import with_orders
from tokenplane_conformance.harness.quantized import one_term_at_a_time, random_weight
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.rules import expect

_EXPERTS = 3


def linear(rig: Rig, x: Array, weight: Array | QuantizedArray, **fields: Any) -> kernels.Linear:
    inputs = rig.buffer(x[: rig.rows(len(x))], name="x")
    return kernels.Linear(x=inputs, weight=rig.weight(weight), out=rig.output(inputs.shape[0], len(weight)), **fields)


def multi_linear(rig: Rig, x: Array, weights: Sequence[Array | QuantizedArray]) -> kernels.MultiLinear:
    first = linear(rig, x, weights[0])
    rows = first.x.shape[0]
    others = [attrs.evolve(first, weight=rig.weight(each), out=rig.output(rows, len(each))) for each in weights[1:]]
    return kernels.MultiLinear(linears=(first, *others))


def try_storage(rig: Rig, format: QuantFormat, purpose: Purpose) -> None:
    """Write a buffer, copy it over another, and read both."""
    outputs = 37 * (format.column_orders or 1)
    given = random_weight(rig, format, outputs, 3)
    source, target = (rig.buffer(data, purpose) for data in (given, random_weight(rig, format, outputs, 3)))
    rig.device.copy(source, target)
    rig.note_quantized(target, given)
    for buffer in (source, target):
        found = rig.device.read_quantized(buffer)
        expect(found.format == format, "a quantised buffer is read in its own format", found.format)
        for name, array in given.arrays.items():
            is_same = np.array_equal(found.arrays[name], array)
            expect(is_same, "a quantised buffer holds exactly what was written", f"other {name} in {buffer}")


def try_every_integer(rig: Rig, format: QuantFormat, rows: int) -> None:
    """Multiply by each value, zero point and factor that the format allows."""
    weight = one_term_at_a_time(rig, format, 1)
    rig.run(linear(rig, rig.rng.uniform(0.5, 1, (rows, weight.shape[1])), weight))


def try_lookups(rig: Rig, format: QuantFormat, purpose: Purpose) -> None:
    table = rig.buffer(random_weight(rig, format, 83, 3), purpose)
    ids = rig.indices([82, 0, 17, 16, 17][: rig.rows(5)], range(83))
    rig.run(kernels.Embedding(table=table, ids=ids, out=rig.output(*ids.shape, table.shape[1])))


def try_experts(rig: Rig, format: QuantFormat, rows: int) -> None:
    """In a reordered format, each expert has an order of its own."""
    routing, size = random_routing(rig, rig.rows(rows), _EXPERTS, top_k=2), format.block_size
    width, inner = (3 * size, 2 * size) if size < 128 else (2 * size, size)
    rig.run(mixture(rig, routing, width, inner, storage=with_orders(format, _EXPERTS), biases=("down",)))
