"""Recognises attention, fused or made of basic operators, from the value that enters the output projection."""

import math

import attrs

from tokenplane import UnsupportedError, checks
from tokenplane_engine.building.onnx.graph import OnnxGraph, OnnxNode
from tokenplane_engine.building.onnx.patterns import (
    FoundLinear,
    FoundNorm,
    Pattern,
    as_weight,
    check_settings,
    expect_linear,
    match,
    read_linear,
    read_norm,
)

_LAYOUT = ("Reshape", "Transpose", "Unsqueeze", "Squeeze", "Expand", "Tile")
_ROTATION: Pattern = ("Add", ("Mul", "x", "cos"), ("Mul", ("Concat", ("Neg", ("Slice", "x")), ("Slice", "x")), "sin"))
# Attributes of the fused operators that would change the result, each with the values that leave it unchanged.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "softcap": (0,), "smooth_softmax": (0, -1), "rotary_interleaved": (0,), "causal": (1,),
    "k_quant_type": (b"NONE",), "v_quant_type": (b"NONE",),
}  # fmt: skip
# Inputs of GroupQueryAttention that are not supported, by index.
_UNSUPPORTED_INPUTS = {10: "an attention bias", 11: "attention sinks", 12: "a quantised cache", 13: "a quantised cache"}
# A sliding mask computes `key <comparison> query - distance`. The window is that distance plus this number.
_COMPARISONS = {"Greater": 0, "LessOrEqual": 0, "GreaterOrEqual": 1, "Less": 1}


@attrs.frozen(kw_only=True)
class FoundRotation:
    """A rotary embedding in the graph, given by the names of the values that it reads."""

    cos: str
    sin: str
    positions: str = ""
    """The position ids. It is empty unless the operator indexes the tables itself."""
    sections: tuple[int, ...] = ()
    """How many rotary pairs belong to time, height and width, if the operator says so."""


@attrs.define(kw_only=True)
class Operand:
    """The queries, keys or values: their projection, and what is done to them after it."""

    linear: FoundLinear
    norm: FoundNorm | None = None
    rotation: FoundRotation | None = None
    gates: str = ""
    """The value that holds the output gates, if the projection makes one beside each head."""
    head_size: int | None = None
    scale: float | None = 1.0
    """The factor that they are multiplied by. It is None if the graph computes it from a shape."""

    @property
    def width(self) -> int:
        """The size of all heads together, without their gates."""
        outputs = self.linear.weight.shape[0]
        return outputs // 2 if self.gates else outputs


@attrs.frozen(kw_only=True)
class FoundAttention:
    """One layer's attention in the graph, without its output projection."""

    q: Operand
    k: Operand
    v: Operand
    scale: float | None
    """The total factor on the scores. It is None if the graph computes it from a shape."""
    window: int | None
    mask: str
    """The value that holds the mask. It is empty if the operator is causal by itself."""

    @property
    def projections(self) -> dict[str, FoundLinear]:
        """The projections of the layer's normalised input, by their names in transformers."""
        return {"self_attn.q_proj": self.q.linear, "self_attn.k_proj": self.k.linear, "self_attn.v_proj": self.v.linear}

    @property
    def norms(self) -> dict[str, FoundNorm]:
        """The norms of the query and key heads, by their names in transformers."""
        norms = {"self_attn.q_norm": self.q.norm, "self_attn.k_norm": self.k.norm}
        return {name: norm for name, norm in norms.items() if norm}


def read_attention(graph: OnnxGraph, value: str) -> FoundAttention:
    """Read the attention that produces `value`, with its output gate if it has one."""
    gated = match(graph, ("Mul", "attended", ("Sigmoid", "gates")), value)
    if gated:
        attention = _read_ungated(graph, gated["attended"])
        gates = graph.source(gated["gates"], "Reshape")
    else:
        attention = _read_ungated(graph, value)
        gates = ""
    if gates != attention.q.gates:
        raise graph.unexpected(value, "attention, gated by what the queries' projection makes beside them,")
    return attention


