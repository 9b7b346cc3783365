"""Matches the tensors that a model declares with those of a checkpoint, a GGUF file or an engine folder."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from tokenplane import Array, Capabilities, InvalidInputError
from tokenplane_engine.checkpoints.engine_folder import read_engine
from tokenplane_engine.checkpoints.engine_weights import checked_engine_weights
from tokenplane_engine.checkpoints.source import find_model, find_pooling_files
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.files import read_json
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.sharding import check_heads, shard_graph
from tokenplane_engine.graph.splitting import split_experts
from tokenplane_engine.graph.tolerance import tolerant_matrices
from tokenplane_engine.models.checkpoint_weights import checkpoint_weights, only_tensor
from tokenplane_engine.models.description import ModelDescription, read_description
from tokenplane_engine.models.gguf_folder import GgufFolder, ModelFolder, as_folder
from tokenplane_engine.models.registry import find_family
from tokenplane_engine.models.tasks import Runner, find_task, read_encoder
from tokenplane_engine.text.tokenizer import Tokenizer
from tokenplane_engine.text.tokenizer_classes import AutoRule

VOCAB_MAP_FILE = "vocab_map.safetensors"

log = logging.getLogger("tokenplane")


@attrs.frozen(kw_only=True)
class ModelFiles:
    """A model that has been checked, and whose weights have not been loaded."""

    folder: ModelFolder
    description: ModelDescription
    tensors: dict[str, Weight]
    """Under the checkpoint's names. A tied LM head is the embedding itself."""
    vocab_map: Array | None
    """The token of each row of a reduced LM head."""

    def weights(self, *, swappable_head: bool = False) -> dict[str, Weight]:
        """Return the tensors under the names, and in the forms, in which the kernels take them."""
        weights = self.description.graph.weights(self.tensors)
        if swappable_head and (head_format := weights[HEAD].format) and head_format.feature != "int8":
            weights[HEAD] = weights[HEAD].widened()  # Bound heads take its format, which would be too coarse.
        is_tied = weights[HEAD] is weights[EMBEDDING]
        for name, axis in self.description.graph.shard_axes.items():
            weights[name] = attrs.evolve(weights[name], shard_axis=axis)
        for name in self.description.graph.tolerant:
            weights[name] = attrs.evolve(weights[name], is_tolerant=True)
        return weights | {EMBEDDING: weights[HEAD]} if is_tied else weights

    def fitted(self, capabilities: Capabilities) -> "ModelFiles":
        """Return the same model for a device's largest buffer, its own formats and its chips."""
        graph = self.description.graph
        if capabilities.max_buffer_bytes is not None:
            graph = split_experts(graph, capabilities.max_buffer_bytes)
        if capabilities.own_formats:
            graph = attrs.evolve(graph, tolerant=tolerant_matrices(graph))
        if capabilities.tensor_parallel_size > 1:
            graph = shard_graph(graph, capabilities.tensor_parallel_size)
        if graph is self.description.graph:
            return self
        return attrs.evolve(self, description=attrs.evolve(self.description, graph=graph))


def fetch_model(
    model: str | os.PathLike[str], revision: str | None = None, chips: int = 1, runner: Runner = "auto"
) -> Path:
    """Return the folder or the GGUF file that `model` names. A hub model is checked before its weights download."""

    def check(folder: ModelFolder) -> None:
        if find_task(folder, runner) == "generate":
            check_heads(read_description(folder).graph, chips)
        elif read_encoder(folder) is None:
            read_description(folder)

    path = find_model(model, revision=revision, check_config=check, check_gguf=lambda gguf: check(GgufFolder(gguf)))
    if path.is_dir() and find_task(path, runner) != "generate":
        find_pooling_files(model, revision, path)
    return path


