"""The instructions of a kernel as text, and the ones that the emulator adds to watch the registers of wgmma."""

import re
from collections.abc import Sequence
from typing import NamedTuple

_MOVES = ("mov.f32", "mov.b32", "mov.u32")


class Statement(NamedTuple):
    opcode: str
    operands: list[str | int]
    """Names of registers and labels, and the values of literals."""
    text: str
    guard: str | None
    guard_is_negated: bool
    labels: Sequence[str]


def accumulator_count(statement: Statement) -> int:
    """How many of the first operands are the accumulators of a wgmma. 0 for any other instruction."""
    shape = re.match(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)", statement.opcode)
    return int(shape[1]) // 2 if shape else 0


def with_watches(statements: list[Statement]) -> list[Statement]:
    """Put a `watch` before each instruction that uses a register of a wgmma, so that no other pays for the check."""
    watched = _registers_of_products(statements)
    result = []
    for statement in statements:
        used = [operand for operand in statement.operands if operand in watched]
        if not used or accumulator_count(statement):
            result.append(statement)
            continue
        if statement.opcode in _MOVES:
            watch = statement._replace(opcode="watch.move")
        else:
            watch = statement._replace(opcode=f"watch.use.{len(used)}", operands=used)
        result += [watch, statement._replace(labels=())]
    return result


def _registers_of_products(statements: list[Statement]) -> set[str | int]:
    """The accumulators and the fragments of A, with every register that is moved to or from one."""
    found: set[str | int] = set()
    for statement in statements:
        if count := accumulator_count(statement):
            fragments = 4 if statement.opcode.endswith(".fragments") else 0
            found.update(statement.operands[: count + fragments])
    moves = [
        set(statement.operands)
        for statement in statements
        if statement.opcode in _MOVES and isinstance(statement.operands[1], str)
    ]
    while linked := [move for move in moves if move & found and move - found]:
        found.update(*linked)
    return found
