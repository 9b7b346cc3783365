"""What the backend needs of a buffer's handle."""

from typing import Protocol

from tokenplane import Array, BufferSpec


class Storage(Protocol):
    spec: BufferSpec

    def write(self, data: Array, start: int) -> None:
        """Replace the rows from `start` on, in place, so that traces see them."""

    def read(self, start: int, stop: int) -> Array:
        """A copy of those rows."""

    def free(self) -> None:
        """Drop its tensors."""
