"""Decides who runs a kernel: an extension, the backend, or the fallback backend, whole or in parts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pluggy

from tokenplane.audiences import Audiences
from tokenplane.fallback import Fallback
from tokenplane.handles import Launch
from tokenplane.kernels import Kernel, PagedKernel
from tokenplane.sharding import plan_shards
from tokenplane.tracing import Step
from tokenplane.versions import Need, need_of

if TYPE_CHECKING:
    from tokenplane.device import Device


class Router:
    """One device's choice for each kernel. Only the plugins that know a kernel are asked about it."""

    def __init__(self, device: Device, audiences: Audiences, fallback: Fallback) -> None:
        self._device = device
        self._audiences = audiences
        self._fallback = fallback
        self._tables_need = Need()  # What every kernel over a page table needs, besides its own parts.

    def need(self, work: Kernel | Step) -> Need:
        """The version that a plugin of this device must have to be shown a kernel or a step."""
        kernels = work.kernels if isinstance(work, Step) else [work]
        if self._tables_need.version > 1 and any(map(reads_page_table, kernels)):
            return max(need_of(work), self._tables_need)
        return need_of(work)

    def route(self, kernel: Kernel) -> list[Launch]:
        """The launches that equal the kernel, in order."""
        device = self._device
        owners = {device._owner(buffer) for buffer in kernel.buffers}
        audience = self._audiences.knowing(self.need(kernel))
        if owners == {device}:
            if (chips := device.capabilities.tensor_parallel_size) > 1:
                for part in kernel.decompose() or [kernel]:
                    plan_shards(part, chips)  # It refuses shards that the kernel cannot use.
            if audience.extension_claims is not None and audience.extension_claims(kernel=kernel):
                return [Launch(kernel, "extension", audience.hooks.launch)]
            if audience.has_backend and device._call(audience.hooks.supports, kernel=kernel):
                return [Launch(kernel, "backend", audience.hooks.launch)]
        if parts := kernel.decompose():
            return [launch for part in parts for launch in self.route(part)]
        return [Launch(kernel, "fallback", audience.hooks.launch_fallback)]

    def admit(self, kernels: Sequence[Kernel]) -> list[Launch]:
        """Route the kernels, and refuse before any of them runs if one needs a fallback that cannot be had."""
        launches = [launch for kernel in kernels for launch in self.route(kernel)]
        for launch in launches:
            if launch.by == "fallback":
                self._fallback.admit(launch.kernel)
        return launches

    def page_table_hook(self, name: str, arguments: dict[str, Any]) -> pluggy.HookCaller:
        """A page-table hook, of the plugins that know its arguments.

        A plugin that is left out may rely on widths or padding of its own, which the tables will now lack.
        So if it implements the hook, it is shown no kernel over a page table from then on.
        """
        need = need_of(tuple(arguments.values()))
        audience = self._audiences.knowing(need)
        if need.version > self._tables_need.version and self._audiences.misses_an_answer(audience, name):
            # A table of a new use harms no one: the kernels that read it hold that use, and are hidden already.
            request = arguments.get("request")
            if request is None or need_of(request.use).version < need.version:
                if not audience.has_backend:
                    self._fallback.host_for("these page tables", need)
                self._tables_need = need
                self._device._reroute_paged_kernels()
        hook: pluggy.HookCaller = getattr(audience.hooks, name)
        return hook


def reads_page_table(kernel: Kernel) -> bool:
    return any(isinstance(part, PagedKernel) for part in kernel.decompose() or [kernel])
