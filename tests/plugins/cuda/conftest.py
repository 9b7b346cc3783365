"""With TOKENPLANE_TEST_GPU=1, the tests that take `card` run on a real GPU, and the emulator is never loaded."""

import os
import sys
from contextlib import ExitStack

import attrs
import pytest

import tokenplane as tp

collect_ignore_glob = [] if sys.platform == "linux" else ["*.py"]  # The CUDA packages and the emulator need Linux.
ON_GPU = os.environ.get("TOKENPLANE_TEST_GPU") == "1"


@pytest.fixture
def plug(monkeypatch):
    """Plugs in an emulated card for this test only, so that no other test finds one."""
    from tests.plugins.cuda.emulator import Gpu, library, plug_in

    def plug(**figures):
        plug_in(gpu := Gpu(**figures))
        return gpu

    if ON_GPU:
        pytest.skip("it needs the emulator, which would take the real driver's place")
    try:
        library.load()
    except library.DriverAlreadyLoaded as error:
        pytest.skip(str(error))
    monkeypatch.setenv("TOKENPLANE_CUDA_CACHE", str(library.BUILD / "kernels"))
    yield plug
    plug_in(None)


@pytest.fixture(autouse=True)
def wgmma_warnings(caplog):
    """Takes the warnings of kernels that gave way. Any that a test leaves fail it, since mma.sync would hide them."""
    taken = []

    def take():
        records = [record for record in caplog.get_records("call") if "wgmma kernel" in record.getMessage()]
        new = records[len(taken) :]
        taken.extend(new)
        return [record.getMessage() for record in new]

    yield take
    assert not take()


@pytest.fixture
def gpu(plug):
    return plug()


@pytest.fixture
def device(gpu):
    with tp.open_device("cuda", fallback=False) as device:
        yield device
    assert not gpu.leaked


@pytest.fixture
def card(request):
    """Takes the figures of a card to emulate, which a real one ignores."""
    return (lambda **figures: None) if ON_GPU else request.getfixturevalue("plug")


@pytest.fixture
def open_rig(card):
    """Opens the conformance suite's rig, which checks each kernel that it runs against float64."""
    from tokenplane_conformance.harness.claim import Claim
    from tokenplane_conformance.harness.rig import Rig

    def open_rig(options=None, **figures):
        card(**figures)
        rig = Rig(Claim("cuda", options or {}), [0])
        rigs.callback(rig.claim.close)
        rigs.callback(lambda device=rig.device: fallbacks.update(device.fallbacks))
        return rig

    fallbacks = {}
    with ExitStack() as rigs:
        yield open_rig
    assert not fallbacks


def _pretend(monkeypatch, **figures):
    """The plugin plans for a card with these figures, on a real card too."""
    from tokenplane_cuda.cards import Card

    describe = Card.describe
    monkeypatch.setattr(Card, "describe", lambda index: attrs.evolve(describe(index), **figures))


@pytest.fixture
def few_multiprocessors(monkeypatch):
    """So that small matrices get large tiles."""
    _pretend(monkeypatch, multiprocessors=4)


@pytest.fixture
def least_shared_memory(monkeypatch):
    _pretend(monkeypatch, shared_bytes=99 << 10)


@pytest.fixture
def nan_padding(monkeypatch):
    """A write leaves NaN in the padding of all rows but a weight's, as a kernel may."""
    from tokenplane_cuda.layouts import Plain

    def pack(layout, data, pack=Plain.pack):
        packed = pack(layout, data)
        if layout.pitch > layout.spec.shape[-1] and layout.spec.purpose is not tp.Purpose.WEIGHT:
            packed.view(data.dtype).reshape(-1, layout.pitch)[:, layout.spec.shape[-1] :] = float("nan")
        return packed

    monkeypatch.setattr(Plain, "pack", pack)
