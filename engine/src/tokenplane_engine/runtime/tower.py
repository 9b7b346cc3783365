"""Plans a model's vision tower, loads it when it is first needed, and runs a tile through it."""

import logging
import os
from collections.abc import Generator, Mapping
from pathlib import Path

import attrs
import numpy as np

from tokenplane import DTYPES, Array, Device, DeviceLostError, OutOfMemoryError, TokenplaneError, UnsupportedError
from tokenplane_engine.checkpoints.safetensors_reader import weight_files
from tokenplane_engine.device_limits import free_memory
from tokenplane_engine.graph.compiler import Compiler, Labels
from tokenplane_engine.graph.recording import Graph
from tokenplane_engine.models.loading import ModelFiles
from tokenplane_engine.models.tower_files import TowerFiles, read_tower
from tokenplane_engine.pictures.prompting import NoPictures, PictureInput
from tokenplane_engine.running.encoder_runner import EncoderBatch, EncoderRunner, Outputs, padded_rows
from tokenplane_engine.runtime.settings import Settings
from tokenplane_engine.text.tokenizer import Tokenizer
from tokenplane_engine.weights.split_matrix import Matrix
from tokenplane_engine.weights.upload import load_weights, weight_bytes

DEFAULT_MAX_PICTURES = 32
_SHARE_FOR_TOWER = 0.5
"""Of the memory that the language model leaves, the most that a tower takes when no setting asks for pictures."""
_TENSORS_PER_STEP = 16

log = logging.getLogger("tokenplane")


@attrs.frozen(kw_only=True)
class TowerPlan:
    """A tower that the engine can run, and the memory that the KV cache must leave for it."""

    files: TowerFiles
    pictures: PictureInput
    nbytes: int
    """Its weights, and the activations of its largest tile."""
    is_asked: bool
    """Whether a setting asks for pictures. The engine must then take them, or fail to start."""

    def within_memory(self, device: Device, promised_bytes: int) -> "TowerPlan | NoPictures":
        """Give up pictures, with a warning, where they would leave too little memory for text."""
        free = free_memory(device)
        left = max(0, free.size - promised_bytes)
        if not free.is_known or self.nbytes <= left * (1 if self.is_asked else _SHARE_FOR_TOWER):
            return self
        reason = f"its vision tower needs {self.nbytes / 1e6:,.1f} MB, and {device.name} has {left / 1e6:,.1f} MB left"
        if self.is_asked:
            raise OutOfMemoryError(f"this model cannot take pictures: {reason}")
        reason += ": give limit_mm_per_prompt to take that from the KV cache"
        log.warning("pictures are refused, because %s", reason)
        return NoPictures(reason)


def plan_tower(device: Device, files: ModelFiles, tokenizer: Tokenizer, settings: Settings) -> TowerPlan | NoPictures:
    """Check a model's tower. Unless a setting asks for pictures, no fault in it keeps the model from running text."""
    limit = (settings.limit_mm_per_prompt or {}).get("image")
    if limit == 0:
        return NoPictures("limit_mm_per_prompt turns them off")
    is_asked = bool(limit or settings.mm_processor_kwargs)
    try:
        is_absent = not settings.reads_weights and _lacks_weights(files)
        overrides = settings.mm_processor_kwargs or {}
        tower = read_tower(files.folder, files.description, overrides, assume_weights=is_absent)
        pictures = _picture_input(tower, tokenizer, limit or DEFAULT_MAX_PICTURES)
        return TowerPlan(files=tower, pictures=pictures, nbytes=_tower_bytes(device, tower), is_asked=is_asked)
    except TokenplaneError as error:
        if is_asked:
            raise type(error)(f"this model cannot take pictures: {error}") from None
        return NoPictures(str(error).replace(os.fspath(files.folder) + os.sep, ""))  # A server's clients see it.


