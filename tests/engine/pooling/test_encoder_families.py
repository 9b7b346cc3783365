"""Each family's embeddings and scores are those of transformers."""

import numpy as np
import pytest
import safetensors.numpy

from tests.contract.version_1.plugin import Version1
from tests.support.tiny_encoders import (
    CROSS_ENCODER,
    MINILM,
    POSITIONS,
    Oracle,
    save_decoder_embedder,
    save_encoder,
    unit,
    vectors,
)
from tests.support.tiny_models import edit_json, save_model
from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine import build

TEXTS = ["Hello, World!", "", "  é 中文 \n and a longer text, of 42 tokens or so  ", "x"]
PASSAGES = [
    "Berlin has about 3.7 million inhabitants, which makes it the largest city of Germany.",
    "\uff26\uff55\uff4c\uff4c-width letters, naïve accents, 東京 and an emoji 🙂\tin one text.",
    "The museum is closed on Mondays. " * 25,
    "ok",
]


@pytest.mark.parametrize(
    ("family", "backend"), [("bert", "cpu"), ("bert", "reference"), ("xlm-roberta", "cpu"), ("roberta", "cpu")]
)
def test_an_encoder_gives_the_mean_of_its_states(open_llm, tmp_path, family, backend):
    oracle = Oracle(save_encoder(tmp_path, family))
    llm = open_llm(tmp_path, backend=backend, fallback=False)
    with_padding_id = [5, oracle.tokenizer.pad_token_id, 6, 7]
    results = llm.embed([*TEXTS, with_padding_id, [9] * llm.max_model_len])
    assert (llm.task, llm.max_model_len) == ("embed", POSITIONS if family == "bert" else POSITIONS - 2)
    assert [result.prompt_token_ids for result in results[:4]] == [oracle.ids(text) for text in TEXTS]
    expected = [oracle.states(result.prompt_token_ids).mean(axis=0) for result in results]
    np.testing.assert_allclose(vectors(results), expected, atol=2e-5)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
def test_a_cross_encoder_gives_the_sigmoid_of_its_logit(open_llm, tmp_path, family):
    oracle = Oracle(save_encoder(tmp_path, family, scores=True), scores=True)
    llm = open_llm(tmp_path, fallback=False)
    results = llm.score("a query", TEXTS)
    assert llm.task == "score"
    assert [result.prompt_token_ids for result in results] == oracle.ids(["a query"] * 4, TEXTS)
    expected = [1 / (1 + np.exp(-oracle.logit("a query", text))) for text in TEXTS]
    assert [result.outputs.score for result in results] == pytest.approx(expected, abs=1e-5)
    assert llm.score(["other", "a query"], TEXTS[:2])[1] == results[1]


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("qwen3", {}),
        ("mistral", {"sliding_window": 64}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
    ],
)
def test_a_decoder_gives_its_last_state(open_llm, tmp_path, family, config):
    oracle = Oracle(save_decoder_embedder(tmp_path, family, **config))
    llm = open_llm(tmp_path, fallback=False)
    results = llm.embed(TEXTS)
    assert llm.max_model_len == config.get("sliding_window", 700)
    assert [result.prompt_token_ids for result in results] == [oracle.ids(text) for text in TEXTS]
    np.testing.assert_allclose(vectors(results), unit(np.array([oracle.states(t)[-1] for t in TEXTS])), atol=1e-5)


def test_runner_overrides_what_the_files_say(open_llm, tiny):
    with pytest.raises(UnsupportedError, match='runner="pooling"'):
        open_llm().embed("a")
    (result,) = open_llm(runner="pooling").embed("abc")
    np.testing.assert_allclose(result.outputs.embedding, unit(Oracle(tiny).states("abc")[-1]), atol=1e-5)
    with pytest.raises(InvalidInputError, match="runner must be one of"):
        open_llm(runner="embed")


def test_a_backend_of_version_1_falls_back_for_the_kernels_that_it_lacks(open_llm, bert, bert_oracle):
    llm = open_llm(bert, backend=Version1)
    np.testing.assert_allclose(vectors(llm.embed("abc"))[0], bert_oracle.states("abc").mean(axis=0), atol=2e-5)
    assert set(llm.device.fallbacks) == {"PackedAttention", "LayerNorm", "Activation"}  # It has no GELU.
    with pytest.raises(UnsupportedError, match=r"LayerNorm kernel .* fallback is off"):
        open_llm(bert, backend=Version1, fallback=False)


