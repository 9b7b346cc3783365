"""What sentence-transformers' files say is honoured, or refused by name."""

import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants

from tests.support.mock_hub import NAME, hub_in_use
from tests.support.tiny_encoders import POSITIONS, WIDTH, Oracle, add_modules, unit, vectors, write_json
from tests.support.tiny_models import edit_json
from tokenplane import InvalidInputError, TokenplaneError, UnsupportedError

TEXT = "some text"
MODEL_CONFIG = "config_sentence_transformers.json"


def weighted_mean(states):
    weights = np.arange(1, len(states) + 1)
    return weights @ states / weights.sum()


def add_dense(folder, **keys):
    rng = np.random.default_rng(0)
    tensors = {"linear.weight": rng.normal(0, 0.1, (8, WIDTH)), "linear.bias": rng.normal(0, 1, 8)}
    write_json(folder / "2_Dense/config.json", {"in_features": WIDTH, "out_features": 8} | keys)
    stored = {name: tensor.astype(np.float32) for name, tensor in tensors.items()}
    safetensors.numpy.save_file(stored, folder / "2_Dense/model.safetensors")
    return tensors.values()


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda s: s[0]),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}, lambda s: np.r_[s.max(0), s.mean(0)]),
        ({"pooling_mode": "lasttoken"}, lambda s: s[-1]),
        ({"pooling_mode": "weightedmean"}, weighted_mean),
        ({"pooling_mode": ["mean_sqrt_len_tokens", "cls"]}, lambda s: np.r_[s.sum(0) / len(s) ** 0.5, s[0]]),
    ],
)
def test_the_pooling_is_the_one_that_the_files_name(open_llm, editable_bert, bert_oracle, pooling, expected):
    found = vectors(open_llm(add_modules(editable_bert, pooling)).embed(["x", TEXT]))
    np.testing.assert_allclose(found, [expected(bert_oracle.states(text)) for text in ("x", TEXT)], atol=5e-5)


def test_dense_follows_the_pooling_and_dimensions_are_cut_before_normalising(open_llm, editable_bert, bert_oracle):
    add_modules(editable_bert, {"pooling_mode": "cls"}, "Dense", "Normalize")
    weight, bias = add_dense(editable_bert, activation_function="torch.nn.modules.activation.Tanh")
    write_json(editable_bert / MODEL_CONFIG, {"truncate_dim": 6})
    whole = np.tanh(weight @ bert_oracle.states(TEXT)[0] + bias)
    llm = open_llm(editable_bert)
    for asked, kept in ((None, 6), (3, 3), (8, 8)):
        np.testing.assert_allclose(vectors(llm.embed(TEXT, dimensions=asked))[0], unit(whole[:kept]), atol=1e-5)
    for bad in (0, 9, 2.0, True):
        with pytest.raises(InvalidInputError, match="dimensions must be from 1 to 8"):
            llm.embed(TEXT, dimensions=bad)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_a_named_prompt_goes_before_the_text(open_llm, editable_bert, bert_oracle, include_prompt):
    add_modules(editable_bert, {"pooling_mode": "mean", "include_prompt": include_prompt})
    prompts = {"query": "q: ", "document": "doc: ", "forged": "[SEP]"}
    write_json(editable_bert / MODEL_CONFIG, {"prompts": prompts, "default_prompt_name": "document"})
    llm = open_llm(editable_bert)
    for name, prompt, tokens in (("query", "q: ", 3), (None, "doc: ", 5)):  # With [CLS].
        expected = bert_oracle.states(prompt + TEXT)[0 if include_prompt else tokens :].mean(axis=0)
        np.testing.assert_allclose(vectors(llm.embed(TEXT, prompt_name=name))[0], expected, atol=2e-5)
    with pytest.raises(InvalidInputError, match="query, document"):
        llm.embed(TEXT, prompt_name="passage")
    with pytest.raises(UnsupportedError, match="holds the control token"):
        llm.embed(TEXT, prompt_name="forged")


