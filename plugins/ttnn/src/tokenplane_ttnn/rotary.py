"""The rotary embedding."""

from typing import Any

import numpy as np

from tokenplane import Buffer, kernels
from tokenplane_ttnn import cores, paged
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import HEAD_SIZES, SHARDED_HEAD_SIZES, TILE
from tokenplane_ttnn.partial_rotary import doubled, rotate_partly
from tokenplane_ttnn.rowwise import look_up
from tokenplane_ttnn.sdk import Tensor, ttnn
from tokenplane_ttnn.storage import Form, Rows

_FOR_BOTH_HALVES = Form("bfloat16", False, lambda table: np.concatenate([table, table], axis=1))
_INDEX_PER_ROW = Form("uint32", False, lambda positions: np.maximum(positions, 0)[:, None])


def rope(chip: Chip, k: kernels.Rope) -> None:
    _rotate(chip, k, group=0)


def rope_kv_write(chip: Chip, k: kernels.RopeKVWrite) -> None:
    """The keys are rotated on cores of their own if there is room, from which one op stores them with the values."""
    has_room = cores.row_rectangle(chip, k.keys.x.shape[0], copies=2) is not None
    _rotate(chip, k.queries, group=0)
    _rotate(chip, k.keys, group=1 if has_room else 0)
    paged.kv_write(chip, k.write)


def _rotate(chip: Chip, k: kernels.Rope, group: int) -> None:
    """`group` names the cores for row heads that are on none yet."""
    if 2 * k.cos.shape[1] < k.head_size or k.head_size not in HEAD_SIZES:
        rotate_partly(chip, k)
        return
    if not _fits_decode_mode(chip, k):
        rotated = ttnn.experimental.rotary_embedding_hf(
            k.x.handle.heads(k.head_size),
            _angles(chip, k.cos, k.positions),
            _angles(chip, k.sin, k.positions),
            is_decode_mode=False,  # It takes a row of angles for each token, so it serves a decode batch as well.
            memory_config=chip.memories[k.out.handle.memory],
        )
        k.out.handle.store(rotated)
        return
    x = k.x.handle.row_heads(k.head_size)
    if not x.is_sharded():
        x = cores.sharded_as(x, cores.head_shards(chip, x.shape[1], k.head_size, groups=range(group, group + 1)))
    cos, sin = (_sharded_angles(chip, table, k.positions, x.memory_config()) for table in (k.cos, k.sin))
    k.out.handle.store_row_heads(ttnn.experimental.rotary_embedding_hf(x, cos, sin, is_decode_mode=True))


def _fits_decode_mode(chip: Chip, k: kernels.Rope) -> bool:
    rows, width = k.x.shape
    if isinstance(k.cos.handle, Rows) or isinstance(k.sin.handle, Rows) or k.head_size not in SHARDED_HEAD_SIZES:
        return False
    if width // k.head_size > TILE or cores.row_rectangle(chip, rows) is None:
        return False
    return bool(k.x.handle.has_row_heads(k.head_size))


def _angles(chip: Chip, table: Buffer, positions: Buffer) -> Tensor:
    """Each row's cosines or sines, as [1, 1, rows, head size]."""
    if isinstance(table.handle, Rows):  # A kernel may write it, so its lookup is not shared.
        return doubled(chip, look_up(positions, table.handle.rows(), chip.dram))
    return chip.shared(
        ("angles", table, positions), lambda: look_up(positions, table.handle.form(_FOR_BOTH_HALVES), chip.dram)
    )


def _sharded_angles(chip: Chip, table: Buffer, positions: Buffer, config: Any) -> Tensor:
    """The same as [1, rows, 1, head size]. The op reads a row's angles on the core that has its heads."""

    def one_tile_row_each() -> Tensor:
        indices, angles = positions.handle.form(_INDEX_PER_ROW), table.handle.form(_FOR_BOTH_HALVES)
        found = ttnn.embedding(indices, angles, layout=ttnn.TILE_LAYOUT, memory_config=chip.dram)
        return ttnn.reshape(found, (1, *found.shape))

    by_row = chip.shared(("angles by row", table, positions), one_tile_row_each)
    first_core = config.shard_spec.grid.bounding_box().start
    return chip.shared(("sharded angles", table, positions, first_core.y), lambda: cores.sharded_as(by_row, config))
