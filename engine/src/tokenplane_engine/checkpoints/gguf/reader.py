"""Opens a GGUF model, in one file or in several, and checks that it is a whole language model."""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.checkpoints.gguf.header import MAX_TENSORS, Header, read_header
from tokenplane_engine.checkpoints.gguf.names import all_parts, part_name, require_parts
from tokenplane_engine.checkpoints.gguf.weights import is_widened, unread_weight
from tokenplane_engine.checkpoints.tensors import Weight

HeaderReader = Callable[[Path], Header]

_OTHER_CONTENTS = {
    "adapter": "a LoRA adapter, not a whole model: give the adapter in PEFT's format as lora, with its base model",
    "imatrix": "an importance matrix, not a model: give one of the files that were quantised with it",
    "mmproj": "a multimodal projector (mmproj), not a language model: give the model's own GGUF file",
    "controlvector": "a control vector, not a model: give the model's own GGUF file",
}
"""What else comes as GGUF, by `general.type`, or by the architecture in files that have no type."""


@attrs.frozen(kw_only=True, eq=False)
class GgufFile:
    """A GGUF model whose headers have been checked, and whose tensors have not been read."""

    paths: tuple[Path, ...]
    """Its parts, in order. Most models have one."""
    metadata: Mapping[str, Any]
    """Plain Python values and lists, under the file's keys."""
    tensors: dict[str, Weight]
    """Under the file's names, with shapes in NumPy's order. Quantised experts are one stacked matrix."""
    shapes: Mapping[str, tuple[int, ...]]
    """The shapes before any stacking."""
    types: Mapping[str, str]
    """ggml's name for the type of each tensor."""
    stored_bytes: Mapping[str, int]

    @property
    def path(self) -> Path:
        return self.paths[0]

    @property
    def architecture(self) -> str:
        return str(self.metadata["general.architecture"])

    def bytes_by_type(self) -> dict[str, int]:
        """Return the bytes that the tensors of each type take in the file, the most first."""
        totals: Counter[str] = Counter()
        for name, type_name in self.types.items():
            totals[type_name] += self.stored_bytes[name]
        return dict(totals.most_common())

    def widening_note(self) -> str | None:
        """Say which of its types have no format of their own size, and what that costs. None if it has no such type."""
        names = [name for name, type_name in self.types.items() if is_widened(type_name)]
        if not names:
            return None
        types = ", ".join(sorted({self.types[name] for name in names}))
        stored = sum(self.stored_bytes[name] for name in names)
        widened = sum(self.tensors[name].nbytes for name in names)
        return (
            f"{self.path.name}: its {types} tensors are widened with the same values, "
            f"and take {widened / 1e6:,.1f} MB in place of {stored / 1e6:,.1f} MB"
        )


def read_gguf(path: Path) -> GgufFile:
    """Locate each tensor of a model, given its file or any one of its parts. Only the headers are read."""
    named = read_header(path)
    parts = _part_paths(named)
    require_parts(str(path.parent), [part.name for part in parts], {part.name for part in parts if part.exists()})
    return join_parts(named, read_header)


def join_parts(named: Header, read: HeaderReader) -> GgufFile:
    """Make a model of one file's header. If it is split, `read` gives the headers of the other parts."""
    headers = _read_parts(named, read)
    first = headers[0]
    _check_is_model(first, has_tensors=any(header.tensors for header in headers))

    owners: dict[str, Header] = {}
    weights = {}
    for header in headers:
        for tensor in header.tensors:
            if tensor.name in owners:
                other = owners[tensor.name]
                where = f"twice in {header.path}" if other is header else f"in both {other.path} and {header.path}"
                raise InvalidInputError(f"the tensor {tensor.name} is {where}: download the model again")
            owners[tensor.name] = header
            weights[tensor.name] = unread_weight(header, tensor)

    entries = [tensor for header in headers for tensor in header.tensors]
    return GgufFile(
        paths=tuple(header.path for header in headers),
        metadata=first.metadata,
        tensors=weights,
        shapes={tensor.name: tensor.shape for tensor in entries},
        types={tensor.name: tensor.type_name for tensor in entries},
        stored_bytes={tensor.name: tensor.nbytes for tensor in entries},
    )


def _part_paths(named: Header) -> list[Path]:
    """Return the files of the model that one file belongs to."""
    path = named.path
    count = _split_number(named, "split.count")
    if count <= 1:  # llama-gguf-split leaves 0 in a file that it has merged.
        return [path]
    name = part_name(path.name)
    if name is None or name.total != count:
        raise InvalidInputError(
            f"{path} is one of {count} parts, so its name must end in "
            f"-{_split_number(named, 'split.no') + 1:05}-of-{count:05}.gguf: give the parts their names back"
        )
    return [path.with_name(part) for part in all_parts(path.name)]


def _read_parts(named: Header, read: HeaderReader) -> list[Header]:
    """Read the header of each part. Only the first keeps its metadata."""
    paths = _part_paths(named)
    if len(paths) == 1:
        return [named]

    headers = []
    expected_tensors = _split_number(named, "split.tensors.count")
    found_tensors = 0
    for index, path in enumerate(paths):
        header = named if path == named.path else read(path)
        _check_part(header, {"split.no": index, "split.count": len(paths), "split.tensors.count": expected_tensors})
        headers.append(attrs.evolve(header, metadata={}) if index else header)
        found_tensors += len(header.tensors)
        if found_tensors > MAX_TENSORS:
            raise InvalidInputError(f"the parts of {named.path} hold more tensors than the limit of {MAX_TENSORS:,}")
    if found_tensors != expected_tensors:
        raise InvalidInputError(
            f"the parts of {named.path} hold {found_tensors} tensors, but split.tensors.count is {expected_tensors}: "
            "download all the parts again, from one place"
        )
    return headers


def _check_part(header: Header, expected: Mapping[str, int]) -> None:
    for key, value in expected.items():
        if _split_number(header, key) != value:
            raise InvalidInputError(
                f"{header.path} does not belong with the other parts: its {key} is {_split_number(header, key)}, "
                f"and not {value}. Download all the parts again, from one place"
            )


def _split_number(header: Header, key: str) -> int:
    number = header.metadata.get(key, 0)
    if type(number) is not int or number < 0:
        raise InvalidInputError(f"{header.path} is damaged ({key} is {number!r:.40}): download it again")
    return number


def _check_is_model(header: Header, *, has_tensors: bool) -> None:
    kind = header.metadata.get("general.type", "model")
    architecture = header.metadata.get("general.architecture")
    if architecture == "clip":
        kind = "mmproj"
    elif architecture == "controlvector":
        kind = architecture
    if isinstance(kind, str) and kind in _OTHER_CONTENTS:
        raise UnsupportedError(f"{header.path} is {_OTHER_CONTENTS[kind]}")
    if architecture is None:
        raise InvalidInputError(f"{header.path} has no general.architecture, so it is not a model that llama.cpp runs")
    if not (isinstance(architecture, str) and architecture.isprintable() and 0 < len(architecture) <= 64):
        raise InvalidInputError(f"{header.path}: general.architecture cannot be {architecture!r:.40}")
    if not has_tensors:
        raise InvalidInputError(f"{header.path} holds no tensors, only metadata such as a vocabulary: give a model")