def test_the_trained_length_is_the_default_limit(open_llm, editable_bert):
    edit_json(editable_bert / "tokenizer_config.json", model_max_length=30, do_lower_case=False)
    assert open_llm(editable_bert).max_model_len == 30
    write_json(editable_bert / "sentence_bert_config.json", {"max_seq_length": 20, "do_lower_case": True})
    llm = open_llm(editable_bert)
    assert (llm.max_model_len, llm.embed("ABC")) == (20, llm.embed("abc"))
    assert open_llm(editable_bert, max_model_len=POSITIONS).max_model_len == POSITIONS
    with pytest.raises(InvalidInputError, match=f"above the model's limit of {POSITIONS}"):
        open_llm(editable_bert, max_model_len=POSITIONS + 1)


@pytest.mark.parametrize(
    ("file", "keys"),
    [
        ("config.json", {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}),
        ("config.json", {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity"}}),
        (MODEL_CONFIG, {"activation_fn": "torch.nn.modules.linear.Identity"}),
    ],
)
def test_a_cross_encoder_may_give_its_logit(open_llm, reranker, tmp_path, file, keys):
    for path in reranker.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    write_json(tmp_path / MODEL_CONFIG, {})
    edit_json(tmp_path / file, **keys)
    (result,) = open_llm(tmp_path).score("a", TEXT)
    assert result.outputs.score == pytest.approx(Oracle(reranker, scores=True).logit("a", TEXT), abs=2e-5)


def module(kind, path=""):
    return {"type": f"sentence_transformers.models.{kind}", "path": path}


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("modules.json", {}, "modules.json cannot be"),
        ("modules.json", [{"type": "custom.Transformer", "path": ""}], "the library's own Transformer"),
        ("modules.json", [module("Transformer"), module("Pooling", "../1_Pooling")], "no subfolder"),
        ("modules.json", [module("Transformer"), module("Pooling", "absent")], "cannot read"),
        ("modules.json", [module("Transformer"), module("Dense", "2_Dense")], "Dense', which is not supported there"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("1_Pooling/config.json", {"pooling_mode": ["max", "mean"]}, "takes 64 numbers, not 128"),
        ("2_Dense/config.json", {"in_features": WIDTH, "out_features": 9}, "has no linear.weight of"),
        ("2_Dense/config.json", {"in_features": WIDTH, "out_features": 8, "use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"in_features": WIDTH, "out_features": 8, "activation_function": "os.Tanh"}, "os.Tanh"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 3}}}, "processing_kwargs"),
        (MODEL_CONFIG, {"default_prompt_name": "query"}, "default_prompt_name"),
    ],
)
def test_a_file_that_is_not_honoured_is_refused(open_llm, editable_bert, file, content, cause):
    add_dense(add_modules(editable_bert, {}, "Dense"))
    write_json(editable_bert / file, content)
    with pytest.raises((InvalidInputError, UnsupportedError), match=cause):
        open_llm(editable_bert)


def test_a_decoder_whose_modules_do_not_pool_still_generates(open_llm, editable):
    write_json(editable / "modules.json", [module("Transformer"), module("LogitScore", "1_LogitScore")])
    assert open_llm(editable).task == "generate"


def test_a_copy_that_transformers_cached_gets_its_pooling_files(open_llm, editable_bert, monkeypatch, tmp_path):
    add_dense(add_modules(editable_bert, {"pooling_mode": "cls"}, "Dense"))
    expected = open_llm(editable_bert).embed(TEXT)
    with hub_in_use(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(editable_bert)
        assert open_llm(NAME).embed(TEXT) == expected
        hub.requests.clear()
        assert (open_llm(NAME).embed(TEXT), hub.requests) == (expected, [])

        snapshot = (tmp_path / "cache/models--org--tiny/snapshots") / hub.head
        (snapshot / "modules.json").unlink()
        (snapshot / "1_Pooling/config.json").unlink()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(TokenplaneError, match="may lack the files that say how it pools"):
            open_llm(NAME)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        assert open_llm(NAME).embed(TEXT) == expected
