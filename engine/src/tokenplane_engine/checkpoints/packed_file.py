"""An engine folder's packed weights: one file that is mapped as it is, and an index of what lies where in it."""

import contextlib
import mmap
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec
import numpy as np

from tokenplane import PACKED_ALIGNMENT, Array, InvalidInputError
from tokenplane_engine.arithmetic import ceil_div, round_down, round_up
from tokenplane_engine.checkpoints.checksums import checksum_of_bytes, sampled_checksum
from tokenplane_engine.checkpoints.engine_folder import PACKED_DATA, PACKED_FILES, PACKED_INDEX, EngineFolder
from tokenplane_engine.checkpoints.engine_weights import EMBEDDING_FILE
from tokenplane_engine.checkpoints.safetensors_reader import SINGLE
from tokenplane_engine.checkpoints.threads import loading_threads

_HUGE_PAGE = 2 << 20
_MOST_PARTS = 4
_SMALLEST_PART = 64 << 20

_Size = Annotated[int, msgspec.Meta(ge=0)]


class Entry(msgspec.Struct, frozen=True):
    """One buffer's bytes."""

    spec: str
    """The buffer that they were made for."""
    layout: str | None
    """The key of the backend's layout. None for a constant, which is stored as an ordinary array."""
    offset: _Size
    nbytes: _Size


class Origin(msgspec.Struct, frozen=True):
    """What the weights were packed by. The other fields of an index are read only if its `release` is this one's."""

    release: str
    backend: str


class Index(Origin, frozen=True):
    """The contents of `PACKED_INDEX`. It also records what a start would otherwise read the weights to learn."""

    sources: dict[str, str]
    """The `sampled_checksum` of each file of portable weights."""
    kv_fits_float16: bool
    unquantized: list[str]
    """The matrices that stay floats, since float16 cannot hold their scales."""
    entries: dict[str, Entry]
    nbytes: _Size
    checksums: list[str]
    """Those of the data's equal parts, which threads can check side by side."""


class DataWriter:
    """Appends aligned arrays to a file. It writes whole huge pages, which lets Linux cache the file in such pages."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pending = bytearray()
        self.nbytes = 0

    def append(self, data: Array) -> int:
        """Add a flat array of bytes, and return its offset."""
        offset = round_up(self.nbytes, PACKED_ALIGNMENT)
        self._pending += bytes(offset - self.nbytes)
        self.nbytes = offset + len(data)
        start = min(len(data), -len(self._pending) % _HUGE_PAGE)
        self._pending += data[:start].data
        if start < len(data):
            self.flush()
            stop = start + round_down(len(data) - start, _HUGE_PAGE)
            self._file.write(data[start:stop].data)
            self._pending += data[stop:].data
        return offset

    def flush(self) -> None:
        self._file.write(self._pending)
        self._pending.clear()


def part_checksums(folder: Path) -> list[str]:
    """Return the `checksums` of the data that has been written into `folder`."""
    nbytes = (folder / PACKED_DATA).stat().st_size
    count = min(_MOST_PARTS, ceil_div(nbytes, _SMALLEST_PART))
    with (folder / PACKED_DATA).open("rb") as file:
        return [checksum_of_bytes(_windows(file, part.stop - part.start)) for part in _parts(nbytes, count)]


def source_checksums(folder: Path) -> dict[str, str]:
    """Return the `sources` of the portable weights that are in `folder` now."""
    return {name: sampled_checksum(folder / name) for name in (SINGLE, EMBEDDING_FILE)}


def read_origin(engine: EngineFolder) -> tuple[Origin, bytes]:
    """Return who packed an engine's weights, and the checked text of the index, for `parse_index`."""
    try:
        text = (engine.path / PACKED_INDEX).read_bytes()
    except OSError as error:
        raise InvalidInputError(f"cannot read {engine.path / PACKED_INDEX}: {error.strerror}") from error
    if checksum_of_bytes([text]) != engine.files.get(PACKED_INDEX):
        raise engine.not_as_built(PACKED_INDEX)
    try:
        return msgspec.json.decode(text, type=Origin), text
    except msgspec.DecodeError:
        raise engine.not_as_built(PACKED_INDEX) from None


