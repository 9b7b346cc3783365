"""Each family's way of writing calls and reasoning, forced from a random model."""

import json
from typing import Literal

import numpy as np
import pydantic
import pytest

from tests.support.replies import SIGNS, choices, open_service, template_with, tool, xml
from tests.support.tiny_chat_model import EOS, VOCAB, make_tokenizer, save_model
from tokenplane_engine.decoding.grammar import Grammars
from tokenplane_engine.frontends.openai.chat import ChatJob
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.logprobs import TokenEntry, chat_logprobs, completion_logprobs
from tokenplane_engine.frontends.openai.schema import ChatBody, read_body
from tokenplane_engine.llm import Internals
from tokenplane_engine.models.loading import open_tokenizer

G = '{"name": "g", "arguments": {}}'


class Place(pydantic.BaseModel, extra="forbid", strict=True):
    floor: int = pydantic.Field(ge=-3, le=12)


class Order(pydantic.BaseModel, extra="forbid", strict=True):
    size: Literal["7", 'x"l']
    code: str = pydantic.Field(pattern="^[0-9]{2}$")
    place: Place
    note: str = pydantic.Field(min_length=2, max_length=5)
    sign: str | None = pydantic.Field(max_length=3)
    gift: bool = False


TOOLS = [tool("order", Order.model_json_schema()), tool("order_again", None)]
PLAIN = {"special": ["<s>", "</s>"], "added": []}


def open_family(folder, signs, markers=None):
    return open_service(folder, template_with(signs), make_tokenizer(**markers or {}))


@pytest.mark.parametrize(("family", "markers"), [*((family, None) for family in SIGNS), ("xml", PLAIN)])
def test_a_required_call_keeps_to_its_schema(tmp_path, family, markers):
    with open_family(tmp_path, SIGNS[family].replace("</think>", "").replace("[THINK]", ""), markers) as service:
        made = choices(service, tools=TOOLS[:1], tool_choice="required", n=3, parallel_tool_calls=False)
    for choice in made:
        (call,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
        Order.model_validate_json(call["function"]["arguments"])


class Allowed:
    """The replies that a request's grammar lets through, found with no model."""

    def __init__(self, llm, **body):
        body = read_body(ChatBody, {"model": "m", "messages": [{"role": "user", "content": "?"}], **body})
        params = ChatJob(body, Internals.of(llm).tokenizer, Internals.of(llm).chat_template).params
        self._constraint = Grammars(Internals.of(llm).tokenizer, VOCAB, {EOS}).constraint(params)
        self._tokenizer = Internals.of(llm).tokenizer

    def __contains__(self, reply):
        ids = [*self._tokenizer.encode(reply, add_special_tokens=False), EOS]
        for at, token in enumerate(ids):
            self._constraint.mask(logits := np.zeros(VOCAB), ids[:at])
            if logits[token]:
                return False
        return True


A = '{"name": "f", "arguments": {"text": "a<b"}}'
CALLS = {
    "hermes": (f"<tool_call>\n{A}\n</tool_call>", f"<tool_call>\n{A}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>"),
    "xml": (xml("f", text="a<b\n"), xml("f", text="") + "\n" + xml("g")),
    "nemotron-2": (f"<TOOLCALL>[{A}]</TOOLCALL>", f"<TOOLCALL>[{A}, {G}]</TOOLCALL>"),
    "apriel": (f"<tool_calls>[{A}]</tool_calls>", f"<tool_calls>[{A}, {G}]</tool_calls>"),
    "mistral": (f"[TOOL_CALLS][{A}]", f"[TOOL_CALLS] [{A}, {G}]"),
    "mistral-3": ('[TOOL_CALLS]f[ARGS]{"text": "a"}', '[TOOL_CALLS]f[ARGS]{"text": "a"}[TOOL_CALLS]g[ARGS]{}'),
    "llama": (A.replace("arguments", "parameters"), None),
}
"""One call and two, as the family's templates write them. Llama 3's take only one."""


@pytest.mark.parametrize("markers", [None, PLAIN], ids=["tokens", "text"])
@pytest.mark.parametrize("family", SIGNS)
def test_strict_tools_bind_calls_and_leave_text_free(tmp_path, family, markers):
    (one, two), lead = CALLS[family], "" if family == "llama" else "So <b>: "
    bad = one.replace("text", "txet")
    thought = "<think>a < b</think>\n\n" if "</think>" in SIGNS[family] else ""
    if family == "mistral-3":
        thought = "[THINK]a < b[/THINK]"
    parameters = {"properties": {"text": {"type": "string"}}, "required": ["text"], "additionalProperties": False}
    tools = [tool("f", parameters), tool("g", None)]
    answer = {
        "type": "object",
        "properties": {"name": {"type": "string"}},
        "required": ["name"],
        "additionalProperties": False,
    }
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": answer}}
    cases = [
        ({}, ["Hi {x}", one, two, thought + lead + one, thought + "Hi"], [bad, thought + lead + bad]),
        ({"parallel_tool_calls": False}, [one], [two]),
        ({"tool_choice": "required"}, [one, two, thought + one], ["Hi", bad, thought + "Hi"]),
        ({"response_format": form}, [one, thought + '{"name": "f"}', '{"name": "x"}'], ["Hi", bad]),
    ]
    if thought:  # A call may end the reasoning, and is enforced there too.
        unclosed = thought.split("</think>")[0].split("[/THINK]")[0]
        cases.append(({}, [unclosed + one], [unclosed + bad]))
    with open_family(tmp_path, SIGNS[family], markers) as service:
        for request, good, wrong in cases:
            allowed = Allowed(service.llm, tools=tools, **request)
            assert [reply for reply in good + wrong if reply and reply in allowed] == [*filter(None, good)]


@pytest.mark.parametrize(
    ("schema", "good", "wrong"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, [r'"C:\temp\new"', "Oslo", "null"], []),
        ({"type": "string", "minLength": 2, "maxLength": 3}, ["ab", "a\nb", '""'], ["a", "abcd"]),
        ({"$ref": "#/$defs/Unit"}, ["C", "null"], ['"C"', "K"]),
    ],
)
def test_an_enforced_string_between_tags_needs_no_quotes(tmp_path, schema, good, wrong):
    inner = {"properties": {"p": schema}, "required": ["p"]}
    parameters = {"$ref": "#/$defs/Inner", "$defs": {"Inner": inner, "Unit": {"enum": ["C", None]}}}
    with open_family(tmp_path, SIGNS["xml"]) as service:
        allowed = Allowed(service.llm, tools=[tool("f", parameters)], tool_choice="required")
        assert [text for text in good + wrong if xml("f", p=text) in allowed] == good
        assert xml("f") not in allowed


