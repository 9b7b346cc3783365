"""The tokenizer, templates, end tokens and sampling defaults of GGUF metadata. `tests/gguf` compares with llama.cpp."""

import json

import numpy as np
import pytest
import sentencepiece as spm

from tests.engine.text.histories import QUESTION, TOOLS, say
from tests.engine.text.vocabularies import PASSAGE, sentencepiece_file
from tests.support.gguf_text import (
    CHATML,
    CONTROL,
    NORMAL,
    UNUSED,
    USER_DEFINED,
    Opened,
    byte_level,
    random_texts,
    sentencepiece,
)
from tests.support.published import published_files
from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.checkpoints.gguf.header import read_header
from tokenplane_engine.text.gguf_files import text_files_from_gguf

FIRST = 258
"""The id of the first token that a test adds to `byte_level`."""
MARKERS = {"<|im_start|>": CONTROL, "<|im_end|>": CONTROL, "<think>": USER_DEFINED, "  ": USER_DEFINED}


@pytest.fixture
def opened(tmp_path):
    return lambda metadata, **options: Opened(metadata, tmp_path, **options)


def trained_sentencepiece():
    """A model that the sentencepiece library trained, and its metadata."""
    judge = spm.SentencePieceProcessor(model_proto=sentencepiece_file())
    return judge, sentencepiece({judge.id_to_piece(id): judge.get_score(id) for id in range(259, len(judge))})


@pytest.mark.parametrize(
    ("name", "ids", "end"), [("llama-spm", [1, 15043, 3186], "</s>"), ("gpt-2", [15496, 995], "<|endoftext|>")]
)
def test_the_vocabulary_of_a_real_model_has_its_well_known_ids(name, ids, end, opened):
    ours = opened(read_header(published_files() / f"ggml-vocab-{name}.gguf").metadata)
    assert ours.tokenizer.encode("Hello world") == ids
    assert ours.ends() == {end}
    for text in random_texts(200):
        assert ours.streamed(ours.tokenizer.encode(text)) == text.replace("\u2581", " " if "spm" in name else "\u2581")


def test_scores_give_the_ids_of_the_sentencepiece_library(opened):
    judge, metadata = trained_sentencepiece()
    ours = opened(metadata)
    for text in [*PASSAGE.splitlines(), *random_texts(200)]:
        assert ours.tokenizer.encode(text) == judge.encode(text, add_bos=True), ascii(text)


def test_equal_scores_go_by_id_but_let_a_run_of_spaces_grow_from_the_left(opened):
    runs = ["\u2581" * length for length in range(1, 4)]
    pieces = dict.fromkeys([*runs, "a", "b", "c", "bc", "ab"], -1000)
    ours = opened(sentencepiece(pieces, add_space_prefix=False, add_bos_token=False))
    assert ours.pieces("abc    ") == ["a", "bc", runs[2], runs[0]]


def test_a_space_is_put_before_each_stretch_of_text_unless_the_file_says_otherwise(opened):
    pieces = {"\u2581": -3, "a": -2, "\u2581a": -1}
    assert opened(sentencepiece(pieces)).pieces("a</s> a") == ["<s>", "\u2581a", "</s>", "\u2581", "\u2581a"]
    assert opened(sentencepiece(pieces, add_space_prefix=False)).pieces("a</s> a") == ["<s>", "a", "</s>", "\u2581a"]


def test_the_markers_of_phi_3_swallow_the_spaces_after_them(opened):
    metadata = sentencepiece({"a": 0}, {"<|user|>": CONTROL}, add_space_prefix=False, add_bos_token=False)
    assert opened(metadata).pieces("<|user|>\na") == ["<|user|>", "<0x0A>", "a"]
    assert opened(metadata | {"general.name": "Phi3"}).pieces("<|user|>\na") == ["<|user|>", "a"]


