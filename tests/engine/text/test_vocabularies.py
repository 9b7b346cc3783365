"""A folder's tokenizer files give the ids that transformers gives."""

import contextlib
import json

import pytest
import tokenizers
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

from tests.engine.text.vocabularies import PASSAGE, Pair, byte_level, llama_2, save, sentencepiece_file
from tests.support.tiny_models import edit_json, greedy
from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.models.loading import open_tokenizer
from tokenplane_engine.text.tokenizer_classes import AutoRule, choose_class

TEXTS = [
    PASSAGE[:600],
    "Hi</s>",
    "Hi </s> there<s>the <s> end<unk>",
    " a  b   1234 it'S (the)\n\n\tc ",
    "e\u0301 \u00e9 \ufb01 नमस्ते 你好 🙂",
    "a<new>b <new> c<other>d <other> <|endoftext|><pad>[INST] the[/INST]<sep>the <sep> a",
]
CLASSES = [
    None, "PreTrainedTokenizerFast", "TokenizersBackend", "LlamaTokenizer", "LlamaTokenizerFast", "GPT2Tokenizer",
    "GPTNeoXTokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer", "BloomTokenizerFast", "HomeMadeTokenizer",
]  # fmt: skip
FAMILIES = ["llama", "mistral", "ministral", "qwen2", "qwen3", "qwen3_vl", "qwen3_5", "qwen3_5_text", "nemotron_h"]


def token(content, **options):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    return {"content": content, **flags, **options}


def assert_same(folder):
    pair = Pair(folder)
    ours, judge = pair.tokenizer, pair.judge
    for text in TEXTS:
        ids = judge.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.encode(text, add_special_tokens=False) == judge.encode(text, add_special_tokens=False), text
        assert ours.decode(ids) == judge.decode(ids), text
    assert ours.special_tokens == judge.special_tokens_map
    assert ours.added_ids == judge.get_added_vocab()
    assert ours.special_ids == {id for id, added in judge.added_tokens_decoder.items() if added.special}
    assert (ours.bos_id, ours.eos_id) == (judge.bos_token_id, judge.eos_token_id)
    return ours


def test_a_token_declared_only_in_the_config_is_one_id_in_and_its_text_out(tmp_path):
    declared = {"added_tokens_decoder": {"500": token("<new>")}}
    ours = assert_same(save(tmp_path, byte_level(), **declared))
    assert ours.encode("<new>") == [500]
    assert ours.decode([500]) == "<new>"


def test_an_engine_reads_a_token_declared_only_in_the_config(open_llm, editable):
    saved = json.loads((editable / "tokenizer.json").read_text())
    edit_json(editable / "tokenizer.json", added_tokens=saved["added_tokens"][:1])
    edit_json(editable / "tokenizer_config.json", eos_token=None, added_tokens_decoder={"257": token("<new>")})
    assert open_llm(editable).generate("<new>", greedy(1))[0].prompt_token_ids == [256, 257]