@pytest.mark.parametrize(
    "unenforceable",
    [
        {"type": "object", "propertyNames": {"maxLength": 3}, "additionalProperties": False},
        {"type": "string", "format": "path", "maxLength": 3},
        {"type": "string", "pattern": "^(?!a)", "maxLength": 3},
    ],
    ids=["propertyNames", "path", "look-around"],
)
def test_only_a_strict_response_format_is_refused_for_what_cannot_be_enforced(tmp_path, unenforceable):
    schema = {"type": "object", "properties": {"p": unenforceable}, "required": ["p"], "additionalProperties": False}
    form = {"name": "x", "schema": schema}
    with open_family(tmp_path, "") as service:
        (choice,) = choices(service, response_format={"type": "json_schema", "json_schema": form})
        assert list(json.loads(choice["message"]["content"])) == ["p"]
        with pytest.raises(ApiError, match=r"propertyNames|path|look-around"):
            choices(service, response_format={"type": "json_schema", "json_schema": form | {"strict": True}})


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(tmp_path):
    parameters = {"properties": {"all": {"type": "array", "uniqueItems": True, "maxItems": 0}}, "required": ["all"]}
    parameters["additionalProperties"] = False
    request = {"tool_choice": {"type": "function", "function": {"name": "f"}}}
    with open_family(tmp_path, "[TOOL_CALLS]") as service:
        (choice,) = choices(service, tools=[tool("f", parameters, strict=False)], **request)
        assert choice["message"]["tool_calls"][0]["function"]["arguments"] == '{"all": []}'
        with pytest.raises(ApiError, match="uniqueItems"):
            choices(service, tools=[tool("f", parameters)], **request)


def test_mistral_gets_ids_of_nine_characters_in_both_directions(tmp_path):
    checks = (
        "[TOOL_CALLS] #}{% if messages[1] and not (messages[0].tool_calls[0].id == messages[1].tool_call_id and "
        "messages[1].tool_call_id | length == 9) %}{{ raise_exception('bad id') }}{% endif %}{#"
    )
    past = {"role": "assistant", "tool_calls": [{"id": "call_1", "function": {"name": "order", "arguments": ""}}]}
    messages = [past, {"role": "tool", "tool_call_id": "call_1", "content": ""}]
    with open_family(tmp_path, checks) as service:
        (choice,) = choices(service, messages=messages, tools=TOOLS[1:], tool_choice="required")
    id = choice["message"]["tool_calls"][0]["id"]
    assert (len(id), id.isalnum()) == (9, True)


def test_a_model_that_cannot_do_what_is_asked_says_so(tmp_path):
    with open_family(tmp_path, "") as service:
        with pytest.raises(ApiError, match="no tool calls in a known format"):
            choices(service, tools=TOOLS)
        with pytest.raises(ApiError, match="no switch for reasoning_effort"):
            choices(service, reasoning_effort="high")
        assert choices(service, tools=TOOLS, tool_choice="none", reasoning_effort="none", max_tokens=1)


def test_an_impossible_token_has_a_log_probability_that_json_can_carry(tmp_path):
    tokenizer, entry = open_tokenizer(save_model(tmp_path)), {65: float("-inf"), 66: -1.0}
    entries = [TokenEntry(65, entry, b"b", 0)]
    chat, text = chat_logprobs(tokenizer, entries, 2), completion_logprobs(tokenizer, entries)
    assert chat["content"][0]["logprob"] == text["token_logprobs"][0] == -9999
    json.dumps([chat, text], allow_nan=False)
