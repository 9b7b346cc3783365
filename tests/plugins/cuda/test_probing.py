"""What a user is told when there is no card to use."""

import ctypes.util
import subprocess
import sys

import pytest

import tokenplane as tp
from tests.plugins.cuda.emulator import plug_in


@pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has a driver")
def test_with_no_driver_the_command_says_what_to_install():
    output = subprocess.check_output([sys.executable, "-m", "tokenplane_engine", "backends"], text=True)
    assert "no NVIDIA driver was found: install an NVIDIA driver for CUDA 13.0 or newer" in output


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        ({"driver_version": 12_080}, r"the driver is for CUDA 12\.8: install .* 13\.0 or newer"),
        ({"capability": 75}, r"compute capability 7\.5: use a card of 8\.0"),
        ({"capability": 990}, "cannot compile for sm_990: upgrade tokenplane-cuda"),
        ({"failures": {"cuInit": ["SYSTEM_DRIVER_MISMATCH"] * 2}}, "cuInit failed with .*MISMATCH.*check nvidia-smi"),
        (None, "cuInit failed with CUDA_ERROR_NO_DEVICE.*CUDA_VISIBLE_DEVICES"),
    ],
    ids=["old_driver", "old_card", "card_newer_than_nvrtc", "broken_driver", "no_card"],
)
def test_an_unusable_card_is_named_with_the_remedy(plug, figures, words):
    plug(**figures) if figures else plug_in(None)
    assert tp.inspect_backend("cuda").state == "unavailable"
    with pytest.raises(tp.PluginError, match=words):
        tp.open_device("cuda")


@pytest.mark.parametrize(("capability", "target"), [(80, 80), (86, 86), (90, 90), (91, 90), (120, 120)])
def test_probing_names_the_card_and_makes_no_context(plug, capability, target):
    gpu = plug(capability=capability)
    info = tp.inspect_backend("cuda")
    assert (info.state, info.devices, info.reason) == ("usable", 1, f"cuda:0 is PTX emulator (sm_{target})")
    assert "cuDevicePrimaryCtxRetain" not in gpu.calls


@pytest.mark.parametrize(
    "options", [{"dtype": "float32"}, {"cache_dir": 3}, {"memory_bytes": 0}, {"overlap_kernels": 1}]
)
def test_a_bad_option_is_refused_by_name(gpu, options):
    with pytest.raises(tp.InvalidInputError, match=next(iter(options))):
        tp.open_device("cuda", options=options)
