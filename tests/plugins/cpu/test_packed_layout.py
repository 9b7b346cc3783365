"""Engine folders store cpu's packed bytes under a key, so what a key's bytes are must never change."""

import hashlib
import math
import mmap

import numpy as np
import pytest

import tokenplane as tp
from tokenplane_conformance.harness.formats import REAL_FORMATS
from tokenplane_cpu.native import usable_isas

DIGESTS = {
    "cpu, version 1, 4 lanes": "e0b0390953bc8ac7",
    "cpu, version 1, 8 lanes": "4b01e7f93d2fbf23",
    "cpu, version 1, 16 lanes": "d0f738c69ae1688d",
    "cpu, version 1, 16 lanes, compressed": "f0ac16c938db76f1",
}
"""Never edit an entry. If the layout changes, raise `kLayoutVersion` in matrix.cpp, and record the new keys."""

ROWS = 37
FORMATS = [
    tp.QuantFormat(bits=8, group_size=64),
    tp.QuantFormat(bits=4, group_size=32, column_orders=1),
    *(REAL_FORMATS[name] for name in ("Q8_0", "Q4_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS", "MXFP4")),
    *(REAL_FORMATS[name] for name in ("int4_zeros", "int4_float32", "fp8_block")),
]


def noise(name, shape, dtype):
    """Unlike NumPy's generators, a hash gives the same bytes in every version."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer(hashlib.shake_128(name.encode()).digest(size), dtype).reshape(shape).copy()


def quantized(format):
    shape = (ROWS, 2 * format.block_size)
    arrays = {name: noise(name, *layout) for name, layout in format.layout(shape).items()}
    levels = format.value_range
    arrays["values"] = (arrays["values"].view(np.uint8).astype(int) % len(levels) + levels.start).astype(np.int8)
    if format.float8:
        arrays["values"] &= ~1  # No NaN.
    if format.factor_bits == 4:
        arrays["scale_factors"] &= 15
        arrays["offset_factors"] &= 15
    if format.column_orders:
        arrays["order"][:] = np.arange(shape[1])[::-1]
    return tp.QuantizedArray(format=format, **arrays)


def samples():
    """Yields a spec and a matrix of each kind that is laid out in its own way."""
    for dtype in tp.FLOAT_DTYPES:
        matrix = noise(dtype, (ROWS, 53), tp.DTYPES[dtype])
        if dtype == "bfloat16":  # The first two chunks can be compressed.
            bits = matrix.view(np.uint16)
            bits[:, :32] = bits[:, :32] & 0x87FF | 0x3800
        yield tp.BufferSpec(shape=matrix.shape, dtype=dtype, purpose=tp.Purpose.WEIGHT), matrix
    for matrix in map(quantized, FORMATS):
        yield tp.BufferSpec(shape=matrix.shape, purpose=tp.Purpose.WEIGHT, quantization=matrix.format), matrix


def digests(device):
    hashes = {}
    for spec, matrix in samples():
        with device.allocate(spec) as buffer:
            device.write(buffer, matrix)
            hashes.setdefault(device.packed_layout(spec).key, hashlib.sha256()).update(device.read_packed(buffer))
    return {key: found.hexdigest()[:16] for key, found in hashes.items()}


@pytest.mark.parametrize("isa", usable_isas())
def test_the_bytes_of_a_layout_never_change(isa):
    with tp.open_device("cpu", options={"isa": isa}) as device:
        found = digests(device)
    assert found == {key: DIGESTS.get(key) for key in found}


def test_adopted_bytes_are_used_where_they_lie():
    spec = tp.BufferSpec(shape=(64, 32), purpose=tp.Purpose.WEIGHT)
    with tp.open_device("cpu") as device:
        layout = device.packed_layout(spec)
        pages = np.frombuffer(mmap.mmap(-1, layout.nbytes), np.uint8)
        buffer = device.adopt_packed(spec, layout.key, pages)
        pages.view(np.float32)[:] = 3
        assert (device.read(buffer) == 3).all()
