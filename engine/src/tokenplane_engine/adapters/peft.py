"""A PEFT adapter's folder, checked against the model before any weight is read."""

import functools
import os
import re
from pathlib import Path
from typing import NamedTuple

import attrs

from tokenplane import InvalidInputError, TokenplaneError
from tokenplane_engine.adapters.options import read_targets
from tokenplane_engine.loading.checkpoint import StoredTensor, read_tensors
from tokenplane_engine.loading.files import read_json
from tokenplane_engine.loading.source import find_files
from tokenplane_engine.loading.tensors import Rows, row_count
from tokenplane_engine.models.config import ModelConfig
from tokenplane_engine.models.families import decoder_class, projections

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_OTHER_LAYERS = ("model.embed_tokens", "lm_head")
_OTHER_PREFIX = re.compile(r"^base_model\.model\.(model\.language_model|backbone)\.")
_REMEMBERED = 256


class ModuleWeights(NamedTuple):
    module: int
    rank: int
    scale: float
    a: StoredTensor
    """[rank, inputs]."""
    b: StoredTensor
    """[outputs, rank]."""
    rows: Rows
    """Those of `b` that are this module's, where a projection runs in parts."""
    size: int


@attrs.frozen(kw_only=True, cache_hash=True)
class Adapter:
    key: str
    """Names these very weights, so a folder that is saved again holds another adapter."""
    folder: Path = attrs.field(eq=False)
    modules: tuple[ModuleWeights, ...] = attrs.field(eq=False)

    def check_unchanged(self) -> None:
        if _identify(self.folder) != self.key:
            raise InvalidInputError(f"the adapter {self.folder} changed while it was loading: send the request again")


class AdapterReader:
    """Any thread may use it."""

    def __init__(self, config: ModelConfig, max_rank: int, *, built: bool) -> None:
        """The rank of a `built` engine is raised by building it again."""
        self._config = config
        self._max_rank = max_rank
        self._remedy = "build it again with --max-lora-rank" if built else "give LLM a max_lora_rank"
        self._known = functools.lru_cache(_REMEMBERED)(self._read)

    def read(self, source: str | os.PathLike[str]) -> Adapter:
        if not self._max_rank:
            raise InvalidInputError(f"this engine takes no adapter: {self._remedy}")
        folder = find_files(source, "adapter", (CONFIG, WEIGHTS)).resolve()
        return self._known(folder, _identify(folder))

    def _read(self, folder: Path, key: str) -> Adapter:
        raw, tensors = read_json(folder / CONFIG), read_tensors(folder / WEIGHTS)
        tensors = {_OTHER_PREFIX.sub("base_model.model.model.", name): tensor for name, tensor in tensors.items()}
        try:
            targets = read_targets(raw, decoder_class(self._config).parts(self._config), _OTHER_LAYERS)
            modules = self._match(targets, tensors, raw.get("base_model_name_or_path"))
        except TokenplaneError as error:
            raise type(error)(f"the adapter {folder}: {error}") from None
        return Adapter(key=key, folder=folder, modules=modules)

    def _match(
        self, targets: dict[str, tuple[int, float]], tensors: dict[str, StoredTensor], base: object
    ) -> tuple[ModuleWeights, ...]:
        """Each target must have its two tensors, and each tensor a target."""
        if (largest := max(rank for rank, _ in targets.values())) > self._max_rank:
            raise InvalidInputError(
                f"its rank {largest} is above max_lora_rank {self._max_rank}: {self._remedy} {largest}"
            )
        hint = "it is for another base model" + (f" ({base!s:.80})" if base else "") + ", or it is damaged"

        def take(name: str, shape: tuple[int, int]) -> StoredTensor:
            tensor = tensors.pop(f"base_model.model.{name}.weight", None)
            if tensor is None:
                raise InvalidInputError(f"it has no tensor for {name}: {hint}")
            if tensor.dtype and tensor.shape != shape:
                raise InvalidInputError(f"{name} has shape {list(tensor.shape)}, not {list(shape)}: {hint}")
            return tensor

        family, found = decoder_class(self._config), []
        shapes, parts = family.tensor_shapes(self._config), family.parts(self._config)
        numbers = {name: number for number, name in enumerate(projections(self._config))}
        for name, (rank, scale) in targets.items():
            outputs, inputs = shapes[f"{name}.weight"]
            a, b = take(f"{name}.lora_A", (rank, inputs)), take(f"{name}.lora_B", (outputs, rank))
            for part, rows in parts[name].items():
                size = rank * (inputs + row_count(rows, outputs))
                found.append(
                    ModuleWeights(numbers[part], rank, scale, a, b, slice(None) if rows is None else rows, size)
                )
        if tensors:
            raise InvalidInputError(f"{next(iter(tensors))} matches no module that it targets: {hint}")
        return tuple(found)


def _identify(folder: Path) -> str:
    try:
        states = [(folder / name).stat() for name in (CONFIG, WEIGHTS)]
    except OSError as error:
        raise InvalidInputError(f"cannot read {error.filename}: {error.strerror}") from error
    return repr([str(folder), *((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in states)])


def largest_rank(source: str | os.PathLike[str]) -> int:
    """The `max_lora_rank` that an adapter needs, from its tensors."""
    tensors = read_tensors(find_files(source, "adapter", (CONFIG, WEIGHTS)) / WEIGHTS)
    return max((tensor.shape[0] for name, tensor in tensors.items() if ".lora_A." in name and tensor.shape), default=1)
