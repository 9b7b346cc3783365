"""Finds the PTX in a cubin. NVRTC keeps the text that it assembled there, when it is asked for line information."""

import ctypes
import struct

from tests.plugins.cuda.emulator.gpu import Refusal, require

_PTX_SECTION = b".nv_debug_ptx_txt"


def ptx_at(address: int) -> str:
    """The driver is given no size, so the ELF file is read where it lies."""
    require(ctypes.string_at(address, 4) == b"\x7fELF", "the image is not a cubin", "INVALID_IMAGE")

    def fields(layout: str, offset: int) -> tuple[int, ...]:
        return struct.unpack(layout, ctypes.string_at(address + offset, struct.calcsize(layout)))

    (table,), (entry_size, count, names_index) = fields("<Q", 0x28), fields("<3H", 0x3A)
    sections = [fields("<I20xQQ", table + index * entry_size) for index in range(count)]
    for name, offset, size in sections:
        if ctypes.string_at(address + sections[names_index][1] + name) == _PTX_SECTION:
            return ctypes.string_at(address + offset, size).replace(b"\0", b"\n").decode()
    raise Refusal("NOT_SUPPORTED", "the cubin holds no PTX: compile it with line information")
