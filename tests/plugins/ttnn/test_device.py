"""What the conformance suite cannot know about this backend: its memories, refusals and traces."""

import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.ttnn.shadow import ops
from tests.support.unknown_values import wrongly_accepted
from tokenplane import BufferSpec, L2Policy, PageTableUse, Purpose, kernels
from tokenplane_ttnn.sdk import translated

TILE_BYTES = 32 * 32 * 2
BANKS = {"wormhole": 64, "blackhole": 110}


def put(device, data, purpose=Purpose.ACTIVATION, dtype="bfloat16", **spec):
    buffer = device.allocate(BufferSpec(shape=np.shape(data), dtype=dtype, purpose=purpose, **spec))
    device.write(buffer, data)
    return buffer


def indices(device, data, bounds):
    return put(device, data, Purpose.INPUT, "int32", bounds=bounds)


def used(device, memory):
    info = device.memory_info(memory)
    return info.total - info.free


def doubling(device, width=64):
    x = put(device, np.ones((32, width)))
    return x, [kernels.Add(x=x, y=x, out=x)]


def attention(device, use, positions, starts, table):
    batch = kernels.PagedBatch(
        positions=indices(device, positions, range(-1, 256)),
        starts=indices(device, starts, range(len(positions) + 1)),
        table=indices(device, table, range(-1, 8)),
        use=use,
    )
    keys, values = (put(device, np.ones((8, 1, 32, 64)), Purpose.PAGED_KV) for _ in range(2))
    queries, out = (put(device, np.ones((len(positions), 64))) for _ in range(2))
    return kernels.PagedAttention(queries=queries, key_cache=keys, value_cache=values, batch=batch, out=out, scale=0.1)


def test_it_says_what_it_ran_on(device, chip):
    capabilities = device.capabilities
    assert (capabilities.ran_on, capabilities.sdk_version) == ("mock", "ttnn 0.81.1")
    assert capabilities.device_name.startswith(chip)


def test_a_chip_is_opened_once(device):
    with pytest.raises(tp.PluginError, match="already open"):
        tp.open_device("ttnn")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weight_dtype": "int8"}, "one of bfloat16, bfloat8_b"),
        ({"activation_memory": "sram"}, "one of dram, l1"),
        ({"trace_region_bytes": 0}, "trace_region_bytes"),
        ({"l1_bytes": 1 << 30}, "leaves the kernels .* too little"),
    ],
)
def test_a_bad_option_is_named_and_leaves_the_chip_free(ttnn, options, words):
    with pytest.raises(tp.InvalidInputError, match=words):
        tp.open_device("ttnn", options=options)
    tp.open_device("ttnn").close()


def test_a_hang_loses_the_device():
    message = "TT_THROW @ file.cpp:1: tt::exception\ninfo:\nTIMEOUT: device timeout\nbacktrace:\n --- frame"
    with pytest.raises(tp.DeviceLostError, match="device timeout; reset it"), translated("a step"):
        raise RuntimeError(message)


# Storage


@pytest.mark.parametrize(("dtype", "tile_bytes"), [("bfloat16", TILE_BYTES), ("bfloat8_b", 1024 + 64)])
@pytest.mark.parametrize(("purpose", "shape"), [(Purpose.WEIGHT, (768, 512)), (Purpose.PAGED_KV, (96, 2, 32, 64))])
def test_weights_and_pages_are_tiles_in_dram(ttnn, purpose, shape, dtype, tile_bytes):
    with tp.open_device("ttnn", options={"weight_dtype": dtype, "kv_dtype": dtype}) as device:
        before = used(device, "device")
        buffer = device.allocate(BufferSpec(shape=shape, dtype="bfloat16", purpose=purpose))
        assert used(device, "device") - before == 384 * tile_bytes == device.capabilities.stored_bytes(buffer.spec)
        assert buffer.handle.tensor.real.layout == ttnn.TILE_LAYOUT


