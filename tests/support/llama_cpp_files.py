"""Reads, writes and decodes GGUF files with the `gguf` package alone, which makes it an oracle for our reader."""

from typing import NamedTuple

import gguf
import numpy as np


class Blocks(NamedTuple):
    """A tensor of another type than F32, as the file has it."""

    data: np.ndarray
    type: gguf.GGMLQuantizationType


def read_file(path):
    """Return the keys, and the tensors as float32 arrays or `Blocks`."""
    reader = gguf.GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    tensors = {
        tensor.name: tensor.data if tensor.tensor_type.name == "F32" else Blocks(tensor.data, tensor.tensor_type)
        for tensor in reader.tensors
    }
    return keys, tensors


def write_file(path, keys, tensors):
    """A key or a tensor that is None is left out."""
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for name, value in keys.items():
        if value is not None and name != "general.architecture":
            is_unsigned = type(value) is int and 0 <= value < 2**32
            kind = gguf.GGUFValueType.UINT32 if is_unsigned else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(name, value, kind)
    for name, tensor in tensors.items():
        if isinstance(tensor, Blocks):
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
        elif tensor is not None:
            writer.add_tensor(name, np.ascontiguousarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def decoded(tensor):
    return gguf.dequantize(*tensor).astype(np.float32, copy=False) if isinstance(tensor, Blocks) else np.array(tensor)


def write_decoded(source, path):
    """Write the same model with every tensor decoded to F32."""
    keys, tensors = read_file(source)
    return write_file(path, keys, {name: decoded(tensor) for name, tensor in tensors.items()})
