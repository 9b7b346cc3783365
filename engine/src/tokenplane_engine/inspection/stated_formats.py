"""Foresees the formats of a quantised checkpoint's matrices from its configuration, before its weights download."""

import math
from collections.abc import Mapping
from typing import Any

import attrs

from tokenplane import QuantFormat, kernels
from tokenplane_engine.checkpoints.prequantized.awq import AwqReader
from tokenplane_engine.checkpoints.prequantized.compressed_schemes import Scheme
from tokenplane_engine.checkpoints.prequantized.compressed_tensors import CompressedTensorsReader
from tokenplane_engine.checkpoints.prequantized.float4 import MXFP4, NVFP4, claim_mxfp4
from tokenplane_engine.checkpoints.prequantized.float8 import Float8Reader
from tokenplane_engine.checkpoints.prequantized.gptq import GptqReader
from tokenplane_engine.checkpoints.prequantized.methods import Reader, reader_of_config
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.models.description import ModelDescription, expert_matrices
from tokenplane_engine.models.registry import select_family


def stated_formats(config: Mapping[str, Any], model: ModelDescription, dtype: str) -> dict[str, QuantFormat]:
    """Return a format for each matrix that the tools usually quantise. `dtype` is that of the checkpoint's floats.

    Of several schemes the widest is taken. Only the files themselves say which modules were left out.
    """
    reader = reader_of_config(select_family(config)[1])
    if reader is None:
        return {}
    if reader is claim_mxfp4:
        nodes = [node for node in model.graph.nodes if node.kernel is kernels.Experts]
        return {(matrix.source or matrix).name: MXFP4 for node in nodes for matrix in expert_matrices(node)}
    formats = _formats(reader, dtype)
    if not formats:
        return {}
    widest = max(formats, key=lambda format: format.bits_per_weight)
    return {
        name: attrs.evolve(widest, group_size=math.gcd(member.shape[1], min(widest.group_size, member.shape[1])))
        for name, member in model.network.walk()
        if isinstance(member, Parameter) and _is_projection(member)
    }


def _is_projection(parameter: Parameter) -> bool:
    is_vocabulary_matrix = parameter.is_table or parameter.name in (EMBEDDING, HEAD)
    return len(parameter.shape) == 2 and parameter.quantize and not is_vocabulary_matrix


def _formats(reader: Reader, dtype: str) -> list[QuantFormat]:
    """Return the format of each of a reader's schemes. A group may be wider than any row."""
    if isinstance(reader, AwqReader):
        return [QuantFormat(bits=4, group_size=size, zero_points=not reader.symmetric) for size in reader.group_sizes]
    if isinstance(reader, GptqReader):
        return [
            QuantFormat(bits=scheme.bits, group_size=scheme.group_size, zero_points=not scheme.symmetric)
            for scheme in reader.schemes
        ]
    if isinstance(reader, Float8Reader):
        return [QuantFormat(bits=8, group_size=size, scale_dtype="float32", float8=True) for _, size in reader.blocks]
    assert isinstance(reader, CompressedTensorsReader)
    return [_compressed_format(scheme, dtype) for scheme in reader.schemes]


def _compressed_format(scheme: Scheme, dtype: str) -> QuantFormat:
    _, group_size = scheme.block
    if (scheme.type, scheme.bits) == ("float", 4):
        return NVFP4 if group_size == NVFP4.group_size else MXFP4
    return QuantFormat(
        bits=scheme.bits,
        group_size=group_size,
        scale_dtype=dtype,
        zero_points=not scheme.symmetric,
        float8=scheme.type == "float",
    )