def parse_index(engine: EngineFolder, text: bytes) -> Index:
    try:
        index = msgspec.json.decode(text, type=Index)
    except msgspec.DecodeError:
        raise engine.not_as_built(PACKED_INDEX) from None
    is_inside = all(entry.offset + entry.nbytes <= index.nbytes for entry in index.entries.values())
    if not (is_inside and 1 <= len(index.checksums) <= _MOST_PARTS):
        raise engine.not_as_built(PACKED_INDEX)
    return index


def check_sources(engine: EngineFolder, index: Index) -> None:
    """Refuse an engine in which someone has replaced the portable weights, and would expect the new ones to run."""
    try:
        found = source_checksums(engine.path)
    except OSError as error:
        raise InvalidInputError(f"cannot read {error.filename or engine.path}: {error.strerror}") from error
    for name, sampled in found.items():
        if sampled != index.sources.get(name):
            raise engine.not_as_built(name)


def describe_packed(engine: EngineFolder) -> dict[str, str | int] | None:
    """Return the backend and the size of an engine's packed weights, or None if it has none."""
    if not (engine.has_packed_weights and all((engine.path / name).is_file() for name in PACKED_FILES)):
        return None
    origin, _ = read_origin(engine)
    return {"backend": origin.backend, "bytes": (engine.path / PACKED_DATA).stat().st_size}


class MappedData:
    """The mapped file. Threads check all of it while the rest of the engine starts, which also maps its pages in."""

    def __init__(self, engine: EngineFolder, index: Index) -> None:
        """Raises `OSError` if the file cannot be mapped."""
        self._engine = engine
        self._expected = index.checksums
        if (engine.path / PACKED_DATA).stat().st_size != index.nbytes:
            raise engine.not_as_built(PACKED_DATA)
        with (engine.path / PACKED_DATA).open("rb") as file:
            try:
                pages = mmap.mmap(file.fileno(), index.nbytes, access=mmap.ACCESS_READ)
            except ValueError:  # It is shorter than it was a moment ago.
                raise engine.not_as_built(PACKED_DATA) from None
        with contextlib.suppress(AttributeError, OSError):  # With this advice, Linux reads it from disk in huge pages.
            pages.madvise(mmap.MADV_HUGEPAGE)
        self._bytes = np.frombuffer(pages, np.uint8)
        self._parts = _parts(index.nbytes, len(index.checksums))
        self._found: list[str | None] = [None] * len(self._parts)
        self._threads = []
        for number in range(len(self._parts) if loading_threads() > 1 else 0):
            thread = threading.Thread(target=self._hash, args=(number,), name="tokenplane-checksum", daemon=True)
            with contextlib.suppress(RuntimeError):  # If no thread can start, `verify` does the work.
                thread.start()
                self._threads.append(thread)

    def bytes_of(self, entry: Entry) -> Array:
        return self._bytes[entry.offset : entry.offset + entry.nbytes]

    def verify(self) -> None:
        """Wait for the check, and raise an error if it failed."""
        for thread in self._threads:
            thread.join()
        for number, found in enumerate(self._found):
            if found is None:
                self._hash(number)
        if self._found != self._expected:
            raise self._engine.not_as_built(PACKED_DATA)
        self._engine.check_not_replaced()

    def _hash(self, number: int) -> None:
        # It is one call, which needs the GIL only at its ends, so loading the tokenizer does not hold it up.
        self._found[number] = checksum_of_bytes([self._bytes[self._parts[number]].data])


def _parts(nbytes: int, count: int) -> list[slice]:
    return [slice(nbytes * number // count, nbytes * (number + 1) // count) for number in range(count)]


def _windows(file: BinaryIO, nbytes: int) -> Iterable[bytes]:
    for start in range(0, nbytes, _HUGE_PAGE):
        yield file.read(min(_HUGE_PAGE, nbytes - start))
