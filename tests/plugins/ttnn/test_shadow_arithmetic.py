"""The shadow errs as much as a chip's kernels do.

Its arithmetic is derived from their source, and has no fitted constant. The figures for attention are from one trial
of the real kernels on Tenstorrent's simulator. That trial's inputs were not kept, so these were chosen to show them.
"""

import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.ttnn.bench import Bench
from tests.plugins.ttnn.shadow.arithmetic import fast_exp
from tests.plugins.ttnn.shadow.formats import rounded
from tests.plugins.ttnn.shadow.violation import Violation
from tokenplane import Purpose, kernels


@pytest.fixture
def bench(ttnn):
    bench = Bench(ttnn)
    yield bench
    ttnn.real.close_device(bench.device)


def normal(*shape, scale=1.0, mean=0.0, seed=0):
    return rounded(np.random.default_rng([seed, *shape]).normal(mean, scale, shape), "bfloat16")


def error(found, exact):
    return np.linalg.norm(found - exact) / np.linalg.norm(exact)


def excess(found, exact):
    """By what fraction `found` is too large."""
    return (found * exact).sum() / (exact * exact).sum() - 1


def product(bench, x, weight, arithmetic, weight_dtype="bfloat16", **options):
    operands = bench.put(x[None, None]), bench.put(weight[None, None], weight_dtype)
    return bench.get(bench.ttnn.linear(*operands, compute_kernel_config=arithmetic, **options))[0, 0]


@pytest.mark.parametrize(("fidelity", "expected"), [("LoFi", 1), ("HiFi2", 1), ("HiFi3", 1 + 2**-7)])
def test_the_last_bit_of_an_activation_needs_the_third_pass(bench, fidelity, expected):
    arithmetic = bench.arithmetic(fidelity, float32_sums=True)
    assert (product(bench, np.full((32, 32), 1 + 2**-7), np.eye(32), arithmetic, "bfloat4_b") == expected).all()


def test_the_last_bits_of_a_weight_need_the_second_pass(ttnn, bench):
    weight = np.full((32, 32), 1 + 2**-6)
    assert (product(bench, np.eye(32), weight, bench.arithmetic("HiFi2"), "bfloat8_b") == weight).all()
    with pytest.raises(Violation, match="LoFi reads 5 bits of a BFLOAT8_B"):
        product(bench, np.eye(32), weight, bench.arithmetic("LoFi"), "bfloat8_b")


def test_a_grid_with_no_compute_config_means_lofi(ttnn, bench):
    with pytest.raises(Violation, match="LoFi"):
        product(bench, np.eye(32), np.eye(32), None, core_grid=ttnn.real.CoreGrid(x=1, y=1))


def test_a_wormhole_has_no_fourth_pass_with_float32_sums(bench):
    arguments = (bench, np.eye(32), np.eye(32), bench.arithmetic("HiFi4", float32_sums=True))
    if bench.device.arch().name == "BLACKHOLE":
        np.testing.assert_array_equal(product(*arguments), np.eye(32))
    else:
        with pytest.raises(Violation, match="use HiFi3"):
            product(*arguments)


def test_a_long_sum_in_bfloat16_registers_grows(bench):
    """The simulator's multiply instruction, on such operands, gives an error of 0.068 and an excess of 0.050."""
    x, weight = normal(32, 4096), normal(4096, 64)
    exact = x.astype(np.float64) @ weight
    in_registers = product(bench, x, weight, bench.arithmetic("HiFi4"))
    assert error(in_registers, exact) == pytest.approx(0.068, rel=0.1)
    assert excess(in_registers, exact) == pytest.approx(0.050, rel=0.1)
    in_l1 = product(bench, x, weight, bench.arithmetic("HiFi4", sums_in_l1=True))
    in_float32 = product(bench, x, weight, bench.arithmetic("HiFi3", float32_sums=True))
    assert error(in_float32, exact) < 2**-9 < error(in_l1, exact) < error(in_registers, exact) / 4


def test_a_wide_norm_needs_float32_sums(ttnn, bench):
    x = normal(1, 1, 32, 8192)
    exact = x / np.sqrt(np.mean(x.astype(np.float64) ** 2, axis=-1, keepdims=True))
    narrow, wide = (
        bench.get(ttnn.rms_norm(bench.put(x), compute_kernel_config=bench.arithmetic("HiFi3", float32_sums=is_wide)))
        for is_wide in (False, True)
    )
    assert error(wide, exact) < 2**-9 < error(narrow, exact) / 4


def test_the_fast_exponential_is_within_3_percent():
    x = np.linspace(-80, 0, 10_000, dtype=np.float32)
    assert np.abs(fast_exp(x) / np.exp(x) - 1).max() == pytest.approx(0.03, abs=0.003)


def test_a_softmax_approximates_unless_it_is_told_not_to(ttnn, bench):
    x = normal(1, 1, 32, 64)
    exact = np.exp(x) / np.exp(x).sum(axis=-1, keepdims=True)
    careful = bench.arithmetic("HiFi3", float32_sums=True)
    assert error(bench.get(ttnn.softmax(bench.put(x), dim=-1, compute_kernel_config=careful)), exact) < 2**-9
    assert error(bench.get(ttnn.softmax(bench.put(x), dim=-1)), exact) > 0.01


