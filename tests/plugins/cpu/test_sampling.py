"""The sampling kernels on each instruction set, at real widths and on rows that are hard for a quickselect."""

import itertools

import numpy as np
import pytest

import tokenplane as tp
from tokenplane import kernels
from tokenplane_cpu.native import usable_isas

LARGEST = np.finfo(np.float32).max
ROUNDING = 1e-6
"""How far a float32 sum of weights may be off, as a share of the total."""
SHAPES = {
    "peaked": lambda random, width: random.normal(0, 5, width),
    "flat": lambda random, width: random.normal(0, 1, width),
    "rising": lambda random, width: np.linspace(-9, 9, width),
    "tied": lambda random, width: random.integers(-3, 3, width) * random.choice([-1.0, 1.0], width),
    "equal": lambda random, width: np.full(width, -7.0),
    "extreme": lambda random, width: random.choice([-LARGEST, -1, 1e-40, LARGEST], width),
}


@pytest.fixture(params=usable_isas())
def cpu(request):
    with tp.open_device("cpu", options={"isa": request.param, "threads": 2}, fallback=False) as device:
        yield device


@pytest.fixture
def reference():
    with tp.open_device("reference") as device:
        yield device


def put(device, data, bounds=None):
    data = np.asarray(data)
    data = data.astype(np.float32 if data.dtype.kind == "f" else np.int32)
    spec = tp.BufferSpec(shape=data.shape, dtype=data.dtype.name, purpose=tp.Purpose.INPUT, bounds=bounds)
    buffer = device.allocate(spec)
    device.write(buffer, data)
    return buffer


def sample(device, **arrays):
    """The columns that `Sample` draws, and its counts afterwards."""
    rows, width = arrays["x"].shape
    bounds = {"top_k": range(width + 1), "recent": range(-1, width)}
    bounds |= dict.fromkeys(("count_rows", "bias_rows", "mask_rows"), range(-1, rows))
    buffers = {name: put(device, array, bounds.get(name)) for name, array in arrays.items()}
    out = put(device, np.zeros(rows, int))
    device.launch(kernels.Sample(out=out, **buffers))
    return device.read(out), device.read(buffers["counts"]) if "counts" in buffers else None