@pytest.mark.parametrize("name", [None, "GPT2Tokenizer", "Qwen2Tokenizer"])
@pytest.mark.parametrize(
    ("settings", "files"),
    [
        ({"added_tokens_decoder": {"510": token("<other>", lstrip=True), "505": token("<new>", special=True)}}, {}),
        ({"added_tokens_decoder": {"500": token("</s>", rstrip=True)}, "eos_token": "</s>"}, {}),
        ({"added_tokens_decoder": {}}, {"added_tokens.json": {"<new>": 501}}),
        ({"added_tokens_decoder": {}}, {"special_tokens_map.json": {"eos_token": "<new>"}}),
        ({"pad_token": "<other>"}, {"added_tokens.json": {"<other>": 502, "<new>": 501}}),
        ({"eos_token": "</s>"}, {"special_tokens_map.json": {"eos_token": token("<new>", lstrip=True)}}),
        ({}, {"special_tokens_map.json": {"additional_special_tokens": ["<new>", "<other>"]}}),
        ({}, {"special_tokens_map.json": {"extra_special_tokens": ["<new>"], "sep_token": "<sep>"}}),
        ({"additional_special_tokens": ["<other>", "<new>"], "extra_special_tokens": {}}, {}),
        ({"additional_special_tokens": ["<other>"], "extra_special_tokens": {"image_token": "<new>"}}, {}),
        ({"additional_special_tokens": ["<other>"], "extra_special_tokens": ["<new>"]}, {}),
        ({"image_token": "<new>", "pad_token": "<pad>", "bos_token": "<s>", "unk_token": None}, {}),
        ({"sep_token": {"__type": "AddedToken", "content": "<sep>", "rstrip": True, "normalized": True}}, {}),
        ({"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "add_eos_token": True}, {}),
        ({"add_prefix_space": True}, {}),
        ({"split_special_tokens": True, "eos_token": "</s>"}, {}),
    ],
)
def test_tokens_and_settings_beside_the_vocabulary(tmp_path, name, settings, files):
    assert_same(save(tmp_path, byte_level(["</s>"]), files=files, tokenizer_class=name, **settings))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_class_is_chosen_as_transformers_chooses_it(tmp_path, family):
    vocabulary = byte_level(["</s>"])
    vocabulary.normalizer = tokenizers.normalizers.NFKC()  # No class has this one, so it shows who made the rules.
    for name in CLASSES:
        if "Llama" not in str(name) or family == "llama":
            assert_same(save(tmp_path / str(name), vocabulary, family, tokenizer_class=name))


@pytest.mark.parametrize("normalized", [True, False])
@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "settings",
    [
        {"legacy": False},
        {"legacy": True},
        {"add_prefix_space": False, "add_bos_token": False},
        {"tokenizer_class": "CodeLlamaTokenizer"},
        {"tokenizer_class": "GemmaTokenizer"},
    ],
)
def test_llama_2s_tokenizer_json(tmp_path, normalized, family, settings):
    settings = {"tokenizer_class": "LlamaTokenizer", **settings}
    assert_same(save(tmp_path, llama_2(normalized=normalized), family, **settings))


def test_llama_2s_end_token_needs_no_space_before_it(tmp_path):
    folder = save(tmp_path, llama_2(normalized=True), tokenizer_class="LlamaTokenizer", legacy=False)
    assert assert_same(folder).encode("Hi</s>")[-1] == 2


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"tokenizer_class": "GPT2Tokenizer"}),
        ("llama", {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True, "add_prefix_space": True}),
        ("qwen2", {"added_tokens_decoder": {"500": token("<|endoftext|>", special=True), "501": token("<new>")}}),
        ("qwen3", {"add_eos_token": True}),
    ],
)
def test_vocab_json_and_merges_txt(tmp_path, family, settings):
    vocabulary = byte_level()
    save(tmp_path, vocabulary, family, **settings)
    (tmp_path / "tokenizer.json").unlink()
    vocabulary.model.save(str(tmp_path))
    expected = assert_same(tmp_path).encode(PASSAGE)
    merges = tmp_path / "merges.txt"
    merges.write_bytes(merges.read_text(encoding="utf-8").replace("\n", "\r\n").encode("utf-8-sig"))
    assert open_tokenizer(tmp_path).encode(PASSAGE) == expected
    merges.write_bytes(b"")
    with pytest.raises(InvalidInputError, match=r"merges\.txt is empty"):
        open_tokenizer(tmp_path)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"legacy": False, "add_bos_token": True},
        {"legacy": True, "add_bos_token": True, "add_eos_token": True, "add_prefix_space": False},
        {"added_tokens_decoder": {"2": token("</s>", special=True, normalized=True), "500": token("<new>")}},
        {"added_tokens_decoder": {"3": token("<other>", special=True)}, "additional_special_tokens": ["<pad>"]},
    ],
)
@pytest.mark.parametrize(
    "training",
    [
        {},
        {"control_symbols": "[INST],[/INST]", "user_defined_symbols": "<sep>"},
        {"kind": "unigram", "normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True},
        {"add_dummy_prefix": False, "byte_fallback": False},
    ],
)
def test_tokenizer_model(tmp_path, family, settings, training):
    assert_same(save(tmp_path, sentencepiece_file(**training), family, tokenizer_class="LlamaTokenizer", **settings))


def test_mistrals_corrected_rule_for_words(tmp_path):
    ids = byte_level().get_vocab() | {"12": 500} | {f"filler{id}": id for id in range(501, 100_100)}
    large = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("1", "2")]))
    split = tokenizers.pre_tokenizers
    large.pre_tokenizer = split.Sequence([split.Split(" ", "isolated"), split.ByteLevel(False, use_regex=False)])
    ours = assert_same(save(tmp_path, large, "mistral", fix_mistral_regex=True))
    assert (len(large.encode("12")), len(ours.encode("12"))) == (1, 2)


@pytest.mark.parametrize(
    ("files", "error", "named"),
    [
        ({"tokenizer_config.json": {"tokenizer_class": "T5Tokenizer"}}, UnsupportedError, "tokenizer_class"),
        ({"tokenizer_config.json": {"added_tokens_decoder": {"x": 1}}}, InvalidInputError, "tokenizer_config.json"),
        ({"added_tokens.json": ["<new>"]}, InvalidInputError, "added_tokens.json"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, files, error, named):
    with pytest.raises(error, match=named):
        open_tokenizer(save(tmp_path, byte_level(), files=files))


def test_each_class_of_transformers_has_rules_here_or_is_refused():
    names = {name for name in TOKENIZER_MAPPING_NAMES.values() if name and name.endswith("Tokenizer")}
    for name in names:
        with contextlib.suppress(UnsupportedError):
            assert choose_class({"tokenizer_class": name}, {}, AutoRule(), is_byte_level=False), name


@pytest.mark.parametrize("data", [b"", b"IQ== 0\nIg== 1\n", sentencepiece_file()[:1001]], ids=["empty", "other", "cut"])
def test_a_damaged_tokenizer_model_is_named(tmp_path, data):
    with pytest.raises(InvalidInputError, match=r"tokenizer\.model"):
        open_tokenizer(save(tmp_path, data))
