"""The device: its checks, core's defaults, extensions and its life."""

import functools
import threading

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.support.fake_backends import Adder, Minimal, Recorder, Spy, indices, put
from tokenplane import InvalidInputError, PluginError, hookimpl, kernels


@pytest.fixture
def spy():
    return Spy()


@pytest.fixture
def device(spy):
    with tp.open_device(Adder, extensions=[spy]) as device:
        yield device


def doubling(device):
    x = put(device, [[1.0, 2.0]])
    return kernels.Add(x=x, y=x, out=x)


@pytest.mark.parametrize(
    ("data", "start", "named"),
    [
        ([0, 5], 0, "5 is outside 0 to 4"),
        ([-1], 0, "-1 is outside"),
        ([2**32 + 1], 0, "is outside"),
        ([1] * 99 + [5], 0, "5 is outside"),
        ([1.0], 0, "takes integers"),
        ([[1]], 0, "does not fit"),
        ([[1], [1, 2]], 0, "not an array"),
        ([1, 1], 99, "rows 99 to 101"),
        ([1], -1, "rows -1"),
    ],
)
def test_a_bad_write_never_reaches_the_backend(device, spy, data, start, named):
    ids = indices(device, [3] * 100, range(5))
    spy.calls.clear()
    with pytest.raises(InvalidInputError, match=named):
        device.write(ids, data, start=start)
    assert spy.calls == []


def test_bounds_hold_from_allocation_on_and_through_a_copy(device):
    ids = device.allocate(tp.BufferSpec(shape=(2,), dtype="int32", bounds=range(3, 6)))
    assert device.read(ids).tolist() == [3, 3]
    with pytest.raises(InvalidInputError, match="9 is outside"):
        device.copy(indices(device, [4, 9], range(10)), ids)


def test_a_freed_or_foreign_buffer_is_refused(device, spy):
    add = doubling(device)
    with tp.open_device(Adder) as other, pytest.raises(InvalidInputError, match="another device"):
        other.launch(add)
    for _ in range(2):
        device.free(add.x)
    assert spy.of("free") == [(add.x,)]
    for use in (lambda: device.read(add.x), lambda: device.write(add.x, [[0, 0]]), lambda: device.launch(add)):
        with pytest.raises(InvalidInputError, match="was freed"):
            use()


def test_the_default_copy_reads_and_writes(device):
    buffer = put(device, [1.0, 2.0, 3.0, 4.0])
    assert device.is_done(device.copy(buffer, buffer, source_start=2))
    assert device.read(buffer).tolist() == [3, 4, 3, 4]
    with pytest.raises(InvalidInputError, match="overlap"):
        device.copy(buffer, buffer, source_start=1)
    with pytest.raises(tp.UnsupportedError, match="stream 0"):
        device.copy(buffer, buffer, source_start=2, stream=0)


def test_default_tables_pad_writes_with_minus_1_and_reads_with_0(device):
    geometry = tp.PageGeometry(
        block_size=4, model_max_sequence_length=8, physical_num_blocks=9, max_prefill_chunk_size=1
    )
    layout = device.resolve_page_layout(geometry)
    batch = {"layout": layout, "blocks": np.array([[5, 6]]), "first_positions": np.array([0]), "lengths": np.array([3])}
    tables = [device.fill_page_table(tp.PageTableRequest(use=use, **batch)).tolist() for use in tp.PageTableUse]
    assert tables == [[[5] + [-1] * 7], [[5] + [0] * 7], [[5] + [0] * 7]]
    assert device.spare_blocks(geometry, layout) == 0


def test_the_default_trace_launches_again_and_goes_with_its_buffer(device):
    add = doubling(device)
    trace = device.capture([add, add])
    assert device.read(add.x).tolist() == [[1, 2]]
    device.replay(trace)
    assert device.read(add.x).tolist() == [[4, 8]]
    device.free(add.x)
    with pytest.raises(InvalidInputError, match="released"):
        device.replay(trace)


def test_a_policy_outlives_its_traces_and_holds_its_buffer(device, spy):
    add = doubling(device)
    earlier = device.capture([add])
    with device.l2_policy(tp.L2Policy(buffer=add.x)) as grant:
        inside = device.capture([add])
        with pytest.raises(InvalidInputError, match="under an L2 policy"):
            device.free(add.x)
    assert grant == tp.L2Grant(window_bytes=0, set_aside_bytes=0, hit_ratio=0)
    assert spy.names()[-2:] == ["release_trace", "restore_l2_policy"]
    assert (earlier.released, inside.released) == (False, True)


@pytest.mark.parametrize("fields", [{"stop": 2}, {"start": 0.5}, {"hit_ratio": 1.1}, {"set_aside_bytes": -1}])
def test_a_bad_policy_is_refused(device, fields):
    with pytest.raises(InvalidInputError):
        tp.L2Policy(buffer=put(device, [1.0]), **fields)


