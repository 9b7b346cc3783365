"""What planning needs to know of the device."""

import attrs

import tokenplane as tp
from tokenplane_cuda.cards import Card
from tokenplane_cuda.layouts import ceil_div, round_up
from tokenplane_cuda.planning.arguments import pointer
from tokenplane_cuda.self_check import SelfCheck

COUNTERS = 1024
COUNTER_BYTES = 4 * COUNTERS
PART_BYTES = 8 << 20
LARGE_PART_BYTES = 256 << 20
"""For the prefills of experts and of reordered weights, each pass of which reads the weights again."""


@attrs.frozen
class Site:
    card: Card
    counters_address: int
    parts_address: int
    """The counters and the parts are the workspace. Kernels run one after another, so all share it."""
    part_bytes: int = PART_BYTES
    wgmma: SelfCheck | None = None
    """Says which wgmma units may be launched. None if none may, or if the plan is not going to be run."""

    @property
    def without_wgmma(self) -> "Site":
        return attrs.evolve(self, wgmma=None)

    @property
    def workspace(self) -> bytes:
        return pointer(self.parts_address) + pointer(self.counters_address)

    def after(self, taken_bytes: int) -> "Site":
        """The site with what is left of the parts, when the first `taken_bytes` are in use."""
        skipped = min(round_up(taken_bytes, 128), self.part_bytes)
        return attrs.evolve(self, parts_address=self.parts_address + skipped, part_bytes=self.part_bytes - skipped)

    def passes(self, count: int, row_bytes: int, fixed_bytes: int, what: str) -> list[tuple[int, int]]:
        """The first row and the rows of each pass, for `count` rows that each need `row_bytes` of the workspace."""
        most_rows = (self.part_bytes - fixed_bytes) // row_bytes
        if most_rows <= 0:
            raise tp.UnsupportedError(f"one row of {what} needs more than the workspace's {self.part_bytes:,} bytes")
        rows_each = ceil_div(count, ceil_div(count, most_rows))
        return [(first_row, min(rows_each, count - first_row)) for first_row in range(0, count, rows_each)]

    def splits(self, jobs: int, *, most: int, part_bytes: int) -> int:
        """Into how many blocks to split each job, for two blocks a multiprocessor."""
        if jobs > COUNTERS:
            return 1
        return max(1, min(-(-2 * self.card.multiprocessors // jobs), most, PART_BYTES // (jobs * part_bytes)))
