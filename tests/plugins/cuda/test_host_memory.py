"""The emulated card's large allocations: poisoned like the small ones, and costing the host only what is written."""

import re
from pathlib import Path

import numpy as np

import tokenplane as tp
from tests.plugins.cuda.emulator.host_memory import LAZY_BYTES

WIDTH = 1024
SPEC = tp.BufferSpec(shape=(2**22, WIDTH), dtype="float32")  # 16 GiB.


def private_bytes():
    """What this process holds of the host's memory, and shares with no file."""
    kilobytes = re.search(r"RssAnon:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]
    return int(kilobytes) << 10


def test_only_the_written_row_of_a_huge_buffer_is_not_nan(device):
    last = SPEC.shape[0] - 1
    same_place_in_the_file = last - LAZY_BYTES // (4 * WIDTH)
    for _ in range(2):  # The second buffer shows nothing of the first.
        with device.allocate(SPEC) as buffer:
            assert np.isnan(device.read(buffer, start=last)).all()
            device.write(buffer, np.ones((1, WIDTH)), start=last)
            assert (device.read(buffer, start=last) == 1).all()
            for row in (0, same_place_in_the_file, last - 1):
                assert np.isnan(device.read(buffer, start=row, stop=row + 1)).all()


def test_a_huge_buffer_takes_the_cards_memory_and_not_the_hosts(device):
    on_host, free = private_bytes(), device.memory_info().free
    with device.allocate(SPEC):
        assert free - device.memory_info().free == SPEC.nbytes
        assert private_bytes() - on_host < SPEC.nbytes // 100


def test_freeing_a_huge_buffer_unmaps_it(device):
    def poison_mappings():
        return Path("/proc/self/maps").read_text().count("memfd:poison")

    before = poison_mappings()
    with device.allocate(SPEC):
        assert poison_mappings() > before
    assert poison_mappings() <= before
