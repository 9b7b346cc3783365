"""Adds a backend's packed weights to a new engine folder, so that it starts by mapping them."""

import errno
import logging
import stat
from collections.abc import Mapping
from pathlib import Path

import msgspec
import numpy as np

from tokenplane import Array, Backend, BufferSpec, Device, Purpose, TokenplaneError, list_backends, open_device
from tokenplane_engine.checkpoints.engine_folder import PACKED_DATA, PACKED_FILES, PACKED_INDEX
from tokenplane_engine.checkpoints.packed_file import DataWriter, Entry, Index, part_checksums, source_checksums
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.device_limits import fits
from tokenplane_engine.models.kv_ranges import kv_fits_float16
from tokenplane_engine.models.loading import ModelFiles, read_model
from tokenplane_engine.runtime.packed_weights import describe_spec, release_of
from tokenplane_engine.weights.upload import out_of_range_matrices, store, weight_specs

_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH

log = logging.getLogger("tokenplane")


def add_packed_weights(
    folder: Path, backend: str | type[Backend], quantization: str | None, *, swappable_head: bool
) -> bool:
    """Pack the weights of the engine in `folder`, which must then be sealed again. Return whether it could.

    The engine is complete without them, so a backend that cannot run it, or a full disk, only causes a warning.
    """
    try:
        with open_device(_choose(backend)) as device:
            files = read_model(folder).fitted(device.capabilities)
            return _pack(folder, device, files, files.weights(swappable_head=swappable_head), quantization)
    except TokenplaneError as error:
        reason = str(error)
    except MemoryError:
        reason = "there is too little memory to pack them"
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        reason = f"there is no room for them ({error.strerror})"
    for name in PACKED_FILES:
        (folder / name).unlink(missing_ok=True)
    log.warning("the engine has no packed weights, so it starts more slowly: %s", reason)
    return False


def _choose(backend: str | type[Backend]) -> str | type[Backend]:
    """Resolve "auto" as a start will, but leave it to that start to warn of the backends that it passes over."""
    if backend != "auto":
        return backend
    return next((info.name for info in list_backends() if info.state == "usable"), backend)


def _pack(
    folder: Path, device: Device, files: ModelFiles, tensors: Mapping[str, Weight], quantization: str | None
) -> bool:
    if not _has_layouts(device, weight_specs(device, tensors, quantization)):
        log.info("the engine has no packed weights: %s has no packed layout for them", device.name)
        return False
    unquantized = out_of_range_matrices(device, tensors, quantization)
    entries = {}
    with (folder / PACKED_DATA).open("wb") as file:
        writer = DataWriter(file)
        for name, spec in weight_specs(device, tensors, quantization, unquantized).items():
            layout = device.packed_layout(spec)
            data = _packed_bytes(device, spec, tensors[name])
            entries[name] = Entry(describe_spec(spec), layout.key if layout else None, writer.append(data), len(data))
        writer.flush()
    index = Index(
        release=release_of(files.description),
        backend=device.name,
        sources=source_checksums(folder),
        kv_fits_float16=kv_fits_float16(files.description.graph, tensors),
        unquantized=unquantized,
        entries=entries,
        nbytes=writer.nbytes,
        checksums=part_checksums(folder),
    )
    (folder / PACKED_INDEX).write_bytes(msgspec.json.encode(index))
    # A program that writes into the file, as `cp` does, would change the weights of every process that maps it.
    (folder / PACKED_DATA).chmod((folder / PACKED_DATA).stat().st_mode & ~_WRITABLE)
    return True


def _has_layouts(device: Device, specs: Mapping[str, BufferSpec]) -> bool:
    matrices = [spec for spec in specs.values() if spec.purpose is not Purpose.CONSTANT]
    return all(fits(device, spec) and device.packed_layout(spec) for spec in matrices)


def _packed_bytes(device: Device, spec: BufferSpec, tensor: Weight) -> Array:
    if spec.purpose is Purpose.CONSTANT:
        return np.ascontiguousarray(tensor.load(), spec.numpy_dtype).reshape(-1).view(np.uint8)
    with device.allocate(spec) as buffer:
        store(device, buffer, tensor.load())
        return device.read_packed(buffer)
