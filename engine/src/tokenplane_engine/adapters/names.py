"""What PEFT calls a model's modules. That depends on the class that the adapter was trained with."""

from collections.abc import Mapping
from typing import Any

from tokenplane_engine.adapters.patterns import PATTERN_KEYS
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor

VISION_TOWER = "model.visual."

_WRAPPER = "base_model.model."
_USUAL = "model."
_BESIDE_A_TOWER = "model.language_model."
_BACKBONE = "backbone."
_IN_NEMOTRON_H = {"embed_tokens": "embeddings", "norm": "norm_f"}


class PeftNames:
    """The names of one adapter: those that its patterns were written for."""

    def __init__(self, family: str, options: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
        self._family = family
        names = [name.removeprefix(_WRAPPER) for name in tensors]
        if any(name.startswith((_BESIDE_A_TOWER, VISION_TOWER)) for name in names):
            self._prefix = _BESIDE_A_TOWER
        elif any(name.startswith(_BACKBONE) for name in names) and _speaks_of_backbone(options):
            self._prefix = _BACKBONE
        else:
            self._prefix = _USUAL

    def of_module(self, module: str) -> str:
        """PEFT's name for a module that has one of our names."""
        if not module.startswith(_USUAL):
            return module
        bare = module.removeprefix(_USUAL)
        if self._family == "nemotron_h":
            bare = _IN_NEMOTRON_H.get(bare, bare)
        return self._prefix + bare

    def of_stored(self, name: str) -> str:
        """PEFT's name for a tensor in the adapter's file."""
        if name.startswith(_WRAPPER + _BACKBONE):
            return self._prefix + name.removeprefix(_WRAPPER + _BACKBONE)
        return name.removeprefix(_WRAPPER)


def _speaks_of_backbone(options: dict[str, Any]) -> bool:
    """Nemotron-H's own code says "backbone". Transformers says "model", and PEFT then renames only the tensors."""
    return any("backbone" in str(options.get(key)) for key in PATTERN_KEYS)
