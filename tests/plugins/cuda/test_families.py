"""A tiny model of every family runs with no fallback, and is as near to float32 as transformers is in 16 bits."""

import numpy as np
import pytest
import torch

from tests.support import tiny_picture_models as pictures
from tests.support.tiny_encoders import MINILM, Oracle, save_decoder_embedder, save_encoder, unit, vectors
from tests.support.tiny_families import MULTIMODAL, TINY, family_oracle, save_family
from tests.support.tiny_models import VOCAB, greedy, oracle_logprobs, random_tokens
from tokenplane_engine import LLM

IN_EVERY_RUN = [("gpt_oss", "bfloat16"), ("deepseek_v3", "bfloat16"), ("gemma2", "bfloat16")]
EVERY = [(name, dtype) for name in (*TINY, *MULTIMODAL) for dtype in ("bfloat16", "float16")]
CASES = IN_EVERY_RUN + [pytest.param(*case, marks=pytest.mark.slow) for case in EVERY if case not in IN_EVERY_RUN]
PROMPT, STEPS = random_tokens(27), 12
TEXTS = ["The lighthouse keeper lit the lamp every evening.", "Paris", "Whales sing to each other. " * 12]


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


def assert_as_near_as_transformers(found, model, compute, dtype="bfloat16"):
    """`compute()` gives the results of transformers' `model`, which is in float32."""
    exact = compute()
    model.to(getattr(torch, dtype))
    assert np.abs(found - exact).max() <= 2 * np.abs(compute() - exact).max()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_minilm_embeds_through_a_graph(card, dtype):
    card()
    with LLM(MINILM, backend="cuda", backend_options={"dtype": dtype}, fallback=False) as llm:
        found = vectors(llm.embed(TEXTS))
        assert llm.stats().trace_replays
    oracle = Oracle(MINILM)
    assert_as_near_as_transformers(
        found, oracle.model, lambda: unit(np.array([oracle.states(text).mean(axis=0) for text in TEXTS])), dtype
    )


@pytest.mark.slow
def test_a_decoder_embeds(card, tmp_path):
    card()
    texts = [random_tokens(length) for length in (70, 1, 9)]
    with LLM(save_decoder_embedder(tmp_path), backend="cuda", fallback=False) as llm:
        found = vectors(llm.embed(texts))
    oracle = Oracle(tmp_path)
    assert_as_near_as_transformers(found, oracle.model, lambda: unit(np.array([oracle.states(t)[-1] for t in texts])))


@pytest.mark.slow
def test_a_cross_encoder_scores(card, tmp_path):
    card()
    query, documents = "which?", TEXTS[0].split()
    with LLM(save_encoder(tmp_path, scores=True), backend="cuda", fallback=False) as llm:
        scores = np.array([result.outputs.score for result in llm.score(query, documents)])
    oracle, logits = Oracle(tmp_path, scores=True), np.log(scores / (1 - scores))
    assert_as_near_as_transformers(logits, oracle.model, lambda: np.array([oracle.logit(query, d) for d in documents]))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_a_picture_goes_through_a_tower(card, tmp_path, family):
    card()
    image, size = pictures.draw(30, 44), pictures.SIZE
    messages = [pictures.says(image, "What is it?")]
    with LLM(pictures.save_picture_model(tmp_path, family), backend="cuda", fallback=False) as llm:
        (output,) = llm.chat(messages, pictures.answering(4, logprobs=size))[0].outputs
    found = np.array([[row[token] for token in range(size)] for row in output.logprobs])
    model, inputs = pictures.load_model(tmp_path), pictures.processed(tmp_path, messages, [image])
    assert_as_near_as_transformers(found, model, lambda: pictures.expected_logprobs(model, inputs, output.token_ids))
