"""The rounding of an int8 KV cache, and what core checks about such a cache."""

import numpy as np
import pytest

import tokenplane as tp
from tests.support.fake_backends import Minimal
from tokenplane import Purpose


def cache_spec(shape=(3, 2, 16, 64)):
    return tp.BufferSpec(shape=shape, dtype="int8", purpose=Purpose.PAGED_KV)


def test_each_vector_is_scaled_by_its_own_largest_magnitude():
    integers, scales = tp.quantize_kv(np.array([[-254, 101.5, 2.9, 0], [0.4, -0.1, 127 / 256, 0.3]]))
    assert scales.tolist() == [2, 1 / 256]
    assert integers.tolist() == [[-127, 51, 1, 0], [102, -26, 127, 77]]
    assert (integers.dtype, scales.dtype) == (np.int8, tp.DTYPES["bfloat16"])


def test_the_largest_integer_is_127_for_every_float32_significand_so_rounding_twice_changes_nothing():
    largest = np.arange(2**23, 2**24, dtype=np.float32)[:, None]
    integers, scales = tp.quantize_kv(largest)
    assert (integers == 127).all()
    assert np.array_equal(tp.quantize_kv(tp.dequantize_kv(integers, scales))[1], scales)


def test_what_is_read_is_exact_and_is_stored_again_with_the_same_bits_at_any_size():
    vectors = np.random.default_rng(0).standard_normal((260, 24)) * np.exp2(np.arange(-140.0, 120))[:, None]
    integers, scales = tp.quantize_kv(vectors)
    read = tp.dequantize_kv(integers, scales)
    assert np.array_equal(read, integers * scales.astype(np.float64)[:, None])
    assert (np.abs(read - vectors) <= 0.5001 * scales.astype(np.float64)[:, None]).all()
    again = tp.quantize_kv(read)
    assert np.array_equal(again[0], integers)
    assert np.array_equal(again[1], scales)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_vector_that_is_not_finite_reads_as_nan_and_zeros_stay_zeros(bad):
    read = tp.dequantize_kv(*tp.quantize_kv(np.array([[1, bad], [0, 0], [127, 3]])))
    assert np.array_equal(read, [[np.nan, np.nan], [0, 0], [127, 3]], equal_nan=True)


def test_its_size_counts_the_scales_whatever_a_float_cache_is_packed_to():
    assert cache_spec().nbytes == tp.Capabilities(kv_bits=4).stored_bytes(cache_spec()) == 3 * 2 * 16 * (64 + 2)


def test_only_a_kv_cache_can_be_int8():
    with pytest.raises(tp.InvalidInputError, match="only a KV cache can"):
        tp.BufferSpec(shape=(4, 4), dtype="int8", purpose=Purpose.WEIGHT)


def test_int8_is_never_the_default_of_a_backend():
    with pytest.raises(tp.InvalidInputError, match="starts with a float dtype"):
        tp.Capabilities(kv_dtypes=("int8", "float16"))


@pytest.mark.parametrize("version", [1, 2])
def test_a_backend_that_does_not_declare_it_refuses_it(version):
    backend = type("Floats", (Minimal,), {"contract_version": version})
    with tp.open_device(backend) as device, pytest.raises(tp.UnsupportedError, match="KV cache dtype int8 is not"):
        device.allocate(cache_spec())
