"""Chooses each matrix's format, within the size that the model has when it is rounded without calibration."""

import math
from collections.abc import Mapping

from tokenplane import QuantFormat, kernels
from tokenplane_engine.building.calibration.stages import cut_into_stages, matrices_of
from tokenplane_engine.checkpoints.quantize import stored_format
from tokenplane_engine.checkpoints.tensors import EMBEDDING, HEAD, Weight
from tokenplane_engine.checkpoints.weight_ranges import outside_float16
from tokenplane_engine.graph.recording import Graph

_PLAIN = tuple(QuantFormat(bits=bits, group_size=size) for bits, size in ((8, 64), (8, 32), (4, 32)))
"""The formats of a build without calibration."""
_LEVELS = (-127, -97, -76, -60, -46, -33, -21, -10, 0, 11, 22, 33, 46, 61, 79, 102)
"""From Lloyd's algorithm on groups of bell-shaped weights with searched scales, and moved to have a level of 0."""
_USUAL = QuantFormat(bits=4, group_size=32, codebook=_LEVELS)
_SENSITIVE = QuantFormat(bits=5, group_size=32)
_VOCABULARY = QuantFormat(bits=6, group_size=32)
_RECORD_BYTES = 1024
"""More than an engine folder takes to name one matrix's format."""
_VALUES_SENSITIVITY, _OUTPUT_SENSITIVITY = 4, 2


def choose_formats(graph: Graph, tensors: Mapping[str, Weight], quantization: str) -> dict[str, QuantFormat]:
    """Return a format for each matrix that `quantization` applies to.

    Under int4, the vocabulary's matrices have 6 bits in the place of 8. That pays for a fifth bit in other matrices.
    """
    too_wide = outside_float16(tensors)
    plain = {
        name: format
        for name, tensor in tensors.items()
        if tensor.is_matrix and tensor.quantize and name not in too_wide
        if (format := stored_format(name, tensor, quantization, _PLAIN))
    }
    if quantization == "int8":
        return plain
    formats = {name: _USUAL if format.bits == 4 else format for name, format in plain.items()}
    formats |= {name: _VOCABULARY for name in (EMBEDDING, HEAD) if name in plain}

    def size(chosen: Mapping[str, QuantFormat]) -> int:
        by_tensor = {tensors[name]: format for name, format in chosen.items()}  # A tied head is stored once.
        return sum(format.nbytes(tensor.shape) for tensor, format in by_tensor.items())

    spare = size(plain) - size(formats) - _RECORD_BYTES * len(formats)
    sensitivity = _sensitivities(graph, formats)
    candidates = [name for name, format in formats.items() if format is _USUAL]
    for name in sorted(candidates, key=lambda name: math.prod(tensors[name].shape) / sensitivity.get(name, 1)):
        cost = size({name: _SENSITIVE}) - size({name: _USUAL})
        if cost <= spare:
            formats[name] = _SENSITIVE
            spare -= cost
    return formats


def _sensitivities(graph: Graph, formats: Mapping[str, QuantFormat]) -> dict[str, int]:
    """Say how many times more than usual a matrix's errors matter, where they do.

    Attention's values matter most. Next are the matrices that have an input to themselves, since those are the ones
    that give the result of attention or of an MLP.
    """
    sole = [stage.matrices[0] for stage in cut_into_stages(graph, formats) if len(stage.matrices) == 1]
    values = {node.operands["values"] for node in graph.nodes if node.kernel is kernels.KVWrite}
    of_values = [name for node in graph.nodes if node.out in values for name in matrices_of(node)]
    return dict.fromkeys(sole, _OUTPUT_SENSITIVITY) | dict.fromkeys(of_values, _VALUES_SENSITIVITY)
