"""What the encoder kernels promise beyond the contract: the same bits, shared work, and GELU to float32's precision."""

import math

import numpy as np
import pytest

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cpu.native import usable_isas

each_isa = pytest.mark.parametrize("isa", usable_isas())


def upload(device, array, **spec):
    buffer = device.allocate(tp.BufferSpec(shape=array.shape, dtype=array.dtype.name, **spec))
    device.write(buffer, array)
    return buffer


def random_sequences(lengths, heads, kv_heads, head_size):
    """For each sequence, its queries, keys and values."""
    rng = np.random.default_rng(0)
    widths = [count * head_size for count in (heads, kv_heads, kv_heads)]
    return [[rng.standard_normal((length, width), np.float32) for width in widths] for length in lengths]


def attend(sequences, head_size, *, causal=False, **options):
    """Pack the sequences before three rows of NaN, and return the result of each."""
    starts = np.cumsum([0, *(len(queries) for queries, _, _ in sequences)], dtype=np.int32)
    with tp.open_device("cpu", options=options) as device:
        queries, keys, values = (
            upload(device, np.pad(np.concatenate(parts), ((0, 3), (0, 0)), constant_values=np.nan))
            for parts in zip(*sequences, strict=True)
        )
        out = device.allocate(queries.spec)
        bounded = upload(device, starts, purpose=tp.Purpose.INPUT, bounds=range(starts[-1] + 1))
        settings = {"head_size": head_size, "scale": 0.3, "causal": causal}
        device.launch(
            kernels.PackedAttention(queries=queries, keys=keys, values=values, starts=bounded, out=out, **settings)
        )
        return np.split(device.read(out), starts[1:])[:-1]


def attend_in_float64(sequence, head_size, causal):
    rows = len(sequence[0])
    queries, keys, values = (part.astype(np.float64).reshape(rows, -1, head_size).swapaxes(0, 1) for part in sequence)
    keys, values = (part.repeat(len(queries) // len(part), axis=0) for part in (keys, values))
    weights = np.exp(0.3 * queries @ keys.swapaxes(1, 2))
    if causal:
        weights = np.tril(weights)
    return (weights @ values / weights.sum(axis=2, keepdims=True)).swapaxes(0, 1).reshape(rows, -1)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(3, 3, 32), (4, 2, 72), (2, 1, 5)])
@each_isa
def test_a_sequence_has_the_same_bits_however_it_is_packed(isa, heads, kv_heads, head_size, causal):
    sequences = random_sequences([1, 300, 0, 17, 49, 7], heads, kv_heads, head_size)
    packed = attend(sequences, head_size, causal=causal, isa=isa, threads=1)
    for sequence, result in zip(sequences, packed, strict=True):
        if len(result):
            np.testing.assert_allclose(result, attend_in_float64(sequence, head_size, causal), rtol=0, atol=1e-5)
            [alone] = attend([sequence], head_size, causal=causal, isa=isa, threads=3)
            np.testing.assert_array_equal(alone, result)


@pytest.mark.parametrize(("lengths", "heads"), [([1024], 1), ([5] * 16, 2)], ids=["one long", "many short"])
def test_attention_has_a_task_for_each_of_32_threads(phases, lengths, heads):
    attend(random_sequences(lengths, heads, heads, 8), 8, threads=32)
    [tasks] = phases
    assert tasks >= 32


@each_isa
def test_gelu_is_within_rounding_of_the_error_function(isa):
    x = np.concatenate([np.linspace(-20, 20, 8001), [1e-30, -1e-30, 3e38, -3e38, np.inf, np.nan]]).astype(np.float32)
    with tp.open_device("cpu", options={"isa": isa}) as device:
        buffer = upload(device, x[None])
        device.launch(kernels.Activation(x=buffer, out=buffer, function="gelu"))
        [result] = device.read(buffer)
    expected = np.array([value / 2 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()])
    np.testing.assert_allclose(result, expected, rtol=3e-7, atol=6e-8)
    near_zero = abs(x) < 2
    np.testing.assert_allclose(result[near_zero], expected[near_zero], rtol=1.5e-6)
