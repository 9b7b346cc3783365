"""How work is shared among more threads than most test machines have. Tasks are counted, and nothing is timed."""

from contextlib import closing

import numpy as np
import pytest

import tokenplane as tp
from benchmarks.phases import barriers, last_step
from tests.support.tiny_models import greedy, random_tokens, save_model
from tokenplane import kernels
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.pages import Batch, Pool, blocks_for
from tokenplane_conformance.harness.rig import Rig
from tokenplane_engine import LLM

THREADS = 32


def attend(threads, chunks, group, dtype):
    """Check attention with one KV head against the oracle, and return its bits. A chunk is (first position, rows)."""
    with closing(Claim("cpu", {"threads": threads})) as claim:
        rig = Rig(claim, [0])
        pool = Pool(rig, blocks_for(chunks, 16), kv_heads=1, head_size=8, dtype=dtype)
        counts = [rows for _, rows in chunks]
        batch = Batch(pool, counts, decode=max(counts) == 1)
        batch.load([pool.filled(first, rows, first + rows) for first, rows in chunks])
        kernel = batch.attention(batch.activations(rig.normal(sum(counts), group * 8), "queries"))
        rig.run(kernel)
        return rig.contents(kernel.out)[batch.live_rows()].tobytes()


@pytest.mark.parametrize("dtype", ["float16", "int8"])
@pytest.mark.parametrize(
    ("chunks", "group", "expected"),
    [
        pytest.param([(7000, 1)], 3, [28], id="a task for each 256 positions"),
        pytest.param([(16_500, 1)], 4, [65, 4], id="a long merge has a task for each query"),
        pytest.param([(2559, 1), *[(5, 1)] * 9], 2, [10 + 9], id="one long sequence among short ones"),
        pytest.param([(100, 1)], 24, [4], id="a short sequence has a task for each 6 queries"),
        pytest.param([(0, 128)], 3, [32], id="a short prefill"),
    ],
)
def test_attention_is_shared_out_and_keeps_its_bits(phases, chunks, group, expected, dtype):
    shared = attend(THREADS, chunks, group, dtype)
    assert phases == expected
    assert shared == attend(1, chunks, group, dtype)


def test_one_row_of_logits_is_searched_by_all_the_threads(phases):
    logits = np.random.default_rng(0).integers(-1000, 1000, (1, 32 * 4096)).astype(np.float32)
    with tp.open_device("cpu", threads=THREADS) as device:
        x = device.allocate(tp.BufferSpec(shape=logits.shape, dtype="float32"))
        out = device.allocate(tp.BufferSpec(shape=(1,), dtype="int32"))
        device.write(x, logits)
        device.launch(kernels.Argmax(x=x, out=out))
        assert device.read(out)[0] == logits.argmax()
    assert phases == [32, 1]


def test_each_task_runs_once_in_a_phase_that_has_more_than_the_queues_count(phases):
    shape = (2 * 4095 + 1, 2048)
    with tp.open_device("cpu", threads=2) as device:
        x = device.allocate(tp.BufferSpec(shape=shape, dtype="float32"))
        device.write(x, np.full(shape, 3, np.float32))
        device.launch(kernels.Activation(x=x, out=x, function="relu2"))
        assert (device.read(x) == 9).all()
    assert phases == [shape[0]]


def test_a_decode_layer_has_a_barrier_only_for_each_product_and_for_attention(tmp_path):
    counts = []
    for layers in (1, 2):
        folder = save_model(tmp_path / str(layers), num_hidden_layers=layers, hidden_size=384)
        with LLM(folder, backend="cpu", threads=THREADS) as llm:
            counts.append(barriers(last_step(llm, [random_tokens(300)], greedy(3))))
    assert counts[1] - counts[0] == 4 + 1