class Context:
    """One sequence with two KV heads of 64, and its attention in float64."""

    def __init__(self, positions, heads=32, spread=1.0, mean=0.0):
        self.positions = positions
        self.queries = normal(1, 1, heads, 64, scale=spread)
        self.keys, self.values = normal(64, 2, 64, 64, seed=1), normal(64, 2, 64, 64, mean=mean, seed=2)
        keys, values = (cache.swapaxes(0, 1).reshape(2, -1, 64)[:, :positions] for cache in (self.keys, self.values))
        weights = np.exp(self.queries.reshape(2, -1, 64).astype(np.float64) @ keys.swapaxes(1, 2) / 8)
        self.exact = (weights / weights.sum(axis=-1, keepdims=True) @ values).reshape(self.queries.shape)

    def decode(self, bench, chunk, fidelity="HiFi4"):
        """On one core for each head, as in a full batch."""
        attended = bench.ttnn.transformer.paged_scaled_dot_product_attention_decode(
            *map(bench.put, (self.queries, self.keys, self.values)),
            page_table_tensor=bench.put([range(64)]),
            cur_pos_tensor=bench.put([self.positions - 1]),
            scale=1 / 8,
            program_config=bench.chunks_of(chunk, cores=1),
            compute_kernel_config=bench.arithmetic(fidelity),
        )
        return bench.get(attended), self.exact


@pytest.mark.parametrize(("positions", "heads"), [(40, 32), (500, 32), (4000, 32), (40, 8), (500, 8)])
def test_decode_attention_errs_as_on_the_simulator(bench, positions, heads):
    assert 0.008 < error(*Context(positions, heads).decode(bench, chunk=64)) < 0.025


def test_small_chunks_make_even_attention_a_few_percent_too_large(bench):
    """Equal sums of weights are all rounded the same way. The simulator gave 2%; the size and sign vary with inputs."""
    context = Context(4000, spread=0.05)
    assert 0.02 < excess(*context.decode(bench, chunk=64)) < 0.04
    assert abs(excess(*context.decode(bench, chunk=256))) < 0.01


def test_chunks_of_256_cut_the_error_at_4000_positions_to_a_third(bench):
    context = Context(4000, spread=0.25, mean=1.0)
    assert error(*context.decode(bench, chunk=64)) == pytest.approx(0.021, rel=0.25)
    assert error(*context.decode(bench, chunk=256)) == pytest.approx(0.007, rel=0.25)


def test_decode_attention_at_lofi(bench):
    with pytest.raises(Violation, match="LoFi"):
        Context(40).decode(bench, chunk=64, fidelity="LoFi")


@pytest.mark.parametrize("float32_sums", [False, True])
def test_with_float32_sums_a_nan_before_the_window_gets_through(bench, float32_sums):
    cache = np.ones((8, 1, 32, 64))
    cache[0, 0, 0] = np.nan
    arithmetic = bench.arithmetic("HiFi3", float32_sums=float32_sums)
    attended = bench.attend(cache, range(8), 128, sliding_window_size=32, compute_kernel_config=arithmetic)
    assert (np.isnan(attended) == float32_sums).all()


def put(device, data, purpose=Purpose.ACTIVATION, dtype="bfloat16", **spec):
    buffer = device.allocate(tp.BufferSpec(shape=np.shape(data), dtype=dtype, purpose=purpose, **spec))
    device.write(buffer, data)
    return buffer


@pytest.mark.parametrize(("weight_dtype", "bound"), [("bfloat16", 2**-9), ("bfloat8_b", 0.005), ("bfloat4_b", 0.005)])
def test_the_plugins_products_lose_at_most_an_activations_last_bit(ttnn, weight_dtype, bound):
    """A result's rounding costs 0.0017, and the last bit 0.004. Sums in bfloat16 would cost 0.008 or more."""
    x, weight = normal(32, 4096), rounded(normal(4096, 64), weight_dtype).T
    with tp.open_device("ttnn", fallback=False, options={"weight_dtype": weight_dtype}) as device:
        out = put(device, np.zeros((32, 64)))
        device.launch(kernels.Linear(x=put(device, x), weight=put(device, weight, Purpose.WEIGHT), out=out))
        assert error(device.read(out).astype(np.float32), x.astype(np.float64) @ weight.T) < bound


def test_the_plugins_decode_attention_holds_its_accuracy_at_4000_positions(device):
    """A full batch leaves each head one core. The bound lies between the simulator's 0.007 and its 0.021."""
    context, rows = Context(4000, spread=0.25, mean=1.0), 32

    def indices(data, bounds):
        return put(device, data, Purpose.INPUT, "int32", bounds=bounds)

    batch = kernels.PagedBatch(
        positions=indices([3999] + [-1] * (rows - 1), range(-1, 4096)),
        starts=indices(range(rows + 1), range(rows + 1)),
        table=indices([range(64)] * rows, range(64)),
        use=tp.PageTableUse.DECODE,
    )
    queries, out = (put(device, np.tile(context.queries.reshape(-1), (rows, 1))) for _ in range(2))
    keys, values = (put(device, cache, Purpose.PAGED_KV) for cache in (context.keys, context.values))
    device.launch(
        kernels.PagedAttention(queries=queries, key_cache=keys, value_cache=values, batch=batch, out=out, scale=1 / 8)
    )
    assert error(device.read(out)[0].astype(np.float32), context.exact.reshape(-1)) < 0.01
