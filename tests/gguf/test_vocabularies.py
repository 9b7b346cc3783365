"""Token ids, token bytes and end tokens from GGUF metadata, against llama.cpp itself."""

import contextlib
import ctypes
import functools
import json
import re
import subprocess
import sys

import pytest
import tokenizers
import transformers

from tests.support.gguf_text import CONTROL, NORMAL, USER_DEFINED, Opened, byte_level, random_texts
from tests.support.llama_cpp_files import write_file
from tests.support.published import PACKAGE, VERSION, _unpacked, converter_files, published_files
from tokenplane_engine.checkpoints.gguf.header import read_header
from tokenplane_engine.models.loading import fetch_model
from tokenplane_engine.text.gguf_pre_tokenizers import PRE_TOKENIZERS

pytestmark = [pytest.mark.slow, pytest.mark.own_target]

PUBLISHED = [
    "baichuan", "command-r", "deepseek-coder", "deepseek-llm", "falcon", "gemma-4", "gpt-2", "llama-bpe", "llama-spm",
    "mpt", "phi-3", "qwen2", "qwen35", "refact", "starcoder",
]  # fmt: skip
SEPARATOR = "\n__ggml_vocab_test__\n"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Zo\u00eb's \U0001f999 \u4e2d  x"]}, "note": {"type": "string", "maxLength": 12}},
    "required": ["city", "note"],
    "additionalProperties": False,
}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Is it warm in Z\u00fcrich?\n  It is 21.5 \u00b0C here."},
    {"role": "assistant", "content": "It's 19 degrees."},
    {"role": "user", "content": "And in Paris?"},
]
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": SCHEMA}}]
CONVERT_VOCABULARY = """
import pathlib, sys
import conversion, gguf
folder, out = map(pathlib.Path, sys.argv[1:])
settings = conversion.ModelBase.load_hparams(folder, is_mistral_format=False)
converter = conversion.get_model_class(settings["architectures"][0])
converter(folder, gguf.LlamaFileType.MOSTLY_BF16, out).write_vocab()
"""


class LlamaCpp:
    """llama.cpp's vocabulary of one file."""

    def __init__(self, library, model):
        self._library = library
        self._vocab = library.llama_model_get_vocab(model)
        self.size = library.llama_vocab_n_tokens(self._vocab)

    def encode(self, text, *, add_special_tokens=True):
        data = text.encode()
        ids = (ctypes.c_int32 * (4 * len(data) + 8))()
        count = self._library.llama_tokenize(self._vocab, data, len(data), ids, len(ids), add_special_tokens, True)
        return ids[:count]

    def token_bytes(self, id):
        buffer = ctypes.create_string_buffer(2048)
        length = self._library.llama_token_to_piece(self._vocab, id, buffer, len(buffer), 0, True)
        return buffer.raw[:length]

    def end_ids(self):
        return {id for id in range(self.size) if self._library.llama_vocab_is_eog(self._vocab, id)}


@contextlib.contextmanager
def llama_cpp_vocabulary(path):
    import llama_cpp

    params = llama_cpp.llama_model_default_params()
    params.vocab_only = True
    model = llama_cpp.llama_model_load_from_file(bytes(path), params)
    assert model, f"llama.cpp refuses {path}"
    try:
        yield LlamaCpp(llama_cpp, model)
    finally:
        llama_cpp.llama_model_free(model)


def write_vocabulary(folder, metadata):
    return write_file(folder / "vocabulary.gguf", {"general.architecture": "llama", **metadata}, {})


@functools.cache
def recorded_tests():
    """llama.cpp's vocabulary tests: for each vocabulary that has any, the ids of each text."""
    folder = _unpacked(
        f"{PACKAGE}-{VERSION}-vocabulary-tests",
        lambda path: path.name if path.match("llama.cpp/models/ggml-vocab-*.gguf.*") else None,
    )
    tests = {}
    for path in folder.glob("*.inp"):
        texts = path.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        ids = [list(map(int, line.split())) for line in path.with_suffix(".out").read_text().splitlines()]
        tests[path.name.removeprefix("ggml-vocab-").removesuffix(".gguf.inp")] = dict(zip(texts, ids, strict=True))
    return tests


