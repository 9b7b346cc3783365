"""What the conformance suite cannot know about the recurrent kernels here: programs, transfers and real sizes."""

import types

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.ttnn.programs import device_programs
from tests.plugins.ttnn.test_device import indices, put
from tests.plugins.ttnn.test_engine import PROMPTS, greedy, mean_error
from tests.plugins.ttnn.test_sizes import empty
from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.tiny_hybrids import HYBRIDS
from tokenplane_conformance.harness.tiny_model import VOCABULARY

PUBLISHED = {
    "Qwen3.5-9B conv": ("conv", 8192, 4),
    "Qwen3.5-9B delta": ("delta", 32, 128, 128, 16),
    "Nemotron-Nano-9B scan": ("scan", 128, 80, 128, 8),
    "Qwen3.5-397B conv": ("conv", 12288, 4),
    "Qwen3.5-397B delta": ("delta", 64, 128, 128, 16),
    "Granite-4.0-H-Small conv": ("conv", 8448, 4),
    "Granite-4.0-H-Small scan": ("scan", 128, 64, 128, 1),
    "Nemotron-H-56B scan": ("scan", 256, 64, 256, 8),
}
"""The kind, the shape of a slot, and then the key heads or the groups."""
QUICK = list(PUBLISHED)[:2]


def layer(device, kind, *sizes, sequences=1, share=1, slots=4):
    """A kernel in which sequence s resumes from slot s. Its constants are zeros, and nothing else is written."""
    rows = sequences * share
    batch = kernels.StateBatch(
        positions=indices(device, np.tile(64 + np.arange(share), sequences), range(-1, 4096)),
        starts=indices(device, np.arange(sequences + 1) * share, range(rows + 1)),
        slots=indices(device, np.arange(sequences), range(-1, slots)),
    )
    purpose = Purpose.CONV_STATE if kind == "conv" else Purpose.RECURRENT_STATE
    fields = {"batch": batch, "state": device.allocate(tp.BufferSpec(shape=(slots, *sizes[:3]), purpose=purpose))}
    if kind == "conv":
        x, out = (empty(device, rows, sizes[0]) for _ in range(2))
        return kernels.CausalConv(x=x, out=out, weight=put(device, np.zeros(sizes), Purpose.CONSTANT), **fields)
    heads, height, width, groups = sizes
    zeros, gate = put(device, np.zeros(heads), Purpose.CONSTANT), empty(device, rows, heads)
    fields |= {"a_log": zeros, "dt_bias": zeros}
    if kind == "delta":
        x, out = empty(device, rows, 2 * groups * height + heads * width), empty(device, rows, heads * width)
        return kernels.GatedDelta(x=x, out=out, a=gate, b=empty(device, rows, heads), key_heads=groups, **fields)
    x, out = empty(device, rows, heads * height + 2 * groups * width), empty(device, rows, heads * height)
    return kernels.SelectiveScan(x=x, out=out, dt=gate, d=zeros, groups=groups, **fields)


def programs_of_a_later_layer(ttnn, device, kernel):
    """The first layer of a step also makes what the others share."""
    device.launch(kernel)
    with device_programs(ttnn) as programs:
        device.launch(kernel)
    return programs.total()


