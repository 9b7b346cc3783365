"""Checkpoints that are quantised already."""

import json

import pytest

from tests.fuzz.mutations import fuzz, mutate_tensors, mutate_value
from tests.support.quantized_checkpoints import CONFIGS, save_float8, save_integers, save_mxfp4
from tests.support.tiny_families import save_family
from tests.support.tiny_models import save_model
from tokenplane_engine.models.loading import read_model

KEYS = [
    "dynamic", "meta", "format", "checkpoint_format", "pack_dtype", "sparsity_config", "scale_fmt", "w_bit", "backend",
]  # fmt: skip


@pytest.fixture(params=CONFIGS)
def folder(request, tmp_path):
    if request.param == "mxfp4":
        return save_mxfp4(save_family(tmp_path / "source", "gpt_oss", num_hidden_layers=1), tmp_path / "quantized")
    source = save_model(tmp_path / "source", num_hidden_layers=1)
    if request.param == "fp8":
        return save_float8(source, tmp_path / "quantized")
    return save_integers(source, tmp_path, request.param)[0]


def load_all(folder):
    for weight in read_model(folder).weights().values():
        weight.load()


def mutate_quantization(rng, data, more_keys):
    config = json.loads(data)
    what = mutate_value(rng, config["quantization_config"], more_keys)
    return json.dumps(config).encode(), what


def mutate_header_or_data(rng, data, more_keys):
    """Here the data can be at fault too: a shape, a group's number or a NaN."""
    if rng.random() < 0.6:
        return mutate_tensors(rng, data, more_keys)
    start = 8 + int.from_bytes(data[:8], "little")
    name, entry = rng.choice([item for item in json.loads(data[8:start]).items() if "_proj" in item[0]])
    at = start + rng.randrange(*entry["data_offsets"])
    return data[:at] + rng.choice([b"\x00", b"\x7f", b"\xff"]) + data[at + 1 :], f"a byte of {name} is changed"


def test_a_quantised_checkpoints_configuration_and_tensors(folder, count):
    def use():
        load_all(folder)

    assert fuzz(folder / "config.json", use, count, more_keys=KEYS, mutate=mutate_quantization)["refused"]
    assert fuzz(folder / "model.safetensors", use, count, mutate=mutate_header_or_data)["refused"]
