"""Recognises attention, fused or spelled out, from the value that enters the output projection."""

import math

import attrs

from tokenplane import UnsupportedError, checks
from tokenplane_engine.building.onnx.blocks import (
    Linear,
    Norm,
    Pattern,
    as_weight,
    check_settings,
    expect_linear,
    match,
    read_linear,
    read_norm,
)
from tokenplane_engine.building.onnx.graph import Graph, Node

_LAYOUT = ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Expand", "Tile")
_ROTATION: Pattern = ("Add", ("Mul", "x", "cos"), ("Mul", ("Concat", ("Neg", ("Slice", "x")), ("Slice", "x")), "sin"))
# Settings of the fused operators that change the result, each with the values at which it does not.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "softcap": (0,), "smooth_softmax": (0, -1), "rotary_interleaved": (0,), "causal": (1,),
    "k_quant_type": (b"NONE",), "v_quant_type": (b"NONE",),
}  # fmt: skip
_GROUPED_EXTRAS = {10: "an attention bias", 11: "attention sinks", 12: "a quantised cache", 13: "a quantised cache"}
# For a comparison of a key's position with the query's less a constant: what to add to that for the window.
_COMPARISONS = {"Greater": 0, "LessOrEqual": 0, "GreaterOrEqual": 1, "Less": 1}


@attrs.frozen(kw_only=True)
class Rotation:
    cos: str
    sin: str
    positions: str = ""
    """Empty unless the operator looks its tables up itself."""
    sections: tuple[int, ...] = ()
    """The pairs that time, height and width have, where the operator says."""


@attrs.define(kw_only=True)
class Operand:
    """The queries, keys or values, and what is done to them after their projection."""

    linear: Linear
    norm: Norm | None = None
    rotation: Rotation | None = None
    gates: str = ""
    """Where the projection makes a gate beside each head, the value that holds those."""
    head_size: int | None = None
    scale: float | None = 1.0
    """None if the graph works it out as it runs, as for the head size."""

    @property
    def width(self) -> int:
        return self.linear.weight.shape[0] // (2 if self.gates else 1)


@attrs.frozen(kw_only=True)
class Attention:
    q: Operand
    k: Operand
    v: Operand
    scale: float | None
    """Of the scores, in all. None if the graph works it out as it runs."""
    window: int | None
    mask: str
    """Empty if the operator is causal by itself."""

    @property
    def projections(self) -> dict[str, Linear]:
        """Of the layer's normed input, by transformers' names."""
        return {
            f"self_attn.{name}_proj": each.linear for name, each in zip("qkv", (self.q, self.k, self.v), strict=True)
        }

    @property
    def norms(self) -> dict[str, Norm]:
        return {
            name: each.norm for name, each in (("self_attn.q_norm", self.q), ("self_attn.k_norm", self.k)) if each.norm
        }


def read_attention(graph: Graph, value: str) -> Attention:
    gated = match(graph, ("Mul", "attended", ("Sigmoid", "gates")), value)
    attention = _ungated(graph, gated["attended"] if gated else value)
    if (graph.source(gated["gates"], "Reshape") if gated else "") != attention.q.gates:
        raise graph.unexpected(value, "attention, gated by what the queries' projection makes beside them,")
    return attention


def _ungated(graph: Graph, value: str) -> Attention:
    value = graph.source(value, *_LAYOUT)
    node = graph.maker(value, "GroupQueryAttention", "MultiHeadAttention", "Attention", "MatMul")
    if not node or value != node.outputs[0] or (node.op == "Attention" and node.is_contrib):
        raise graph.unexpected(value, "attention")
    check_settings(node, **_NEUTRAL)
    if node.op == "MatMul":
        return _spelled_out(graph, node)
    if node.op == "GroupQueryAttention":
        return _grouped(graph, node)
    if node.is_contrib and node.input(3):
        raise UnsupportedError(f"{node} adds the projections' biases itself, which is not supported")
    mask, is_causal = node.input(5 if node.is_contrib else 3), node.get("unidirectional", node.get("is_causal", 0))
    if not mask and not is_causal:
        raise UnsupportedError(f"{node} is not causal: use a causal language model")
    q, k, v = (_operand(graph, node.input(index)) for index in range(3))
    if (heads := node.get("num_heads", node.get("q_num_heads", 0))) > 0:
        q.head_size = q.width // heads
    return _joined(q, k, v, node.get("scale", 0.0) or None, _window(graph, mask), mask)


