"""Recognises a Gated DeltaNet in ONNX Runtime's fused operators, as GenAI's builder writes it."""

import math

import attrs
import numpy as np

from tokenplane import checks
from tokenplane_engine.building.onnx.attention import head_size_of, unscaled
from tokenplane_engine.building.onnx.blocks import Linear, Norm, as_weight, check_settings, expect_linear
from tokenplane_engine.building.onnx.constants import Constant, rounding
from tokenplane_engine.building.onnx.graph import Graph, Node

_SILU = (b"silu", b"swish")


@attrs.frozen(kw_only=True)
class DeltaNet:
    projections: dict[str, Linear]
    """Of the layer's normed input, by transformers' names, as are the next two."""
    norms: dict[str, Norm]
    constants: dict[str, Constant]
    sizes: dict[str, int]
    """By the keys of config.json."""
    states: dict[str, tuple[int, ...]]
    """The graph's inputs that hold a sequence's past, each with its shape."""


def read_delta_net(graph: Graph, norm: Node) -> DeltaNet:
    """From its last node, the gated norm."""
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

    taps, scale, decay = _weight(graph, conv.input(1)), _weight(graph, norm.input(1)), _weight(graph, gates.input(2))
    checks.require(len(taps.shape) == 3, f"{conv} has a weight of shape {list(taps.shape)}")
    key_heads, heads = rule.get("q_num_heads", 0), rule.get("kv_num_heads", 0)
    key_size = _key_size(graph, rule, split)
    checks.require(
        graph.integers(split.input(1)) == [key_heads * key_size] * 2 + [heads * scale.size],
        f"{split} does not divide the convolution's outputs as the heads of {rule} need",
    )
    inputs = {
        "qkv": graph.source(conv.input(0), "Transpose"),
        "z": norm.input(2),
        "a": gates.input(0),
        "b": gates.input(3),
    }
    return DeltaNet(
        projections={
            f"linear_attn.in_proj_{name}": expect_linear(graph, value, f"Gated DeltaNet's projection {name}")
            for name, value in inputs.items()
        },
        norms={"linear_attn.norm": Norm(input=norm.input(0), weight=scale, eps=norm.get("epsilon", 1e-5))},
        constants={
            "linear_attn.conv1d.weight": taps,
            "linear_attn.dt_bias": _weight(graph, gates.input(1)),
            "linear_attn.A_log": decay.mapped(lambda data: np.log(-data)),
        },
        sizes={
            "linear_num_key_heads": key_heads,
            "linear_num_value_heads": heads,
            "linear_key_head_dim": key_size,
            "linear_value_head_dim": scale.size,
            "linear_conv_kernel_dim": taps.shape[2],
        },
        states={conv.input(3): (taps.shape[0], taps.shape[2] - 1), rule.input(3): (heads, key_size, scale.size)},
    )


def _key_size(graph: Graph, rule: Node, split: Node) -> int:
    """Each head of the queries and of the keys has length 1, and their product is scaled as in attention."""
    (queries, factor), sizes = unscaled(graph, rule.input(0)), set[int | None]()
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
    total = (factor or math.nan) * (rule.get("scale", 0.0) or size**-0.5)
    is_usual = math.isclose(total, size**-0.5, rel_tol=rounding(graph.precision) + 1e-6)
    checks.require(is_usual, f"{rule} scales its queries by {total:.6g}, not by {size**-0.5:.6g}")
    return size


def _expect(graph: Graph, value: str, output: int, op: str, what: str) -> Node:
    """The node of `op` of which `value` is that output."""
    node = graph.maker(value := graph.source(value), op)
    if not node or node.outputs.index(value) != output:
        raise graph.unexpected(value, what)
    return node


def _weight(graph: Graph, value: str) -> Constant:
    if constant := graph.constant(value):
        return as_weight(constant)
    raise graph.unexpected(value, "a weight of Gated DeltaNet")
