"""Lookups, norms and element-by-element kernels. They take any float dtypes with no code for each."""

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.general_layout import PIECE_COLUMNS
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div, round_up
from tokenplane_cuda.planning.arguments import activation_code, ints, matrix, pointer, real, record, rows, weights
from tokenplane_cuda.planning.decoders import Decoder
from tokenplane_cuda.planning.site import Site

_THREADS = 128


def embedding(k: kernels.Embedding, site: Site) -> list[Call]:
    return _lookup(k, k.table, k.ids)


def gather(k: kernels.Gather, site: Site) -> list[Call]:
    return _lookup(k, k.x, k.indices)


def rms_norm(k: kernels.RmsNorm, site: Site) -> list[Call]:
    return _norm(k, k.x, None)


def add_rms_norm(k: kernels.AddRmsNorm, site: Site) -> list[Call]:
    return _norm(k.norm, k.add.x, k.add.y)


def layer_norm(k: kernels.LayerNorm, site: Site) -> list[Call]:
    count, width = k.x.shape
    norm = record(*map(matrix, (k.x, k.weight, k.bias, k.out)), ints(width), real(k.eps))
    return [
        Call(
            unit=Unit("layer_norm.cu"),
            function="layer_norm",
            grid=(count,),
            threads=_norm_threads(width),
            arguments=(norm, rows(count, k.live)),
        )
    ]


def activation(k: kernels.Activation, site: Site) -> list[Call]:
    return _elementwise(k, k.x, k.function, None)


def binary(k: kernels.Add | kernels.Multiply, site: Site) -> list[Call]:
    return _elementwise(k, k.x, None, k.y)


def gated_activation(k: kernels.GatedActivation, site: Site) -> list[Call]:
    return _elementwise(k.multiply, k.activation.x, k.activation.function, k.multiply.y)


def general_lookup_unit(decoder: Decoder) -> Unit:
    return Unit.of("general_lookup.cu", **decoder.macros)


def _lookup(k: kernels.RowKernel, table: tp.Buffer, indices: tp.Buffer) -> list[Call]:
    (count, width), format = k.out.shape, table.spec.quantization
    decoder, unit, columns_each = Decoder.of(format), Unit("lookup.cu"), 8
    if decoder.is_general:
        unit, columns_each = general_lookup_unit(decoder), PIECE_COLUMNS
        function, source = "decode_rows", [weights(table)]
    elif format:
        function, source = "dequantize_rows", [weights(table), ints(format.bits)]
    else:
        function, source = "copy_rows", [matrix(table)]
    return [
        Call(
            unit=unit,
            function=function,
            grid=(count, ceil_div(width, columns_each * _THREADS)),
            threads=_THREADS,
            arguments=(*source, pointer(indices), matrix(k.out), rows(count, k.live)),
        )
    ]


def _norm(k: kernels.RmsNorm, x: tp.Buffer, addend: tp.Buffer | None) -> list[Call]:
    (count, width), (size,) = k.x.shape, k.weight.shape
    norm = b"".join(map(matrix, (x, addend, k.x, k.weight, k.out))) + ints(size) + real(k.eps)
    return [
        Call(
            unit=Unit("norm.cu"),
            function="rms_norm",
            grid=(count * (width // size),),
            threads=_norm_threads(size),
            arguments=(norm, ints(width // size), rows(count, k.live)),
        )
    ]


def _norm_threads(size: int) -> int:
    """A thread takes 8 columns at a time, or 1 if the size is no multiple of 8."""
    return min(1024, round_up(size if size % 8 else size // 8, 32))


def _elementwise(k: kernels.RowKernel, x: tp.Buffer, function: str | None, y: tp.Buffer | None) -> list[Call]:
    count, width = x.shape
    code, multiplies = activation_code(function), ints(isinstance(k, kernels.Multiply))
    return [
        Call(
            unit=Unit("elementwise.cu"),
            function="elementwise",
            grid=(-(-count * round_up(width, 8) // (8 * _THREADS)),),
            threads=_THREADS,
            arguments=(matrix(x), code, matrix(y), multiplies, matrix(k.out), rows(count, k.live)),
        )
    ]
