"""What PEFT calls a model's modules. That depends on the class that the adapter was trained with."""

from collections.abc import Mapping
from typing import Any

from tokenplane_engine.adapters.patterns import PATTERN_KEYS
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.models.causal_lm import BESIDE_A_TOWER, DECODER_PREFIX, VISION_TOWER, TensorNames

_WRAPPER = "base_model.model."


class PeftNames:
    """The names of one adapter: those that its patterns were written for."""

    def __init__(self, published: TensorNames, options: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
        """`published` says how the checkpoints of the model's family name its tensors."""
        self._published = published
        names = [name.removeprefix(_WRAPPER) for name in tensors]
        uses_own_prefix = any(name.startswith(published.prefix) for name in names)
        if any(name.startswith((BESIDE_A_TOWER, VISION_TOWER)) for name in names):
            self._prefix = BESIDE_A_TOWER
        elif uses_own_prefix and _patterns_mention(options, published.prefix.removesuffix(".")):
            self._prefix = published.prefix
        else:
            self._prefix = DECODER_PREFIX

    def of_module(self, module: str) -> str:
        """Return PEFT's name for a module that has one of our names."""
        if not module.startswith(DECODER_PREFIX):
            return module
        bare = module.removeprefix(DECODER_PREFIX)
        return self._prefix + self._published.modules.get(bare, bare)

    def of_stored(self, name: str) -> str:
        """Return PEFT's name for a tensor in the adapter's file."""
        own_prefix = _WRAPPER + self._published.prefix
        if self._published.prefix != DECODER_PREFIX and name.startswith(own_prefix):
            return self._prefix + name.removeprefix(own_prefix)
        return name.removeprefix(_WRAPPER)


def _patterns_mention(options: dict[str, Any], word: str) -> bool:
    """Whether the adapter was trained with the family's own code, which has its own word for the decoder.

    Under transformers' code the word is "model". PEFT then renames the tensors as it saves them, but not the patterns.
    """
    return any(word in str(options.get(key)) for key in PATTERN_KEYS)
