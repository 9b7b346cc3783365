"""Users get the compiler whose machine code these tests read."""

import re
from importlib import metadata

from tests.support.paths import ROOT

PROJECT = ROOT / "plugins/cuda/pyproject.toml"


def test_the_plugin_asks_for_just_the_nvrtc_that_is_tested():
    (specifier,) = re.findall(r'"nvidia-cuda-nvrtc([^"]*)"', PROJECT.read_text())
    assert specifier == "==" + metadata.version("nvidia-cuda-nvrtc")
