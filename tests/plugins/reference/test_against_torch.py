"""The reference, and the suite's float64 oracle with it, against PyTorch's and transformers' own operations.

The rig checks each run against the oracle, so one test ties all three together.
"""

import numpy as np
import pytest
import torch
from torch.nn import functional
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.activations import ACT2FN
from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb
from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan
from transformers.models.qwen3_5.modeling_qwen3_5 import causal_conv1d_update, torch_chunk_gated_delta_rule

from tests.plugins.reference.tensors import assert_holds, tensor
from tokenplane import Purpose, QuantFormat, kernels
from tokenplane_conformance.harness.experts import mixture, random_routing
from tokenplane_conformance.harness.formats import REAL_FORMATS, with_orders
from tokenplane_conformance.harness.layer import rotary_tables
from tokenplane_conformance.harness.pages import Batch, Pool
from tokenplane_conformance.harness.quantized import one_term_at_a_time, random_weight
from tokenplane_conformance.harness.quantized_kernels import linear
from tokenplane_conformance.harness.states import Recurrence
from tokenplane_conformance.harness.tiny_hybrids import HYBRIDS
from tokenplane_conformance.harness.tiny_mixture import TinyMixtral
from tokenplane_conformance.harness.tiny_model import TinyModel
from tokenplane_conformance.oracle.decoder import Noise


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_embedding_linear_and_gather(rig, dtype):
    table, ids, bias = rig.weight(rig.normal(11, 20), dtype), [10, 0, 3], rig.constant(rig.normal(11))
    hidden, logits, kept = rig.output(3, 20), rig.output(3, 11), rig.output(2, 11)
    rig.run(
        kernels.Embedding(table=table, ids=rig.indices(ids, range(11)), out=hidden),
        kernels.Linear(x=hidden, weight=table, bias=bias, out=logits),
        kernels.Gather(x=logits, indices=rig.indices([2, 0], range(3)), out=kept),
    )
    expected = functional.linear(functional.embedding(torch.tensor(ids), tensor(table)), tensor(table), tensor(bias))
    assert_holds(kept, expected[[2, 0]])


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_linear(rig, bits):
    weight = random_weight(rig, QuantFormat(bits=bits, group_size=8, zero_points=True), 5, 3)
    kernel = kernels.Linear(x=rig.buffer(rig.normal(2, 24)), weight=rig.weight(weight), out=rig.output(2, 5))
    rig.run(kernel)
    values, scales, zeros = (torch.from_numpy(part).double() for part in (weight.values, weight.scales, weight.zeros))
    x = tensor(kernel.x).view(2, 3, 8)
    assert_holds(kernel.out, torch.einsum("rgk,ogk,og->ro", x, values.view(5, 3, 8) - zeros[..., None], scales))


