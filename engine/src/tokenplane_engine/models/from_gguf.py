"""Reads a GGUF file as a model of one of our families: its configuration, and then its tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.checkpoints.gguf import GgufFile
from tokenplane_engine.checkpoints.tensors import HEAD, Weight
from tokenplane_engine.layers.module import Module
from tokenplane_engine.models.causal_lm import DECODER_PREFIX, CausalLM
from tokenplane_engine.models.description import ModelDescription
from tokenplane_engine.models.gguf.forms import restore
from tokenplane_engine.models.gguf.keys import GgufKeys
from tokenplane_engine.models.gguf.layout import GgufLayout
from tokenplane_engine.models.gguf.settings import complete_settings
from tokenplane_engine.models.gguf.tensors import GgufTensors
from tokenplane_engine.models.registry import all_families, find_family


def config_from_gguf(file: GgufFile) -> dict[str, Any]:
    """Return the content of a `config.json` that describes the file's model. No matrix is read."""
    with _naming(file):
        keys = GgufKeys(file)
        family, layout = _select_family(file.architecture, keys)
        settings = complete_settings(keys, family.config_class, layout.settings(keys) if layout.settings else {})
        keys.refuse_unread()
    model_type = family.model_types[0] + ("_text" if family.has_vision_tower else "")
    return {"model_type": model_type} | settings


def weights_from_gguf(file: GgufFile, description: ModelDescription) -> dict[str, Weight]:
    """Return the file's tensors, unread, under the names and in the forms that the network declares.

    A tied LM head is left out. An untied one has a row for every token, even if the vocabulary is reduced.
    """
    network = description.network
    layout = network.gguf_layout
    assert layout is not None
    shapes = dict(description.tensor_shapes) | {HEAD: (description.vocab_size, description.hidden_size)}
    if description.tied_embeddings:
        del shapes[HEAD]
    with _naming(file):
        tensors = GgufTensors(file, layout)
        network.from_gguf(tensors, DECODER_PREFIX)
        for name, module in network.find(Module).items():
            restore(module, f"{name}.", tensors, interleaved=layout.interleaved)
        weights = {name: tensors.take(name, shape) for name, shape in shapes.items()}
        tensors.refuse_the_rest()
    return weights


@contextmanager
def _naming(file: GgufFile) -> Iterator[None]:
    try:
        yield
    except (InvalidInputError, UnsupportedError) as error:
        raise type(error)(f"{file.path}: {error}") from None


def _select_family(architecture: str, keys: GgufKeys) -> tuple[type[CausalLM], GgufLayout]:
    """Return the built-in family that runs a file, or else the plugin that is named after its architecture."""
    # A family that only inherits a layout is not the one that those files hold.
    layouts = {family: vars(family)["gguf_layout"] for family in all_families() if "gguf_layout" in vars(family)}
    supported = sorted({name for layout in layouts.values() for name in layout.architectures})
    if architecture not in supported and (plugin := find_family(architecture)) and "gguf_layout" in vars(plugin):
        layouts[plugin] = plugin.gguf_layout

    for family, layout in sorted(layouts.items(), key=lambda entry: entry[1].when is None):
        if architecture in layout.architectures and (layout.when is None or layout.when(keys)):
            return family, layout
    raise UnsupportedError(
        f"the GGUF architecture {architecture!r} is not supported: "
        f"install a plugin for it, or use one of {', '.join(supported)}"
    )
