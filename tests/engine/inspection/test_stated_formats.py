"""`tokenplane inspect` of a quantised checkpoint whose weights have not been downloaded."""

import pytest
import torch

from tests.support.quantized_checkpoints import save_float8, save_integers, save_mxfp4
from tests.support.tiny_families import save_family
from tests.support.tiny_models import save_model
from tokenplane_engine.inspection.forecast import forecast


def save(method, tiny, folder):
    if method == "mxfp4":
        return save_mxfp4(save_family(folder / "source", "gpt_oss"), folder / "quantized")
    if method == "fp8":
        return save_float8(tiny, folder / "quantized")
    return save_integers(save_model(folder / "source", dtype=torch.bfloat16), folder, method)[0]


@pytest.mark.parametrize("method", ["awq", "gptq", "compressed-tensors", "fp8", "mxfp4"])
def test_the_configuration_alone_foretells_the_size_of_the_weights(method, tiny, tmp_path):
    folder = save(method, tiny, tmp_path)
    with_files = forecast(folder, backend="reference")
    (folder / "model.safetensors").unlink()
    without = forecast(folder, backend="reference")
    # GPTQ's column orders are known only from the files. They are 4 bytes for each column of each of 14 matrices.
    orders = 4 * 2 * (6 * 96 + 160) if method == "gptq" else 0
    assert without["memory_bytes"]["weights"] == with_files["memory_bytes"]["weights"] - orders
    assert len(without["weight_bytes"]) > 1
