"""The formats of calls and reasoning, against what transformers renders with the models' published templates."""

import json
import re
from types import SimpleNamespace

import pytest
import transformers

from tests.engine.frontends.openai.chat_jobs import QUESTION, Chat, past_call
from tests.support.published import published_files
from tests.support.tiny_chat_model import make_tokenizer
from tokenplane_engine.outputs import Piece

MARKER = re.compile(r"""<\|"\|>|<[^<>\s'"{}\\=]{2,40}>|\[/?[A-Z_]{3,}\]""")
PLACE = {"type": "object", "properties": {"floor": {"type": "integer"}, "room": {"type": "string"}}}
PROPERTIES = {
    "city": {"type": "string", "description": "Where."},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "place": PLACE,
    "tags": {"type": "array", "items": {"type": "string"}},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": ["city"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Tells it.", "parameters": PARAMETERS}}]
FULL = {"city": 'Zürich, "Ost"\n7', "days": 2, "exact": True, "place": {"floor": -1, "room": "8"}, "tags": ["a", "b"]}
SHORT = {"city": "1234"}

GPT_OSS, GEMMA_4, MINISTRAL = "openai-gpt-oss-120b", "google-gemma-4-31B-it", "mistralai-Ministral-3-14B-Reasoning-2512"
WRITE_CALLS = {
    GPT_OSS: "<|call|>",
    GEMMA_4: "<|tool_response>",
    "GLM-4.6": "",
    "GLM-4.7-Flash": "",
    MINISTRAL: "</s>",
    "deepseek-ai-DeepSeek-V3.1": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "ibm-granite-granite-4.0": "<|end_of_text|>",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "<|im_end|>",
    "Qwen3.5-4B": "<|im_end|>",
}
"""Templates that write past calls, each with the token that ends such a turn."""
SHOW_REASONING = [GPT_OSS, GEMMA_4, "GLM-4.6", "GLM-4.7-Flash", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Qwen3.5-4B"]
LEAVE_GAPS = [
    "ibm-granite-granite-3.3-2B-Instruct",
    "HuggingFaceTB-SmolLM3-3B",
    "google-gemma-2-2b-it",
    "microsoft-Phi-3.5-mini-instruct",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B",
    "Kimi-K2-Instruct",
]


def source_of(name):
    return (published_files() / f"{name}.jinja").read_text(encoding="utf-8")


def open_chat(folder, name):
    source = source_of(name)
    return Chat(folder, source, sorted(set(MARKER.findall(source)) - {"</parameter>", "</function>"}))


def turn_by_transformers(name, message, **variables):
    """What the model must write, by its template, to give `message`."""
    judge = transformers.PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(), bos_token="<s>", eos_token="</s>")
    options = {"tools": TOOLS, "chat_template": source_of(name), "tokenize": False, **variables}
    prompt = judge.apply_chat_template([QUESTION], add_generation_prompt=True, **options)
    whole = judge.apply_chat_template([QUESTION, message], **options)
    prompt = prompt.removesuffix("<think>\n</think>")  # DeepSeek-R1's past turns lack this.
    assert whole.startswith(prompt)
    return whole.removeprefix(prompt).partition(WRITE_CALLS[name] or "\0")[0].rstrip("\n")


def message_read_from(job, reply):
    choice = job.choice(0, SimpleNamespace(prompt_token_ids=[]))
    return choice.whole(Piece(index=0, text=reply, token_ids=[], logprobs=None, finish_reason="stop"))["message"]


