"""Published chat templates and vocabularies, against transformers."""

import re
from collections import Counter

import pytest
import transformers

from tests.engine.text.histories import (
    AGAIN,
    HISTORIES,
    PARIS,
    QUESTION,
    SYSTEM,
    TOOLS,
    call,
    parts,
    result,
    say,
    tool,
    with_calls,
)
from tests.engine.text.test_vocabularies import assert_same
from tests.engine.text.vocabularies import Pair, byte_level, save
from tests.support.published import published_files
from tokenplane import InvalidInputError

MARKER = re.compile(r"""<[^<>\s'"{}\\]{2,40}>|\[/?[A-Z_]{3,}\]""")
QWEN_3, QWEN_3_5, LLAMA_3_1 = "Qwen-Qwen3-0.6B", "Qwen3.5-4B", "meta-llama-Llama-3.1-8B-Instruct"


@pytest.fixture(scope="module")
def files():
    return published_files()


@pytest.fixture(scope="module")
def pairs(files, tmp_path_factory):
    """Each template, with a vocabulary whose added tokens are all that looks like a marker in it."""
    made = {}
    for path in sorted(files.glob("*.jinja")):
        if not path.stem.endswith("-tts"):  # These take no conversation, and need filters that transformers lacks.
            source = path.read_text(encoding="utf-8")
            vocabulary = byte_level(["<s>", "</s>"], sorted(set(MARKER.findall(source))))
            settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source}
            made[path.stem] = Pair(save(tmp_path_factory.mktemp("folder"), vocabulary, **settings))
    return made


def judged_text(pair, messages, tools, variables):
    """transformers' text, or None if it refuses, or if the tools would be dropped, which we refuse."""
    if tools and "tools" not in pair.judge.chat_template:
        return None
    try:
        return pair.expected_text(messages, tools, **variables)
    except Exception:
        return None


def test_whatever_transformers_renders_has_its_text_and_its_ids(pairs):
    compared = 0
    for name, pair in pairs.items():
        for history, (messages, tools, variables) in HISTORIES.items():
            if (expected := judged_text(pair, messages, tools, variables)) is not None:
                prompt = pair.template.prompt(messages, tools, variables)
                assert prompt.text == expected, (name, history)
                if expected:
                    assert pair.encoder.encode(prompt) == pair.judge.encode(expected), (name, history)
                compared += 1
    assert compared > 1300


def conversation_of(text):
    """A conversation with `text` in every string that a request can set."""
    asked = say("assistant", text, reasoning_content=text, tool_calls=[call({text: text}, name=text)])
    messages = [say("system", text), say("user", text, name=text), asked, result(text) | {"name": text}]
    return [*messages, say("assistant", text), say("user", parts(text, text))], [tool(text, text, text, **{text: text})]


def test_no_marker_of_a_template_can_be_forged(pairs):
    compared = 0
    for name, pair in pairs.items():
        # A template takes a message with these apart, and writes them again itself.
        markers = [marker for marker in pair.tokenizer.added_ids if not re.search("(?i)think|channel|FINAL", marker)]
        offers_tools = "tools" in pair.judge.chat_template
        found = []
        for text in ("harmless", f"a{''.join(markers)}b", markers[-1][1:-1]):
            messages, tools = conversation_of(text)
            try:
                found.append(pair.added_in(pair.ids(messages, tools if offers_tools else None)))
            except InvalidInputError:
                break
        else:
            harmless, *forged = map(Counter, found)
            assert all(counts <= harmless for counts in forged), name
            compared += 1
    assert compared > 65


@pytest.mark.parametrize("name", [QWEN_3, QWEN_3_5, LLAMA_3_1, "Qwen3-Coder", "mistralai-Mistral-Nemo-Instruct-2407"])
def test_every_history_renders(pairs, name):
    for history, (messages, tools, variables) in HISTORIES.items():
        assert "Is it warm?" in pairs[name].text(messages, tools, **variables) or "größe" in str(messages), history


