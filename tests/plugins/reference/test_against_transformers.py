"""Experts, per-head products, the cap and sinks against transformers' own modules. The rig checks the oracle too."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import DeepseekV3Config, GptOssConfig, Qwen3MoeConfig
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Experts, DeepseekV3TopkRouter
from transformers.models.gemma2 import modeling_gemma2
from transformers.models.gpt_oss import modeling_gpt_oss
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from tests.plugins.reference.tensors import assert_holds, tensor
from tokenplane import kernels
from tokenplane_conformance.harness.experts import mixture, random_routing
from tokenplane_conformance.harness.pages import Batch, Pool

ROWS, EXPERTS, TOP_K, WIDTH, INNER = 9, 12, 3, 24, 10
SIZES = {"hidden_size": WIDTH, "num_experts_per_tok": TOP_K, "experts_implementation": "eager"}


def by_expert(buffer):
    return tensor(buffer).float().unflatten(0, (EXPERTS, -1))


def router_weight(k):
    """The matrix that turns the kernel's rows into its logits."""
    return (tensor(k.x).pinverse() @ tensor(k.routing.logits)).T.float()


def stacked(k):
    return {"gate_up_proj": torch.cat([by_expert(k.gate), by_expert(k.up)], dim=1), "down_proj": by_expert(k.down)}


@pytest.mark.parametrize("normalize", [True, False])
def test_experts_equal_qwen3s(rig, normalize):
    k = mixture(rig, random_routing(rig, ROWS, EXPERTS, top_k=TOP_K, normalize=normalize), WIDTH, INNER)
    rig.run(k)
    config = Qwen3MoeConfig(num_experts=EXPERTS, moe_intermediate_size=INNER, norm_topk_prob=normalize, **SIZES)
    block = Qwen3MoeSparseMoeBlock(config).requires_grad_(False)
    block.gate.load_state_dict({"weight": router_weight(k)})
    block.experts.load_state_dict(stacked(k))
    assert_holds(k.out, block(tensor(k.x).float()[None])[0])


def test_experts_in_groups_equal_deepseeks(rig):
    options = {"scoring": "sigmoid", "choice_bias": True, "scales": True, "groups": 4, "top_groups": 2}
    k = mixture(rig, random_routing(rig, ROWS, EXPERTS, top_k=TOP_K, **options), WIDTH, INNER)
    rig.write(k.routing.scales, np.full(EXPERTS, 2.5))
    rig.run(k)
    config = DeepseekV3Config(
        n_routed_experts=EXPERTS,
        moe_intermediate_size=INNER,
        n_group=4,
        topk_group=2,
        routed_scaling_factor=2.5,
        **SIZES,
    )
    router, experts = (kind(config).requires_grad_(False) for kind in (DeepseekV3TopkRouter, DeepseekV3Experts))
    router.load_state_dict({"weight": router_weight(k), "e_score_correction_bias": tensor(k.routing.choice_bias)})
    experts.load_state_dict(stacked(k))
    _, weights, chosen = router(x := tensor(k.x).float())
    assert_holds(k.out, experts(x, chosen, weights))


def test_clamped_experts_equal_gpt_osss(rig):
    fields = {"clamp": kernels.ClampedGate(limit=0.75, alpha=1.702), "biases": ("gate", "up", "down")}
    k = mixture(rig, random_routing(rig, ROWS, EXPERTS, top_k=TOP_K), WIDTH, INNER, **fields)
    rig.run(k)
    config = GptOssConfig(num_local_experts=EXPERTS, intermediate_size=INNER, swiglu_limit=0.75, **SIZES)
    block = modeling_gpt_oss.GptOssMLP(config).requires_grad_(False)

    def interleaved(gate, up):
        return torch.stack([by_expert(gate), by_expert(up)], dim=2).flatten(1, 2)

    block.router.load_state_dict({"weight": router_weight(k), "bias": torch.zeros(EXPERTS)})
    block.experts.load_state_dict(
        {
            "gate_up_proj": interleaved(k.gate, k.up).mT,
            "gate_up_proj_bias": interleaved(k.gate_bias, k.up_bias),
            "down_proj": by_expert(k.down).mT,
            "down_proj_bias": by_expert(k.down_bias),
        }
    )
    out, _ = block(tensor(k.x).float()[None])
    assert_holds(k.out, out[0])


def test_head_linear(rig):
    k = kernels.HeadLinear(x=rig.buffer(rig.normal(2, 21)), weight=rig.weight(rig.normal(15, 7)), out=rig.output(2, 15))
    rig.run(k)
    expected = torch.einsum("rhi,hoi->rho", tensor(k.x).view(2, 3, 7), tensor(k.weight).view(3, 5, 7))
    assert_holds(k.out, expected.flatten(1))


@pytest.mark.parametrize("option", ["softcap", "sinks"])
def test_attention_equals_gemma_2s_and_gpt_osss(rig, option):
    pool, first, rows = Pool(rig, 9, block_size=3, head_size=8), 7, 6
    keys, values, queries = pool.random(first + rows), pool.random(first + rows), rig.normal(rows, 6, 8)
    batch, sinks = Batch(pool, [rows], decode=False), rig.constant(rig.normal(6, scale=3))
    batch.load([pool.span(first, rows, keys, values)])
    fields = {"softcap": 1.5} if option == "softcap" else {"sinks": sinks}
    k = batch.attention(batch.activations(queries, "q"), scale=0.5, **fields)
    rig.run(k)

    module = SimpleNamespace(num_key_value_groups=3, training=False, sinks=tensor(sinks))
    hidden = torch.full((rows, first + rows), -torch.inf).triu(first + 1)
    heads = (torch.from_numpy(part).transpose(0, 1)[None] for part in (queries, keys, values))
    theirs = modeling_gemma2 if option == "softcap" else modeling_gpt_oss
    expected, _ = theirs.eager_attention_forward(module, *heads, hidden, scaling=0.5, softcap=fields.get("softcap"))
    torch.testing.assert_close(tensor(k.out)[:rows], expected[0].flatten(1), rtol=1e-5, atol=1e-5)
