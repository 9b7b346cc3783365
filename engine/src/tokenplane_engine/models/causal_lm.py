"""The base of every model family."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import attrs

from tokenplane_engine.checkpoints.tensors import HEAD
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.layers.linear import Linear
from tokenplane_engine.layers.module import Module
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.gguf.layout import GgufLayout
from tokenplane_engine.models.gguf.tensors import GgufTensors
from tokenplane_engine.models.vision_tower import VisionTower
from tokenplane_engine.text.tokenizer_classes import AutoRule

DECODER_PREFIX = "model."
"""What the name of every tensor starts with, but for the LM head's."""
TOWER = re.compile(
    r"(^|model\.)(visual|vision_tower|vision_model|connector|audio_tower|multi_modal_projector|embed_vision"
    r"|embed_audio)\."
)
"""It is found in the names of the tensors that take in pictures or sound."""
BESIDE_A_TOWER = "model.language_model."
"""What stands in the place of `DECODER_PREFIX` in a checkpoint that has a vision tower."""

_ANY_PREFIX = re.compile(r"^(model\.)?(language_model\.(model\.)?)?")
_NEVER_USED = re.compile(r"inv_freq|^model\.mtp\.")


@attrs.frozen(kw_only=True)
class TensorNames:
    """How a family's published checkpoints name its tensors, where that differs from its attributes."""

    prefix: str = DECODER_PREFIX
    """What they may have in the place of `DECODER_PREFIX`."""
    modules: Mapping[str, str] = attrs.Factory(dict)
    """Their names for the modules at the decoder's top level, by ours."""
    renames: Mapping[str, str] = attrs.Factory(dict)
    """Pieces of their names at any depth, each with our piece. They are replaced in order."""
    unused: str | None = None
    """A pattern, in our names, for tensors that they may hold and the model does not need."""

    def ours(self, stored: str) -> str | None:
        """Return our name for a checkpoint's tensor, or None if a language model never uses it."""
        bare = _ANY_PREFIX.sub("", stored).removeprefix(self.prefix)
        if bare == HEAD:
            return HEAD
        first, dot, rest = bare.partition(".")
        first = next((ours for ours, theirs in self.modules.items() if theirs == first), first)
        name = DECODER_PREFIX + first + dot + rest
        for theirs, ours in self.renames.items():
            name = name.replace(theirs, ours)
        is_unused = _NEVER_USED.search(name) or TOWER.search(name) or (self.unused and re.search(self.unused, name))
        return None if is_unused else name


class CausalLM(Module):
    """A language model. Its `forward` takes the step's tokens, and returns their logits.

    The engine finds its embedding at `embed_tokens`, its layers at `layers` and its LM head at `lm_head`.
    """

    model_types: ClassVar[tuple[str, ...]]
    """The values of `model_type` in `config.json` that this family runs."""
    config_class: ClassVar[type[ModelConfig]]
    tensor_names: ClassVar[TensorNames] = TensorNames()
    tokenizer_rule: ClassVar[AutoRule] = AutoRule()
    """Which tokenizer class transformers picks for its folders."""
    text_only_tokenizer_rule: ClassVar[AutoRule] = AutoRule()
    """The same for a language model that was saved without its vision tower."""
    has_vision_tower: ClassVar[bool] = False
    """Whether its checkpoints may hold one. The language model's keys are then in `text_config`."""
    vision_tower: ClassVar[type[VisionTower] | None] = None
    """That tower, if the engine can run it."""
    onnx_operators: ClassVar[tuple[str, ...] | None] = None
    """The fused operators that an ONNX export must have used to be imported. None if no export is imported."""
    gguf_layout: ClassVar[GgufLayout | None] = None
    """How GGUF files hold it. None if it does not run from them."""

    lm_head: Linear

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    @classmethod
    def for_text_config(cls, text_config: Mapping[str, Any]) -> type[CausalLM]:
        """Return the family that runs a `text_config`, for a model type that may hold several."""
        return cls

    def from_gguf(self, tensors: GgufTensors, prefix: str) -> None:
        """Change the tensors that GGUF files hold in a form of this family's own. Nothing is read yet.

        What llama.cpp's converter does to the usual layers is undone after this.
        """

    def members(self) -> Iterator[tuple[str, Module | Parameter]]:
        for name, member in super().members():
            yield (name if member is self.lm_head else DECODER_PREFIX + name), member
