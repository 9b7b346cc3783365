"""Parses the header of one GGUF file: its metadata, and where each tensor lies.

The `gguf` package (0.19) has a reader, but it makes NumPy arrays for every string. Llama 3's vocabulary took it 14 s
and 650 MB. It also believes every count, and maps the file, so one that is cut short later kills the process.
"""

import math
import struct
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import attrs

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.arithmetic import round_up
from tokenplane_engine.checkpoints.stamps import Stamp, read_unchanged, stamp

MAX_HEADER_BYTES = 128 << 20
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 16
MAX_VALUES = 1 << 22
"""In all of a file's arrays together. Gemma's vocabulary, which is among the largest, has 1.3 million."""

_MAX_NAME_BYTES = 1024
_MAX_AXES = 4
_DEFAULT_ALIGNMENT = 32
_NUMBER_CODES = {
    "UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i", "UINT64": "Q", "INT64": "q",
    "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?",
}  # fmt: skip
"""The `struct` code of each type of number."""
_LENGTH = struct.Struct("<Q")
_MAGIC = b"GGUF"
_OLD_MAGICS = (b"lmgg", b"fmgg", b"tjgg")


class TensorEntry(NamedTuple):
    name: str
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's."""
    type_name: str
    """ggml's name for its type, such as Q4_K."""
    offset: int
    """In bytes from the start of the tensors' data."""
    nbytes: int
    block_bytes: int


@attrs.frozen(kw_only=True, eq=False)
class Header:
    path: Path
    file_stamp: Stamp
    """The file's stamp when its header was read. No tensor is read from a file that has changed since."""
    metadata: dict[str, Any]
    tensors: list[TensorEntry]
    data_start: int


class _DamageError(Exception):
    """What is wrong with a file, as a clause."""


def read_header(path: Path) -> Header:
    """Read and check the header of a local file."""
    file_stamp = stamp(path)
    if not path.is_file():
        raise InvalidInputError(f"{path} is not a regular file")
    try:
        with path.open("rb") as file:
            return parse_header(file, path, file_stamp)
    except OSError as error:
        raise InvalidInputError(f"cannot read {path}: {error.strerror}") from error


def parse_header(file: BinaryIO, path: Path, file_stamp: Stamp) -> Header:
    """Parse the header at the start of a stream. Each count is checked before memory is taken for what it counts."""
    try:
        _check_signature(path, file.read(8))
        metadata, tensors = _Parser(file, file_stamp.size).parse()
        alignment = _alignment(metadata)
        data_start = round_up(file.tell(), alignment)
        _check_layout(tensors, alignment, max(0, file_stamp.size - data_start))
    except UnsupportedError as error:
        raise UnsupportedError(f"{path}: {error}") from None
    except (_DamageError, struct.error) as error:
        raise InvalidInputError(f"{path} is truncated or damaged ({error}): download it again") from None
    return Header(path=path, file_stamp=file_stamp, metadata=metadata, tensors=tensors, data_start=data_start)


def has_signature(path: Path) -> bool:
    """Whether a file starts as GGUF does, whatever its name."""
    return read_unchanged(path, status := stamp(path), 0, min(4, status.size)).tobytes() == _MAGIC


def _check_signature(path: Path, start: bytes) -> None:
    if start == b"version ":
        raise InvalidInputError(f"{path} is a git-lfs pointer, and not the model: run `git lfs pull`")
    if start.startswith(_OLD_MAGICS):
        raise UnsupportedError("it is in the GGML format that came before GGUF: use a GGUF file of the model")
    if len(start) < 8 or not start.startswith(_MAGIC):
        what = f"it starts with {start!r}" if start else "it is empty"
        raise InvalidInputError(f"{path} is not a GGUF file ({what}): download it again")
    version = int.from_bytes(start[4:8], "little")
    if int.from_bytes(start[4:8], "big") in (1, 2, 3):
        raise UnsupportedError("it is big-endian: use the little-endian file, or convert it with gguf-convert-endian")
    if version not in (2, 3):
        raise UnsupportedError(f"GGUF version {version} is not supported: use a file of version 2 or 3")


