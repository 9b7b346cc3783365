"""Packed weights: their bytes are read, stored in a file, and adopted from a read-only mapping of it."""

import mmap
import tempfile

import numpy as np
import pytest

from tokenplane import BufferSpec, InvalidInputError, Purpose, QuantizedArray, kernels
from tokenplane_conformance.harness.formats import FEATURE_IDS, declared_formats
from tokenplane_conformance.harness.memory import expect_no_leak
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.rules import expect, needs

pytestmark = pytest.mark.packed

OUTPUTS = 37


def matrices(rig, purpose=Purpose.WEIGHT):
    """A spec and two matrices for it, in each dtype and declared format that has a packed layout."""
    found = []
    for dtype in rig.capabilities.weight_dtypes:
        spec = BufferSpec(shape=(OUTPUTS, 96), dtype=dtype, purpose=purpose)
        found.append((spec, *(rig.normal(*spec.shape, scale=0.1).astype(spec.numpy_dtype) for _ in range(2))))
    for format in (format for feature in FEATURE_IDS for format in declared_formats(rig, feature)):
        if purpose is Purpose.WEIGHT or not format.column_orders:
            first, second = (random_weight(rig, format, OUTPUTS, 3) for _ in range(2))
            dtype = rig.capabilities.weight_dtypes[0]
            spec = BufferSpec(shape=first.shape, dtype=dtype, purpose=purpose, quantization=format)
            found.append((spec, first, second))
    found = [case for case in found if rig.device.packed_layout(case[0])]
    needs(found, "it has no packed layout")
    return found


def packed(rig, spec, *matrices):
    """The key and the bytes of a buffer to which `matrices` have been written in turn."""
    with rig.device.allocate(spec) as buffer:
        for matrix in matrices:
            rig.device.write(buffer, matrix)
        return rig.device.packed_layout(spec).key, rig.device.read_packed(buffer)


def mapped(data):
    """The same bytes in a read-only mapping of a file."""
    with tempfile.TemporaryFile() as file:
        file.write(data.data)
        file.flush()
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)


def adopt(rig, spec, key, data, matrix):
    """A checked buffer that must hold `matrix`."""
    buffer = rig.cleanup.enter_context(rig.device.adopt_packed(spec, key, mapped(data)))
    note(rig, buffer, matrix)
    return buffer


def note(rig, buffer, matrix):
    if isinstance(matrix, QuantizedArray):
        rig.note_quantized(buffer, matrix)
    else:
        rig.note(buffer, matrix)


@pytest.mark.essential
def test_a_new_device_multiplies_by_adopted_weights(rig):
    stored = [(spec, *packed(rig, spec, matrix), matrix) for spec, matrix, _ in matrices(rig)]
    rig.claim.reopen()
    for spec, key, data, matrix in stored:
        rig.failed_at = str(spec)
        expect(rig.device.packed_layout(spec).key == key, "a layout has the same key each time that a device opens")
        weight = adopt(rig, spec, key, data, matrix)
        rig.verify_unchanged("an adopted buffer holds what was packed")
        x = rig.buffer(rig.normal(rig.rows(3), spec.shape[1]))
        rig.run(kernels.Linear(x=x, weight=weight, out=rig.output(x.shape[0], OUTPUTS)))
        rig.free_all()


def test_an_adopted_embedding_is_looked_up(rig):
    for spec, matrix, _ in matrices(rig, Purpose.EMBEDDING):
        rig.failed_at = str(spec)
        table = adopt(rig, spec, *packed(rig, spec, matrix), matrix)
        ids = rig.indices([OUTPUTS - 1, 0, 17][: rig.rows(3)], range(OUTPUTS))
        rig.run(kernels.Embedding(table=table, ids=ids, out=rig.output(*ids.shape, spec.shape[1])))
        rig.free_all()


def test_packed_bytes_depend_only_on_what_was_written(rig):
    for spec, matrix, other in matrices(rig):
        _, first = packed(rig, spec, matrix)
        kept = first.copy()
        packed(rig, spec, other)
        expect(np.array_equal(first, kept), "read_packed returns a copy", spec)
        expect(np.array_equal(packed(rig, spec, matrix)[1], kept), "a matrix always packs to the same bytes", spec)


def test_a_copy_of_an_adopted_buffer_is_a_buffer_of_its_own(rig):
    for spec, matrix, other in matrices(rig):
        rig.failed_at = str(spec)
        source, target = adopt(rig, spec, *packed(rig, spec, matrix), matrix), rig.allocate(spec)
        rig.device.copy(source, target)
        note(rig, target, matrix)
        rig.verify_unchanged("an adopted buffer can be copied")
        rig.write(target, other)
        rig.verify_unchanged("writing to a copy leaves the adopted buffer as it is")
        rig.free_all()


def test_freeing_an_adopted_buffer_gives_back_what_it_took(rig):
    spec, matrix, _ = matrices(rig)[0]
    key, data = packed(rig, spec, matrix)
    data = mapped(data)

    def cycle():
        rig.device.free(rig.device.adopt_packed(spec, key, data))

    expect_no_leak(rig, cycle, "free gives back all that adopt_packed took")


@pytest.mark.parametrize("damage", ["zeros", "ones", "random"])
def test_damaged_bytes_are_refused_or_hold_no_index_that_is_out_of_range(rig, damage):
    """The weights may then be anything. A kernel that left its buffers would crash, or change a neighbour."""
    for spec, _, _ in matrices(rig):
        layout = rig.device.packed_layout(spec)
        data = rig.rng.integers(0, 256, layout.nbytes, np.uint8)
        if damage != "random":
            data[:] = 0 if damage == "zeros" else 255
        try:
            weight = rig.cleanup.enter_context(rig.device.adopt_packed(spec, layout.key, mapped(data)))
        except InvalidInputError:
            continue
        if spec.quantization and spec.quantization.column_orders:
            try:
                rig.device.read_quantized(weight)
            except InvalidInputError as error:
                expect(False, "adopt_packed refuses a column order that is no permutation", error)
        x = rig.buffer(rig.normal(rig.rows(3), spec.shape[1]))
        out = rig.output(x.shape[0], OUTPUTS)
        if rig.device.supports(product := kernels.Linear(x=x, weight=weight, out=out)):
            rig.device.launch(product)
            rig.verify_unchanged("a kernel changes nothing but its outputs", [out])
        rig.free_all()