def _read_ungated(graph: OnnxGraph, value: str) -> FoundAttention:
    value = graph.source(value, *_LAYOUT)
    node = graph.producer(value, "GroupQueryAttention", "MultiHeadAttention", "Attention", "MatMul")
    if not node or value != node.outputs[0] or (node.op == "Attention" and node.is_contrib):
        raise graph.unexpected(value, "attention")
    check_settings(node, **_NEUTRAL)
    if node.op == "MatMul":
        return _read_unfused(graph, node)
    if node.op == "GroupQueryAttention":
        return _read_group_query(graph, node)
    return _read_multi_head(graph, node)


def _read_multi_head(graph: OnnxGraph, node: OnnxNode) -> FoundAttention:
    """Read ONNX Runtime's MultiHeadAttention, or the standard Attention operator."""
    if node.is_contrib and node.input(3):
        raise UnsupportedError(f"{node} adds the projections' biases itself, which is not supported")
    mask = node.input(5 if node.is_contrib else 3)
    is_causal = node.get("unidirectional", node.get("is_causal", 0))
    if not mask and not is_causal:
        raise UnsupportedError(f"{node} is not causal: use a causal language model")
    q, k, v = (_read_operand(graph, node.input(index)) for index in range(3))
    heads = node.get("num_heads", node.get("q_num_heads", 0))
    if heads > 0:
        q.head_size = q.width // heads
    return _assemble(q, k, v, node.get("scale", 0.0) or None, _read_window(graph, mask), mask)


def _assemble(q: Operand, k: Operand, v: Operand, scale: float | None, window: int | None, mask: str) -> FoundAttention:
    """Check the three operands, and combine their scales with the scale on the scores."""
    checks.require(v.scale == 1 and not v.norm and not v.rotation, "attention's values are scaled, normed or rotated")
    checks.require(not k.gates and not v.gates, "attention's keys or values are half of their projection")
    factors = (q.scale, k.scale, scale)
    known_product = math.prod(factor for factor in factors if factor is not None)
    if None in factors:
        checks.require(known_product == 1, "attention's scores are scaled twice")
        return FoundAttention(q=q, k=k, v=v, scale=None, window=window, mask=mask)
    return FoundAttention(q=q, k=k, v=v, scale=known_product, window=window, mask=mask)


def _read_group_query(graph: OnnxGraph, node: OnnxNode) -> FoundAttention:
    """Read a GroupQueryAttention, which may also normalise and rotate the heads."""
    for index, what in _UNSUPPORTED_INPUTS.items():
        if node.input(index):
            raise UnsupportedError(f"{node} has {what}, which is not supported")
    heads = node.get("num_heads", 0)
    kv_heads = node.get("kv_num_heads", 0)
    checks.require(heads > 0 and kv_heads > 0, f"{node} has no heads")
    if node.input(1):
        q, k, v = (_read_operand(graph, node.input(index)) for index in range(3))
    else:
        packed = expect_linear(graph, node.input(0), "the projection to queries, keys and values")
        width = packed.weight.shape[0]
        all_heads = heads + 2 * kv_heads
        keys_start = width * heads // all_heads
        values_start = width * (heads + kv_heads) // all_heads
        q = Operand(linear=packed.part(0, keys_start))
        k = Operand(linear=packed.part(keys_start, values_start))
        v = Operand(linear=packed.part(values_start, width))

    norm_weights, epsilons = head_norms_of(node)
    for operand, count, norm_weight, eps in zip((q, k), (heads, kv_heads), norm_weights, epsilons, strict=True):
        checks.require(operand.width % count == 0, f"{node} has {count} heads, which do not divide their projection")
        operand.head_size = operand.width // count
        if norm_weight:
            weight = graph.constant(norm_weight)
            if not weight or operand.norm or operand.rotation:
                raise graph.unexpected(norm_weight, "the weight of a head norm")
            operand.norm = FoundNorm(input="", weight=as_weight(weight), eps=eps)
        if node.get("do_rotary", 0):
            checks.require(not operand.rotation, f"{node} rotates heads that are rotated already")
            operand.rotation = FoundRotation(cos=node.input(7), sin=node.input(8), positions=node.input(9))
    window = node.get("local_window_size", -1)
    return _assemble(q, k, v, node.get("scale", 0.0) or None, window if window > 0 else None, mask="")


