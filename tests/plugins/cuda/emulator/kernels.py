"""The driver's calls that load and launch kernels."""

import ctypes

import attrs

from tests.plugins.cuda.emulator import cubins, ptx
from tests.plugins.cuda.emulator.entry_points import entry
from tests.plugins.cuda.emulator.gpu import Gpu, Refusal, require
from tests.plugins.cuda.emulator.memory import memory_at
from tests.plugins.cuda.emulator.streams import Graph, stream_of
from tokenplane_cuda.driver import api

_SHARED_WITHOUT_OPT_IN = 48 << 10
# The bindings' view of a CUlaunchConfig shows no attributes but those that were set through it.
_ATTRIBUTES_OFFSET, _ATTRIBUTE_BYTES = 40, 72
_MAX_GRID = (2**31 - 1, 65_535, 65_535)


@attrs.define
class Function:
    kernel: ptx.Kernel
    allowed_shared_bytes: int
    loaded: bool = True


@attrs.define
class Module:
    functions: dict[str, int]


@attrs.frozen
class Window:
    address: int
    size: int
    hit_ratio: float
    persists: bool
    misses_stream: bool


@attrs.frozen(kw_only=True)
class Launch:
    """Its arguments were copied when it was submitted."""

    gpu: Gpu = attrs.field(repr=False)
    function: Function
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int
    arguments: bytes = attrs.field(repr=False)
    window: Window | None
    overlaps: bool

    @property
    def name(self) -> str:
        return self.function.kernel.name

    def __call__(self) -> None:
        require(self.function.loaded, f"{self.name} was unloaded under queued work", "LAUNCH_FAILED")
        self.gpu.kernels_run.append(self)
        self.gpu.persisting_lines |= bool(self.window and self.window.persists and self.gpu.set_aside)
        self.function.kernel.run(
            self.grid,
            self.threads,
            self.shared_bytes,
            self.arguments,
            overlaps=self.overlaps,
            last_blocks=self.gpu.last_blocks,
        )


@entry("Qq", capturable=False)
def cuModuleLoadData(gpu: Gpu, image: int) -> int:
    text = cubins.ptx_at(image)
    target = ptx.target_of(text)
    if target.endswith("a"):  # It has the features of that one architecture.
        fits = int(target[:-1]) == gpu.capability
    else:
        fits = int(target) // 10 == gpu.capability // 10 and int(target) <= gpu.capability
    require(fits, f"a cubin for sm_{target} does not run on sm_{gpu.capability}", "NO_BINARY_FOR_GPU")
    functions = {
        name: gpu.add(Function(kernel, _SHARED_WITHOUT_OPT_IN - kernel.static_shared_bytes))
        for name, kernel in ptx.kernels_of(text).items()
    }
    return gpu.add(Module(functions))


@entry("q", capturable=False)
def cuModuleUnload(gpu: Gpu, handle: int) -> None:
    for function in gpu.remove(handle, Module).functions.values():
        gpu.remove(function, Function).loaded = False


@entry("Qqs")
def cuModuleGetFunction(gpu: Gpu, handle: int, name: bytes) -> int:
    functions = gpu.get(handle, Module).functions
    require(name.decode() in functions, f"the module has no kernel {name.decode()}", "NOT_FOUND")
    return functions[name.decode()]


@entry("qqQQ")
def cuFuncGetParamInfo(gpu: Gpu, handle: int, index: int) -> tuple[int, int]:
    parameters = gpu.get(handle, Function).kernel.parameters
    require(index < len(parameters), f"there is no parameter {index}")
    return parameters[index]


@entry("qii")
def cuFuncSetAttribute(gpu: Gpu, handle: int, attribute: int, size: int) -> None:
    function, emulated = (
        gpu.get(handle, Function),
        api.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
    )
    require(attribute == emulated, "the attribute is not emulated", "NOT_SUPPORTED")
    require(0 <= size <= gpu.shared_bytes - function.kernel.static_shared_bytes, "the card has less shared memory")
    function.allowed_shared_bytes = size


@entry("qqqq")
def cuLaunchKernelEx(gpu: Gpu, config_address: int, handle: int, pointers: int, extra: int) -> None:
    config, function = api.CUlaunchConfig(_ptr=config_address), gpu.get(handle, Function)
    kernel, threads, grid = function.kernel, config.blockDimX, (config.gridDimX, config.gridDimY, config.gridDimZ)
    require(all(1 <= size <= most for size, most in zip(grid, _MAX_GRID, strict=True)), f"the grid {grid} is invalid")
    require(1 <= threads <= kernel.max_threads, f"{kernel.name} takes 1 to {kernel.max_threads} threads")
    emulated = threads % 32 == 0 and config.blockDimY == config.blockDimZ == 1 and not extra
    require(emulated, "only one row of whole warps, with kernelParams, is emulated", "NOT_SUPPORTED")
    require(config.sharedMemBytes <= function.allowed_shared_bytes, "it needs an opt-in for that much shared memory")
    arguments = b""
    for index, (offset, size) in enumerate(kernel.parameters):
        value = ctypes.c_uint64.from_address(pointers + 8 * index).value
        arguments = arguments.ljust(offset, b"\xff") + ctypes.string_at(value, size)
    window, overlaps = None, False
    attributes = ctypes.c_uint64.from_address(config_address + _ATTRIBUTES_OFFSET).value
    for index in range(config.numAttrs):
        attribute = api.CUlaunchAttribute(_ptr=attributes + index * _ATTRIBUTE_BYTES)
        if attribute.id == api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW:
            window = _checked_window(gpu, attribute.value.accessPolicyWindow)
        elif attribute.id == api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
            require(gpu.capability >= 90, "overlapping launches need compute capability 9.0", "NOT_SUPPORTED")
            overlaps = bool(attribute.value.programmaticStreamSerializationAllowed)
        else:
            raise Refusal("NOT_SUPPORTED", f"{attribute.id} is not emulated")
    stream_of(gpu, int(config.hStream)).submit(
        Launch(
            gpu=gpu,
            function=function,
            grid=grid,
            threads=threads,
            shared_bytes=config.sharedMemBytes,
            arguments=arguments,
            window=window,
            overlaps=overlaps,
        )
    )


@entry("qiq")
def cuGraphKernelNodeGetAttribute(gpu: Gpu, node: int, attribute: int, target: int) -> None:
    launch = gpu.get(node % 2**32, Graph).nodes[node >> 32]
    assert isinstance(launch, Launch)
    require(
        attribute == api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_ACCESS_POLICY_WINDOW, "not emulated", "NOT_SUPPORTED"
    )
    found, window = api.CUaccessPolicyWindow(_ptr=target), launch.window or Window(0, 0, 0, False, False)
    found.base_ptr, found.num_bytes, found.hitRatio = window.address, window.size, window.hit_ratio


def _checked_window(gpu: Gpu, given: "api.CUaccessPolicyWindow") -> Window:
    persisting, streaming = (
        api.CUaccessProperty.CU_ACCESS_PROPERTY_PERSISTING,
        api.CUaccessProperty.CU_ACCESS_PROPERTY_STREAMING,
    )
    require(given.num_bytes <= gpu.window_bytes, "the window is past MAX_ACCESS_POLICY_WINDOW_SIZE")
    require(0 <= given.hitRatio <= 1, "the hit ratio is not from 0 to 1")
    require(given.missProp != persisting, "misses cannot persist")
    if given.num_bytes:
        memory_at(gpu, given.base_ptr, given.num_bytes)
    return Window(
        given.base_ptr, given.num_bytes, given.hitRatio, given.hitProp == persisting, given.missProp == streaming
    )
