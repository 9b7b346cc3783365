"""Each family's way of writing calls and reasoning: read from scripted replies, and forced from a random model."""

import json
from typing import Literal

import numpy as np
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.server.folders import EOS, VOCAB, make_tokenizer, save_model
from tokenplane_engine import Piece
from tokenplane_engine.api.chat import ChatJob
from tokenplane_engine.api.dialect import Dialect
from tokenplane_engine.api.errors import ApiError
from tokenplane_engine.api.logprobs import chat_logprobs, completion_logprobs
from tokenplane_engine.api.reply import ReplyReader
from tokenplane_engine.api.schema import ChatBody, read_body
from tokenplane_engine.api.service import Service, ServiceConfig
from tokenplane_engine.decoding.grammar import Grammars
from tokenplane_engine.llm import Internals
from tokenplane_engine.text.tokenizer import Tokenizer

SIGNS = {
    "hermes": "<tool_call> </think>",
    "xml": "<tool_call> <function= <parameter= </think>",
    "nemotron-2": "<TOOLCALL> </think>",
    "mistral": "[TOOL_CALLS]",
    "mistral-3": "[TOOL_CALLS] [ARGS] [THINK]",
    "llama": '<|start_header_id|> "parameters"',
}
"""What each family's templates have in them."""
PROPERTIES = {
    "text": {"type": "string", "description": "Free"},
    "count": {"type": "integer"},
    "maybe": {"anyOf": [{"$ref": "#/$defs/Text"}, {"type": "null"}]},
    "flag": {"type": "boolean"},
    "kind": {"enum": ["1", "true"]},
}
SCHEMAS = {"f": {"properties": PROPERTIES, "$defs": {"Text": {"type": "string"}}}, "g": {}}
F, G = '{"name": "f", "arguments": {"text": "</tool_call>é"}}', '{"name": "g", "arguments": {}}'
BOTH = [("f", {"text": "</tool_call>é"}), ("g", {})]


def xml(name, **values):
    inner = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{inner}</function>\n</tool_call>"


REPLIES = [
    ("hermes", " a < b <thin <tool_cal ", "", None, []),
    ("hermes", "\n<think>\n a </b> \n</think>\n\nx <think> ", "a </b>", "x <think> ", []),
    ("hermes", "<think>cut short </thi", "cut short </thi", "", []),
    ("hermes", f"<think><tool_call>{G}</tool_call></think>", f"<tool_call>{G}</tool_call>", "", []),
    ("hermes", f"Well \n<tool_call>\n{F}\n</tool_call>\n<tool_call>{G}</tool_call>\n", "", "Well", BOTH),
    ("hermes", f"<tool_call>{G}</tool_call> Done.", "", " Done.", BOTH[1:]),
    ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"count\\": 1}"}', "", "", [("f", {"count": 1})]),
    ("hermes", 'x <tool_call>{"name": "f", "argu', "", None, []),
    ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>', "", None, []),
    ("hermes", '<tool_call>{"name": "f", "arguments": {"count": 1e999}}</tool_call>', "", None, []),
    ("hermes", "<tool_call>" + "[" * 3000, "", None, []),
    ("xml", f"<think>a</think>\n{xml('f', text='</tool_call>é')}\n{xml('g')}", "a", "", BOTH),
    ("xml", xml("f", text=" 7\n", count=7), "", "", [("f", {"text": " 7\n", "count": 7})]),
    ("xml", xml("f", maybe=7, flag=True, kind=1), "", "", [("f", {"maybe": "7", "flag": True, "kind": "1"})]),
    ("xml", xml("f", maybe=None, other='[1, "a"]'), "", "", [("f", {"maybe": None, "other": [1, "a"]})]),
    ("xml", xml("f", text="a</parameter>b"), "", "", [("f", {"text": "a</parameter>b"})]),
    ("xml", xml("f", text="cut short")[:-30], "", None, []),
    ("nemotron-2", f"<TOOLCALL>[{F}, {G}]</TOOLCALL>", "", "", BOTH),
    ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", "", BOTH),
    ("mistral", "[TOOL_CALLS][]", "", None, []),
    ("mistral-3", '[THINK]a[/THINK]b[TOOL_CALLS]f[ARGS]{"text": "</tool_call>é"}[TOOL_CALLS]g[ARGS]{}', "a", "b", BOTH),
    ("mistral-3", "[TOOL_CALLS]g[CALL_ID]abc123def[ARGS]{}", "", "", BOTH[1:]),
    ("llama", f" {F}; {G}".replace("arguments", "parameters"), "", "", BOTH),
    ("llama", ' {"name": "f", "age": 3} ', "", None, []),
    ("llama", f"Like this: {G}", "", None, []),
]  # fmt: skip
"""The family, the reply, and its reasoning, content (None: all of it) and calls."""