def decoded_by_torch(weight):
    """The equation of `QuantFormat`, with torch's own float8."""
    format, (rows, columns) = weight.format, weight.shape

    def term(name, absent):
        array = getattr(weight, name)
        if array is None:
            return absent
        return torch.from_numpy(array.astype(np.float64)).repeat_interleave(columns // array.shape[1], dim=1)

    levels = torch.from_numpy(weight.values)
    if format.float8:
        levels = levels.view(torch.float8_e4m3fn)
    elif format.codebook:
        levels = torch.tensor(format.codebook)[levels.long()]
    stored = (levels.double() - term("zeros", 0)) * term("scales", 1) * term("scale_factors", 1)
    stored += term("offsets", 0) * term("offset_factors", 1)
    if weight.order is None:
        return stored
    order = torch.from_numpy(weight.order).long().repeat_interleave(rows // format.column_orders, dim=0)
    return torch.empty_like(stored).scatter_(1, order, stored)


@pytest.mark.parametrize("name", REAL_FORMATS)
def test_a_linear_in_each_real_format(rig, name):
    weight = random_weight(rig, REAL_FORMATS[name], 5, 2)
    kernel = linear(rig, rig.normal(2, weight.shape[1]), weight)
    rig.run(kernel)
    assert_holds(kernel.out, functional.linear(tensor(kernel.x), decoded_by_torch(weight)))
    np.testing.assert_array_equal(rig.contents(kernel.weight), decoded_by_torch(weight).numpy())


def test_an_embedding_of_every_float8(rig):
    weight = one_term_at_a_time(rig, REAL_FORMATS["fp8_block"], 1)
    table, out = rig.buffer(weight, Purpose.EMBEDDING), rig.output(*weight.shape)
    rig.run(kernels.Embedding(table=table, ids=rig.indices(np.arange(254), range(254)), out=out))
    assert torch.equal(tensor(out), decoded_by_torch(weight))


def test_experts_with_an_order_each(rig):
    format = with_orders(REAL_FORMATS["int4_desc_act"], 3)
    kernel = mixture(rig, random_routing(rig, 4, 3, top_k=3), 64, 64, storage=format)
    rig.run(kernel)
    gate, up, down = (
        decoded_by_torch(rig.device.read_quantized(matrix)).view(3, 64, 64).mT
        for matrix in (kernel.gate, kernel.up, kernel.down)
    )
    x, shares = tensor(kernel.x), tensor(kernel.routing.logits).softmax(dim=1)
    assert_holds(kernel.out, torch.einsum("re,erw->rw", shares, (functional.silu(x @ gate) * (x @ up)) @ down))


@pytest.mark.parametrize("size", [24, 8])
def test_rms_norm(rig, size):
    kernel = kernels.RmsNorm(
        x=rig.buffer(rig.normal(3, 24)), weight=rig.constant(rig.normal(size)), eps=0.1, out=rig.output(3, 24)
    )
    rig.run(kernel)
    assert_holds(
        kernel.out, functional.rms_norm(tensor(kernel.x).view(-1, size), [size], tensor(kernel.weight), 0.1).view(3, 24)
    )


@pytest.mark.parametrize("function", kernels.ACTIVATIONS)
def test_activation_multiply_and_add(rig, function):
    x, y, out = rig.buffer(rig.normal(3, 50, scale=4)), rig.buffer(rig.normal(3, 50)), rig.output(3, 50)
    rig.run(
        kernels.Activation(x=x, function=function, out=out),
        kernels.Multiply(x=out, y=y, out=out),
        kernels.Add(x=y, y=out, out=out),
    )
    assert_holds(out, ACT2FN[function.replace("gelu_tanh", "gelu_pytorch_tanh")](tensor(x)) * tensor(y) + tensor(y))


@pytest.mark.parametrize("half", [6, 2])
def test_rope(rig, half):
    positions, tables = [8, 0, 3], rotary_tables(rig, 9, half)
    x, out = rig.buffer(rig.normal(3, 24)), rig.output(3, 24)
    rig.run(kernels.Rope(x=x, out=out, positions=rig.indices(positions, range(9)), head_size=12, **tables))
    cos, sin = (tensor(tables[name])[positions].repeat(1, 2)[None] for name in ("cos", "sin"))
    heads = tensor(x).view(1, 3, 2, 12).transpose(1, 2)
    assert_holds(out, apply_rotary_pos_emb(heads, heads, cos, sin)[0].transpose(1, 2).reshape(3, 24))


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("window", [None, 4])
def test_kv_write_and_attention_equal_dense_attention(rig, window, masked):
    pool, first, rows = Pool(rig, 9, block_size=3, head_size=8), 7, 6
    keys, values, queries = pool.random(first + rows), pool.random(first + rows), rig.normal(rows, 6, 8)
    batch = Batch(pool, [rows], decode=False)
    batch.load([pool.span(first, rows, keys[:first], values[:first])])
    shown = rig.rng.integers(0, 2, (batch.rows, rows))
    mask = rig.buffer(shown, Purpose.INPUT, "int32") if masked else None
    attention = batch.attention(batch.activations(queries, "q"), scale=0.5, window=window, mask=mask)
    rig.run(batch.kv_write(batch.activations(keys[first:], "k"), batch.activations(values[first:], "v")), attention)

    visible = torch.ones(rows, first + rows, dtype=torch.bool).tril(first)
    if masked:
        visible[:, first:] &= torch.from_numpy(shown[:rows]).fill_diagonal_(1).bool()
    for row in visible if window else ():
        row[row.nonzero()[:-window]] = False
    q, k, v = (torch.from_numpy(part).transpose(0, 1) for part in (queries, keys, values))
    expected = functional.scaled_dot_product_attention(q, k, v, visible, scale=0.5, enable_gqa=True)
    torch.testing.assert_close(tensor(attention.out)[:rows], expected.transpose(0, 1).flatten(1), rtol=1e-5, atol=1e-5)


def test_argmax_and_top_k(rig):
    x, temperatures = rig.buffer(rig.normal(2, 300)), rig.buffer([0.5, 2], Purpose.INPUT)
    best, columns, probabilities = rig.output(2, dtype="int32"), rig.output(2, 7, dtype="int32"), rig.output(2, 7)
    rig.run(
        kernels.Argmax(x=x, out=best),
        kernels.TopK(x=x, temperatures=temperatures, out=columns, probabilities=probabilities),
    )
    expected = (tensor(x) / tensor(temperatures)[:, None]).softmax(-1).topk(7)
    assert_holds(best, tensor(x).argmax(-1))
    assert_holds(columns, expected.indices)
    assert_holds(probabilities, expected.values)


def advanced(rig, kind, shape, **fields):
    """A kernel that has run 11 rows of one sequence, its inputs as float32 tensors, and the state before it."""
    layer = Recurrence(rig, kind, shape, slots=1, **fields)
    step = layer.step(layer.turns([(5, 11)], decode=False), decode=False)
    before = tensor(layer.state).float()
    rig.run(step.kernel)
    return step.kernel, [tensor(getattr(step.kernel, name))[None, :11].float() for name in layer.widths], before


def assert_advanced(k, out, state):
    torch.testing.assert_close(tensor(k.out)[:11], out.reshape(11, -1).double(), rtol=1e-4, atol=1e-5)
    assert_holds(k.state, state)


def test_causal_conv(rig):
    k, (x,), state = advanced(rig, "conv", (10, 4))
    out = causal_conv1d_update(x.mT, state, tensor(k.weight).float(), tensor(k.bias).float(), activation="silu")
    assert_advanced(k, out.mT, state)


def test_gated_delta_equals_the_chunked_form(rig):
    k, (x, a, b), before = advanced(rig, "delta", (6, 7, 5, 2))
    heads = (part.unflatten(-1, (count, -1)) for part, count in zip(x.split([14, 14, 30], -1), (2, 2, 6), strict=True))
    g = -tensor(k.a_log).exp() * functional.softplus(a + tensor(k.dt_bias))
    options = {"chunk_size": 4, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    assert_advanced(k, *torch_chunk_gated_delta_rule(*heads, g, b.sigmoid(), initial_state=before, **options))


def test_selective_scan_equals_the_chunked_form(rig):
    k, (x, dt), before = advanced(rig, "scan", (6, 5, 7, 2), dt_min=0.2, dt_max=1.5)
    u, b, c = (part.unflatten(-1, (n, -1)) for part, n in zip(x.split([30, 14, 14], -1), (6, 2, 2), strict=True))
    a_log, bias, d = (tensor(buffer).float() for buffer in (k.a_log, k.dt_bias, k.d))
    options = {"dt_softplus": True, "dt_limit": (0.2, 1.5), "return_final_states": True}
    assert_advanced(k, *mamba2_chunk_scan(u, dt, -a_log.exp(), b, c, 4, d, bias, initial_states=before, **options))


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral", *HYBRIDS])
def test_the_suites_decoder_equals_transformers(rig, tmp_path, family):
    kind = (HYBRIDS | {"mixtral": TinyMixtral}).get(family, TinyModel)
    model = kind(rig, family, dtype="float32", window=11 if family == "mistral" else None)
    model.save(tmp_path)
    tokens = model.tokens(40)
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path, config=AutoConfig.from_pretrained(tmp_path), dtype=torch.float32
    )
    with torch.no_grad():
        expected = theirs(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
    np.testing.assert_allclose(model.oracle(model.config, model.weights, tokens, Noise()), expected, atol=1e-4)
