"""The rules of cuda.h for tensor maps, at their edges: in the public values, and again in the emulated driver."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.cuda.steps import filled
from tokenplane_cuda import DriverError, Im2colTensorMap, TiledTensorMap, tensor_maps

TENSOR = {"address": 4096, "dtype": "float16", "shape": (128, 10, 4), "strides": (2, 256, 2560)}
TILED = TiledTensorMap(**TENSOR, box=(16, 4, 1))
IM2COL = Im2colTensorMap(**TENSOR, lower_corner=(0,), upper_corner=(0,), channels_per_pixel=16, pixels_per_column=8)
U4, U6 = (
    {"dtype": dtype, "strides": (0, 256, 2560), "box": (128, 1, 1)} for dtype in ("16u4_align16b", "16u6_align16b")
)
INTERLEAVED = {"interleave": "32b", "swizzle": "32b"}


def of_rank(rank):
    return {"shape": (8, *[200] * (rank - 1)), "strides": (2, *(16 * 200**axis for axis in range(rank - 1)))}


def tiled_rank(rank):
    return of_rank(rank) | {"box": (8,) * rank}


def corners(rank, lower, upper):
    return of_rank(rank) | {"lower_corner": (lower,) * (rank - 2), "upper_corner": (upper,) * (rank - 2)}


# A map, a change that is just within a rule, one that is just past it, and words of the error.
EDGES = [
    (TILED, {"address": 4112}, {"address": 4104}, "multiple of 16"),
    (TILED, INTERLEAVED | {"address": 4128}, INTERLEAVED | {"address": 4112}, "multiple of 32"),
    (TILED, U4, U4 | {"address": 4112}, "multiple of 32"),
    (TILED, {"shape": (128, 10, 2**32)}, {"shape": (128, 10, 2**32 + 1)}, "shape must be"),
    (TILED, {"shape": (1, 1, 1)}, {"shape": (1, 0, 1)}, "shape must be"),
    (TILED, {"strides": (2, 256, 2**40 - 16)}, {"strides": (2, 256, 2**40)}, "strides must be"),
    (TILED, {"strides": (2, 256, 2576)}, {"strides": (2, 256, 2568)}, "multiples of 16"),
    (TILED, INTERLEAVED, INTERLEAVED | {"strides": (2, 256, 2576)}, "multiples of 32"),
    (TILED, {}, {"strides": (2, 240, 2560)}, "span the dimension below"),
    (TILED, {}, {"strides": (2, 256, 2544)}, "span the dimension below"),
    (TILED, {"element_strides": (1, 8, 1)}, {"element_strides": (1, 9, 1)}, "from 1 to 8"),
    (TILED, {"box": (16, 256, 1)}, {"box": (16, 257, 1)}, "from 1 to 256"),
    (TILED, {"box": (8, 1, 1)}, {"box": (12, 1, 1)}, "multiple of 16 bytes"),
    (TILED, {"box": (32, 1, 1), "swizzle": "64b"}, {"box": (40, 1, 1), "swizzle": "64b"}, "64 bytes"),
    (TILED, INTERLEAVED, {"interleave": "32b", "swizzle": "64b"}, "needs the 32b swizzle"),
    (TILED, {"nan_fill": True}, {"nan_fill": True, "dtype": "uint16"}, "floating"),
    (TILED, tiled_rank(1), tiled_rank(2) | {"interleave": "16b"}, "rank must be 3 to 5"),
    (TILED, U6, U6 | {"shape": (64, 10, 4)}, "128 divides"),
    (TILED, U4 | {"dtype": "16u4_align8b"}, U4 | {"dtype": "16u4_align8b", "shape": (127, 10, 4)}, "2 divides"),
    (TILED, U4, U4 | {"box": (256, 1, 1)}, "128 elements"),
    (TILED, U6 | {"swizzle": "128b_atom_64b"}, U4 | {"swizzle": "128b_atom_64b"}, "swizzle must be"),
    (TILED, U4 | {"interleave": "16b"}, U6 | {"interleave": "16b"}, "cannot be interleaved"),
    (IM2COL, corners(3, -32768, 32767), corners(3, -32769, 0), "from -32768 to 32767"),
    (IM2COL, corners(4, -128, 127), corners(4, 0, 128), "from -128 to 127"),
    (IM2COL, corners(5, -16, 15), corners(5, 16, 15), "from -16 to 15"),
    (IM2COL, {"lower_corner": (4,), "upper_corner": (-5,)}, {"lower_corner": (5,), "upper_corner": (-5,)}, "empty"),
    (IM2COL, {"channels_per_pixel": 256}, {"channels_per_pixel": 257}, "from 1 to 256"),
    (IM2COL, {"pixels_per_column": 1024}, {"pixels_per_column": 1025}, "from 1 to 1024"),
    (IM2COL, {"swizzle": "32b"}, {"swizzle": "32b", "channels_per_pixel": 24}, "32 bytes"),
    (IM2COL, {"l2_promotion": "128b"}, corners(2, 0, 0), "rank must be 3 to 5"),
]
each_edge = pytest.mark.parametrize(("base", "within", "past", "words"), EDGES, ids=[edge[-1] for edge in EDGES])


@each_edge
def test_an_error_names_the_rule_and_every_field(base, within, past, words):
    attrs.evolve(base, **within)
    with pytest.raises(tp.InvalidInputError) as error:
        attrs.evolve(base, **past)
    rule, _, shown = str(error.value).partition(f", in {type(base).__name__}")
    assert words in rule
    assert all(f"{name}={value!r}" in shown for name, value in (attrs.asdict(base, recurse=False) | past).items())


@each_edge
def test_the_emulated_driver_draws_the_same_line(device, monkeypatch, base, within, past, words):
    with device.backend.context:
        assert len(attrs.evolve(base, **within).encode()) == 128
        monkeypatch.setattr(tensor_maps._TensorMap, "__attrs_post_init__", lambda self: None)
        with pytest.raises(DriverError, match=r"cuTensorMapEncode.* failed with CUDA_ERROR_INVALID_VALUE"):
            attrs.evolve(base, **past).encode()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"strides": (4, 512, 5120)}, "contiguous"),
        ({"address": 2**64 + 16}, "64-bit"),
        ({"address": 0}, "not 0"),
        ({"box": (2**32 + 16, 1, 1)}, "box must be"),
        ({"box": (16.0, 1, 1)}, "box must be"),
        ({"box": (16, True, 1)}, "box must be"),
        ({"box": (16, 1)}, "box must be 3"),
        ({"shape": 5}, "rank"),
        (tiled_rank(6), "rank must be 1 to 5"),
        ({"dtype": ["float16"]}, "dtype must be one of"),
        ({"l2_promotion": 128}, "l2_promotion must be one of"),
        ({"nan_fill": 1}, "True or False"),
        ({"shape": tuple(np.int32([128, 2**30, 1])), "strides": tuple(np.int32([2, 256, 256]))}, "span"),
    ],
)
def test_nothing_is_narrowed_or_coerced(change, words):
    with pytest.raises(tp.InvalidInputError, match=words):
        attrs.evolve(TILED, **change)


def test_a_map_is_a_frozen_keyword_only_value():
    assert {TILED} == {TiledTensorMap(**TENSOR, box=[16, 4, 1])}
    assert (TILED.box_bytes, IM2COL.box_bytes) == (16 * 4 * 2, 16 * 8 * 2)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        TILED.address = 0
    with pytest.raises(TypeError):
        TiledTensorMap(*TENSOR.values(), box=(16, 4, 1))


def test_a_card_before_hopper_has_no_tensor_maps(plug):
    plug(capability=80)
    with tp.open_device("cuda") as device, pytest.raises(tp.UnsupportedError, match=r"need compute capability 9\.0"):
        device.backend.load_box(TILED, (0, 0, 0))


def bit_85(descriptor):
    return int.from_bytes(descriptor, "little") >> 85 & 1


# Tensors of float16 that span 2 bytes less than 128 KiB, and just that. The last two are mostly padding.
SPANS = [
    ({"shape": (65_535, 1, 1), "strides": (2, 131_072, 131_072)}, 0),
    ({"shape": (65_536, 1, 1), "strides": (2, 131_072, 131_072)}, 1),
    ({"shape": (15, 1, 2), "strides": (2, 32, 131_040)}, 0),
    ({"shape": (16, 1, 2), "strides": (2, 32, 131_040)}, 1),
]


@pytest.mark.parametrize("capability", [100, 110, 120])
@pytest.mark.parametrize("base", [TILED, IM2COL], ids=["tiled", "im2col"])
def test_on_blackwell_bit_85_is_cleared_for_a_tensor_under_128_kib(plug, capability, base):
    plug(capability=capability)
    with tp.open_device("cuda") as device, device.backend.context:
        found = [bit_85(attrs.evolve(base, **tensor).encode()) for tensor, _ in SPANS]
    assert found == [expected for _, expected in SPANS]


def test_a_small_box_faults_on_blackwell_unless_bit_85_is_cleared(plug, monkeypatch):
    plug(capability=100)
    with tp.open_device("cuda") as device:
        address = device.backend.address(filled(device, 7, shape=(2, 8)))
        small = TiledTensorMap(address=address, dtype="float32", shape=(8, 2), strides=(4, 32), box=(8, 2))
        assert device.backend.load_box(small, (0, 0)).view(np.float32).tolist() == [7] * 16
        monkeypatch.setattr(tensor_maps, "_SMALL_TENSOR_BYTES", 0)
        with pytest.raises(tp.DeviceLostError, match=r"ILLEGAL_ADDRESS.*bit 85"):
            device.backend.load_box(small, (0, 0))
        with pytest.raises(tp.DeviceLostError):
            device.wait()
