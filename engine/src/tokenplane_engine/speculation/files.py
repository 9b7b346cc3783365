"""A trained drafter's folder, read strictly: every tensor that is needed must be there, and no other."""

from collections.abc import Mapping
from typing import Any

from tokenplane import Array, InvalidInputError, TokenplaneError
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor, read_tensors
from tokenplane_engine.checkpoints.source import find_files
from tokenplane_engine.checkpoints.tensors import EMBEDDING, Weight
from tokenplane_engine.files import read_json
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Graph
from tokenplane_engine.layers.embedding import Embedding
from tokenplane_engine.layers.module import AnyModule
from tokenplane_engine.models.description import DecoderDescription
from tokenplane_engine.models.registry import refuse_quantized_drafter
from tokenplane_engine.models.validation import Keys, validate
from tokenplane_engine.speculation.drafter import DrafterContext
from tokenplane_engine.weights.split_matrix import Matrix
from tokenplane_engine.weights.upload import load_weights


class DrafterFiles:
    """A drafter's plan claims its modules' tensors, and calls `close`. Once the target is loaded, it uploads them."""

    def __init__(self, source: Any, kind: str, prefixes: Mapping[str, str] | None = None) -> None:
        """`prefixes` maps the start of a tensor's name in other layouts to its start in the one that is expected."""
        self.folder = find_files(source, f"{kind} drafter", ("config.json", "*.safetensors"))
        self.config = read_json(self.folder / "config.json")
        refuse_quantized_drafter(self.config)
        self.tensors: dict[str, StoredTensor] = {}
        """The weights that have been claimed."""
        self._kind = kind
        self._unclaimed = {
            _renamed(name, prefixes or {}): tensor
            for path in sorted(self.folder.glob("*.safetensors"))
            for name, tensor in read_tensors(path).items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._unclaimed or name in self.tensors

    def error(self, reason: str) -> InvalidInputError:
        return InvalidInputError(f"the {self._kind} drafter {self.folder} {reason}")

    def read_config(self, keys: type[Keys]) -> Keys:
        try:
            return validate(self.config, keys)
        except TokenplaneError as error:
            raise type(error)(f"{self.folder / 'config.json'}: {error}") from None

    def check_target(self, key: str, stated: int | None, actual: int) -> None:
        """Refuse a drafter whose configuration states a size that the target does not have."""
        if stated not in (None, actual):
            raise self.error(f"is for a model whose {key} is {stated}, but this model's is {actual}")

    def shape_of(self, name: str) -> tuple[int, ...]:
        if name not in self._unclaimed:
            raise self.error(f"has no tensor {name}")
        return self._unclaimed[name].shape

    def claim(self, module: AnyModule, name: str = "") -> AnyModule:
        """Name a module's parameters, and check that the folder has a tensor of the right shape for each."""
        for tensor, shape in module.name_parameters(f"{name}." if name else "").items():
            self.tensors[tensor] = self._take(tensor, shape)
        return module

    def token_ids(self, name: str, count: int, vocabulary: int, *, offsets: bool = False) -> Array:
        """Read the target's id of each of the drafter's `count` tokens. With `offsets`, each is added to its index."""
        ids = self._take(name, (count,)).read_integers()
        if offsets:
            ids += range(count)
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

    def weights(self, *graphs: Graph) -> dict[str, Weight]:
        """Return what the graphs read, but for the target's embedding."""
        stored = {name: Weight(shape=one.shape, dtype=one.dtype, load=one.load) for name, one in self.tensors.items()}
        parameters = [parameter for graph in graphs for parameter in graph.operands(Parameter)]
        return {parameter.name: parameter.find(stored) for parameter in parameters if parameter.name != EMBEDDING}

    def upload(self, context: DrafterContext, *graphs: Graph) -> dict[str, Matrix]:
        """Put what the graphs read on the device."""
        own = load_weights(context.device, self.weights(*graphs), context.quantization)
        return own | {EMBEDDING: context.target_weights[EMBEDDING]}

    def _take(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (found := self.shape_of(name)) != shape:
            raise self.error(f"is for another model: {name} has shape {list(found)}, not {list(shape)}")
        return self._unclaimed.pop(name)


def target_embedding(target: DecoderDescription) -> Embedding:
    """Return a layer that reads the target's own embedding."""
    embedding = Embedding(target.vocab_size, target.hidden_size)
    embedding.weight.name = EMBEDDING
    return embedding


def _renamed(name: str, prefixes: Mapping[str, str]) -> str:
    for theirs, ours in prefixes.items():
        if name.startswith(theirs):
            return ours + name.removeprefix(theirs)
    return name
