"""Core's checks of packed weights and of rounding, and what extensions see of them."""

import numpy as np
import pytest

import tokenplane as tp
from tokenplane import hookimpl
from tokenplane_reference import ReferenceBackend

SPEC = tp.BufferSpec(shape=(4, 32), purpose=tp.Purpose.WEIGHT, name="matrix")
MATRIX = np.arange(128, dtype=np.float32).reshape(4, 32)
KEY = "reference, version 1"


def aligned(data, offset=0):
    room = np.zeros(data.nbytes + 2 * tp.PACKED_ALIGNMENT, np.uint8)
    start = -room.ctypes.data % tp.PACKED_ALIGNMENT + offset
    room[start : start + data.nbytes] = data.reshape(-1).view(np.uint8)
    return room[start : start + data.nbytes]


class Watcher:
    def __init__(self):
        self.calls = []

    @hookimpl
    def buffer_allocated(self, buffer):
        self.calls.append("buffer_allocated")

    @hookimpl
    def free(self, buffer):
        self.calls.append("free")


class WatchesWrites(Watcher):
    @hookimpl
    def write(self):
        self.calls.append("write")


class WatchesAdoptions(WatchesWrites):
    contract_version = 2

    @hookimpl(wrapper=True)
    def adopt_packed(self, data):
        self.calls.append(("adopt_packed", data.flags.writeable))
        return (yield)


def test_an_adopted_buffer_is_read_and_copied_from_but_never_written():
    with tp.open_device("reference") as device:
        adopted, own = device.adopt_packed(SPEC, KEY, aligned(MATRIX)), device.allocate(SPEC)
        device.copy(adopted, own)
        np.testing.assert_array_equal(device.read(own), MATRIX)
        assert device.read_packed(own).tobytes() == MATRIX.tobytes()
        for change in (lambda: device.write(adopted, MATRIX), lambda: device.copy(own, adopted)):
            with pytest.raises(tp.InvalidInputError, match="was adopted, so it is read-only"):
                change()


@pytest.mark.parametrize(
    ("key", "data", "error", "message"),
    [
        ("another", aligned(MATRIX), tp.UnsupportedError, "was packed as 'another'"),
        (KEY, aligned(MATRIX[:3]), tp.InvalidInputError, "array of 512 bytes"),
        (KEY, MATRIX, tp.InvalidInputError, "uint8 array"),
        (KEY, MATRIX.tobytes(), tp.InvalidInputError, "uint8 array"),
        (KEY, aligned(np.zeros(1024, np.uint8))[::2], tp.InvalidInputError, "contiguous"),
        (KEY, aligned(MATRIX, 64), tp.InvalidInputError, "multiple of 256"),
    ],
)
def test_bytes_that_do_not_fit_the_layout_never_reach_a_plugin(key, data, error, message):
    with tp.open_device("reference", extensions=[watcher := Watcher()]) as device, pytest.raises(error, match=message):
        device.adopt_packed(SPEC, key, data)
    assert watcher.calls == []


def test_a_refused_adoption_leaves_nothing_allocated():
    format = tp.QuantFormat(bits=4, group_size=32)
    spec = tp.BufferSpec(shape=(4, 32), purpose=tp.Purpose.WEIGHT, quantization=format)
    with tp.open_device("reference") as device:
        before = device.memory_info()
        with pytest.raises(tp.InvalidInputError, match="4-bit values"):
            device.adopt_packed(spec, KEY, aligned(np.full(device.packed_layout(spec).nbytes, 100, np.uint8)))
        assert device.memory_info() == before


@pytest.mark.parametrize(
    ("extension", "calls"),
    [
        (Watcher, ["buffer_allocated", "free"]),
        (WatchesAdoptions, ["buffer_allocated", ("adopt_packed", False), "free"]),
    ],
)
def test_extensions_see_an_adopted_buffer(extension, calls):
    with tp.open_device("reference", extensions=[watcher := extension()]) as device:
        device.adopt_packed(SPEC, KEY, aligned(MATRIX))
    assert watcher.calls == calls


def test_nothing_is_adopted_behind_the_back_of_an_extension_that_watches_writes():
    with tp.open_device("reference", extensions=[WatchesWrites()]) as device:
        assert device.packed_layout(SPEC) is None
        with pytest.raises(tp.UnsupportedError, match="no packed layout for matrix"):
            device.adopt_packed(SPEC, KEY, aligned(MATRIX))


def test_only_the_matrices_of_a_backend_with_the_hooks_have_a_layout():
    class Without(ReferenceBackend):
        packed_layout = read_packed = adopt_packed = None

    class Incomplete(ReferenceBackend):
        adopt_packed = None

    with tp.open_device("reference") as device, tp.open_device(Without) as without:
        assert device.packed_layout(tp.BufferSpec(shape=(4, 32), purpose=tp.Purpose.CONSTANT)) is None
        assert without.packed_layout(SPEC) is None
    with pytest.raises(tp.PluginError, match="lacks the hooks adopt_packed"):
        tp.open_device(Incomplete)


def test_a_plugin_of_version_1_may_have_a_method_with_the_name_of_a_later_hook():
    class Old:
        def packed_layout(self):
            raise AssertionError("it is no hook")

    class New(Old):
        contract_version = 2

    with tp.open_device("reference", extensions=[Old()]) as device:
        assert device.packed_layout(SPEC) == tp.PackedLayout(key=KEY, nbytes=512)
    with pytest.raises(tp.PluginError, match="is named like a hook"):
        tp.open_device("reference", extensions=[New()])


def test_a_backends_wrong_answers_are_named():
    class Wrong(ReferenceBackend):
        @hookimpl
        def read_packed(self):
            return np.zeros(3, np.uint8)

        @hookimpl
        def quantize_matrix(self, matrix, format):
            return tp.quantize(matrix[:1], format)

    with tp.open_device(Wrong) as device:
        with pytest.raises(tp.PluginError, match="not as 512 bytes"):
            device.read_packed(device.allocate(SPEC))
        with pytest.raises(tp.PluginError, match="another format or shape"):
            device.quantize_matrix(MATRIX, tp.QuantFormat(bits=8, group_size=32))


@pytest.mark.parametrize(
    ("matrix", "format", "message"),
    [
        (MATRIX, tp.QuantFormat(bits=4, group_size=32, offsets=True), "signed integers"),
        (MATRIX, tp.QuantFormat(bits=4, group_size=64), "multiple of 64"),
        (MATRIX[0], tp.QuantFormat(bits=4, group_size=32), "only a matrix"),
    ],
)
def test_rounding_refuses_what_it_cannot_round(matrix, format, message):
    with tp.open_device("reference") as device:
        for round_to in (tp.quantize, device.quantize_matrix):
            with pytest.raises(tp.InvalidInputError, match=message):
                round_to(matrix, format)
