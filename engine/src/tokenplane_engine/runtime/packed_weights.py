"""Starts from an engine folder's packed weights, if they suit the device. Otherwise it says why they do not."""

import logging
import re
import sys
from collections.abc import Mapping
from pathlib import Path

import attrs
import importlib_metadata

from tokenplane import BufferSpec, Device, InvalidInputError, Purpose
from tokenplane_engine.checkpoints.checksums import checksum
from tokenplane_engine.checkpoints.engine_folder import PACKED_FILES, EngineFolder
from tokenplane_engine.checkpoints.packed_file import Entry, Index, MappedData, check_sources, parse_index, read_origin
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.device_limits import fits
from tokenplane_engine.models.description import ModelDescription
from tokenplane_engine.models.loading import ModelFiles
from tokenplane_engine.runtime.settings import Settings
from tokenplane_engine.weights.split_matrix import Matrix
from tokenplane_engine.weights.upload import check_room, share_head, weight_specs

_REMEDY = "Build the engine again here"

log = logging.getLogger("tokenplane")


class _Unusable(Exception):
    """The packed weights are sound, as far as is known, but not for this start. The message says why."""


@attrs.frozen(eq=False)
class PackedWeights:
    """Packed weights that suit a device. No result may be trusted before `verify` has returned."""

    index: Index
    _specs: dict[str, BufferSpec]
    _data: MappedData

    def load(self, device: Device, tensors: Mapping[str, Weight]) -> dict[str, Matrix]:
        """Return what `load_weights` would."""
        check_room(device, tensors, self._specs)
        weights: dict[str, Matrix] = {}
        # The constants go last, so that they lie together, and not each among the memory that a matrix gave up.
        for name in sorted(self._specs, key=lambda name: self.index.entries[name].layout is None):
            try:
                weights[name] = self._load_one(device, self._specs[name], self.index.entries[name])
            except InvalidInputError:
                self.verify()  # If the file is damaged, that is the better message.
                raise
        return share_head(device, tensors, weights)

    def verify(self) -> None:
        self._data.verify()

    def _load_one(self, device: Device, spec: BufferSpec, entry: Entry) -> Matrix:
        data = self._data.bytes_of(entry)
        if entry.layout is not None:
            return device.adopt_packed(spec, entry.layout, data)
        buffer = device.allocate(spec)
        device.write(buffer, data.view(spec.numpy_dtype).reshape(spec.shape))
        return buffer


def open_packed(engine: EngineFolder, device: Device, files: ModelFiles, settings: Settings) -> PackedWeights | None:
    """Map an engine's packed weights, and begin to check them. Return None if the portable ones must be used."""
    if not engine.has_packed_weights:
        return None
    try:
        return _open(engine, device, files, settings)
    except _Unusable as reason:
        log.warning("the packed weights of %s are not used, so it starts more slowly: %s", engine.path, reason)
    return None


def release_of(model: ModelDescription) -> str:
    """Name the code that derives a model's buffers from its tensors: the engine's version, and the family's source."""
    # Asking for the version itself would import a parser of e-mail headers, which takes 10 ms.
    metadata = importlib_metadata.distribution("tokenplane-engine").read_text("METADATA") or ""
    version = re.search(r"^Version: (.*)$", metadata, re.MULTILINE)
    source = getattr(sys.modules.get(type(model.network).__module__), "__file__", None)
    family = checksum(Path(source)) if source and Path(source).is_file() else "unknown"
    return f"{version[1] if version else 'unknown'}, family {family}"


def describe_spec(spec: BufferSpec) -> str:
    """Return all of a weight's spec that its bytes depend on."""
    format = attrs.astuple(spec.quantization) if spec.quantization else None
    return f"{spec.purpose.value} {spec.dtype}{list(spec.shape)} {format}"


def _open(engine: EngineFolder, device: Device, files: ModelFiles, settings: Settings) -> PackedWeights:
    for name in PACKED_FILES:
        if not (engine.path / name).is_file():
            raise _Unusable(f"{name} is missing. {_REMEDY}")
    origin, text = read_origin(engine)
    if origin.release != release_of(files.description):
        raise _Unusable(f"another release of Tokenplane, or of the model's family, packed them. {_REMEDY}")
    index = parse_index(engine, text)
    check_sources(engine, index)
    tensors = files.fitted(device.capabilities).weights(swappable_head=settings.max_lm_heads > 0)
    specs = weight_specs(device, tensors, settings.quantization, index.unquantized)
    for spec in specs.values():
        _check_entry(device, index, spec)
    try:
        return PackedWeights(index, specs, MappedData(engine, index))
    except OSError as error:
        raise _Unusable(f"they cannot be mapped ({error.strerror})") from None


def _check_entry(device: Device, index: Index, spec: BufferSpec) -> None:
    entry = index.entries.get(spec.name)
    key, nbytes = None, spec.nbytes
    if spec.purpose is not Purpose.CONSTANT:
        layout = device.packed_layout(spec) if fits(device, spec) else None
        if layout is None:
            raise _Unusable(f"they are for {index.backend}, and this {device.name} device or an extension adopts none")
        key, nbytes = layout.key, layout.nbytes
    if entry and entry.layout != key:
        raise _Unusable(f"their layout is {entry.layout!r}, and this device's is {key!r}. {_REMEDY}")
    if entry is None or (entry.spec, entry.nbytes) != (describe_spec(spec), nbytes):
        raise _Unusable(f"they do not hold {spec}, which this device and these settings call for")
