"""The driver's calls about the card, its primary context and the L2 set-aside."""

import ctypes
import threading

from tests.plugins.cuda.emulator.entry_points import entry
from tests.plugins.cuda.emulator.gpu import Gpu, require
from tests.plugins.cuda.emulator.memory import Memory
from tokenplane_cuda.driver import api

_CONTEXT = 0xC0
_SET_ASIDE_STEP = 1 << 16  # A real driver rounds too, so a caller must read the set-aside back.


@entry("u", needs="nothing")
def cuInit(gpu: Gpu | None, flags: int) -> None:
    require(gpu, "no card is plugged in", "NO_DEVICE")
    assert gpu is not None
    gpu.initialized = True


@entry("I", needs="nothing")
def cuDriverGetVersion(gpu: Gpu | None) -> int:
    return (gpu or Gpu()).driver_version


@entry("I", needs="init")
def cuDeviceGetCount(gpu: Gpu) -> int:
    return 1


@entry("Ii", needs="init")
def cuDeviceGet(gpu: Gpu, index: int) -> int:
    require(index == 0, f"there is no device {index}", "INVALID_DEVICE")
    return 0


@entry("qii", needs="init")
def cuDeviceGetName(gpu: Gpu, target: int, size: int, device: int) -> None:
    name = b"PTX emulator"[: size - 1] + b"\0"
    ctypes.memmove(target, name, len(name))


@entry("Iii", needs="init")
def cuDeviceGetAttribute(gpu: Gpu, attribute: int, device: int) -> int:
    return {
        "COMPUTE_CAPABILITY_MAJOR": gpu.capability // 10,
        "COMPUTE_CAPABILITY_MINOR": gpu.capability % 10,
        "MULTIPROCESSOR_COUNT": gpu.multiprocessors,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": gpu.shared_bytes,
        "L2_CACHE_SIZE": gpu.l2_bytes,
        "MAX_PERSISTING_L2_CACHE_SIZE": gpu.persisting_bytes,
        "MAX_ACCESS_POLICY_WINDOW_SIZE": gpu.window_bytes,
    }[api.CUdevice_attribute(attribute).name.removeprefix("CU_DEVICE_ATTRIBUTE_")]


@entry("Qi", needs="init")
def cuDevicePrimaryCtxRetain(gpu: Gpu, device: int) -> int:
    gpu.repeat_fault()
    gpu.retained += 1
    return _CONTEXT


@entry("i", needs="init")
def cuDevicePrimaryCtxRelease(gpu: Gpu, device: int) -> None:
    require(gpu.retained, "the context is not retained", "INVALID_CONTEXT")
    gpu.retained -= 1
    if not gpu.retained:
        for memory in gpu.every(Memory):
            memory.release()
        gpu.leaked, gpu.objects = list(gpu.objects.values()), {}


@entry("q", needs="init")
def cuCtxPushCurrent(gpu: Gpu, context: int) -> None:
    require(context == _CONTEXT and gpu.retained, "the context is not retained", "INVALID_CONTEXT")
    gpu.depths[threading.get_ident()] += 1


@entry("Q", needs="init")
def cuCtxPopCurrent(gpu: Gpu) -> int:
    require(gpu.depths[threading.get_ident()], "no context is current", "INVALID_CONTEXT")
    gpu.depths[threading.get_ident()] -= 1
    return _CONTEXT


@entry("I")
def cuCtxGetDevice(gpu: Gpu) -> int:
    return 0


@entry("Qi")
def cuCtxGetLimit(gpu: Gpu, limit: int) -> int:
    require(limit == api.CUlimit.CU_LIMIT_PERSISTING_L2_CACHE_SIZE, "it is not emulated", "UNSUPPORTED_LIMIT")
    return gpu.set_aside


# Whether these two are legal during a capture is not documented, so they are taken to be illegal.


@entry("iq", capturable=False)
def cuCtxSetLimit(gpu: Gpu, limit: int, size: int) -> None:
    cuCtxGetLimit(gpu, limit)
    require(gpu.persisting_bytes, "there is no set-aside under MIG", "UNSUPPORTED_LIMIT")
    require(size <= gpu.persisting_bytes, "the set-aside is past MAX_PERSISTING_L2_CACHE_SIZE")
    if not gpu.under_mps:
        gpu.set_aside = min(size + -size % _SET_ASIDE_STEP, gpu.persisting_bytes)


@entry("", capturable=False)
def cuCtxResetPersistingL2Cache(gpu: Gpu) -> None:
    """It takes effect at once, so lines that queued kernels touch later will persist."""
    gpu.persisting_lines = False