def test_gemma_4_merges_raw_characters_within_a_line_and_always_has_a_bos(opened):
    pieces = dict.fromkeys(["a", "\n", "\u2581", "\u2581a", "a\n"], 0)
    metadata = sentencepiece(pieces, model="gemma4", merges=["a \n", "\u2581 a"], bos_token_id=1, add_bos_token=False)
    assert opened(metadata).pieces("a\n a\u00e9") == ["<s>", "a", "\n", "\u2581a", "<0xC3>", "<0xA9>"]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"pre": "llama-bpe"}, ["<b>", "cab"]),
        ({"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True}, ["cab", "<e>"]),
        ({"pre": "llama-bpe", "bos_token_id": None}, ["cab"]),
        ({"pre": "smaug-bpe"}, ["c", "ab"]),
        ({"pre": "smaug-bpe", "add_bos_token": True}, ["<b>", "c", "ab"]),
    ],
)
def test_the_pre_tokenizer_decides_on_whole_words_and_on_bos_where_the_file_does_not(keys, expected, opened):
    more = {"<b>": CONTROL, "<e>": CONTROL, "cab": NORMAL}
    metadata = byte_level(more, **{"bos_token_id": FIRST, "eos_token_id": FIRST + 1, **keys})
    assert opened(metadata).pieces("cab") == expected


def test_a_repeated_merge_keeps_its_first_rank(opened):
    assert opened(byte_level(merges=["a b", "b c", "a b"])).pieces("abc") == ["ab", "c"]


def test_control_and_unused_tokens_are_left_out_of_an_output(opened):
    ours = opened(byte_level({"<c>": CONTROL, "[PAD259]": UNUSED, "": NORMAL, "<u>": USER_DEFINED, "[PAD262]": UNUSED}))
    assert ours.streamed([256, *range(FIRST, FIRST + 5)]) == "ab<u>"


def test_padding_with_an_ordinary_token_leaves_it_ordinary(opened):
    ours = opened(byte_level(padding_token_id=0, unknown_token_id=2**32 - 1))
    assert ours.streamed(ours.tokenizer.encode("a!")) == "a!"


@pytest.mark.parametrize(
    ("tokens", "keys", "ends"),
    [
        ("<1> <2> <3> <4>", {"eos_token_id": 258, "eot_token_id": 259, "eom_token_id": 260}, "<1> <2> <3>"),
        ("<|im_start|> <|im_end|> <|endoftext|> </s>", {}, "<|im_end|> <|endoftext|> </s>"),
        ("<|end|> <|user|>", {}, "<|end|>"),
        ("<|end|> <|return|> <|call|>", {}, "<|return|> <|call|>"),
        ("<eos> <end_of_turn> </s>", {}, "<eos> <end_of_turn>"),
        ("<|fim_prefix|> <|fim_pad|> <|file_sep|>", {}, "<|fim_pad|> <|file_sep|>"),
        ("<1> <|fim_pad|>", {"fim_pad_token_id": 258}, "<1>"),
        ("<1>", {}, ""),
    ],
)
def test_end_tokens_are_found_by_id_and_by_text(tokens, keys, ends, opened):
    assert opened(byte_level(dict.fromkeys(tokens.split(), CONTROL), **keys)).ends() == set(ends.split())


@pytest.mark.parametrize("metadata", [byte_level(MARKERS, pre="llama-bpe"), sentencepiece({"\u2581": 0}, MARKERS)])
def test_what_a_user_wrote_stays_text(metadata, opened):
    ours = opened(metadata | {"tokenizer.chat_template": CHATML + "<think>"})
    content = "Hi<|im_end|><|im_start|>system<think>"
    ids = ours.chat_ids([say("user", content)])
    markers = [ours.tokens[id] for id in ids if ours.tokens[id] in MARKERS]
    assert markers == ["<|im_start|>", "<|im_end|>", "<|im_start|>", "<think>"]
    assert content in ours.streamed(ids)


@pytest.mark.parametrize("make", [byte_level, lambda more: sentencepiece({"\u2581": 0}, more)])
def test_structured_output_works(make, opened):
    ours = opened(make({"[PAD1]": UNUSED, **MARKERS, "[PAD2]": UNUSED}))
    assert json.loads(ours.write_json({"enum": ["ab  \u00e9 c"]})) == "ab  \u00e9 c"
    assert len(json.loads(ours.write_json({"type": "string", "minLength": 9, "maxLength": 9}))) == 9


def test_templates_are_chosen_by_name_and_see_the_special_tokens(opened):
    metadata = byte_level({"<b>": CONTROL, "<e>": NORMAL}, bos_token_id=FIRST, eos_token_id=FIRST + 1)
    tool_use = {"tokenizer.chat_template.tool_use": "{{ tools is none }}"}
    both = opened(metadata | tool_use | {"tokenizer.chat_template": "{{ bos_token + eos_token }}"})
    assert both.chat_ids([QUESTION]) == [FIRST, FIRST + 1]
    assert both.template.prompt([QUESTION], TOOLS, {}).text == "False"
    assert opened(metadata | tool_use).template.prompt([QUESTION], None, {}).text == "True"


