"""The tensors that together make one quantised matrix, and the checks that all formats share."""

from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

import attrs

from tokenplane import InvalidInputError, QuantFormat, QuantizedArray, UnsupportedError
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.checkpoints.tensors import Weight

FLOATS = ("F16", "BF16", "F32")

Fit = TypeVar("Fit")


@attrs.frozen
class Parts:
    """A view of a checkpoint's unclaimed tensors, by what follows one prefix."""

    unclaimed: dict[str, StoredTensor]
    prefix: str

    def __contains__(self, part: str) -> bool:
        return self.prefix + part in self.unclaimed

    def take(self, part: str, codes: Collection[str], ranks: Collection[int] = (2,)) -> StoredTensor:
        """Claim a tensor. It must be there, have one of the dtypes `codes`, and not be empty."""
        if part not in self:
            raise InvalidInputError(f"it has no tensor {self.prefix}{part}, which its quantised matrix needs")
        tensor = self.unclaimed.pop(self.prefix + part)
        if tensor.code not in codes:
            raise UnsupportedError(f"{tensor.name} is {tensor.code:.20}, and must be {' or '.join(codes)}")
        if len(tensor.shape) not in ranks or 0 in tensor.shape:
            raise InvalidInputError(f"{tensor.name} cannot have the shape {list(tensor.shape)}")
        return tensor

    def optional(self, part: str, codes: Collection[str], ranks: Collection[int] = (2,)) -> StoredTensor | None:
        return self.take(part, codes, ranks) if part in self else None


def prefixes_of(unclaimed: Collection[str], ending: str) -> list[str]:
    return [name.removesuffix(ending) for name in unclaimed if name.endswith(ending)]


def only_fit(fits: Iterable[Fit], *tensors: StoredTensor | None) -> Fit:
    """Return the one way to read `tensors`, given a result for each of the configuration's schemes that they fit."""
    distinct = set(fits)
    if len(distinct) == 1:
        return distinct.pop()
    shapes = ", ".join(f"{tensor.name} {list(tensor.shape)}" for tensor in tensors if tensor)
    if distinct:
        raise UnsupportedError(f"{shapes} fit several schemes of its quantization_config, which is not supported")
    raise InvalidInputError(f"{shapes} fit no scheme of its quantization_config: download the model again")


def quantized_weight(
    source: StoredTensor, format: QuantFormat, shape: tuple[int, int], load: Callable[[], QuantizedArray]
) -> Weight:
    """Return an unread matrix. If its contents turn out to be invalid, the error names the `source` tensor."""

    def load_or_name() -> QuantizedArray:
        try:
            return load()
        except InvalidInputError as error:
            raise InvalidInputError(f"cannot load {source.name} from {source.path}: {error}") from None

    return Weight.quantized(format, shape, load_or_name)
