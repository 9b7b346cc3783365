"""A folder's end tokens, sampling defaults and limits, against what transformers generates from it."""

import json

import pytest
import torch

from tests.support.tiny_models import EOS, edit_json, greedy, oracle, random_tokens, tokens_of
from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine import SamplingParams, build
from tokenplane_engine.checkpoints import engine_folder

PROMPT = random_tokens(9)


def describe(folder, generation, **config):
    """Write `generation` as the folder's generation_config.json. None removes that file."""
    edit_json(folder / "config.json", **config)
    path = folder / "generation_config.json"
    path.unlink() if generation is None else path.write_text(json.dumps(generation))


def generated(folder, **settings):
    return oracle(folder).generate(torch.tensor([PROMPT]), **settings)[0, len(PROMPT) :].tolist()


@pytest.mark.parametrize(
    ("generation", "in_config"),
    [({"eos_token_id": [20, 30]}, 10), ({"eos_token_id": 20}, [10, EOS]), (None, [10, 30])],
    ids=str,
)
def test_the_end_tokens_are_those_of_transformers(open_llm, editable, generation, in_config):
    describe(editable, generation, eos_token_id=in_config)
    llm = open_llm(editable)
    for token in (10, 20, 30, EOS):
        expected = generated(editable, max_new_tokens=3, sequence_bias=[[[token], 100.0]])
        assert tokens_of(llm.generate([PROMPT], SamplingParams(max_tokens=3, logit_bias={token: 100}))) == [expected]


@pytest.mark.parametrize(
    ("generation", "template"),
    [({"eos_token_id": 20}, "{{ eos_token }}"), ({"eos_token_id": 20}, "</s>"), ({}, "")],
    ids=str,
)
def test_the_tokenizers_end_token_counts_where_a_reply_would_never_end(open_llm, editable, generation, template):
    describe(editable, generation, eos_token_id=None)
    edit_json(editable / "tokenizer_config.json", chat_template="{{ messages[0].content }}" + template)
    params = SamplingParams(max_tokens=3, logit_bias={EOS: 100})
    assert tokens_of(open_llm(editable).generate([PROMPT], params)) == [[EOS]]


@pytest.mark.parametrize(
    ("generation", "config"),
    [
        ({"temperature": 5.0, "top_p": 0.99, "max_new_tokens": 12}, {}),
        ({"max_length": 30}, {}),
        ({"max_length": 30, "max_new_tokens": 4}, {}),
        ({"do_sample": True, "top_k": 1, "repetition_penalty": 3.0, "max_new_tokens": 40}, {}),
        (None, {"repetition_penalty": 3.0, "max_length": 60}),
        ({"max_new_tokens": 40}, {"repetition_penalty": 3.0, "num_beams": 4}),
    ],
    ids=str,
)
def test_a_request_with_no_settings_gives_transformers_tokens(open_llm, editable, generation, config):
    describe(editable, generation and generation | {"eos_token_id": EOS}, **config)
    llm = open_llm(editable, kv_cache_dtype="float32")
    assert tokens_of(llm.generate([PROMPT])) == [generated(editable)]


def test_a_requests_own_limit_wins(open_llm, editable):
    describe(editable, {"max_new_tokens": 4})
    assert len(tokens_of(open_llm(editable).generate([PROMPT], greedy(9)))[0]) == 9


def test_a_request_that_asks_for_sampling_gets_the_models_temperature(open_llm, editable):
    describe(editable, {"do_sample": False, "temperature": 0.3})
    expected = open_llm().generate([PROMPT], greedy(20, temperature=0.3, seed=1))
    assert open_llm(editable).generate([PROMPT], greedy(20, temperature=None, seed=1)) == expected


@pytest.mark.parametrize("in_config", [False, True])
@pytest.mark.parametrize(
    "setting",
    [
        {"no_repeat_ngram_size": 3}, {"encoder_repetition_penalty": 1.5}, {"encoder_no_repeat_ngram_size": 2},
        {"token_healing": True}, {"dola_layers": "low"}, {"force_words_ids": [[4]]}, {"num_return_sequences": 2},
        {"max_time": 1.0}, {"forced_bos_token_id": 0},
    ],
    ids=str,
)  # fmt: skip
def test_a_setting_that_we_lack_is_refused(open_llm, editable, setting, in_config):
    describe(editable, None, **setting) if in_config else describe(editable, setting)
    with pytest.raises(UnsupportedError, match=next(iter(setting))):
        open_llm(editable)


@pytest.mark.parametrize("setting", [{"do_sample": "false"}, {"max_new_tokens": 0}, {"eos_token_id": "2"}], ids=str)
def test_a_malformed_setting_is_named(open_llm, editable, setting):
    describe(editable, setting)
    with pytest.raises(InvalidInputError, match=f"generation_config.json: {next(iter(setting))}"):
        open_llm(editable)


@pytest.mark.parametrize("setting", [{"early_stopping": True}, {"length_penalty": 2.0}], ids=str)
def test_a_beam_setting_is_refused_only_for_a_beam_search(open_llm, editable, setting):
    describe(editable, setting)
    llm = open_llm(editable)
    assert llm.generate([PROMPT], greedy(3)) == open_llm().generate([PROMPT], greedy(3))
    with pytest.raises(UnsupportedError, match=next(iter(setting))):
        llm.generate([PROMPT], greedy(3, beam_width=2))


def test_an_engine_of_format_1_opens_with_a_setting_that_is_now_refused(open_llm, tiny, tmp_path, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(engine_folder, "FORMAT_VERSION", 1)
        patch.setattr(engine_folder, "checksum", engine_folder.format_1_checksum)
        build(tiny, tmp_path / "engine", pack=False)  # Format 1 has no packed weights.
    edit_json(tmp_path / "engine/generation_config.json", max_time=60.0, max_length=0)
    assert open_llm(tmp_path / "engine").generate([PROMPT], greedy(3)) == open_llm().generate([PROMPT], greedy(3))
    assert "max_time" in caplog.text
    assert "max_length" in caplog.text
