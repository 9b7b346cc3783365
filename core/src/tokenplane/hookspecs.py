"""The hooks that a backend implements: the device's life, and the five families.

Mark each implementation with `@hookimpl`. It may leave out arguments, but must not give one a default.
Core has checked every argument, and calls a device's hooks from one thread at a time. A hook reports an
expected failure as `UnsupportedError`, `OutOfMemoryError` or `DeviceLostError`.

Extensions are asked first, then the backend, then core's default; the first answer that is not None wins.
A plugin is left out of a call whose arguments are newer than its `contract_version`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pluggy

if TYPE_CHECKING:
    from tokenplane.buffers import Array, Buffer, BufferSpec, MemoryInfo
    from tokenplane.capabilities import Capabilities, Peaks
    from tokenplane.device import Device
    from tokenplane.kernels import Kernel
    from tokenplane.l2 import L2Grant, L2Policy, L2State
    from tokenplane.packing import PackedLayout
    from tokenplane.paging import PageGeometry, PageTableLayout, PageTableRequest
    from tokenplane.quantization import QuantFormat, QuantizedArray
    from tokenplane.tracing import Step

hookimpl = pluggy.HookimplMarker("tokenplane")
"""Marks a method as a hook. `@hookimpl(wrapper=True)` makes it wrap the call, as in pluggy."""
_everyone = pluggy.HookspecMarker("tokenplane")
_first = _everyone(firstresult=True)

REQUIRED = ("capabilities", "allocate", "free", "write", "read")
TOGETHER = (
    ("supports", "launch"),
    ("capture_trace", "replay_trace", "release_trace"),
    ("apply_l2_policy", "restore_l2_policy", "l2_state"),
    ("wait_event", "event_done"),
    ("packed_layout", "read_packed", "adopt_packed"),
)
"""A backend implements all of a group or none of it."""
ADDED_IN = {"quantize_matrix": 2, "packed_layout": 2, "read_packed": 2, "adopt_packed": 2}
"""The contract version of each hook that version 1 lacks. An older plugin may have a plain method of that name."""


# The device's life


@_first
def capabilities() -> Capabilities | None:
    """Required. What the device can do. Asked once, when it opens."""


@_first
def measure_peaks() -> Peaks | None:
    """Measure read bandwidth and the multiply-add rate now, for `tokenplane bench`. Default: unknown."""


@_everyone
def device_opened(device: Device) -> None:
    """The device is ready. An extension may keep `device`."""


@_everyone
def close_device() -> None:
    """Give the device back. Core has already released every trace, policy and buffer."""


# Cache allocation


@_first
def allocate(spec: BufferSpec) -> Any:
    """Required. Reserve storage and return any handle but None; it comes back as `buffer.handle`.

    The contents are undefined. A failure must leave nothing allocated.
    """


@_everyone
def buffer_allocated(buffer: Buffer) -> None:
    """For extensions: the handle that `allocate` returned has become `buffer`."""


@_first
def free(buffer: Buffer) -> Any:
    """Required. Release the storage, once queued work no longer needs it. Called once a buffer."""


@_first
def write(buffer: Buffer, data: Array | QuantizedArray, start: int) -> Any:
    """Required. Store `data` in the rows from `start`, in order with the launches.

    `data` is contiguous and has the buffer's dtype and logical row shape. It may be read-only, and the
    caller may change it after the call.
    """


@_first
def read(buffer: Buffer, start: int, stop: int) -> Array | QuantizedArray | None:
    """Required. Wait for queued work, and return a copy of rows `start` to `stop`, as `write` takes them."""


@_first
def copy(source: Buffer, target: Buffer, source_start: int, target_start: int, count: int, stream: int | None) -> Any:
    """Copy `count` rows between buffers of one dtype and row shape. The two ranges never overlap.

    Both have the same `own_format` and `shard_axis`, and no row changes its chip. Core makes any other copy itself.

    With no stream the copy is in order with the launches: return True. On a stream it starts after the
    work queued so far and may overlap later work: return an event. Default, also after None: read, write.
    """


@_first
def wait_event(event: Any) -> Any:
    """Block until the copy that returned `event` is complete."""


@_first
def event_done(event: Any) -> bool | None:
    """Whether the copy that returned `event` is complete, without blocking."""


@_first
def synchronize() -> Any:
    """Block until all queued work is complete. Default: there is none."""


@_first
def memory_info(memory: str) -> MemoryInfo | None:
    """The total and free bytes of one of `Capabilities.memories`.

    Default: core counts the stored bytes of the buffers against `Capabilities.memory_bytes`, or else against an
    assumed 4 GiB, and `Device.reports_memory` is False.
    """


@_first
def quantize_matrix(matrix: Array, format: QuantFormat) -> QuantizedArray | None:
    """Round a matrix faster than `tokenplane.quantize`, which is the default, to exactly the same arrays.

    `matrix` is contiguous, and has one of `FLOAT_DTYPES`. A group whose scale is not finite may get any values.
    """


@_first
def packed_layout(spec: BufferSpec) -> PackedLayout | None:
    """The layout in which a `WEIGHT` or an `EMBEDDING` is stored, if its bytes can be used again. Default: none."""


@_first
def read_packed(buffer: Buffer) -> Array | None:
    """A copy of the bytes of a buffer that has a packed layout, as a flat uint8 array. No work is queued.

    They depend only on what was written: they hold no address, and no leftovers of other buffers.
    """


@_first
def adopt_packed(buffer: Buffer, data: Array) -> Any:
    """Give a buffer that was just allocated the contents that `read_packed` returned, in place of a `write`.

    `data` is read-only, has the layout's size and `PACKED_ALIGNMENT`, and is often a mapped file. The backend may keep
    it as the buffer's storage, since neither is written again. It may be damaged: raise `InvalidInputError` for any
    bytes that would make a kernel leave its buffers.
    """


# Page-table resolution


@_first
def resolve_page_layout(geometry: PageGeometry) -> PageTableLayout | None:
    """The tables' widths for a geometry. Default: `PageTableLayout.resolve`, aligned to 8."""


