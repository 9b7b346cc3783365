"""What the conformance suite leaves open about the kernels of encoders: NaN in a sequence, limits and real sizes."""

from itertools import pairwise

import numpy as np
import pytest

from tests.plugins.ttnn.bench import Bench
from tests.plugins.ttnn.programs import host_transfers
from tests.plugins.ttnn.test_device import indices, put
from tests.plugins.ttnn.test_sizes import empty
from tokenplane import Purpose, kernels

rng = np.random.default_rng(0)


def attention(device, lengths, rows, *, heads=2, kv_heads=2, head_size=32, causal=False):
    return kernels.PackedAttention(
        queries=empty(device, rows, heads * head_size),
        keys=empty(device, rows, kv_heads * head_size),
        values=empty(device, rows, kv_heads * head_size),
        starts=indices(device, np.cumsum([0, *lengths]), range(rows + 1)),
        out=empty(device, rows, heads * head_size),
        head_size=head_size,
        scale=head_size**-0.5,
        causal=causal,
    )


def fill(device, kernel):
    """Returns the queries, keys and values as they are stored."""
    operands = kernel.queries, kernel.keys, kernel.values
    for buffer in operands:
        device.write(buffer, rng.standard_normal(buffer.shape))
    return [device.read(buffer).astype(np.float64) for buffer in operands]


def run(device, kernel):
    device.launch(kernel)
    return device.read(kernel.out).astype(np.float32)


def test_ttnns_own_op_lets_a_nan_into_the_other_windows_of_its_chunk(ttnn):
    bench, values = Bench(ttnn), np.ones((1, 1, 128, 32))
    values[0, 0, 0, 0] = np.nan
    ones = bench.put(np.ones_like(values))
    options = {"cu_window_seqlens": bench.put([0, 10, 64, 128]), "program_config": bench.chunks_of(64)}
    out = ttnn.transformer.scaled_dot_product_attention(
        ones, ones, bench.put(values), is_causal=False, scale=1.0, **options
    )
    is_spoilt = np.isnan(bench.get(out)[0, 0, :, 0])
    ttnn.close_device(bench.device)
    np.testing.assert_array_equal(np.flatnonzero(is_spoilt), range(64))


@pytest.mark.parametrize(("operand", "causal", "first_spoilt"), [("keys", False, 5), ("values", True, 30)])
def test_one_value_that_is_not_finite_spoils_exactly_the_rows_that_see_it(device, operand, causal, first_spoilt):
    kernel = attention(device, [5, 70, 20], 101, causal=causal)
    fill(device, kernel)
    expected = run(device, kernel)[:95]
    expected[first_spoilt:75] = np.nan
    buffer = getattr(kernel, operand)
    data = device.read(buffer).astype(np.float32)
    data[30, 40] = np.inf
    data[95:] = 3e38  # Padding that is finite, and whose scores are not.
    device.write(buffer, data)
    np.testing.assert_array_equal(run(device, kernel)[:95], expected)


@pytest.mark.parametrize(
    ("sequences", "head_size", "is_supported"), [(1022, 32, True), (1023, 32, False), (1, 256, True), (1, 257, False)]
)
def test_attention_is_declined_past_its_limits(device, sequences, head_size, is_supported):
    assert device.supports(attention(device, [1] * sequences, sequences, head_size=head_size)) == is_supported


@pytest.mark.slow
def test_each_of_the_most_sequences_sees_only_itself(device):
    kernel = attention(device, [1] * 1022, 1024)
    *_, values = fill(device, kernel)
    np.testing.assert_array_equal(run(device, kernel)[:1022], values[:1022])


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "head_size"), [(2047, 64), (8200, 72), (4100, 128)])
def test_a_long_sequence_is_within_a_few_roundings(device, rows, head_size):
    kernel = attention(device, [rows], rows, heads=1, kv_heads=1, head_size=head_size)
    queries, keys, values = fill(device, kernel)
    weights = np.exp(queries[::50] @ keys.T * kernel.scale)
    exact = weights @ values / weights.sum(axis=1, keepdims=True)
    error = np.linalg.norm(run(device, kernel)[::50] - exact) / np.linalg.norm(exact)
    print(f"{rows} rows: a relative error of {error:.4f}")
    assert error < 0.02  # Each of some 32 chunks rounds the result twice, by up to 2 ** -9.


