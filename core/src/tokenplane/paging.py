"""The paged KV cache's configuration, and its page tables."""

from __future__ import annotations

import enum

import attrs
import numpy as np

from tokenplane import checks
from tokenplane.buffers import KV_DTYPES, Array
from tokenplane.errors import InvalidInputError

_positive = checks.integer()
_positive_or_none = checks.integer(optional=True)


@attrs.frozen(kw_only=True)
class PagedKVCacheConfig:
    """The cache of one group of layers. A field left at None is chosen for the backend and the memory."""

    block_size: int | None = attrs.field(default=None, validator=_positive_or_none)
    """The tokens in a block."""
    max_num_blocks: int | None = attrs.field(default=None, validator=_positive_or_none)
    """A ceiling on the pool, however much memory is free."""
    dtype: str | None = attrs.field(default=None, validator=checks.one_of(KV_DTYPES, optional=True))
    """The dtype of keys and values: one of the backend's `Capabilities.kv_dtypes`."""
    memory_config: str = attrs.field(default="device", validator=checks.rule(lambda v: isinstance(v, str), "a name"))
    """Where the cache is placed: one of the backend's `Capabilities.memories`."""
    num_blocks: int | None = attrs.field(default=None, validator=_positive_or_none)
    """The exact size of the pool."""

    def __attrs_post_init__(self) -> None:
        if self.num_blocks and self.max_num_blocks and self.num_blocks > self.max_num_blocks:
            raise InvalidInputError(f"num_blocks {self.num_blocks} is above max_num_blocks {self.max_num_blocks}")

    def is_resolved(self) -> bool:
        """Whether the pool's size is settled."""
        return self.num_blocks is not None


@attrs.frozen(kw_only=True)
class PageGeometry:
    """What the widths of the page tables follow from."""

    block_size: int = attrs.field(validator=_positive)
    """The tokens in a block."""
    model_max_sequence_length: int = attrs.field(validator=_positive)
    """The most tokens in one sequence."""
    physical_num_blocks: int = attrs.field(validator=_positive)
    """The blocks in the pool."""
    max_prefill_chunk_size: int = attrs.field(validator=_positive)
    """The most tokens of one sequence in one prefill step."""


class PageTableUse(enum.Enum):
    """What a table is for. Row s is sequence s; entries past its own blocks are padding."""

    PREFILL_WRITE = "prefill_write"
    """The blocks that this step writes: column 0 is the one that holds the sequence's first row."""
    PREFILL_READ = "prefill_read"
    """Column j is the block of positions j * block_size and on."""
    DECODE = "decode"
    """As PREFILL_READ; both the write and attention use it."""


@attrs.frozen(kw_only=True)
class PageTableLayout:
    """The fixed widths of the page tables, which give one trace a shape."""

    block_size: int = attrs.field(validator=_positive)
    """The tokens in a block."""
    raw_capacity_width: int = attrs.field(validator=_positive)
    """The most blocks that one sequence can own. Requests are checked against this."""
    prefill_width: int = attrs.field(validator=_positive)
    """The columns of a prefill's tables."""
    decode_width: int = attrs.field(validator=_positive)
    """The columns of a decode step's table."""
    alignment: int = attrs.field(default=8, validator=_positive)
    """Both widths are a multiple of this."""

    def __attrs_post_init__(self) -> None:
        for name, width in (("prefill_width", self.prefill_width), ("decode_width", self.decode_width)):
            checks.require(
                width >= self.raw_capacity_width and width % self.alignment == 0,
                f"{name} {width} must be a multiple of {self.alignment}, "
                f"and at least raw_capacity_width {self.raw_capacity_width}",
            )

    @classmethod
    def resolve(
        cls,
        *,
        block_size: int,
        model_max_sequence_length: int,
        physical_num_blocks: int,
        max_prefill_chunk_size: int,
        alignment: int = 8,
    ) -> PageTableLayout:
        """Core's default widths."""
        PageGeometry(  # Checks the arguments.
            block_size=block_size,
            model_max_sequence_length=model_max_sequence_length,
            physical_num_blocks=physical_num_blocks,
            max_prefill_chunk_size=max_prefill_chunk_size,
        )
        checks.require(checks.is_integer(alignment) and alignment > 0, f"alignment {alignment!r} is not positive")
        raw = min(-(-model_max_sequence_length // block_size), physical_num_blocks)
        # A padded last chunk may hold one real token. The columns for its padding own no memory.
        overhang = -(-(max_prefill_chunk_size - 1) // block_size)
        return cls(
            block_size=block_size,
            raw_capacity_width=raw,
            prefill_width=-(-(raw + overhang) // alignment) * alignment,
            decode_width=-(-raw // alignment) * alignment,
            alignment=alignment,
        )

    def width(self, use: PageTableUse) -> int:
        """The columns of a table for that use."""
        return self.decode_width if use is PageTableUse.DECODE else self.prefill_width


@attrs.frozen(kw_only=True, eq=False)
class PageTableRequest:
    """A whole batch, from which to fill one int32 table of shape [sequences, `layout.width(use)`]."""

    use: PageTableUse
    """What the table is for."""
    layout: PageTableLayout
    """The widths that `resolve_page_layout` gave."""
    blocks: Array
    """[sequences, any]: each sequence's block ids, in order. Entries past its own may be stale."""
    first_positions: Array
    """[sequences]: the position of each sequence's first row in this step."""
    lengths: Array
    """[sequences]: each sequence's length after this step; 0 for a padding sequence."""

    def __attrs_post_init__(self) -> None:
        checks.require(
            self.blocks.ndim == 2 and self.first_positions.shape == self.lengths.shape == self.blocks.shape[:1],
            "blocks, first_positions and lengths must have one row a sequence",
        )
        capacity = min(self.blocks.shape[1], self.layout.raw_capacity_width) * self.layout.block_size
        for first, length in zip(self.first_positions.tolist(), self.lengths.tolist(), strict=True):
            if not 0 <= first <= length <= capacity:
                raise InvalidInputError(f"positions {first} to {length} do not fit in pages that hold {capacity}")

    def table(self, padding: int) -> Array:
        """The table for this use, with `padding` in every entry that is not the sequence's own."""
        size = self.layout.block_size
        table = np.full((len(self.blocks), self.layout.width(self.use)), padding, np.int32)
        for row, (first, length) in enumerate(zip(self.first_positions.tolist(), self.lengths.tolist(), strict=True)):
            own = self.blocks[row, : -(-length // size)]
            if self.use is PageTableUse.PREFILL_WRITE:
                own = own[first // size :] if length > first else own[:0]
            table[row, : len(own)] = own
        return table
