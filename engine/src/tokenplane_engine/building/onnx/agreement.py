"""Checks the structure found in a graph against the model's configuration.

These checks catch what the numerical probe would miss: an epsilon hardly changes the logits, and the probe's prompt is
shorter than a long sliding window.
"""

import math
from collections.abc import Mapping

import numpy as np

from tokenplane import InvalidInputError
from tokenplane_engine.building.onnx.attention import FoundAttention, FoundRotation
from tokenplane_engine.building.onnx.constants import Constant, rounding_error
from tokenplane_engine.building.onnx.decoder import FoundDecoder
from tokenplane_engine.building.onnx.graph import OnnxGraph
from tokenplane_engine.building.onnx.rotary import read_rotary
from tokenplane_engine.layers.attention import Attention, GatedAttention
from tokenplane_engine.layers.recurrent import GatedDeltaNet
from tokenplane_engine.layers.rope import Rope
from tokenplane_engine.models.config import TransformerConfig
from tokenplane_engine.models.description import ModelDescription


def disagreement(what: str, found: object, wanted: object) -> InvalidInputError:
    """Return the error for something that differs between the graph and config.json."""
    return InvalidInputError(
        f"it does not compute what config.json says: {what} is {found} in the graph and {wanted} in config.json"
    )


def transformer_config(model: ModelDescription) -> TransformerConfig:
    """Return the configuration of a model of one of the families that are imported."""
    assert isinstance(model.network.config, TransformerConfig)
    return model.network.config


def check_structure(graph: OnnxGraph, decoder: FoundDecoder, model: ModelDescription, fixed_length: int | None) -> None:
    """Compare the graph's layers with the model's. `fixed_length` is the one length that the graph takes, if any."""
    config = transformer_config(model)
    if len(decoder.layers) != model.layers:
        raise disagreement("num_hidden_layers", len(decoder.layers), model.layers)
    for name, norm in decoder.norms().items():
        if not math.isclose(norm.eps, config.rms_norm_eps, rel_tol=1e-6):
            raise disagreement(f"the rms_norm_eps of {name}", f"{norm.eps:.6g}", f"{config.rms_norm_eps:.6g}")
    for index, (layer, kind) in enumerate(zip(decoder.layers, model.layer_kinds, strict=True)):
        found_kind = "attention" if isinstance(layer.mixer, FoundAttention) else "recurrent"
        if found_kind != kind:
            raise disagreement(f"the kind of layer {index}", found_kind, kind)
        if config.activation not in layer.activations:
            found = layer.activations[0] if layer.activations else "an unknown function"
            raise disagreement(f"the hidden_act of layer {index}", found, config.activation)

    expected_attentions = model.network.find(Attention).values()
    for (index, attention), expected in zip(decoder.attentions().items(), expected_attentions, strict=True):
        _check_heads(graph, index, attention, expected)
        # A graph of fixed length may hold its mask as a constant, which shows no window. The probe covers that mask.
        if attention.window or not fixed_length:
            _check_window(index, attention.window, expected.cache.window, model.max_length)
        if not attention.q.rotation or not attention.k.rotation:
            raise disagreement(f"the rotary embedding of layer {index}", "absent", "present")
    for rotation in decoder.rotations():
        _check_rotation(graph, rotation, config.rope)

    expected_nets = model.network.find(GatedDeltaNet).values()
    for (index, net), expected_net in zip(decoder.delta_nets().items(), expected_nets, strict=True):
        for (key, size), wanted in zip(net.sizes.items(), expected_net.sizes, strict=True):
            if size != wanted:
                raise disagreement(f"the {key} of layer {index}", size, wanted)


def check_tensors(found: Mapping[str, Constant], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Constant]:
    """Check that the graph has exactly the tensors in `shapes`, with those shapes, and return them."""
    tensors = {}
    for name, shape in shapes.items():
        if name in found:
            tensors[name] = found[name]
        elif name.endswith(".bias"):  # Exporters leave out a bias that is all zeros.
            weight = tensors[name.removesuffix("bias") + "weight"]
            tensors[name] = Constant.of(np.zeros(shape, weight.dtype))
        else:
            raise disagreement(name, "absent", "present")
        if tensors[name].shape != shape:
            raise disagreement(f"the shape of {name}", list(tensors[name].shape), list(shape))
    extra = [name for name in found if name not in shapes]
    if extra:
        raise disagreement(extra[0], "present", "absent")
    return tensors


def _check_window(index: int, found: int | None, wanted: int | None, max_length: int) -> None:
    # A window that covers the whole context is the same as none.
    effective = found if found and found < max_length else None
    if effective != wanted:
        raise disagreement(f"the sliding_window of layer {index}", found or "absent", wanted or "absent")


def _check_heads(graph: OnnxGraph, index: int, attention: FoundAttention, expected: Attention) -> None:
    heads = expected.heads
    for operand, key, wanted in (
        (attention.q, "num_attention_heads", heads.queries),
        (attention.k, "num_key_value_heads", heads.kv),
    ):
        size = operand.head_size or heads.size
        if size != heads.size or operand.width != wanted * heads.size:
            found = f"{operand.width / size:g} (of size {size})"
            raise disagreement(f"the {key} of layer {index}", found, f"{wanted} (of size {heads.size})")

    found_gate = "present" if attention.q.gates else "absent"
    wanted_gate = "present" if isinstance(expected, GatedAttention) else "absent"
    if found_gate != wanted_gate:
        raise disagreement(f"the output gate of layer {index}", found_gate, wanted_gate)

    wanted_scale = heads.size**-0.5
    # Queries and keys may each be multiplied by a rounded square root of the scale.
    tolerance = 3 * rounding_error(graph.precision) + 1e-6
    if attention.scale is not None and not math.isclose(attention.scale, wanted_scale, rel_tol=tolerance):
        raise disagreement(f"the attention scale of layer {index}", f"{attention.scale:.6g}", f"{wanted_scale:.6g}")


def _check_rotation(graph: OnnxGraph, rotation: FoundRotation, rope: Rope) -> None:
    if rotation.sections not in ((), rope.sections):
        raise disagreement("mrope_section", list(rotation.sections), list(rope.sections) or "absent")
    rotary = read_rotary(graph, rotation, rope.head_size)
    difference = rotary.difference(rope) if rotary else None
    if difference:
        what, found, wanted = difference
        raise disagreement(f"the rotary {what} (from rope_theta and its scaling)", f"{found:.7g}", f"{wanted:.7g}")
