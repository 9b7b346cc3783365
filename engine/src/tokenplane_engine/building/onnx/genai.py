"""Works out the configuration of an export by ONNX Runtime GenAI's builder, which writes no config.json.

genai_config.json gives the family and the sizes. The rest is read from the graph.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokenplane import Array, InvalidInputError, checks
from tokenplane_engine.building.onnx.attention import Operand
from tokenplane_engine.building.onnx.decoder import FoundDecoder
from tokenplane_engine.building.onnx.graph import OnnxGraph
from tokenplane_engine.building.onnx.rotary import read_rotary
from tokenplane_engine.files import read_json
from tokenplane_engine.models.rope_config import read_rope

_SIZES = ("hidden_size", "num_attention_heads", "num_hidden_layers", "num_key_value_heads")
_SAMPLING = (
    "do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "min_length", "no_repeat_ngram_size",
    "num_beams", "num_return_sequences",
)  # fmt: skip


def read_config(path: Path) -> dict[str, Any]:
    """Return the settings in a genai_config.json, under the keys of config.json."""
    model = _section(path, read_json(path), "model")
    decoder = _section(path, model, "decoder")
    return {
        "model_type": model.get("type"),
        "vocab_size": model.get("vocab_size"),
        "max_position_embeddings": model.get("context_length"),
        "head_dim": decoder.get("head_size"),
        **{key: decoder.get(key) for key in _SIZES},
        **{key: model[key] for key in ("bos_token_id", "eos_token_id") if key in model},
    }


def read_sampling(path: Path) -> dict[str, Any]:
    """Return the sampling settings in a genai_config.json, under the keys of generation_config.json."""
    search = _section(path, {"search": {}} | read_json(path), "search")
    return {key: search[key] for key in _SAMPLING if key in search}


def infer_config(graph: OnnxGraph, decoder: FoundDecoder) -> dict[str, Any]:
    """Return the keys of config.json that can be read from the graph.

    Most come from the first layer that shows them. `check_structure` later compares every layer with the result.
    """
    first = decoder.layers[0]
    attentions = decoder.attentions()
    first_attention = next(iter(attentions.values()))
    delta_nets = list(decoder.delta_nets().values())
    delta_net_sizes = delta_nets[0].sizes if delta_nets else {}
    activation = first.activations[0] if first.activations else "silu"
    window = next((attention.window for attention in attentions.values() if attention.window), None)
    kinds = {index: "sliding_attention" if each.window else "full_attention" for index, each in attentions.items()}
    biased = [name for name in decoder.tensors() if name.endswith(".bias")]
    return {
        "intermediate_size": first.up.weight.shape[0],
        "hidden_act": "gelu_pytorch_tanh" if activation == "gelu_tanh" else activation,
        "rms_norm_eps": _round_to_digits(first.input_norm.eps, 7),
        "attention_bias": any(".self_attn." in name for name in biased),
        "mlp_bias": any(".mlp." in name for name in biased),
        "sliding_window": window,
        "use_sliding_window": bool(window),
        "layer_types": [kinds.get(index, "linear_attention") for index in range(len(decoder.layers))],
        "rope_parameters": _rope_parameters(graph, first_attention.q),
        **delta_net_sizes,
    }


def _round_to_digits(number: float, digits: int) -> float:
    return float(f"{number:.{digits}g}")


def _section(path: Path, content: dict[str, Any], key: str) -> dict[str, Any]:
    checks.require(isinstance(content.get(key), dict), f"{path} has no {key!r} object")
    return dict(content[key])


def _rope_parameters(graph: OnnxGraph, q: Operand) -> dict[str, Any]:
    """Return the `rope_parameters` that reproduce the rotary frequencies of the queries."""
    if q.rotation and q.head_size and (rotary := read_rotary(graph, q.rotation, q.head_size)):
        rotary_size = 2 * len(rotary.frequencies)
        layout: dict[str, Any] = {}
        if q.rotation.sections:
            layout["mrope_section"] = list(q.rotation.sections)
        if q.rotation.sections or rotary_size != q.head_size:
            layout["partial_rotary_factor"] = rotary_size / q.head_size
        for parameters in _candidates(rotary.frequencies):
            if not rotary.difference(read_rope({"rope_parameters": parameters}, rotary_size)):
                return parameters | layout
    raise InvalidInputError(
        "its rotary scaling cannot be told from its tables: copy the model's config.json into the folder"
    )


def _candidates(frequencies: Array) -> Iterator[dict[str, Any]]:
    """Yield default, linear and Llama 3 settings that may give these frequencies, the roundest numbers first."""
    pairs = len(frequencies)
    if pairs < 2 or not (frequencies > 0).all():
        return
    for digits in range(1, 8):
        # Theta follows from any two pairs whose frequencies are scaled by the same factor.
        for fast, slow in ((0, pairs - 1), (0, max(1, pairs // 4)), (pairs - 2, pairs - 1)):
            ratio = frequencies[fast] / frequencies[slow]
            theta = _round_to_digits(ratio ** (pairs / (slow - fast)), digits)
            if not 1 < theta < 1e15:
                continue
            plain = theta ** -(np.arange(pairs) / pairs)
            factor = _round_to_digits(plain[-1] / frequencies[-1], digits)
            yield {"rope_type": "default", "rope_theta": theta}
            if 1 < factor < 1e6:
                yield {"rope_type": "linear", "rope_theta": theta, "factor": factor}
                scaled = {"rope_theta": theta, "factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
                for power in range(4, 18):
                    yield {"rope_type": "llama3", **scaled, "original_max_position_embeddings": 1 << power}
