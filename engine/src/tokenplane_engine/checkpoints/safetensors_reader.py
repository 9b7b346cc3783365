"""Reads single or sharded safetensors files, one tensor at a time, so that memory holds each only once.

The safetensors library (0.8) maps the file. Reading 512 MiB through it took 528 MiB of resident memory against 16 MiB
here, and a file that was cut short killed the process with SIGBUS. Its "pread" backend avoids both, but still needs
address space for the whole file, which `ulimit -v` may deny.
"""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

import attrs
import msgspec
import numpy as np

from tokenplane import DTYPES, Array, InvalidInputError, UnsupportedError, checks
from tokenplane_engine.checkpoints.file_array import FileArray
from tokenplane_engine.checkpoints.stamps import Stamp, read_unchanged, stamp
from tokenplane_engine.files import check_type, read_json

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
GPTQ_CONFIG = "quantize_config.json"
AWQ_CONFIG = "quant_config.json"
"""In these two, old quantised checkpoints have what `config.json` now has as its `quantization_config`."""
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
_READ_AS = CODES | dict.fromkeys(("F8_E4M3", "F8_E8M0"), np.dtype(np.uint8))

_FILE_STEM = re.compile(r"[\w.+-]{1,200}", re.ASCII)
_Size = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class _HeaderEntry(msgspec.Struct):
    dtype: str
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(max_length=32)]
    data_offsets: tuple[_Size, _Size]
    """The tensor's start and end, in bytes from the end of the header."""


@attrs.frozen(kw_only=True)
class StoredTensor:
    """Where a tensor lies in a file. Nothing is read until it is loaded."""

    name: str
    path: Path
    offset: int
    shape: tuple[int, ...]
    code: str
    """The file's name for the dtype."""
    file_stamp: Stamp
    """The file's stamp when its header was read. The tensor is not read from a file that has changed since."""

    @property
    def is_float(self) -> bool:
        return self.code in _DTYPES

    @property
    def dtype(self) -> np.dtype[Any]:
        if not self.is_float:
            raise UnsupportedError(
                f"{self.name} in {self.path} is {self.code}, and must be float: quantised weights are read only "
                "from a whole model whose config.json has a quantization_config"
            )
        return _DTYPES[self.code]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def load(self) -> Array:
        return self.array()()

    def array(self) -> FileArray:
        """Return a float tensor as an array that is still in its file."""
        return FileArray(
            path=self.path, file_stamp=self.file_stamp, offset=self.offset, shape=self.shape, dtype=self.dtype
        )

    def read(self) -> Array:
        """Read a tensor of floats or integers. Floats of 8 bits come as their bytes."""
        return self.load_bytes().view(_READ_AS[self.code]).reshape(self.shape)

    def read_integers(self) -> Array:
        if self.code not in ("I32", "I64"):
            raise InvalidInputError(f"{self.name} in {self.path} must be integers, not {self.code}")
        return self.read().astype(np.int64)

    def load_bytes(self, start: int = 0, stop: int | None = None) -> Array:
        """Read the tensor's bytes from `start` to `stop`."""
        if stop is None:
            stop = math.prod(self.shape) * _READ_AS[self.code].itemsize
        return read_unchanged(self.path, self.file_stamp, self.offset + start, stop - start)


def weight_files(folder: Path) -> list[Path]:
    """Return the files that should hold the weights. As in transformers, a single file wins over an index."""
    if (folder / SINGLE).exists():
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        return [folder / _single_name(folder)]
    index = folder / INDEX
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise InvalidInputError(f"{index} has no weight_map")
    for shard in weight_map.values():
        if not isinstance(shard, str) or Path(shard).name != shard or not shard.endswith(".safetensors"):
            raise InvalidInputError(f"{index} names {shard!r}, which is not a safetensors file beside it")
    return [folder / shard for shard in sorted(set(weight_map.values()))]


def _single_name(folder: Path) -> str:
    """Return the name of the only file of weights. AutoGPTQ gives it one such as gptq_model-4bit-128g.safetensors."""
    stem = read_json(folder / GPTQ_CONFIG, optional=True).get("model_file_base_name")
    if not stem:
        return SINGLE
    if not isinstance(stem, str) or not _FILE_STEM.fullmatch(stem):
        raise InvalidInputError(f"{folder / GPTQ_CONFIG} names {stem!r:.60}, which is not a file beside it")
    return f"{stem}.safetensors"


def read_checkpoint(folder: Path) -> dict[str, StoredTensor]:
    """Locate each tensor of a model folder. Only the files' headers are read."""
    tensors: dict[str, StoredTensor] = {}
    for path in weight_files(folder):
        for tensor in read_tensors(path).values():
            if tensor.name in tensors:
                raise InvalidInputError(f"{tensor.name} is in both {tensors[tensor.name].path} and {path}")
            tensors[tensor.name] = tensor
    return tensors


def read_tensors(path: Path) -> dict[str, StoredTensor]:
    """Locate each tensor of one file. Only its header is read."""
    if not path.is_file():
        raise InvalidInputError(f"the weights {path} are missing: download the model again")
    file_stamp = stamp(path)
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            checks.require(length <= min(file_stamp.size - 8, MAX_HEADER_BYTES), "it has no header")
            header = _parse_header(file.read(length))
        _check_layout(header, file_stamp.size - 8 - length)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{path} is truncated or damaged ({error}): download it again") from error
    return {
        name: StoredTensor(
            name=name,
            path=path,
            offset=8 + length + entry.data_offsets[0],
            shape=entry.shape,
            code=entry.dtype,
            file_stamp=file_stamp,
        )
        for name, entry in header.items()
    }


def _parse_header(data: bytes) -> dict[str, _HeaderEntry]:
    raw = check_type("its header", json.loads(data.decode()), dict)
    raw.pop("__metadata__", None)
    header = {}
    for name, entry in raw.items():
        checks.require(name.isprintable(), f"the name {name!r:.80} is not printable")
        header[name] = check_type(f"the entry of {name:.80}", entry, _HeaderEntry)
    return header


def _check_layout(header: dict[str, _HeaderEntry], data_bytes: int) -> None:
    """Check that the tensors fill the `data_bytes` after the header, with no gap and no overlap."""
    end = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1].data_offsets):
        checks.require(entry.data_offsets[0] == end, f"{name} does not start where the tensor before it ends")
        start, end = entry.data_offsets
        if entry.dtype in _READ_AS:  # A tensor of any other dtype is never read.
            needed = math.prod(entry.shape) * _READ_AS[entry.dtype].itemsize
            checks.require(end - start == needed, f"{name} does not have the bytes that its shape needs")
    checks.require(end == data_bytes, f"its header lists {end:,} bytes of tensors, and it holds {data_bytes:,}")
