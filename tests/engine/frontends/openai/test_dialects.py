"""Each family's way of writing calls and reasoning, forced from a random model."""

import json
from typing import Literal

import pydantic
import pytest

from tests.engine.frontends.openai.chat_jobs import allowed_by
from tests.support.replies import SIGNS, choices, open_service, template_with, tokenizer_of, tool, written_calls, xml
from tests.support.tiny_chat_model import make_tokenizer, save_model
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.logprobs import TokenEntry, chat_logprobs, completion_logprobs
from tokenplane_engine.models.loading import open_tokenizer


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


def open_family(folder, signs, markers=None, family=None):
    return open_service(folder, template_with(signs), make_tokenizer(**markers) if markers else tokenizer_of(family))


@pytest.mark.parametrize(("family", "markers"), [*((family, None) for family in SIGNS), ("xml", PLAIN), ("glm", PLAIN)])
def test_a_required_call_keeps_to_its_schema(tmp_path, family, markers):
    with open_family(
        tmp_path, SIGNS[family].replace("</think>", "").replace("[THINK]", ""), markers, family
    ) as service:
        made = choices(service, tools=TOOLS[:1], tool_choice="required", n=3, parallel_tool_calls=False)
    for choice in made:
        (call,) = choice["message"]["tool_calls"]
        assert (choice["finish_reason"], choice["message"]["content"]) == ("tool_calls", None)
        Order.model_validate_json(call["function"]["arguments"])


@pytest.mark.parametrize("markers", [None, PLAIN], ids=["tokens", "text"])
@pytest.mark.parametrize("family", SIGNS)
def test_strict_tools_bind_calls_and_leave_text_free(tmp_path, family, markers):
    one = written_calls(family, ("f", {"text": "a<b\n"}))
    two = None if family == "llama" else written_calls(family, ("f", {"text": ""}), ("g", {}))
    lead = "" if family in ("llama", "glm-4") else "So <b>: "  # These have no marker to tell a call from text.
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
    with open_family(tmp_path, SIGNS[family], markers, family) as service:
        for request, good, wrong in cases:
            allowed = allowed_by(service.llm, tools=tools, **request)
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
        allowed = allowed_by(service.llm, tools=[tool("f", parameters)], tool_choice="required")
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


@pytest.mark.parametrize("family", ["glm", "gemma", "olmo"])
def test_optional_arguments_may_be_left_out_in_any_combination(tmp_path, family):
    properties = {"a": {"enum": ["", "x"]}, "b": {"type": "integer"}, "c": {"type": "string", "maxLength": 2}}
    good = [
        {},
        {"a": ""},
        {"b": 1},
        {"c": ""},
        {"a": "x", "c": "yz"},
        {"b": -2, "c": "\n"},
        {"a": "", "b": 1, "c": "y"},
    ]
    wrong = [{"a": "y"}, {"b": 1.5}, {"c": "xyz"}, {"d": 1}]
    with open_family(tmp_path, SIGNS[family], family=family) as service:
        allowed = allowed_by(service.llm, tools=[tool("f", {"properties": properties})], tool_choice="required")
        assert [given for given in good + wrong if written_calls(family, ("f", given)) in allowed] == good


@pytest.mark.parametrize("signs", ["", "<invoke name=", "</think>"])
@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "order"}}])
def test_a_call_can_be_forced_in_a_template_with_no_known_format(tmp_path, signs, choice):
    end_of_reasoning = {str(make_tokenizer().token_to_id("</think>")): 5}
    with open_family(tmp_path, signs) as service:
        made = choices(service, tools=TOOLS[:1], tool_choice=choice, n=3, logit_bias=end_of_reasoning)
    for one in made:
        (call,) = one["message"]["tool_calls"]
        assert (one["finish_reason"], one["message"]["content"], call["function"]["name"]) == (
            "tool_calls",
            None,
            "order",
        )
        Order.model_validate_json(call["function"]["arguments"])


def test_definitions_that_every_parameter_repeats_are_refused_before_they_fill_memory(tmp_path):
    properties = {f"p{n}": {"type": "array", "items": {"$ref": "#/$defs/Large", "title": str(n)}} for n in range(100)}
    parameters = {"properties": properties, "$defs": {"Large": {"type": "integer", "description": "x" * 100_000}}}
    with open_family(tmp_path, SIGNS["gemma"]) as service, pytest.raises(ApiError, match="too large to enforce"):
        choices(service, tools=[tool("f", parameters)], tool_choice="required")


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
    chat, text = chat_logprobs(tokenizer, entries, 2), completion_logprobs(tokenizer, entries, 2, as_ids=False)
    assert chat["content"][0]["logprob"] == text["token_logprobs"][0] == -9999
    json.dumps([chat, text], allow_nan=False)
