"""On cpu, with one instruction set, a request's logits have the same bits however it is run."""

import pytest
import torch

from tests.support.tiny_models import VOCAB, greedy, random_tokens, save_model
from tokenplane_cpu.native import usable_isas
from tokenplane_engine import LLM

# It crosses two of attention's segments in prefill, and the third in decode.
PROMPT = random_tokens(505)
# Every log-probability, as a float64 made from the float32 logits; and draws that depend on them all.
PARAMS = greedy(12, logprobs=VOCAB, temperature=1.0, top_p=0.95, seed=1)
MATES = [random_tokens(length, seed=length) for length in (3, 70, 1, 260, 17, 33, 8, 2, 5)]
WEIGHTS = [("bfloat16", None), ("float16", None), ("float32", None), ("bfloat16", "int8"), ("bfloat16", "int4")]
VARIANTS = [(usable_isas()[0], *weights) for weights in WEIGHTS]
VARIANTS += [(isa, "bfloat16", quantization) for isa in usable_isas()[1:] for quantization in (None, "int4")]


@pytest.fixture(scope="module", params=VARIANTS, ids=str)
def engine(request, tmp_path_factory):
    isa, dtype, quantization = request.param
    layers = {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1, "num_hidden_layers": 3}
    folder = save_model(tmp_path_factory.mktemp("bits"), "qwen3", head_dim=32, dtype=getattr(torch, dtype), **layers)
    fixed = {"backend": "cpu", "backend_options": {"isa": isa}, "quantization": quantization, "fallback": False}
    return lambda **settings: LLM(folder, **fixed, **settings)


@pytest.fixture(scope="module")
def alone(engine):
    with engine(threads=1, trace="none", enable_prefix_caching=False) as llm:
        return llm.generate([PROMPT], PARAMS)[0]


@pytest.mark.parametrize(
    "settings",
    [
        *({"max_num_batched_tokens": rows} for rows in (1, 7, 100)),
        *({"block_size": size} for size in (1, 5, 8, 48, 256)),
        *({"trace": mode} for mode in ("none", "decode_only", "all")),
        *({"threads": threads} for threads in (2, 3, 8)),
    ],
    ids=str,
)
def test_a_setting_changes_no_bit(engine, alone, settings):
    with engine(**settings) as llm:
        assert llm.generate([PROMPT], PARAMS)[0] == alone


@pytest.mark.parametrize("slot", [0, 4, 9])
def test_batch_mates_change_no_bit(engine, alone, slot):
    params = [greedy(5 + 20 * index, temperature=index % 2) for index in range(len(MATES))]
    with engine(max_num_batched_tokens=90) as llm:
        results = llm.generate([*MATES[:slot], PROMPT, *MATES[slot:]], [*params[:slot], PARAMS, *params[slot:]])
    assert results[slot] == alone


def test_a_prefix_hit_on_pages_that_are_not_adjacent_changes_no_bit(engine, alone):
    with engine() as llm:
        for length in range(50, 400, 50):
            llm.generate([PROMPT[:length], random_tokens(40, seed=length)], greedy(1))
        before = llm.stats().prefix_hit_tokens
        assert llm.generate([PROMPT], PARAMS)[0] == alone
        assert llm.stats().prefix_hit_tokens - before == 350 // 16 * 16


@pytest.mark.parametrize("caching", [True, False])
def test_preemption_changes_no_bit(engine, alone, caching):
    with engine(block_size=4, num_blocks=131, enable_prefix_caching=caching) as llm:
        assert llm.generate([MATES[0], PROMPT], [greedy(200), PARAMS])[1] == alone
        assert llm.stats().preemptions > 0
