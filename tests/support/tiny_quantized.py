"""A tiny Llama whose matrices are quantised already, in a format of each feature set, and its float64 twin."""

import json
import types

import numpy as np

import tokenplane as tp
from tokenplane_conformance.harness.formats import REAL_FORMATS
from tokenplane_conformance.harness.quantized import random_weight, scaled
from tokenplane_conformance.harness.tiny_model import TinyModel
from tokenplane_conformance.oracle.quantized import decode
from tokenplane_engine import build
from tokenplane_engine.checkpoints.engine_folder import ENGINE_KEY, seal
from tokenplane_engine.checkpoints.engine_weights import write_engine_weights
from tokenplane_engine.checkpoints.tensors import Weight

FORMATS = (
    "Q6_K", "Q4_K", "int4_desc_act", "Q8_0", "IQ4_XS", "fp8_block", "MXFP4", "Q2_K",
    "int4_desc_act", "int4_zeros", "Q5_0", "Q5_1", "IQ4_NL", "Q4_0", "int2_zeros",
)  # fmt: skip
"""Of the tied embedding, and then of each layer's seven matrices."""


def save_quantized_llama(folder):
    """Write an engine into `folder`. The model that is returned has it as `.folder`, and the decoded `.weights`."""
    with_rows_of_256 = tp.Capabilities(weight_formats=(tp.QuantFormat(bits=8, group_size=256),))
    rig = types.SimpleNamespace(rng=np.random.default_rng(0), capabilities=with_rows_of_256)
    model = TinyModel(rig, "llama")
    model.save(folder)
    model.folder = folder / "engine"
    build(folder, model.folder, pack=False)

    tensors = {name: Weight.of(weight.astype(np.float32)) for name, weight in model.weights.items()}
    matrices = [name for name, weight in model.weights.items() if weight.ndim == 2]
    for name, format_name in zip(matrices, FORMATS, strict=True):
        format, (outputs, inputs) = REAL_FORMATS[format_name], tensors[name].shape
        data = scaled(random_weight(rig, format, outputs, inputs // format.block_size), 2 * inputs**-0.5)
        tensors[name] = Weight.quantized(format, data.shape, lambda data=data: data)
        model.weights[name] = decode(data).weights.astype(np.float64)

    config = json.loads((model.folder / "config.json").read_text())
    for file in list(model.folder.iterdir()):
        file.unlink()
    write_engine_weights(model.folder, tensors, None)
    seal(model.folder, {key: value for key, value in config.items() if key != ENGINE_KEY}, quantization=None)
    return model
