"""Claims one chip, or a row of chips that are joined by their Ethernet links."""

from contextlib import ExitStack
from typing import Any

from tokenplane import PluginError, UnsupportedError
from tokenplane_ttnn.sdk import translated, ttnn

_SEMAPHORE_BYTES = 32 << 10
"""Of each core's L1. A compiled collective keeps its semaphores for good, and here they do not fragment the rest."""
_EVERY_CHIP = -1

_claimed: set[int] = set()


def open_chips(index: int, count: int, trace_region_bytes: int, closing: ExitStack) -> Any:
    """Open the `index`-th group of `count` chips as one ttnn device. `closing` gives it back."""
    claim = index if count == 1 else _EVERY_CHIP
    if claim in _claimed:
        raise PluginError(f"ttnn:{index} is already open in this process: close it first")
    if _claimed and _EVERY_CHIP in (claim, *_claimed):
        raise PluginError("a ttnn device is already open in this process, and a mesh needs every chip: close it first")
    with translated(f"opening device {index}"):
        if count == 1:
            device = ttnn.open_device(device_id=index, trace_region_size=trace_region_bytes)
            closing.callback(ttnn.close_device, device)
        else:
            device = _open_mesh(index, count, trace_region_bytes, closing)
            _fence_semaphores(device, closing)
    _claimed.add(claim)
    closing.callback(_claimed.discard, claim)
    return device


def _open_mesh(index: int, count: int, trace_region_bytes: int, closing: ExitStack) -> Any:
    """The links only come up with all of a machine's chips open, so a smaller mesh is a part of the whole one."""
    total, first = ttnn.GetNumAvailableDevices(), index * count
    if count > total:
        raise UnsupportedError(f"tensor_parallel_size {count} is not supported by ttnn here: use {total} or less")
    if first + count > total:
        raise UnsupportedError(f"ttnn:{index} would be chips {first} to {first + count - 1}, and there are {total}")
    ttnn.set_fabric_config(ttnn.FabricConfig.FABRIC_1D)
    closing.callback(ttnn.set_fabric_config, ttnn.FabricConfig.DISABLED)
    whole = ttnn.open_mesh_device(
        ttnn.MeshShape(1, total), trace_region_size=trace_region_bytes, l1_small_size=_SEMAPHORE_BYTES
    )
    closing.callback(ttnn.close_mesh_device, whole)
    if count == total:
        return whole
    mesh = whole.create_submesh(ttnn.MeshShape(1, count), ttnn.MeshCoordinate(0, first))
    closing.callback(ttnn.close_mesh_device, mesh)
    return mesh


def _fence_semaphores(mesh: Any, closing: ExitStack) -> None:
    """Keep a tiny tensor in L1, just below the semaphores, until the mesh closes.

    ttnn fits an op's own buffers under the lowest tensor in L1. With none there it lets them reach the top, where they
    would overwrite the semaphores, and a later collective would hang.
    """
    shape, layout = ttnn.Shape((1, 16)), ttnn.ROW_MAJOR_LAYOUT
    held = [ttnn.allocate_tensor_on_device(shape, ttnn.bfloat16, layout, mesh, ttnn.L1_MEMORY_CONFIG)]
    closing.callback(held.clear)