def plain_rows(random, logits):
    """The same logits under each mixture of a temperature and the three cuts."""
    width = len(logits)
    choices = np.array(list(itertools.product([0.7, 30], [1, 0.9, 0.3], [0, 0.05], [0, min(40, width), width // 3])))
    settings = np.tile(np.float32([0, 0, 0, 1, 0, 0]), (len(choices), 1))
    settings[:, :3] = choices[:, :3]
    return {
        "x": np.tile(logits, (len(choices), 1)),
        "settings": settings,
        "top_k": choices[:, 3].astype(int),
        "keys": random.integers(-(2**31), 2**31, (len(choices), 2)),
        "counters": random.integers(0, 2**31, len(choices)),
    }


def edited_rows(random, width):
    arrays = plain_rows(random, np.zeros(width))
    rows = len(arrays["x"])
    arrays["x"] = random.normal(0, 3, (rows, width))
    arrays["x"][:3, -1] = np.nan, np.inf, -np.inf
    arrays["settings"][::3, 0] = 0
    arrays["settings"][:, 3:] = random.uniform([0.5, -2, -2], 2, (rows, 3))
    arrays["counts"] = random.integers(0, 8, (rows, width)) * (random.random((rows, width)) < 0.2)
    arrays["biases"] = random.normal(0, 2, (rows, width))
    arrays["masks"] = random.integers(-(2**31), 2**31, (rows, (width + 31) // 32))
    arrays["masks"][::7] = 0
    for name in ("count_rows", "bias_rows", "mask_rows"):
        arrays[name] = np.where(random.random(rows) < 0.7, random.permutation(rows), -1)
    return arrays


def uniforms(keys, counters):
    bits = keys.astype(np.int32).view(np.uint64)[:, 0] + counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(factor)
    return (bits >> np.uint64(32)) / 2**32


def rank_drawn(weights, top_p, min_p, u, error):
    """The rank that float64 draws from these falling weights, if each goal is off by `error` of its sum."""
    sums = np.cumsum(weights)
    kept = min(np.count_nonzero(sums < (top_p + error) * sums[-1]) + 1, np.count_nonzero(weights >= min_p))
    return min(np.count_nonzero(sums <= (u + error) * sums[kept - 1]), kept - 1)


@pytest.mark.parametrize("width", [1, 37, 49_157])
@pytest.mark.parametrize("shape", SHAPES)
def test_a_draw_is_the_one_that_float64_makes(cpu, shape, width):
    random = np.random.default_rng(width)
    logits = SHAPES[shape](random, width).astype(np.float32)
    arrays = plain_rows(random, logits)
    drawn, _ = sample(cpu, **arrays)

    ranked = np.argsort(-logits, kind="stable")
    distances = logits[ranked].astype(np.float64) - logits.max()
    for row, u in enumerate(uniforms(arrays["keys"], arrays["counters"])):
        temperature, top_p, min_p = arrays["settings"][row, :3].tolist()
        weights = np.exp(distances[: arrays["top_k"][row] or None] / temperature)
        first, last = (rank_drawn(weights, top_p, min_p, u, error) for error in (-ROUNDING, ROUNDING))
        assert drawn[row] in ranked[first : last + 1], row


def test_top_p_stops_at_a_sum_that_reaches_it_exactly(cpu):
    arrays = plain_rows(np.random.default_rng(0), np.zeros(4))
    arrays["settings"][:, 1], arrays["top_k"][:] = 0.5, 0
    assert set(sample(cpu, **arrays)[0]) == {0, 1}


@pytest.mark.parametrize("width", [1, 32, 77, 1030, 8200])
@pytest.mark.parametrize("has_recent", [False, True])
def test_penalties_biases_and_masks_act_as_in_the_reference(cpu, reference, width, has_recent):
    random = np.random.default_rng(width)
    arrays = edited_rows(random, width)
    if has_recent:
        best = np.tile(np.argsort(-arrays["x"], axis=1)[:, :3], 2)
        arrays["recent"] = np.where(random.random(best.shape) < 0.5, best, -1)
    np.testing.assert_equal(sample(cpu, **arrays), sample(reference, **arrays))


def test_threads_that_share_the_columns_of_edited_rows_draw_what_one_thread_draws():
    arrays = edited_rows(np.random.default_rng(0), 3 * 4096 + 5)
    results = []
    for threads in (1, 2 * len(arrays["x"])):
        with tp.open_device("cpu", threads=threads, fallback=False) as device:
            results.append(sample(device, **arrays))
    np.testing.assert_equal(*results)


def test_a_draw_depends_on_neither_the_other_rows_nor_the_threads():
    random = np.random.default_rng(0)
    arrays = plain_rows(random, np.zeros(128_256))
    arrays["x"] = random.standard_normal(arrays["x"].shape, np.float32)
    with tp.open_device("cpu", threads=3, fallback=False) as device:
        together, _ = sample(device, **arrays)
    with tp.open_device("cpu", threads=2, fallback=False) as device:
        for row, column in enumerate(together):
            assert sample(device, **{name: array[[row]] for name, array in arrays.items()})[0] == column


@pytest.mark.parametrize("shape", ["peaked", "tied"])
def test_log_probabilities_are_those_of_float64(cpu, shape):
    width, wanted, tokens = 49_157, [0, 1, 20, 5, 5, 5], [3, 49_156, 0, -1, 49_157, 0]
    x = np.tile(SHAPES[shape](np.random.default_rng(0), width).astype(np.float32), (6, 1))
    x[5, -1] = np.nan
    out, columns = put(cpu, np.zeros((6, 21))), put(cpu, np.zeros((6, 21), int))
    inputs = {"x": put(cpu, x), "tokens": put(cpu, tokens), "wanted": put(cpu, wanted, range(-1, 21))}
    cpu.launch(kernels.LogProbabilities(out=out, columns=columns, **inputs))

    logits = x[0].astype(np.float64)
    exact = logits - np.log(np.exp(logits).sum())
    for row in range(3):
        expected = [tokens[row], *np.argsort(-logits, kind="stable")[: wanted[row]]]
        assert cpu.read(columns)[row, : len(expected)].tolist() == expected
        np.testing.assert_allclose(cpu.read(out)[row, : len(expected)], exact[expected], rtol=2e-7, atol=1e-6)
    assert cpu.read(columns)[3:, 0].tolist() == [-1, -1, -1]


@pytest.mark.parametrize(
    ("bounds", "source", "expected"),
    [
        (None, None, [[2, 0, -1], [3, 0, 1]]),
        (range(3), None, [[2, 0, 0], [0, 0, 1]]),
        (None, [7, 9, 8], [[8, 0, 0], [0, 0, 9]]),
        (range(9), [7, 9, 8], [[8, 0, 0], [0, 0, 0]]),
    ],
)
def test_scatter_skips_what_lies_outside_its_buffers_or_its_bounds(cpu, bounds, source, expected):
    out = put(cpu, np.zeros((2, 3), int), bounds)
    updates = put(cpu, [[0, 2], [5, 1], [-1, 1], [6, 1], [2, -1], [3, 3]])
    cpu.launch(kernels.Scatter(out=out, updates=updates, source=source and put(cpu, source)))
    assert cpu.read(out).tolist() == expected
