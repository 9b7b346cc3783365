"""With AVX-512, bfloat16 weights are stored compressed. Nothing that a caller sees may show it."""

import numpy as np
import pytest

import tokenplane as tp
from tests.support.fake_backends import put
from tokenplane import kernels

BFLOAT16 = tp.DTYPES["bfloat16"]


@pytest.fixture
def device():
    with tp.open_device("cpu", fallback=False) as opened:
        yield opened


def patterns(rng, outputs, inputs, lowest, span):
    """Weights as 16-bit patterns, of either sign. Each chunk's magnitudes reach from `lowest` to `lowest + span`."""
    magnitudes = rng.integers(lowest, lowest + span + 1, (outputs, inputs))
    magnitudes[:, 0::16], magnitudes[:, 3::16] = lowest, lowest + span
    return (magnitudes | rng.integers(2, size=magnitudes.shape) << 15).astype(np.uint16)


@pytest.mark.parametrize("span", [0, 2047, 2048])
@pytest.mark.parametrize("lowest", [0, 1, 0x3800, 0x7FFF - 2048], ids=["zero", "subnormal", "ordinary", "nan"])
def test_weights_at_the_edges_of_a_chunks_range_read_back_exactly(device, lowest, span):
    bits = patterns(np.random.default_rng(0), 40, 53, lowest, span)
    weight = put(device, bits.view(BFLOAT16), tp.Purpose.WEIGHT, "bfloat16")
    np.testing.assert_array_equal(device.read(weight).view(np.uint16), bits)


def test_writing_some_rows_keeps_the_other_rows_of_their_panel(device):
    rng = np.random.default_rng(0)
    bits = patterns(rng, 70, 100, 0x3800, 2047)
    weight = put(device, bits.view(BFLOAT16), tp.Purpose.WEIGHT, "bfloat16")
    # A zero makes its chunk plain, and the last write makes it compressible again.
    for start, stop, zero_column in ((30, 35, 20), (0, 1, 70), (69, 70, 99), (29, 36, None)):
        bits[start:stop] = patterns(rng, stop - start, 100, 0x3800, 2047)
        if zero_column is not None:
            bits[start:stop, zero_column] = 0
        device.write(weight, bits[start:stop].view(BFLOAT16), start=start)
        np.testing.assert_array_equal(device.read(weight).view(np.uint16), bits)


@pytest.mark.parametrize("rows", [1, 3, 7, 100])
def test_a_product_has_the_bits_of_the_same_weights_in_float32(device, rows):
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((170, 203)).astype(BFLOAT16)
    weights[rng.random(weights.shape) < 0.001] = 0  # Both kinds of chunk then occur.
    x, results = put(device, rng.standard_normal((rows, 203)), dtype="float32"), []
    for dtype in ("bfloat16", "float32"):
        out = put(device, np.zeros((rows, 170)), dtype="float32")
        device.launch(kernels.Linear(x=x, weight=put(device, weights, tp.Purpose.WEIGHT, dtype), out=out))
        results.append(device.read(out))
    np.testing.assert_array_equal(*results)
    np.testing.assert_allclose(results[0], device.read(x) @ weights.astype(np.float64).T, atol=1e-4)
