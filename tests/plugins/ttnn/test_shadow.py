"""The shadow is only a proof if it refuses what a chip would get wrong."""

import numpy as np
import pytest

from tests.plugins.ttnn.bench import Bench
from tests.plugins.ttnn.shadow.formats import rounded
from tests.plugins.ttnn.shadow.violation import Violation


@pytest.fixture
def bench(ttnn):
    bench = Bench(ttnn)
    yield bench
    ttnn.real.close_device(bench.device)


def test_it_serves_more_reads_than_the_mock_device_can_queue(ttnn, bench):
    x = bench.put([[7]])
    for _ in range(10_000):
        host = ttnn.from_device(x)
    assert host.to_numpy().tolist() == [[7]]


@pytest.mark.parametrize("dtype", ["bfloat16", "bfloat8_b", "bfloat4_b"])
def test_it_rounds_as_ttnn_converts(ttnn, bench, dtype):
    rng = np.random.default_rng(0)
    x = (rng.standard_normal((64, 72)) * np.exp(rng.uniform(-6, 6, (64, 72)))).astype(np.float32)
    x[0], x[1] = 0, np.arange(72) * 2 - 15.5
    converted = ttnn.Tensor(x, getattr(ttnn, dtype), layout=ttnn.TILE_LAYOUT)
    expected = ttnn.to_layout(ttnn.to_dtype(converted, ttnn.float32), ttnn.ROW_MAJOR_LAYOUT).to_numpy()
    assert (expected != x).any()
    np.testing.assert_array_equal(rounded(x, dtype), expected)


def test_a_result_is_rounded_to_its_dtype(ttnn, bench):
    one, little = bench.put(np.ones((32, 32))), bench.put(np.full((32, 32), 2.0**-9))
    assert (bench.get(ttnn.add(one, little)) == 1).all()


def test_real_ttnn_judges_each_call(ttnn, bench):
    with pytest.raises(RuntimeError, match="width of the first tensor"):
        ttnn.linear(bench.put(np.ones((1, 1, 32, 64))), bench.put(np.ones((1, 1, 32, 64))))


def test_a_capture_runs_nothing_and_a_replay_reads_present_contents(ttnn, bench):
    x, trace = bench.doubling()
    assert (bench.get(x) == 2).all()
    ttnn.copy_host_to_device_tensor(bench.host(np.full((32, 32), 5.0)), x)
    bench.replay(trace)
    bench.replay(trace)
    assert (bench.get(x) == 20).all()


@pytest.mark.parametrize("forbidden", ["read", "write", "waiting", "compiled"])
def test_what_a_capture_forbids(ttnn, bench, forbidden):
    x = bench.put(np.ones((32, 32)))
    steps = {
        "read": lambda: ttnn.from_device(x),
        "write": lambda: ttnn.copy_host_to_device_tensor(bench.host(np.ones((32, 32))), x),
        "waiting": lambda: ttnn.synchronize_device(bench.device),
        "compiled": lambda: ttnn.silu(x),
    }
    with pytest.raises(Violation, match=forbidden):
        bench.capture(steps[forbidden])


def test_a_tensor_from_after_the_capture_must_be_gone_at_a_replay(bench):
    x, trace = bench.doubling()
    late = bench.put(np.ones((32, 64)))
    with pytest.raises(Violation, match="made after its capture: Found 1 device buffer"):
        bench.replay(trace)
    del late
    bench.replay(trace)
    assert (bench.get(x) == 4).all()


def test_no_op_is_compiled_between_a_capture_and_its_replay(ttnn, bench):
    x, trace = bench.doubling()
    ttnn.silu(x)
    with pytest.raises(Violation, match="compiled after its capture"):
        bench.replay(trace)


def test_a_trace_does_not_keep_its_tensors_alive(bench):
    trace = bench.doubling()[1]
    with pytest.raises(Violation, match="freed"):
        bench.replay(trace)


def test_a_released_trace_is_not_replayed(ttnn, bench):
    _, trace = bench.doubling()
    ttnn.release_trace(bench.device, trace)
    with pytest.raises(Violation, match="released"):
        bench.replay(trace)


def test_an_id_that_ttnn_would_follow_out_of_its_table(ttnn, bench):
    with pytest.raises(Violation, match="within its table"):
        ttnn.embedding(bench.put(np.full((1, 32), 64, np.uint32)), bench.put(np.ones((64, 32))))


@pytest.mark.parametrize(
    ("block", "table", "start", "rule"),
    [
        (32, [0, -1, 0, 0, 0, 0, 0, 0], 0, "block id"),
        (32, [0, 8, 0, 0, 0, 0, 0, 0], 0, "block id"),
        (32, [0] * 8, 5, "multiple of both chunk sizes"),
        (32, [0] * 8, 224, "within its table"),
        (16, [0] * 8, 0, "whole tiles"),
    ],
)
def test_attention_that_ttnn_accepts_and_a_chip_gets_wrong(bench, block, table, start, rule):
    with pytest.raises(Violation, match=rule):
        bench.attend(np.ones((8, 1, block, 64)), table, start)


def test_a_head_whose_last_columns_decode_attention_would_leave_out(ttnn, bench):
    queries, cache = bench.put(np.ones((1, 1, 16, 576))), bench.put(np.ones((8, 1, 32, 576)))
    with pytest.raises(Violation, match="whole blocks of 8 tiles"):
        ttnn.transformer.paged_scaled_dot_product_attention_decode(
            queries, cache, cache, page_table_tensor=bench.put([[0] * 8]), cur_pos_tensor=bench.put([0]), scale=1.0,
            sliding_window_size=None, program_config=bench.chunks_of(64),
        )  # fmt: skip


def test_a_nan_gets_through_the_mask_of_its_own_chunk_only(bench):
    cache = np.ones((8, 1, 32, 64))
    cache[1, 0, 31] = np.nan
    assert np.isnan(bench.attend(cache, range(8), 0)).any(axis=1).tolist() == [False] * 32 + [True] * 32
    assert np.isnan(bench.attend(cache, range(8), 0, chunk=64)).any(axis=1).all()


def test_a_fill_skips_minus_one_and_not_zero(ttnn, bench):
    cache = bench.put(np.zeros((8, 1, 32, 64)))
    tokens = np.repeat([1.0, 2.0, 3.0], 32 * 64).reshape(1, 1, 96, 64)
    ttnn.experimental.paged_fill_cache(cache, bench.put(tokens), bench.put([[5, -1, 0, 7, 7, 7, 7, 7]]), batch_idx=0)
    assert bench.get(cache).mean(axis=(1, 2, 3)).tolist() == [3, 0, 0, 0, 0, 1, 0, 0]
