"""An open chip, or a mesh of equal ones: its memories, the way to and from them, and the settings that ops take."""

import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from tokenplane import Array, MemoryInfo
from tokenplane_ttnn.limits import TILE
from tokenplane_ttnn.opening import open_chips
from tokenplane_ttnn.options import TtnnOptions
from tokenplane_ttnn.sdk import NotWarm, Tensor, ttnn


class Format(NamedTuple):
    shape: tuple[int, ...]
    dtype: str
    """ttnn's name for it."""
    tiled: bool = True
    banked: bool = False
    """Whether each DRAM bank holds one run of its columns. If not, its tiles are dealt out to the banks in turn."""

    @property
    def layout(self) -> Any:
        return ttnn.TILE_LAYOUT if self.tiled else ttnn.ROW_MAJOR_LAYOUT

    @property
    def host_dtype(self) -> str:
        """ttnn exchanges no 16-bit float with NumPy."""
        return self.dtype if "int" in self.dtype else "float32"


class Chip:
    """On a mesh, every shape and size is that of one chip, and every op runs on all of them."""

    def __init__(self, index: int, options: TtnnOptions, closing: ExitStack) -> None:
        """`closing` gives the chips back."""
        self.count = options.tensor_parallel_size
        self.device = open_chips(index, self.count, options.trace_region_bytes, closing)
        self.name = self.device.arch().name.lower()
        self.grid = self.device.compute_with_storage_grid_size()
        self.dram = ttnn.DRAM_MEMORY_CONFIG
        self.memories = {"device": self.dram, "l1": ttnn.L1_MEMORY_CONFIG}
        self.banks: int = self.device.dram_grid_size().x
        l1_bytes = self.memory_info("l1").total
        self.policy_l1_bytes = l1_bytes // 8 if options.l1_bytes is None else options.l1_bytes
        self.kernel_l1_bytes: int = (l1_bytes - self.policy_l1_bytes) // (self.grid.x * self.grid.y)
        """What L2 policies leave of one core's L1."""
        # On Wormhole a hardware fault makes a product's fourth pass harmful when sums are float32.
        self.float32_sums = self._arithmetic("HiFi3" if self.name == "wormhole_b0" else "HiFi4", wide=True)
        self.bfloat16_sums = self._arithmetic("HiFi4", wide=False)
        # Each pass takes 4 or 5 more bits of a weight, so a narrow format needs fewer.
        self._products = {
            "bfloat16": self.float32_sums,
            "bfloat8_b": self._arithmetic("HiFi2", wide=True),
            "bfloat4_b": self._arithmetic("LoFi", wide=True),
        }
        self.capturing = False
        self.preparations: dict[Callable[[], None], None] = {}
        """What the kernels of the step that is being captured have given to `prepare`."""
        self.matrices: weakref.WeakSet[Any] = weakref.WeakSet()
        """The weights, which may be moved to close a gap in DRAM."""
        self._placements = 0
        self._shared: dict[Hashable, Any] = {}
        self._constants: dict[Hashable, Tensor] = {}
        closing.callback(self._constants.clear)
        closing.callback(self.forget_shared)

    @property
    def epoch(self) -> tuple[int, int]:
        """Changes when something lasting takes device memory, or moves: a buffer, or a compiled program."""
        return self._placements, self.device.num_program_cache_entries()

    def note_placement(self) -> None:
        self._placements += 1

    def product_arithmetic(self, weight: Tensor) -> Any:
        """The fidelity of a product with this weight. Its sums are float32."""
        return self._products[weight.dtype.name.lower()]

    def memory_info(self, memory: str) -> MemoryInfo:
        view = ttnn.get_memory_view(self.device, self.memories[memory].buffer_type)
        banks = view.num_banks
        return MemoryInfo(total=banks * view.total_bytes_per_bank, free=banks * view.total_bytes_free_per_bank)

    def bank_width(self, columns: int) -> int:
        """The columns of a banked tensor that one bank holds, with padding."""
        return math.ceil(columns / (TILE * self.banks)) * TILE

    def memory_config(self, format: Format, memory: str) -> Any:
        if not format.banked or memory != "device":
            return self.memories[memory]
        banks = ttnn.CoreRangeSet({ttnn.CoreRange(ttnn.CoreCoord(0, 0), ttnn.CoreCoord(self.banks - 1, 0))})
        *_, rows, columns = format.shape
        shard = ttnn.ShardSpec(banks, (rows, self.bank_width(columns)), ttnn.ShardOrientation.ROW_MAJOR)
        return ttnn.MemoryConfig(ttnn.TensorMemoryLayout.WIDTH_SHARDED, ttnn.BufferType.DRAM, shard)

    def temporary(self, format: Format, memory: str = "device") -> Tensor:
        """A tensor that is gone before the next replay. ttnn frees it with its last reference."""
        shape, dtype = ttnn.Shape(format.shape), getattr(ttnn, format.dtype)
        return ttnn.allocate_tensor_on_device(
            shape, dtype, format.layout, self.device, self.memory_config(format, memory)
        )

    def staged(self, format: Format, shards: Sequence[Array]) -> Tensor:
        """A temporary that holds an array for each chip, or one for all of them."""
        tensor = self.temporary(format)
        self.upload_shards(tensor, format, shards)
        return tensor

    def allocate(self, format: Format, memory: str) -> Tensor:
        """A tensor that lasts."""
        if self.capturing:
            raise NotWarm(f"{format} is not on the device yet")
        tensor = self.temporary(format, memory)
        self.note_placement()
        return tensor

    def constant(self, format: Format, make: Callable[..., Array], *arguments: Hashable) -> Tensor:
        """A tensor of `make(*arguments)`. It is made once, and lasts until the chip closes."""
        key = format, make, arguments
        if key not in self._constants:
            tensor = self.allocate(format, "device")
            self.upload(tensor, format, make(*arguments))
            self._constants[key] = tensor
        return self._constants[key]

    def upload(self, tensor: Tensor, format: Format, data: Array) -> None:
        """Write in place, so that traces see it. Nothing is allocated or compiled on the device."""
        self.upload_shards(tensor, format, [data])

    def upload_shards(self, tensor: Tensor, format: Format, shards: Sequence[Array]) -> None:
        """The same with an array for each chip, or with one for all of them."""
        on_host = []
        for shard in shards:
            array = np.array(shard, format.host_dtype, order="C").reshape(format.shape)  # ttnn refuses a read-only one.
            on_host.append(ttnn.Tensor(array, getattr(ttnn, format.dtype), layout=format.layout))
        host = on_host[0] if len(on_host) == 1 else ttnn.from_host_shards(on_host, self.device.shape)
        ttnn.copy_host_to_device_tensor(host, tensor)

    def download(self, tensor: Tensor, format: Format) -> Array:
        """Waits for queued work. Nothing is allocated or compiled on the device."""
        return self.download_shards(tensor, format, 1)[0]

    def download_shards(self, tensor: Tensor, format: Format, count: int) -> list[Array]:
        """The same for each of the first `count` chips."""
        shards = []
        for on_chip in ttnn.get_device_tensors(tensor)[:count] if self.count > 1 else [tensor]:
            host = ttnn.from_device(on_chip)
            if format.dtype != format.host_dtype:
                host = ttnn.to_dtype(host, ttnn.float32)
            shards.append(np.array(ttnn.to_layout(host, ttnn.ROW_MAJOR_LAYOUT).to_numpy()))
        return shards

    def shared(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        """What follows from a step's inputs alone is computed once, and serves all its layers."""
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

    def prepare(self, refresh: Callable[[], None]) -> None:
        """Do the host's part of a kernel: now, or before each replay if the kernel is being captured."""
        if self.capturing:
            self.preparations[refresh] = None
        else:
            self.shared(refresh, refresh)

    def forget_shared(self) -> None:
        self._shared.clear()

    def _arithmetic(self, fidelity: str, *, wide: bool) -> Any:
        return ttnn.init_device_compute_kernel_config(
            self.device.arch(),
            math_fidelity=getattr(ttnn.MathFidelity, fidelity),
            math_approx_mode=False,
            fp32_dest_acc_en=wide,
            packer_l1_acc=wide,
        )