def read_model(folder: ModelFolder, vocab_map: Path | None = None, **overrides: Any) -> ModelFiles:
    """Check a model's folder or GGUF file. `vocab_map` is a file that reduces the vocabulary, in place of its own.

    `overrides` replace keys of `config.json`.
    """
    folder = as_folder(folder)
    model = read_description(folder, **overrides)
    kept = _kept_tokens(folder, model, vocab_map)
    if vocab_map and kept is not None:
        model = read_description(folder, reduced_vocab_size=len(kept), **overrides)

    if isinstance(folder, GgufFolder):
        found = folder.weights(model)
        if note := folder.gguf.widening_note():
            log.warning("%s", note)
    elif engine := read_engine(folder):
        found = checked_engine_weights(engine)
    else:
        found = checkpoint_weights(folder, model)
    if model.tied_embeddings and (shared := found.get(EMBEDDING) or found.get(HEAD)):
        found = {EMBEDDING: shared, HEAD: shared} | found
    if kept is not None and HEAD in found and found[HEAD].shape[:1] == (model.vocab_size,):
        found[HEAD] = found[HEAD].rows(kept)

    check_shapes(folder, found, model.tensor_shapes)
    tensors = {name: member.find(found) for name, member in model.network.walk() if isinstance(member, Parameter)}
    return ModelFiles(folder=folder, description=model, tensors=tensors, vocab_map=kept)


def open_tokenizer(folder: ModelFolder) -> Tokenizer:
    """Load the tokenizer of a folder or a GGUF file, by the rule of its model's family."""
    folder = as_folder(folder)
    return Tokenizer(folder, tokenizer_rule(folder))


def tokenizer_rule(folder: ModelFolder) -> AutoRule:
    """Return the rule by which a decoder's family picks its tokenizer class."""
    model_type = read_json(folder / "config.json", optional=True).get("model_type")
    family = find_family(model_type)
    if family is None:
        return AutoRule()
    is_whole = model_type in family.model_types
    return family.tokenizer_rule if is_whole else family.text_only_tokenizer_rule


def _kept_tokens(folder: ModelFolder, model: ModelDescription, vocab_map: Path | None) -> Array | None:
    """Return the tokens of a reduced vocabulary, or None if the vocabulary is whole."""
    reduced = model.reduced_vocab_size
    if vocab_map:
        kept = _read_vocab_map(vocab_map, model.vocab_size)
        if reduced:
            raise InvalidInputError(f"the vocabulary of {folder} is reduced already: leave vocab_map out")
        return kept
    if not reduced:
        return None
    kept = _read_vocab_map(Path(folder, VOCAB_MAP_FILE), model.vocab_size)
    if len(kept) != reduced:
        raise InvalidInputError(f"{folder / VOCAB_MAP_FILE} has {len(kept)} ids, but reduced_vocab_size is {reduced}")
    return kept


def check_shapes(folder: ModelFolder, found: Mapping[str, Weight], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse a checkpoint that lacks one of the model's tensors, or has it in another shape."""
    config = "its metadata" if isinstance(folder, GgufFolder) else "config.json"
    for name, shape in shapes.items():
        if name not in found:
            raise InvalidInputError(f"the checkpoint in {folder} has no tensor {name}, which {config} calls for")
        if found[name].shape != shape:
            raise InvalidInputError(
                f"{name} in {folder} has shape {list(found[name].shape)}, but {config} calls for {list(shape)}"
            )
    if unused := [name for name in found if name not in shapes]:
        log.warning("%d tensors, such as %s, are not used: %s does not call for them", len(unused), unused[0], config)


def _read_vocab_map(path: Path, vocabulary: int) -> Array:
    if not path.is_file():
        raise InvalidInputError(f"a reduced vocabulary needs the file {path}, which is missing")
    tensor = only_tensor(path, "vocab_map")
    ids = tensor.read_integers() if len(tensor.shape) == 1 and 0 < tensor.shape[0] <= vocabulary else None
    if ids is None or ids[0] < 0 or ids[-1] >= vocabulary or (ids[1:] <= ids[:-1]).any():
        raise InvalidInputError(f"vocab_map in {path} must list distinct ids from 0 to {vocabulary - 1}, in order")
    return ids
