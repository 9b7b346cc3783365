"""Queries, keys and values while they are still the result of one product."""

from collections.abc import Sequence

from tokenplane_ttnn import cores
from tokenplane_ttnn.chip import Chip
from tokenplane_ttnn.limits import SHARDED_HEAD_SIZES, TILE
from tokenplane_ttnn.sdk import Tensor, ttnn


class JointResult:
    """Three outputs side by side. One op splits them all into heads, once a kernel has told the head size."""

    def __init__(self, chip: Chip, tensor: Tensor, widths: Sequence[int]) -> None:
        self.tensor = tensor
        self._chip = chip
        self._widths = widths
        self._heads: dict[int, Sequence[Tensor]] = {}
        self._row_heads: dict[int, Sequence[Tensor]] = {}

    def rows(self, index: int) -> Tensor:
        first = sum(self._widths[:index])
        stops = [1, 1, self.tensor.shape[2], first + self._widths[index]]
        return ttnn.slice(self._interleaved(), [0, 0, 0, first], stops, memory_config=self._chip.dram)

    def has_heads(self, size: int) -> bool:
        return size % TILE == 0 and self._widths[1] % size == 0

    def heads(self, index: int, size: int) -> Tensor:
        """An output as [1, heads, rows, size]."""
        if size not in self._heads:
            self._heads[size] = ttnn.experimental.nlp_create_qkv_heads(
                self._interleaved(), **self._counts(size), transpose_k_heads=False, memory_config=self._chip.dram
            )
        return self._heads[size][index]

    def has_row_heads(self, size: int) -> bool:
        if size in self._row_heads:
            return True
        if not self.tensor.is_sharded() or size not in SHARDED_HEAD_SIZES or not self.has_heads(size):
            return False
        return self._widths[0] // size <= TILE and cores.row_rectangle(self._chip, self.tensor.shape[2]) is not None

    def row_heads(self, index: int, size: int) -> Tensor:
        """An output as [1, rows, heads, size], with a core for each row."""
        if size not in self._row_heads:
            rows = self.tensor.shape[2]
            # One op stores keys and values if they are on different cores. Each must then start a shard here.
            has_room = cores.row_rectangle(self._chip, rows, copies=2) is not None
            keys_apart = has_room and size % cores.shard_width(self.tensor) == 0
            self._row_heads[size] = ttnn.experimental.nlp_create_qkv_heads_decode(
                self.tensor,
                **self._counts(size),
                overlap_qk_coregrid=not keys_apart,
                memory_config=cores.head_shards(self._chip, rows, size, groups=range(2 if keys_apart else 1)),
            )
        return self._row_heads[size][index]

    def spill(self) -> None:
        """Leave the cores' L1."""
        self._interleaved()
        self._row_heads.clear()

    def _interleaved(self) -> Tensor:
        self.tensor = cores.interleaved(self._chip, self.tensor)
        return self.tensor

    def _counts(self, size: int) -> dict[str, int]:
        return {"num_heads": self._widths[0] // size, "num_kv_heads": self._widths[1] // size}
