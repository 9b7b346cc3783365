"""The values of a call in XML: their types, and where they end."""

import json

import pytest

from tests.engine.frontends.openai.readers import read
from tests.support.replies import xml

PATH = r'"C:\temp\new"'
STRINGS = [
    {"type": "string"},
    {"type": "string", "minLength": 1},
    {"type": "string", "pattern": "."},
    {"type": "string", "format": "path", "nullable": True},
    {"type": "STRING"},
    {"type": ["string", "null"]},
    {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
    {"oneOf": [{"$ref": "#/$defs/a~1b"}, {"type": "boolean"}]},
    {"allOf": [{"$ref": "#/$defs/Text"}]},
    {"maxLength": 99},
    {"enum": [PATH, "7", "none"]},
]


@pytest.mark.parametrize("schema", STRINGS, ids=json.dumps)
def test_a_string_parameter_is_the_text_as_written(schema):
    for text in (PATH, "7", "none", " [1]\n", '{"a": 1}', "", "1" * 40, PATH * 9):
        assert read("xml", xml("f", p=text), properties={"p": schema})[2] == [("f", {"p": text})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({}, PATH, PATH),
        ({}, "{a: 1}", "{a: 1}"),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"enum": ["None", None]}, "None", "None"),
        ({"enum": ["a"]}, ' "a" ', "a"),
        ({"enum": [1, 2]}, "1", 1),
        ({"type": ["string", "integer"]}, "7", 7),
        ({"type": ["string", "integer"]}, "007", "007"),
        ({"type": "integer"}, " 007", 7),
        ({"type": "integer"}, '"7"', 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, ".5", 0.5),
        ({"type": "number"}, "inf", "inf"),
        ({"type": "boolean"}, "FALSE", False),
        ({"type": "boolean"}, "yes", "yes"),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({"type": "array"}, '"[1, 2]"', [1, 2]),
        ({"type": "array"}, str(["</parameter>"] * 9), ["</parameter>"] * 9),
        ({"type": ["array", "string"]}, "[see the note at the end of it all]", "[see the note at the end of it all]"),
    ],
)  # fmt: skip
def test_the_schema_gives_a_value_its_type(schema, text, value):
    ((_, arguments),) = read("xml", xml("f", p=text), properties={"p": schema})[2]
    assert repr(arguments) == repr({"p": value})


@pytest.mark.parametrize(
    "text",
    [
        "a</parameter>b",
        "a</parameter>",
        "a\n</parameter>\nb",
        "a</text>",
        "a\n</parameters>",
        "a</parameter></function></tool_call>b",
        "a\n</function>\n</tool_call>\nb",
        "Use <parameter=count> and <function=g>, or <think>.",
        "<parameter=x>1</parameter>\n<parameter=y>2</parameter>",
        "\n<parameter=x>\n1\n</parameter>\n<parameter=y>\n",
        "An example:\n" + xml("f", text="a", count=2),
    ],
)
def test_a_value_may_hold_the_markup_of_a_call(text):
    assert read("xml", xml("f", text=text, count=1)) == ("", "", [("f", {"text": text, "count": 1})])


@pytest.mark.parametrize("line_break", ["\n", ""])
@pytest.mark.parametrize(
    "closer", ["</{key}>", "</parameter", "</parameter/>", "</parameter1>", "</parameters>", "</ parameter >"]
)
def test_a_misspelt_closer_is_no_part_of_its_value(closer, line_break):
    reply = xml("f", text="a", count=1)
    for key in ("text", "count"):
        reply = reply.replace("\n</parameter>", line_break + closer.format(key=key), 1)
    assert read("xml", reply) == ("", "", [("f", {"text": "a", "count": 1})])


def test_a_value_keeps_the_end_of_an_element_that_is_named_for_its_key():
    reply = xml("f", text="<text x='1'>a</text>", count=1).replace("</parameter>\n", "")
    assert read("xml", reply) == ("", "", [("f", {"text": "<text x='1'>a</text>", "count": 1})])
