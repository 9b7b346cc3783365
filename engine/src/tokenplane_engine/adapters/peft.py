"""Finds and reads a PEFT adapter's folder, before the cache loads it."""

import functools
import os
from pathlib import Path

from tokenplane import InvalidInputError, TokenplaneError
from tokenplane_engine.adapters.adapter import CONFIG, WEIGHTS, Adapter, Save
from tokenplane_engine.checkpoints.safetensors_reader import read_tensors
from tokenplane_engine.checkpoints.source import find_files
from tokenplane_engine.files import read_json
from tokenplane_engine.models.causal_lm import TOWER
from tokenplane_engine.models.loading import ModelFiles

_CACHED_ADAPTERS = 256


class AdapterReader:
    """Reads the adapters of one model, and caches the most recent results. Any thread may use it."""

    def __init__(self, model: ModelFiles, max_rank: int, *, built: bool) -> None:
        """Make a reader. `built` says that the model is an engine folder, which changes the remedy in errors."""
        self._model = model
        self._max_rank = max_rank
        self._remedy = "build it again with --max-lora-rank" if built else "give LLM a max_lora_rank"
        self._read_cached = functools.lru_cache(_CACHED_ADAPTERS)(self._read)

    def read(self, source: str | os.PathLike[str] | Adapter) -> Adapter:
        """Return the adapter that a folder or a hub name holds now."""
        if isinstance(source, Adapter):
            return source
        return self.read_save(Save.current(find_adapter(source).resolve()))

    def read_save(self, save: Save) -> Adapter:
        """Return the adapter in one saved version of a folder."""
        if not self._max_rank:
            raise InvalidInputError(f"this engine takes no adapter: {self._remedy}")
        return self._read_cached(save)

    def _read(self, save: Save) -> Adapter:
        from tokenplane_engine.adapters.matching import ModuleMatcher  # An engine with no adapters starts without it.

        options = read_json(save.folder / CONFIG)
        stored = read_tensors(save.folder / WEIGHTS)
        try:
            modules = ModuleMatcher(self._model, self._max_rank, self._remedy).match(options, stored)
        except TokenplaneError as error:
            raise type(error)(f"the adapter {save.folder}: {error}") from None
        changes_tower = any(TOWER.search(name) for name in stored)
        return Adapter(key=repr(save), name=str(save.folder), save=save, modules=modules, changes_tower=changes_tower)


def find_adapter(source: str | os.PathLike[str]) -> Path:
    """Return the folder of a local adapter, or of a hub adapter in the cache."""
    return find_files(source, "adapter", (CONFIG, WEIGHTS))


def largest_rank(source: str | os.PathLike[str]) -> int:
    """Return the `max_lora_rank` that an adapter needs, from the shapes of its tensors."""
    ranks = [1]
    for name, tensor in read_tensors(find_adapter(source) / WEIGHTS).items():
        if ".lora_A." in name and not TOWER.search(name) and tensor.shape:
            ranks.append(tensor.shape[0])
    return max(ranks)
