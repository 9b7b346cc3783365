"""What planning needs to know of the device."""

import attrs

from tokenplane_cuda.cards import Card
from tokenplane_cuda.planning.arguments import pointer

COUNTERS = 1024
COUNTER_BYTES = 4 * COUNTERS
PART_BYTES = 8 << 20
LARGE_PART_BYTES = 256 << 20
"""For the prefills of a mixture of experts, each pass of which reads the experts' weights again."""


@attrs.frozen
class Site:
    card: Card
    counters_address: int
    parts_address: int
    """The counters and the parts are the workspace. Kernels run one after another, so all share it."""
    part_bytes: int = PART_BYTES

    @property
    def workspace(self) -> bytes:
        return pointer(self.parts_address) + pointer(self.counters_address)

    def splits(self, jobs: int, *, most: int, part_bytes: int) -> int:
        """Into how many blocks to split each job, for two blocks a multiprocessor."""
        if jobs > COUNTERS:
            return 1
        return max(1, min(-(-2 * self.card.multiprocessors // jobs), most, PART_BYTES // (jobs * part_bytes)))
