"""Turns the entry of a tensor in a GGUF header into a `Weight`, which reads and unpacks it when it is loaded."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tokenplane import DTYPES, Array, InvalidInputError, QuantizedArray, UnsupportedError, host_threads
from tokenplane_engine.checkpoints.gguf.blocks import BlockType, Bytes, native_types
from tokenplane_engine.checkpoints.gguf.header import Header, TensorEntry
from tokenplane_engine.checkpoints.stamps import read_unchanged
from tokenplane_engine.checkpoints.tensors import Weight

_FLOAT_TYPES = {"F32": DTYPES["float32"], "F16": DTYPES["float16"], "BF16": DTYPES["bfloat16"]}
_CHUNK_WEIGHTS = 1 << 19
"""So many are unpacked at a time, so that the temporary arrays stay in the processor's cache."""


def is_widened(type_name: str) -> bool:
    """Whether a matrix of this type takes much more room in memory than in the file."""
    return type_name not in _FLOAT_TYPES and type_name not in _native_types()


def unread_weight(header: Header, tensor: TensorEntry) -> Weight:
    """Describe a tensor without reading it. A quantised one with more than two axes becomes one stacked matrix."""

    def read() -> Bytes:
        return read_unchanged(header.path, header.file_stamp, header.data_start + tensor.offset, tensor.nbytes)

    if tensor.type_name in _FLOAT_TYPES:
        dtype = _FLOAT_TYPES[tensor.type_name]
        return Weight(shape=tensor.shape, dtype=dtype, load=lambda: read().view(dtype).reshape(tensor.shape))
    if not _can_decode(tensor.type_name):
        raise UnsupportedError(
            f"{tensor.name} in {header.path} is {tensor.type_name}, which the gguf package cannot decode: "
            "use another quantisation of the model, such as Q4_K_M"
        )

    is_vector = len(tensor.shape) == 1
    shape = tensor.shape if is_vector else (math.prod(tensor.shape[:-1]), tensor.shape[-1])
    block_type = _native_types().get(tensor.type_name)
    if is_vector or block_type is None:
        return Weight(shape=shape, dtype=DTYPES["float32"], load=lambda: _decode(read(), tensor.type_name, shape))

    def load() -> QuantizedArray:
        matrix = _unpack(read(), block_type, shape)
        if not all(np.isfinite(terms).all() for terms in (matrix.scales, matrix.offsets) if terms is not None):
            raise InvalidInputError(
                f"{header.path} is damaged ({tensor.name} has a scale that is not finite): download it again"
            )
        return matrix

    return Weight.quantized(block_type.format, shape, load)


_native_types = functools.cache(native_types)


@functools.cache
def _can_decode(type_name: str) -> bool:
    """Ask the package by decoding one block, since it has no public list."""
    import gguf

    tensor_type = gguf.GGMLQuantizationType[type_name]
    _, block_bytes = gguf.GGML_QUANT_SIZES[tensor_type]
    try:
        gguf.dequantize(np.zeros(block_bytes, np.uint8), tensor_type)
    except NotImplementedError:
        return False
    return True


def _decode(data: Bytes, type_name: str, shape: tuple[int, ...]) -> Array:
    import gguf

    with np.errstate(all="ignore"):
        return gguf.dequantize(data.reshape(*shape[:-1], -1), gguf.GGMLQuantizationType[type_name])


def _unpack(data: Bytes, block_type: BlockType, shape: tuple[int, ...]) -> QuantizedArray:
    format = block_type.format
    block_count = math.prod(shape) // format.block_size
    blocks = data.reshape(block_count, -1)
    arrays = {name: np.empty(*layout) for name, layout in format.layout(shape).items()}

    def unpack_chunk(chunk: slice) -> None:
        for name, unpacked in block_type.unpack(blocks[chunk]).items():
            arrays[name].reshape(block_count, -1)[chunk] = unpacked

    _in_threads(unpack_chunk, block_count, _CHUNK_WEIGHTS // format.block_size)
    return QuantizedArray(format=format, **arrays)


def _in_threads(work: Callable[[slice], None], count: int, step: int) -> None:
    chunks = [slice(start, start + step) for start in range(0, count, step)]
    with ThreadPoolExecutor(min(8, host_threads())) as pool:
        list(pool.map(work, chunks))
