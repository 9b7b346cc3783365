"""Reads a graph as a decoder, from its logits back to its tokens.

Every operator on that path must have its place in the architecture, so nothing that the graph does to an
activation is dropped.
"""

import attrs

from tokenplane import checks
from tokenplane_engine.building.onnx.activations import read_activation
from tokenplane_engine.building.onnx.attention import FoundAttention, FoundRotation, read_attention
from tokenplane_engine.building.onnx.constants import Constant
from tokenplane_engine.building.onnx.delta_net import FoundDeltaNet, read_delta_net
from tokenplane_engine.building.onnx.graph import OnnxGraph
from tokenplane_engine.building.onnx.patterns import (
    FoundLinear,
    FoundNorm,
    as_weight,
    expect_linear,
    expect_norm,
    read_linear,
)

# A graph may keep only the last position for its LM head.
_SELECTION = ("Gather", "Slice", "Unsqueeze", "Reshape")


@attrs.frozen(kw_only=True)
class FoundLayer:
    """One decoder layer in the graph: attention or a Gated DeltaNet, and then a gated MLP."""

    input_norm: FoundNorm
    mixer: FoundAttention | FoundDeltaNet
    o: FoundLinear
    mlp_norm: FoundNorm
    gate: FoundLinear
    up: FoundLinear
    down: FoundLinear
    activations: tuple[str, ...]
    """The activations that match the graph's within its precision, the closest first."""

    def linears(self) -> dict[str, FoundLinear]:
        """Return the layer's projections, by their names in transformers."""
        output = "linear_attn.out_proj" if isinstance(self.mixer, FoundDeltaNet) else "self_attn.o_proj"
        mlp = {"mlp.gate_proj": self.gate, "mlp.up_proj": self.up, "mlp.down_proj": self.down}
        return self.mixer.projections | {output: self.o} | mlp

    def norms(self) -> dict[str, FoundNorm]:
        """Return the layer's norms, by their names in transformers."""
        return {"input_layernorm": self.input_norm, "post_attention_layernorm": self.mlp_norm} | self.mixer.norms


@attrs.frozen(kw_only=True)
class FoundDecoder:
    """The whole decoder that was found in a graph."""

    input: str
    """The graph input that takes token ids, or their embeddings if the graph has no embedding table."""
    embedding: Constant | None
    layers: list[FoundLayer]
    norm: FoundNorm
    head: FoundLinear

    def attentions(self) -> dict[int, FoundAttention]:
        """Return the attention of each layer that has one, by layer index."""
        return {
            index: layer.mixer for index, layer in enumerate(self.layers) if isinstance(layer.mixer, FoundAttention)
        }

    def delta_nets(self) -> dict[int, FoundDeltaNet]:
        """Return the Gated DeltaNet of each layer that has one, by layer index."""
        return {index: layer.mixer for index, layer in enumerate(self.layers) if isinstance(layer.mixer, FoundDeltaNet)}

    def rotations(self) -> list[FoundRotation]:
        """Return the distinct rotary embeddings that the layers use."""
        operands = [operand for attention in self.attentions().values() for operand in (attention.q, attention.k)]
        return list(dict.fromkeys(operand.rotation for operand in operands if operand.rotation))

    def norms(self) -> dict[str, FoundNorm]:
        """Return every norm, by its name in transformers."""
        inner = {
            f"model.layers.{index}.{name}": norm
            for index, layer in enumerate(self.layers)
            for name, norm in layer.norms().items()
        }
        return inner | {"model.norm": self.norm}

    def tensors(self) -> dict[str, Constant]:
        """Return every tensor except the embedding, by its name in transformers."""
        linears = {
            f"model.layers.{index}.{name}": linear
            for index, layer in enumerate(self.layers)
            for name, linear in layer.linears().items()
        } | {"lm_head": self.head}
        modules: dict[str, FoundLinear | FoundNorm] = {**linears, **self.norms()}
        biases = {f"{name}.bias": linear.bias for name, linear in linears.items() if linear.bias}
        others = {
            f"model.layers.{index}.{name}": constant
            for index, net in self.delta_nets().items()
            for name, constant in net.constants.items()
        }
        weights = {f"{name}.weight": module.weight for name, module in modules.items()}
        return weights | biases | others


def read_decoder(graph: OnnxGraph) -> FoundDecoder:
    """Recognise the decoder in a graph, or refuse the graph and name the node that does not fit."""
    head = expect_linear(graph, graph.logits, "the LM head")
    norm = expect_norm(graph, graph.source(head.input, *_SELECTION), "the final RMS norm")
    hidden = norm.input
    layers: list[FoundLayer] = []  # The last layer comes first.
    while graph.is_projected(hidden):
        layers.append(_read_layer(graph, hidden))
        hidden = layers[-1].input_norm.input
    checks.require(any(isinstance(layer.mixer, FoundAttention) for layer in layers), "it has no attention layer")
    embedding = None
    if lookup := graph.producer(hidden, "Gather"):
        embedding = graph.constant(lookup.input(0))
        if not embedding or lookup.get("axis", 0):
            raise graph.unexpected(lookup.input(0), "the embedding table")
        hidden = graph.source(lookup.input(1), "Cast", "Reshape")
    if hidden not in graph.inputs:
        raise graph.unexpected(hidden, "the embedding of the graph's input")
    if embedding:
        embedding = as_weight(embedding)
    return FoundDecoder(input=hidden, embedding=embedding, layers=layers[::-1], norm=norm, head=head)


def _read_layer(graph: OnnxGraph, output: str) -> FoundLayer:
    middle, down = _residual(graph, output, "the MLP's down projection")
    product = graph.producer(down.input, "Mul")
    if not product or len(product.inputs) != 2:
        raise graph.unexpected(down.input, "the product of the MLP's gate and up projections")
    activated, up_output = product.inputs
    if not read_linear(graph, up_output):
        activated, up_output = up_output, activated
    up = expect_linear(graph, up_output, "the MLP's up projection")
    gate, activations = read_activation(graph, activated)
    mlp_norm = _shared_norm(graph, middle, "the MLP", gate, up)

    start, o = _residual(graph, middle, "attention's output projection")
    gated_norm = graph.producer(o.input, "GatedRMSNorm")
    mixer = read_delta_net(graph, gated_norm) if gated_norm else read_attention(graph, o.input)
    input_norm = _shared_norm(graph, start, "attention", *mixer.projections.values())
    return FoundLayer(
        input_norm=input_norm,
        mixer=mixer,
        o=o,
        mlp_norm=mlp_norm,
        gate=gate,
        up=up,
        down=down,
        activations=activations,
    )


def _residual(graph: OnnxGraph, value: str, what: str) -> tuple[str, FoundLinear]:
    """Read `value` as `hidden + projection(...)`, and return the hidden state and the projection."""
    add = graph.producer(value, "Add")
    if not add:
        raise graph.unexpected(value, "a residual sum")
    hidden, update = add.input(0), add.input(1)
    if read_linear(graph, hidden):
        hidden, update = update, hidden
    return graph.source(hidden), expect_linear(graph, update, what)


def _shared_norm(graph: OnnxGraph, hidden: str, sublayer: str, first: FoundLinear, *others: FoundLinear) -> FoundNorm:
    """Return the one norm of `hidden` that all the projections of a sublayer read."""
    norm = expect_norm(graph, first.input, f"the RMS norm before {sublayer}")
    for other in others:
        if other.input != first.input:
            raise graph.unexpected(other.input, f"the one RMS norm before {sublayer}")
    if norm.input != hidden:
        raise graph.unexpected(hidden, f"the hidden state that {sublayer} reads")
    return norm
