"""Recognises a Gated DeltaNet in ONNX Runtime's fused operators, as GenAI's builder writes it."""

import math

import attrs
import numpy as np

from tokenplane import checks
from tokenplane_engine.building.onnx.attention import head_size_of, strip_scale
from tokenplane_engine.building.onnx.constants import Constant, rounding_error
from tokenplane_engine.building.onnx.graph import OnnxGraph, OnnxNode
from tokenplane_engine.building.onnx.patterns import FoundLinear, FoundNorm, as_weight, check_settings, expect_linear

_SILU = (b"silu", b"swish")


@attrs.frozen(kw_only=True)
class FoundDeltaNet:
    """One layer's Gated DeltaNet in the graph. Its modules and tensors have their names in transformers."""

    projections: dict[str, FoundLinear]
    """The projections of the layer's normalised input."""
    norms: dict[str, FoundNorm]
    constants: dict[str, Constant]
    sizes: dict[str, int]
    """Its head counts and sizes, by their keys in config.json."""
    states: dict[str, tuple[int, ...]]
    """The graph inputs that hold a sequence's recurrent state, each with its shape."""


def read_delta_net(graph: OnnxGraph, norm: OnnxNode) -> FoundDeltaNet:
    """Read a Gated DeltaNet backwards from its last node, the gated norm."""
    check_settings(norm, activation=_SILU)
    rule = _expect(graph, norm.input(0), 0, "LinearAttention", "the gated delta rule")
    check_settings(rule, update_rule=(b"gated_delta",), state_window=(0,))
    gates = _expect(graph, rule.input(4), 0, "LinearAttentionGate", "the delta rule's decay")
    if _expect(graph, rule.input(5), 1, "LinearAttentionGate", "the delta rule's rate") is not gates:
        raise graph.unexpected(rule.input(5), "the delta rule's rate")
    split = _expect(graph, rule.input(2), 2, "Split", "the convolution's values")
    conv = _expect(graph, graph.source(split.input(0), "Transpose"), 0, "CausalConvWithState", "the convolution")
    check_settings(conv, ndim=(1,), dilation=(1,), channels_last=(0,), state_window=(0,))
    checks.require(conv.get("activation", b"none") in _SILU, f"{conv} does not end in a SiLU")
    bias = _weight(graph, conv.input(2)) if conv.input(2) else None
    checks.require(not bias or not bias.load().any(), f"{conv} has a bias, which Gated DeltaNet has not")

    conv_weight = _weight(graph, conv.input(1))
    norm_weight = _weight(graph, norm.input(1))
    decay = _weight(graph, gates.input(2))
    checks.require(len(conv_weight.shape) == 3, f"{conv} has a weight of shape {list(conv_weight.shape)}")
    channels, _, kernel_size = conv_weight.shape
    key_heads = rule.get("q_num_heads", 0)
    value_heads = rule.get("kv_num_heads", 0)
    key_size = _key_size(graph, rule, split)
    value_size = norm_weight.size
    checks.require(
        graph.integers(split.input(1)) == [key_heads * key_size, key_heads * key_size, value_heads * value_size],
        f"{split} does not divide the convolution's outputs as the heads of {rule} need",
    )
    inputs = {
        "qkv": graph.source(conv.input(0), "Transpose"),
        "z": norm.input(2),
        "a": gates.input(0),
        "b": gates.input(3),
    }
    return FoundDeltaNet(
        projections={
            f"linear_attn.in_proj_{name}": expect_linear(graph, value, f"Gated DeltaNet's projection {name}")
            for name, value in inputs.items()
        },
        norms={"linear_attn.norm": FoundNorm(input=norm.input(0), weight=norm_weight, eps=norm.get("epsilon", 1e-5))},
        constants={
            "linear_attn.conv1d.weight": conv_weight,
            "linear_attn.dt_bias": _weight(graph, gates.input(1)),
            "linear_attn.A_log": decay.mapped(lambda data: np.log(-data)),
        },
        sizes={
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": key_size,
            "linear_value_head_dim": value_size,
            "linear_conv_kernel_dim": kernel_size,
        },
        states={conv.input(3): (channels, kernel_size - 1), rule.input(3): (value_heads, key_size, value_size)},
    )


def _key_size(graph: OnnxGraph, rule: OnnxNode, split: OnnxNode) -> int:
    """Return the size of a key head. Check that queries and keys are L2-normalised, and scaled as in attention."""
    queries, factor = strip_scale(graph, rule.input(0))
    sizes: set[int | None] = set()
    for index, (value, what) in enumerate(((queries, "unit queries"), (rule.input(1), "unit keys"))):
        unit = _expect(graph, graph.source(value, "Reshape"), 0, "LpNormalization", what)
        check_settings(unit, axis=(-1,), p=(2,))
        heads = _expect(graph, unit.input(0), 0, "Reshape", what)
        if graph.source(heads.input(0)) != split.outputs[index]:
            raise graph.unexpected(heads.input(0), what)
        sizes.add(head_size_of(graph, heads))
    size = sizes.pop()
    if sizes or not size:
        raise graph.unexpected(rule.input(1), "keys of the queries' size")
    usual_scale = size**-0.5
    scale = (factor or math.nan) * (rule.get("scale", 0.0) or usual_scale)
    is_usual = math.isclose(scale, usual_scale, rel_tol=rounding_error(graph.precision) + 1e-6)
    checks.require(is_usual, f"{rule} scales its queries by {scale:.6g}, not by {usual_scale:.6g}")
    return size


def _expect(graph: OnnxGraph, value: str, output: int, op: str, what: str) -> OnnxNode:
    """Return the `op` node whose output number `output` is `value`, or refuse the graph."""
    value = graph.source(value)
    node = graph.producer(value, op)
    if not node or node.outputs.index(value) != output:
        raise graph.unexpected(value, what)
    return node


def _weight(graph: OnnxGraph, value: str) -> Constant:
    if constant := graph.constant(value):
        return as_weight(constant)
    raise graph.unexpected(value, "a weight of Gated DeltaNet")
