"""Describes harmony, the format of gpt-oss, in which a reply is a series of messages that each name a channel.

The prompt ends with `<|start|>assistant`. A message goes on with its header, `<|message|>` and its body.
"""

from tokenplane_engine.decoding.grammar import json_rule
from tokenplane_engine.frontends.openai.lark_grammar import LarkGrammar, quote
from tokenplane_engine.frontends.openai.tool_formats import Functions, ToolFormat

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
REPLY_ENDS = ("<|call|>", "<|return|>")
MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE, END)
THINKING = (f"{CHANNEL}analysis{MESSAGE}", END)
EFFORTS = ("low", "medium", "high")


class HarmonyCalls(ToolFormat):
    """Writes a call as a message to `functions.NAME`, whose body is the arguments. It ends the reply."""

    opener = CHANNEL
    has_text_beside_calls = False

    def grammar(self, lark: LarkGrammar, functions: Functions, *, several: bool) -> str:
        """Return the expression for one whole call. The recipient may stand before the channel, or after it."""
        channel = lark.marker(CHANNEL)
        calls = []
        for name, parameters in functions.items():
            recipient = f"to=functions.{name}"
            header = f'({channel} {quote("commentary " + recipient)} | {quote(" " + recipient)} {channel} "commentary")'
            calls.append(f"{header} {_json_body(lark, json_rule(parameters.schema))}")
        return " | ".join(calls)


def reply_grammar(lark: LarkGrammar, calls: str | None, answer: str | None, *, is_thinking: bool) -> str:
    """Return the expression for a reply: free reasoning, and then one of `calls` or the final message `answer`."""
    channel = lark.marker(CHANNEL)
    message = lark.marker(MESSAGE)
    free_body = lark.rule(f'{lark.through(END)} {lark.marker(START)} "assistant"')
    endings = []
    if calls:
        preamble = f'{channel} "commentary" {message} {free_body}'
        endings.append(f"({preamble})? {calls}")
    if answer:
        endings.append(f'{channel} "final" {_json_body(lark, f"({answer})")}')
    thought = free_body if is_thinking else f'({channel} "analysis" {message} {free_body})?'
    return f"{thought} ({' | '.join(endings)})"


def _json_body(lark: LarkGrammar, body: str) -> str:
    """Match the end of a header, which may say that the body is JSON, and then `body`."""
    return f'(" " {lark.marker(CONSTRAIN)}? "json")? {lark.marker(MESSAGE)} {body}'