def vocabulary_test_texts():
    return sorted({text for tests in recorded_tests().values() for text in tests})


def assert_same_as_llama_cpp(path, ours, texts):
    with llama_cpp_vocabulary(path) as judge:
        assert ours.generation.eos_token_ids == judge.end_ids()
        assert ours.tokenizer.encode("Hi") == judge.encode("Hi")
        for text in texts:
            expected = judge.encode(text, add_special_tokens=False)
            assert ours.tokenizer.encode(text, add_special_tokens=False) == expected, ascii(text)


def assert_file_works(path, ours):
    added = sorted(ours.tokenizer.added_ids, key=ours.tokenizer.added_ids.get)
    # Phi-3's markers swallow any space that follows, as in its own tokenizer. llama.cpp's swallow only ASCII ones.
    marked = [re.sub("[\u00a0\u2003\u3000]", "", text) for text in random_texts(1000, added[:20] + added[-5:])]
    samples = " ".join(ours.tokens[:: len(ours.tokens) // 2000])
    assert_same_as_llama_cpp(path, ours, [*vocabulary_test_texts(), *random_texts(3000), *marked, *added, samples])

    with llama_cpp_vocabulary(path) as judge:
        for id, token in enumerate(ours.tokens):
            # llama.cpp cannot show Command R's emoji, nor the bytes outside UTF-8 that DeepSeek adds as letters.
            expected = judge.token_bytes(id)
            if b"[UNK_BYTE_" not in expected and not (len(token) == 1 and token in ours.tokenizer.added_ids):
                assert ours.tokenizer.token_bytes(id) == expected, ascii(token)

    written = json.loads(ours.write_json(SCHEMA))
    assert [written["city"]] == SCHEMA["properties"]["city"]["enum"]
    assert len(written["note"]) <= 12


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_vocabulary_has_the_ids_bytes_and_end_tokens_of_llama_cpp(name, tmp_path):
    path = published_files() / f"ggml-vocab-{name}.gguf"
    ours = Opened(read_header(path).metadata, tmp_path)
    if name != "baichuan":  # It has no recorded tests.
        assert len(recorded_tests()[name]) > 40
        for text, ids in recorded_tests()[name].items():
            assert ours.tokenizer.encode(text, add_special_tokens=False) == ids, ascii(text)
            assert ours.streamed(ids) == text, ascii(text)
    assert_file_works(path, ours)


def test_a_sentencepiece_vocabulary_of_the_size_and_form_of_gemma_3s_has_the_ids_of_llama_cpp(tmp_path):
    """Its pieces are Gemma 4's. Runs of white space are user-defined, and no space is put before a text."""
    metadata = read_header(published_files() / "ggml-vocab-gemma-4.gguf").metadata
    tokens, types = metadata["tokenizer.ggml.tokens"], metadata["tokenizer.ggml.token_type"]
    for id, token in enumerate(tokens):
        if re.fullmatch("\u2581{2,}|\n+|\t+", token):
            tokens[id], types[id] = token.replace("\u2581", " "), USER_DEFINED
    keys = {
        "model": "llama",
        "tokens": tokens,
        "token_type": types,
        "scores": [float(-id) for id in range(len(tokens))],
        "add_space_prefix": False,
        "bos_token_id": tokens.index("<bos>"),
        "eos_token_id": tokens.index("<eos>"),
        "unknown_token_id": tokens.index("<unk>"),
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    assert_file_works(write_vocabulary(tmp_path, metadata), Opened(metadata, tmp_path))


@pytest.mark.parametrize(
    ("name", "sampling"),
    [
        ("HuggingFaceTB/SmolLM2-1.7B-Instruct", (False, 1.0, None)),
        ("HuggingFaceTB/SmolLM3-3B", (True, 0.6, 0.95)),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", (False, 1.0, None)),
    ],
)
def test_a_converted_model_has_the_ids_of_llama_cpp_and_the_chats_of_transformers(name, sampling, tmp_path):
    original, path = fetch_model(name), tmp_path / "vocabulary.gguf"
    subprocess.run([sys.executable, "-c", CONVERT_VOCABULARY, original, path], cwd=converter_files(), check=True)
    ours = Opened(read_header(path).metadata, tmp_path)
    assert_file_works(path, ours)
    assert (ours.generation.do_sample, ours.generation.defaults.temperature, ours.generation.defaults.top_p) == sampling

    judge = transformers.AutoTokenizer.from_pretrained(original)
    assert ours.tokenizer.encode("Hi") == judge.encode("Hi")
    for messages, tools in [(CHAT[1:2], None), (CHAT, None), (CHAT, TOOLS if "tools" in judge.chat_template else None)]:
        expected = judge.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=True)
        assert ours.template.prompt(messages, tools, {}).text == expected
        assert ours.chat_ids(messages, tools) == judge.encode(expected, add_special_tokens=False)

    forged = ours.chat_ids([{"role": "user", "content": "".join(judge.all_special_tokens)}])
    plain = ours.chat_ids([{"role": "user", "content": "Hi"}])
    assert [id for id in forged if id in judge.all_special_ids] == [id for id in plain if id in judge.all_special_ids]


@functools.cache
def merges_across_words():
    """Merges that were learnt with no splitting at all, so that a cut in a wrong place changes the ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.train_from_iterator(random_texts(3000), tokenizers.trainers.BpeTrainer(vocab_size=6000))
    return [" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]]


@pytest.mark.parametrize("name", PRE_TOKENIZERS)
def test_each_pre_tokenizer_splits_text_as_llama_cpp_does(name, tmp_path):
    merges = merges_across_words()
    metadata = byte_level({"unmerged": NORMAL, "<bos>": CONTROL, "<stop>": CONTROL}, merges, pre=name)
    count = len(metadata["tokenizer.ggml.tokens"])
    metadata |= {"tokenizer.ggml.bos_token_id": count - 2, "tokenizer.ggml.eos_token_id": count - 1}
    texts = ["unmerged", *vocabulary_test_texts(), *random_texts(3000)]
    assert_same_as_llama_cpp(write_vocabulary(tmp_path, metadata), Opened(metadata, tmp_path), texts)


@pytest.mark.parametrize(
    "tokens",
    [
        "<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|im_start|> <|end|> <|endoftext|> <|end_of_text|> </s> <|user|>",
        "<EOT> _<EOT> [EOT] [EOS] [e~[ <|ifm|im_end|> <end_of_utterance> <\uff5cend\u2581of\u2581sentence\uff5c>",
        "<|end|> <|return|> <|call|>",
        "<|end|> <|calls|> <|flush|>",
        "<|end|> <|call|>",
        "<eos> <end_of_turn> <turn|> <|tool_response> <tool_response|>",
        "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|> <|repo_name|> <|file_sep|>",
        "<fim_prefix> <fim_suffix> <fim_middle> <fim_pad> <reponame>",
        "<fim-prefix> <fim-suffix> <fim-middle> <fim-pad> <fim-repo>",
        "<PRE> <SUF> <MID> <PAD> <REPO>",
        "<|code_prefix|> <|code_suffix|> <|code_middle|> [PAD] <|fim_repo|>",
    ],
)
def test_the_tokens_that_are_known_by_their_text_are_those_of_llama_cpp(tokens, tmp_path):
    for type in (NORMAL, CONTROL, USER_DEFINED):
        more = dict.fromkeys(["<1>", "<2>", "<3>"], CONTROL) | dict.fromkeys(tokens.split(), type)
        metadata = byte_level(more, eos_token_id=258, eot_token_id=259, eom_token_id=260)
        path = write_vocabulary(tmp_path, metadata)
        assert_same_as_llama_cpp(path, Opened(metadata, tmp_path), [tokens])
