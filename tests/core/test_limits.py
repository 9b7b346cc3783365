"""The largest buffer that a backend declares, and the memory of one that cannot report it."""

import pytest

import tokenplane as tp
from tests.support.fake_backends import Minimal
from tokenplane import BufferSpec, MemoryInfo, Purpose, hookimpl


def silent_backend(**declared):
    """A backend with these capabilities and no `memory_info`."""

    class Silent(Minimal):
        memory_info = None

        @hookimpl
        def capabilities(self):
            return tp.Capabilities(**declared)

    return Silent


def test_a_buffer_of_exactly_the_limit_is_allocated_and_a_larger_one_is_refused():
    with tp.open_device(silent_backend(max_buffer_bytes=4000)) as device:
        assert device.allocate(BufferSpec(shape=(1000,))).handle.nbytes == 4000
        with pytest.raises(tp.UnsupportedError, match=r"logits \(float32\[1001\]\) takes 4,004 bytes.* at most 4,000"):
            device.allocate(BufferSpec(shape=(1001,), name="logits"))


def test_the_limit_counts_a_buffer_as_the_backend_stores_it():
    capabilities = tp.Capabilities(max_buffer_bytes=1000, weight_bits=8)
    capabilities.check_buffer(BufferSpec(shape=(10, 100), purpose=Purpose.WEIGHT), "packer")
    with pytest.raises(tp.UnsupportedError, match="takes 1,100 bytes"):
        capabilities.check_buffer(BufferSpec(shape=(11, 100), purpose=Purpose.WEIGHT), "packer")


@pytest.mark.parametrize("field", ["max_buffer_bytes", "memory_bytes"])
@pytest.mark.parametrize("value", [0, 1.5, "128MiB"])
def test_a_size_that_is_not_a_positive_integer_is_refused(field, value):
    with pytest.raises(tp.InvalidInputError, match=field):
        tp.Capabilities(**{field: value})


def test_core_counts_the_stored_bytes_of_each_memory_against_the_declared_total():
    backend = silent_backend(memory_bytes=10_000, weight_bits=8, memories=("device", "host"))
    with tp.open_device(backend) as device:
        assert not device.reports_memory
        device.allocate(BufferSpec(shape=(10, 100), purpose=Purpose.WEIGHT))
        device.allocate(BufferSpec(shape=(50,), memory="host"))
        with device.allocate(BufferSpec(shape=(100,))):
            assert device.memory_info() == MemoryInfo(total=10_000, free=8_600)
        assert device.memory_info() == MemoryInfo(total=10_000, free=9_000)
        assert device.memory_info("host") == MemoryInfo(total=4 << 30, free=(4 << 30) - 200)


def test_with_no_declared_total_core_assumes_four_gibibytes():
    with tp.open_device(silent_backend()) as device:
        assert device.memory_info() == MemoryInfo(total=4 << 30, free=4 << 30)


def test_only_the_backend_refuses_an_allocation_past_the_total():
    with tp.open_device(silent_backend(memory_bytes=100)) as device:
        device.allocate(BufferSpec(shape=(100,)))
        assert device.memory_info() == MemoryInfo(total=100, free=0)


def test_a_backend_that_has_the_hook_gives_its_own_figures():
    with tp.open_device(Minimal) as device:
        device.allocate(BufferSpec(shape=(100,)))
        assert device.reports_memory
        assert device.memory_info() == MemoryInfo(total=1 << 30, free=1 << 30)


def test_an_extension_is_asked_before_core_but_is_not_the_backend():
    class Capped:
        @hookimpl
        def memory_info(self):
            return MemoryInfo(total=7, free=5)

    with tp.open_device(silent_backend(), extensions=[Capped()]) as device:
        assert device.memory_info() == MemoryInfo(total=7, free=5)
        assert not device.reports_memory
