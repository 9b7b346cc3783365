"""Backends that do worse than compute wrongly."""

import ctypes
import fcntl
import os
import time
from pathlib import Path

import tokenplane as tp
from tests.support.sound_backends import Plain
from tokenplane import hookimpl, kernels
from tokenplane_reference import ReferenceBackend


class CrashesInAdd(Plain):
    def compute(self, kernel):
        if isinstance(kernel, kernels.Add):
            ctypes.string_at(0)
        super().compute(kernel)


class CrashesPast256Rows(Plain):
    def compute(self, kernel):
        if kernel.out.shape[0] > 256:
            ctypes.string_at(0)
        super().compute(kernel)


class LostUntilTheProcessEnds(Plain):
    """As after a fault in a CUDA kernel: opening the device again does not help."""

    faulted = False

    def compute(self, kernel):
        type(self).faulted |= isinstance(kernel, kernels.Add)
        if self.faulted:
            raise tp.DeviceLostError("illegal address")
        super().compute(kernel)


class HangsInAdd(Plain):
    def compute(self, kernel):
        if isinstance(kernel, kernels.Add):
            Path("hanging").write_text(str(os.getpid()))
            time.sleep(3600)
        super().compute(kernel)


class SpoiledByAnAdd(Plain):
    """Each kernel is right on a device that was just opened."""

    spoiled = False

    def compute(self, kernel):
        if isinstance(kernel, kernels.Add) or not self.spoiled:
            super().compute(kernel)
        self.spoiled |= isinstance(kernel, kernels.Add)


class NeedsADriver(Plain):
    @classmethod
    def probe(cls):
        return tp.Probe(devices=int("ACME_EMULATOR" in os.environ), reason="no driver: install it")


class CountsItsProcesses(ReferenceBackend):
    @hookimpl
    def launch(self, kernel):
        Path(f"process {os.getpid()}").touch()
        super().launch(kernel)


class WrongInLookups(ReferenceBackend):
    """The envelope's first kernel does nothing, and its last one hangs."""

    @hookimpl
    def launch(self, kernel):
        if isinstance(kernel, kernels.Rope):
            time.sleep(3600)


class AllowsOneClaim(CountsItsProcesses):
    def __init__(self, index, options):
        super().__init__(index, options)
        self._lock = Path("lock").open("w")  # noqa: SIM115
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    @hookimpl
    def close_device(self):
        self._lock.close()


class FailsToOpen(Plain):
    def __init__(self, index, options):
        raise OSError("the firmware is too old")
