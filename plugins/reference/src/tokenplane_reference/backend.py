"""All five hook families, in host memory."""

from collections.abc import Callable
from functools import partial

import attrs
import numpy as np

import tokenplane as tp
from tokenplane import checks, hookimpl
from tokenplane_reference import packing
from tokenplane_reference.kernels import IMPLEMENTATIONS, is_implemented
from tokenplane_reference.l2_model import L2Model
from tokenplane_reference.mesh import Mesh
from tokenplane_reference.shards import Shards
from tokenplane_reference.storage import Storage, footprint

Record = list[Callable[[], None]]


@attrs.frozen(kw_only=True)
class ReferenceOptions:
    memory_bytes: int | None = attrs.field(default=None, validator=checks.integer(optional=True))
    """The most that it allocates on each chip. None: the chips share what the host has free when the device opens."""
    tensor_parallel_size: int = attrs.field(default=1, validator=checks.integer(1, 64))
    """The chips that it models. Each has storage of its own."""
    l2_bytes: int = attrs.field(default=32 << 20, validator=checks.integer(0))
    """The modelled capacity for set-asides."""
    l2_window_bytes: int = attrs.field(default=128 << 20, validator=checks.integer(0))
    """The modelled cap on a window."""


class ReferenceBackend(tp.Backend):
    contract_version = 2
    priority = 1
    runs_fallbacks = True
    Options = ReferenceOptions

    def __init__(self, index: int, options: ReferenceOptions) -> None:
        self._chips = options.tensor_parallel_size
        self._mesh = Mesh(self._chips)
        self._total = options.memory_bytes or tp.host_memory_available() // self._chips
        self._used = 0
        self._l2 = L2Model(options.l2_bytes, options.l2_window_bytes)

    @hookimpl
    def capabilities(self) -> tp.Capabilities:
        return tp.Capabilities(
            device_name="host",
            sdk_version=f"NumPy {np.__version__}",
            weight_formats=(tp.QuantFormat(bits=8, group_size=32), tp.QuantFormat(bits=4, group_size=32)),
            weight_features=tp.FORMAT_FEATURES,
            kv_dtypes=tp.KV_DTYPES,
            tensor_parallel_size=self._chips,
            memories=("device", "host", "pinned"),
            copy_streams=4,
            lazy_memory=True,
            step_work=1 << 35,
        )

    # Cache allocation. The three memories are one, and a copy on any stream is complete at once.

    @hookimpl
    def allocate(self, spec: tp.BufferSpec) -> Storage | Shards:
        size, free = footprint(spec.shard(self._chips)), self._total - self._used
        if size > free:
            raise tp.OutOfMemoryError(f"reference has no room for {spec}: it needs {size:,} bytes, {free:,} are free")
        storage = Storage(spec) if self._chips == 1 else Shards(spec, self._chips)
        self._used += size
        return storage

    @hookimpl
    def free(self, buffer: tp.Buffer) -> None:
        self._used -= footprint(buffer.spec.shard(self._chips))

    @hookimpl
    def write(self, buffer: tp.Buffer, data: tp.Array | tp.QuantizedArray, start: int) -> None:
        buffer.handle.write(data, start)

    @hookimpl
    def read(self, buffer: tp.Buffer, start: int, stop: int) -> tp.Array | tp.QuantizedArray:
        storage: Storage | Shards = buffer.handle
        return storage.read(start, stop)

    @hookimpl
    def copy(self, source: tp.Buffer, target: tp.Buffer, source_start: int, target_start: int, count: int) -> bool:
        target.handle.write(source.handle.read(source_start, source_start + count), target_start)
        return True

    @hookimpl
    def memory_info(self) -> tp.MemoryInfo:
        return tp.MemoryInfo(total=self._total, free=self._total - self._used)

    @hookimpl
    def packed_layout(self, spec: tp.BufferSpec) -> tp.PackedLayout:
        return packing.packed_layout(spec)

    @hookimpl
    def read_packed(self, buffer: tp.Buffer) -> tp.Array:
        return packing.pack(buffer.handle.read(0, buffer.shape[0]))

    @hookimpl
    def adopt_packed(self, buffer: tp.Buffer, data: tp.Array) -> None:
        with np.errstate(all="ignore"):  # Damaged scales may overflow.
            buffer.handle.write(packing.unpack(buffer.spec, data), 0)

    # Page-table resolution

    @hookimpl
    def resolve_page_layout(self, geometry: tp.PageGeometry) -> tp.PageTableLayout:
        return tp.PageTableLayout.resolve(**attrs.asdict(geometry))

    @hookimpl
    def fill_page_table(self, request: tp.PageTableRequest) -> tp.Array:
        # No kernel here reads padding, and -1 lets each one prove that.
        return request.table(-1)

    # Kernel launch. Fused kernels are declined, so that core's decomposition defines them.

    @hookimpl
    def supports(self, kernel: tp.kernels.Kernel) -> bool:
        return is_implemented(kernel)

    @hookimpl
    def launch(self, kernel: tp.kernels.Kernel) -> None:
        with np.errstate(all="ignore"):
            self._run(kernel)

    def _run(self, kernel: tp.kernels.Kernel) -> None:
        if self._chips == 1:
            IMPLEMENTATIONS[type(kernel)](kernel)
        else:
            self._mesh.run(kernel)

    # Trace capture

    @hookimpl
    def capture_trace(self, step: tp.Step) -> Record:
        return [partial(self._run, kernel) for kernel in step.kernels]

    @hookimpl
    def replay_trace(self, record: Record) -> None:
        with np.errstate(all="ignore"):
            for run in record:
                run()

    @hookimpl
    def release_trace(self, record: Record) -> None:
        record.clear()

    # L2 policy

    @hookimpl
    def apply_l2_policy(self, policy: tp.L2Policy) -> tp.L2Grant:
        return self._l2.apply(policy)

    @hookimpl
    def restore_l2_policy(self) -> None:
        self._l2.restore()

    @hookimpl
    def l2_state(self) -> tp.L2State:
        return self._l2.state()
