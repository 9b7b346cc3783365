"""What PEFT calls a model's modules. That depends on the class that the adapter was trained with."""

from collections.abc import Mapping
from typing import Any

from tokenplane_engine.adapters.patterns import PATTERN_KEYS
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.models.causal_lm import BESIDE_A_TOWER, DECODER_PREFIX, TOWER, TensorNames

_WRAPPER = "base_model.model."
_BESIDE_A_TOWER_IN_CHECKPOINTS = "language_model.model."


class PeftNames:
    """The names of one adapter: those that its patterns were written for."""

    def __init__(self, published: TensorNames, options: dict[str, Any], tensors: Mapping[str, StoredTensor]) -> None:
        """`published` says how the checkpoints of the model's family name its tensors."""
        self._published = published
        names = [name.removeprefix(_WRAPPER) for name in tensors]
        self._stored_prefix = DECODER_PREFIX
        inner_prefix = DECODER_PREFIX + published.prefix  # Such as SmolVLM's "model.text_model.".
        for prefix in (published.prefix, inner_prefix, BESIDE_A_TOWER, _BESIDE_A_TOWER_IN_CHECKPOINTS):
            if prefix != DECODER_PREFIX and any(name.startswith(prefix) for name in names):
                self._stored_prefix = prefix
        is_mentioned = _patterns_mention(options, self._stored_prefix.removesuffix("."))
        if self._stored_prefix == inner_prefix or (self._stored_prefix != DECODER_PREFIX and is_mentioned):
            self._prefix = self._stored_prefix
        elif any("language_model." in name or TOWER.search(name) for name in names):
            self._prefix = BESIDE_A_TOWER
        else:
            self._prefix = DECODER_PREFIX

    def of_module(self, module: str) -> str:
        """Return PEFT's name for a module that has one of our names."""
        if not module.startswith(DECODER_PREFIX):
            return module
        first, dot, rest = module.removeprefix(DECODER_PREFIX).partition(".")
        return self._prefix + self._published.modules.get(first, first) + dot + rest

    def of_stored(self, name: str) -> str:
        """Return PEFT's name for a tensor in the adapter's file."""
        name = name.removeprefix(_WRAPPER)
        if self._stored_prefix != DECODER_PREFIX and name.startswith(self._stored_prefix):
            return self._prefix + name.removeprefix(self._stored_prefix)
        return name


def _patterns_mention(options: dict[str, Any], word: str) -> bool:
    """Whether the adapter was trained with the family's own code, which has its own word for the decoder.

    Under transformers' code the word is "model". PEFT then renames the tensors as it saves them, but not the patterns.
    """
    return any(word in str(options.get(key)) for key in PATTERN_KEYS)