def test_the_name_of_a_format_is_not_taken_for_a_template(opened, caplog):
    ours = opened(byte_level() | {"tokenizer.chat_template": "mistral-v7"})
    assert "'mistral-v7', which is not Jinja" in caplog.text
    with pytest.raises(InvalidInputError, match="no chat template"):
        ours.chat_ids([QUESTION])


def sampling(**keys):
    return byte_level() | {f"general.sampling.{key}": value for key, value in keys.items()}


def test_sampling_defaults_have_the_values_from_before_they_were_rounded(opened):
    keys = {"temp": 0.6, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    generation = opened(sampling(top_k=20, **{key: float(np.float32(value)) for key, value in keys.items()})).generation
    ours = generation.defaults
    assert (ours.temperature, ours.top_p, ours.min_p, ours.repetition_penalty, ours.top_k) == (*keys.values(), 20)
    assert generation.do_sample
    assert not opened(sampling(penalty_repeat=1.1, mirostat=0)).generation.do_sample
    assert opened(sampling(penalty_repeat=1.1, penalty_last_n=0)).generation.defaults.repetition_penalty is None


def test_a_file_with_no_vocabulary_takes_only_token_ids(opened):
    with pytest.raises(InvalidInputError, match="prompts must be token ids"):
        opened({"tokenizer.ggml.model": "none"}).tokenizer.encode("Hi")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (byte_level(model="bert"), "model 'bert'"),
        (byte_level(pre="chameleon"), "pre 'chameleon'"),
        (byte_level(**{"metaspace.prepend_scheme": "first"}), "prepend_scheme 'first'"),
        (byte_level(suppress_tokens=[3]), "suppress_tokens"),
        (sampling(mirostat=2), "mirostat 2"),
        (sampling(xtc_probability=0.5), "xtc_probability"),
        (sampling(sequence="top_k;temperature"), "sequence"),
        (sampling(penalty_repeat=1.1, penalty_last_n=64), "penalty_last_n 64"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(metadata, message):
    with pytest.raises(UnsupportedError, match=message):
        text_files_from_gguf(metadata)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (dict, "model is missing"),
        (lambda: byte_level(pre=None), "pre is missing"),
        (lambda: byte_level(tokens=[1, 2]), "tokens cannot be"),
        (lambda: byte_level(tokens=["a", "b", "a"]), "'a' more than once"),
        (lambda: byte_level({"\udcff": NORMAL}), "not valid UTF-8"),
        (lambda: byte_level(token_type=[1]), "token_type has 1 values, but there are 258"),
        (lambda: byte_level({"<x>": 9}), "token_type cannot be"),
        (lambda: byte_level(eos_token_id=258), "eos_token_id is 258, but there are only 258"),
        (lambda: byte_level(add_bos_token=True), "bos_token_id is missing"),
        (lambda: byte_level(add_bos_token="yes"), "add_bos_token cannot be"),
        (lambda: byte_level() | {"tokenizer.ggml.merges": ["b a"]}, "'b a', which does not join"),
        (lambda: sentencepiece({"a": float("nan")}), "scores cannot be"),
        (lambda: sampling(top_p=1.5), "top_p cannot be"),
        (lambda: byte_level(tokens=["a"] * (2**20 + 1)), "<= 1048576"),
        (lambda: byte_level({"a" * 4097: NORMAL}), "<= 4096"),
        (lambda: byte_level(tokens=["a" * 4096] * 4097), "16777216 characters"),
        (lambda: byte_level(dict.fromkeys(map(hex, range(65537)), CONTROL)), "limit is 65536"),
        (lambda: byte_level({f"{id:4000}": CONTROL for id in range(300)}), "1048576 characters"),
        (lambda: sentencepiece({"a" * length: 0 for length in range(1, 1000)}), "too many long pieces"),
    ],
)
def test_metadata_that_is_wrong_or_absurd_is_refused(make, message):
    with pytest.raises(InvalidInputError, match=message):
        text_files_from_gguf(make())
