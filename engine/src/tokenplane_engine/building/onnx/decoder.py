"""Reads a graph as a decoder, from its logits back to its tokens.

Every operator on that path must have its place in the architecture, so nothing that the graph does to an
activation is dropped.
"""

import attrs

from tokenplane import checks
from tokenplane_engine.building.onnx.activations import read_activation
from tokenplane_engine.building.onnx.attention import Attention, Rotation, read_attention
from tokenplane_engine.building.onnx.blocks import Linear, Norm, as_weight, expect_linear, expect_norm, read_linear
from tokenplane_engine.building.onnx.constants import Constant
from tokenplane_engine.building.onnx.delta_net import DeltaNet, read_delta_net
from tokenplane_engine.building.onnx.graph import Graph

# A graph may keep only the last position for its LM head.
_SELECTION = ("Gather", "Slice", "Unsqueeze", "Reshape")


@attrs.frozen(kw_only=True)
class Layer:
    input_norm: Norm
    mixer: Attention | DeltaNet
    o: Linear
    mlp_norm: Norm
    gate: Linear
    up: Linear
    down: Linear
    activations: tuple[str, ...]
    """Those that the graph's is as near to as its precision tells, the nearest first."""

    def linears(self) -> dict[str, Linear]:
        output = "linear_attn.out_proj" if isinstance(self.mixer, DeltaNet) else "self_attn.o_proj"
        mlp = {"mlp.gate_proj": self.gate, "mlp.up_proj": self.up, "mlp.down_proj": self.down}
        return self.mixer.projections | {output: self.o} | mlp

    def norms(self) -> dict[str, Norm]:
        return {"input_layernorm": self.input_norm, "post_attention_layernorm": self.mlp_norm} | self.mixer.norms


@attrs.frozen(kw_only=True)
class Decoder:
    input: str
    """The graph's input of tokens or, where it has no embedding, of their vectors."""
    embedding: Constant | None
    layers: list[Layer]
    norm: Norm
    head: Linear

    def attentions(self) -> dict[int, Attention]:
        """By the numbers of their layers, as are the next."""
        return {index: layer.mixer for index, layer in enumerate(self.layers) if isinstance(layer.mixer, Attention)}

    def delta_nets(self) -> dict[int, DeltaNet]:
        return {index: layer.mixer for index, layer in enumerate(self.layers) if isinstance(layer.mixer, DeltaNet)}

    def rotations(self) -> list[Rotation]:
        """Each that differs."""
        operands = [operand for attention in self.attentions().values() for operand in (attention.q, attention.k)]
        return list(dict.fromkeys(operand.rotation for operand in operands if operand.rotation))

    def norms(self) -> dict[str, Norm]:
        """By transformers' names for the modules."""
        inner = {
            f"model.layers.{index}.{name}": norm
            for index, layer in enumerate(self.layers)
            for name, norm in layer.norms().items()
        }
        return inner | {"model.norm": self.norm}

    def tensors(self) -> dict[str, Constant]:
        """All but the embedding, by transformers' names."""
        linears = {
            f"model.layers.{index}.{name}": linear
            for index, layer in enumerate(self.layers)
            for name, linear in layer.linears().items()
        } | {"lm_head": self.head}
        modules: dict[str, Linear | Norm] = {**linears, **self.norms()}
        biases = {f"{name}.bias": linear.bias for name, linear in linears.items() if linear.bias}
        others = {
            f"model.layers.{index}.{name}": constant
            for index, net in self.delta_nets().items()
            for name, constant in net.constants.items()
        }
        return {f"{name}.weight": module.weight for name, module in modules.items()} | biases | others


def read_decoder(graph: Graph) -> Decoder:
    head = expect_linear(graph, graph.logits, "the LM head")
    norm = expect_norm(graph, graph.source(head.input, *_SELECTION), "the final RMS norm")
    hidden, layers = norm.input, list[Layer]()
    while graph.is_projected(hidden):
        layers.append(_read_layer(graph, hidden))
        hidden = layers[-1].input_norm.input
    checks.require(any(isinstance(layer.mixer, Attention) for layer in layers), "it has no attention layer")
    embedding = None
    if lookup := graph.maker(hidden, "Gather"):
        embedding = graph.constant(lookup.input(0))
        if not embedding or lookup.get("axis", 0):
            raise graph.unexpected(lookup.input(0), "the embedding table")
        hidden = graph.source(lookup.input(1), "Cast", "Reshape")
    if hidden not in graph.inputs:
        raise graph.unexpected(hidden, "the embedding of the graph's input")
    return Decoder(
        input=hidden, embedding=embedding and as_weight(embedding), layers=layers[::-1], norm=norm, head=head
    )


def _read_layer(graph: Graph, output: str) -> Layer:
    middle, down = _residual(graph, output, "the MLP's down projection")
    product = graph.maker(down.input, "Mul")
    if not product or len(product.inputs) != 2:
        raise graph.unexpected(down.input, "the product of the MLP's gate and up projections")
    gated, plain = product.inputs if read_linear(graph, product.input(1)) else product.inputs[::-1]
    up = expect_linear(graph, plain, "the MLP's up projection")
    gate, activations = read_activation(graph, gated)
    mlp_norm = _shared_norm(graph, middle, "the MLP", gate, up)

    start, o = _residual(graph, middle, "attention's output projection")
    gated_norm = graph.maker(o.input, "GatedRMSNorm")
    mixer = read_delta_net(graph, gated_norm) if gated_norm else read_attention(graph, o.input)
    input_norm = _shared_norm(graph, start, "attention", *mixer.projections.values())
    return Layer(
        input_norm=input_norm,
        mixer=mixer,
        o=o,
        mlp_norm=mlp_norm,
        gate=gate,
        up=up,
        down=down,
        activations=activations,
    )


def _residual(graph: Graph, value: str, what: str) -> tuple[str, Linear]:
    """The hidden state and the projection of which `value` is the sum."""
    add = graph.maker(value, "Add")
    if not add:
        raise graph.unexpected(value, "a residual sum")
    hidden, update = add.input(0), add.input(1)
    if read_linear(graph, hidden):
        hidden, update = update, hidden
    return graph.source(hidden), expect_linear(graph, update, what)


def _shared_norm(graph: Graph, hidden: str, block: str, first: Linear, *others: Linear) -> Norm:
    norm = expect_norm(graph, first.input, f"the RMS norm before {block}")
    for other in others:
        if other.input != first.input:
            raise graph.unexpected(other.input, f"the one RMS norm before {block}")
    if norm.input != hidden:
        raise graph.unexpected(hidden, f"the hidden state that {block} reads")
    return norm
