"""A list of kernels that runs from a trace where it may, and eagerly where it may not."""

import logging
from collections.abc import Sequence

from tokenplane import Device, OutOfMemoryError, Trace, UnsupportedError, kernels

log = logging.getLogger("tokenplane")


class Program:
    def __init__(self, device: Device, step: Sequence[kernels.Kernel], *, traced: bool) -> None:
        self.kernels = step
        self.traced = traced
        self.trace: Trace | None = None
        self._device = device
        self._capture_on_use = traced and device.capabilities.capture_anytime

    def run(self) -> bool:
        """Run the kernels, and return whether that was the replay of a trace."""
        if self._capture_on_use and self.trace is None:
            try:
                self.capture()
            except (OutOfMemoryError, UnsupportedError) as error:
                self._capture_on_use = False
                log.warning("a step will run eagerly, because its capture failed: %s", error)
        if self.trace is None:
            self.launch()
            return False
        self._device.replay(self.trace)
        return True

    def launch(self) -> None:
        for kernel in self.kernels:
            self._device.launch(kernel)

    def capture(self) -> None:
        self.trace = self._device.capture(self.kernels)


def require_native(device: Device, step: Sequence[kernels.Kernel]) -> None:
    """Refuse a step that would need a fallback."""
    for kernel in step:
        if not device.supports(kernel):
            kind = f"{type(kernel).__name__} kernel of {kernel.label}"
            raise UnsupportedError(f"{device.name} does not support the {kind}, and fallback is off")


def capture_all(programs: Sequence[Program], *, may_fail: bool) -> None:
    """Trace those that should be. If `may_fail`, a step whose trace has no room runs eagerly."""
    failures = []
    for program in programs:
        if program.traced and program.trace is None:
            try:
                program.capture()
            except OutOfMemoryError as error:
                if not may_fail:
                    raise
                failures.append(str(error))
    if failures:
        log.warning("%d steps will run eagerly, because their capture failed: %s", len(failures), failures[0])