@_first
def spare_blocks(geometry: PageGeometry, layout: PageTableLayout) -> int | None:
    """How many blocks to allocate past the pool. No sequence ever owns them. Default: 0."""


@_first
def fill_page_table(request: PageTableRequest) -> Array | None:
    """The int32 table for `request.use`. Its padding is the backend's choice: -1, 0 or a spare block.

    Padding is never a stale id. Default: `request.table(-1)` for a table that only writes, where 0 would
    overwrite block 0, and `request.table(0)` for one that attention reads.
    """


# Kernel launch


@_first
def supports(kernel: Kernel) -> bool | None:
    """Whether `launch` can run this very value: its shapes, dtypes and parameters. Default: no.

    Core splits a declined fused kernel, and runs a declined basic one on the fallback backend. An extension
    that answers True takes the kernel, which then runs outside the backend's traces.
    """


@_first
def launch(kernel: Kernel) -> Any:
    """Run or queue a supported kernel. An extension that has run it returns True."""


@_first
def launch_fallback(kernel: Kernel) -> Any:
    """For extensions to wrap: core runs a declined basic kernel on the fallback backend."""


# Trace capture


@_first
def capture_trace(step: Step) -> Any:
    """Record `step`, whose kernels are all supported, without running it, and return any record.

    Nothing that is read from a buffer now may be frozen into the record. A failure must release what it
    took and leave the device usable. Default, also after None or if `step` itself is returned: core keeps
    the step and issues its launches again.
    """


@_first
def replay_trace(record: Any) -> Any:
    """Run or queue the recorded step, over the present contents of its buffers."""


@_first
def release_trace(record: Any) -> Any:
    """Release a record. Called once, and before any buffer of its step is freed."""


# L2 policy


@_first
def apply_l2_policy(policy: L2Policy) -> L2Grant | None:
    """Apply a policy to later launches and captures, and say what was granted. Default: nothing.

    Policies nest, and the innermost wins where two conflict. Granting less, or nothing, is not an error.
    """


@_first
def restore_l2_policy(policy: L2Policy, grant: L2Grant) -> Any:
    """Undo the innermost policy. Core has already released the traces captured under it."""


@_first
def l2_state() -> L2State | None:
    """The fast memory's present state, which `restore_l2_policy` must bring back. Default: there is none."""
