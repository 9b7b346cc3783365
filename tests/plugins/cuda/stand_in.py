"""Plugs in the emulated card. The conformance suite runs this file when it finds no GPU.

TOKENPLANE_EMULATED_CAPABILITY picks the card: 90 by default, or 80.
"""

import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[3]))

from tests.plugins.cuda.emulator import Gpu, library, plug_in

os.environ.setdefault("TOKENPLANE_CUDA_CACHE", str(library.BUILD / "kernels"))
plug_in(Gpu(capability=int(os.environ.get("TOKENPLANE_EMULATED_CAPABILITY", "90"))))
