"""Reads a reply without a model, and checks that it is read the same however it is cut into pieces."""

import json

from tests.support.replies import SIGNS, tool
from tokenplane_engine.frontends.openai.parsing.reply import ReplyReader
from tokenplane_engine.frontends.openai.reply_format import ReplyFormat
from tokenplane_engine.frontends.openai.schema import ChatBody, read_body
from tokenplane_engine.frontends.openai.tools import offered_tools

PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}, "items": {"type": "array"}}
BROKEN = "arguments that do not parse"


def new_reader(family, properties=PROPERTIES, is_thinking=False):
    schema = {"properties": properties, "$defs": {"Text": {"type": "string"}, "a/b": {"$ref": "#/$defs/Text"}}}
    tools = [tool("f", schema, strict=False), tool("g", None, strict=False)]
    body = read_body(ChatBody, {"model": "m", "messages": [{"role": "user", "content": ""}], "tools": tools})
    dialect = ReplyFormat.of(SIGNS[family])
    return ReplyReader(dialect.thinking, offered_tools(body, dialect), is_thinking=is_thinking)


def read_pieces(family, pieces, finish_reason="stop", **options):
    """Return the reasoning, the content, and each call's name with the text of its arguments."""
    reader = new_reader(family, **options)
    parts = [part for piece in pieces for part in reader.push(piece, None)] + reader.push("", finish_reason)
    texts, calls = {"reasoning": "", "content": ""}, []
    for part in parts:
        if part.kind in texts:
            texts[part.kind] += part.text
        elif part.kind == "name":
            calls.append([part.text, ""])
        else:
            calls[-1][1] += part.text
    return texts["reasoning"], texts["content"], calls


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return BROKEN


def read(family, reply, **options):
    reasoning, content, calls = whole = read_pieces(family, [reply], **options)
    assert read_pieces(family, reply, **options) == whole
    return reasoning, content, [(name, parsed(arguments)) for name, arguments in calls]
