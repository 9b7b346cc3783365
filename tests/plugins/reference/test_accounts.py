"""The reference's accounts of fast memory and of host memory, against arithmetic by hand."""

import pytest

import tokenplane as tp
from tokenplane import L2Grant, L2Policy, L2State


@pytest.fixture
def device():
    with tp.open_device(
        "reference", options={"l2_bytes": 1000, "l2_window_bytes": 2000, "memory_bytes": 10_000}
    ) as device:
        yield device


@pytest.fixture
def rows_of_100_bytes(device):
    return device.allocate(tp.BufferSpec(shape=(40, 25)))


@pytest.mark.parametrize(
    ("asked", "window", "set_aside", "ratio"),
    [
        ({"start": 2, "stop": 7}, 500, 500, 0.8),
        ({"stop": 15}, 1500, 1000, 0.8),
        ({"hit_ratio": "auto"}, 2000, 1000, 0.5),
        ({"stop": 4, "hit_ratio": "auto", "set_aside_bytes": 100}, 400, 100, 0.25),
        ({"stop": 4, "hit_ratio": "auto", "set_aside_bytes": 900}, 400, 900, 1),
        ({"set_aside_bytes": 0}, 0, 0, 0),
    ],
)
def test_the_window_and_the_set_aside_have_separate_caps(device, rows_of_100_bytes, asked, window, set_aside, ratio):
    with device.l2_policy(L2Policy(buffer=rows_of_100_bytes, **asked)) as grant:
        assert grant == L2Grant(window_bytes=window, set_aside_bytes=set_aside, hit_ratio=ratio)


def test_the_innermost_policy_wins_and_an_exception_restores_the_outer(device, rows_of_100_bytes):
    def fail_inside():
        with device.l2_policy(L2Policy(buffer=rows_of_100_bytes, stop=1, hit_ratio=1)):
            assert device.l2_state() == L2State(capacity_bytes=1000, set_aside_bytes=100, window_bytes=100, hit_ratio=1)
            raise LookupError

    with device.l2_policy(L2Policy(buffer=rows_of_100_bytes, stop=6)):
        with pytest.raises(LookupError):
            fail_inside()
        assert device.l2_state() == L2State(capacity_bytes=1000, set_aside_bytes=600, window_bytes=600, hit_ratio=0.8)
    assert device.l2_state() == L2State(capacity_bytes=1000)


@pytest.mark.parametrize(
    ("spec", "size"),
    [
        ({"dtype": "float32"}, 4 * 320),
        ({"dtype": "bfloat16"}, (2 + 4) * 320),
        ({"quantization": tp.QuantFormat(bits=4, group_size=32)}, (1 + 4) * 320 + 2 * 10),
    ],
)
def test_a_weight_is_counted_with_its_float32_copy(device, spec, size):
    with device.allocate(tp.BufferSpec(shape=(10, 32), purpose=tp.Purpose.WEIGHT, **spec)):
        assert device.memory_info() == tp.MemoryInfo(total=10_000, free=10_000 - size)
    assert device.memory_info().free == 10_000
