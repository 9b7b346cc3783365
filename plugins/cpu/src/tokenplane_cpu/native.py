"""Loads the kernel library for an instruction set, and declares its C interface."""

import ctypes
import functools
import sys
from ctypes import POINTER, c_char_p, c_float, c_int32, c_void_p
from pathlib import Path
from typing import Any

from tokenplane import OutOfMemoryError, PluginError

ISAS = ("avx512_vnni", "avx512", "avx2_vnni", "avx2", "neon_i8mm", "neon_dotprod", "neon", "portable")
"""The fastest first."""
DTYPE_CODES = {"float32": 0, "float16": 1, "bfloat16": 2}
KV_DTYPE_CODES = DTYPE_CODES | {"int8": 3}
TILE_POSITIONS = 16


def _fields(pointers: str, integers: str) -> list[tuple[str, Any]]:
    return [(name, c_void_p) for name in pointers.split()] + [(name, c_int32) for name in integers.split()]


class Rows(ctypes.Structure):
    _fields_ = _fields("live", "capacity")


class Format(ctypes.Structure):
    _fields_ = [
        *_fields("", "bits group_size block_size scale_dtype has_zeros has_offsets factor_bits"),
        *_fields("", "has_codebook is_float8 column_orders"),
        ("codebook", ctypes.c_int8 * 16),
    ]


class Matrix(ctypes.Structure):
    _fields_ = [*_fields("data", "outputs inputs dtype"), ("format", Format)]


class QuantizedArrays(ctypes.Structure):
    _fields_ = _fields("values scales offsets zeros scale_factors offset_factors", "")


class Projection(ctypes.Structure):
    _fields_ = [("weight", Matrix), *_fields("bias out", "")]


class Routing(ctypes.Structure):
    _fields_ = _fields("logits choice_bias scales", "experts top_k groups top_groups sigmoid normalize")


class Mixture(ctypes.Structure):
    _fields_ = [
        ("routing", Routing),
        *((name, Projection) for name in ("gate", "up", "down")),
        *_fields("", "function first_expert"),
        *((name, c_float) for name in ("limit", "alpha")),
    ]


class Cache(ctypes.Structure):
    _fields_ = _fields("keys values", "dtype blocks kv_heads block_size head_size")


class Batch(ctypes.Structure):
    _fields_ = _fields("positions starts table", "rows sequences width")


class PackedSequences(ctypes.Structure):
    _fields_ = [
        *_fields("queries keys values starts out", "sequences heads kv_heads head_size causal"),
        ("scale", c_float),
    ]


class RotaryTables(ctypes.Structure):
    _fields_ = _fields("cos sin", "head_size half")


class Rotation(ctypes.Structure):
    _fields_ = [("tables", RotaryTables), ("rows", Rows), *_fields("queries", "query_heads")]


class StateBatch(ctypes.Structure):
    _fields_ = _fields("positions starts slots", "sequences")


class AdapterPages(ctypes.Structure):
    _fields_ = _fields("slots ranks scales", "dtype modules slot_width block_slots last_block_slots")


class Sampling(ctypes.Structure):
    _fields_ = _fields(
        "x settings top_k keys counters counts count_rows recent biases bias_rows masks mask_rows out",
        "width recent_width",
    )