class _Parser:
    """Reads a header from just after its version."""

    def __init__(self, file: BinaryIO, file_size: int) -> None:
        self._file = file
        self._file_size = file_size
        self._end = min(file_size, MAX_HEADER_BYTES)
        self._values_left = MAX_VALUES

    def parse(self) -> tuple[dict[str, Any], list[TensorEntry]]:
        tensor_count, key_count = self._numbers("Q", 2, "its header")
        if tensor_count > MAX_TENSORS:
            raise _DamageError(f"it lists {tensor_count:,} tensors, and the limit is {MAX_TENSORS:,}")
        if key_count > MAX_KEYS:
            raise _DamageError(f"it lists {key_count:,} metadata keys, and the limit is {MAX_KEYS:,}")

        metadata = {}
        for _ in range(key_count):
            key = self._name("a metadata key")
            if key in metadata:
                raise _DamageError(f"it has the key {key} twice")
            metadata[key] = self._value(key)
        return metadata, [self._tensor() for _ in range(tensor_count)]

    def _value(self, key: str) -> Any:
        type_name = self._value_type(key)
        if type_name != "ARRAY":
            return self._values(type_name, 1, key)[0]
        type_name = self._value_type(key)
        (count,) = self._numbers("Q", 1, key)
        if type_name == "ARRAY":
            raise _DamageError(f"{key} is an array of arrays")
        if count > self._values_left:
            raise _DamageError(f"{key} lists {count:,} values, and the limit for a file is {MAX_VALUES:,}")
        self._values_left -= count
        return self._values(type_name, count, key)

    def _value_type(self, key: str) -> str:
        from gguf import GGUFValueType

        (number,) = self._numbers("I", 1, key)
        try:
            return GGUFValueType(number).name
        except ValueError:
            raise _DamageError(f"{key} has the unknown value type {number}") from None

    def _values(self, type_name: str, count: int, key: str) -> list[Any]:
        if type_name != "STRING":
            return list(self._numbers(_NUMBER_CODES[type_name], count, key))
        # Tools record paths as the system spelt them, and cut them short. Only the tokenizer's text has to be exact.
        errors = "strict" if key.startswith("tokenizer.") else "replace"
        try:
            return self._strings(count, key, errors)
        except UnicodeDecodeError as error:
            raise _DamageError(f"{key} holds {error.object!r:.40}, which is not UTF-8") from None

    def _tensor(self) -> TensorEntry:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

        name = self._name("a tensor's name")
        (axes,) = self._numbers("I", 1, name)
        if axes > _MAX_AXES:
            raise _DamageError(f"{name} has {axes:,} axes")
        shape = self._numbers("Q", axes, name)[::-1] or (1,)
        (type_number,) = self._numbers("I", 1, name)
        (offset,) = self._numbers("Q", 1, name)
        try:
            tensor_type = GGMLQuantizationType(type_number)
        except ValueError:
            raise UnsupportedError(
                f"{name} has ggml type {type_number}, which the gguf package does not know: "
                "use another quantisation of the model, such as Q4_K_M"
            ) from None

        block_size, block_bytes = GGML_QUANT_SIZES[tensor_type]
        if 0 in shape:
            raise _DamageError(f"{name} has the empty shape {list(shape)}")
        if shape[-1] % block_size:
            raise _DamageError(f"{name} has rows of {shape[-1]}, but {tensor_type.name} has blocks of {block_size}")
        nbytes = math.prod(shape) // block_size * block_bytes
        return TensorEntry(name, shape, tensor_type.name, offset, nbytes, block_bytes)

    def _name(self, what: str) -> str:
        (length,) = self._numbers("Q", 1, what)
        if not 0 < length <= _MAX_NAME_BYTES:
            raise _DamageError(f"{what} is {length:,} bytes long")
        name = self._bytes(length, what).decode(errors="surrogateescape")
        if not name.isprintable():
            raise _DamageError(f"{what} is {name!r:.80}, which is not printable")
        return name

    def _strings(self, count: int, what: str, errors: str) -> list[str]:
        """Read `count` strings. A vocabulary has several hundred thousand, so this loop calls no other method."""
        read = self._file.read
        room = self._end - self._file.tell() - _LENGTH.size * count
        if room < 0:
            raise self._overrun(what)
        strings = []
        for _ in range(count):
            (length,) = _LENGTH.unpack(read(_LENGTH.size))
            room -= length
            if room < 0:
                raise self._overrun(what)
            strings.append(read(length).decode("utf-8", errors))
        return strings

    def _numbers(self, code: str, count: int, what: str) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._bytes(struct.calcsize(layout), what))

    def _bytes(self, count: int, what: str) -> bytes:
        if self._file.tell() + count > self._end:
            raise self._overrun(what)
        return self._file.read(count)

    def _overrun(self, what: str) -> _DamageError:
        if self._end == self._file_size:
            return _DamageError(f"the file ends within {what}")
        return _DamageError(f"{what} takes the header past its limit of {MAX_HEADER_BYTES >> 20} MiB")


def _alignment(metadata: dict[str, Any]) -> int:
    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
        raise _DamageError(f"general.alignment is {alignment!r:.40}, and not a power of two")
    return alignment


def _check_layout(tensors: list[TensorEntry], alignment: int, data_bytes: int) -> None:
    """Check that the tensors follow each other, as llama.cpp requires, within the `data_bytes` after the header."""
    end = 0
    for tensor in tensors:
        expected = round_up(end, alignment)
        if tensor.offset != expected:
            raise _DamageError(
                f"{tensor.name} starts at {tensor.offset:,}, but the tensors before it and an alignment of "
                f"{alignment} put it at {expected:,}"
            )
        end = tensor.offset + tensor.nbytes
    if end > data_bytes:
        raise _DamageError(f"its header lists {end:,} bytes of tensors, and it holds {data_bytes:,}")
