"""The compiler on graphs that no family has, against the same equations in float64 NumPy."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenplane import open_device
from tokenplane_engine.checkpoints.tensors import Weight
from tokenplane_engine.graph import ops
from tokenplane_engine.graph.compiler import Compiler, StepKind
from tokenplane_engine.graph.parameters import Parameter
from tokenplane_engine.graph.recording import Recorder, StepInput
from tokenplane_engine.running.buffer_store import BufferStore
from tokenplane_engine.weights.upload import load_weights

ROWS, WIDTH, KEPT_ROWS = 5, 8, [4, 1]
OPERATIONS = ["add", "multiply", "silu", "norm", "linear"]


@pytest.fixture(scope="module", params=["reference", "cpu"])
def device(request):
    with open_device(request.param, fallback=False) as opened:
        yield opened


def record(program, outputs, taps):
    """Return a graph, its tensors, its input, and each value's expected rows. Operands count back from the latest."""
    rng, recorder = np.random.default_rng(0), Recorder()
    values, expected, tensors = [recorder.input("x", WIDTH)], [rng.uniform(-1, 1, (ROWS, WIDTH))], {}

    def parameter(*shape):
        name = f"layer_{len(tensors)}.weight"
        tensors[name] = Weight.of(rng.uniform(-0.5, 0.5, shape).astype(np.float32))
        return Parameter(shape, name), tensors[name].load().astype(np.float64)

    for operation, first, second in program:
        x, y = values[-1 - first % len(values)], values[-1 - second % len(values)]
        a, b = expected[values.index(x)], expected[values.index(y)]
        if operation == "add":
            value, rows = x + y, a + b
        elif operation == "multiply":
            value, rows = x * y, a * b
        elif operation == "silu":
            value, rows = ops.silu(x), a / (1 + np.exp(-a))
        elif operation == "norm":
            weight, data = parameter(WIDTH)
            value, rows = ops.rms_norm(x, weight, 0.1), a / np.sqrt((a**2).mean(1, keepdims=True) + 0.1) * data
        else:
            weight, data = parameter(WIDTH, WIDTH)
            value, rows = ops.linear(x, weight), a @ data.T
        values.append(value)
        expected.append(rows)

    def chosen(prefix, distances):
        return {f"{prefix}{index}": values[-1 - back % (len(values) - 1)] for index, back in enumerate(distances)}

    recorder.marks = chosen("tap", taps)
    return recorder.finish(chosen("out", [0, *outputs])), tensors, dict(zip(values, expected, strict=True))


def compile_step(device, graph, tensors, *, trimmed):
    store = BufferStore(device)
    output_rows = store.indices("output_rows", range(ROWS), len(KEPT_ROWS))
    store.put(output_rows, KEPT_ROWS)

    def bind(operand, _):
        return {StepInput.LIVE: None, StepInput.OUTPUT_ROWS: output_rows}.get(operand, operand)

    compiler = Compiler(graph, load_weights(device, tensors, None), taps=list(graph.marks))
    return compiler.compile(StepKind(trimmed=trimmed), ROWS, len(KEPT_ROWS) if trimmed else ROWS, store, bind)


@settings(max_examples=300)
@given(
    program=st.lists(st.tuples(st.sampled_from(OPERATIONS), *[st.integers(0, 3)] * 2), min_size=1, max_size=12),
    outputs=st.lists(st.integers(0, 11), max_size=2),
    taps=st.lists(st.integers(0, 11), max_size=2),
    trimmed=st.booleans(),
)
def test_any_graph_computes_its_equations(device, program, outputs, taps, trimmed):
    graph, tensors, expected = record(program, outputs, taps)
    step = compile_step(device, graph, tensors, trimmed=trimmed)
    device.write(step.buffers["x"], expected[graph.inputs["x"]])
    for kernel in step.kernels:
        device.launch(kernel)
    for name, value in {**graph.outputs, **graph.marks, **graph.inputs}.items():
        rows = KEPT_ROWS if trimmed and name in graph.outputs else slice(None)
        np.testing.assert_allclose(device.read(step.buffers[name]), expected[value][rows], rtol=1e-3, atol=1e-4)


def test_a_gated_block_fuses_in_either_order_and_a_deep_stack_reuses_its_buffers(device):
    gate_first = [("norm", 0, 0), ("linear", 0, 0), ("silu", 0, 0), ("linear", 2, 0), ("multiply", 1, 0), ("add", 5, 0)]
    up_first = [("norm", 0, 0), ("linear", 0, 0), ("linear", 1, 0), ("silu", 0, 0), ("multiply", 2, 0), ("add", 5, 0)]
    graph, tensors, _ = record((gate_first + up_first) * 20, [], [])
    step = compile_step(device, graph, tensors, trimmed=False)
    names = [type(kernel).__name__ for kernel in step.kernels]
    block = ["MultiLinear", "GatedActivation", "AddRmsNorm"]
    assert names == ["RmsNorm", *block * 39, *block[:2], "Add"]
    assert len({buffer for kernel in step.kernels for buffer in kernel.buffers if buffer.spec.scratch}) == 4
