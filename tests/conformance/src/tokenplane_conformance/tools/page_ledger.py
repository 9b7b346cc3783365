"""Which position each slot of a paged cache holds, so that `--check` can tell a page that was lost or never filled."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from tokenplane import Array, Buffer, Purpose, TokenplaneError, kernels

_EMPTY, _TRUSTED = -1, -2  # What the host has put in a page may be any position's.


class CheckError(TokenplaneError):
    """`--check` found a fault."""

    def __init__(self, message: str) -> None:
        super().__init__(message if "check failed: " in message else f"check failed: {message}")


def kernel_name(kernel: kernels.Kernel) -> str:
    return f"{type(kernel).__name__} {kernel.label}".rstrip()


def check_rows(name: str, positions: Array, starts: Array) -> None:
    """The rules that every batch keeps."""
    if (np.diff(starts) < 0).any():
        raise CheckError(f"{name}: starts must never fall, but are {starts.tolist()}")
    expected = np.full(len(positions), -1)
    for _, rows, first in kernels.PagedBatch.spans(positions, starts):
        expected[rows] = np.arange(first, first + rows.stop - rows.start)
    if (expected != positions).any():
        raise CheckError(f"{name}: a sequence's rows must be consecutive positions, then -1: {positions.tolist()}")


class PageLedger:
    def __init__(self) -> None:
        self._slots: dict[Buffer, dict[int, Array]] = defaultdict(dict)

    def forget(self, cache: Buffer) -> None:
        self._slots.pop(cache, None)

    def trust(self, buffer: Buffer, blocks: range) -> None:
        if buffer.spec.purpose is Purpose.PAGED_KV:
            self._slots[buffer].update((block, np.full(buffer.shape[2], _TRUSTED)) for block in blocks)

    def move(self, kernel: kernels.KVMove, read: Callable[[Buffer], Array]) -> None:
        """A target keeps its position, so both ends must have been written."""
        size, live, blocks = kernel.key_cache.shape[2], read(kernel.live)[0], self._slots[kernel.key_cache]
        for slot in (*read(kernel.sources)[:live].tolist(), *read(kernel.targets)[:live].tolist()):
            if slot // size not in blocks or blocks[slot // size][slot % size] == _EMPTY:
                raise CheckError(f"{kernel_name(kernel)}: slot {slot % size} of block {slot // size} holds nothing")

    def admit(self, kernel: kernels.PagedKernel, read: Callable[[Buffer], Array]) -> None:
        """Check the kernel's batch and the slots that it reads, and note those that it writes."""
        batch, size, name = kernel.batch, kernel.key_cache.shape[2], kernel_name(kernel)
        positions, starts, table = read(batch.positions), read(batch.starts), read(batch.table)
        check_rows(name, positions, starts)
        writers: dict[int, int] = {}
        for sequence, rows, first in batch.spans(positions, starts):
            count, writes = rows.stop - rows.start, isinstance(kernel, kernels.KVWrite)
            window = getattr(kernel, "window", None) or first + 1
            used = np.arange(first if writes else max(0, first + 1 - window), first + count)
            for page, block in enumerate(table[sequence, kernel.columns(first, count)].tolist(), used[0] // size):
                if block < 0:
                    raise CheckError(f"{name}: sequence {sequence} needs a block for page {page}, but has padding")
                own = used[used // size == page]
                slots = self._slots[kernel.key_cache].setdefault(block, np.full(size, _EMPTY))
                if writes:
                    if block in writers:
                        raise CheckError(f"{name}: sequences {writers[block]} and {sequence} both write block {block}")
                    writers[block] = sequence
                    # What follows was an earlier owner's, or has been rolled back.
                    slots[own[0] % size :] = _EMPTY
                    slots[own % size] = own
                elif len(wrong := own[(slots[own % size] != own) & (slots[own % size] != _TRUSTED)]):
                    held = slots[wrong[0] % size]
                    state = "holds nothing" if held == _EMPTY else f"has been reused for position {held}"
                    raise CheckError(
                        f"{name}: sequence {sequence} reads position {wrong[0]} "
                        f"from a slot of block {block} that {state}"
                    )