@pytest.mark.parametrize(("dtype", "fidelity", "largest"), [("bfloat8_b", "HiFi2", 127), ("bfloat4_b", "LoFi", 7)])
@pytest.mark.parametrize("chosen_by", ["option", "spec"])
def test_a_narrow_weight_takes_fewer_bytes_and_passes(ttnn, monkeypatch, dtype, fidelity, largest, chosen_by):
    fidelities = []

    def record(*_, compute_kernel_config, **__):
        fidelities.append(compute_kernel_config.math_fidelity.name)

    monkeypatch.setitem(ops.RULES, "linear", [record])
    data = np.random.default_rng(0).integers(-largest, largest + 1, (768, 64))  # The format holds these exactly.
    options, spec = ({"weight_dtype": dtype}, {}) if chosen_by == "option" else ({}, {"own_format": dtype})
    with tp.open_device("ttnn", options=options) as device:
        assert (dtype in device.capabilities.own_formats) == (chosen_by == "spec")
        before = used(device, "device")
        weight = put(device, data, Purpose.WEIGHT, **spec)
        assert used(device, "device") - before == device.capabilities.stored_bytes(weight.spec)
        out = put(device, np.zeros((64, 768)))
        device.launch(kernels.Linear(x=put(device, np.eye(64)), weight=weight, out=out))
        np.testing.assert_array_equal(device.read(out), data.T)
    assert fidelities == [fidelity]


def test_packed_pages_are_zeroed_written_and_read_in_part(ttnn):
    pages = np.random.default_rng(0).integers(-127, 128, (2, 2, 32, 64))  # bfloat8_b holds these exactly.
    with tp.open_device("ttnn", options={"kv_dtype": "bfloat8_b"}) as device:
        cache = put(device, np.zeros((8, 2, 32, 64)), Purpose.PAGED_KV)
        # Only indices cross: the two bounds and the table of one block's move.
        assert (ttnn.calls["fill"], ttnn.calls["copy_host_to_device_tensor"]) == (1, 3)
        device.write(cache, pages, start=3)
        np.testing.assert_array_equal(device.read(cache, start=2, stop=5), [0 * pages[0], *pages])


def test_a_buffer_may_be_placed_in_l1(device, chip):
    put(device, np.ones((32, 64)), memory="l1")
    assert used(device, "l1") == BANKS[chip] * TILE_BYTES


def test_rows_that_are_read_one_by_one_cross_once_for_each_step(ttnn, device):
    x, (double,) = doubling(device)
    for value in (2, 4):
        device.launch(double)
        assert [device.read(x, start=row, stop=row + 1).max() for row in range(32)] == [value] * 32
    assert ttnn.calls["from_device"] == 2


# Page tables


@pytest.mark.parametrize(
    ("length", "blocks", "widths", "spare"),
    [(4096, 100, (100, 104, 168), 4), (4096, 128, (128, 128, 192), 1), (3000, 1000, (94, 96, 160), 1)],
)
def test_widths_and_spare_blocks(device, length, blocks, widths, spare):
    geometry = tp.PageGeometry(
        block_size=32, model_max_sequence_length=length, physical_num_blocks=blocks, max_prefill_chunk_size=2048
    )
    layout = device.resolve_page_layout(geometry)
    assert (layout.raw_capacity_width, layout.decode_width, layout.prefill_width) == widths
    assert device.spare_blocks(geometry, layout) == spare


@pytest.mark.parametrize(
    ("use", "row"),
    [("prefill_write", [9, -1, -1, -1]), ("prefill_read", [5, 7, 9, 12]), ("decode", [5, 7, 9, 12])],
)
def test_the_two_paddings(device, use, row):
    geometry = tp.PageGeometry(
        block_size=32, model_max_sequence_length=128, physical_num_blocks=12, max_prefill_chunk_size=64
    )
    request = tp.PageTableRequest(
        use=PageTableUse(use),
        layout=device.resolve_page_layout(geometry),
        blocks=np.array([[5, 7, 9, 3]]),
        first_positions=np.array([64]),
        lengths=np.array([65]),
    )
    assert device.fill_page_table(request).tolist() == [row + row[-1:] * 4]


@pytest.mark.parametrize(
    ("use", "positions", "starts", "table", "words"),
    [
        ("decode", [3], [0, 1], [[1] + [-1] * 7], "holds -1"),
        ("decode", [3], [0, 1], [[8] + [0] * 7], "8 is outside -1 to 7"),
        ("prefill_read", range(32, 96), [0, 64], [range(8)], "starts at 32"),
        ("prefill_read", [0] + [-1] * 127, [0, 1, 128], [range(8)] * 2, "each sequence 64 rows"),
    ],
)
def test_what_ttnn_would_not_check_never_reaches_it(ttnn, device, use, positions, starts, table, words):
    with pytest.raises(tp.InvalidInputError, match=words):
        device.launch(attention(device, PageTableUse(use), positions, starts, table))
    assert not any("attention" in name for name in ttnn.calls)


