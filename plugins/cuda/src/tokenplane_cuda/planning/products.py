"""One launch's worth of projections, and the arguments that every kernel of the product takes."""

from itertools import accumulate

import attrs

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cuda.layouts import ceil_div
from tokenplane_cuda.planning.arguments import ints, matrix, matrix_at, record, require_within_limits, rows, weights
from tokenplane_cuda.planning.decoders import Decoder
from tokenplane_cuda.planning.epilogues import Epilogue
from tokenplane_cuda.tensor_maps import TiledTensorMap

MOST_PARTS = 3
"""The projections that one launch takes."""
DEPTH = 64
"""The inputs in a stage of a tiled product."""
TILED_RUN = 32
"""The outputs in a run of a tiled product. `kernels/projection.cuh` says what runs are."""


@attrs.frozen(kw_only=True)
class Inputs:
    """The rows that one launch multiplies. Their results go to the outputs' rows from `first_row`."""

    address: int
    dtype: str
    count: int
    width: int
    pitch: int
    live: tp.Buffer | int | None
    first_row: int = 0

    @classmethod
    def of(cls, x: tp.Buffer, live: tp.Buffer | None) -> "Inputs":
        require_within_limits(x)
        (count, width), storage = x.shape, x.handle
        return cls(
            address=storage.address, dtype=x.dtype, count=count, width=width, pitch=storage.layout.pitch, live=live
        )


@attrs.frozen(kw_only=True)
class Product:
    x: Inputs
    parts: tuple[kernels.Linear, ...]
    decoder: Decoder
    epilogue: Epilogue = attrs.Factory(Epilogue)

    def plain_tiles(self, outputs_each: int) -> int:
        """The tiles across, were there no epilogue. With one there are no more.

        Planners choose by this, so that an epilogue does not change the order of the sums.
        """
        return sum(ceil_div(part.out.shape[1], outputs_each) for part in self.parts)

    def arguments(self, *, run: int, pairs: int) -> tuple[int, tuple[bytes, ...]]:
        """The tiles across, each of `pairs` pairs of runs; and a `Projections`, `x`, its width and the `Rows`."""
        x, parts, epilogue = self.x, self.parts, self.epilogue
        distance = epilogue.distance(run)
        if epilogue.gate:
            low_outputs = [parts[0].out.shape[1]]
        else:
            low_outputs = [ceil_div(part.out.shape[1], 2 * distance) * distance for part in parts]
        *first_tiles, tiles = accumulate((ceil_div(outputs, run * pairs) for outputs in low_outputs), initial=0)

        packed = [
            weights(part.weight) + matrix(part.bias) + matrix(epilogue.target_of(part), x.first_row) for part in parts
        ]
        projections = record(
            b"".join(packed).ljust(MOST_PARTS * len(packed[0]), b"\0"),
            epilogue.pack(parts[0]),
            ints(*map(epilogue.role_of, parts)).ljust(4 * MOST_PARTS, b"\0"),
            ints(*first_tiles, *[tiles] * (MOST_PARTS - len(first_tiles))),
            ints(distance.bit_length() - 1),
        )
        return tiles, (projections, matrix_at(x.address, x.pitch, x.dtype), ints(x.width), rows(x.count, x.live))

    def x_map(self, tile_rows: int) -> bytes:
        """The tensor map of the inputs, whose box is one stage."""
        x = self.x
        return _tile_map(x.address, x.dtype, (x.width, x.count), 2 * x.pitch, (DEPTH, tile_rows))

    def weight_maps(self) -> list[bytes]:
        """A tensor map for each projection, whose box is one run of a stage. Weights are copied as bytes."""
        maps, box = [], (DEPTH * self.decoder.bits // 8, TILED_RUN)
        for part in self.parts:
            storage, row_bytes = part.weight.handle, part.weight.handle.layout.row_bytes
            maps.append(_tile_map(storage.address, "uint8", (row_bytes, part.weight.shape[0]), row_bytes, box))
        return maps


def _tile_map(address: int, dtype: str, shape: tuple[int, int], row_bytes: int, box: tuple[int, int]) -> bytes:
    size = 1 if dtype == "uint8" else 2
    return TiledTensorMap(
        address=address,
        dtype=dtype,
        shape=shape,
        strides=(size, row_bytes),
        box=box,
        swizzle=f"{box[0] * size}b",
        l2_promotion="256b",
    ).encode()
