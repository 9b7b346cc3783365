"""Picks the reader for a checkpoint's `quant_method`, and refuses the methods that have none."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from tokenplane import TokenplaneError, UnsupportedError
from tokenplane_engine.checkpoints.prequantized.awq import AwqReader
from tokenplane_engine.checkpoints.prequantized.compressed_tensors import CompressedTensorsReader
from tokenplane_engine.checkpoints.prequantized.float4 import claim_mxfp4
from tokenplane_engine.checkpoints.prequantized.float8 import Float8Reader
from tokenplane_engine.checkpoints.prequantized.gptq import GptqReader
from tokenplane_engine.checkpoints.prequantized.settings import Keys, choice, setting
from tokenplane_engine.checkpoints.safetensors_reader import AWQ_CONFIG, GPTQ_CONFIG, StoredTensor
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.files import read_json

Reader: TypeAlias = Callable[[dict[str, StoredTensor]], dict[str, Weight]]
"""Removes the parts of each quantised matrix from a checkpoint's tensors, and returns those matrices, unread."""

QUANTIZATION_KEYS = ("quantization_config", "compression_config", "quantization")
"""The keys of `config.json` that say that its weights are quantised. The last is MLX's."""

_METHODS: dict[str, Callable[[Keys], Reader]] = {
    "awq": AwqReader.from_config,
    "gptq": GptqReader.from_config,
    "compressed-tensors": CompressedTensorsReader.from_config,
    "fp8": Float8Reader.from_config,
    "fbgemm_fp8": Float8Reader.from_config,
    "mxfp4": lambda _: claim_mxfp4,
}


def reader_of_config(config: Keys) -> Reader | None:
    """Return the reader that the content of a `config.json` calls for, or None if it says nothing of quantisation."""
    if config.get("quantization"):
        raise UnsupportedError(
            f"quantization is MLX's format, which is not supported: use a checkpoint with one of {', '.join(_METHODS)}"
        )
    for key in QUANTIZATION_KEYS:
        if config.get(key):
            return _reader(key, setting(config, key, dict[str, Any]))
    return None


def reader_of_old_folder(folder: Path) -> Reader | None:
    """Return the reader for a checkpoint from before `config.json` had such a key, when each tool had its own file."""
    for name, method in ((GPTQ_CONFIG, "gptq"), (AWQ_CONFIG, "awq")):
        if keys := read_json(folder / name, optional=True):
            return _reader(name, {"quant_method": method} | keys)
    return None


def _reader(origin: str, keys: Keys) -> Reader:
    try:
        if keys.get("quant_method") is None:
            raise UnsupportedError(f"it has no quant_method: set it to one of {', '.join(_METHODS)}")
        return _METHODS[choice(keys, "quant_method", _METHODS)](keys)
    except TokenplaneError as error:
        raise type(error)(f"{origin}: {error}") from None
