"""Times the projections of a prefill with and without wgmma, as shares of the tensor cores' measured peak."""

from contextlib import ExitStack
from itertools import product
from typing import Any

import attrs
import numpy as np

import tokenplane as tp
from benchmarks.gpu.experiments.card_time import replay_seconds
from tokenplane import kernels

_DISTINCT_ROWS = 61  # A matrix repeats so many random rows. Zeros would draw less power, and so run faster.


@attrs.frozen(kw_only=True)
class Plan:
    weights: tuple[tuple[int, int], ...] = ((2048, 2048), (16_384, 2048), (6144, 4096), (28_672, 4096), (4096, 14_336))
    """Outputs and inputs, from Llama-3.2-1B and Llama-3.1-8B."""
    rows: tuple[int, ...] = (128, 256, 512, 2048, 8192)
    repeats: int = 20


REHEARSAL = Plan(weights=((136, 64),), rows=(70,), repeats=1)


def run(plan: Plan) -> dict[str, Any]:
    """Under "products", for each shape: the operations a second with the option `wgmma` on, and with it off."""
    shapes = [(rows, outputs, inputs) for (outputs, inputs), rows in product(plan.weights, plan.rows)]
    with tp.open_device("cuda", fallback=False) as device:
        peaks = device.measure_peaks()
        assert peaks is not None
        with_wgmma = [_flops(device, *shape, plan.repeats) for shape in shapes]
    with tp.open_device("cuda", options={"wgmma": False}, fallback=False) as device:
        without = [_flops(device, *shape, plan.repeats) for shape in shapes]

    print(f"Shares of the measured peak, which is {peaks.flops / 1e12:,.0f} TFLOP/s. The aim is 60%.\n")
    print("| Rows x outputs x inputs | By default | With wgmma=False |\n|---|--:|--:|")
    products = {}
    for shape, on, off in zip(shapes, with_wgmma, without, strict=True):
        name = " x ".join(map(str, shape))
        products[name] = {"on": on, "off": off}
        print(f"| {name} | {on / peaks.flops:.0%} | {off / peaks.flops:.0%} |")
    return {"flops": peaks.flops, "products": products}


def _flops(device: tp.Device, rows: int, outputs: int, inputs: int, repeats: int) -> float:
    values = np.random.default_rng(0).standard_normal((_DISTINCT_ROWS, inputs)).astype(tp.DTYPES["bfloat16"])
    with ExitStack() as held:

        def allocate(*shape: int, **spec: Any) -> tp.Buffer:
            return held.enter_context(device.allocate(tp.BufferSpec(shape=shape, dtype="bfloat16", **spec)))

        x, weight = allocate(rows, inputs), allocate(outputs, inputs, purpose=tp.Purpose.WEIGHT)
        for buffer in (x, weight):
            device.write(buffer, np.resize(values, buffer.shape))
        with device.capture([kernels.Linear(x=x, weight=weight, out=allocate(rows, outputs))]) as trace:
            return 2 * rows * outputs * inputs / replay_seconds(device, trace, repeats)
