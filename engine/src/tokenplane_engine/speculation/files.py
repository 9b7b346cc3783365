"""A trained drafter's folder, read strictly: every tensor that is needed must be there, and no other."""

from collections.abc import Mapping
from typing import Any

from tokenplane import Array, Buffer, InvalidInputError, checks
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor, read_tensors
from tokenplane_engine.checkpoints.source import find_files
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.files import read_json
from tokenplane_engine.models import keys
from tokenplane_engine.models.ops import Projection
from tokenplane_engine.speculation.drafter import DrafterContext
from tokenplane_engine.weights.split_matrix import Matrix
from tokenplane_engine.weights.upload import upload_constant, upload_matrix, wide_matrices


class DrafterFiles:
    """A plan names its tensors with `expect`, and calls `close`. Once the target is loaded, it uploads them."""

    def __init__(self, source: Any, kind: str, prefixes: Mapping[str, str] | None = None) -> None:
        """`prefixes` maps the start of a tensor's name in other layouts to its start in the one that is expected."""
        self.folder = find_files(source, f"{kind} drafter", ("config.json", "*.safetensors"))
        self.config = read_json(self.folder / "config.json")
        self._kind = kind
        self._unclaimed = {
            _renamed(name, prefixes or {}): tensor
            for path in sorted(self.folder.glob("*.safetensors"))
            for name, tensor in read_tensors(path).items()
        }
        self.tensors: dict[str, StoredTensor] = {}
        """The weights that have been expected."""
        self._unquantized: list[str] | None = None

    def __contains__(self, name: str) -> bool:
        return name in self._unclaimed or name in self.tensors

    def error(self, reason: str) -> InvalidInputError:
        return InvalidInputError(f"the {self._kind} drafter {self.folder} {reason}")

    def size(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = default if self.config.get(key) is None else keys.whole(self.config[key])
        if not (checks.is_integer(value) and least <= value < 2**31):
            raise self.error(f"needs {key} in config.json to be an integer of {least} or more, not {value!r:.40}")
        return value

    def match(self, key: str, value: int) -> None:
        """Where the configuration states a size of the target, it must be this one."""
        if self.size(key, value) != value:
            raise self.error(f"is for a model whose {key} is {self.config[key]}, but this model's is {value}")

    def expect(self, name: str, *shape: int | None) -> tuple[int, ...]:
        """None stands for any size. Returns the shape."""
        if name not in self._unclaimed:
            raise self.error(f"has no tensor {name}")
        found = self.tensors[name] = self._unclaimed.pop(name)
        if len(found.shape) != len(shape) or any(a not in (None, b) for a, b in zip(shape, found.shape, strict=True)):
            raise self.error(f"is for another model: {name} has shape {list(found.shape)}, not {list(shape)}")
        return found.shape

    def expect_linear(self, name: str, outputs: int, inputs: int, *, bias: bool) -> None:
        self.expect(f"{name}.weight", outputs, inputs)
        if bias:
            self.expect(f"{name}.bias", outputs)

    def token_ids(self, name: str, count: int, vocabulary: int, *, offsets: bool = False) -> Array:
        """The target's id of each of the drafter's `count` tokens."""
        self.expect(name, count)
        ids = self.tensors.pop(name).read_integers() + (range(count) if offsets else 0)
        if ids.min() < 0 or ids.max() >= vocabulary:
            raise self.error(f"is for another model: {name} leads outside the vocabulary of {vocabulary}")
        return ids

    def ignore(self, name: str) -> None:
        self._unclaimed.pop(name, None)

    def close(self) -> int:
        """Refuse what is left over, and return the bytes of the rest."""
        if self._unclaimed:
            raise self.error(f"has a tensor {next(iter(self._unclaimed))} that its layout does not have")
        return sum(tensor.nbytes for tensor in self.tensors.values())

    def weights(self) -> dict[str, Weight]:
        return {name: Weight(shape=one.shape, dtype=one.dtype, load=one.load) for name, one in self.tensors.items()}

    def constant(self, workshop: DrafterContext, name: str) -> Buffer:
        """Upload a bias, or a norm's scale."""
        return upload_constant(workshop.device, name, Weight.of(self.tensors[name].load()))

    def matrix(self, workshop: DrafterContext, name: str, columns: slice = slice(None)) -> Matrix:
        """Upload a matrix, or some of its columns."""
        if self._unquantized is None:
            self._unquantized = wide_matrices(workshop.device, self.weights(), workshop.quantization)
        quantization = None if name in self._unquantized else workshop.quantization
        return upload_matrix(workshop.device, name, Weight.of(self.tensors[name].load()[..., columns]), quantization)

    def projection(self, workshop: DrafterContext, name: str, result: str, columns: slice = slice(None)) -> Projection:
        """A linear layer, or some of its columns. Those from the first on take the bias."""
        bias = self.constant(workshop, f"{name}.bias") if f"{name}.bias" in self and not columns.start else None
        return Projection(result, self.matrix(workshop, f"{name}.weight", columns), bias)


def _renamed(name: str, prefixes: Mapping[str, str]) -> str:
    for theirs, ours in prefixes.items():
        if name.startswith(theirs):
            return ours + name.removeprefix(theirs)
    return name
