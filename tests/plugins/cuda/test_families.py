"""A tiny model of every family runs with no fallback, and is as near to float32 as transformers is in 16 bits."""

import numpy as np
import pytest
import torch
from transformers import AutoModel

from tests.support.tiny_encoders import MINILM
from tests.support.tiny_families import MULTIMODAL, TINY, family_oracle, save_family
from tests.support.tiny_models import VOCAB, greedy, oracle_logprobs, random_tokens
from tokenplane_engine import LLM

IN_EVERY_RUN = [("gpt_oss", "bfloat16"), ("deepseek_v3", "bfloat16"), ("gemma2", "bfloat16")]
EVERY = [(name, dtype) for name in (*TINY, *MULTIMODAL) for dtype in ("bfloat16", "float16")]
CASES = IN_EVERY_RUN + [pytest.param(*case, marks=pytest.mark.slow) for case in EVERY if case not in IN_EVERY_RUN]
PROMPT, STEPS = random_tokens(27), 12


def run(folder, dtype="bfloat16", **settings):
    """The tokens that went in, and the log-probabilities after each. The prompt takes two chunks."""
    settings |= {"max_model_len": 64, "max_num_seqs": 2, "max_num_batched_tokens": 20}
    with LLM(folder, backend="cuda", backend_options={"dtype": dtype}, fallback=False, **settings) as llm:
        (result,) = llm.generate([PROMPT], greedy(STEPS, logprobs=VOCAB, prompt_logprobs=VOCAB))
        assert llm.stats().trace_replays >= STEPS - 1
    (output,) = result.outputs
    rows = [*result.prompt_logprobs[1:], *output.logprobs]
    return PROMPT + output.token_ids[:-1], np.array([[row[token] for token in range(VOCAB)] for row in rows])


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_a_family_matches_transformers_in_prefill_and_through_a_graph(card, tmp_path, name, dtype):
    card()
    ids, found = run(save_family(tmp_path, name), dtype)
    model = family_oracle(tmp_path)
    exact = oracle_logprobs(model, ids)
    rounded = model.to(getattr(torch, dtype))(torch.tensor([ids])).logits[0].detach().double().log_softmax(1).numpy()
    ours, theirs = (np.abs(logprobs - exact).max(axis=1) for logprobs in (found, rounded))

    # In 16 bits a router's near-tie may fall the other way, here as in transformers, and that moves a position far.
    has_router = any("expert" in parameter or "moe" in parameter for parameter, _ in model.named_parameters())
    share = 0.75 if has_router else 1
    assert np.isfinite(ours).all()
    for errors in (ours[: len(PROMPT)], ours[len(PROMPT) :]):
        assert np.quantile(errors, share) <= 2 * np.quantile(theirs, share)


@pytest.mark.slow
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantised_experts_give_the_same_bits_with_and_without_a_graph_for_the_prefill(card, tmp_path, quantization):
    card()
    folder = save_family(tmp_path, "qwen3_moe")
    eager, traced = (run(folder, quantization=quantization, trace=trace)[1] for trace in ("decode_only", "all"))
    assert np.isfinite(eager).all()
    np.testing.assert_array_equal(traced, eager)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_minilm_is_as_near_to_float32_as_transformers_is_in_16_bits(card, dtype):
    card()
    texts = ["The lighthouse keeper lit the lamp every evening.", "Paris", "Whales sing to each other. " * 12]
    with LLM(MINILM, backend="cuda", backend_options={"dtype": dtype}, fallback=False) as llm:
        results = llm.embed(texts)
        assert llm.stats().trace_replays

    def embed(model):
        states = (model(torch.tensor([result.prompt_token_ids])).last_hidden_state[0].detach() for result in results)
        return torch.nn.functional.normalize(torch.stack([rows.double().mean(0) for rows in states])).numpy()

    model = AutoModel.from_pretrained(MINILM, dtype=torch.float32)
    exact, rounded = embed(model), embed(model.to(getattr(torch, dtype)))
    found = np.array([result.outputs.embedding for result in results])
    assert np.abs(found - exact).max() <= 2 * np.abs(rounded - exact).max()
