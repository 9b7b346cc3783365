"""A template renders as in transformers, and also what transformers would have it refuse."""

import pytest
from openai.types.chat import ChatCompletionMessage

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
    with_calls,
)
from tests.engine.text.vocabularies import Pair, byte_level, save
from tokenplane import InvalidInputError, UnsupportedError

EVERYTHING = "{{ tools }} {{ documents }} {{ add_generation_prompt }} {% for m in messages %}{{ m }}{% endfor %}"
STRICT = """
{%- for m in messages %}
  {%- if m.role not in ['system', 'user', 'assistant', 'tool'] or (m.role == 'system' and not loop.first) %}
    {{- raise_exception('no place for ' + m.role) }}
  {%- elif 'tool_calls' in m and m.tool_calls | length != 1 %}
    {{- raise_exception('one call at a time') }}
  {%- endif %}
  {{- '[' + m.role + ' ' + m.content }}
  {%- for call in m.tool_calls %}{% for name, value in call.function.arguments | items %}({{ name }}={{ value }})
  {%- endfor %}{% endfor %}]
{%- endfor %}"""


@pytest.fixture
def pair_of(tmp_path):
    return lambda template: Pair(save(tmp_path, byte_level(), chat_template=template))


def test_a_template_is_given_what_transformers_gives_it(pair_of):
    pair = pair_of(EVERYTHING + "content")
    from_the_client = [QUESTION, ChatCompletionMessage(role="assistant", tool_calls=[call("{}")])]
    for messages, tools, variables in [*HISTORIES.values(), (from_the_client, TOOLS, {})]:
        assert pair.text(messages, tools, **variables) == pair.expected_text(messages, tools, **variables)


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([SYSTEM, say("developer", "Rhyme."), AGAIN], "[system Be brief.\n\nRhyme.][user And now?]"),
        ([say("developer", parts("a", "b")), AGAIN], "[system a\nb][user And now?]"),
        ([AGAIN, SYSTEM], "[system Be brief.][user And now?]"),
        ([say("assistant", "Yes.", tool_calls=None)], "[assistant Yes.]"),
        ([say("assistant", "Yes.", tool_calls=[])], "[assistant Yes.]"),
        ([say("assistant", None)], "[assistant ]"),
        (with_calls(call('{"city": "Paris"}'), content=None)[1:], "[assistant (city=Paris)][tool 20]"),
        (with_calls(call('{"city'))[1:], '[assistant (arguments={"city)][tool 20]'),
        ([result({"degrees": 20})], '[tool {"degrees": 20}]'),
        (
            [
                say("assistant", "So", tool_calls=[call(PARIS, "a"), call({"n": 2}, "b")]),
                result("B", "b"),
                result("A", "a"),
            ],
            "[assistant So(city=Paris)][tool A][assistant (n=2)][tool B]",
        ),
    ],
)
def test_a_history_that_a_template_refuses_is_reshaped(pair_of, messages, expected):
    assert pair_of(STRICT).text(messages) == expected


def test_a_template_with_no_system_role_gets_the_instructions_from_the_user(pair_of):
    pair = pair_of(STRICT.replace("['system', ", "["))
    assert pair.text([SYSTEM, say("developer", "Rhyme."), AGAIN]) == "[user Be brief.\n\nRhyme.\n\nAnd now?]"


def test_a_developer_message_is_not_passed_over(pair_of):
    pair = pair_of("{% for m in messages if m.role == 'user' or m.role == 'system' %}{{ m.content }}{% endfor %}")
    assert pair.text([say("developer", "Rhyme."), AGAIN]) == "Rhyme.And now?"


def test_a_template_that_adds_arguments_to_a_string_gets_json(pair_of):
    pair = pair_of("{{ 'f' + messages[1].tool_calls[0].function.arguments }}")
    assert pair.text(with_calls(call(PARIS))) == 'f{"city": "Paris"}'


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{% for part in messages[0].content %}<{{ part.text }}>{% endfor %}", "<a><b>"),
        ("{{ messages[0].content }}", "a\nb"),
        ("{{ '' + messages[0].content }}", "a\nb"),
        ("{{ messages[0].content if messages[0].content is string }}", "a\nb"),
        ("{% set c = messages[0].content %}{{ c if c is string else c[0].text }}", "a\nb"),
    ],
)
def test_parts_are_joined_unless_the_template_reads_them_all(pair_of, template, expected):
    assert pair_of(template).text([say("user", parts("a", "b"))]) == expected


def test_a_template_that_reads_only_parts_gets_a_string_as_one_part(pair_of):
    """Some revisions of SmolVLM's template are like this, and would drop a string without an error."""
    pair = pair_of(
        "{% for m in messages %}[{{ m.role }} {% for part in m.content %}"
        "{% if part['type'] == 'text' %}{{ part['text'] }}{% endif %}{% endfor %}]{% endfor %}"
    )
    chat = [say("system", "Be brief."), say("user", parts("a", "b")), say("assistant", "It is")]
    assert pair.text(chat) == "[system Be brief.][user ab][assistant It is]"
    assert pair.text(chat, continue_final_message=True) == "[system Be brief.][user ab][assistant It is"


@pytest.mark.parametrize("shown", ["m.content", "m.content | trim"])
@pytest.mark.parametrize("field", [True, "content", "reasoning_content", "thinking"])
def test_a_final_message_is_continued_as_in_transformers(pair_of, shown, field):
    pair = pair_of("{% for m in messages %}[{{ m.reasoning_content }}|{{ " + shown + " }}]{% endfor %}")
    messages = [QUESTION, say("assistant", "It is ", thinking="Let me ")]
    expected = pair.expected_text(messages, continue_final_message=field)
    assert pair.text(messages, continue_final_message=field) == expected


@pytest.mark.parametrize(
    ("variables", "error"),
    [
        ({"continue_final_message": True, "add_generation_prompt": True}, InvalidInputError),
        ({"continue_final_message": "name"}, InvalidInputError),
        ({"documents": "text"}, InvalidInputError),
        ({"chat_template": "{{ 1 }}"}, InvalidInputError),
        ({"truncation": True}, UnsupportedError),
        ({"sanitize_control_tokens": False}, UnsupportedError),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(pair_of, variables, error):
    with pytest.raises(error, match=next(iter(variables))):
        pair_of(EVERYTHING).template.prompt([QUESTION], None, variables)


def test_a_named_template_is_chosen_as_in_transformers(tmp_path):
    named = [{"name": "default", "template": "plain tools"}, {"name": "tool_use", "template": "with tools"}]
    folder = save(tmp_path, byte_level(), chat_template=named)
    for _ in range(2):
        pair = Pair(folder)
        for tools in (None, [], TOOLS):
            assert pair.text([QUESTION], tools) == pair.expected_text([QUESTION], tools)
        (folder / "chat_template.jinja").write_text("tools from a file")