def head_norms_of(node: OnnxNode) -> tuple[list[str], list[float]]:
    """Return the weights and the epsilons of a GroupQueryAttention's query norm and key norm.

    A weight's name is empty if there is no such norm.
    """
    shared_eps = node.get("qk_norm_epsilon", 1e-6)
    weights = [node.input(14), node.input(15)]
    epsilons = [node.get("q_norm_epsilon", shared_eps), node.get("k_norm_epsilon", shared_eps)]
    return weights, epsilons


def _read_unfused(graph: OnnxGraph, weighted_sum: OnnxNode) -> FoundAttention:
    """Read `softmax(mask(q @ k.T * scale)) @ v`, starting from its last MatMul."""
    probabilities = graph.source(weighted_sum.input(0))
    nan_guard = match(graph, ("Where", ("IsNaN", "probabilities"), 0.0, "probabilities"), probabilities)
    if nan_guard:
        probabilities = nan_guard["probabilities"]
    softmax = graph.producer(probabilities, "Softmax")
    if not softmax or softmax.get("axis", -1) not in (-1, 3):
        raise graph.unexpected(probabilities, "attention's softmax")

    masking = graph.producer(graph.source(softmax.input(0)), "Add", "Where")
    masking_inputs = masking.inputs if masking else ()
    scores = [name for name in masking_inputs if graph.is_projected(name)]
    if len(scores) != 1:
        raise graph.unexpected(softmax.input(0), "the causal mask")
    mask = next((name for name in masking_inputs if name not in scores), "")

    raw_scores, scale = strip_scale(graph, scores[0])
    product = graph.producer(raw_scores, "MatMul", "FusedMatMul")
    if not product:
        raise graph.unexpected(raw_scores, "the product of queries and keys")
    q = _read_operand(graph, product.input(0))
    k = _read_operand(graph, product.input(1))
    v = _read_operand(graph, weighted_sum.input(1))
    if scale:
        scale *= product.get("alpha", 1.0)
    return _assemble(q, k, v, scale, _read_window(graph, mask), mask)


def strip_scale(graph: OnnxGraph, value: str) -> tuple[str, float | None]:
    """Walk back through products with scalars. Return the value before them, and their total factor.

    The factor is None if the graph computes it from a shape.
    """
    scale: float | None = 1.0
    while True:
        value = graph.source(value)
        node = graph.producer(value, "Mul", "Div")
        if not node or len(node.inputs) != 2:
            return value, scale
        scaled, factor = node.inputs
        if node.op == "Mul" and not graph.is_projected(scaled):
            scaled, factor = factor, scaled
        number = graph.scalar(factor)
        if number:
            if scale:
                scale = scale * number if node.op == "Mul" else scale / number
        elif graph.producer(graph.source(factor), "Sqrt") and not graph.is_projected(factor):
            scale = None
        else:
            return value, scale
        value = scaled


def _read_operand(graph: OnnxGraph, value: str) -> Operand:
    """Walk back to the projection, through a scale, the KV cache, the rotation and the head norm."""
    scale: float | None = 1.0
    norm: FoundNorm | None = None
    rotation: FoundRotation | None = None
    head_size: int | None = None
    while True:
        value = graph.source(value)
        node = graph.producer(value)
        if not node:
            raise graph.unexpected(value, "a projection of attention")
        before_scale, factor = strip_scale(graph, value)
        if node.op in _LAYOUT:
            head_size = head_size_of(graph, node) or head_size
            value = node.input(0)
            continue

        gated_size = _gated_head_size(graph, node) if value == node.outputs[0] else None
        if gated_size:
            linear = expect_linear(graph, node.input(0), "the projection to queries and gates")
            gates = node.outputs[1]
            return Operand(linear=linear, norm=norm, rotation=rotation, gates=gates, head_size=gated_size, scale=scale)
        if projection := read_linear(graph, value):
            return Operand(linear=projection, norm=norm, rotation=rotation, head_size=head_size, scale=scale)
        if norm:  # Only changes of layout may come between the projection and the head norm.
            raise graph.unexpected(value, "a projection of attention")

        norm = read_norm(graph, value)
        projected_inputs = [name for name in node.inputs if graph.is_projected(name)]
        if norm:
            value = norm.input
        elif before_scale != value:
            value = before_scale
            if scale:
                scale = None if factor is None else scale * factor
        elif node.op == "Concat" and len(projected_inputs) == 1:  # It appends to the KV cache.
            value = projected_inputs[0]
        else:
            rotated = None if rotation else _read_rotation(graph, node)
            if not rotated:
                raise graph.unexpected(value, "a projection of attention")
            value, rotation = rotated