def read(family, pieces):
    dialect = Dialect.of(SIGNS[family])
    reader = ReplyReader(dialect.thinking, dialect.calls, SCHEMAS, is_thinking=False)
    parts = [reader.push(piece, final=index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    reasoning, content, calls = zip(*parts, strict=True)
    return "".join(reasoning), "".join(content), [call for some in calls for call in some]


@pytest.mark.parametrize(("family", "reply", "reasoning", "content", "calls"), REPLIES, ids=range(len(REPLIES)))
def test_a_reply_is_read_the_same_however_it_is_cut(family, reply, reasoning, content, calls):
    cuts = [[reply], [*reply], [*reply, ""], *([reply[:at], reply[at:]] for at in range(min(len(reply), 200)))]
    for pieces in cuts:
        assert read(family, pieces) == (reasoning, reply if content is None else content, calls)


WORDS = [*"<[{ \nx", "<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[THINK]", "[/THINK]", G]


@settings(max_examples=150)
@given(st.sampled_from(list(SIGNS)), st.lists(st.sampled_from(WORDS), min_size=1, max_size=8))
def test_so_is_any_jumble_of_markers(family, words):
    reply = "".join(words)
    assert read(family, [reply]) == read(family, words) == read(family, [*reply])


def test_text_is_passed_on_as_soon_as_it_can_be_no_marker():
    dialect = Dialect.of(SIGNS["hermes"])
    reader = ReplyReader(dialect.thinking, dialect.calls, SCHEMAS, is_thinking=True)
    parts = [reader.push(piece, final=False)[:2] for piece in ("a <", "b</think>", "c <to", "p")]
    assert parts == [("a", ""), (" <b", ""), ("", "c"), ("", " <top")]


class Place(pydantic.BaseModel, extra="forbid", strict=True):
    floor: int = pydantic.Field(ge=-3, le=12)


class Order(pydantic.BaseModel, extra="forbid", strict=True):
    size: Literal["7", 'x"l']
    code: str = pydantic.Field(pattern="^[0-9]{2}$")
    place: Place
    gift: bool = False


def tool(name, parameters, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


TOOLS = [tool("order", Order.model_json_schema()), tool("order_again", None)]
PLAIN = {"special": ["<s>", "</s>"], "added": []}


def open_service(folder, signs, markers=None):
    template = "{% for m in messages %}{{ m | tojson }}{% endfor %}{% if tools %}T{% endif %}{# " + signs + " #}"
    save_model(folder, template, make_tokenizer(**markers or {}))
    return Service(ServiceConfig(model=str(folder), name="m", settings={"backend": "cpu", "threads": 1}))


def choices(service, **body):
    usual = {"model": "m", "messages": [{"role": "user", "content": "?"}], "seed": 1, "temperature": 2}
    return service.submit("/v1/chat/completions", usual | body).result()["choices"]


@pytest.mark.parametrize(("family", "markers"), [*((family, None) for family in SIGNS), ("xml", PLAIN)])
def test_a_required_call_keeps_to_its_schema(tmp_path, family, markers):
    with open_service(tmp_path, SIGNS[family].replace("</think>", "").replace("[THINK]", ""), markers) as service:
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
    thought = {"mistral": "", "llama": "", "mistral-3": "[THINK]a < b[/THINK]"}.get(family, "<think>a < b</think>\n\n")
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
    with open_service(tmp_path, SIGNS[family], markers) as service:
        for request, good, wrong in cases:
            allowed = Allowed(service.llm, tools=tools, **request)
            assert [reply for reply in good + wrong if reply and reply in allowed] == [*filter(None, good)]


def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(tmp_path):
    parameters = {"properties": {"all": {"type": "array", "uniqueItems": True, "maxItems": 0}}, "required": ["all"]}
    parameters["additionalProperties"] = False
    request = {"tool_choice": {"type": "function", "function": {"name": "f"}}}
    with open_service(tmp_path, "[TOOL_CALLS]") as service:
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
    with open_service(tmp_path, checks) as service:
        (choice,) = choices(service, messages=messages, tools=TOOLS[1:], tool_choice="required")
    id = choice["message"]["tool_calls"][0]["id"]
    assert (len(id), id.isalnum()) == (9, True)


def test_a_model_that_cannot_do_what_is_asked_says_so(tmp_path):
    with open_service(tmp_path, "") as service:
        with pytest.raises(ApiError, match="no tool calls in a known format"):
            choices(service, tools=TOOLS)
        with pytest.raises(ApiError, match="no switch for reasoning_effort"):
            choices(service, reasoning_effort="high")
        assert choices(service, tools=TOOLS, tool_choice="none", reasoning_effort="none", max_tokens=1)


def test_an_impossible_token_has_a_log_probability_that_json_can_carry(tmp_path):
    tokenizer, entry = Tokenizer(save_model(tmp_path)), {65: float("-inf"), 66: -1.0}
    piece = Piece(index=0, text="", token_ids=[65], logprobs=[entry], finish_reason=None)
    chat, text = chat_logprobs(tokenizer, piece, 2), completion_logprobs(tokenizer, [(65, entry)], [0])
    assert chat["content"][0]["logprob"] == text["token_logprobs"][0] == -9999
    json.dumps([chat, text], allow_nan=False)
