"""Linear and MultiLinear: which projections share a launch, and which product takes them."""

from collections import defaultdict
from collections.abc import Sequence

import attrs

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div, round_up
from tokenplane_cuda.planning import thin, tiled, wgmma_product
from tokenplane_cuda.planning.arguments import HALF_TYPES, ints, matrix, record, rows
from tokenplane_cuda.planning.decoders import Decoder
from tokenplane_cuda.planning.epilogues import Epilogue
from tokenplane_cuda.planning.products import MOST_PARTS, TILED_RUN, Inputs, Product
from tokenplane_cuda.planning.reordering import Reordering, is_reordered, reordered_row_bytes
from tokenplane_cuda.planning.site import Site

_PLAIN_THREADS = 256
_LIVE_BYTES = 128  # The start of the workspace, which holds the live rows of a reordered pass.


def linear(k: kernels.Linear, site: Site) -> list[Call]:
    return multi_linear(kernels.MultiLinear(linears=(k,)), site)


def multi_linear(k: kernels.MultiLinear, site: Site) -> list[Call]:
    calls, direct = [], []
    for part in k.linears:
        if is_direct(part):
            direct.append(part)
        elif is_reordered(part.weight):
            calls += _reordered(part, site)
        else:
            calls.append(plain_product(part, part.bias, heads=1))
    return calls + direct_products(Inputs.of(k.linears[0].x, k.linears[0].live), direct, Epilogue(), site)


def is_direct(part: kernels.Linear) -> bool:
    """Whether the tensor cores multiply it from its own input. Only such a projection can have an epilogue."""
    is_narrow = 1 in part.weight.shape and part.weight.spec.quantization is None
    return not (is_reordered(part.weight) or (is_narrow and part.weight.dtype != part.x.dtype))


def direct_products(x: Inputs, parts: Sequence[kernels.Linear], epilogue: Epilogue, site: Site) -> list[Call]:
    """Projections share a launch if they share a decoder."""
    by_decoder = defaultdict(list)
    for part in parts:
        by_decoder[decoder_for(part.weight, x.dtype)].append(part)
    return [
        _call(Product(x=x, parts=tuple(alike[start : start + MOST_PARTS]), decoder=decoder, epilogue=epilogue), site)
        for decoder, alike in by_decoder.items()
        for start in range(0, len(alike), MOST_PARTS)
    ]


def run_outputs(count: int) -> int:
    """The outputs in a run of the product that takes `count` rows."""
    return thin.RUN if count <= thin.MOST_ROWS else TILED_RUN


def bytes_for_one_pass(parts: Sequence[kernels.Linear]) -> int:
    """The workspace in which all the rows fit at once."""
    return _LIVE_BYTES + max(part.x.shape[0] * reordered_row_bytes(part.weight) for part in parts)


def plain_product(k: kernels.Linear | kernels.HeadLinear, bias: tp.Buffer | None, *, heads: int) -> Call:
    """The product on ordinary cores, which take any dtypes and any alignment."""
    (count, width), inputs = k.out.shape, k.weight.shape[1]
    lanes = 32 if inputs >= 32 else 1
    threads = min(_PLAIN_THREADS, round_up(width * lanes, 32))
    fields = record(*map(matrix, (k.x, k.weight, bias, k.out)), ints(inputs, width // heads, width))
    return Call(
        unit=Unit("plain_product.cu"),
        function="multiply_by_warp" if lanes == 32 else "multiply_by_thread",
        grid=(count, ceil_div(width * lanes, threads)),
        threads=threads,
        arguments=(fields, rows(count, k.live)),
    )


def decoder_for(weight: tp.Buffer, input_dtype: str) -> Decoder:
    """Raises `UnsupportedError` if the tensor cores cannot multiply the two."""
    format = weight.spec.quantization
    if input_dtype not in HALF_TYPES or not (format or weight.dtype == input_dtype):
        raise tp.UnsupportedError(f"the tensor cores need {weight} and its {input_dtype} input in one 16-bit dtype")
    return Decoder.of(format)


def _reordered(k: kernels.Linear, site: Site) -> list[Call]:
    """Each pass copies as many rows as fit the workspace into the weight's order, and then multiplies them."""
    count, decoder, row_bytes = k.x.shape[0], decoder_for(k.weight, k.x.dtype), reordered_row_bytes(k.weight)
    live_address, address = site.parts_address, site.parts_address + _LIVE_BYTES
    calls = []
    for first_row, pass_rows in site.passes(count, row_bytes, _LIVE_BYTES, "a reordered Linear"):
        reordering = Reordering(
            step_rows=rows(count, k.live),
            first_row=first_row,
            count=pass_rows,
            out_address=address,
            live_address=live_address,
        )
        x = attrs.evolve(Inputs.of(k.x, None), address=address, count=pass_rows, live=live_address, first_row=first_row)
        product = Product(x=x, parts=(k,), decoder=decoder)
        rest = site.after(_LIVE_BYTES + pass_rows * row_bytes)
        calls += [reordering.call(k.weight, matrix(k.x, first_row)), _call(product, rest)]
    return calls


def _call(product: Product, site: Site) -> Call:
    if product.x.count <= thin.MOST_ROWS:
        return thin.plan(product, site)
    return wgmma_product.plan(product, site) or tiled.plan(product, site)