class Tower:
    """Runs a vision tower on the engine's thread. Its generators pause often, so that other work can go between.

    A device that cannot capture at any time makes no lasting buffer after its captures. There the tower is loaded
    first, with the inputs and outputs of every size of tile, and a tile runs without a pause.
    """

    def __init__(self, device: Device, files: TowerFiles, labels: Labels) -> None:
        self._device = device
        self._files = files
        self._weights: dict[str, Matrix] = {}
        self._position_table: Array | None = None
        self._encoder, self._connector = (
            EncoderRunner(device, graph, self._weights, max_sequences=1, traced=False, labels=labels)
            for graph in (files.encoder, files.connector)
        )

    def load(self) -> Generator[None, None, Array]:
        """Load what has not been loaded, and return the table of positions. After a failure, it can go on later."""
        if self._position_table is not None:
            return self._position_table
        files = self._files
        missing = [(name, weight) for name, weight in files.weights().items() if name not in self._weights]
        try:
            files.verify()
            for start in range(0, len(missing), _TENSORS_PER_STEP):
                yield
                tensors = dict(missing[start : start + _TENSORS_PER_STEP])
                self._weights.update(load_weights(self._device, tensors, quantization=None))
            if not self._device.capabilities.capture_anytime:
                for runner, (_, rows) in zip((self._encoder, self._connector), _largest_steps(files), strict=True):
                    runner.reserve(rows)
            self._position_table = np.asarray(files.network.position_table.find(files.tensors).load(), np.float32)
        except (DeviceLostError, OutOfMemoryError):
            raise
        except TokenplaneError as error:  # Whatever its class, it is no fault of the request.
            raise TokenplaneError(f"the vision tower did not load: {error}") from error
        return self._position_table

    def run(self, tile: Array) -> Generator[None, None, Array]:
        """Return a tile's features, as float32 [levels, tokens, hidden size]."""
        network = self._files.network
        position_table = yield from self.load()
        inputs = network.inputs(tile, position_table)
        levels = yield from self._run_graph(self._encoder, inputs)
        merged = {name: rows.reshape(len(rows) // network.merge**2, -1) for name, rows in levels.items()}
        levels = yield from self._run_graph(self._connector, merged)
        features = np.stack(list(levels.values()))
        if not np.isfinite(features).all():
            raise TokenplaneError(f"the vision tower's output on {self._device.name} is not finite")
        return features

    def _run_graph(self, runner: EncoderRunner, inputs: Mapping[str, Array]) -> Generator[None, None, Outputs]:
        batch = EncoderBatch(lengths=[len(next(iter(inputs.values())))], rows=inputs)
        if self._device.capabilities.capture_anytime:
            return (yield from runner.run_by_layer(batch))
        return runner.run(batch)


def _lacks_weights(files: ModelFiles) -> bool:
    folder = Path(files.folder)
    return folder.is_dir() and not all(path.exists() for path in weight_files(folder))


def _picture_input(tower: TowerFiles, tokenizer: Tokenizer, max_pictures: int) -> PictureInput:
    network = tower.network
    token = next((text for text, id in tokenizer.added_ids.items() if id == network.image_token_id), None)
    if token is None:
        raise UnsupportedError(f"image_token_id {network.image_token_id} is not one of its tokenizer's added tokens")
    return PictureInput(
        processor=network.processor, image_token=token, image_token_id=network.image_token_id, max_pictures=max_pictures
    )


def _largest_steps(tower: TowerFiles) -> list[tuple[Graph, int]]:
    """Return the encoder and the connector, each with its padded rows for the largest tile."""
    patches = tower.network.max_patches
    tokens = patches // tower.network.merge**2
    return [(tower.encoder, padded_rows(patches)), (tower.connector, padded_rows(tokens))]


def _tower_bytes(device: Device, tower: TowerFiles) -> int:
    """Count the weights and the activations."""
    element_bytes = DTYPES[device.capabilities.activation_dtype].itemsize
    every_size = [
        Compiler(graph, {}).activation_bytes(rows, rows, element_bytes) for graph, rows in _largest_steps(tower)
    ]
    largest = max(every_size) // 2  # The sizes double, so the largest is half of them all.
    activations = largest if device.capabilities.capture_anytime else sum(every_size)
    return weight_bytes(device, tower.weights(), quantization=None) + activations
