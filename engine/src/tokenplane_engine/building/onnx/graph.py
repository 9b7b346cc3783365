"""Reads an ONNX graph: checks it, sorts its nodes, and indexes each value by the node that produces it."""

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
from tokenplane_engine.building.onnx.constants import FLOATS, Constant, read_constant, rounding_error
from tokenplane_engine.building.onnx.folder import ExportFolder
from tokenplane_engine.building.onnx.wire import read_structure

T = TypeVar("T")

_DOMAINS = ("", "ai.onnx", "com.microsoft")
_QUANTISED = re.compile("Quant|QLinear|QGemm|QAttention|QOrdered|Integer|NBits|Bnb4|Fp4|FpQ4|Fp8|Float8")
_SHAPE_OPS = ("Shape", "Size")
_PLAIN_ATTRIBUTES = (
    AttributeProto.INT, AttributeProto.INTS, AttributeProto.FLOAT, AttributeProto.FLOATS, AttributeProto.STRING,
)  # fmt: skip


@attrs.frozen(kw_only=True, eq=False)
class OnnxNode:
    """One operator of an ONNX graph, with the names of the values that it reads and produces."""

    op: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = attrs.field(factory=dict)
    is_contrib: bool = False
    """Whether it is one of ONNX Runtime's own operators, and not a standard one."""

    def __str__(self) -> str:
        return f"{self.op} node {self.name or self.outputs[0]!r}"

    def input(self, index: int) -> str:
        """Return the name of an input. As in ONNX, it is empty if the input is not given."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def get(self, name: str, default: T) -> T:
        """Return an attribute, which must have the type of `default`."""
        value = self.attributes.get(name, default)
        checks.require(isinstance(value, type(default)), f"{self} has {name} {value!r:.40}, which is of a wrong type")
        return value  # type: ignore[no-any-return]


class OnnxGraph:
    """The nodes of an ONNX graph that the logits depend on, with the queries that pattern matching needs."""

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
        self.protos = self._sorted_nodes()
        self._constants = dict(self.stored)
        self._producers: dict[str, OnnxNode] = {}
        self._projected: set[str] = set()
        for proto in self.protos:
            if proto.op_type == "Constant":
                name = proto.output[0]
                self.stored[name] = _constant_of(proto, folder)
                self._constants[name] = self.stored[name]
            else:
                _inline_fill_value(proto, folder)
                for node in _unfused(node_of(proto)):
                    self._add(node)

    @functools.cached_property
    def precision(self) -> np.dtype[Any]:
        """The coarsest float type among its constants."""
        dtypes = {constant.dtype for constant in self.stored.values() if constant.dtype in FLOATS.values()}
        return max(dtypes, key=rounding_error, default=np.dtype(np.float32))

    def producer(self, value: str, *ops: str) -> OnnxNode | None:
        """Return the node that produces `value`. If `ops` are given, return None for a node of another operator."""
        node = self._producers.get(value)
        return node if node and (not ops or node.op in ops) else None

    def constant(self, value: str) -> Constant | None:
        """Return `value` if it is a constant, or is folded from one."""
        return self._constants.get(value)

    def scalar(self, value: str) -> float | None:
        """Return the number in `value`, if it is a constant with one element."""
        constant = self.constant(self.source(value, "Unsqueeze", "Squeeze", "Reshape"))
        return float(constant.load().reshape(())) if constant and constant.size == 1 else None

    def integers(self, value: str) -> list[int] | None:
        """Return the numbers in `value`, if it is a short constant of integers such as a shape."""
        constant = self.constant(self.source(value, "Unsqueeze", "Squeeze", "Reshape"))
        if not constant or constant.dtype.kind != "i" or constant.size > 64:
            return None
        return list(constant.load().reshape(-1).tolist())

    def is_projected(self, value: str) -> bool:
        """Return whether the elements of `value`, and not only its shape, depend on a product with a weight."""
        return value in self._projected

    def source(self, value: str, *layout: str) -> str:
        """Walk back from `value` through copies, float casts and the operators in `layout`. Return where that ends."""
        node = self.producer(value)
        while node and (node.op in layout or _is_copy(node)):
            value = node.input(0)
            node = self.producer(value)
        return value

    def ancestry(self, value: str, stop: Collection[str] = ()) -> Iterator[str]:
        """Yield `value` and each value whose elements it depends on. The walk ends at the operators in `stop`."""
        seen = {"", value}
        pending = [value]
        while pending:
            value = pending.pop()
            yield value
            node = self.producer(value)
            if not node or node.op in _SHAPE_OPS or node.op in stop:
                continue
            for name in node.inputs:
                if name not in seen:
                    seen.add(name)
                    pending.append(name)

    def unexpected(self, value: str, wanted: str) -> UnsupportedError:
        """Return the error for a graph in which something other than `wanted` produces `value`."""
        found = self.producer(self.source(value)) or f"the value {value!r}"
        return UnsupportedError(f"it is not a decoder that we run: {found} stands where {wanted} should")

    def _sorted_nodes(self) -> list[onnx.NodeProto]:
        """Return the nodes that the logits depend on, in topological order."""
        protos = self.model.graph.node
        producers: dict[str, int] = {}
        for index, proto in enumerate(protos):
            checks.require(proto.output and proto.output[0], f"{proto.op_type} node {proto.name!r} has no output")
            for name in filter(None, proto.output):
                is_new = name not in producers and name not in self.stored and name not in self.inputs
                checks.require(is_new, f"the value {name!r} is defined twice")
                producers[name] = index

        needs: dict[int, list[int]] = {}
        pending = [self.logits]
        while pending:
            name = pending.pop()
            if name not in producers:
                checks.require(name in self.stored or name in self.inputs, f"nothing defines the value {name!r}")
            elif producers[name] not in needs:
                index = producers[name]
                inputs = [value for value in protos[index].input if value]
                needs[index] = [producers[value] for value in inputs if value in producers]
                pending += inputs
        try:
            return [protos[index] for index in graphlib.TopologicalSorter(needs).static_order()]
        except graphlib.CycleError as error:
            raise InvalidInputError(f"node {protos[error.args[1][0]].name!r} depends on itself") from None

    def _add(self, node: OnnxNode) -> None:
        """Index a node whose inputs are indexed already."""
        if node.op == "Slice" and self._is_whole_slice(node):
            node = attrs.evolve(node, op="Identity", inputs=node.inputs[:1])
        outputs = [name for name in node.outputs if name]
        self._producers.update(dict.fromkeys(outputs, node))
        constant = self.constant(node.input(0))
        folded = _fold(node, constant) if constant else None
        if folded:
            self._constants[node.outputs[0]] = folded
        if self._is_projection(node) or any(self.is_projected(name) for name in _data_inputs(node)):
            self._projected.update(outputs)

    def _is_projection(self, node: OnnxNode) -> bool:
        if node.op not in ("MatMul", "FusedMatMul", "Gemm"):
            return False
        weight = self.constant(node.input(1))
        return weight is not None and len(weight.shape) == 2

    def _is_whole_slice(self, node: OnnxNode) -> bool:
        start, end, step = (self.scalar(node.input(index)) for index in (1, 2, 4))
        return start == 0 and (end or 0) > 2**62 and (step == 1 or not node.input(4))


def _data_inputs(node: OnnxNode) -> tuple[str, ...]:
    """Return the inputs whose elements the node reads, and not only their shape or type."""
    if node.op in _SHAPE_OPS:
        return ()
    return node.inputs[:1] if node.op == "CastLike" else node.inputs


def _is_copy(node: OnnxNode) -> bool:
    return node.op in ("Identity", "CastLike") or (node.op == "Cast" and node.get("to", 0) in FLOATS)


def _fold(node: OnnxNode, constant: Constant) -> Constant | None:
    """Return the node's result on a constant, or None if it is not folded.

    A cast is skipped, so that a weight keeps the type in which it is stored.
    """
    if _is_copy(node) or (node.op == "Cast" and constant.dtype.kind == "i" and constant.size == 1):
        return constant
    if node.op == "Transpose" and len(constant.shape) == 2 and node.get("perm", [1, 0]) == [1, 0]:
        return constant.transposed()
    if node.op == "Sqrt" and constant.size == 1 and constant.is_float:
        return Constant.of(np.asarray(np.sqrt(constant.load())))
    return None


def _unfused(node: OnnxNode) -> list[OnnxNode]:
    """Split a fused residual sum and norm into an Add and a norm. Any other node is returned as it is."""
    if node.op != "SkipSimplifiedLayerNormalization" or node.input(3):
        return [node]
    has_sum_output = len(node.outputs) > 3 and node.outputs[3]
    total = node.outputs[3] if has_sum_output else f"{node.outputs[0]}\0sum"
    add = OnnxNode(op="Add", name=node.name, inputs=(node.input(0), node.input(1)), outputs=(total,))
    norm = attrs.evolve(node, op="RMSNormalization", inputs=(total, node.input(2)), outputs=node.outputs[:1])
    return [add, attrs.evolve(norm, attributes={"epsilon": node.get("epsilon", 1e-12)})]


def node_of(proto: onnx.NodeProto) -> OnnxNode:
    """Convert a protobuf node. Only the attributes that are numbers, lists of numbers or strings are kept."""
    plain = [entry for entry in proto.attribute if entry.type in _PLAIN_ATTRIBUTES and not entry.ref_attr_name]
    return OnnxNode(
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


def _inline_fill_value(proto: onnx.NodeProto, folder: ExportFolder) -> None:
    """Store the fill value of a ConstantOfShape in the node itself, widened to float32 if it has 16 bits.

    Afterwards no node names a file.
    """
    for entry in proto.attribute:
        if not entry.HasField("t"):
            continue
        constant = read_constant(proto.output[0], entry.t, folder)
        checks.require(constant.size == 1, f"{proto.op_type} node {proto.name!r} holds more than one number")
        entry.t.CopyFrom(onnx.numpy_helper.from_array(constant.widened()))


def _check_text(message: Message) -> None:
    """Refuse a message with a string that is not UTF-8. Protobuf returns such a string as bytes."""
    for field, value in message.ListFields():
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        items = [value] if isinstance(value, str | bytes | Message) else value
        for item in items:
            if isinstance(item, Message):
                _check_text(item)
            elif isinstance(item, bytes):
                raise InvalidInputError(f"it is damaged: the {field.name} {item!r:.60} is not text")


def _check_operators(model: onnx.ModelProto) -> None:
    """Refuse a graph that is quantised, needs code from elsewhere, or could run without end."""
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