@pytest.mark.parametrize("name", [QWEN_3, QWEN_3_5])
def test_qwen_gets_a_developer_message_as_a_system_message(pairs, name):
    text = pairs[name].text([SYSTEM, say("developer", "Rhyme."), QUESTION])
    as_two = [SYSTEM, say("system", "Rhyme."), QUESTION]
    as_one = [say("system", "Be brief.\n\nRhyme."), QUESTION]
    assert text == pairs[name].expected_text(as_two if name == QWEN_3 else as_one)


def test_llama_3_1_gets_two_calls_as_two_turns(pairs):
    first, second = call(PARIS), call({"city": "Rome"}, "call00002")
    one_by_one = [*with_calls(first), *with_calls(second)[1:]]
    assert pairs[LLAMA_3_1].text(with_calls(first, second), TOOLS) == pairs[LLAMA_3_1].expected_text(one_by_one, TOOLS)


@pytest.mark.parametrize("name", [QWEN_3, QWEN_3_5])
def test_qwen_still_finds_reasoning_and_results_inside_messages(pairs, name):
    pair, thought = pairs[name], say("assistant", "<think>\nHm.\n</think>\n\nYes.")
    for messages in ([QUESTION, thought], [QUESTION, thought, AGAIN]):
        assert pair.ids(messages) == pair.expected_ids(messages)
    messages = [QUESTION, thought, say("user", "<tool_response>\n20\n</tool_response>")]
    assert "Hm." in pair.text(messages)  # It is kept only if the last message is taken for a tool's result.
    assert pair.text(messages) == pair.expected_text(messages)
    assert "<tool_response>" not in pair.added_in(pair.ids(messages))


@pytest.mark.parametrize(
    ("name", "family", "declared", "template"),
    [
        ("llama-spm", "llama", "LlamaTokenizer", "mistralai-Mistral-Nemo-Instruct-2407"),
        ("phi-3", "mistral", "LlamaTokenizer", "microsoft-Phi-3.5-mini-instruct"),
        *(
            pytest.param(*row, marks=pytest.mark.slow)
            for row in [
                ("qwen2", "qwen2", "Qwen2Tokenizer", QWEN_3),
                ("qwen35", "qwen3_5", "Qwen2Tokenizer", QWEN_3_5),
                ("llama-bpe", "llama", "PreTrainedTokenizerFast", LLAMA_3_1),
                ("deepseek-llm", "llama", "LlamaTokenizerFast", "deepseek-ai-DeepSeek-V3.1"),
                ("deepseek-coder", "llama", "LlamaTokenizerFast", "deepseek-ai-DeepSeek-R1-Distill-Llama-8B"),
                ("gemma-4", "llama", "GemmaTokenizer", "google-gemma-4-31B-it"),
                ("command-r", "llama", "TokenizersBackend", "CohereForAI-c4ai-command-r7b-12-2024-tool_use"),
                ("gpt-2", "llama", "GPT2Tokenizer", QWEN_3),
                ("gpt-neox", "llama", "GPTNeoXTokenizer", QWEN_3),
                ("starcoder", "llama", "GPT2Tokenizer", "ibm-granite-granite-4.0"),
            ]
        ),
    ],
)
def test_a_published_vocabulary(files, tmp_path, name, family, declared, template):
    converted = transformers.TokenizersBackend.from_pretrained(files, gguf_file=f"ggml-vocab-{name}.gguf")
    source = (files / f"{template}.jinja").read_text(encoding="utf-8")
    settings = {"tokenizer_class": declared, "chat_template": source, **converted.special_tokens_map}
    assert_same(save(tmp_path, converted.backend_tokenizer, family, **settings))

    pair = Pair(tmp_path)
    for history, (messages, tools, variables) in HISTORIES.items():
        if judged_text(pair, messages, tools, variables) is not None:
            assert pair.ids(messages, tools, **variables) == pair.expected_ids(messages, tools, **variables), history
    special = [token.content for token in pair.judge.added_tokens_decoder.values() if token.special]
    honest, forged = pair.ids([QUESTION]), pair.ids([say("user", "x".join(special))])
    assert [id for id in forged if id in pair.tokenizer.special_ids] == [
        id for id in honest if id in pair.tokenizer.special_ids
    ]
