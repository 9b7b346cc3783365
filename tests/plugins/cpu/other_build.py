"""The cpu backend over the libraries in the folder that KERNELS names. KERNELS_RAN_ON says what runs them."""

import os
from pathlib import Path

import attrs

import tokenplane_cpu
from tokenplane import hookimpl

tokenplane_cpu.__path__ = [str(Path(os.environ["KERNELS"]))]


class OtherBuild(tokenplane_cpu.CpuBackend):
    contract_version = 2

    @hookimpl
    def capabilities(self):
        return attrs.evolve(super().capabilities(), ran_on=os.environ["KERNELS_RAN_ON"])
