"""Tiny quantised checkpoints of random values, which need no tool but transformers.

The integer layouts are written out with Python's own integers. tests/prequantized checks them against the real tools.
"""

import json
import re
import shutil
from types import SimpleNamespace

import numpy as np
import safetensors.torch
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Quantize

from tests.support.tiny_models import edit_json

GROUP = 32
CONFIGS = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": True},
    "compressed-tensors": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": GROUP, "symmetric": False},
            }
        },
    },
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, GROUP]},
    "mxfp4": {"quant_method": "mxfp4"},
}
PROJECTIONS = r"(_proj|_proj_with_mqa|\.w\d|c_attn|c_fc|put_linear)(\.weight)?$"


def pack(fields, bits):
    """Each row as one little-endian number, cut into int32s."""
    size = -(-fields.shape[1] * bits // 32) * 4
    numbers = [sum(field << bits * at for at, field in enumerate(row)) for row in fields.tolist()]
    return np.array([np.frombuffer(number.to_bytes(size, "little"), "<i4") for number in numbers])


def _integers(method, shape, rng):
    """Return a random matrix's tensors, by the endings of their names, and its weights."""
    rows, columns = shape
    values = rng.integers(16, size=shape)
    zeros = rng.integers(6, 10, size=(rows, columns // GROUP))
    scales = (rng.uniform(0.2, 0.4, zeros.shape) * columns**-0.5).astype(np.float16)
    groups = np.arange(columns, dtype=np.int32) // GROUP
    if method == "awq":
        outputs = np.arange(rows).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
        parts = {"qweight": pack(values[outputs].T, 4), "qzeros": pack(zeros[outputs].T, 4), "scales": scales.T}
    elif method == "gptq":
        groups = rng.permutation(groups)
        parts = {"qweight": pack(values, 4).T, "qzeros": pack(zeros.T - 1, 4), "scales": scales.T, "g_idx": groups}
    else:
        parts = {"weight_packed": pack(values, 4), "weight_zero_point": pack(zeros.T, 4).T, "weight_scale": scales}
        parts["weight_shape"] = np.array(shape)
    return parts, ((values - zeros[:, groups]) * scales[:, groups].astype(np.float64)).astype(np.float32)


def save_integers(source, root, method):
    """Give a tiny model random 4-bit matrices. Return that checkpoint, and one with the same weights as floats."""
    quantized, floats = (shutil.copytree(source, root / name) for name in ("quantized", "floats"))
    is_transposed = json.loads((source / "config.json").read_text())["model_type"] == "gpt2"
    stored, plain, rng = read_all(source), read_all(source), np.random.default_rng(0)
    for name in sorted(name for name in plain if re.search(PROJECTIONS, name)):
        shape = tuple(stored.pop(name).shape)
        parts, weights = _integers(method, shape[::-1] if is_transposed else shape, rng)
        stored |= {name.removesuffix("weight") + part: torch.tensor(array) for part, array in parts.items()}
        plain[name] = torch.tensor(weights.T if is_transposed else weights)
    write_all(quantized, stored)
    write_all(floats, plain)
    edit_json(quantized / "config.json", quantization_config=CONFIGS[method])
    return quantized, floats


def save_float8(source, folder, **changes):
    """Round a model's projections with transformers' own code."""
    shutil.copytree(source, folder)
    keys = CONFIGS["fp8"] | changes
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=transformers.FineGrainedFP8Config(**keys)))
    tensors = read_all(source)
    write_all(
        folder,
        tensors | quantizer.convert({name: one for name, one in tensors.items() if re.search(PROJECTIONS, name)}),
    )
    if keys["weight_block_size"] is None:  # Ministral 3 has scales of no axes, and one for each matrix's inputs.
        tensors = read_all(folder)
        for name in [name for name in tensors if name.endswith(".weight_scale_inv")]:
            tensors[name] = tensors[name].reshape(())
            tensors[name.replace("weight_scale_inv", "activation_scale")] = torch.tensor(0.5)
        write_all(folder, tensors)
    edit_json(folder / "config.json", quantization_config=keys)
    return folder


def save_mxfp4(source, folder):
    """Give a tiny gpt-oss random MXFP4 experts."""
    shutil.copytree(source, folder)
    tensors, generator = read_all(source), torch.Generator().manual_seed(0)
    for name in sorted(name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))):
        count, inputs, outputs = tensors.pop(name).shape
        groups = (count, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=generator)
        tensors[f"{name}_scales"] = torch.randint(120, 124, groups, dtype=torch.uint8, generator=generator)
    write_all(folder, tensors)
    edit_json(folder / "config.json", quantization_config=CONFIGS["mxfp4"])
    return folder


def read_all(folder):
    return safetensors.torch.load((folder / "model.safetensors").read_bytes())


def write_all(folder, tensors):
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    safetensors.torch.save_file(contiguous, folder / "model.safetensors", {"format": "pt"})