_Observer = ctypes.CFUNCTYPE(None, c_int32)
_TYPES: dict[str, Any] = {
    "i": c_int32, "f": c_float, "p": c_void_p, "R": Rows, "A": POINTER(AdapterPages), "S": POINTER(StateBatch),
    "M": POINTER(Matrix), "J": POINTER(Projection), "C": POINTER(Cache), "B": POINTER(Batch), "X": POINTER(Mixture),
    "Q": POINTER(QuantizedArrays), "D": POINTER(Sampling), "T": POINTER(RotaryTables), "O": POINTER(Rotation),
    "P": POINTER(PackedSequences),
}  # fmt: skip
# Each function's arguments, a letter each.
_SIGNATURES = {
    "pool_new": "ip", "pool_free": "p", "program_new": "pp", "program_free": "p", "program_run": "p",
    "program_observe": "pip",
    "matrix_bytes": "Mp", "add_pack": "pMiip", "add_unpack": "pMiip", "add_embedding": "pRMpp",
    "add_pack_quantized": "pMQ", "add_unpack_quantized": "pMQ", "add_quantize": "pMQ", "matrix_layout": "Mppp",
    "add_linear": "pRpJi", "add_sum": "pRippp", "add_product": "pRippp", "add_activation": "pRiippp",
    "add_norm": "pRiifppppp", "add_gather": "pRippp", "add_rope": "pRiTppp", "add_argmax": "pRipp",
    "add_top_k": "pRiipppp", "add_kv_write": "pCBippO", "add_attention": "pCBiiffppppi",
    "add_kv_move": "pRCpp", "add_lora": "pRApiiipppp", "add_causal_conv": "pSiippppp",
    "add_gated_delta": "pSiiiippppppp", "add_selective_scan": "pSiiiiffppppppp",
    "add_head_linear": "pRpJi", "add_experts": "pRXpp", "add_packed_attention": "pP", "add_layer_norm": "pRifpppp",
    "add_sample": "pRD", "add_log_probabilities": "pRiippppp", "add_scatter": "piiiiippp",
    "add_read_probe": "piiiipp", "add_arithmetic_probe": "piipp",
}  # fmt: skip


def usable_isas() -> list[str]:
    """The instruction sets that were built and that this processor runs, the fastest first."""
    can_run = _open("portable").tp_can_run
    return [isa for isa in ISAS if _path(isa) and can_run(c_char_p(isa.encode()))]


@functools.cache
def load(isa: str) -> ctypes.CDLL:
    """The library. Each call into it releases the GIL."""
    library = _open(isa)
    for name, letters in _SIGNATURES.items():
        function = getattr(library, f"tp_{name}")
        function.argtypes = [_TYPES[letter] for letter in letters]
        function.restype = _check
    library.tp_program_run.restype = ctypes.c_int  # Every step calls it, so `Program.run` checks its status itself.
    return library


class Pool:
    """The native threads of one device."""

    def __init__(self, isa: str, threads: int) -> None:
        self.library = load(isa)
        self.threads = threads
        self.handle = c_void_p()
        self.library.tp_pool_new(threads, ctypes.byref(self.handle))

    def close(self) -> None:
        self.library.tp_pool_free(self.handle)
        self.handle = c_void_p()


class Program:
    """Kernels that run in order, in one call. It holds addresses, so their buffers must outlive it."""

    def __init__(self, pool: Pool) -> None:
        self._library = pool.library
        self._handle = c_void_p()
        self._kernels: list[str] = []  # Each is one native operation.
        self._library.tp_program_new(pool.handle, ctypes.byref(self._handle))

    def add(self, kernel: str, *arguments: Any) -> None:
        getattr(self._library, f"tp_add_{kernel}")(self._handle, *arguments)
        self._kernels.append(kernel)

    def run(self) -> None:
        if status := self._library.tp_program_run(self._handle):
            _check(status)

    def run_and_count(self) -> list[tuple[str, list[int]]]:
        """Run it, and return each kernel's name with the number of tasks in each of its phases."""
        counts = []
        for index, kernel in enumerate(self._kernels):
            tasks: list[int] = []
            self._library.tp_program_observe(self._handle, index, _Observer(tasks.append))
            counts.append((kernel, tasks))
        return counts

    def close(self) -> None:
        self._library.tp_program_free(self._handle)
        self._handle = c_void_p()


@functools.cache
def _open(isa: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(_path(isa) or f"kernels_{isa}.so"))
    except OSError as error:
        raise PluginError(f"its {isa} kernels do not load ({error}): reinstall tokenplane-cpu") from error


def _path(isa: str) -> Path | None:
    # An editable install keeps the built libraries in a second folder of the package.
    paths = (Path(folder) / f"kernels_{isa}.so" for folder in sys.modules["tokenplane_cpu"].__path__)
    return next((path for path in paths if path.exists()), None)


def _check(status: int) -> None:
    if status:
        raise OutOfMemoryError("cpu could not get the memory or the threads that its kernels need")
