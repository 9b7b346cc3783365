"""Values, the nodes that compute them, and the recorder that collects those while `forward` runs."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import attrs

from tokenplane import kernels
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.graph.parameters import Parameter

LOGITS = "logits"
"""The name of a language model's output."""
FINAL_HIDDEN = "final_hidden"
"""The mark of the LM head's input."""

Operand = TypeVar("Operand")


def layer_input(layer: int) -> str:
    """Return the mark of a layer's input. The number of layers stands for the last one's output."""
    return f"layer_input.{layer}"


class StepInput(enum.Enum):
    """An operand that describes the step's rows. The runner writes it before each step."""

    TOKENS = enum.auto()
    LIVE = enum.auto()
    ROTARY_POSITIONS = enum.auto()
    POSITION_IDS = enum.auto()
    TREE_MASK = enum.auto()
    STATE_BATCH = enum.auto()
    ADAPTERS = enum.auto()
    OUTPUT_ROWS = enum.auto()
    ZEROS = enum.auto()
    # Only an encoder's steps have these.
    TOKEN_TYPES = enum.auto()
    SEQUENCE_STARTS = enum.auto()
    ROW_NUMBERS = enum.auto()


@attrs.frozen(eq=False)
class Value:
    """An activation of [rows, width]. It has no buffer and no number of rows until the graph is compiled."""

    recorder: Recorder = attrs.field(repr=False)
    width: int
    sharded: bool = False
    """Whether each chip of the device holds only its own columns."""

    def __add__(self, other: Value | Parameter | float) -> Value:
        """Add another value, or the same vector or number to every row."""
        return self.recorder.emit(kernels.Add, "add", self.width, x=self, y=self._in_every_row(other))

    def __mul__(self, other: Value | Parameter | float) -> Value:
        """Multiply by another value, or every row by the same vector or number."""
        if other == 1:
            return self
        return self.recorder.emit(kernels.Multiply, "multiply", self.width, x=self, y=self._in_every_row(other))

    def _in_every_row(self, operand: Value | Parameter | float) -> Value:
        if isinstance(operand, Value):
            return operand
        vector = operand if isinstance(operand, Parameter) else Parameter.full((self.width,), float(operand))
        row = vector.rearranged("row", (1, self.width), lambda data: data)
        return self.recorder.emit(kernels.Gather, "broadcast", self.width, x=row, indices=StepInput.ZEROS)

    def like(self, width: int | None = None) -> Value:
        """Make a new value for a pass that adds nodes."""
        return attrs.evolve(self) if width is None else Value(self.recorder, width)


@attrs.frozen(eq=False, kw_only=True)
class Node:
    """One basic kernel, with values, parameters and caches in the places of its buffers."""

    kernel: type[kernels.Kernel]
    operands: Mapping[str, Any]
    """The kernel's fields, but for `out`, `live` and `label`."""
    out: Value | None
    name: str
    scope: str = ""
    """The layer that it is in, such as `layers.3`."""
    trimmed: bool = False
    """Whether it runs only on the rows whose outputs are wanted."""
    inputs: list[Value] = attrs.field(init=False)
    """The operands that are values."""

    @inputs.default
    def _find_inputs(self) -> list[Value]:
        return [operand for operand in self.operands.values() if isinstance(operand, Value)]

    def reading(self, replacements: Mapping[Value, Value]) -> Node:
        """Return the same node, with some of its inputs replaced."""
        if replacements.keys().isdisjoint(self.inputs):
            return self
        operands = {
            field: replacements.get(operand, operand) if isinstance(operand, Value) else operand
            for field, operand in self.operands.items()
        }
        return attrs.evolve(self, operands=operands)


@attrs.frozen(eq=False, kw_only=True)
class Graph:
    """What one call of `forward` computes, for any number of rows. Each value is computed once."""

    nodes: tuple[Node, ...]
    inputs: Mapping[str, Value]
    """Rows that the host writes before each step."""
    prompt_inputs: Mapping[str, Value]
    """Rows that the host writes only for a step that holds a prompt's embeddings."""
    outputs: Mapping[str, Value]
    """Results that the host may read, with one row for each output row of the step."""
    marks: Mapping[str, Value]
    """The values that a drafter may ask for."""
    taps: Mapping[str, Value] = attrs.Factory(dict)
    """Results that the host may read, with every row of the step."""
    shard_axes: Mapping[str, int] = attrs.Factory(dict)
    """For each matrix that the chips of a device should share, by name, the axis to cut."""
    tolerant: frozenset[str] = frozenset()
    """The matrices that may be kept in a device's narrowest format."""

    @property
    def host_values(self) -> dict[Value, str]:
        """The values that the host writes or reads, with their names. They need persistent buffers."""
        named = {**self.inputs, **self.prompt_inputs, **self.outputs, **self.taps}
        return {value: name for name, value in named.items()}

    def operands(self, kind: type[Operand]) -> Iterator[Operand]:
        """Yield each operand of one kind, in the order of use."""
        for node in self.nodes:
            yield from (operand for operand in node.operands.values() if isinstance(operand, kind))

    def weights(self, tensors: Mapping[str, Weight]) -> dict[str, Weight]:
        """Return what the kernels read, by name, given the checkpoint's `tensors`."""
        return {parameter.name: parameter.find(tensors) for parameter in self.operands(Parameter)}


class Recorder:
    """Collects the nodes of one graph. Every value refers to it, so there is no global state."""

    def __init__(self, *, is_encoder: bool = False) -> None:
        self.is_encoder = is_encoder
        """Whether the graph may use the kernels of the `encoder` feature set, which a decoder does not need."""
        self.scope = ""
        self.marks: dict[str, Value] = {}
        self.module_outputs: dict[object, Value] = {}
        """What each module returned, in the order of their calls. `tokenplane compare` reads these."""
        self._nodes: list[Node] = []
        self._inputs: dict[str, Value] = {}
        self._prompt_inputs: dict[str, Value] = {}

    def tokens(self) -> Value:
        """Return the step's token ids. Only an embedding can read them."""
        return Value(self, 1)

    def input(self, name: str, width: int) -> Value:
        self._inputs[name] = Value(self, width)
        return self._inputs[name]

    def prompt_input(self, name: str, width: int) -> Value:
        """Declare rows that only some steps have. In the others, adding or multiplying by them does nothing."""
        self._prompt_inputs[name] = Value(self, width)
        return self._prompt_inputs[name]

    def emit(self, kernel: type[kernels.Kernel], name: str, width: int, /, **operands: Any) -> Value:
        """Record a kernel, and return its result."""
        out = Value(self, width)
        self._nodes.append(Node(kernel=kernel, operands=operands, out=out, name=name, scope=self.scope))
        return out

    def emit_write(self, kernel: type[kernels.Kernel], name: str, /, **operands: Any) -> None:
        """Record a kernel that only writes to a cache."""
        self._nodes.append(Node(kernel=kernel, operands=operands, out=None, name=name, scope=self.scope))

    def finish(self, outputs: Mapping[str, Value]) -> Graph:
        return Graph(
            nodes=tuple(self._nodes),
            inputs=self._inputs,
            prompt_inputs=self._prompt_inputs,
            outputs=outputs,
            marks=self.marks,
        )
