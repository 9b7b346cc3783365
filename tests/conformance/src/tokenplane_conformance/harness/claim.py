"""The backend under test, and the one device of it that is open at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import tokenplane as tp


class Claim:
    """Opening a device can take seconds, so tests share one until it fails or a test needs it otherwise."""

    def __init__(
        self, backend: str | type[tp.Backend], options: Mapping[str, Any], tensor_parallel_size: int | None = None
    ) -> None:
        self.backend = backend
        self.options = options
        self.tensor_parallel_size = tensor_parallel_size
        self.is_shared = True
        self._device: tp.Device | None = None
        self.capabilities = self.device().capabilities
        self.plugin = type(self.device().backend)

    def device(self) -> tp.Device:
        if self._device is None:
            self._device = self._open(self.options, ())
        return self._device

    def reopen(self, *, extensions: Sequence[object] = (), **options: Any) -> tp.Device:
        """Replace the device with one that lasts for this test only."""
        self.close()
        self._device = self._open({**self.options, **options}, extensions)
        self.is_shared = False
        return self._device

    def fallbacks(self) -> dict[str, int]:
        return self._device.fallbacks if self._device else {}

    def close(self) -> None:
        device, self._device, self.is_shared = self._device, None, True
        if device is not None:
            device.close()

    def _open(self, options: Mapping[str, Any], extensions: Sequence[object]) -> tp.Device:
        return tp.open_device(
            self.backend, options=options, tensor_parallel_size=self.tensor_parallel_size, extensions=extensions
        )
