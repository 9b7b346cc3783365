"""Single or sharded safetensors files, read one tensor at a time so that memory holds each only once.

No file is mapped, here or through the safetensors library: a mapped file that is cut short kills the process.
"""

import json
import math
from pathlib import Path
from typing import Any

import attrs
import numpy as np

from tokenplane import DTYPES, Array, InvalidInputError, UnsupportedError, checks
from tokenplane_engine.checkpoints.stamps import Stamp, stamp
from tokenplane_engine.files import read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000
"""The format's own limit."""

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
    file_stamp: Stamp | None = None
    """The file's stamp when its header was read. The tensor is not read from a file that has changed since."""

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

    def load(self) -> Array:
        dtype = self.dtype
        return self.load_bytes().view(dtype).reshape(self.shape)

    def read_integers(self) -> Array:
        if self.code not in ("I32", "I64"):
            raise InvalidInputError(f"{self.name} in {self.path} must be integers, not {self.code}")
        return self.load_bytes().view(CODES[self.code]).reshape(self.shape).astype(np.int64)

    def load_bytes(self, start: int = 0, stop: int | None = None) -> Array:
        """Read the tensor's bytes from `start` to `stop`."""
        if stop is None:
            stop = math.prod(self.shape) * CODES[self.code].itemsize
        data = np.empty(stop - start, np.uint8)
        try:
            with self.path.open("rb") as file:
                file.seek(self.offset + start)
                count = file.readinto(data.data)
        except OSError as error:
            raise InvalidInputError(f"cannot read {self.name} from {self.path}: {error.strerror}") from error
        if count < len(data) or self.file_stamp not in (None, stamp(self.path)):
            raise InvalidInputError(
                f"{self.path} was truncated or changed while it was being loaded: try again once it is whole"
            )
        return data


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
    file_stamp = stamp(path)
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            checks.require(length <= min(file_stamp.size - 8, MAX_HEADER_BYTES), "it has no header")
            header = json.loads(file.read(length).decode())
        checks.require(isinstance(header, dict), "its header is not an object")
        header.pop("__metadata__", None)
        _check_layout(header, file_stamp.size - 8 - length)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is truncated or damaged ({error}): download it again") from error
    return {
        name: StoredTensor(
            name=name,
            path=path,
            offset=8 + length + entry["data_offsets"][0],
            shape=tuple(entry["shape"]),
            code=entry["dtype"],
            file_stamp=file_stamp,
        )
        for name, entry in header.items()
    }


def _check_layout(header: dict[str, Any], data_bytes: int) -> None:
    """Check that the tensors fill the `data_bytes` after the header, with no gap and no overlap."""
    for name, entry in header.items():
        checks.require(name.isprintable() and _is_entry(entry), f"the entry of {name!r:.80} is malformed")
    end = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        checks.require(entry["data_offsets"][0] == end, f"{name} does not start where the tensor before it ends")
        start, end = entry["data_offsets"]
        if entry["dtype"] in CODES:  # A tensor of any other dtype is never read.
            needed = math.prod(entry["shape"]) * CODES[entry["dtype"]].itemsize
            checks.require(end - start == needed, f"{name} does not have the bytes that its shape needs")
    checks.require(end == data_bytes, f"its header lists {end:,} bytes of tensors, and it holds {data_bytes:,}")


def _is_entry(entry: Any) -> bool:
    if not isinstance(entry, dict) or not isinstance(entry.get("dtype"), str):
        return False
    shape, offsets = entry.get("shape"), entry.get("data_offsets")
    if not isinstance(shape, list) or not isinstance(offsets, list) or len(shape) > 32 or len(offsets) != 2:
        return False
    return all(type(number) is int and 0 <= number < 2**63 for number in shape + offsets)
