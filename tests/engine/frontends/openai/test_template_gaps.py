"""What a template would leave out of a conversation is written into it, in the model's own format."""

import json

import pytest

from tests.engine.frontends.openai.chat_jobs import QUESTION, Chat, past_call
from tests.support.replies import MARKERS, SIGNS, written_calls

FUNCTION = {"name": "f", "parameters": {"type": "object", "properties": {"p": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CALLS = [("f", {"p": "a"}), ("f", {})]
HISTORY = [
    QUESTION,
    {"role": "assistant", "tool_calls": [past_call(str(index), *call) for index, call in enumerate(CALLS)]},
    {"role": "tool", "tool_call_id": "0", "content": "A"},
    {"role": "tool", "tool_call_id": "1", "content": "B"},
]
ANY_ROLE = "{% for m in messages %}[{{ m.role }}{{ m.metadata }}:{{ m.content }}]{% endfor %}"
TWO_ROLES = ANY_ROLE.replace("in messages", "in messages if m.role in ['user', 'assistant']")
ALTERNATING = """{% for m in messages %}
{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}{% endif %}
[{{ m.role }}:{{ m.content }}]{% endfor %}"""


def with_signs(template, family):
    return template + "{# " + SIGNS[family] + " #}"


@pytest.mark.parametrize(
    ("family", "role"),
    [
        ("hermes", "tool"),
        ("granite", "tool"),
        ("phi", "tool_response"),
        ("olmo", "environment"),
        ("deepseek", "tool"),
        ("deepseek-3.1", "tool"),
    ],
)
def test_past_calls_are_written_as_the_model_writes_them(tmp_path, family, role):
    markers = MARKERS.get(family, ["<tool_call>", "</tool_call>"])
    chat = Chat(tmp_path, with_signs(ANY_ROLE, family), markers)
    expected = f"[user:?][assistant:{written_calls(family, *CALLS)}][{role}:A][{role}:B]"
    assert chat.text(messages=HISTORY) == expected
    ids = chat.tokenizer.encode(expected, add_special_tokens=False)
    assert chat.control_tokens(messages=HISTORY) == [chat.tokenizer.decode([id]) for id in ids if id > 255]


def test_smollm3_gets_a_past_turn_spelt_as_the_trained_model_spells_it(tmp_path):
    asking = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [past_call("0", "f", {})]}
    text = Chat(tmp_path, with_signs(ANY_ROLE + "{# xml_tools #}", "hermes")).text(messages=[QUESTION, asking])
    assert text == '[user:?][assistant:<think>Hm.</think>\n<tool_call>{"name": "f", "arguments": {}}</tool_call>]'


def test_glm_4_gets_a_message_for_each_call(tmp_path):
    text = Chat(tmp_path, with_signs(ANY_ROLE, "glm-4")).text(messages=HISTORY)
    assert text == '[user:?][assistantf:{"p": "a"}][assistantf:{}][observation:A][observation:B]'


@pytest.mark.parametrize("template", [ANY_ROLE, TWO_ROLES, ALTERNATING])
def test_a_template_that_knows_nothing_of_tools_gets_all_as_plain_turns(tmp_path, template):
    chat = Chat(tmp_path, template)
    messages = [*HISTORY, {"role": "user", "content": "So?"}]
    assert chat.text(messages=messages) == (
        '[user:?][assistant:{"name": "f", "arguments": {"p": "a"}}\n{"name": "f", "arguments": {}}]'
        "[user:Result of f:\nA\n\nResult of f:\nB\n\nSo?]"
    )
    instructions = {"role": "system", "content": "Be brief."}
    text = chat.text(messages=[instructions, QUESTION], tools=TOOLS, tool_choice="required")
    assert text.index("Be brief.") < text.index(json.dumps(FUNCTION)) < text.index("?]")


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("{{ m.tools[0].function.name }}", "f"),
        ("{{ '' + m.tools }}", json.dumps([FUNCTION])),
        ("{{ '' + m.functions }}", json.dumps(TOOLS)),
    ],
)
def test_tools_go_into_the_field_of_the_system_message_that_the_template_reads(tmp_path, shown, expected):
    template = "{% for m in messages if m.tools or m.functions %}{{ m.content }}: " + shown + "{% endfor %}"
    messages = [{"role": "system", "content": "Be brief."}, QUESTION]
    assert Chat(tmp_path, with_signs(template, "phi")).text(messages=messages, tools=TOOLS) == f"Be brief.: {expected}"


def test_reasoning_is_kept_only_until_the_user_speaks_again(tmp_path):
    chat = Chat(tmp_path, with_signs(ANY_ROLE, "hermes"))
    messages = [QUESTION, HISTORY[1] | {"reasoning_content": "Hm."}, *HISTORY[2:]]
    assert "[assistant:<think>Hm.</think>\n<tool_call>" in chat.text(messages=messages)
    assert "Hm." not in chat.text(messages=[*messages, {"role": "assistant", "content": "Yes."}, QUESTION])


def test_a_second_system_message_is_not_dropped(tmp_path):
    chat = Chat(tmp_path, "{{ messages[0].content }}|{{ messages[-1].content }}")
    messages = [{"role": "system", "content": "A"}, {"role": "system", "content": "B"}, QUESTION]
    assert chat.text(messages=messages) == "A\n\nB|?"


def test_the_users_messages_in_a_row_are_joined_only_if_turns_must_alternate(tmp_path):
    messages = [{"role": "user", "content": "A"}, {"role": "user", "content": [{"type": "text", "text": "B"}]}]
    assert Chat(tmp_path, ALTERNATING).text(messages=messages) == "[user:A\nB]"
    assert Chat(tmp_path, ANY_ROLE).text(messages=messages) == "[user:A][user:B]"
