"""Points ttnn at tt-metal's mock device, which does all of an op's host work, and runs no kernel.

Opening it still compiles firmware and kernels. So ttnn gets a runtime folder whose compiler always writes the
same empty RISC-V program. Tenstorrent does not support that, which is one reason why ttnn's version is pinned.
"""

import importlib.util
import os
import struct
import tempfile
import zlib
from pathlib import Path

from tests.plugins.ttnn.shadow.boards import MACHINES, cluster_descriptor

BUILD = Path(__file__).parents[4] / "build/ttnn-mock"
WORMHOLE_CORES = Path("tt_metal/core_descriptors/wormhole_b0_80_arch.yaml")

COMPILER = """#!/bin/sh
previous=
for argument; do
  case $previous in -o) output=$argument ;; -MF) dependencies=$argument ;; esac
  previous=$argument
done
[ -n "$output" ] || exec echo "not a compiler"
cp "${0%/*}/empty.elf" "$output"
if [ -n "$dependencies" ]; then echo "$output:" >"$dependencies"; fi
"""


def select(chip):
    """Call it before ttnn is imported."""
    package = Path(importlib.util.find_spec("ttnn").origin).parent
    if chip not in MACHINES:
        raise ValueError(f"there is no mock of {chip!r}: set TTNN_CHIP to one of {', '.join(MACHINES)}")
    cluster = cluster_descriptor(MACHINES[chip])
    root = BUILD / f"{chip}-{zlib.crc32(bytes(package) + cluster.encode() + Path(__file__).read_bytes()):08x}"
    if not root.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILD) as draft:
            _make_runtime(Path(draft) / "root", package, cluster)
            try:
                (Path(draft) / "root").rename(root)
            except OSError:
                if not root.exists():  # Else another process was quicker.
                    raise
    os.environ |= {
        "TT_METAL_RUNTIME_ROOT": str(root),
        "TT_METAL_MOCK_CLUSTER_DESC_PATH": str(root / "cluster.yaml"),
        "TT_METAL_CACHE": str(root / "kernels"),
        "TT_METAL_LOGS_PATH": str(root),
        "TT_METAL_INSPECTOR": "0",
        "TT_METAL_INSPECTOR_RPC": "0",
        "TT_METAL_DISABLE_BACKTRACE": "1",
        "TT_METAL_TRACE_ALLOC_TRACKING": "1",
        "TT_LOGGER_LEVEL": "error",
        "LOGURU_LEVEL": "INFO",
    }


def _make_runtime(root, package, cluster):
    binaries = root / "runtime/sfpi/compiler/bin"
    binaries.mkdir(parents=True)
    for shipped in ("runtime/hw", "ttnn"):
        (root / shipped).symlink_to(package / shipped)
    _link_all_but(root / "tt_metal", package / "tt_metal", "core_descriptors")
    _link_all_but(root / WORMHOLE_CORES.parent, package / WORMHOLE_CORES.parent, WORMHOLE_CORES.name)
    (root / WORMHOLE_CORES).write_text(_with_whole_n300_grid((package / WORMHOLE_CORES).read_text()))
    (binaries / "empty.elf").write_bytes(_empty_program())
    compiler = binaries / "riscv-tt-elf-g++"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    (root / "cluster.yaml").write_text(cluster)


def _link_all_but(folder, shipped, left_out):
    folder.mkdir()
    for entry in shipped.iterdir():
        if entry.name != left_out:
            (folder / entry.name).symlink_to(entry)


def _with_whole_n300_grid(descriptor):
    """An n300 dispatches from its Ethernet cores, which leaves all 8 by 8 cores to the ops.

    On the mock alone, ttnn checks programs against the 8 by 7 that dispatch from workers would leave. This widens that.
    """
    others, n300, grids = descriptor.partition("\nnebula_x2:")
    return others + n300 + grids.replace("end: [7, 6]", "end: [7, 7]", 1)


def _empty_program():
    """An ELF32 executable of four `ret`s. The loader also wants relocations and symbols, though both may be empty."""
    header, segment, section = (struct.Struct(f"<{fields}") for fields in ("16s2H5I6H", "8I", "10I"))
    address, code = 0x8000, (0x00008067).to_bytes(4, "little") * 4
    names = b"\0.text\0.symtab\0.strtab\0.rela.text\0"
    sections = [  # Name, type, flags, address, link, info, entry size, contents.
        (b".text", 1, 0b110, address, 0, 0, 0, code),
        (b".symtab", 2, 0, 0, 3, 1, 16, bytes(16)),
        (b".strtab", 3, 0, 0, 0, 0, 0, names.ljust(48, b"\0")),
        (b".rela.text", 4, 0x40, 0, 2, 1, 12, b""),
    ]
    start = 128
    contents, table = b"", bytes(section.size)
    for name, kind, flags, at, link, info, entry_size, data in sections:
        place = (names.index(b"\0" + name) + 1, kind, flags, at, start + len(contents), len(data))
        table += section.pack(*place, link, info, 4, entry_size)
        contents += data
    executable, risc_v, load, read_and_execute = 2, 243, 1, 0b101
    counts = (header.size, segment.size, 1, section.size, len(sections) + 1, 3)
    front = header.pack(
        b"\x7fELF\1\1\1", executable, risc_v, 1, address, header.size, start + len(contents), 0, *counts
    )
    front += segment.pack(load, start, address, address, len(code), len(code), read_and_execute, 16)
    return front.ljust(start, b"\0") + contents + table
