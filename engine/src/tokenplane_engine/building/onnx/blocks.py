"""Recognises projections and norms, each from the value that it makes. No name of a node or a tensor is used."""

from typing import Any

import attrs

from tokenplane import UnsupportedError, checks
from tokenplane_engine.building.onnx.constants import Constant
from tokenplane_engine.building.onnx.graph import Graph, Node

Pattern = str | float | tuple[Any, ...]
"""A name, which stands for one value throughout; a constant; or an operator and a pattern for each input."""

_MEANS: list[Pattern] = [("ReduceMean", ("Pow", "x", 2.0)), ("ReduceMean", ("Mul", "x", "x"))]
_ROOTS: list[Pattern] = [("Sqrt", ("Add", mean, "eps")) for mean in _MEANS]
_NORMALISED: list[Pattern] = [
    form
    for root in _ROOTS
    for form in (("Mul", "x", ("Reciprocal", root)), ("Mul", "x", ("Div", 1.0, root)), ("Div", "x", root))
]


@attrs.frozen(kw_only=True)
class Linear:
    input: str
    weight: Constant
    """[outputs, inputs]"""
    bias: Constant | None

    def part(self, start: int, stop: int) -> "Linear":
        """Some of the outputs of a fused projection."""
        return attrs.evolve(self, weight=self.weight.rows(start, stop), bias=self.bias and self.bias.rows(start, stop))


@attrs.frozen(kw_only=True)
class Norm:
    input: str
    weight: Constant
    eps: float


def match(graph: Graph, pattern: Pattern, value: str, bound: dict[str, str] | None = None) -> dict[str, str] | None:
    """The value of each name, and under each operator the last value that it matched. Casts do not count."""
    value, bound = graph.source(value), bound or {}
    if isinstance(pattern, str):
        return bound | {pattern: value} if bound.get(pattern, value) == value else None
    if isinstance(pattern, float):
        return bound if graph.scalar(value) == pattern else None
    op, *operands = pattern
    if node := graph.maker(value, op):
        for inputs in (node.inputs, node.inputs[::-1]) if op in ("Add", "Mul") else (node.inputs,):
            found = bound | {op: value} if len(inputs) >= len(operands) else None
            for operand, name in zip(operands, inputs, strict=False):
                found = found and match(graph, operand, name, found)
            if found:
                return found
    return None


def read_linear(graph: Graph, value: str) -> Linear | None:
    value = graph.source(value, "Reshape")
    if split := graph.maker(value, "Split"):
        fused = _whole_linear(graph, split.input(0))
        return fused and _part(graph, split, value, fused)
    return _whole_linear(graph, value)


def expect_linear(graph: Graph, value: str, what: str) -> Linear:
    if linear := read_linear(graph, value):
        return linear
    raise graph.unexpected(graph.source(value, "Reshape"), what)


def read_norm(graph: Graph, value: str) -> Norm | None:
    value = graph.source(value)
    if node := graph.maker(value, "SimplifiedLayerNormalization", "RMSNormalization"):
        weight = graph.constant(node.input(1))
        if weight and value == node.outputs[0] and node.get("axis", -1) == -1:
            return Norm(input=graph.source(node.input(0)), weight=as_weight(weight), eps=node.get("epsilon", 1e-5))
    for form in _NORMALISED:
        if (found := match(graph, ("Mul", "weight", form), value)) and (mean := graph.maker(found["ReduceMean"])):
            weight, eps = graph.constant(found["weight"]), graph.scalar(found["eps"])
            if weight and eps is not None and (graph.integers(mean.input(1)) or mean.get("axes", [0])) == [-1]:
                return Norm(input=found["x"], weight=as_weight(weight), eps=eps)
    return None


def expect_norm(graph: Graph, value: str, what: str) -> Norm:
    if norm := read_norm(graph, value):
        return norm
    raise graph.unexpected(value, what)


def check_settings(node: Node, **allowed: tuple[object, ...]) -> None:
    """An attribute that is given must have one of the values that are allowed for it."""
    for name, values in allowed.items():
        if name in node.attributes and node.attributes[name] not in values:
            raise UnsupportedError(f"{node} has {name} {node.attributes[name]!r:.40}, which is not supported")


def as_weight(constant: Constant) -> Constant:
    if not constant.is_float:
        raise UnsupportedError(f"it is quantised (weights of {constant.dtype.name}), which is not supported")
    return constant


def _whole_linear(graph: Graph, value: str) -> Linear | None:
    value, bias = graph.source(value, "Reshape"), None
    if add := graph.maker(value, "Add"):
        for term, other in ((add.input(0), add.input(1)), (add.input(1), add.input(0))):
            if constant := graph.constant(term):
                value, bias = graph.source(other, "Reshape"), constant
    node = graph.maker(value, "MatMul", "FusedMatMul", "Gemm")
    weight = node and graph.constant(node.input(1))
    if not node or not weight or len(weight.shape) != 2:
        return None
    if node.get("alpha", 1.0) != 1 or node.get("beta", 1.0) != 1 or node.get("transA", 0):
        return None
    if node.input(2) and (bias or not (bias := graph.constant(node.input(2)))):
        return None
    weight = as_weight(weight if node.get("transB", 0) else weight.transposed())
    if bias and bias.shape != weight.shape[:1]:
        return None
    return Linear(input=graph.source(node.input(0), "Reshape"), weight=weight, bias=bias and as_weight(bias))


def _part(graph: Graph, split: Node, value: str, fused: Linear) -> Linear:
    width, count = fused.weight.shape[0], len(split.outputs)
    sizes = graph.integers(split.input(1)) or split.get("split", [width // count] * count)
    checks.require(
        split.get("axis", 0) in (-1, 2)
        and len(sizes) == count
        and all(checks.is_integer(size) and size > 0 for size in sizes)
        and sum(sizes) == width,
        f"{split} does not divide the {width} outputs of its projection",
    )
    index = split.outputs.index(value)
    return fused.part(sum(sizes[:index]), sum(sizes[: index + 1]))
