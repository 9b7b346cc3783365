"""Grows a tensor to the size that an op takes, and cuts a result back."""

from tokenplane_ttnn.sdk import Tensor, ttnn


def grown(x: Tensor, height: int, width: int) -> Tensor:
    """`x` with zeros after its rows and its columns, up to that size."""
    _, _, rows, columns = x.shape
    if (rows, columns) == (height, width):
        return x
    return ttnn.pad(x, [(0, 0), (0, 0), (0, height - rows), (0, width - columns)], 0.0)


def shrunk(x: Tensor, height: int, width: int) -> Tensor:
    """The first rows and columns of `x`."""
    batch, heads, rows, columns = x.shape
    if (rows, columns) == (height, width):
        return x
    return ttnn.slice(x, [0, 0, 0, 0], [batch, heads, height, width])
