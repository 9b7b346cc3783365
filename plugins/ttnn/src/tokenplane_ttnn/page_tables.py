"""The widths and the padding of page tables.

Attention reads whole chunks of positions and masks them by addition, so a NaN in any block that it reaches gets
through. Its tables are therefore padded with a spare block, which the engine zeroes and no sequence owns.
"""

import attrs

from tokenplane import Array, PageGeometry, PageTableLayout, PageTableRequest, PageTableUse
from tokenplane_ttnn.limits import TABLE_ALIGNMENT


@attrs.frozen(kw_only=True)
class PaddedLayout(PageTableLayout):
    padding_block: int
    """The first block past the pool."""


def resolve_layout(geometry: PageGeometry) -> PaddedLayout:
    widths = PageTableLayout.resolve(**attrs.asdict(geometry), alignment=TABLE_ALIGNMENT)
    return PaddedLayout(**attrs.asdict(widths), padding_block=geometry.physical_num_blocks)


def spare_blocks(geometry: PageGeometry, layout: PageTableLayout) -> int:
    # The cache update refuses a table with more columns than the cache has blocks.
    needed = max(layout.decode_width, _padding_block(layout) + 1)
    return max(0, needed - geometry.physical_num_blocks)


def fill(request: PageTableRequest) -> Array:
    if request.use is PageTableUse.PREFILL_WRITE:
        return request.table(-1)  # The fill skips these entries.
    return request.table(_padding_block(request.layout))


def _padding_block(layout: PageTableLayout) -> int:
    """A layout that the caller made names no spare block, and gets core's padding."""
    return layout.padding_block if isinstance(layout, PaddedLayout) else 0
