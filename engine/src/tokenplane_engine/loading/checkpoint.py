"""Single or sharded safetensors files, mapped one tensor at a time so that memory holds each only once."""

import json
import math
import mmap
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from safetensors import SafetensorError, safe_open

from tokenplane import DTYPES, Array, InvalidInputError, UnsupportedError
from tokenplane_engine.loading.files import read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"

_DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype(np.float64),
    "F32": DTYPES["float32"],
    "F16": DTYPES["float16"],
    "BF16": DTYPES["bfloat16"],
}
CODES = _DTYPES | {"I8": np.dtype(np.int8), "U8": np.dtype(np.uint8), "I32": DTYPES["int32"], "I64": np.dtype(np.int64)}
"""The format's names for the dtypes that we read and write."""


@attrs.frozen(kw_only=True)
class StoredTensor:
    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    code: str
    """The file's name for the dtype."""

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.code not in _DTYPES:
            raise UnsupportedError(
                f"{self.name} in {self.path} is {self.code}: pre-quantised weights are not supported; "
                "use the float checkpoint, with the quantization option"
            )
        return _DTYPES[self.code]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def read(self) -> Array:
        """A copy, which is safe from a file that is being saved again."""
        return self._read(self.dtype)

    def read_integers(self) -> Array:
        if self.code not in ("I32", "I64"):
            raise InvalidInputError(f"{self.name} in {self.path} must be integers, not {self.code}")
        return self._read(np.dtype(np.int32 if self.code == "I32" else np.int64)).astype(np.int64)

    def load(self) -> Array:
        """A read-only view of the file, which is unmapped when the array is dropped."""
        dtype = self.dtype
        return np.require(self.load_bytes().view(dtype).reshape(self.shape), requirements="A")

    def load_bytes(self) -> Array:
        skipped = self.offset % mmap.ALLOCATIONGRANULARITY
        length = skipped + math.prod(self.shape) * CODES[self.code].itemsize
        with self.path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=self.offset - skipped)
        return np.frombuffer(mapped, np.uint8, offset=skipped)

    def _read(self, dtype: np.dtype[Any]) -> Array:
        try:
            data = np.fromfile(self.path, np.uint8, math.prod(self.shape) * dtype.itemsize, offset=self.offset)
            return data.view(dtype).reshape(self.shape)
        except (OSError, ValueError) as error:
            raise InvalidInputError(f"cannot read {self.name} from {self.path}, which has changed: {error}") from error


def weight_files(folder: Path) -> list[Path]:
    """The files that should hold the weights. As in transformers, a single file wins over an index."""
    if (folder / SINGLE).exists() or not (folder / INDEX).exists():
        return [folder / SINGLE]
    shards = read_json(folder / INDEX).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise InvalidInputError(f"{folder / INDEX} has no weight_map")
    for shard in shards.values():
        if not isinstance(shard, str) or Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise InvalidInputError(f"{folder / INDEX} names {shard!r}, which is not a safetensors file beside it")
    return [folder / shard for shard in sorted(set(shards.values()))]


def read_checkpoint(folder: Path) -> dict[str, StoredTensor]:
    """Where each tensor is. No weight is read."""
    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        for tensor in read_tensors(path).values():
            if tensor.name in tensors:
                raise InvalidInputError(f"{tensor.name} is in both {tensors[tensor.name].path} and {path}")
            tensors[tensor.name] = tensor
    return tensors


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    """The same for one file."""
    if not path.is_file():
        raise InvalidInputError(f"the weights {path} are missing: download the model again")
    try:
        # The library checks the header against the file, but it would copy each tensor and keep the file mapped.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
    except (SafetensorError, OSError, ValueError) as error:
        raise InvalidInputError(f"{path} is truncated or damaged ({error}): download it again") from error
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(
            name=name,
            path=path,
            offset=8 + length + entry["data_offsets"][0],
            shape=tuple(entry["shape"]),
            code=entry["dtype"],
        )
        for name, entry in header.items()
    }
