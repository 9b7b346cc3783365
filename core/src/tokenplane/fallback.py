"""Runs a kernel that a backend declined, through host memory, on a backend that is fit for that."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from tokenplane.buffers import CACHES, READ_ONLY, Array, Buffer, BufferSpec
from tokenplane.errors import InvalidInputError, UnsupportedError
from tokenplane.hookspecs import hookimpl
from tokenplane.kernels import Kernel, KVMove, PagedKernel, StateBatch, StateKernel
from tokenplane.versions import UNLISTED, Need, need_of, version_of

if TYPE_CHECKING:
    from tokenplane.device import Device

log = logging.getLogger("tokenplane")


class Fallback:
    """One device's way out. The host device is opened when it is first needed."""

    def __init__(self, device: Device, open_host: Callable[[], Device] | None) -> None:
        self._device = device
        self._open_host = open_host
        self._constants: dict[Buffer, Buffer] = {}  # Host copies of weights, kept until those are rewritten.
        self._reported: set[str] = set()
        self.host: Device | None = None
        self.counts: Counter[str] = Counter()

    def host_for(self, what: str, need: Need) -> Device:
        """The host device, for `what` the backend lacks. Says so once, or refuses if there is no fallback for it."""
        if need.version == UNLISTED:
            raise UnsupportedError(f"no backend can take {what}: it uses {need}")
        if self._open_host is None:
            raise UnsupportedError(f"{self._device.name} does not support {what}, and fallback is off")
        if self.host is None:
            self.host = self._open_host()
        if version_of(self.host.backend) < need.version:
            raise UnsupportedError(
                f"{self._device.name} does not support {what}, and the fallback backend, {self.host.name}, "
                f"does not know {need}: upgrade one of the two"
            )
        if what not in self._reported:
            self._reported.add(what)
            log.warning("%s does not support %s: falling back to %s", self._device.name, what, self.host.name)
        return self.host

    def admit(self, kernel: Kernel) -> None:
        """Make ready to run `kernel`, or refuse it."""
        self.host_for(f"this {type(kernel).__name__} kernel ({kernel.feature})", need_of(kernel))

    def forget(self, buffer: Buffer) -> None:
        """`buffer` has been rewritten or freed."""
        if self._constants and (mirror := self._constants.pop(buffer, None)):
            mirror.device.free(mirror)

    @hookimpl
    def launch_fallback(self, kernel: Kernel) -> None:
        host, device = self.host, self._device
        assert host is not None, "the kernel was admitted first"
        self.counts[type(kernel).__name__] += 1
        with ExitStack() as temporaries:
            mirrors: dict[Buffer, Buffer] = {}
            blocks: list[int] = []  # The rows of the caches that it touches: pages, or slots of a state.
            caches = [buffer for buffer in kernel.reads if buffer.spec.purpose in CACHES and buffer.device is not host]
            if caches:
                blocks, renumbered = self._compacted(kernel)
                if not blocks and set(kernel.writes) <= set(caches):
                    return
                for cache in caches:  # A kernel over padding alone still gives its output a value.
                    pages = np.concatenate([device.read(cache, start=a, stop=b) for a, b in _runs(blocks or [0])])
                    mirrors[cache] = temporaries.enter_context(_upload(host, cache, pages))
                for buffer, indices in renumbered.items():
                    bounds = range(min(0, int(indices.min())), int(indices.max()) + 1)
                    mirrors[buffer] = temporaries.enter_context(_upload(host, buffer, indices, bounds=bounds))
            for buffer in kernel.buffers:
                if buffer not in mirrors:
                    mirrors[buffer] = self._mirror(host, buffer, buffer in kernel.reads, temporaries)
            host.launch(kernel.with_buffers(mirrors.__getitem__))
            for buffer in kernel.writes:
                if buffer in caches:
                    done = 0
                    for start, stop in _runs(blocks):
                        pages = host.read(mirrors[buffer], start=done, stop=done + stop - start)
                        device.write(buffer, pages, start=start)
                        done += stop - start
                elif mirrors[buffer] is not buffer:
                    device.write(buffer, host.read(mirrors[buffer]))

    def _mirror(self, host: Device, buffer: Buffer, is_read: bool, temporaries: ExitStack) -> Buffer:
        if buffer.device is host:
            return buffer
        if buffer in self._constants:
            return self._constants[buffer]
        mirror = host.allocate(for_host(buffer.spec, memory="device"))
        with ExitStack() as guard:
            guard.enter_context(mirror)
            if buffer.spec.purpose in READ_ONLY:
                self._device.wait()  # The copy is kept, so it must hold what is still on its way on a stream.
            if is_read:
                quantized = buffer.spec.quantization is not None
                host.write(mirror, self._device.read_quantized(buffer) if quantized else self._device.read(buffer))
            guard.pop_all()
        if buffer.spec.purpose in READ_ONLY:
            return self._constants.setdefault(buffer, mirror)
        return temporaries.enter_context(mirror)

    def _compacted(self, kernel: Kernel) -> tuple[list[int], dict[Buffer, Array]]:
        """The rows of its caches that the kernel uses, in order, and its indices with them renumbered from 0."""
        if isinstance(kernel, StateKernel):
            return self._advanced(kernel.batch)
        if isinstance(kernel, KVMove):
            return self._moved(kernel)
        assert isinstance(kernel, PagedKernel)
        return self._touched(kernel)

    def _advanced(self, batch: StateBatch) -> tuple[list[int], dict[Buffer, Array]]:
        read = self._device.read
        slots = read(batch.slots)
        used = sorted({slot for slot, _, _ in batch.spans(read(batch.positions), read(batch.starts), slots)})
        return used, {batch.slots: np.where(np.isin(slots, used), np.searchsorted(used, slots), -1)}

    def _touched(self, kernel: PagedKernel) -> tuple[list[int], dict[Buffer, Array]]:
        batch, read = kernel.batch, self._device.read
        table = read(batch.table)
        used = np.zeros(table.shape, bool)
        for sequence, rows, first in batch.spans(read(batch.positions), read(batch.starts)):
            used[sequence, kernel.columns(first, rows.stop - rows.start)] = True
        blocks, renumbered = np.unique(table[used], return_inverse=True)
        if len(blocks) and blocks[0] < 0:
            raise InvalidInputError(f"{batch.table} holds padding where {type(kernel).__name__} needs a block")
        compact = np.zeros_like(table)
        compact[used] = renumbered
        return blocks.tolist(), {batch.table: compact}

    def _moved(self, kernel: KVMove) -> tuple[list[int], dict[Buffer, Array]]:
        read, size = self._device.read, kernel.key_cache.shape[2]
        slots, live = np.stack([read(kernel.sources), read(kernel.targets)]), read(kernel.live)[0]
        blocks = np.unique(slots[:, :live] // size)
        slots[:, :live] = np.searchsorted(blocks, slots[:, :live] // size) * size + slots[:, :live] % size
        slots[:, live:] = 0
        return blocks.tolist(), {kernel.sources: slots[0], kernel.targets: slots[1]}


def for_host(spec: BufferSpec, **changes: Any) -> BufferSpec:
    """The same buffer for the host device, which is one chip, and has none of the backend's own formats."""
    return attrs.evolve(spec, shard_axis=None, own_format=None, **changes)


def _upload(host: Device, like: Buffer, data: Array, bounds: range | None = None) -> Buffer:
    mirror = host.allocate(for_host(like.spec, shape=data.shape, memory="device", bounds=bounds))
    host.write(mirror, data)
    return mirror


def _runs(blocks: list[int]) -> list[tuple[int, int]]:
    """Sorted ids as ranges, so that neighbours move in one transfer."""
    runs: list[tuple[int, int]] = []
    for block in blocks:
        start = runs.pop()[0] if runs and runs[-1][1] == block else block
        runs.append((start, block + 1))
    return runs
