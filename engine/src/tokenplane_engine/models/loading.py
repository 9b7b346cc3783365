"""Finds the tensors that a configuration calls for, in a checkpoint or in an engine folder."""

import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path

import attrs
import numpy as np

from tokenplane import Array, InvalidInputError
from tokenplane_engine.checkpoints.engine_folder import read_engine
from tokenplane_engine.checkpoints.engine_weights import EMBEDDING_FILE, read_engine_weights
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor, read_checkpoint, read_tensors
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.models.config import ModelConfig, read_config
from tokenplane_engine.models.families import decoder_class

VOCAB_MAP_FILE = "vocab_map.safetensors"

# What other layouts put before a tensor's name. That of a bare decoder has nothing.
_PREFIX = re.compile(r"^(model\.)?(language_model\.|backbone\.)?")
_OTHER_NAMES = {"embeddings.weight": "embed_tokens.weight", "norm_f.weight": "norm.weight"}
_NEVER_USED = re.compile(r"inv_freq|^model\.(visual|mtp)\.")
_COMPARED_BYTES = 1 << 22

log = logging.getLogger("tokenplane")


@attrs.frozen(kw_only=True)
class ModelFiles:
    """A model that has been checked, and whose weights have not been loaded."""

    folder: Path
    config: ModelConfig
    tensors: dict[str, Weight]
    """Under the checkpoint's names. A tied LM head is the embedding itself."""
    vocab_map: Array | None
    """The token of each row of a reduced LM head."""

    def arranged(self) -> dict[str, Weight]:
        return decoder_class(self.config).arrange(self.config, self.tensors)


def read_model(folder: Path, vocab_map: Path | None = None) -> ModelFiles:
    """`vocab_map` is a file that reduces the vocabulary, in place of the folder's own."""
    config, kept = read_config(folder), None
    if vocab_map or config.reduced_vocab_size:
        kept = _read_vocab_map(vocab_map or folder / VOCAB_MAP_FILE, config.vocab_size)
        if not vocab_map and len(kept) != config.reduced_vocab_size:
            raise InvalidInputError(
                f"{folder / VOCAB_MAP_FILE} has {len(kept)} ids, but reduced_vocab_size is {config.reduced_vocab_size}"
            )
        if vocab_map and config.reduced_vocab_size:
            raise InvalidInputError(f"the vocabulary of {folder} is reduced already: leave vocab_map out")
        config = attrs.evolve(config, reduced_vocab_size=len(kept))
    if engine := read_engine(folder):
        engine.verify()
        found = read_engine_weights(folder)
    else:
        found = _checkpoint_weights(folder, config)
    if config.tied_embeddings and (one := found.get(EMBEDDING) or found.get(HEAD)):
        found = {EMBEDDING: one, HEAD: one} | found
    if kept is not None and HEAD in found and found[HEAD].shape[:1] == (config.vocab_size,):
        found[HEAD] = found[HEAD].rows(kept)
    shapes = decoder_class(config).tensor_shapes(config)
    for name, shape in shapes.items():
        if name not in found:
            raise InvalidInputError(f"the checkpoint in {folder} has no tensor {name}, which config.json calls for")
        if found[name].shape != shape:
            raise InvalidInputError(
                f"{name} in {folder} has shape {list(found[name].shape)}, but config.json calls for {list(shape)}"
            )
    if unused := [name for name in found if name not in shapes]:
        log.warning("%d tensors, such as %s, are not used: config.json does not call for them", len(unused), unused[0])
    return ModelFiles(folder=folder, config=config, tensors={name: found[name] for name in shapes}, vocab_map=kept)


def _checkpoint_weights(folder: Path, config: ModelConfig) -> dict[str, Weight]:
    stored = {_usual_name(name): tensor for name, tensor in read_checkpoint(folder).items()}
    if EMBEDDING not in stored and (folder / EMBEDDING_FILE).exists():
        stored[EMBEDDING] = _only_tensor(folder / EMBEDDING_FILE, "embedding")
    # As in transformers: where they are tied, either tensor may stand for both, and two that differ stay apart.
    if config.tied_embeddings and EMBEDDING in stored and HEAD in stored and _equal(stored[EMBEDDING], stored[HEAD]):
        del stored[HEAD]
    wanted = decoder_class(config).tensor_shapes(config)
    return {
        name: Weight(shape=tensor.shape, dtype=tensor.dtype if name in wanted else np.dtype(np.uint8), load=tensor.load)
        for name, tensor in stored.items()
        if not _NEVER_USED.search(name)
    }


def _usual_name(name: str) -> str:
    bare = _PREFIX.sub("", name)
    return HEAD if bare == HEAD else f"model.{_OTHER_NAMES.get(bare, bare)}"


def _only_tensor(path: Path, name: str) -> StoredTensor:
    tensors: Mapping[str, StoredTensor] = read_tensors(path)
    if name not in tensors:
        raise InvalidInputError(f"{path} has no tensor {name}")
    return tensors[name]


def _read_vocab_map(path: Path, vocabulary: int) -> Array:
    if not path.is_file():
        raise InvalidInputError(f"a reduced vocabulary needs the file {path}, which is missing")
    tensor = _only_tensor(path, "vocab_map")
    ids = tensor.read_integers() if len(tensor.shape) == 1 and 0 < tensor.shape[0] <= vocabulary else None
    if ids is None or ids[0] < 0 or ids[-1] >= vocabulary or (ids[1:] <= ids[:-1]).any():
        raise InvalidInputError(f"vocab_map in {path} must list distinct ids from 0 to {vocabulary - 1}, in order")
    return ids


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.shape, first.code) != (second.shape, second.code) or not math.prod(first.shape):
        return False
    for start in range(0, first.nbytes, _COMPARED_BYTES):
        stop = min(start + _COMPARED_BYTES, first.nbytes)
        if not np.array_equal(first.load_bytes(start, stop), second.load_bytes(start, stop)):
            return False
    return True
