"""What a kernel gets through each kind of tensor map, against NumPy's slicing."""

import itertools

import numpy as np
import pytest

import tokenplane as tp
from tokenplane_cuda import Im2colTensorMap, TiledTensorMap


@pytest.fixture
def device(card):
    card()
    with tp.open_device("cuda") as device:
        if int(device.capabilities.device_name.rpartition("sm_")[2]) < 90:
            pytest.skip("this GPU has no TMA")
        yield device


def upload(device, *shape):
    """Distinct numbers, none of them 0, and the fields of a map over them."""
    data = np.arange(1, np.prod(shape) + 1, dtype=np.float32).reshape(shape)
    buffer = device.allocate(tp.BufferSpec(shape=shape))
    device.write(buffer, data)
    return data, {
        "address": device.backend.address(buffer),
        "dtype": "float32",
        "shape": shape[::-1],
        "strides": data.strides[::-1],
    }


def load(device, tensor_map, *corner):
    return device.backend.load_box(tensor_map, *corner).view(np.float32)


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_a_tiled_box_is_a_slice_with_zeros_outside(device, rank):
    data, fields = upload(device, *(3, 2, 4, 5, 16)[-rank:])
    box, corner, steps = (8, 5, 3, 2, 2)[:rank], (12, -1, 2, 0, 2)[:rank], (1, 2, 1, 1, 1)[:rank]
    window = [slice(8 + at, 8 + at + side, step) for at, side, step in zip(corner, box, steps, strict=True)]
    found = load(device, TiledTensorMap(**fields, box=box, element_strides=steps), corner)
    np.testing.assert_array_equal(found, np.pad(data, 8)[tuple(window[::-1])].ravel())


def test_nan_fill(device):
    data, fields = upload(device, 2, 8)
    found = load(device, TiledTensorMap(**fields, box=(8, 3), nan_fill=True), (0, 0))
    np.testing.assert_array_equal(found, [*data.ravel(), *[np.nan] * 8])


@pytest.mark.parametrize(
    ("width", "chunks"),
    [  # For each 128 bytes of shared memory, which 16 bytes of the same 128 of the box lie in each place.
        (32, ["01234567", "10325476"]),
        (64, ["01234567", "10325476", "23016745", "32107654"]),
        (128, ["01234567", "10325476", "23016745", "32107654", "45670123", "54761032", "67452301", "76543210"]),
    ],
)
def test_swizzles(device, width, chunks):
    data, fields = upload(device, 16, width // 4)
    found = load(device, TiledTensorMap(**fields, box=data.shape[::-1], swizzle=f"{width}b"), (0, 0))
    lines = zip(data.reshape(-1, 8, 4), itertools.cycle(chunks))
    np.testing.assert_array_equal(found, np.ravel([line[list(map(int, order))] for line, order in lines]))


@pytest.mark.parametrize(
    ("sizes", "filter_shape", "padding", "stride"),
    [  # Outermost first, as NumPy has them. No two dimensions are alike, so a wrong order shows.
        ((9,), (3,), (1,), (2,)),
        ((5, 7), (2, 3), (0, 1), (1, 1)),
        ((6, 9), (3, 2), (2, 1), (1, 2)),
        ((3, 4, 5), (1, 2, 3), (0, 1, 2), (1, 1, 1)),
    ],
)
def test_im2col_brings_what_each_tap_of_a_convolution_reads(device, sizes, filter_shape, padding, stride):
    data, fields = upload(device, 2, *sizes, 16)
    spatial = tuple(range(1, len(sizes) + 1))
    padded = np.pad(data, [(0, 0), *((pad, pad) for pad in padding), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, filter_shape, spatial)
    windows = windows[(slice(None), *(slice(None, None, step) for step in stride))]  # [N, outputs..., C, taps...]
    pixels, lower = int(np.prod(windows.shape[: len(sizes) + 1])), [-pad for pad in padding[::-1]]
    tensor_map = Im2colTensorMap(
        **fields,
        lower_corner=lower,
        upper_corner=[pad - (side - 1) for pad, side in zip(padding[::-1], filter_shape[::-1], strict=True)],
        element_strides=(1, *stride[::-1], 1),
        channels_per_pixel=8,
        pixels_per_column=pixels,
    )
    for tap in np.ndindex(*filter_shape):
        # It starts at the second pixel, so the last one is past the last image.
        found = load(device, tensor_map, (8, lower[0] + stride[-1], *lower[1:], 0), tap[::-1])
        expected = windows[(..., slice(8, 16), *tap)].reshape(pixels, 8)
        np.testing.assert_array_equal(found.reshape(pixels, 8), [*expected[1:], [0] * 8])


def test_a_load_that_would_fault_is_refused(device):
    _, fields = upload(device, 2, 64, 256)
    tiled = TiledTensorMap(**fields, box=(8, 1, 1))
    column = Im2colTensorMap(**fields, lower_corner=(0,), upper_corner=(-2,), channels_per_pixel=8, pixels_per_column=4)
    for arguments, reason in (
        ((tiled, (0, 0)), "coordinates must be 3"),
        ((tiled, (0, 0, 2**31)), "32-bit"),
        ((tiled, (1, 0, 0)), "multiple of 16 bytes"),
        ((tiled, (0, 0, 0), (1,)), "no offsets"),
        ((column, (0, 0, 0), (65536,)), "from 0 to 65535"),
        ((column, (0, 62, 0), (0,)), "between the corners"),
        ((TiledTensorMap(**fields, box=(256, 256, 1)), (0, 0, 0)), "does not fit in shared memory"),
        ((TiledTensorMap(**fields, box=(8, 1, 1), swizzle="64b"), (0, 0, 0)), "as wide as the swizzle"),
    ):
        with pytest.raises(tp.TokenplaneError, match=reason):
            device.backend.load_box(*arguments)
    assert load(device, tiled, (0, 0, 0)).tolist() == list(range(1, 9))
