"""What the conformance suite cannot know about experts and per-head products here: layouts, runs and real sizes."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.ttnn.programs import host_transfers
from tests.plugins.ttnn.shadow import ops
from tests.plugins.ttnn.shadow.ops import products
from tests.plugins.ttnn.test_device import indices, put, used
from tests.plugins.ttnn.test_sizes import empty
from tokenplane import Purpose, kernels

EXPERTS, WIDTH = 4, 32


def scaling(device, choices, **fields):
    """Row r holds r % 7, and chooses expert `choices[r]`. Expert e multiplies a row by e + 1."""
    rows = len(choices)
    up = np.concatenate([np.eye(WIDTH) * (expert + 1) for expert in range(EXPERTS)])
    return kernels.Experts(
        x=put(device, np.tile(np.arange(rows)[:, None] % 7, WIDTH)),
        routing=kernels.Routing(logits=put(device, np.eye(EXPERTS)[choices]), top_k=1),
        up=put(device, up, Purpose.WEIGHT),
        down=put(device, np.tile(np.eye(WIDTH), (EXPERTS, 1)), Purpose.WEIGHT),
        function="relu",
        out=empty(device, rows, WIDTH),
        **fields,
    )


def scaled(choices):
    return np.tile((np.arange(len(choices)) % 7 * (np.array(choices) + 1))[:, None], WIDTH)


def test_a_long_prefill_is_cut_into_runs_that_keep_their_order(ttnn, device):
    choices = np.random.default_rng(0).integers(0, EXPERTS, 600)
    kernel = scaling(device, choices)
    device.launch(kernel)
    np.testing.assert_array_equal(device.read(kernel.out), scaled(choices))
    assert ttnn.calls["sparse_matmul"] == 2 * 3


def test_only_the_experts_that_live_rows_choose_are_read(device, monkeypatch):
    read = []

    def recording(*arguments, sparsity, **options):
        read.append(np.flatnonzero(sparsity).tolist())
        return products.sparse_matmul(*arguments, sparsity=sparsity, **options)

    monkeypatch.setitem(ops.RETURNING, "sparse_matmul", recording)
    device.launch(scaling(device, [3, 1, 3, 0, 2], live=indices(device, [3], range(6))))
    assert read == [[1, 3], [1, 3]]


def test_a_choice_bias_in_float32_keeps_what_bfloat16_would_round_away(device):
    kernel = scaling(device, [0, 0])
    device.write(kernel.routing.logits, np.zeros((2, EXPERTS)))
    bias = put(device, [8, 8, 8.001, 8], Purpose.CONSTANT, "float32")
    device.launch(attrs.evolve(kernel, routing=attrs.evolve(kernel.routing, choice_bias=bias)))
    np.testing.assert_array_equal(device.read(kernel.out), scaled([2, 2]))


@pytest.mark.parametrize("dtype", ["bfloat16", "bfloat8_b"])
def test_a_weight_keeps_its_values_and_its_size_when_it_becomes_a_stack(ttnn, dtype):
    data = np.random.default_rng(0).integers(-127, 128, (3 * 128, 128))  # bfloat8_b holds these exactly.
    with tp.open_device("ttnn", options={"weight_dtype": dtype}) as device:
        weight = put(device, data, Purpose.WEIGHT)
        before = used(device, "device")
        assert tuple(weight.handle.stacked(3).shape) == (1, 3, 128, 128)
        assert used(device, "device") == before
        data[100:200] *= -1
        device.write(weight, data[100:200], start=100)
        np.testing.assert_array_equal(device.read(weight), data)


def test_a_trace_stays_right_when_another_kernel_lays_its_weight_out_anew(device):
    kernel = scaling(device, [2, 0, 3])
    device.launch(kernel)
    trace = device.capture([kernel])
    product = kernels.Linear(x=kernel.x, weight=kernel.up, out=empty(device, 3, EXPERTS * WIDTH))
    device.launch(product)
    np.testing.assert_array_equal(device.read(product.out)[:, ::WIDTH], np.outer(range(3), range(1, 5)))
    device.write(kernel.routing.logits, np.eye(EXPERTS)[[1, 1, 0]])
    device.replay(trace)
    np.testing.assert_array_equal(device.read(kernel.out), scaled([1, 1, 0]))


def test_a_weight_that_a_policy_holds_in_l1_stays_there_as_a_stack(device):
    kernel = scaling(device, [2, 0, 3])
    with device.l2_policy(tp.L2Policy(buffer=kernel.up)) as grant:
        device.launch(kernel)
        assert used(device, "l1") == grant.set_aside_bytes > 0
    device.launch(kernel)
    assert used(device, "l1") == 0
    np.testing.assert_array_equal(device.read(kernel.out), scaled([2, 0, 3]))


# The next tests compute no values. They show that ttnn builds the programs, within the chip's memories.


@pytest.fixture
def no_values(ttnn, device, no_weight_transfers):
    ttnn.traces.computes = False


# Experts, those held, top_k, width and inner. DeepSeek-V3's layer is larger than a chip, so it holds some.
LAYERS = {
    "gpt-oss-20b": (32, 32, 4, 2880, 2880),
    "Granite": (32, 32, 8, 1024, 512),
    "OLMoE": (64, 64, 8, 2048, 1024),
    "Qwen3": (128, 128, 8, 2048, 768),
    "Qwen3-Next": (512, 512, 10, 2048, 512),
    "Mixtral": (8, 8, 2, 4096, 14336),
    "Nemotron-3": (128, 128, 6, 2688, 1856),
    "Nemotron-3 with a latent": (512, 512, 22, 1024, 2688),
    "DeepSeek-V3": (256, 32, 8, 7168, 2048),
}


def real_layer(device, name, rows):
    experts, held, top_k, width, inner = LAYERS[name]

    def matrix(outputs, inputs):
        return empty(device, held * outputs, inputs, purpose=Purpose.WEIGHT)

    def constant(length):
        return empty(device, length, purpose=Purpose.CONSTANT)

    routing = kernels.Routing(logits=empty(device, rows, experts), top_k=top_k)
    fields = {"function": "relu2"} if name.startswith("Nemotron") else {"gate": matrix(inner, width)}
    if name.startswith("gpt-oss"):
        fields |= {"up_bias": constant(held * inner), "gate_bias": constant(held * inner)}
        fields |= {"down_bias": constant(held * width), "clamp": kernels.ClampedGate(limit=7, alpha=1.702)}
    if name.startswith("DeepSeek"):
        constants = {"choice_bias": constant(experts), "scales": constant(experts)}
        routing = attrs.evolve(routing, scoring="sigmoid", groups=8, top_groups=4, **constants)
        fields["first_expert"] = 70
    x, out = empty(device, rows, width), empty(device, rows, width)
    return kernels.Experts(x=x, routing=routing, up=matrix(inner, width), down=matrix(width, inner), out=out, **fields)


QUICK = {("gpt-oss-20b", 1), ("Qwen3", 2048)}


@pytest.mark.usefixtures("no_values")
@pytest.mark.parametrize(
    ("name", "rows"),
    [
        pytest.param(name, rows, marks=() if (name, rows) in QUICK else pytest.mark.slow)
        for name in LAYERS
        for rows in (1, 32, 2048)
    ],
)
def test_ttnn_accepts_a_real_layer_of_experts(ttnn, device, name, rows):
    kernel = real_layer(device, name, rows)
    device.launch(kernel)
    device.replay(device.capture([kernel]))
    assert ttnn.calls["sparse_matmul"]
    assert ttnn.calls["execute_trace"] == 1


@pytest.mark.usefixtures("no_values")
@pytest.mark.parametrize("rows", [1, 2048])
@pytest.mark.parametrize(("inputs", "outputs"), [(192, 576), (576, 128)])
def test_ttnn_accepts_the_per_head_products_of_deepseek_v3(ttnn, device, inputs, outputs, rows):
    weight = empty(device, 128 * outputs, inputs, purpose=Purpose.WEIGHT)
    x, out = empty(device, rows, 128 * inputs), empty(device, rows, 128 * outputs)
    device.launch(kernels.HeadLinear(x=x, weight=weight, out=out))
    assert ttnn.calls["matmul"] == 1


@pytest.mark.usefixtures("no_values")
def test_no_op_of_a_warm_step_transfers_anything_by_itself(ttnn, device):
    """A capture forbids transfers, and the shadow cannot see inside an op that is made of others."""
    experts = real_layer(device, "DeepSeek-V3", 8)
    weight = empty(device, 3 * 40, 24, purpose=Purpose.WEIGHT)
    heads = kernels.HeadLinear(x=empty(device, 8, 3 * 24), weight=weight, out=empty(device, 8, 3 * 40))
    for kernel in (experts, heads):
        assert host_transfers(ttnn, device, kernel)  # A reshape uploads a map when it is compiled.
        assert not host_transfers(ttnn, device, kernel)
