"""Host memory, on the kind of page that suits its use."""

import contextlib
import mmap

import numpy as np

from tokenplane import Array, OutOfMemoryError

_LINE = 64
_HUGE_PAGE = 2 << 20
_SLAB = 64 << 20


class Memory:
    """Hands out byte arrays, aligned to a cache line. A mapping goes back when the last array in it is dropped."""

    def __init__(self, *, huge_pages: bool) -> None:
        self._huge_pages = huge_pages
        self._slab: Array = np.empty(0, np.uint8)

    def streamed(self, size: int) -> Array:
        """For what every step reads. Most weights are smaller than a huge page, so they share slabs."""
        if not self._huge_pages or size < 4096:
            return _aligned(np.zeros(size + _LINE, np.uint8), _LINE)[:size]
        if size > _SLAB // 2:
            return _huge(size)
        if size > len(self._slab):
            self._slab = _huge(_SLAB)
        taken, self._slab = self._slab[:size], self._slab[size + -size % _LINE :]
        return taken

    def lazy(self, size: int) -> Array:
        """For the KV cache, where a huge page would commit megabytes of each layer for one token."""
        return _mapped(size, "MADV_NOHUGEPAGE") if self._huge_pages else self.streamed(size)


def _huge(size: int) -> Array:
    return _aligned(_mapped(size + 2 * _HUGE_PAGE, "MADV_HUGEPAGE"), _HUGE_PAGE)[:size]


def _mapped(size: int, advice: str) -> Array:
    try:
        pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        raise OutOfMemoryError(f"cpu cannot map {size:,} bytes: {error}") from error
    with contextlib.suppress(AttributeError, OSError):  # It is only advice, and only Linux takes it.
        pages.madvise(getattr(mmap, advice))
    return np.frombuffer(pages, np.uint8)


def _aligned(array: Array, alignment: int) -> Array:
    return array[-array.ctypes.data % alignment :]
