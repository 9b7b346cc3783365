"""Turns the entry of a tensor in a GGUF header into a `Weight`, which reads and unpacks it when it is loaded."""

import functools
import math

import numpy as np

from tokenplane import DTYPES, InvalidInputError, QuantizedArray, UnsupportedError
from tokenplane_engine.checkpoints.file_array import FileArray
from tokenplane_engine.checkpoints.gguf.blocks import BlockType, Bytes, native_types
from tokenplane_engine.checkpoints.gguf.header import Header, TensorEntry
from tokenplane_engine.checkpoints.gguf.widened import WIDENED_TYPES, decode
from tokenplane_engine.checkpoints.stamps import read_unchanged
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.checkpoints.threads import map_on_threads

_FLOAT_TYPES = {"F32": DTYPES["float32"], "F16": DTYPES["float16"], "BF16": DTYPES["bfloat16"]}
_CHUNK_WEIGHTS = 1 << 19
"""So many are unpacked at a time, so that the temporary arrays stay in the processor's cache."""


def is_widened(type_name: str) -> bool:
    """Whether a matrix of this type takes much more room in memory than in the file."""
    return type_name not in _FLOAT_TYPES and type_name not in native_types()


def unread_weight(header: Header, tensor: TensorEntry) -> Weight:
    """Describe a tensor without reading it. A quantised one with more than two axes becomes one stacked matrix."""
    path = header.path  # The weight outlives the header, and must not keep its vocabulary in memory.
    offset = header.data_start + tensor.offset
    read = functools.partial(read_unchanged, path, header.file_stamp, offset, tensor.nbytes)
    type_name = tensor.type_name
    if type_name in _FLOAT_TYPES:
        dtype = _FLOAT_TYPES[type_name]
        array = FileArray(path=path, file_stamp=header.file_stamp, offset=offset, shape=tensor.shape, dtype=dtype)
        return Weight(shape=tensor.shape, dtype=dtype, load=array)
    if not _can_decode(type_name):
        raise UnsupportedError(
            f"{tensor.name} in {path} is {type_name}, which the gguf package cannot decode: "
            "use another quantisation of the model, such as Q4_K_M"
        )

    is_vector = len(tensor.shape) == 1
    shape = tensor.shape if is_vector else (math.prod(tensor.shape[:-1]), tensor.shape[-1])
    block_type = native_types().get(type_name) or WIDENED_TYPES.get(type_name)
    if is_vector or block_type is None:  # A later release of the package may decode more types.
        return Weight(shape=shape, dtype=DTYPES["float32"], load=lambda: decode(read(), type_name).reshape(shape))

    def load() -> QuantizedArray:
        matrix = _unpack(read().reshape(-1, tensor.block_bytes), block_type, shape)
        if not all(np.isfinite(terms).all() for terms in (matrix.scales, matrix.offsets) if terms is not None):
            raise InvalidInputError(
                f"{path} is damaged ({tensor.name} has a scale that is not finite): download it again"
            )
        return matrix

    return Weight.quantized(block_type.format, shape, load)


@functools.cache
def _can_decode(type_name: str) -> bool:
    """Ask the package by decoding one block, since it has no public list."""
    from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

    _, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[type_name]]
    try:
        decode(np.zeros(block_bytes, np.uint8), type_name)
    except NotImplementedError:
        return False
    return True


def _unpack(blocks: Bytes, block_type: BlockType, shape: tuple[int, ...]) -> QuantizedArray:
    """Unpack [blocks, bytes of a block] into a matrix of `shape`."""
    arrays = {name: np.empty(*layout) for name, layout in block_type.format.layout(shape).items()}
    step = _CHUNK_WEIGHTS * len(blocks) // math.prod(shape)

    def unpack_chunk(start: int) -> None:
        chunk = slice(start, start + step)
        for name, unpacked in block_type.unpack(blocks[chunk]).items():
            arrays[name].reshape(len(blocks), -1)[chunk] = unpacked

    map_on_threads(unpack_chunk, range(0, len(blocks), step))
    return QuantizedArray(format=block_type.format, **arrays)
