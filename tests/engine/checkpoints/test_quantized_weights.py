"""Weights that come quantised keep their exact values, however they are cut, stacked, stored or widened."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tokenplane import QuantFormat, QuantizedArray
from tokenplane_engine.checkpoints.engine_weights import read_engine_weights, write_engine_weights
from tokenplane_engine.checkpoints.expert_layouts import joined
from tokenplane_engine.checkpoints.tensors import EMBEDDING, Weight
from tokenplane_engine.weights.split_matrix import SplitMatrix
from tokenplane_engine.weights.upload import load_weights
from tokenplane_reference import ReferenceBackend

LEVELS = (-127, -90, -60, -41, -30, -20, -9, -1, 0, 7, 19, 33, 50, 71, 99, 120)
FORMATS = {
    "plain": QuantFormat(bits=4, group_size=32),
    "five bits": QuantFormat(bits=5, group_size=32),
    "zero points": QuantFormat(bits=4, group_size=128, zero_points=True),
    "wide zero points": QuantFormat(bits=8, group_size=64, zero_points=True),
    "offsets": QuantFormat(bits=2, group_size=16, supergroup_size=256, offsets=True, factor_bits=4),
    "supergroups": QuantFormat(bits=6, group_size=16, supergroup_size=256),
    "codebook": QuantFormat(bits=4, group_size=32, codebook=LEVELS),
    "float8": QuantFormat(bits=8, group_size=512, float8=True, scale_dtype="float32"),
    "reordered": QuantFormat(bits=3, group_size=32, zero_points=True, scale_dtype="bfloat16", column_orders=1),
}
every_format = pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)


def random_weight(format, shape=(6, 512), seed=0):
    rng, arrays = np.random.default_rng(seed), {}
    for name, (size, dtype) in format.layout(shape).items():
        if name in ("scales", "offsets"):
            arrays[name] = rng.normal(0, 0.01, size).astype(dtype)
        elif name == "order":
            arrays[name] = np.array([rng.permutation(size[1]) for _ in range(size[0])], dtype)
        else:
            allowed = range(16) if "factors" in name else range(127) if format.float8 else format.value_range
            arrays[name] = rng.integers(allowed.start, allowed.stop, size, dtype)
    data = QuantizedArray(format=format, **arrays)
    return Weight.quantized(format, shape, lambda: data)


def floats(weight):
    data = weight.load()
    assert (data.shape, getattr(data, "format", None)) == (weight.shape, weight.format)
    return data.dequantize() if weight.format else data


def device_with(**declared):
    class Declaring(ReferenceBackend):
        @tp.hookimpl
        def capabilities(self):
            return attrs.evolve(super().capabilities(), **declared)

    return tp.open_device(Declaring, fallback=False)


@every_format
@pytest.mark.parametrize("rows", [slice(2, 5), np.array([5, 0, 3])])
def test_rows_stay_quantised(format, rows):
    weight = random_weight(format)
    assert weight.rows(rows).format == format
    np.testing.assert_array_equal(floats(weight.rows(rows)), floats(weight)[rows])


@every_format
@pytest.mark.parametrize("run", [256, 64, 8])
def test_runs_of_columns_stay_quantised_unless_a_group_would_get_too_small(format, run):
    weight, columns = random_weight(format), np.arange(512).reshape(-1, run)[::-1].ravel()
    assert (weight.columns(columns).format is not None) == (run >= 16 and not format.column_orders)
    np.testing.assert_array_equal(floats(weight.columns(columns)), floats(weight)[:, columns])


@every_format
def test_stacked_experts_can_be_taken_apart_again(format):
    experts = [random_weight(format, seed=seed) for seed in range(3)]
    stacked, expected = joined(experts), np.vstack([floats(expert) for expert in experts])
    assert stacked.nbytes == sum(expert.nbytes for expert in experts)
    for rows in (slice(None), slice(6, 18), slice(0, None, 2)):
        assert stacked.rows(rows).format
        np.testing.assert_array_equal(floats(stacked.rows(rows)), expected[rows])
    np.testing.assert_array_equal(floats(stacked.rows(slice(4, 9))), expected[4:9])


def test_experts_stay_quantised_if_only_some_are_reordered_but_not_if_their_bits_differ():
    reordered = FORMATS["reordered"]
    for other, orders in ((attrs.evolve(reordered, column_orders=0), 2), (FORMATS["plain"], None)):
        experts = [random_weight(other), random_weight(reordered)]
        assert getattr(joined(experts).format, "column_orders", None) == orders
        np.testing.assert_array_equal(floats(joined(experts)), np.vstack([floats(expert) for expert in experts]))


def test_an_engine_stores_every_format_exactly_and_packed(tmp_path):
    weights = {f"{name}.weight": random_weight(format, (64, 512)) for name, format in FORMATS.items()}
    weights["odd.weight"] = random_weight(QuantFormat(bits=3, group_size=6), (2, 12))
    weights[EMBEDDING] = random_weight(FORMATS["supergroups"])
    write_engine_weights(tmp_path, weights, None)
    stored = read_engine_weights(tmp_path)
    assert {name: weight.format for name, weight in stored.items()} == {n: w.format for n, w in weights.items()}
    for name, weight in weights.items():
        np.testing.assert_array_equal(floats(stored[name]), floats(weight))
    on_disk = sum(path.stat().st_size for path in tmp_path.iterdir())
    assert on_disk < 1.06 * sum(weight.nbytes for weight in weights.values())


@pytest.mark.parametrize(
    ("declared", "as_integers"),
    [
        ({"weight_features": ()}, {"plain", "five bits", "zero points", "codebook"}),
        ({"weight_features": ("int8",)}, set(FORMATS) - {"offsets", "float8", "reordered"}),
        ({"weight_features": (), "weight_formats": ()}, set()),
    ],
)
def test_a_backend_that_lacks_a_format_gets_the_same_values_in_a_wider_one(declared, as_integers, caplog):
    weights = {name: random_weight(format) for name, format in FORMATS.items()}
    with device_with(**declared) as device:
        for name, buffer in load_weights(device, weights, None).items():
            assert bool(buffer.spec.quantization) == (name in as_integers), name
            held = device.read_quantized(buffer).dequantize() if name in as_integers else device.read(buffer)
            np.testing.assert_array_equal(held, floats(weights[name]))
    assert "widened from 0.0 to" in caplog.text
    assert "with the same values" in caplog.text


def test_a_backend_with_no_float32_weights_is_said_to_round_them(caplog):
    with device_with(weight_features=(), weight_dtypes=("bfloat16",)) as device:
        load_weights(device, {"matrix": random_weight(FORMATS["offsets"])}, None)
    assert "and rounded" in caplog.text


def test_a_backend_with_formats_of_its_own_gets_the_narrowest_that_has_the_bits(caplog):
    weights = {name: random_weight(FORMATS[name]) for name in ("plain", "offsets", "five bits", "float8")}
    weights = {name: attrs.evolve(weight, is_tolerant=True) for name, weight in weights.items()}
    weights |= {"attention": random_weight(FORMATS["plain"])}
    weights |= {EMBEDDING: random_weight(FORMATS["plain"]), "floats": Weight.of(np.ones((4, 32), np.float32))}
    with device_with(weight_features=(), weight_formats=(), own_formats={"wide": 8.5, "narrow": 4.5}) as device:
        loaded = load_weights(device, weights, None)
        np.testing.assert_array_equal(device.read(loaded["offsets"]), floats(weights["offsets"]))
    assert {name: buffer.spec.own_format for name, buffer in loaded.items()} == {
        "plain": "narrow", "offsets": "narrow", "five bits": "wide", "float8": "wide", EMBEDDING: None, "floats": None,
        "attention": "wide",
    }  # fmt: skip
    assert "rounded again, to the nearest that it has: 1 from int4 to narrow, 1 from 2-bit affine" in caplog.text


@every_format
def test_a_matrix_past_the_largest_buffer_is_split_exactly(format):
    weight = random_weight(format, (4096, 512))
    with device_with(max_buffer_bytes=weight.nbytes - 1) as device:
        matrix = load_weights(device, {"matrix": weight}, None)["matrix"]
        assert isinstance(matrix, SplitMatrix)
        parts = [device.read_quantized(part.weight).dequantize() for part in matrix.parts]
    np.testing.assert_array_equal(np.concatenate(parts, matrix.axis), floats(weight))
