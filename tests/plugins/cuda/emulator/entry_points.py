"""Makes Python functions into the driver's C functions, and applies the rules that hold for all of them."""

import ctypes
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

from tests.plugins.cuda.emulator import library
from tests.plugins.cuda.emulator.gpu import Gpu, Refusal, require
from tokenplane_cuda.driver import api

Function = TypeVar("Function", bound=Callable[..., Any])

_INPUTS = {"i": ctypes.c_int32, "u": ctypes.c_uint32, "q": ctypes.c_uint64, "s": ctypes.c_char_p}
_OUTPUTS: dict[str, Any] = {"I": ctypes.c_int32, "Q": ctypes.c_uint64, "F": ctypes.c_float}

_functions: dict[str, Any] = {}
_lock = threading.RLock()
_gpu: Gpu | None = None
_reasons: dict[int, Any] = {}  # The last for each status, which cuGetErrorString gives.


def plug_in(gpu: Gpu | None) -> None:
    """Make `gpu` the only card, as if the process had just started. With None, the driver finds no device."""
    global _gpu
    library.load().set_function_finder(_FINDER)
    _gpu = gpu


def entry(signature: str, *, needs: str = "context", capturable: bool = True) -> Callable[[Function], Function]:
    """Export a function under its own name. It takes the `Gpu` and the inputs, and returns the outputs.

    `signature` has a letter for each C parameter: i, u, q and s for an int, an unsigned, a 64-bit integer or pointer,
    and a string; I, Q and F for a pointer to an output. `needs` is "nothing", "init" or "context".
    """

    def export(function: Function) -> Function:
        name = function.__name__

        def callback(*arguments: Any) -> int:
            inputs = [value for letter, value in zip(signature, arguments, strict=True) if letter in _INPUTS]
            outputs = [pair for pair in zip(signature, arguments, strict=True) if pair[0] in _OUTPUTS]
            try:
                with _lock:
                    results = function(_admit(name, needs, capturable), *inputs)
                for index, (letter, address) in enumerate(outputs):
                    if address:
                        _OUTPUTS[letter].from_address(address).value = results[index] if len(outputs) > 1 else results
            except Refusal as refusal:
                return _fail(refusal.status, str(refusal))
            except BaseException:  # ctypes would swallow it.
                return _fail("UNKNOWN", traceback.format_exc())
            return 0

        parameters = [_INPUTS.get(letter, ctypes.c_uint64) for letter in signature]
        _functions[name] = ctypes.CFUNCTYPE(ctypes.c_int, *parameters)(callback)
        return function

    return export


def _admit(name: str, needs: str, capturable: bool) -> Gpu | None:
    gpu = _gpu
    if gpu is None:
        require(needs == "nothing", "no card is plugged in", "NO_DEVICE")
        return None
    gpu.calls.append(name)
    if gpu.failures.get(name) and (status := gpu.failures[name].pop(0)):
        raise Refusal(status, "the test planted this failure")
    require(needs == "nothing" or gpu.initialized, "cuInit has not been called", "NOT_INITIALIZED")
    if needs == "context":
        require(gpu.retained and gpu.depths[threading.get_ident()], "no context is current", "INVALID_CONTEXT")
        gpu.repeat_fault()
    if not capturable:
        gpu.forbid_during_capture(name)
    return gpu


def _fail(status: str, reason: str) -> int:
    code = int(getattr(api.CUresult, f"CUDA_ERROR_{status}"))
    _reasons[code] = ctypes.create_string_buffer(reason.encode())
    return code


def _find_function(name: bytes) -> int | None:
    function = library.load().cuGetProcAddress_v2 if name == b"cuGetProcAddress" else _functions.get(name.decode())
    return ctypes.cast(function, ctypes.c_void_p).value if function else None


_FINDER = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(_find_function)


@entry("iQ", needs="nothing")
def cuGetErrorString(gpu: Gpu | None, code: int) -> int:
    require(code in _reasons, "no call has failed so")
    return ctypes.addressof(_reasons[code])
