"""Plugins through which a test sees and steers replicas, by files in the folder $WITNESS."""

import json
import os
import time
from pathlib import Path

import tokenplane as tp
from tokenplane_cpu.backend import CpuBackend


class Gpus(CpuBackend):
    """Computes on the processor, but asks Ray for a device."""

    priority = 0
    cluster_resource = "GPU"

    @classmethod
    def probe(cls):
        return tp.Probe(devices=2)


class Cards(Gpus):
    cluster_resource = "TTNPU"


class Witness:
    """`hold` has the number of decode steps after which every replica waits. `lose-PID` loses that one's device."""

    def __init__(self):
        self._folder, self._steps = Path(os.environ["WITNESS"]), 0

    @tp.hookimpl
    def device_opened(self, device):
        seen = {name: os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "TT_VISIBLE_DEVICES")}
        (draft := self._folder / f"draft-{os.getpid()}").write_text(
            json.dumps(seen | {"name": device.capabilities.device_name})
        )
        draft.rename(self._folder / f"opened-{os.getpid()}")

    @tp.hookimpl
    def replay_trace(self):
        self._steps += 1
        while self._steps > self._allowed():
            (self._folder / f"held-{os.getpid()}").touch()
            time.sleep(0.05)
        if (self._folder / f"lose-{os.getpid()}").exists():
            raise tp.DeviceLostError("the card fell off the bus")

    def _allowed(self):
        try:
            return int((self._folder / "hold").read_text())
        except (OSError, ValueError):
            return self._steps
