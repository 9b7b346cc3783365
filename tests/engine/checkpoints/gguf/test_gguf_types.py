"""Each ggml type: the weights that come out of its blocks, and the memory that they take."""

import gguf
import numpy as np
import pytest

from tests.support.tiny_gguf import Type, random_blocks, write_gguf
from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.checkpoints.gguf import read_gguf, weights

NATIVE = [
    "Q4_K", "F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q5_K", "Q6_K",
    "IQ4_NL", "IQ4_XS", "MXFP4",
]  # fmt: skip
WIDENED = ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ1_S", "IQ1_M", "TQ1_0", "TQ2_0", "NVFP4"]


def read_one(folder, rows, tensor_type):
    return read_gguf(write_gguf(folder / "one.gguf", {}, {"w": (rows, tensor_type)}))


def floats(weight):
    return weight.widened().load().astype(np.float32)


@pytest.mark.parametrize("name", NATIVE + WIDENED)
def test_every_weight_is_exactly_what_the_package_decodes(name, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK_WEIGHTS", 7 * 256)  # Chunks end within rows, and the last is short.
    rows = random_blocks(Type[name], (50, 768))
    weight = read_one(tmp_path, rows, Type[name]).tensors["w"]
    np.testing.assert_array_equal(floats(weight), gguf.dequantize(rows, Type[name]))


@pytest.mark.parametrize("name", NATIVE)
def test_a_native_type_takes_little_more_than_in_the_file(name, tmp_path):
    rows = random_blocks(Type[name], (4, 512))
    file = read_one(tmp_path, rows, Type[name])
    assert rows.nbytes <= file.tensors["w"].nbytes <= 1.06 * rows.nbytes
    assert file.widening_note() is None


def test_one_note_gives_the_widened_types_and_their_cost(tmp_path):
    types = {"a": Type.IQ3_S, "b": Type.IQ2_XS, "c": Type.Q4_K}
    tensors = {name: (np.tile(random_blocks(kind, (1, 1024)), (1000, 1)), kind) for name, kind in types.items()}
    note = read_gguf(write_gguf(tmp_path / "m.gguf", {}, tensors)).widening_note()
    # 1,024,000 weights each: 110 and 74 bytes for 256 in the file, and 9 and 10 bits in memory.
    assert (
        note == "m.gguf: its IQ2_XS, IQ3_S tensors are widened with the same values, and take 2.4 MB in place of 0.7 MB"
    )


@pytest.mark.parametrize("name", ["IQ2_XXS", "NVFP4"])
def test_widening_keeps_the_weights_of_blocks_whose_scale_is_zero(name, tmp_path):
    rows = random_blocks(Type[name], (3, 256))
    rows[1, :2] = 0
    weight = read_one(tmp_path, rows, Type[name]).tensors["w"]
    np.testing.assert_array_equal(floats(weight), gguf.dequantize(rows, Type[name]))


def test_a_type_that_only_the_package_knows_becomes_float32(tmp_path, monkeypatch):
    monkeypatch.delitem(weights.WIDENED_TYPES, "IQ3_S")
    file = read_one(tmp_path, rows := random_blocks(Type.IQ3_S, (3, 256)), Type.IQ3_S)
    np.testing.assert_array_equal(file.tensors["w"].load(), gguf.dequantize(rows, Type.IQ3_S))
    assert "IQ3_S" in file.widening_note()


def test_mxfp4_keeps_its_smallest_and_largest_scales(tmp_path):
    rows = np.full((4, 17), 0x91, np.uint8)  # The levels 0.5 and -0.5.
    rows[:, 0] = exponents = [0, 1, 2, 254]
    found = floats(read_one(tmp_path, rows, Type.MXFP4).tensors["w"])
    assert found[:, 0].tolist() == [0.5 * 2.0 ** (exponent - 127) for exponent in exponents] == (-found[:, 16]).tolist()


@pytest.mark.parametrize(("shape", "stacked"), [((3, 5, 256), (15, 256)), ((512,), (512,))])
def test_experts_are_one_stacked_matrix_and_a_vector_is_floats(shape, stacked, tmp_path):
    rows = random_blocks(Type.Q6_K, shape)
    file = read_one(tmp_path, rows, Type.Q6_K)
    assert (file.shapes["w"], file.tensors["w"].shape) == (shape, stacked)
    np.testing.assert_array_equal(floats(file.tensors["w"]), gguf.dequantize(rows, Type.Q6_K).reshape(stacked))


@pytest.mark.parametrize("name", ["Q8_K", "Q8_1", "I32", "F64"])
def test_a_type_that_the_package_cannot_decode_is_refused_by_name(name, tmp_path):
    _, block_bytes = gguf.GGML_QUANT_SIZES[Type[name]]
    with pytest.raises(UnsupportedError, match=f"w in .*one.gguf is {name}, which"):
        read_one(tmp_path, np.zeros((2, block_bytes), np.uint8), Type[name])


@pytest.mark.parametrize(("name", "at"), [("Q4_K", 0), ("Q4_K", 2), ("IQ2_S", 0)])
def test_a_scale_that_is_not_finite_is_refused(name, at, tmp_path):
    rows = random_blocks(Type[name], (3, 256))
    rows[2, at : at + 2] = np.float16([np.inf]).view(np.uint8)
    with pytest.raises(InvalidInputError, match="w has a scale that is not finite"):
        read_one(tmp_path, rows, Type[name]).tensors["w"].load()
