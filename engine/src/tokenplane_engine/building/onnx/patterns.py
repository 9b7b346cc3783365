"""Recognises projections and RMS norms by their pattern of operators. Names of nodes and tensors are not used."""

from typing import Any

import attrs

from tokenplane import UnsupportedError, checks
from tokenplane_engine.building.onnx.constants import Constant
from tokenplane_engine.building.onnx.graph import OnnxGraph, OnnxNode

Pattern = str | float | tuple[Any, ...]
"""A variable, which matches the same value wherever it occurs; a constant; or an operator and its inputs' patterns."""

_MEANS: list[Pattern] = [("ReduceMean", ("Pow", "x", 2.0)), ("ReduceMean", ("Mul", "x", "x"))]
_ROOTS: list[Pattern] = [("Sqrt", ("Add", mean, "eps")) for mean in _MEANS]
_NORMALISED: list[Pattern] = [
    form
    for root in _ROOTS
    for form in (("Mul", "x", ("Reciprocal", root)), ("Mul", "x", ("Div", 1.0, root)), ("Div", "x", root))
]


@attrs.frozen(kw_only=True)
class FoundLinear:
    """A projection in the graph: a product with a constant matrix, and an optional bias."""

    input: str
    weight: Constant
    """[outputs, inputs]"""
    bias: Constant | None

    def part(self, start: int, stop: int) -> "FoundLinear":
        """Return the projection to a range of a fused projection's outputs."""
        bias = self.bias.rows(start, stop) if self.bias else None
        return attrs.evolve(self, weight=self.weight.rows(start, stop), bias=bias)


@attrs.frozen(kw_only=True)
class FoundNorm:
    """An RMS norm in the graph."""

    input: str
    weight: Constant
    eps: float


def match(graph: OnnxGraph, pattern: Pattern, value: str, bound: dict[str, str] | None = None) -> dict[str, str] | None:
    """Match the nodes that produce `value` against a pattern, ignoring casts. Return None if they do not match.

    The result maps each variable to its value, and each operator to the output of the last node that it matched.
    """
    value = graph.source(value)
    bound = bound or {}
    if isinstance(pattern, str):
        return bound | {pattern: value} if bound.get(pattern, value) == value else None
    if isinstance(pattern, float):
        return bound if graph.scalar(value) == pattern else None
    op, *operands = pattern
    node = graph.producer(value, op)
    if not node or len(node.inputs) < len(operands):
        return None
    found = _match_inputs(graph, operands, node.inputs, bound | {op: value})
    if not found and op in ("Add", "Mul"):  # These commute.
        found = _match_inputs(graph, operands, node.inputs[::-1], bound | {op: value})
    return found


def _match_inputs(
    graph: OnnxGraph, patterns: list[Pattern], inputs: tuple[str, ...], bound: dict[str, str]
) -> dict[str, str] | None:
    for pattern, value in zip(patterns, inputs, strict=False):
        found = match(graph, pattern, value, bound)
        if not found:
            return None
        bound = found
    return bound


def read_linear(graph: OnnxGraph, value: str) -> FoundLinear | None:
    """Return the projection, or the part of a fused one, that produces `value`. Return None if none does."""
    value = graph.source(value, "Reshape")
    split = graph.producer(value, "Split")
    if not split:
        return _read_whole_linear(graph, value)
    fused = _read_whole_linear(graph, split.input(0))
    return _split_part(graph, split, value, fused) if fused else None


def expect_linear(graph: OnnxGraph, value: str, what: str) -> FoundLinear:
    """Return the projection that produces `value`, or refuse the graph. `what` names it in the error."""
    if linear := read_linear(graph, value):
        return linear
    raise graph.unexpected(graph.source(value, "Reshape"), what)


def read_norm(graph: OnnxGraph, value: str) -> FoundNorm | None:
    """Return the RMS norm, fused or not, that produces `value`. Return None if none does."""
    value = graph.source(value)
    if node := graph.producer(value, "SimplifiedLayerNormalization", "RMSNormalization"):
        weight = graph.constant(node.input(1))
        if weight and value == node.outputs[0] and node.get("axis", -1) == -1:
            return FoundNorm(input=graph.source(node.input(0)), weight=as_weight(weight), eps=node.get("epsilon", 1e-5))
    for form in _NORMALISED:
        found = match(graph, ("Mul", "weight", form), value)
        if not found:
            continue
        mean = graph.producer(found["ReduceMean"])
        weight = graph.constant(found["weight"])
        eps = graph.scalar(found["eps"])
        if mean and weight and eps is not None:
            axes = graph.integers(mean.input(1)) or mean.get("axes", [0])
            if axes == [-1]:
                return FoundNorm(input=found["x"], weight=as_weight(weight), eps=eps)
    return None


def expect_norm(graph: OnnxGraph, value: str, what: str) -> FoundNorm:
    """Return the RMS norm that produces `value`, or refuse the graph. `what` names it in the error."""
    if norm := read_norm(graph, value):
        return norm
    raise graph.unexpected(value, what)


def check_settings(node: OnnxNode, **allowed: tuple[object, ...]) -> None:
    """Refuse a node if one of the named attributes is present with a value that is not allowed."""
    for name, values in allowed.items():
        if name in node.attributes and node.attributes[name] not in values:
            raise UnsupportedError(f"{node} has {name} {node.attributes[name]!r:.40}, which is not supported")


def as_weight(constant: Constant) -> Constant:
    """Return a constant for use as a weight, and refuse it if it is quantised."""
    if not constant.is_float:
        raise UnsupportedError(f"it is quantised (weights of {constant.dtype.name}), which is not supported")
    return constant


def _read_whole_linear(graph: OnnxGraph, value: str) -> FoundLinear | None:
    value = graph.source(value, "Reshape")
    bias = None
    if add := graph.producer(value, "Add"):
        for term, other in ((add.input(0), add.input(1)), (add.input(1), add.input(0))):
            if constant := graph.constant(term):
                bias = constant
                value = graph.source(other, "Reshape")

    node = graph.producer(value, "MatMul", "FusedMatMul", "Gemm")
    if not node:
        return None
    weight = graph.constant(node.input(1))
    if not weight or len(weight.shape) != 2:
        return None
    if node.get("alpha", 1.0) != 1 or node.get("beta", 1.0) != 1 or node.get("transA", 0):
        return None
    if node.input(2):  # Gemm adds a bias itself.
        gemm_bias = graph.constant(node.input(2))
        if bias or not gemm_bias:
            return None
        bias = gemm_bias

    weight = as_weight(weight if node.get("transB", 0) else weight.transposed())
    if bias and bias.shape != weight.shape[:1]:
        return None
    source = graph.source(node.input(0), "Reshape")
    return FoundLinear(input=source, weight=weight, bias=as_weight(bias) if bias else None)


def _split_part(graph: OnnxGraph, split: OnnxNode, value: str, fused: FoundLinear) -> FoundLinear:
    """Return the part of a fused projection that becomes `value`, one of the outputs of `split`."""
    width = fused.weight.shape[0]
    count = len(split.outputs)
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
