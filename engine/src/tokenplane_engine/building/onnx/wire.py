"""Parses an ONNX file but for its weights, which the library's own loader would all bring into memory.

It walks the protobuf encoding down to each tensor, and turns a large one into external data that lies in the
same file. The library parses what is left.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from tokenplane import InvalidInputError

MAX_STRUCTURE_BYTES = 64 << 20
MAX_FIELDS = 1 << 22

_SMALL = 1024
_VARINT, _DELIMITED, _FIXED_WIDTHS = 0, 2, {1: 8, 5: 4}
# The fields that lead from each message to a tensor, by their numbers in onnx.proto.
_NESTED = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor"},
}
_DATA_FIELDS = (onnx.TensorProto.RAW_DATA_FIELD_NUMBER, onnx.TensorProto.FLOAT_DATA_FIELD_NUMBER)


def read_structure(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise InvalidInputError("it is a Git LFS pointer: run `git lfs pull`")
            model = onnx.ModelProto()
            model.ParseFromString(_Skimmer(file, path.name).message("model", 0, path.stat().st_size))
            return model
    except OSError as error:
        raise InvalidInputError(f"cannot read it: {error.strerror}") from error
    except (DecodeError, UnicodeDecodeError) as error:
        raise InvalidInputError(f"it is truncated, damaged or not ONNX ({error}): export it again") from error


class _Skimmer:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        self._kept_bytes = self._seen_fields = 0

    def message(self, kind: str, start: int, end: int) -> bytes:
        kept = bytearray()
        for number, first, payload, last in self._fields(start, end):
            is_large = last - payload > _SMALL
            if is_large and (inner := _NESTED.get(kind, {}).get(number)):
                content = self.message(inner, payload, last)
                kept += _encode(number << 3 | _DELIMITED) + _encode(len(content)) + content
            elif is_large and kind == "tensor" and number in _DATA_FIELDS:
                # Fields that follow one another merge, so these join the tensor's others.
                pointer = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL)
                for key, value in (("location", self._name), ("offset", payload), ("length", last - payload)):
                    pointer.external_data.add(key=key, value=str(value))
                return b"".join([kept, self.message("rest", last, end), pointer.SerializeToString()])
            else:
                self._kept_bytes += last - first
                if self._kept_bytes > MAX_STRUCTURE_BYTES:
                    raise InvalidInputError(
                        f"it holds more than the limit of {MAX_STRUCTURE_BYTES >> 20} MiB besides its raw weights: "
                        "save it with external data"
                    )
                self._file.seek(first)
                kept += self._file.read(last - first)
        return bytes(kept)

    def _fields(self, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
        """Each field's number, and where it starts, where its payload starts and where it ends."""
        while position < end:
            self._seen_fields += 1
            if self._seen_fields > MAX_FIELDS:
                raise InvalidInputError(f"it holds more than the limit of {MAX_FIELDS:,} entries")
            self._file.seek(position)
            number, encoding = divmod(self._varint(), 8)
            if not number or encoding not in (_VARINT, _DELIMITED, *_FIXED_WIDTHS):
                raise DecodeError(f"no field starts at byte {position}")
            value = _FIXED_WIDTHS.get(encoding) or self._varint()
            payload = self._file.tell()
            last = payload if encoding == _VARINT else payload + value
            if last > end:
                raise DecodeError(f"the field at byte {position} runs past the end")
            yield number, position, payload, last
            position = last

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                break
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise DecodeError(f"the number before byte {self._file.tell()} has no end")


def _encode(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
