"""Times one projection in each quantised format of real files, beside bfloat16, and checks its results."""

import math
from contextlib import ExitStack
from typing import Any

import attrs
import numpy as np

import tokenplane as tp
from benchmarks.gpu.experiments.card_time import replay_seconds
from tests.plugins.cuda.general_formats import any_weight, in_float64
from tokenplane import kernels
from tokenplane_conformance.harness.formats import REAL_FORMATS, WHOLE_ROW

DENSE = "bfloat16"
_DISTINCT_ROWS = 61  # A weight repeats so many random rows, since drawing them all would take most of the time.
_TOLERANCE = 2**-6  # Of the largest result. The weights and the results are each rounded to bfloat16.


@attrs.frozen(kw_only=True)
class Plan:
    names: tuple[str, ...] = tuple(REAL_FORMATS)
    outputs: int = 4096
    inputs: int = 14_336
    """The down projection of Llama-3.1-8B."""
    rows: tuple[int, ...] = (1, 16, 64, 2048)
    cycled_bytes: int = 512 << 20
    """The launches take copies of the weight in turn. Together they have this size, so that none stays in L2."""
    repeats: int = 10


REHEARSAL = Plan(names=("Q4_K", "int4_desc_act"), outputs=8, inputs=256, rows=(1, 17), cycled_bytes=2000, repeats=1)


def run(plan: Plan) -> dict[str, Any]:
    """Under "formats", for each: its bytes, and for each number of rows the seconds and the relative error."""
    with tp.open_device("cuda", fallback=False) as device:
        peaks = device.measure_peaks()
        assert peaks is not None
        formats = {name: _measure(device, plan, name) for name in (DENSE, *plan.names)}
    result = {**attrs.asdict(peaks), "formats": formats}
    wrong = [name for name, cell in formats.items() if not all(each <= _TOLERANCE for each in cell["errors"].values())]
    if wrong:
        result["error"] = f"far from float64: {', '.join(wrong)}"
    print("\n".join(table(result, plan)))
    return result


def table(result: dict[str, Any], plan: Plan) -> list[str]:
    formats, fewest = result["formats"], plan.rows[0]
    lines = [
        f"A weight of {plan.outputs:,} x {plan.inputs:,}: microseconds for so many rows (and the speed over {DENSE}'s)",
        "",
        f"| Format | Bits | Share of bandwidth at {fewest} | {' | '.join(map(str, plan.rows))} |",
        "|---|--:|--:|" + "--:|" * len(plan.rows),
    ]
    for name, cell in formats.items():
        bits = 8 * cell["bytes"] / (plan.outputs * plan.inputs)
        share = cell["bytes"] / cell["seconds"][fewest] / result["read_bytes_per_second"]
        times = [
            f"{seconds * 1e6:,.1f} ({formats[DENSE]['seconds'][rows] / seconds:.2f})"
            for rows, seconds in cell["seconds"].items()
        ]
        lines.append(f"| {name} | {bits:.2f} | {share:.0%} | {' | '.join(times)} |")
    return lines


def _measure(device: tp.Device, plan: Plan, name: str) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    data, first_rows = _weight(rng, plan, name)
    format = data.format if isinstance(data, tp.QuantizedArray) else None
    spec = tp.BufferSpec(shape=data.shape, dtype=DENSE, purpose=tp.Purpose.WEIGHT, quantization=format)
    seconds, errors = {}, {}
    with ExitStack() as held:
        copies = [held.enter_context(device.allocate(spec)) for _ in range(math.ceil(plan.cycled_bytes / spec.nbytes))]
        device.write(copies[0], data)
        for copy in copies[1:]:
            device.copy(copies[0], copy)
        for rows in plan.rows:
            x = held.enter_context(device.allocate(tp.BufferSpec(shape=(rows, data.shape[1]), dtype=DENSE)))
            out = held.enter_context(device.allocate(tp.BufferSpec(shape=(rows, plan.outputs), dtype=DENSE)))
            inputs = rng.standard_normal((min(rows, _DISTINCT_ROWS), x.shape[1])).astype(tp.DTYPES[DENSE])
            device.write(x, np.resize(inputs, x.shape))
            with device.capture([kernels.Linear(x=x, weight=copy, out=out) for copy in copies]) as trace:
                seconds[rows] = replay_seconds(device, trace, plan.repeats) / len(copies)
            distinct = inputs.astype(np.float64) @ first_rows.T
            expected = distinct[np.ix_(np.arange(rows) % len(inputs), np.arange(plan.outputs) % _DISTINCT_ROWS)]
            errors[rows] = float(np.abs(device.read(out).astype(np.float64) - expected).max() / np.abs(expected).max())
    return {"bytes": spec.nbytes, "seconds": seconds, "errors": errors}


def _weight(rng: np.random.Generator, plan: Plan, name: str) -> tuple[tp.Array | tp.QuantizedArray, tp.Array]:
    """A random weight, and its distinct rows in float64. Its columns are cut to a whole number of blocks."""
    repeated = np.arange(plan.outputs) % _DISTINCT_ROWS
    if name == DENSE:
        distinct = rng.standard_normal((_DISTINCT_ROWS, plan.inputs)).astype(tp.DTYPES[DENSE])
        return distinct[repeated], distinct.astype(np.float64)
    format = REAL_FORMATS[name]
    if format.group_size == WHOLE_ROW:
        format = attrs.evolve(format, group_size=plan.inputs)
    weight = any_weight(rng, format, _DISTINCT_ROWS, plan.inputs - plan.inputs % format.block_size)
    arrays = {field: array[repeated] for field, array in weight.arrays.items() if field != "order"}
    return tp.QuantizedArray(format=format, order=weight.order, **arrays), in_float64(weight)[0]
