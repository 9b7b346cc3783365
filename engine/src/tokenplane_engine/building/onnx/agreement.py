"""Checks what a graph's structure shows against its configuration.

This is exact where a probe is blunt: a probe hardly feels an epsilon, and never reaches a long window.
"""

import math
from collections.abc import Mapping

import numpy as np

from tokenplane import InvalidInputError
from tokenplane_engine.building.onnx.attention import Attention, Rotation
from tokenplane_engine.building.onnx.constants import Constant, rounding
from tokenplane_engine.building.onnx.decoder import Decoder
from tokenplane_engine.building.onnx.graph import Graph
from tokenplane_engine.building.onnx.rotary import read_rotary
from tokenplane_engine.layers import attention as our_attention
from tokenplane_engine.layers.recurrent import GatedDeltaNet
from tokenplane_engine.layers.rope import Rope
from tokenplane_engine.models.config import TransformerConfig
from tokenplane_engine.models.description import ModelDescription


def disagreement(what: str, found: object, wanted: object) -> InvalidInputError:
    return InvalidInputError(
        f"it does not compute what config.json says: {what} is {found} in the graph and {wanted} in config.json"
    )


def transformer_config(model: ModelDescription) -> TransformerConfig:
    """Return the configuration of a model of one of the families that are imported."""
    assert isinstance(model.network.config, TransformerConfig)
    return model.network.config


def check_structure(graph: Graph, decoder: Decoder, model: ModelDescription, fixed_length: int | None) -> None:
    """Compare the graph's layers with the model's. `fixed_length` is the one length that the graph takes, if any."""
    config = transformer_config(model)
    if len(decoder.layers) != model.layers:
        raise disagreement("num_hidden_layers", len(decoder.layers), model.layers)
    for name, norm in decoder.norms().items():
        if not math.isclose(norm.eps, config.rms_norm_eps, rel_tol=1e-6):
            raise disagreement(f"the rms_norm_eps of {name}", f"{norm.eps:.6g}", f"{config.rms_norm_eps:.6g}")
    for index, (layer, kind) in enumerate(zip(decoder.layers, model.layer_kinds, strict=True)):
        found_kind = "attention" if isinstance(layer.mixer, Attention) else "recurrent"
        if found_kind != kind:
            raise disagreement(f"the kind of layer {index}", found_kind, kind)
        if config.activation not in layer.activations:
            found = next(iter(layer.activations), "an unknown function")
            raise disagreement(f"the hidden_act of layer {index}", found, config.activation)

    ours = model.network.find(our_attention.Attention).values()
    for (index, attention), own in zip(decoder.attentions().items(), ours, strict=True):
        _check_heads(graph, index, attention, own)
        reach, window = attention.window, own.cache.window
        found_window = reach if reach and reach < model.max_length else None
        # The mask of a graph of one length may be a constant, which the probe sees whole.
        if found_window != window and (reach or not fixed_length):
            raise disagreement(f"the sliding_window of layer {index}", reach or "absent", window or "absent")
        if not attention.q.rotation or not attention.k.rotation:
            raise disagreement(f"the rotary embedding of layer {index}", "absent", "present")
    for rotation in decoder.rotations():
        _check_rotation(graph, rotation, config.rope)

    our_nets = model.network.find(GatedDeltaNet).values()
    for (index, net), our_net in zip(decoder.delta_nets().items(), our_nets, strict=True):
        for (key, size), wanted in zip(net.sizes.items(), our_net.sizes, strict=True):
            if size != wanted:
                raise disagreement(f"the {key} of layer {index}", size, wanted)


def check_tensors(found: Mapping[str, Constant], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Constant]:
    """The tensor for each name in `shapes`."""
    tensors = {}
    for name, shape in shapes.items():
        if name in found:
            tensors[name] = found[name]
        elif name.endswith(".bias"):  # Exporters leave out a bias that is all zeros.
            tensors[name] = Constant.of(np.zeros(shape, tensors[name.removesuffix("bias") + "weight"].dtype))
        else:
            raise disagreement(name, "absent", "present")
        if tensors[name].shape != shape:
            raise disagreement(f"the shape of {name}", list(tensors[name].shape), list(shape))
    for name in (name for name in found if name not in shapes):
        raise disagreement(name, "present", "absent")
    return tensors


def _check_heads(graph: Graph, index: int, attention: Attention, own: our_attention.Attention) -> None:
    heads = own.heads
    for operand, key, wanted in (
        (attention.q, "num_attention_heads", heads.queries),
        (attention.k, "num_key_value_heads", heads.kv),
    ):
        size, width = operand.head_size or heads.size, operand.width
        if (size, width) != (heads.size, wanted * heads.size):
            found = f"{width / size:g} (of size {size})"
            raise disagreement(f"the {key} of layer {index}", found, f"{wanted} (of size {heads.size})")
    if bool(attention.q.gates) != isinstance(own, our_attention.GatedAttention):
        gates = ("present", "absent") if attention.q.gates else ("absent", "present")
        raise disagreement(f"the output gate of layer {index}", *gates)
    # Queries and keys may each be scaled by a rounded root.
    wanted_scale, slack = heads.size**-0.5, 3 * rounding(graph.precision) + 1e-6
    if attention.scale is not None and not math.isclose(attention.scale, wanted_scale, rel_tol=slack):
        raise disagreement(f"the attention scale of layer {index}", f"{attention.scale:.6g}", f"{wanted_scale:.6g}")


def _check_rotation(graph: Graph, rotation: Rotation, rope: Rope) -> None:
    if rotation.sections not in ((), rope.sections):
        raise disagreement("mrope_section", list(rotation.sections), list(rope.sections) or "absent")
    rotary = read_rotary(graph, rotation, rope.head_size)
    if rotary and (difference := rotary.difference(rope)):
        what, found, wanted = difference
        raise disagreement(f"the rotary {what} (from rope_theta and its scaling)", f"{found:.7g}", f"{wanted:.7g}")
