"""Decodes the kernels of a PTX module into the machine's instructions. What it does not know is an error."""

import ctypes
import functools
import math
import re
import struct
import weakref

from tests.plugins.cuda.emulator import library
from tests.plugins.cuda.emulator.gpu import Refusal, require
from tests.plugins.cuda.emulator.statements import Statement, accumulator_count, with_watches

SPECIAL_REGISTERS = (
    "%tid.x", "%ntid.x", "%ctaid.x", "%ctaid.y", "%ctaid.z", "%nctaid.x", "%nctaid.y", "%nctaid.z", "%globaltimer",
    "%laneid",
)  # fmt: skip
_OPERANDS = 14
_REGISTER_FILE = 65_536
_RED_ZONE = 48  # Between shared variables. It also keeps dynamic memory from being aligned by luck.

_ENTRY = re.compile(r"\.entry (\w+)\((.*?)\)(.*?)^\{$(.*?)(?=^\.(?:visible|section|file|func)|\Z)", re.S | re.M)
_VARIABLE = r"(?:\.align (\d+) )?\.[a-z](\d+) ([\w$]+)(?:\[(\d*)\])?"
_STATEMENT = re.compile(r"[\s{}]*((?:[\w$]+:\s[\s{}]*)*)(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.S)
_OPERAND = re.compile(r"(\[)?([^\s,{}\[\]|+]+)(?:\+(-?\d+))?")
_LITERAL = re.compile(r"0[fF][0-9a-fA-F]{8}|-?(0x[0-9a-fA-F]+|\d+)U?")


class Kernel:
    def __init__(self, name: str, parameters: str, directives: str, body: str, module_scope: str) -> None:
        self.name = name
        self.parameters: list[tuple[int, int]] = []
        """The offset and the size of each."""
        bound = re.search(r"\.maxntid (\d+)", directives)
        self.max_threads = int(bound[1]) if bound else 1024
        blocks = re.search(r"\.minnctapersm (\d+)", directives)
        # A kernel that uses setmaxnreg starts with all the registers that its launch bounds allow.
        resident_threads = self.max_threads * (int(blocks[1]) if blocks else 1)
        self._first_registers = min(255, _REGISTER_FILE // resident_threads) // 8 * 8
        self.static_shared_bytes = 0
        self._symbols: dict[str, int] = {}
        self._lay_out_parameters(parameters)
        shared = self._lay_out_shared(module_scope + body, body)
        statements = with_watches(self._parse(body))
        self._text = [statement.text for statement in statements]
        code, literals, registers, lists = self._encode(statements)
        machine = library.load()
        self._program = machine.machine_load(
            code, len(self._text), struct.pack(f"{len(literals)}Q", *literals), len(literals), registers,
            struct.pack(f"{len(lists)}i", *lists), len(lists),
            struct.pack(f"{len(shared)}I", *shared), len(shared) // 2,
        )  # fmt: skip
        weakref.finalize(self, machine.machine_unload, self._program)

    def run(
        self,
        grid: tuple[int, ...],
        threads: int,
        shared_bytes: int,
        arguments: bytes,
        *,
        overlaps: bool,
        last_blocks: int | None = None,
    ) -> None:
        """Run every block of the grid, or only the `last_blocks`."""
        first_block = 0 if last_blocks is None else max(0, math.prod(grid) - last_blocks)
        where = (ctypes.c_int * 5)()
        fault = library.load().machine_run(
            self._program,
            (ctypes.c_uint32 * 3)(*grid),
            first_block,
            threads,
            shared_bytes,
            arguments,
            len(arguments),
            overlaps,
            where,
        )
        if fault:
            *block, warp, instruction = where
            status = (
                "MISALIGNED_ADDRESS"
                if b"misaligned" in fault
                else "ILLEGAL_ADDRESS"
                if b"address" in fault
                else "LAUNCH_FAILED"
            )
            raise Refusal(
                status, f"{fault.decode()}, in {self.name}, block {block}, warp {warp}, at `{self._text[instruction]}`"
            )

    def _lay_out_parameters(self, declarations: str) -> None:
        end = 0
        declarations = re.sub(r" \.ptr( \.global)? \.align \d+", "", declarations)  # A hint, from sm_100.
        for alignment, bits, name, count in re.findall(rf"\.param {_VARIABLE}", declarations):
            self._symbols[name] = offset = end + -end % int(alignment or int(bits) // 8)
            self.parameters.append((offset, int(bits) // 8 * int(count or 1)))
            end = sum(self.parameters[-1])

    def _lay_out_shared(self, declarations: str, body: str) -> list[int]:
        """The begin and the end of each variable, and then of the dynamic memory."""
        bounds, dynamic, end = [], [], 1024
        for extern, alignment, bits, name, count in re.findall(rf"(\.extern )?\.shared {_VARIABLE};", declarations):
            if extern:
                dynamic.append(name)
            elif name in body:
                size = int(bits) // 8 * int(count or 1)
                self._symbols[name] = begin = end + -end % int(alignment)
                bounds += [begin, begin + size]
                self.static_shared_bytes += size
                end = begin + size + _RED_ZONE
        end += -end % 16
        self._symbols |= dict.fromkeys(dynamic, end)
        return [*bounds, end, end]

    def _parse(self, body: str) -> list[Statement]:
        statements = []
        labels: list[str] = []
        body = _without_shadowing(re.sub(r"//.*", "", body))
        for text in body.split(";")[:-1]:
            match = _STATEMENT.fullmatch(text)
            assert match, text
            names, negated, guard, opcode, operand_text = match.groups()
            labels += re.findall(r"[\w$]+", names)
            if opcode in (".reg", ".shared", ".pragma"):
                continue
            operands = self._operands(operand_text, body)
            if opcode.startswith("setmaxnreg."):
                operands.append(self._first_registers)
            variant = opcode + _form(opcode, operand_text)
            statements.append(Statement(variant, operands, f"{opcode} {operand_text}", guard, bool(negated), labels))
            labels = []
        return statements

    def _encode(self, statements: list[Statement]) -> tuple[bytes, list[int], int, list[int]]:
        """The instructions, the literals, the count of registers, and the lists of accumulators."""
        labels = {label: index for index, statement in enumerate(statements) for label in statement.labels}
        values = (value for statement in statements for value in statement.operands)
        literals = list(dict.fromkeys(value for value in values if isinstance(value, int)))
        fixed: list[str | int] = [*SPECIAL_REGISTERS, *literals]
        registers = {name: index for index, name in enumerate(fixed)}

        def number(operand: str | int) -> int:
            return labels[operand] if operand in labels else registers.setdefault(operand, len(registers))

        code = bytearray()
        lists: list[int] = []
        for statement in statements:
            handler = library.load().machine_opcode(statement.opcode.encode())
            require(handler, f"the emulator has no instruction {statement.opcode}, in {self.name}", "NOT_SUPPORTED")
            operands = list(map(number, statement.operands))
            if count := accumulator_count(statement):
                accumulators, operands = operands[:count], [len(lists), *operands[count:]]
                lists += accumulators
            guard = number(statement.guard) if statement.guard else -1
            layout = f"Q2i{len(operands)}i{4 * (_OPERANDS - len(operands))}x"
            code += struct.pack(layout, handler, guard, statement.guard_is_negated, *operands)
        return bytes(code), literals, len(registers), lists

    def _operands(self, text: str, body: str) -> list[str | int]:
        """Names of registers and labels, and the values of literals. An address gives a base and an offset."""
        operands: list[str | int] = []
        for bracket, word, offset in _OPERAND.findall(text):
            if word in self._symbols:
                operands.append(self._symbols[word])
            elif _LITERAL.fullmatch(word):
                operands.append((int(word[2:], 16) if word[:2] in ("0f", "0F") else int(word.rstrip("U"), 0)) % 2**64)
            else:
                known = re.fullmatch(r"%(p|rs|r|rd|f)\d+|\$\w+|_", word) or word in SPECIAL_REGISTERS
                declared = known or re.search(rf"\.reg \.\w+\s+[\w, ]*\b{re.escape(word)}\b", body)
                require(declared, f"the emulator has no operand {word}, in {self.name}", "NOT_SUPPORTED")
                operands.append(word)
            if bracket:
                operands.append(int(offset or 0) % 2**64)
        return operands


def _without_shadowing(body: str) -> str:
    """Rename the registers that inline assembly declares in braces. That of __syncthreads_count has its own %p1."""

    def renamed(scope: re.Match[str]) -> str:
        own = set(re.findall(r"%\w+", " ".join(re.findall(r"\.reg [^;]*", scope[0]))))
        return re.sub(r"%(\w+)", lambda name: f"inner_{name[1]}" if name[0] in own else name[0], scope[0])

    return re.sub(r"\{\s*\.reg [^{}]*\}", renamed, body)


def _form(opcode: str, operands: str) -> str:
    """A suffix for the forms of an instruction that only their operands tell apart."""
    if opcode.startswith("mov.") and "{" in operands:
        return ".split" if operands.startswith("{") else ".join"
    if opcode in ("bar.sync", "bar.arrive") and "," in operands:
        return ".among"
    if opcode.startswith("bar.red.") and operands.count(",") == 3:
        return ".among"
    if opcode.startswith("wgmma.mma_async") and operands.count("{") == 2:
        return ".fragments"
    return ""


@functools.lru_cache(maxsize=64)
def kernels_of(module: str) -> dict[str, Kernel]:
    if hopper_only := re.search(r"^[\s{]*(wgmma|setmaxnreg)\.", module, re.M):
        require(target_of(module) == "90a", f"{hopper_only[1]} needs the target sm_90a", "INVALID_PTX")
    scope = "\n".join(re.findall(r"^(?:\.extern )?\.shared .*", re.sub(_ENTRY, "", module), re.M))
    return {
        name: Kernel(name, parameters, directives, body, scope)
        for name, parameters, directives, body in _ENTRY.findall(module)
    }


def target_of(module: str) -> str:
    """Such as "80" or "90a"."""
    return str(re.findall(r"^\.target sm_(\w+)", module, re.M)[0])
