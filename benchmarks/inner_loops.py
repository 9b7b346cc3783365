"""Counts the instructions in the inner loops of cpu's matrix products, in the machine code of each instruction set.

It runs none of that code, so it needs no such processor, and its figures are not timings.
"""

import argparse
import re
import subprocess
from collections import deque
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path

import attrs

from benchmarks.kernel_builds import TOOLCHAINS, build_kernels
from benchmarks.tables import table
from tokenplane_cpu.native import ISAS

Code = dict[int, str]
"""A function's instructions, by address."""

ONE_ROW_TILES = {
    "bfloat16": ["FloatTile<tp::BFloat>"],
    "int8": ["DotTile<8>", "SteppedTile"],
    "int4": ["DotTile<4>", "ShortTile<tp::kQ4_0>", "GeneralTile<tp::ShortProducts, 4, false>"],
}
"""For each kind of weights, the classes that may multiply one row by it. A library uses the first that it has."""
FULL_TILES = ONE_ROW_TILES | {"int4": ["DotTile<4>", "ExpandedTile<tp::ShortProducts>"]}
"""The same for a prefill."""

_FLOAT_PRODUCTS = {r"vfmadd\d+ps .*%zmm": 16, r"vfmadd\d+ps .*%ymm": 8, r"fmla v\d+\.4s": 4}
_BYTE_PRODUCTS = {
    r"(vpdpbusd|vpmaddubsw) .*%zmm": 64,
    r"(vpdpbusd|vpmaddubsw) .*%ymm": 32,
    r"usmmla ": 32,
    r"u?sdot ": 16,
    r"smull2? v\d+\.8h": 8,
}
"""How many products of a weight and an input each instruction makes."""

_BRANCH = re.compile(r"(j\w+|b|b\.\w+|cbn?z|tbn?z) .*?(?P<target>[0-9a-f]+) <")
_VECTOR_ON_STACK = re.compile(r"\(%r[sb]p\).*%[yz]mm|%[yz]mm.*\(%r[sb]p\)|\bq\d+.*\[sp")
_ELF_MACHINE_ARM = 183


@attrs.frozen
class Loop:
    """One turn of a tile's inner loop."""

    rows: int
    instructions: list[str]
    products: int

    @property
    def products_per_instruction(self) -> float:
        return self.products / len(self.instructions)

    @property
    def spills(self) -> int:
        """How many instructions move a vector to or from the stack."""
        return sum(bool(_VECTOR_ON_STACK.search(instruction)) for instruction in self.instructions)


def disassemble(library: Path) -> dict[str, Code]:
    """Each function's code, by its name."""
    is_arm = library.read_bytes()[18] == _ELF_MACHINE_ARM
    objdump = "aarch64-linux-gnu-objdump" if is_arm else "objdump"
    listing = subprocess.check_output(
        [objdump, "--disassemble", "--demangle", "--no-show-raw-insn", library], text=True
    )
    functions = {}
    for name, body in re.findall(r"^[0-9a-f]+ <(.*)>:\n((?:.+\n)+)", listing, re.MULTILINE):
        lines = re.findall(r"^ *([0-9a-f]+):\t(.*)$", body, re.MULTILINE)
        functions[name] = {int(address, 16): " ".join(text.split()) for address, text in lines}
    return functions


def inner_loops(library: Path) -> dict[str, tuple[Loop, Loop]]:
    """For each kind of weights, the loop for one row and the loop for a full tile."""
    functions, found = disassemble(library), {}
    for weights in ONE_ROW_TILES:
        products_of = _FLOAT_PRODUCTS if weights == "bfloat16" else _BYTE_PRODUCTS
        one_row = _find_tiles(functions, ONE_ROW_TILES[weights])[1]
        rows, full = max(_find_tiles(functions, FULL_TILES[weights]).items())
        found[weights] = _inner_loop(1, one_row, products_of), _inner_loop(rows, full, products_of)
    return found


def _find_tiles(functions: dict[str, Code], classes: list[str]) -> dict[int, Code]:
    """By rows, the code of the first of the classes that is there, for the most panels that it reads side by side."""
    for name in classes:
        pattern = re.compile(rf"void tp::{name}::multiply<(\d+)(?:, (\d+))?>")
        matches = filter(None, map(pattern.match, functions))
        by_panels = sorted(matches, key=lambda match: int(match[2] or 1))
        if by_panels:
            return {int(match[1]): functions[match.string] for match in by_panels}
    raise LookupError(f"the library has none of {classes}: it was stripped of its symbols, or a tile was renamed")


def _inner_loop(rows: int, code: Code, products_of: dict[str, int]) -> Loop:
    """The shortest loop that makes nearly as many products as any. A longer one only wraps it."""
    loops = [Loop(rows, turn, _count_products(turn, products_of)) for turn in _shortest_turns(code)]
    most = max(loop.products for loop in loops)
    return min((loop for loop in loops if loop.products > 0.75 * most), key=lambda loop: len(loop.instructions))


def _shortest_turns(code: Code) -> Iterator[list[str]]:
    """For each place that a branch leads to, the shortest way from there back to it. It skips optional terms."""
    successors = _successors(code)
    for start in {int(branch["target"], 16) for branch in map(_BRANCH.match, code.values()) if branch} & code.keys():
        came_from, queue = {}, deque([start])
        while queue and start not in came_from:
            address = queue.popleft()
            for following in successors[address] - came_from.keys():
                came_from[following] = address
                queue.append(following)
        if start in came_from:
            turn = [came_from[start]]
            while turn[-1] != start:
                turn.append(came_from[turn[-1]])
            yield [code[address] for address in reversed(turn)]


def _successors(code: Code) -> dict[int, set[int]]:
    successors = {}
    for address, following in zip_longest(code, list(code)[1:]):
        mnemonic, places = code[address].split()[0], set()
        if mnemonic not in ("jmp", "b", "ret"):
            places.add(following)
        if branch := _BRANCH.match(code[address]):
            places.add(int(branch["target"], 16))
        successors[address] = places & code.keys()
    return successors


def _count_products(instructions: list[str], products_of: dict[str, int]) -> int:
    return sum(count for text in instructions for pattern, count in products_of.items() if re.search(pattern, text))


def markdown(folder: Path) -> str:
    """A table for the libraries in the folder. `portable` is left out, since the compiler chooses its instructions."""
    rows = []
    for isa in ISAS:
        library = folder / f"kernels_{isa}.so"
        if isa == "portable" or not library.exists():
            continue
        for weights, loops in inner_loops(library).items():
            for loop in loops:
                counts = (loop.rows, len(loop.instructions), loop.products, f"{loop.products_per_instruction:.1f}")
                rows.append([isa, weights, *map(str, counts), str(loop.spills)])
    head = ["Instruction set", "Weights", "Rows", "Instructions", "Products", "Products an instruction", "Spills"]
    return table(head, rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.inner_loops", description=__doc__)
    parser.add_argument("--toolchains", nargs="+", default=list(TOOLCHAINS), choices=TOOLCHAINS)
    for toolchain in parser.parse_args().toolchains:
        folder = build_kernels(Path("build/bench/kernels") / toolchain, *TOOLCHAINS[toolchain])
        print(f"## {toolchain}\n\n{markdown(folder)}\n")


if __name__ == "__main__":
    main()
