"""Calls to the CUDA driver. Every status is checked here, and becomes an error that names the call."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cuda.bindings import driver as _bindings  # type: ignore[import-not-found, import-untyped, attr-defined, unused-ignore]

import tokenplane as tp

api: Any = _bindings
"""For the driver's types and constants. Its functions go through `call`."""

# After one of these the context can do no more work. For most, cuda.h says that a new context does not help either.
_FATAL = frozenset(
    f"CUDA_ERROR_{name}"
    for name in (
        "ASSERT", "CONTAINED", "CONTEXT_IS_DESTROYED", "DEINITIALIZED", "ECC_UNCORRECTABLE", "EXTERNAL_DEVICE",
        "HARDWARE_STACK_ERROR", "ILLEGAL_ADDRESS", "ILLEGAL_INSTRUCTION", "INVALID_ADDRESS_SPACE", "INVALID_PC",
        "LAUNCH_FAILED", "LAUNCH_TIMEOUT", "MISALIGNED_ADDRESS", "MPS_CLIENT_TERMINATED", "NVLINK_UNCORRECTABLE",
        "TENSOR_MEMORY_LEAK",
    )
)  # fmt: skip


class DriverError(tp.TokenplaneError):
    """The driver refused a call, and the device is still usable. `status` is the name of its answer."""

    def __init__(self, message: str, status: str = "") -> None:
        super().__init__(message)
        self.status = status


def call(name: str, *arguments: Any) -> Any:
    """What the driver's function `name` returns: nothing, one value or a tuple."""
    status, *results = getattr(api, name)(*arguments)
    if status:
        raise error_of(name, status)
    return results[0] if len(results) == 1 else tuple(results)


def error_of(name: str, code: int) -> tp.TokenplaneError:
    status = api.CUresult(code)
    unknown, text = api.cuGetErrorString(status)
    message = f"{name} failed with {status.name}" + ("" if unknown else f": {text.decode()}")
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        return tp.OutOfMemoryError(message)
    if status.name in _FATAL:
        return tp.DeviceLostError(f"{message}. CUDA can do no more work in this process: restart the process")
    return DriverError(message, status.name)


def releaser(name: str, *arguments: Any) -> Callable[[], None]:
    """A call that gives something back. On a lost device that went with the context."""

    def release() -> None:
        with suppress(tp.DeviceLostError):
            call(name, *arguments)

    return release


class Context:
    """A device's primary context, which is current only inside `with`. So any thread may use it, and a library that
    shares the thread finds its own context as it left it."""

    def __init__(self, index: int) -> None:
        self._device = call("cuDeviceGet", index)
        self.handle = call("cuDevicePrimaryCtxRetain", self._device)

    def __enter__(self) -> None:
        (status,) = api.cuCtxPushCurrent(self.handle)  # Not through `call`: every hook of every step comes here.
        if status:
            raise error_of("cuCtxPushCurrent", status)

    def __exit__(self, *_: object) -> None:
        status, _ = api.cuCtxPopCurrent()
        if status and not isinstance(error := error_of("cuCtxPopCurrent", status), tp.DeviceLostError):
            raise error

    def release(self) -> None:
        releaser("cuDevicePrimaryCtxRelease", self._device)()