def test_a_replay_checks_its_table_too(ttnn, device):
    kernel = attention(device, PageTableUse.DECODE, [3], [0, 1], [[0] * 8])
    device.launch(kernel)
    trace = device.capture([kernel])
    device.write(kernel.batch.table, [[-1] * 8])
    with pytest.raises(tp.InvalidInputError, match="holds -1"):
        device.replay(trace)
    assert not ttnn.calls["execute_trace"]


# Traces


def test_a_batch_may_hold_anything_while_it_is_captured(ttnn, device):
    kernel = attention(device, PageTableUse.DECODE, [3], [0, 1], [[0] * 8])
    device.launch(kernel)
    device.write(kernel.batch.table, [[-1] * 8])
    trace = device.capture([kernel])
    device.write(kernel.batch.table, [[0] * 8])
    device.write(kernel.out, np.zeros((1, 64)))
    device.replay(trace)
    assert (device.read(kernel.out) == 1).all()
    assert ttnn.calls["execute_trace"] == 1


@pytest.mark.parametrize("late", ["buffer", "program"])
def test_a_trace_is_captured_again_after_anything_that_it_could_overwrite(ttnn, device, late):
    x, step = doubling(device)
    other = put(device, np.ones((32, 64)))
    device.launch(*step)
    trace = device.capture(step)
    if late == "buffer":
        put(device, np.ones((32, 64)))
    else:
        device.launch(kernels.Activation(x=other, function="silu", out=other))
    for _ in range(3):
        device.replay(trace)
    assert (device.read(x) == 16).all()
    assert (ttnn.calls["begin_trace_capture"], ttnn.calls["execute_trace"]) == (2, 2)


def test_a_step_that_never_ran_is_captured_at_its_first_replay(ttnn, device):
    x, step = doubling(device)
    trace = device.capture(step)
    assert (device.read(x) == 1).all()
    assert not ttnn.traces.live
    device.replay(trace)
    device.replay(trace)
    assert (device.read(x) == 4).all()
    assert ttnn.calls["execute_trace"] == 1


def test_a_full_trace_region_names_its_option_and_leaves_the_device_usable(ttnn):
    with tp.open_device("ttnn", options={"trace_region_bytes": 1 << 20}) as device:
        x, step = doubling(device)
        device.launch(*step)
        with pytest.raises(tp.OutOfMemoryError, match="trace_region_bytes"):
            device.capture(step * 100)
        device.replay(device.capture(step))
        assert (device.read(x) == 4).all()
        assert ttnn.calls["execute_trace"] == len(ttnn.traces.live) == 1


# L1 placement


def test_a_grant_is_what_the_allocator_gave(device, chip):
    x, _ = doubling(device)
    with device.l2_policy(L2Policy(buffer=x, hit_ratio="auto")) as grant:
        assert grant == tp.L2Grant(window_bytes=2 * TILE_BYTES, set_aside_bytes=used(device, "l1"), hit_ratio=1)
        assert grant.set_aside_bytes == BANKS[chip] * TILE_BYTES
    assert used(device, "l1") == 0


def test_a_page_table_moves_to_l1(device):
    kernel = attention(device, PageTableUse.DECODE, [3], [0, 1], [[0] * 8])
    with device.l2_policy(L2Policy(buffer=kernel.batch.table)) as grant:
        device.launch(kernel)
        assert used(device, "l1") == grant.set_aside_bytes > 0
    assert used(device, "l1") == 0


def test_nothing_is_granted_for_a_cache_for_some_rows_or_past_the_budget(ttnn, chip):
    with tp.open_device("ttnn", options={"l1_bytes": BANKS[chip] * TILE_BYTES * 3 // 2}) as device:
        first, second = doubling(device)[0], doubling(device)[0]
        cache = put(device, np.ones((1, 1, 32, 32)), Purpose.PAGED_KV)
        for policy in (L2Policy(buffer=cache), L2Policy(buffer=first, stop=16)):
            with device.l2_policy(policy) as grant:
                assert (grant, used(device, "l1")) == (tp.L2Grant(), 0)
        with device.l2_policy(L2Policy(buffer=first)) as outer, device.l2_policy(L2Policy(buffer=second)) as inner:
            assert (inner, used(device, "l1")) == (tp.L2Grant(), outer.set_aside_bytes)
            assert outer.window_bytes


def test_it_declines_a_value_that_it_does_not_know(device):
    assert wrongly_accepted(device) == []