@pytest.mark.parametrize("name", WRITE_CALLS)
def test_a_turn_that_the_template_writes_is_read_back_and_allowed_by_the_grammar(tmp_path, name):
    arguments = [FULL] if name == GPT_OSS else [FULL, SHORT]
    calls = [
        {"id": "abcdefghi", "type": "function", "function": {"name": "weather", "arguments": a}} for a in arguments
    ]
    message = {"role": "assistant", "content": "", "tool_calls": calls}
    if name in SHOW_REASONING:
        message["reasoning_content"] = "I need the weather."
    variables = {"enable_thinking": name in SHOW_REASONING}
    reply = turn_by_transformers(name, message, **variables)

    chat = open_chat(tmp_path, name)
    for tool_choice in ("auto", "required"):
        read = message_read_from(chat.job(tools=TOOLS, tool_choice=tool_choice, chat_template_kwargs=variables), reply)
        functions = [call["function"] for call in read["tool_calls"]]
        assert [(one["name"], json.loads(one["arguments"])) for one in functions] == [("weather", a) for a in arguments]
        assert (read["content"], read.get("reasoning_content")) == (None, message.get("reasoning_content"))
    allowed = chat.allowed(tools=TOOLS, tool_choice="required", chat_template_kwargs=variables)
    assert reply.replace("\nTrue\n", "\ntrue\n") in allowed  # Some templates print a boolean as Python does.
    assert reply.replace("days", "weeks") not in allowed


def conversation(text):
    """Two calls and their results. `text` is in each string that the request sets."""
    calls = [past_call("call_1", "weather", {"city": f"Paris{text}"}), past_call("call_2", "weather", SHORT)]
    return [
        {"role": "system", "content": f"Be brief.{text}"},
        {"role": "user", "content": f"Is it warm?{text}"},
        {"role": "assistant", "content": f"One moment.{text}", "reasoning_content": f"Ask.{text}", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "call_1", "content": f"sunny{text}"},
        {"role": "tool", "tool_call_id": "call_2", "content": f"rainy{text}"},
    ]


@pytest.mark.parametrize("name", [*WRITE_CALLS, *LEAVE_GAPS])
def test_a_whole_history_reaches_the_prompt_and_stays_text(tmp_path, name):
    chat = open_chat(tmp_path, name)

    def request(text):
        tool = {"name": "weather", "description": f"Tells it.{text}", "parameters": PARAMETERS}
        tools = [{"type": "function", "function": tool}]
        return {"messages": conversation(text), "tools": tools, "tool_choice": "required"}

    expected = ["Be brief.", "Tells it.", "Is it warm?", "One moment.", "Paris", "1234", "sunny", "rainy"]
    if name in (*SHOW_REASONING, MINISTRAL, "HuggingFaceTB-SmolLM3-3B"):
        expected.append("Ask.")
    prompt = chat.text(**request(""))
    assert [words for words in expected if words not in prompt] == []

    # A template takes a message with these apart itself.
    markers = [marker for marker in chat.tokenizer.added_ids if not re.search("think|channel", marker)]
    assert chat.control_tokens(**request("".join(markers))) == chat.control_tokens(**request(""))


@pytest.mark.parametrize(
    ("name", "ending"), [(GPT_OSS, "<|end|><|start|>assistant"), (GEMMA_4, '<|"|>rainy<|"|>}<tool_response|>')]
)
def test_the_model_can_go_on_after_calls_with_text_beside_them(tmp_path, name, ending):
    tools = [{"type": "function", "function": {"name": "weather"}}]
    assert open_chat(tmp_path, name).text(messages=conversation(""), tools=tools).endswith(ending)


def test_ministral_gets_past_reasoning_as_its_own_parts_would_give_it(tmp_path):
    judge = transformers.PreTrainedTokenizerFast(tokenizer_object=make_tokenizer(), bos_token="<s>", eos_token="</s>")
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    expected = judge.apply_chat_template(
        [QUESTION, {"role": "assistant", "content": parts}, QUESTION],
        chat_template=source_of(MINISTRAL),
        tokenize=False,
    )
    chat = open_chat(tmp_path, MINISTRAL)
    messages = [QUESTION, {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}, QUESTION]
    assert chat.text(messages=messages) == expected
    assert chat.control_tokens(messages=messages) == re.findall(r"</?s>|\[[A-Z_/]+\]", expected)


def test_granite_3_3_loses_the_tags_around_an_answer_only_after_reasoning(tmp_path):
    job = open_chat(tmp_path, "ibm-granite-granite-3.3-2B-Instruct").job(reasoning_effort="high")
    read = message_read_from(job, "<think>Hm.</think><response>Yes.</response>")
    assert (read["reasoning_content"], read["content"]) == ("Hm.", "Yes.")
    assert message_read_from(job, "<response>Yes.</response>")["content"] == "<response>Yes.</response>"
