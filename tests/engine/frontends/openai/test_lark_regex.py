"""A custom tool's Lark grammar is enforced as a regular expression."""

import re

import pytest

from tests.engine.frontends.openai.chat_jobs import Chat
from tests.support.replies import SIGNS, written_calls
from tokenplane import InvalidInputError
from tokenplane_engine.frontends.openai.lark_regex import lark_regex

EDITS = r"""
// An edit adds lines to a file, or removes the file.
?start: "<<" LF edit+ ">>" LF?

edit: "add " path LF line{1,2} -> addition
    | "remove " path [" \"now\""] LF
path: /[a-z\/.]+/i
line: ("+" | "#é") /.*/ LF

%import common.LF
"""
TEXTS = {
    '<<\nadd a/B.c\n+x "y" \\\n#é\n>>': True,
    '<<\nremove a "now"\nremove b\n>>\n': True,
    "<<\n>>": False,
    "<<\nadd a\n>>": False,
    "<<\nadd a\n+\n+\n+\n>>": False,
    "<<\nremove 1\n>>": False,
    "<<\nremove a\n>>!": False,
}


def test_the_expression_matches_the_grammars_texts():
    assert {text: bool(re.fullmatch(lark_regex(EDITS), text)) for text in TEXTS} == TEXTS


def test_the_model_reads_the_grammar_and_is_held_to_it(tmp_path):
    chat = Chat(tmp_path, "{{ tools | tojson }}{# " + SIGNS["hermes"] + " #}", ["<tool_call>", "</tool_call>"])
    tools = [
        {"type": "custom", "custom": {"name": "f", "format": {"grammar": {"syntax": "lark", "definition": EDITS}}}}
    ]
    assert "edit+" in chat.text(tools=tools)
    assert "pattern" not in chat.text(tools=tools)
    allowed = chat.allowed(tools=tools)
    calls = {text: written_calls("hermes", ("f", {"input": text})).replace(r"\u00e9", "é") for text in TEXTS}
    assert {text: call in allowed for text, call in calls.items()} == TEXTS


DOUBLING = "start: r0\n" + "".join(f"r{level}: r{level + 1} r{level + 1}\n" for level in range(40)) + 'r40: "x"'


@pytest.mark.parametrize(
    ("grammar", "words"),
    [
        ('start: "(" start ")" | "x"', "start is recursive"),
        ('start: "x"\n%ignore " "', "%ignore"),
        ("start: other", "'other' is not defined"),
        ('start: "x"~3', "'~' is not defined, or not supported"),
        ('start: ("x"', "not closed"),
        (r'start: "\ud800"', "escape"),
        ("start: " + "(" * 1000, "nested too deeply"),
        (DOUBLING, "expand to over"),
    ],
    ids=lambda value: value[:20],
)
def test_other_grammars_are_refused_with_the_reason(grammar, words):
    with pytest.raises(InvalidInputError, match=re.escape(words)):
        lark_regex(grammar)
