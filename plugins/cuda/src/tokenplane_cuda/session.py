"""All that one open device holds of the driver, and the order in which it is given back."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import attrs

import tokenplane as tp
from tokenplane_cuda.cards import Card
from tokenplane_cuda.disk_cache import DiskCache
from tokenplane_cuda.driver import Context, call, releaser
from tokenplane_cuda.inputs import InputSlab
from tokenplane_cuda.l2 import Policies
from tokenplane_cuda.launches import Call, Launch, Library, Window
from tokenplane_cuda.planning.site import COUNTER_BYTES, LARGE_PART_BYTES, PART_BYTES, Site
from tokenplane_cuda.self_check import SelfCheck
from tokenplane_cuda.streams import Streams


class Session:
    """But for opening and closing, it is used inside `with session.context`."""

    def __init__(self, card: Card, cache: DiskCache, *, overlap: bool, wgmma: bool) -> None:
        target = card.target()
        self.card = card
        self._overlap = overlap and card.has_tma
        self._resources = resources = ExitStack()
        self.context = Context(card.index)
        with ExitStack() as guard:
            guard.callback(self.context.release)
            guard.enter_context(self.context)
            guard.enter_context(resources)
            self.streams = Streams(resources)
            self.inputs = InputSlab(self.streams, resources)
            self.policies = Policies(card, self.streams.main)
            self._library = Library(target, cache, resources)
            workspace = int(call("cuMemAlloc", COUNTER_BYTES + PART_BYTES))
            resources.callback(releaser("cuMemFree", workspace))
            call("cuMemsetD8Async", workspace, 0, COUNTER_BYTES, self.streams.main)
            self.site = Site(card, workspace, workspace + COUNTER_BYTES)
            """For asking what is supported. It has no wgmma, so planning with it compiles and runs nothing."""
            self._large_site: Site | None = None
            uses_wgmma = wgmma and card.has_wgmma
            self._self_check = SelfCheck(self.streams, self.prepare, cache, target) if uses_wgmma else None
            guard.pop_all()
        self.context.__exit__()

    def site_for(self, wanted_bytes: int) -> Site:
        """The site for a plan that is going to be run, and that is best with a workspace of `wanted_bytes`."""
        return attrs.evolve(self._site_with_room(wanted_bytes), wgmma=self._self_check)

    def _site_with_room(self, wanted_bytes: int) -> Site:
        """The site with the large workspace, if the usual one is too small and the card has room.

        That is allocated when it is first wanted, and kept until the device closes, since graphs hold its address.
        """
        if wanted_bytes <= self.site.part_bytes:
            return self.site
        # It never takes over half of what is free, which leaves room for graphs and later buffers.
        if self._large_site is None and call("cuMemGetInfo")[0] >= 2 * LARGE_PART_BYTES:
            with suppress(tp.OutOfMemoryError):
                parts = int(call("cuMemAlloc", LARGE_PART_BYTES))
                self._resources.callback(releaser("cuMemFree", parts))
                self._large_site = attrs.evolve(self.site, parts_address=parts, part_bytes=LARGE_PART_BYTES)
        return self._large_site or self.site

    def prepare(self, planned: Call, window: Window | None = None) -> Launch:
        return Launch(self._library, planned, self.streams.main, window=window, overlap=self._overlap)

    @contextmanager
    def temporary(self, size: int) -> Iterator[int]:
        """Device memory for a measurement, never for a step."""
        address = int(call("cuMemAlloc", size))
        try:
            yield address
        finally:
            self.streams.synchronize()
            call("cuMemFree", address)

    def close(self) -> None:
        with ExitStack() as steps:  # The steps run from the last to the first.
            steps.callback(self.context.release)
            steps.enter_context(suppress(tp.DeviceLostError))
            steps.enter_context(self.context)
            steps.enter_context(self._resources)
            steps.callback(self.policies.close)
            self.streams.synchronize()