@pytest.mark.parametrize("name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.slow) for n in PUBLISHED])
def test_ttnn_accepts_a_published_size_and_decodes_any_batch_in_few_programs(ttnn, device, name):
    ttnn.traces.computes = False
    counts = {}
    for sequences, share in ((1, 1), (32, 1), (1, 2048), (4, 512)):
        kernel = layer(device, *PUBLISHED[name], sequences=sequences, share=share, slots=40)
        counts[sequences, share] = programs_of_a_later_layer(ttnn, device, kernel)
        for buffer in set(kernel.buffers):
            device.free(buffer)
    most = {"conv": 14, "delta": 35, "scan": 38}[PUBLISHED[name][0]]
    assert max(counts[1, 1], counts[32, 1]) <= most


def test_a_convolution_of_10240_channels_leaves_room_for_what_lies_in_l1(ttnn, device):
    ttnn.traces.computes = False
    device.allocate(tp.BufferSpec(shape=(2048, 4096), dtype="bfloat16", memory="l1"))
    device.launch(layer(device, "conv", 10240, 4, share=64))
    assert ttnn.calls["embedding"] == 2


def test_nothing_crosses_to_the_chip_while_the_same_sequences_decode(ttnn, device):
    kernel = layer(device, "delta", 2, 32, 32, 1, sequences=2)
    device.launch(kernel)
    with device.capture([kernel]) as trace:
        ttnn.calls.clear()
        device.write(kernel.batch.positions, [65, 65])
        device.replay(trace)
        assert ttnn.calls == {"execute_trace": 1}


@pytest.mark.parametrize("sizes", [("conv", 40, 4), ("delta", 2, 32, 32, 1)], ids=lambda sizes: sizes[0])
def test_a_slot_is_saved_on_the_chip_with_the_programs_of_a_decode_step(ttnn, device, sizes):
    kernel = layer(device, *sizes)
    device.launch(kernel)
    states = np.random.default_rng(0).standard_normal(kernel.state.shape, np.float32)
    device.write(kernel.state, states)
    compiled = ttnn.device.num_program_cache_entries()
    ttnn.calls.clear()
    device.copy(kernel.state, kernel.state, source_start=1, target_start=3, count=1)
    assert ttnn.calls["from_device"] == 0
    assert ttnn.device.num_program_cache_entries() == compiled
    np.testing.assert_array_equal(device.read(kernel.state), states[[0, 1, 2, 1]])


def test_sequences_that_do_not_have_equal_shares_of_the_rows_are_refused_at_a_replay_too(device):
    kernel = layer(device, "conv", 32, 4, sequences=2, share=64)
    device.launch(kernel)
    with device.capture([kernel]) as trace:
        device.write(kernel.batch.starts, [0, 3, 128])
        for run in (lambda: device.replay(trace), lambda: device.launch(kernel)):
            with pytest.raises(tp.InvalidInputError, match="ttnn gives each sequence 64 rows"):
                run()


@pytest.mark.parametrize(("heads", "value_size"), [(2, 32), (2, 64), (160, 32)])
def test_the_chunked_op_runs_only_on_a_blackhole_with_square_states_and_a_core_for_each(
    ttnn, device, chip, heads, value_size
):
    ttnn.traces.computes = False
    device.launch(layer(device, "delta", heads, 32, value_size, 1, share=64))
    fits = (chip, heads, value_size) == ("blackhole", 2, 32)
    assert ttnn.calls["transformer.chunk_gated_delta_rule"] == fits


def test_the_delta_rule_carries_each_sequence_from_chunk_to_chunk(device):
    """Every row has one key, and nothing fades. So row t has closed all but (1 - beta) ** t of the gap to its value."""
    kernel = layer(device, "delta", 2, 32, 32, 1, sequences=2, share=192)
    kernel = attrs.evolve(kernel, a_log=put(device, np.full(2, -40.0), Purpose.CONSTANT))
    b = np.repeat([[-5.0, 3.0], [-4.0, -6.0]], 192, axis=0)
    device.write(kernel.state, np.zeros(kernel.state.shape))
    device.write(kernel.x, np.ones(kernel.x.shape))
    device.write(kernel.a, np.zeros(kernel.a.shape))
    device.write(kernel.b, b)
    device.launch(kernel)
    closed = 1 - (1 + np.exp(b)) ** -np.tile(np.arange(1, 193), 2)[:, None]
    np.testing.assert_allclose(device.read(kernel.out).astype(float), np.repeat(closed, 32, 1) / 32**0.5, rtol=2**-6)


def test_a_row_that_forgets_everything_does_not_blur_the_decay_of_later_rows(device):
    """Row 1 writes a 1 under the key that every row asks for. Each later row halves it, and writes nothing."""
    kernel = layer(device, "delta", 1, 32, 32, 1, share=64)
    device.write(kernel.state, np.zeros(kernel.state.shape))
    device.write(kernel.x, np.ones(kernel.x.shape))
    device.write(kernel.a, np.where(np.arange(64) == 0, 3000.0, 0.0)[:, None])
    device.write(kernel.b, np.where(np.arange(64) == 1, 50.0, -50.0)[:, None])
    device.launch(kernel)
    np.testing.assert_allclose(device.read(kernel.out)[1:9, 0].astype(float), 0.5 ** np.arange(8) / 32**0.5, rtol=0.03)


def test_a_scan_carries_its_state_from_chunk_to_chunk(device):
    """With no decay, and u = B = C = 1, the state counts time steps of softplus(0)."""
    kernel = layer(device, "scan", 2, 32, 32, 1, sequences=2, share=320)
    device.write(kernel.state, np.zeros(kernel.state.shape))
    device.write(kernel.x, np.ones(kernel.x.shape))
    device.write(kernel.dt, np.zeros(kernel.dt.shape))
    kernel = attrs.evolve(kernel, a_log=put(device, np.full(2, -40.0), Purpose.CONSTANT))
    device.launch(kernel)
    steps = np.tile(np.arange(1, 321), 2) * np.log(2)
    np.testing.assert_allclose(device.read(kernel.out).astype(float), np.tile(32 * steps[:, None], 64), rtol=2**-7)
    np.testing.assert_allclose(device.read(kernel.state, stop=2), steps[-1], rtol=2**-9)


@pytest.mark.parametrize("family", ["qwen3_5_text", pytest.param("nemotron_h", marks=pytest.mark.slow)])
def test_a_hybrid_replays_every_step_whole_and_matches_float64(ttnn, open_llm, tmp_path, family):
    model = HYBRIDS[family](types.SimpleNamespace(rng=np.random.default_rng(0), capabilities=tp.Capabilities()), family)
    model.save(tmp_path)
    with open_llm(tmp_path, max_num_seqs=2, trace="all") as llm:
        compiled = ttnn.device.num_program_cache_entries()
        ttnn.calls.clear()
        results = llm.generate(PROMPTS, greedy(4, logprobs=VOCABULARY))
        # This one resumes from a state that the first prompt saved.
        results += llm.generate([[*PROMPTS[0][:140], 1, 2]], greedy(2, logprobs=VOCABULARY))
        stats = llm.stats()
        assert ttnn.device.num_program_cache_entries() == compiled
    assert stats.prefix_hit_tokens == 128
    assert ttnn.calls["execute_trace"] == stats.trace_replays == stats.steps
    assert ttnn.calls["begin_trace_capture"] == 0
    assert mean_error(model, results) < 0.02


def test_states_hold_back_memory_for_their_kernels_until_one_runs(ttnn, device):
    """The KV cache is sized in between, and would else leave the longest prefill no room."""
    ttnn.traces.computes = False
    kernel = layer(device, *PUBLISHED["Qwen3.5-9B delta"], share=2048)
    empty(device, int(device.memory_info("device").free * 0.995) // 8192 // 32 * 32, 4096)  # In the cache's place.
    free = device.memory_info("device").free
    device.launch(kernel)
    assert free < 200 << 20 < device.memory_info("device").free - free


def test_a_capture_that_fails_leaves_no_host_work_to_the_next(ttnn, device, monkeypatch):
    failing, other = (layer(device, "conv", 32, 4) for _ in range(2))
    for kernel in (failing, other):
        device.launch(kernel)
    with monkeypatch.context() as patch:
        patch.setattr("tests.plugins.ttnn.shadow.tracing.BYTES_PER_OP", 1 << 40)
        with pytest.raises(tp.OutOfMemoryError, match="trace_region_bytes"):
            device.capture([failing])
    device.write(failing.batch.starts, [0, 0])  # Its own kernel would refuse these.
    with device.capture([other]) as trace:
        device.replay(trace)
    assert ttnn.calls["execute_trace"] == 1
