"""Describes an adapter that has been checked against the model, and the files that it comes in."""

from pathlib import Path
from typing import NamedTuple, Protocol

import attrs
import numpy as np

from tokenplane import Array, InvalidInputError
from tokenplane_engine.checkpoints.stamps import Stamp, stamp
from tokenplane_engine.checkpoints.tensors import Rows

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"


class Matrix(Protocol):
    """Stands for one LoRA matrix, which is read only when it is needed."""

    @property
    def name(self) -> str:
        """The name of its tensor in the adapter's file."""

    def load(self) -> Array:
        """Read its values."""


class ModuleWeights(NamedTuple):
    """Holds an adapter's two matrices for one module, which adds `scale * b @ a` to that module's weight."""

    module: int
    """The module's index among the model's adaptable modules."""
    rank: int
    scale: float
    a: Matrix
    """[rank, inputs]."""
    b: Matrix
    """[outputs, rank]."""
    rows: Rows
    """The rows of `b` that belong to this module, where a projection runs in parts."""
    size: int
    """The number of elements in `a` and in those rows of `b`."""


class Save(NamedTuple):
    """Identifies one saved state of an adapter's folder. Writing either file makes another."""

    folder: Path
    config: Stamp
    weights: Stamp

    @classmethod
    def current(cls, folder: Path) -> "Save":
        """Return the state that `folder` is in now."""
        return cls(folder, stamp(folder / CONFIG), stamp(folder / WEIGHTS))

    def check_unchanged(self) -> None:
        """Raise if either file has been written since this state was taken."""
        if Save.current(self.folder) != self:
            raise InvalidInputError(f"the adapter {self.folder} changed while it was loading: try again")


@attrs.frozen(kw_only=True, cache_hash=True)
class Adapter:
    """Describes one adapter's weights, without holding them. Two adapters are equal if their keys are."""

    key: str
    """Identifies these exact weights, so a folder that is saved again holds another adapter."""
    name: str = attrs.field(eq=False)
    """What errors call it: its folder, or the name that it is served under."""
    save: Save | None = attrs.field(eq=False)
    """The files that its matrices are read from. None for a snapshot, which cannot change."""
    modules: tuple[ModuleWeights, ...] = attrs.field(eq=False)
    """Those of the language model. It has none if it only `changes_tower`."""
    changes_tower: bool = attrs.field(default=False, eq=False)
    """Whether it has tensors for a vision tower. They are never applied, so it cannot be used with pictures."""

    def read(self, matrix: Matrix, dtype: str) -> Array:
        """Load one of the adapter's matrices, and refuse it unless all its values are finite in `dtype`."""
        values = matrix.load()
        largest = 65504 if dtype == "float16" else 3e38
        if not np.abs(values.astype(np.float32, copy=False)).max() <= largest:
            raise InvalidInputError(
                f"the adapter {self.name} is damaged, or needs a wider dtype in lora_cache: "
                f"{matrix.name} is not finite in {dtype}"
            )
        return values