@pytest.mark.parametrize(("head_size", "half"), [(72, 36), (72, 20), (32, 16), (96, 48)])
def test_heads_of_any_size_are_rotated_by_angles_that_are_activations(device, head_size, half):
    """Small integers, so that bfloat16 is exact."""
    x, (cos, sin) = rng.integers(-7, 8, (37, 3, head_size)), rng.integers(-7, 8, (2, 37, half))
    positions = rng.permutation(37)
    kernel = kernels.Rope(
        x=put(device, x.reshape(37, -1)),
        positions=indices(device, positions, range(37)),
        cos=put(device, cos),
        sin=put(device, sin),
        head_size=head_size,
        out=empty(device, 37, 3 * head_size),
    )
    low, high, rest = np.split(x, [half, 2 * half], axis=2)
    cos, sin = cos[positions, None], sin[positions, None]
    expected = np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=2)
    np.testing.assert_array_equal(run(device, kernel), expected.reshape(37, -1))


# The next tests compute no values. They show that ttnn builds the programs, within the chip's memories.


@pytest.mark.parametrize(
    ("rows", "heads", "kv_heads", "head_size", "causal"),
    [
        pytest.param(729, 16, 16, 72, False, id="SigLIP"),
        pytest.param(16_384, 16, 16, 72, False, id="Qwen3-VL", marks=pytest.mark.slow),
        pytest.param(8192, 16, 16, 64, False, id="BERT-large", marks=pytest.mark.slow),
        pytest.param(8192, 16, 8, 128, True, id="Qwen3-Embedding", marks=pytest.mark.slow),
        pytest.param(2048, 8, 4, 256, True, id="the widest heads", marks=pytest.mark.slow),
    ],
)
def test_ttnn_accepts_a_real_step_and_a_trace_could_hold_it(ttnn, device, rows, heads, kv_heads, head_size, causal):
    ttnn.traces.computes = False
    k = attention(device, [rows], rows, heads=heads, kv_heads=kv_heads, head_size=head_size, causal=causal)
    weight = empty(device, heads * head_size, purpose=Purpose.CONSTANT)
    angles, positions = empty(device, rows, head_size // 2), indices(device, np.arange(rows), range(rows))
    norm = kernels.LayerNorm(x=k.queries, weight=weight, bias=weight, eps=1e-6, out=k.queries)
    rope = kernels.Rope(x=k.keys, positions=positions, cos=angles, sin=angles, head_size=head_size, out=k.keys)
    for kernel in (norm, rope, k):
        device.launch(kernel)
        programs = ttnn.device.num_program_cache_entries()
        assert not host_transfers(ttnn, device, kernel)
        assert ttnn.device.num_program_cache_entries() == programs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "widths"),
    [(16_384, (1536, 1152, 4304, 1152)), (16_384, (1024, 4096, 1024)), (4096, (4608, 4608, 4096)), (32, (768, 768, 1))],
    ids=["Qwen3-VL-8B's tower", "Qwen3-VL-2B's tower", "a merger", "a classifier"],
)
def test_ttnn_accepts_the_norms_and_products_of_a_real_encoder(ttnn, device, rows, widths):
    ttnn.traces.computes = False
    x = empty(device, rows, widths[0])
    for inputs, outputs in pairwise(widths):
        scales, bias = (empty(device, width, purpose=Purpose.CONSTANT) for width in (inputs, outputs))
        weight, out = empty(device, outputs, inputs, purpose=Purpose.WEIGHT), empty(device, rows, outputs)
        device.launch(kernels.LayerNorm(x=x, weight=scales, bias=scales, eps=1e-6, out=x))
        device.launch(kernels.Linear(x=x, weight=weight, bias=bias, out=out))
        device.launch(kernels.Activation(x=out, function="gelu", out=out))
        x = out
    assert [ttnn.calls[name] for name in ("layer_norm", "linear", "gelu")] == [len(widths) - 1] * 3