def test_closing_releases_everything_in_order_even_if_a_part_fails(spy):
    class Stubborn(Recorder):
        @hookimpl
        def release_trace(self):
            raise RuntimeError("stuck")

    device = tp.open_device(Stubborn, extensions=[spy])
    add = doubling(device)
    device.capture([add])
    with device.l2_policy(tp.L2Policy(buffer=add.x)), pytest.raises(RuntimeError, match="stuck"):
        device.close()
    device.close()
    assert spy.names()[2:] == ["release_trace", "restore_l2_policy", "free", "close_device"]
    with pytest.raises(InvalidInputError, match="is closed"):
        put(device, [1.0])


def test_a_lost_device_is_only_closed(spy):
    class Lost(Adder):
        @hookimpl
        def launch(self):
            raise tp.DeviceLostError("it fell off the bus")

    with tp.open_device(Lost, extensions=[spy]) as device:
        add = doubling(device)
        for use in (lambda: device.launch(add), lambda: device.read(add.x), device.memory_info):
            with pytest.raises(tp.DeviceLostError, match="off the bus"):
                use()
    assert spy.names() == ["write", "close_device"]


def test_a_hosts_memory_error_is_out_of_memory_and_a_missing_answer_is_named():
    class Careless(Minimal):
        @hookimpl
        def allocate(self, spec):
            if spec.shape == (2,):
                raise MemoryError

    with tp.open_device(Careless) as device:
        with pytest.raises(tp.OutOfMemoryError, match="8 bytes"):
            device.allocate(tp.BufferSpec(shape=(2,)))
        with pytest.raises(PluginError, match="answered allocate with None"):
            device.allocate(tp.BufferSpec(shape=(1,)))


def test_a_declared_limit_is_refused_with_its_remedy():
    class Tiled(Minimal):
        @hookimpl
        def capabilities(self):
            return tp.Capabilities(default_block_size=32, block_size_multiple=32)

    with tp.open_device(Tiled) as device, pytest.raises(tp.UnsupportedError, match=r"block_size 16 .* multiple of 32"):
        device.allocate(tp.BufferSpec(shape=(1, 1, 16, 8), purpose=tp.Purpose.PAGED_KV))


def test_options_are_declared_and_checked():
    class Threaded(Minimal):
        Options = attrs.make_class("Options", {"threads": attrs.field(default=1, validator=attrs.validators.le(8))})

        def __init__(self, index, options):
            self.threads = options.threads

    with tp.open_device(Threaded, threads=3) as device, tp.open_device(Minimal, threads=3):
        assert device.backend.threads == 3
    for given, named in (
        ({"options": {"thread": 2}}, "no option 'thread': it takes threads"),
        ({"options": {"threads": 9}}, "bad option"),
        ({"options": {"threads": 2}, "threads": 3}, "given twice"),
    ):
        with pytest.raises(InvalidInputError, match=named):
            tp.open_device(Threaded, **given)


def test_a_bad_extension_is_named_and_the_device_is_given_back():
    closed = []

    class Closing(Minimal):
        @hookimpl
        def close_device(self):
            closed.append(True)

    class NotAGenerator:
        @hookimpl(wrapper=True)
        def launch(self):
            pass

    with pytest.raises(PluginError, match="NotAGenerator cannot be registered"):
        tp.open_device(Closing, extensions=[NotAGenerator()])
    assert closed == [True]


def test_an_extension_takes_a_kernel_from_the_backend_of_its_own_device_only():
    class Tripling:
        @hookimpl
        def supports(self):
            return True

        @hookimpl
        def launch(self, kernel):
            kernel.out.handle *= 3
            return True

    with tp.open_device(Recorder, extensions=[Tripling()]) as extended, tp.open_device(Recorder) as plain:
        for device, expected in ((extended, [[9, 18]]), (plain, [[4, 8]])):
            add = doubling(device)
            device.launch(add)
            device.replay(device.capture([add]))
            assert device.read(add.x).tolist() == expected


def test_hooks_are_called_from_one_thread_at_a_time():
    class Crowded(Minimal):
        meeting, met = threading.Barrier(2), False

        @hookimpl
        def synchronize(self):
            try:
                self.meeting.wait(0.2)
                self.met = True
            except threading.BrokenBarrierError:
                pass

    with tp.open_device(Crowded) as device:
        other = threading.Thread(target=device.wait)
        other.start()
        device.wait()
        other.join()
        assert not device.backend.met


def test_a_hook_may_take_its_arguments_by_position_alone():
    def logged(hook):
        return functools.wraps(hook)(lambda *arguments: hook(*arguments))

    class Positional(Minimal):
        write = hookimpl(logged(Minimal.write))

        @hookimpl
        def read(self, buffer, start, stop, /):
            return super().read(buffer, start, stop)

    with tp.open_device(Positional) as device:
        assert device.read(put(device, [1, 2])).tolist() == [1, 2]
