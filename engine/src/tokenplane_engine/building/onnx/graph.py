"""An ONNX graph as plain values: checked, in order, and indexed by what makes each value."""

import functools
import graphlib
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeVar

import attrs
import numpy as np
import onnx
from google.protobuf.message import Message  # type: ignore[import-untyped]
from onnx import AttributeProto

from tokenplane import InvalidInputError, UnsupportedError, checks
from tokenplane_engine.building.onnx.constants import FLOATS, Constant, read_constant, rounding
from tokenplane_engine.building.onnx.folder import ExportFolder
from tokenplane_engine.building.onnx.wire import read_structure

T = TypeVar("T")

_DOMAINS = ("", "ai.onnx", "com.microsoft")
_QUANTISED = re.compile("Quant|QLinear|QGemm|QAttention|QOrdered|Integer|NBits|Bnb4|Fp4|FpQ4|Fp8|Float8")
_SIZES = ("Shape", "Size")
_PLAIN_ATTRIBUTES = (
    AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS, AttributeProto.STRING,
)  # fmt: skip


@attrs.frozen(kw_only=True, eq=False)
class Node:
    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = attrs.field(factory=dict)
    is_contrib: bool = False
    """It is one of ONNX Runtime's own operators."""

    def __str__(self) -> str:
        return f"{self.op} node {self.name or self.outputs[0]!r}"

    def input(self, index: int) -> str:
        """Empty, as in ONNX, if it is not given."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def get(self, name: str, default: T) -> T:
        value = self.attributes.get(name, default)
        checks.require(isinstance(value, type(default)), f"{self} has {name} {value!r:.40}, which is of a wrong type")
        return value  # type: ignore[no-any-return]


class Graph:
    """It holds only the nodes that the logits depend on."""

    def __init__(self, folder: ExportFolder) -> None:
        self.model = read_structure(folder.graph)
        graph = self.model.graph
        checks.require(graph.node and graph.output, "it holds no graph: export it again")
        _check_text(self.model)
        _check_operators(self.model)
        self.stored = {tensor.name: read_constant(tensor.name, tensor, folder) for tensor in graph.initializer}
        """The initialisers and the values of Constant nodes."""
        self.inputs = {value.name: value.type.tensor_type for value in graph.input if value.name not in self.stored}
        outputs = [value.name for value in graph.output]
        self.logits = "logits" if "logits" in outputs else outputs[0]
        self.protos = self._in_order()
        self._constants = dict(self.stored)
        self._makers: dict[str, Node] = {}
        self._projected: set[str] = set()
        for proto in self.protos:
            if proto.op_type == "Constant":
                name = proto.output[0]
                self._constants[name] = self.stored[name] = _constant_of(proto, folder)
            else:
                _inline_fillers(proto, folder)
                for node in _unfused(node_of(proto)):
                    self._add(node)

    @functools.cached_property
    def precision(self) -> np.dtype[Any]:
        """The coarsest float type among its constants."""
        dtypes = {constant.dtype for constant in self.stored.values() if constant.dtype in FLOATS.values()}
        return max(dtypes, key=rounding, default=np.dtype(np.float32))

    def maker(self, value: str, *ops: str) -> Node | None:
        """The node that makes `value`, if it is of one of `ops`, or of any if none is given."""
        node = self._makers.get(value)
        return node if node and (not ops or node.op in ops) else None

    def constant(self, value: str) -> Constant | None:
        return self._constants.get(value)

    def scalar(self, value: str) -> float | None:
        constant = self.constant(self.source(value, "Unsqueeze", "Squeeze", "Reshape"))
        return float(constant.load().reshape(())) if constant and constant.size == 1 else None

    def integers(self, value: str) -> list[int] | None:
        constant = self.constant(self.source(value, "Unsqueeze", "Squeeze", "Reshape"))
        is_short = constant and constant.dtype.kind == "i" and constant.size <= 64
        return constant.load().reshape(-1).tolist() if constant and is_short else None

    def is_projected(self, value: str) -> bool:
        """Whether its elements, and not only its shape, depend on a product with a weight."""
        return value in self._projected

    def source(self, value: str, *layout: str) -> str:
        """What `value` is a copy of: in another float type, or rearranged by any of the operators in `layout`."""
        while (node := self.maker(value)) and (node.op in layout or _copies(node)):
            value = node.input(0)
        return value

    def ancestry(self, value: str, stop: Collection[str] = ()) -> Iterator[str]:
        """`value` and all whose elements it depends on, but through the operators in `stop`."""
        seen, pending = {"", value}, [value]
        while pending:
            yield (value := pending.pop())
            if (node := self.maker(value)) and node.op not in (*_SIZES, *stop):
                pending += (fresh := [name for name in dict.fromkeys(node.inputs) if name not in seen])
                seen.update(fresh)

    def unexpected(self, value: str, wanted: str) -> UnsupportedError:
        found = self.maker(self.source(value)) or f"the value {value!r}"
        return UnsupportedError(f"it is not a decoder that we run: {found} stands where {wanted} should")

    def _in_order(self) -> list[onnx.NodeProto]:
        protos, makers = self.model.graph.node, dict[str, int]()
        for index, proto in enumerate(protos):
            checks.require(proto.output and proto.output[0], f"{proto.op_type} node {proto.name!r} has no output")
            for name in filter(None, proto.output):
                is_new = name not in makers and name not in self.stored and name not in self.inputs
                checks.require(is_new, f"the value {name!r} is defined twice")
                makers[name] = index
        needs: dict[int, list[int]] = {}
        pending = [self.logits]
        while pending:
            if (name := pending.pop()) not in makers:
                checks.require(name in self.stored or name in self.inputs, f"nothing defines the value {name!r}")
            elif makers[name] not in needs:
                pending += (inputs := list(filter(None, protos[makers[name]].input)))
                needs[makers[name]] = [makers[name] for name in inputs if name in makers]
        try:
            return [protos[index] for index in graphlib.TopologicalSorter(needs).static_order()]
        except graphlib.CycleError as error:
            raise InvalidInputError(f"node {protos[error.args[1][0]].name!r} depends on itself") from None

    def _add(self, node: Node) -> None:
        if node.op == "Slice" and self._takes_all(node):
            node = attrs.evolve(node, op="Identity", inputs=node.inputs[:1])
        self._makers.update(dict.fromkeys(filter(None, node.outputs), node))
        if (constant := self.constant(node.input(0))) and (folded := _fold(node, constant)):
            self._constants[node.outputs[0]] = folded
        weighs = node.op in ("MatMul", "FusedMatMul", "Gemm") and (weight := self.constant(node.input(1)))
        if (weighs and weight and len(weight.shape) == 2) or (
            node.op not in _SIZES and any(map(self.is_projected, _by_value(node)))
        ):
            self._projected.update(filter(None, node.outputs))

    def _takes_all(self, cut: Node) -> bool:
        start, end, step = (self.scalar(cut.input(index)) for index in (1, 2, 4))
        return start == 0 and (end or 0) > 2**62 and (step == 1 or not cut.input(4))


def _by_value(node: Node) -> tuple[str, ...]:
    return node.inputs[:1] if node.op == "CastLike" else node.inputs


def _copies(node: Node) -> bool:
    return node.op in ("Identity", "CastLike") or (node.op == "Cast" and node.get("to", 0) in FLOATS)


def _fold(node: Node, constant: Constant) -> Constant | None:
    """A cast is left out, so that a weight keeps the type in which it is stored."""
    if _copies(node) or (node.op == "Cast" and constant.dtype.kind == "i" and constant.size == 1):
        return constant
    if node.op == "Transpose" and len(constant.shape) == 2 and node.get("perm", [1, 0]) == [1, 0]:
        return constant.transposed()
    if node.op == "Sqrt" and constant.size == 1 and constant.is_float:
        return Constant.of(np.asarray(np.sqrt(constant.load())))
    return None


def _unfused(node: Node) -> list[Node]:
    """A norm that is fused with the residual sum before it is read as the two."""
    if node.op != "SkipSimplifiedLayerNormalization" or node.input(3):
        return [node]
    total = node.outputs[3] if node.outputs[3:] and node.outputs[3] else f"{node.outputs[0]}\0sum"
    add = Node(op="Add", name=node.name, inputs=(node.input(0), node.input(1)), outputs=(total,))
    norm = attrs.evolve(node, op="RMSNormalization", inputs=(total, node.input(2)), outputs=node.outputs[:1])
    return [add, attrs.evolve(norm, attributes={"epsilon": node.get("epsilon", 1e-12)})]


def node_of(proto: onnx.NodeProto) -> Node:
    plain = [entry for entry in proto.attribute if entry.type in _PLAIN_ATTRIBUTES and not entry.ref_attr_name]
    return Node(
        op=proto.op_type,
        name=proto.name,
        inputs=tuple(proto.input),
        outputs=tuple(proto.output),
        attributes={entry.name: onnx.helper.get_attribute_value(entry) for entry in plain},
        is_contrib=proto.domain == "com.microsoft",
    )


def _constant_of(proto: onnx.NodeProto, folder: ExportFolder) -> Constant:
    for entry in proto.attribute:
        if entry.name == "value":
            return read_constant(proto.output[0], entry.t, folder)
        numbers = {"value_int": entry.i, "value_ints": entry.ints, "value_float": entry.f, "value_floats": entry.floats}
        if entry.name in numbers:
            return Constant.of(np.array(numbers[entry.name], np.int64 if "int" in entry.name else np.float32))
    raise InvalidInputError(f"Constant node {proto.name!r} holds no numbers")


def _inline_fillers(proto: onnx.NodeProto, folder: ExportFolder) -> None:
    """Puts the number of a ConstantOfShape into its node, a half widened, so that no node names a file."""
    for entry in (entry for entry in proto.attribute if entry.HasField("t")):
        constant = read_constant(proto.output[0], entry.t, folder)
        checks.require(constant.size == 1, f"{proto.op_type} node {proto.name!r} holds more than one number")
        entry.t.CopyFrom(onnx.numpy_helper.from_array(constant.widened()))


def _check_text(message: Message) -> None:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    for field, value in message.ListFields():
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        for item in [value] if isinstance(value, str | bytes | Message) else value:
            if isinstance(item, Message):
                _check_text(item)
            elif isinstance(item, bytes):
                raise InvalidInputError(f"it is damaged: the {field.name} {item!r:.60} is not text")


def _check_operators(model: onnx.ModelProto) -> None:
    """The graph is data: whatever would need code from elsewhere, or could run without end, is refused."""
    if model.functions:
        raise UnsupportedError("it defines functions of its own: inline them with onnx.inliner")
    if model.graph.sparse_initializer:
        raise UnsupportedError("it holds sparse weights, which are not supported")
    for proto in model.graph.node:
        node = f"{proto.op_type} node {proto.name!r}"
        if _QUANTISED.search(proto.op_type):
            raise UnsupportedError(
                f"it is quantised ({node}), which is not supported: export it in fp32, fp16 or bf16, "
                "and build with the quantization option"
            )
        if proto.domain not in _DOMAINS or proto.op_type == "EPContext":
            raise UnsupportedError(
                f"{node} of domain {proto.domain!r} needs code from elsewhere, which is never loaded: "
                "export with standard operators"
            )
        for entry in proto.attribute:
            if entry.HasField("g") or entry.graphs:
                raise UnsupportedError(f"{node} holds a graph: export without control flow")
            if entry.tensors or entry.HasField("sparse_tensor") or entry.sparse_tensors:
                raise UnsupportedError(f"{node} holds tensors in its attribute {entry.name!r}, which is not supported")
