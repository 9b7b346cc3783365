"""An adapter that has been checked against the model, and the files that it comes in."""

from pathlib import Path
from typing import NamedTuple, Protocol

import attrs
import numpy as np

from tokenplane import Array, InvalidInputError
from tokenplane_engine.checkpoints.stamps import Stamp, stamp
from tokenplane_engine.checkpoints.tensors import Rows

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class Matrix(Protocol):
    @property
    def name(self) -> str: ...

    def load(self) -> Array: ...


class ModuleWeights(NamedTuple):
    module: int
    rank: int
    scale: float
    a: Matrix
    """[rank, inputs]."""
    b: Matrix
    """[outputs, rank]."""
    rows: Rows
    """Those of `b` that are this module's, where a projection runs in parts."""
    size: int


class Save(NamedTuple):
    """One state of an adapter's folder. Writing either file makes another."""

    folder: Path
    config: Stamp
    weights: Stamp

    @classmethod
    def current(cls, folder: Path) -> "Save":
        return cls(folder, stamp(folder / CONFIG), stamp(folder / WEIGHTS))

    def check_unchanged(self) -> None:
        if Save.current(self.folder) != self:
            raise InvalidInputError(f"the adapter {self.folder} changed while it was loading: try again")


@attrs.frozen(kw_only=True, cache_hash=True)
class Adapter:
    key: str
    """Names these very weights, so a folder that is saved again holds another adapter."""
    name: str = attrs.field(eq=False)
    """What errors call it: its folder, or the name that it is served under."""
    save: Save | None = attrs.field(eq=False)
    """The files that its matrices are read from. None for a snapshot, which cannot change."""
    modules: tuple[ModuleWeights, ...] = attrs.field(eq=False)

    def read(self, matrix: Matrix, dtype: str) -> Array:
        """One of its matrices, whose values must be finite in `dtype`."""
        values = matrix.load()
        largest = 65504 if dtype == "float16" else 3e38
        if not np.abs(values.astype(np.float32, copy=False)).max() <= largest:
            raise InvalidInputError(
                f"the adapter {self.name} is damaged, or needs a wider dtype in lora_cache: "
                f"{matrix.name} is not finite in {dtype}"
            )
        return values