def test_int8_weights_stay_close(open_llm, bert, bert_oracle):
    (found,) = vectors(open_llm(bert, quantization="int8").embed(TEXTS[0]))
    assert 1e-8 < 1 - unit(found) @ unit(bert_oracle.states(TEXTS[0]).mean(axis=0)) < 1e-3


def test_an_old_checkpoint_opens(open_llm, bert, editable_bert):
    """It has a prefix, TensorFlow's names for norms, a head for another task, and only vocab.txt."""
    tensors = safetensors.numpy.load_file(bert / "model.safetensors")
    old = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in tensors.items()
    }
    old |= {"cls.predictions.bias": np.zeros(3, np.float32), "bert.embeddings.position_ids": np.arange(5)}
    safetensors.numpy.save_file(old, editable_bert / "model.safetensors")
    edit_json(editable_bert / "config.json", architectures=["BertForMaskedLM"])
    vocabulary = Oracle(bert).tokenizer.get_vocab()
    (editable_bert / "vocab.txt").write_text("\r\n".join(sorted(vocabulary, key=vocabulary.get)), "utf-8-sig")
    (editable_bert / "tokenizer.json").unlink()
    (editable_bert / "tokenizer_config.json").unlink()
    assert open_llm(editable_bert).embed(TEXTS) == open_llm(bert).embed(TEXTS)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({"is_decoder": True}, "is_decoder"),
        ({"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({"architectures": ["BertForTokenClassification"]}, "architectures"),
        ({"architectures": ["BertForSequenceClassification"], "id2label": {"0": "a", "1": "b"}}, "2 labels"),
        ({"architectures": ["BertForSequenceClassification"]}, "no tensor classifier.weight"),
        ({"num_attention_heads": 5}, "must divide"),
        ({"intermediate_size": 32}, "intermediate.dense.weight .* has shape"),
    ],
)
def test_a_configuration_that_is_not_honoured_is_refused(open_llm, editable_bert, change, cause):
    edit_json(editable_bert / "config.json", **change)
    with pytest.raises((UnsupportedError, InvalidInputError), match=cause):
        open_llm(editable_bert)


def test_a_decoder_that_embeds_with_code_of_its_own_is_refused(open_llm, tmp_path):
    """Such code often lets each token see the later ones, and nothing else in the files says so."""
    edit_json(save_decoder_embedder(tmp_path) / "config.json", auto_map={"AutoModel": "modeling.BothWays"})
    with pytest.raises(UnsupportedError, match="auto_map"):
        open_llm(tmp_path)


def test_what_only_a_generating_model_has_is_refused(open_llm, bert, tmp_path):
    llm = open_llm(bert)
    for call in (llm.generate, llm.submit, llm.stream, llm.chat, lambda text: llm.score(text, text)):
        with pytest.raises(UnsupportedError, match="it is an embedding model"):
            call("a")
    with pytest.raises(UnsupportedError, match="max_lora_rank"):
        open_llm(bert, max_lora_rank=8)
    with pytest.raises(UnsupportedError, match="bert is an encoder"):
        open_llm(bert, runner="generate")
    with pytest.raises(UnsupportedError, match="is not built"):
        build(bert, tmp_path / "engine")
    with pytest.raises(UnsupportedError, match="recurrent layers"):
        open_llm(save_model(tmp_path / "hybrid", "nemotron_h"), runner="pooling")


@pytest.mark.parametrize(
    ("name", "is_normalized"),
    [
        (MINILM, True),
        pytest.param("intfloat/e5-small-v2", True, marks=pytest.mark.slow),
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", False, marks=pytest.mark.slow),
        pytest.param("FacebookAI/xlm-roberta-base", False, marks=pytest.mark.slow),
    ],
)
def test_a_real_model_embeds_as_transformers_does(open_llm, name, is_normalized):
    oracle = Oracle(name)
    llm = open_llm(name, max_model_len=300)
    results = llm.embed(PASSAGES)
    assert [result.prompt_token_ids for result in results] == oracle.ids(PASSAGES)
    means = np.array([oracle.states(text).mean(axis=0) for text in PASSAGES])
    np.testing.assert_allclose(vectors(results), unit(means) if is_normalized else means, atol=2e-5)


def test_a_real_model_scores_as_transformers_does(open_llm):
    oracle, query = Oracle(CROSS_ENCODER, scores=True), "How many people live in Berlin?"
    scores = [result.outputs.score for result in open_llm(CROSS_ENCODER).score(query, PASSAGES)]
    assert scores == pytest.approx([oracle.logit(query, text) for text in PASSAGES], abs=1e-4)
    assert scores[0] > 0 > max(scores[1:])
