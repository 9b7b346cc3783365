"""Puts the shadow in ttnn's place, for a conformance run with no card. TTNN_CHIP names a machine of boards.py."""

import importlib.util
import os
import sys
from pathlib import Path

if importlib.util.find_spec("ttnn"):  # Else the plugin's probe says what is missing.
    sys.path.append(str(Path(__file__).resolve().parents[3]))
    from tests.plugins.ttnn.shadow.library import install

    install(os.environ.get("TTNN_CHIP", "wormhole"))