def _joined(q: Operand, k: Operand, v: Operand, scale: float | None, window: int | None, mask: str) -> Attention:
    factors = [factor for factor in (q.scale, k.scale, scale) if factor is not None]
    checks.require(v.scale == 1 and not v.norm and not v.rotation, "attention's values are scaled, normed or rotated")
    checks.require(not k.gates and not v.gates, "attention's keys or values are half of their projection")
    if len(factors) < 3:
        checks.require(math.prod(factors) == 1, "attention's scores are scaled twice")
    return Attention(q=q, k=k, v=v, scale=math.prod(factors) if len(factors) == 3 else None, window=window, mask=mask)


def _grouped(graph: Graph, node: Node) -> Attention:
    for index, what in _GROUPED_EXTRAS.items():
        if node.input(index):
            raise UnsupportedError(f"{node} has {what}, which is not supported")
    heads, kv_heads = node.get("num_heads", 0), node.get("kv_num_heads", 0)
    checks.require(heads > 0 and kv_heads > 0, f"{node} has no heads")
    if node.input(1):
        q, k, v = (_operand(graph, node.input(index)) for index in range(3))
    else:
        packed = expect_linear(graph, node.input(0), "the projection to queries, keys and values")
        width = packed.weight.shape[0]
        first, second = (width * count // (heads + 2 * kv_heads) for count in (heads, heads + kv_heads))
        q, k, v = (Operand(linear=packed.part(*ends)) for ends in ((0, first), (first, second), (second, width)))
    for operand, count, norm, eps in zip((q, k), (heads, kv_heads), *head_norms_of(node), strict=True):
        operand.head_size, rest = divmod(operand.width, count)
        checks.require(not rest, f"{node} has {count} heads, which do not divide their projection")
        if norm:
            if not (weight := graph.constant(norm)) or operand.norm or operand.rotation:
                raise graph.unexpected(norm, "the weight of a head norm")
            operand.norm = Norm(input="", weight=as_weight(weight), eps=eps)
        if node.get("do_rotary", 0):
            checks.require(not operand.rotation, f"{node} rotates heads that are rotated already")
            operand.rotation = Rotation(cos=node.input(7), sin=node.input(8), positions=node.input(9))
    window = node.get("local_window_size", -1)
    return _joined(q, k, v, node.get("scale", 0.0) or None, window if window > 0 else None, "")


def head_norms_of(grouped: Node) -> tuple[list[str], list[float]]:
    """The weights, which are empty if it has none, and the epsilons, for the queries and for the keys."""
    shared = grouped.get("qk_norm_epsilon", 1e-6)
    return [grouped.input(14), grouped.input(15)], [grouped.get(f"{name}_norm_epsilon", shared) for name in "qk"]


def _spelled_out(graph: Graph, mixing: Node) -> Attention:
    shares = graph.source(mixing.input(0))
    if found := match(graph, ("Where", ("IsNaN", "shares"), 0.0, "shares"), shares):
        shares = found["shares"]
    softmax = graph.maker(shares, "Softmax")
    if not softmax or softmax.get("axis", -1) not in (-1, 3):
        raise graph.unexpected(shares, "attention's softmax")
    masking = graph.maker(graph.source(softmax.input(0)), "Add", "Where")
    scores = [name for name in masking.inputs if graph.is_projected(name)] if masking else []
    if not masking or len(scores) != 1:
        raise graph.unexpected(softmax.input(0), "the causal mask")
    mask = next((name for name in masking.inputs if name not in scores), "")
    value, scale = unscaled(graph, scores[0])
    product = graph.maker(value, "MatMul", "FusedMatMul")
    if not product:
        raise graph.unexpected(value, "the product of queries and keys")
    q, k, v = (_operand(graph, name) for name in (product.input(0), product.input(1), mixing.input(1)))
    return _joined(q, k, v, scale and scale * product.get("alpha", 1.0), _window(graph, mask), mask)


def unscaled(graph: Graph, value: str) -> tuple[str, float | None]:
    """What `value` is a multiple of, and the factor: None if that is worked out from a shape."""
    scale: float | None = 1.0
    while (node := graph.maker(value := graph.source(value), "Mul", "Div")) and len(node.inputs) == 2:
        scaled, factor = node.inputs if node.op == "Div" or graph.is_projected(node.input(0)) else node.inputs[::-1]
        if number := graph.scalar(factor):
            scale = scale and (scale * number if node.op == "Mul" else scale / number)
        elif graph.maker(graph.source(factor), "Sqrt") and not graph.is_projected(factor):
            scale = None
        else:
            break
        value = scaled
    return value, scale


def _operand(graph: Graph, value: str) -> Operand:
    """Walks back to the projection: through a scale, the cache, the rotation and the head norm, in that order."""
    scale: float | None = 1.0
    norm = rotation = head_size = None
    while True:
        value = graph.source(value)
        node, (inner, factor) = graph.maker(value), unscaled(graph, value)
        fresh = [name for name in node.inputs if graph.is_projected(name)] if node else []
        if node and node.op in _LAYOUT:
            head_size = head_size_of(graph, node) or head_size
            value = node.input(0)
        elif node and value == node.outputs[0] and (half := _halved_heads(graph, node)):
            linear = expect_linear(graph, node.input(0), "the projection to queries and gates")
            gates = node.outputs[1]
            return Operand(linear=linear, norm=norm, rotation=rotation, gates=gates, head_size=half, scale=scale)
        elif plain := read_linear(graph, value):
            return Operand(linear=plain, norm=norm, rotation=rotation, head_size=head_size, scale=scale)
        elif not norm and (norm := read_norm(graph, value)):
            value = norm.input
        elif norm or not node:
            raise graph.unexpected(value, "a projection of attention")
        elif inner != value:
            value, scale = inner, scale and factor and scale * factor
        elif node.op == "Concat" and len(fresh) == 1:
            (value,) = fresh
        elif not rotation and (rotated := _rotation(graph, node)):
            value, rotation = rotated
        else:
            raise graph.unexpected(value, "a projection of attention")


def _halved_heads(graph: Graph, node: Node) -> int | None:
    """The size of each half, if the node cuts each head in two."""
    heads = graph.maker(graph.source(node.input(0))) if node.op == "Split" and len(node.outputs) == 2 else None
    size = (heads and head_size_of(graph, heads)) or 0
    is_even = size and node.get("axis", 0) in (-1, 3) and graph.integers(node.input(1)) in (None, [size / 2] * 2)
    return size // 2 if is_even else None


def _rotation(graph: Graph, node: Node) -> tuple[str, Rotation] | None:
    """What the node rotates, and by what."""
    if node.op in ("RotaryEmbedding", "MRotaryEmbedding"):
        check_settings(node, interleaved=(0,), scale=(1,))
        cos, sin, positions = map(node.input, (2, 3, 1) if node.is_contrib else (1, 2, 3))
        sections = tuple(node.get("mrope_section", list[int]()))
        checks.require(not sections or node.get("mrope_layout", 0) == 1, f"{node} does not interleave its three axes")
        return node.input(0), Rotation(cos=cos, sin=sin, positions=positions, sections=sections)
    found = match(graph, _ROTATION, node.outputs[0])
    return (found["x"], Rotation(cos=found["cos"], sin=found["sin"])) if found else None


def head_size_of(graph: Graph, node: Node) -> int | None:
    """The last size of a reshape to four axes, if that is a constant."""
    if node.op != "Reshape":
        return None
    sizes: list[float | None] = list(graph.integers(node.input(1)) or [])
    if joined := graph.maker(node.input(1), "Concat"):
        parts = [list[float | None](graph.integers(name) or ()) or [graph.scalar(name)] for name in joined.inputs]
        sizes = [size for part in parts for size in part]
    return int(last) if len(sizes) == 4 and (last := sizes[-1]) and 0 < last < 2**31 else None


def _window(graph: Graph, mask: str) -> int | None:
    """A sliding mask compares each key's position with the query's less a constant."""
    windows = []
    for node in filter(None, (graph.maker(value, *_COMPARISONS) for value in graph.ancestry(mask))):
        for side, name in enumerate(node.inputs):
            shift = graph.maker(graph.source(name, *_LAYOUT, "Cast"), "Sub", "Add")
            if shift and (number := graph.scalar(shift.input(1))) and math.isfinite(number):
                distance = int(number if shift.op == "Sub" else -number)
                if distance > 0:
                    windows.append(distance + (_COMPARISONS[node.op] if side else 1 - _COMPARISONS[node.op]))
    return min(windows, default=None)
