"""Parses an ONNX file without reading its weights.

`onnx.load` reads inline weights even with `load_external_data=False`: a file with 512 MiB of them took 1,024 MiB of
memory, against less than 1 MiB here. So this module walks the protobuf encoding down to each tensor, and replaces a
large one's data with a reference to its place in the same file. The library parses what is left.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from tokenplane import InvalidInputError

MAX_STRUCTURE_BYTES = 64 << 20
MAX_FIELDS = 1 << 22

_SMALL_BYTES = 1024
"""A field of at most this size is copied as it is."""
_LFS_POINTER = b"version https://git-lfs"

# Protobuf's wire types.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}

# The fields that lead from each message to a tensor, by their numbers in onnx.proto.
_NESTED = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor"},
}
_DATA_FIELDS = (onnx.TensorProto.RAW_DATA_FIELD_NUMBER, onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER)


def read_structure(path: Path) -> onnx.ModelProto:
    """Parse a model, in which each large tensor has become external data that points into the file itself."""
    try:
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise InvalidInputError("it is a Git LFS pointer: run `git lfs pull`")
            model = onnx.ModelProto()
            model.ParseFromString(_Skimmer(file, path.name).copy_message("model", 0, path.stat().st_size))
            return model
    except OSError as error:
        raise InvalidInputError(f"cannot read it: {error.strerror}") from error
    except (DecodeError, UnicodeDecodeError) as error:
        raise InvalidInputError(f"it is truncated, damaged or not ONNX ({error}): export it again") from error


class _Field(NamedTuple):
    """One field of a message, with its positions in the file."""

    number: int
    start: int
    payload_start: int
    end: int

    @property
    def payload_bytes(self) -> int:
        return self.end - self.payload_start


class _Skimmer:
    """Copies a file's messages, and leaves out the data of large tensors."""

    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file = file
        self._name = name
        self._copied_bytes = 0
        self._seen_fields = 0

    def copy_message(self, kind: str, start: int, end: int) -> bytes:
        """Return the encoding of the message between two positions. `kind` decides which fields are looked into."""
        copy = bytearray()
        for field in self._fields(start, end):
            is_large = field.payload_bytes > _SMALL_BYTES
            inner_kind = _NESTED.get(kind, {}).get(field.number)
            if is_large and inner_kind:
                content = self.copy_message(inner_kind, field.payload_start, field.end)
                tag = (field.number << 3) | _LENGTH_DELIMITED
                copy += _encode_varint(tag) + _encode_varint(len(content)) + content
            elif is_large and kind == "tensor" and field.number in _DATA_FIELDS:
                # Protobuf merges messages that follow one another, so the reference joins the tensor's other fields.
                rest = self.copy_message("rest of tensor", field.end, end)
                return bytes(copy) + rest + self._reference_to(field)
            else:
                copy += self._copy_field(field)
        return bytes(copy)

    def _reference_to(self, data: _Field) -> bytes:
        """Encode the fields that make a tensor external, with `data` as its contents."""
        reference = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
        reference.external_data.add(key="location", value=self._name)
        reference.external_data.add(key="offset", value=str(data.payload_start))
        reference.external_data.add(key="length", value=str(data.payload_bytes))
        return bytes(reference.SerializeToString())

    def _copy_field(self, field: _Field) -> bytes:
        self._copied_bytes += field.end - field.start
        if self._copied_bytes > MAX_STRUCTURE_BYTES:
            raise InvalidInputError(
                f"it holds more than the limit of {MAX_STRUCTURE_BYTES >> 20} MiB besides its raw weights: "
                "save it with external data"
            )
        self._file.seek(field.start)
        return self._file.read(field.end - field.start)

    def _fields(self, position: int, end: int) -> Iterator[_Field]:
        """Yield the fields between two positions, without reading their payloads."""
        while position < end:
            self._seen_fields += 1
            if self._seen_fields > MAX_FIELDS:
                raise InvalidInputError(f"it holds more than the limit of {MAX_FIELDS:,} entries")
            self._file.seek(position)
            number, wire_type = divmod(self._read_varint(), 8)
            if number == 0 or wire_type not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_WIDTHS):
                raise DecodeError(f"no field starts at byte {position}")
            if wire_type == _VARINT:
                self._read_varint()
                payload_bytes = 0
            elif wire_type == _LENGTH_DELIMITED:
                payload_bytes = self._read_varint()
            else:
                payload_bytes = _FIXED_WIDTHS[wire_type]
            payload_start = self._file.tell()
            field = _Field(number, position, payload_start, payload_start + payload_bytes)
            if field.end > end:
                raise DecodeError(f"the field at byte {position} runs past the end")
            yield field
            position = field.end

    def _read_varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self._file.read(1)
            if not byte:
                break
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise DecodeError(f"the number before byte {self._file.tell()} has no end")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append((value & 0x7F) | 0x80)
        value >>= 7
    return bytes([*encoded, value])
