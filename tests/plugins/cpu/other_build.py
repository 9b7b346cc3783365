"""The cpu backend over the libraries in the folder that KERNELS names. KERNELS_RAN_ON says what runs them.

KERNELS_EMULATOR may name a library whose `install` sets a handler for the instructions that the processor lacks.
"""

import ctypes
import os
from pathlib import Path

import attrs

import tokenplane_cpu
from tokenplane import hookimpl

tokenplane_cpu.__path__ = [str(Path(os.environ["KERNELS"]))]


class OtherBuild(tokenplane_cpu.CpuBackend):
    contract_version = 2

    def __init__(self, index, options):
        if emulator := os.environ.get("KERNELS_EMULATOR"):
            ctypes.CDLL(
                emulator
            ).install()  # Only now, since the suite's worker sets a handler of its own at its start.
        super().__init__(index, options)

    @hookimpl
    def capabilities(self):
        return attrs.evolve(super().capabilities(), ran_on=os.environ["KERNELS_RAN_ON"])