def _gated_head_size(graph: OnnxGraph, node: OnnxNode) -> int | None:
    """Return the size of a query head, if the node splits each head evenly into a query and a gate."""
    if node.op != "Split" or len(node.outputs) != 2:
        return None
    reshape = graph.producer(graph.source(node.input(0)))
    size = head_size_of(graph, reshape) if reshape else None
    if not size or node.get("axis", 0) not in (-1, 3):
        return None
    is_even = graph.integers(node.input(1)) in (None, [size / 2, size / 2])
    return size // 2 if is_even else None


def _read_rotation(graph: OnnxGraph, node: OnnxNode) -> tuple[str, FoundRotation] | None:
    """Return the value that the node rotates and the rotation, or None if it is not a rotary embedding."""
    if node.op in ("RotaryEmbedding", "MRotaryEmbedding"):
        check_settings(node, interleaved=(0,), scale=(1,))
        indices = (2, 3, 1) if node.is_contrib else (1, 2, 3)
        cos, sin, positions = (node.input(index) for index in indices)
        sections = tuple(node.get("mrope_section", list[int]()))
        checks.require(not sections or node.get("mrope_layout", 0) == 1, f"{node} does not interleave its three axes")
        return node.input(0), FoundRotation(cos=cos, sin=sin, positions=positions, sections=sections)
    found = match(graph, _ROTATION, node.outputs[0])
    if not found:
        return None
    return found["x"], FoundRotation(cos=found["cos"], sin=found["sin"])


def head_size_of(graph: OnnxGraph, node: OnnxNode) -> int | None:
    """Return the last size of a Reshape to four axes, or None if the node is none or that size is not constant."""
    if node.op != "Reshape":
        return None
    sizes: list[float | None] = []
    concat = graph.producer(node.input(1), "Concat")
    if concat:
        for name in concat.inputs:
            sizes.extend(graph.integers(name) or [graph.scalar(name)])
    else:
        sizes.extend(graph.integers(node.input(1)) or [])
    last = sizes[-1] if len(sizes) == 4 else None
    return int(last) if last and 0 < last < 2**31 else None


def _read_window(graph: OnnxGraph, mask: str) -> int | None:
    """Return a mask's sliding window, if it has one.

    A sliding mask compares each key's position with the query's position minus a constant.
    """
    windows = []
    for value in graph.ancestry(mask):
        comparison = graph.producer(value, *_COMPARISONS)
        if not comparison:
            continue
        for side, name in enumerate(comparison.inputs):
            distance = _subtracted_constant(graph, name)
            if distance > 0:
                extra = _COMPARISONS[comparison.op]
                if side == 0:  # The query is on the left, which mirrors the comparison.
                    extra = 1 - extra
                windows.append(distance + extra)
    return min(windows, default=None)


def _subtracted_constant(graph: OnnxGraph, value: str) -> int:
    """Return `c` if `value` is computed as `x - c`, and otherwise 0."""
    shift = graph.producer(graph.source(value, *_LAYOUT, "Cast"), "Sub", "Add")
    if not shift:
        return 0
    number = graph.scalar(shift.input(1))
    if not number or not math.isfinite(number):
        return 0
    return int(number if shift.op == "Sub" else -number)
