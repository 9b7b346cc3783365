"""Shapes that are wide enough for sharded activations and banked weights, which the suite's small ones are not."""

import types

import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.ttnn.programs import device_programs
from tests.plugins.ttnn.test_device import put, used
from tests.plugins.ttnn.test_engine import greedy, mean_error
from tokenplane import BufferSpec, L2Policy, Purpose, kernels
from tokenplane_conformance.harness.tiny_model import VOCABULARY, TinyModel

WIDTH = 768  # A whole number of tiles for each DRAM bank of both chips.
FAST_OPS = {
    "experimental.nlp_concat_heads_decode",
    "experimental.nlp_create_qkv_heads_decode",
    "experimental.paged_fused_update_cache",
}
rng = np.random.default_rng(0)


def wide_model(folder, family, heads=8, kv_heads=2, head_size=64, window=None):
    rig = types.SimpleNamespace(rng=np.random.default_rng(0), capabilities=tp.Capabilities())
    model = TinyModel(rig, family, window=window)
    model.config |= {"hidden_size": WIDTH, "intermediate_size": 2 * WIDTH, "head_dim": head_size}
    model.config |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    model._build(WIDTH, head_size)
    model.save(folder)
    return model


@pytest.mark.parametrize(
    ("shape", "sequences", "trace"),
    [
        ({"family": "llama"}, 3, "all"),
        pytest.param({"family": "qwen3", "kv_heads": 1, "head_size": 128}, 1, "none", marks=pytest.mark.slow),
        pytest.param({"family": "qwen2"}, 3, "decode_only", marks=pytest.mark.slow),
        pytest.param({"family": "qwen3"}, 9, "decode_only", marks=pytest.mark.slow),
        pytest.param(
            {"family": "llama", "heads": 4, "kv_heads": 4, "head_size": 256}, 9, "none", marks=pytest.mark.slow
        ),
        pytest.param({"family": "mistral", "window": 40}, 3, "all", marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_wide_model_is_within_a_few_roundings(ttnn, open_llm, tmp_path, shape, sequences, trace):
    model = wide_model(tmp_path, **shape)
    prompts = [model.tokens(length) for length in (70, 3, 31, *range(4, 10))[:sequences]]
    with open_llm(tmp_path, trace=trace, max_num_seqs=sequences, max_num_batched_tokens=64, num_blocks=16) as llm:
        assert ttnn.calls.keys() >= FAST_OPS
        assert "experimental.paged_update_cache" not in ttnn.calls
        ttnn.calls.clear()
        results = llm.generate(prompts, greedy(4, logprobs=VOCABULARY))
    assert not ttnn.calls["begin_trace_capture"]
    assert bool(ttnn.calls["execute_trace"]) == (trace != "none")
    assert mean_error(model, results) < 0.02


def test_more_heads_than_a_tile_take_the_general_forms(ttnn, open_llm, tmp_path):
    model = wide_model(tmp_path, "llama", heads=40, kv_heads=4)
    with open_llm(tmp_path, trace="none", max_num_seqs=1, max_num_batched_tokens=64, num_blocks=8) as llm:
        results = llm.generate([model.tokens(5)], greedy(3, logprobs=VOCABULARY))
    assert not ttnn.calls.keys() & FAST_OPS
    assert mean_error(model, results) < 0.02


def test_a_row_that_is_not_finite_spoils_no_other(open_llm, tmp_path):
    wide_model(tmp_path, "mistral")
    with open_llm(tmp_path, max_num_seqs=2, max_num_batched_tokens=64, num_blocks=8) as llm:
        first, second = llm.generate([[5, 6], [8, 9]], greedy(4))
        # A token that only the first request looks up, and only in a decode step.
        bad_token = min(set(first.outputs[0].token_ids[:-1]) - {5, 6, 8, 9, *second.outputs[0].token_ids})
        table = llm._engine.runner.weights["model.embed_tokens.weight"]
        llm.device.write(table, np.full((1, WIDTH), np.nan), start=bad_token)
        bad, good = llm.generate([[5, 6], [8, 9]], greedy(4), return_errors=True)
    assert "non-finite" in str(bad)
    assert good.outputs == second.outputs


# Joined and banked weights. Inputs have two ones a row, and weights are small integers, so products are exact.


def sparse_rows(rows):
    return np.eye(WIDTH)[rng.integers(0, WIDTH, (2, rows))].sum(axis=0)


def scratch(device, *shape):
    return device.allocate(BufferSpec(shape=shape, dtype="bfloat16", scratch=True))


class Projections:
    def __init__(self, device, widths=(768, 384, 384)):
        self.device = device
        self.data = [rng.integers(-7, 8, (width, WIDTH)) for width in widths]
        self.weights = [put(device, data, Purpose.WEIGHT) for data in self.data]

    def kernel(self, rows, order=(0, 1, 2)):
        x = put(self.device, sparse_rows(rows))
        weights = [self.weights[index] for index in order]
        outs = [put(self.device, np.zeros((rows, weight.shape[0]))) for weight in weights]
        parts = (kernels.Linear(x=x, weight=weight, out=out) for weight, out in zip(weights, outs, strict=True))
        return kernels.MultiLinear(linears=tuple(parts))

    def check(self, kernel):
        for part in kernel.linears:
            expected = self.device.read(part.x).astype(float) @ self.data[self.weights.index(part.weight)].T
            np.testing.assert_array_equal(self.device.read(part.out), expected)

    def run(self, rows, order=(0, 1, 2)):
        self.device.launch(kernel := self.kernel(rows, order))
        self.check(kernel)
        return kernel


@pytest.mark.parametrize("dtype", ["bfloat16", "bfloat4_b"])
@pytest.mark.parametrize("widths", [(768, 768, 768), (1024, 128, 128), (64, 32, 32)])
def test_three_weights_become_one_on_the_chip_and_serve_decode_and_prefill(ttnn, dtype, widths):
    with tp.open_device("ttnn", options={"weight_dtype": dtype}, fallback=False) as device:
        projections = Projections(device, widths)
        decode, prefill = projections.kernel(5), projections.kernel(70)
        before = used(device, "device")
        ttnn.calls.clear()
        for kernel in (decode, prefill):
            device.launch(kernel)
        assert (ttnn.calls["linear"], ttnn.calls["from_device"], ttnn.calls["copy_host_to_device_tensor"]) == (2, 0, 0)
        assert all(weight.handle.tensor is None for weight in projections.weights)
        assert used(device, "device") - before < 4 << 20  # The code of the programs.
        projections.check(decode)
        projections.check(prefill)


def test_a_joined_weight_is_read_rewritten_and_freed_by_itself(ttnn, device):
    projections = Projections(device)
    (queries, keys, values), data = projections.weights, projections.data
    kernel = projections.run(8)
    trace = device.capture([kernel])
    data[1], data[2][40:50] = -data[1], 3
    device.write(keys, data[1])
    device.write(values, data[2][40:50], start=40)
    device.replay(trace)
    assert ttnn.calls["execute_trace"] == 1
    projections.check(kernel)
    for weight, expected in zip(projections.weights, data, strict=True):
        np.testing.assert_array_equal(device.read(weight), expected)

    device.release(trace)
    device.free(keys)
    projections.run(8, order=(2, 0))
    before = used(device, "device")
    device.free(queries)
    device.free(values)
    assert before - used(device, "device") == 1536 * WIDTH * 2


def test_joined_weights_may_be_used_in_another_order_or_as_a_stack(device):
    projections = Projections(device)
    projections.run(8)
    projections.run(8, order=(0, 2, 1))
    x, out = np.tile(sparse_rows(3), 2), put(device, np.zeros((3, 384)))
    device.launch(kernels.HeadLinear(x=put(device, x), weight=projections.weights[1], out=out))
    np.testing.assert_array_equal(device.read(out), x[:, :WIDTH] @ projections.data[1].T)
    projections.run(8)


def test_the_padding_of_a_joint_is_taken_when_its_weights_are_allocated(device):
    widths = (1536, 32, 32)  # Their joint needs one more column of tiles in every bank.
    Projections(device, widths).run(8)  # It compiles the programs, whose code takes memory too.
    projections = Projections(device, widths)
    kernel = projections.kernel(8)
    before = used(device, "device")
    device.launch(kernel)
    assert projections.weights[0].handle.joint.is_banked
    assert used(device, "device") <= before


def test_joining_many_layers_leaves_the_free_memory_in_one_piece(ttnn, device):
    def largest_free_piece():
        view = ttnn.get_memory_view(ttnn.device, ttnn.BufferType.DRAM)
        return view.num_banks * view.largest_contiguous_bytes_free_per_bank

    def weight(outputs):
        return device.allocate(BufferSpec(shape=(outputs, 1536), dtype="bfloat16", purpose=Purpose.WEIGHT))

    ttnn.traces.computes = False
    # The engine allocates the largest first, so each layer's queries lie between two weights that are not joined.
    large = [weight(1536) for _ in range(2 * 16)]
    small = [weight(384) for _ in range(2 * 16)]
    x, outs = put(device, np.zeros((1, 1536))), [scratch(device, 1, width) for width in (1536, 384, 384)]
    before = largest_free_piece()
    for weights in zip(large[::2], small[::2], small[1::2], strict=True):
        parts = (kernels.Linear(x=x, weight=w, out=out) for w, out in zip(weights, outs, strict=True))
        device.launch(kernels.MultiLinear(linears=tuple(parts)))
    joint_bytes = (1536 + 2 * 384) * 1536 * 2
    assert before - largest_free_piece() < 4 * joint_bytes


def test_weights_stay_apart_if_there_is_no_room_to_join_them(ttnn, device, monkeypatch):
    def full(*_, **__):
        raise RuntimeError("Out of Memory: Not enough space to allocate")

    monkeypatch.setattr("tokenplane_ttnn.sdk.ttnn.concat", full)
    Projections(device).run(8)
    assert ttnn.calls["linear"] == 3


def test_a_banked_weight_moves_to_l1_and_back_but_a_joined_one_does_not(device):
    projections = Projections(device)
    with device.l2_policy(L2Policy(buffer=projections.weights[0])) as grant:
        assert grant.set_aside_bytes
        projections.data[0] = -projections.data[0]
        device.write(projections.weights[0], projections.data[0])
        projections.run(8)
    projections.run(8)
    with device.l2_policy(L2Policy(buffer=projections.weights[0])) as grant:
        assert grant == tp.L2Grant()


@pytest.mark.parametrize("rows", [1, 32, 33, 300])
@pytest.mark.parametrize("outputs", [576, 67 * 32])
def test_a_banked_product_with_a_bias_need_not_fill_its_banks_or_cores(device, rows, outputs):
    x, data, bias = sparse_rows(rows), rng.integers(-7, 8, (outputs, WIDTH)), rng.integers(-7, 8, outputs)
    weight, out = put(device, data, Purpose.WEIGHT), put(device, np.zeros((rows, outputs)))
    assert weight.handle.is_banked
    device.launch(kernels.Linear(x=put(device, x), weight=weight, bias=put(device, bias, Purpose.CONSTANT), out=out))
    np.testing.assert_array_equal(device.read(out), x @ data.T + bias)


# Sharded scratch


def test_the_host_reads_and_writes_scratch_that_is_part_of_a_joint_product(device):
    projections, x = Projections(device), sparse_rows(8)
    outs = [scratch(device, 8, weight.shape[0]) for weight in projections.weights]
    inputs = put(device, x)
    parts = (kernels.Linear(x=inputs, weight=w, out=out) for w, out in zip(projections.weights, outs, strict=True))
    device.launch(kernels.MultiLinear(linears=tuple(parts)))
    expected = [x @ data.T for data in projections.data]
    expected[1][2] = 1
    device.write(outs[1], expected[1][2:3], start=2)
    for out, values in zip(outs, expected, strict=True):
        np.testing.assert_array_equal(device.read(out), values)


def test_sharded_scratch_leaves_l1_for_a_step_of_another_size_and_compiles_nothing_for_that(ttnn, device):
    signs = rng.choice([-1, 1], (8, WIDTH))
    large, normed = put(device, np.ones((64, WIDTH))), scratch(device, 8, WIDTH)
    scale = put(device, np.ones(WIDTH), Purpose.CONSTANT)
    double = kernels.Add(x=large, y=large, out=large)
    device.launch(double)
    device.launch(kernels.RmsNorm(x=put(device, 4 * signs), weight=scale, eps=1e-6, out=normed))
    assert used(device, "l1")
    programs = ttnn.device.num_program_cache_entries()
    device.launch(double)
    assert (used(device, "l1"), ttnn.device.num_program_cache_entries()) == (0, programs)
    np.testing.assert_array_equal(device.read(normed), signs)


@pytest.mark.parametrize(("function", "programs"), [("silu", 1), ("relu2", 3)])
def test_a_gate_works_on_the_shards_of_two_products(ttnn, device, function, programs):
    projections, x = Projections(device, (WIDTH, WIDTH)), sparse_rows(8)
    inputs, gate, up = put(device, x), scratch(device, 8, WIDTH), scratch(device, 8, WIDTH)
    for weight, out in zip(projections.weights, (gate, up), strict=True):
        device.launch(kernels.Linear(x=inputs, weight=weight, out=out))
    activation = kernels.Activation(x=gate, function=function, out=gate)
    with device_programs(ttnn) as counted:
        device.launch(kernels.GatedActivation(activation=activation, multiply=kernels.Multiply(x=gate, y=up, out=gate)))
    assert counted.total() == programs
    gates, ups = (x @ data.T for data in projections.data)
    activated = gates / (1 + np.exp(-gates)) if function == "silu" else np.maximum(gates, 0) ** 2
    np.testing.assert_allclose(device.read(gate).astype(float), activated * ups, rtol=2**-7)
