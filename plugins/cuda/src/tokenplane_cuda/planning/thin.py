"""The product for up to 16 rows, whose weights go straight from their loads into the tensor cores."""

from tokenplane_cuda.cards import Card
from tokenplane_cuda.compiler import Unit
from tokenplane_cuda.launches import Call
from tokenplane_cuda.layouts import ceil_div
from tokenplane_cuda.planning.arguments import HALF_TYPES
from tokenplane_cuda.planning.decoders import Decoder
from tokenplane_cuda.planning.products import Product
from tokenplane_cuda.planning.site import Site

MOST_ROWS = 16
MOST_WARPS = 8
RUN = 4
"""The outputs in a run. A block takes one pair of runs."""


def unit(dtype: str, decoder: Decoder, *, ragged: bool, function: str = "matvec") -> Unit:
    return Unit.of(f"{function}.cu", HALF=HALF_TYPES[dtype], **decoder.macros, RAGGED=int(ragged))


def warps(width: int, decoder: Decoder, blocks: int, card: Card) -> int:
    """A warp has two batches in flight. If blocks are too few to fill the card, more warps take one each."""
    batches = ceil_div(width, decoder.batch_columns)
    return min(MOST_WARPS, batches if blocks < 2 * card.multiprocessors else ceil_div(batches, 2))


def plan(product: Product, site: Site) -> Call:
    x, decoder = product.x, product.decoder
    blocks, arguments = product.arguments(run=RUN, pairs=1)
    return Call(
        unit=unit(x.dtype, decoder, ragged=x.width % 8 > 0),
        function="matvec",
        grid=(blocks,),
        threads=32 * warps(x.width, decoder, product.plain_tiles(2 * RUN), site.card),
        arguments=arguments,
    )
