"""Finds a model's vision tower in its checkpoint or its engine folder, and records that tower's graphs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs

from tokenplane import DTYPES, InvalidInputError, TokenplaneError, UnsupportedError
from tokenplane_engine.checkpoints.engine_folder import read_engine
from tokenplane_engine.checkpoints.engine_weights import TOWER_FILE
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor, read_checkpoint, read_tensors
from tokenplane_engine.checkpoints.safetensors_writer import Pending, write_tensors
from tokenplane_engine.checkpoints.tensors import Weight, take_tensor
from tokenplane_engine.files import Folder, read_json
from tokenplane_engine.graph.recording import Graph, Recorder, Value
from tokenplane_engine.layers.module import Module
from tokenplane_engine.models.causal_lm import DECODER_PREFIX
from tokenplane_engine.models.description import ModelDescription
from tokenplane_engine.models.validation import validate
from tokenplane_engine.models.vision_tower import VisionTower
from tokenplane_engine.pictures.processor import PictureProcessor, read_processor_settings


@attrs.frozen(kw_only=True, eq=False)
class TowerFiles:
    """A vision tower that has been checked, and whose weights have not been loaded."""

    folder: Path
    network: VisionTower
    encoder: Graph
    connector: Graph
    """Its inputs have the names of the encoder's outputs."""
    tensors: Mapping[str, Weight]

    def weights(self) -> dict[str, Weight]:
        """Return the tensors that go to the device."""
        return self.encoder.weights(self.tensors) | self.connector.weights(self.tensors)

    def verify(self) -> None:
        """Check an engine folder's tower against its checksum, which opening the engine leaves out."""
        if engine := read_engine(self.folder):
            engine.verify(skip=engine.files.keys() - {TOWER_FILE})


def read_tower(
    folder: Folder, model: ModelDescription, overrides: Mapping[str, Any], *, assume_weights: bool = False
) -> TowerFiles:
    """Check a model's tower. If the model cannot take pictures, the error says why.

    `overrides` replace settings of its processor. `assume_weights` is for a checkpoint that has not been downloaded.
    """
    family = model.network
    if not (isinstance(folder, Path) and folder.is_dir()):
        raise UnsupportedError("it is a GGUF file, which has no vision tower")
    if not family.has_vision_tower:
        raise UnsupportedError("it has no vision tower")
    if family.vision_tower is None:
        raise UnsupportedError(f"the vision tower of {model.model_type} is not implemented")
    config = read_json(folder / "config.json")
    if config["model_type"] not in family.model_types:
        raise UnsupportedError("it was saved without its vision tower")
    stored = {} if assume_weights else _stored_tensors(folder)
    processor = _read_processor(family.vision_tower.processor_class, folder, overrides)
    network = family.vision_tower(config, processor, model.hidden_size)
    shapes = network.name_parameters(network.prefix)
    if assume_weights:
        tensors = {name: Weight(shape=shape, dtype=DTYPES["bfloat16"], load=list) for name, shape in shapes.items()}
    else:
        tensors = _match_tensors(network, shapes, stored)
    encoder, connector = _record(network)
    return TowerFiles(folder=folder, network=network, encoder=encoder, connector=connector, tensors=tensors)


def copy_tower(source: Folder, model: ModelDescription, engine: Path) -> None:
    """Write a checkpoint's tower, as it is, into a new engine folder. Do nothing if it has none that can run."""
    try:
        tower = read_tower(source, model, {})
    except TokenplaneError:
        return
    stored = _stored_tensors(tower.folder)
    copies = {name: Pending(stored[name].shape, stored[name].dtype, stored[name].load) for name in tower.tensors}
    write_tensors(engine / TOWER_FILE, copies)


def _stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    engine = read_engine(folder)
    if engine and TOWER_FILE not in engine.files:
        raise UnsupportedError("this engine was built without a vision tower: build it again from a whole checkpoint")
    tensors = read_tensors(folder / TOWER_FILE) if engine else read_checkpoint(folder)
    return {name.removeprefix(DECODER_PREFIX): tensor for name, tensor in tensors.items()}


def _read_processor(kind: type[PictureProcessor], folder: Path, overrides: Mapping[str, Any]) -> PictureProcessor:
    for name in overrides:
        if name not in kind.__struct_fields__:
            known = ", ".join(kind.__struct_fields__)
            raise InvalidInputError(f"mm_processor_kwargs has no {name!r:.40} for this model: use one of {known}")
    processor = validate({**kind.within_limits(read_processor_settings(folder)), **overrides}, kind)
    processor.check()
    return processor


def _match_tensors(
    network: VisionTower, shapes: Mapping[str, tuple[int, ...]], stored: Mapping[str, StoredTensor]
) -> dict[str, Weight]:
    if stored.keys().isdisjoint(shapes):
        raise UnsupportedError("it was saved without its vision tower")
    found = {
        name: Weight(shape=tensor.shape, dtype=tensor.dtype, load=tensor.array())
        for name, tensor in stored.items()
        if name in shapes
    }
    for name, module in network.find(Module).items():
        module.from_checkpoint(found, f"{network.prefix}{name}.")
    return {name: take_tensor(found, name, shape) for name, shape in shapes.items()}


def _record(network: VisionTower) -> tuple[Graph, Graph]:
    recorder = Recorder(is_encoder=True)
    encoder = recorder.finish(_named("patches", network.encode(recorder)))
    recorder = Recorder(is_encoder=True)
    merged = [recorder.input(name, level.width * network.merge**2) for name, level in encoder.outputs.items()]
    return encoder, recorder.finish(_named("tokens", network.connect(merged)))


def _named(kind: str, levels: list[Value]) -> dict[str, Value]:
    return {f"{kind}.{index}": level for index, level in enumerate(levels)}
