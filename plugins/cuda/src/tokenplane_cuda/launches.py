"""Loads kernels, checks their arguments against their signatures, and launches them."""

import ctypes
from contextlib import ExitStack
from typing import Any, NamedTuple

import attrs
import numpy as np

import tokenplane as tp
from tokenplane_cuda.compiler import Unit, compile_unit, fingerprint
from tokenplane_cuda.disk_cache import DiskCache
from tokenplane_cuda.driver import DriverError, api, call, releaser

_MAX_GRID = (2**31 - 1, 65_535, 65_535)


@attrs.frozen(kw_only=True)
class Call:
    """One launch, as plain data. Each argument is the bytes of one of the kernel's parameters."""

    unit: Unit
    function: str
    grid: tuple[int, ...]
    threads: int
    arguments: tuple[bytes, ...]
    shared_bytes: int = 0

    def __attrs_post_init__(self) -> None:
        if any(size > most for size, most in zip(self.grid, _MAX_GRID, strict=False)):
            raise tp.UnsupportedError(f"{self.function} would need a grid of {self.grid}, past {_MAX_GRID}")


class Window(NamedTuple):
    """Addresses whose lines should persist in L2."""

    address: int
    nbytes: int
    hit_ratio: float


@attrs.define
class Function:
    handle: Any
    parameter_sizes: list[int]
    shared_bytes: int = 0
    """The dynamic shared memory that it has been allowed."""


class Library:
    """The kernels that one context has loaded. Each is compiled, or read from the cache, when it is first needed."""

    def __init__(self, target: int, cache: DiskCache, resources: ExitStack) -> None:
        self._target = target
        self._cache = cache
        self._resources = resources
        self._modules: dict[Unit, Any] = {}
        self._functions: dict[tuple[Unit, str], Function] = {}

    def function_for(self, planned: Call) -> Function:
        key = planned.unit, planned.function
        if key not in self._functions:
            if planned.unit not in self._modules:
                self._modules[planned.unit] = module = self._load(planned.unit)
                self._resources.callback(releaser("cuModuleUnload", module))
            handle = call("cuModuleGetFunction", self._modules[planned.unit], planned.function.encode())
            self._functions[key] = Function(handle, _parameter_sizes(handle))
        function = self._functions[key]
        # The driver takes arguments on trust, and reads as many bytes as the kernel declares.
        if (sizes := [len(argument) for argument in planned.arguments]) != function.parameter_sizes:
            raise tp.PluginError(f"{planned.function} takes arguments of {function.parameter_sizes} bytes, not {sizes}")
        if planned.shared_bytes > function.shared_bytes:
            limit = api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            call("cuFuncSetAttribute", function.handle, limit, planned.shared_bytes)
            function.shared_bytes = planned.shared_bytes
        return function

    def _load(self, unit: Unit) -> Any:
        key = fingerprint(unit, self._target)
        if cubin := self._cache.get(key):
            try:
                return call("cuModuleLoadData", cubin)
            except DriverError:
                pass  # The file is whole, but not one that this driver takes.
        cubin = compile_unit(unit, self._target).cubin
        self._cache.put(key, cubin)
        return call("cuModuleLoadData", cubin)


class Launch:
    """A call that is ready for the driver. Making it may load code, and running it allocates nothing."""

    def __init__(self, library: Library, planned: Call, stream: Any, *, window: Window | None, overlap: bool) -> None:
        self._function = library.function_for(planned).handle
        self._values = [_aligned_copy(argument) for argument in planned.arguments]
        self._pointers = (ctypes.c_void_p * len(self._values))(*(value.ctypes.data for value in self._values))
        self._config = config = api.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*planned.grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = planned.threads, 1, 1
        config.sharedMemBytes, config.hStream = planned.shared_bytes, stream
        # The window goes on each launch, so it does not matter whether a captured node inherits its stream's.
        attributes = ([_window_attribute(window)] if window else []) + ([_overlap_attribute()] if overlap else [])
        config.attrs, config.numAttrs = attributes, len(attributes)

    def run(self) -> None:
        call("cuLaunchKernelEx", self._config, self._function, ctypes.addressof(self._pointers), 0)


def aligned_bytes(size: int) -> tp.Array:
    """Zeros at a multiple of 128, as a tensor map needs."""
    room = np.zeros(size + 127, np.uint8)
    return room[-room.ctypes.data % 128 :][:size]


def _aligned_copy(data: bytes) -> tp.Array:
    copy = aligned_bytes(len(data))
    copy.data[:] = data
    return copy


def _parameter_sizes(function: Any) -> list[int]:
    sizes: list[int] = []
    while True:
        try:
            sizes.append(call("cuFuncGetParamInfo", function, len(sizes))[1])
        except DriverError as error:
            if error.status != "CUDA_ERROR_INVALID_VALUE":  # The answer past the last parameter.
                raise
            return sizes


def _window_attribute(window: Window) -> Any:
    attribute = api.CUlaunchAttribute()
    attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW
    fill_window(attribute.value.accessPolicyWindow, window)
    return attribute


def fill_window(target: Any, window: Window) -> None:
    """Set a `CUaccessPolicyWindow` so that hits persist and misses stream."""
    target.base_ptr, target.num_bytes, target.hitRatio = window
    target.hitProp = api.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING
    target.missProp = api.CUaccessProperty.CU_ACCESS_PROPERTY_STREAMING


def _overlap_attribute() -> Any:
    attribute = api.CUlaunchAttribute()
    attribute.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute
