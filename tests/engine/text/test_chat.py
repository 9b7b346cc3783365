"""Chat templates."""

import pytest
import transformers

from tests.support.tiny_models import BOS, TEMPLATE, byte_tokenizer, edit_json, greedy
from tokenplane import InvalidInputError, UnsupportedError

HELLO = [{"role": "user", "content": "hello"}]


def test_a_template_that_writes_bos_gives_exactly_one_on_every_path(open_llm):
    llm = open_llm()
    prompt = llm.chat_prompt(HELLO)
    results = [
        *llm.chat(HELLO, greedy(1)),
        *llm.generate(prompt.text, greedy(1)),
        llm.submit(prompt, greedy(1)).result(),
    ]
    assert [result.prompt_token_ids.count(BOS) for result in results] == [1, 1, 1]
    assert llm.generate("plain", greedy(1))[0].prompt_token_ids.count(BOS) == 1


@pytest.mark.parametrize("place", ["inline", "list", "file"])
def test_a_template_renders_as_in_transformers(open_llm, editable, place):
    template = (
        TEMPLATE
        + "\n  {% generation %}{{ eos_token }}{% endgeneration %}\n{% for m in messages %}{% break %}{% endfor %}"
    )
    if place == "file":
        (editable / "chat_template.jinja").write_bytes(template.replace("\n", "\r\n").encode("utf-8-sig"))
    else:
        stored = template if place == "inline" else [{"name": "default", "template": template}]
        edit_json(editable / "tokenizer_config.json", chat_template=stored)
    tools = [{"name": "größe <b>", "description": "a tool"}]
    judge = transformers.PreTrainedTokenizerFast(tokenizer_object=byte_tokenizer(), bos_token="<s>", eos_token="</s>")
    expected = judge.apply_chat_template(
        HELLO, tools=tools, chat_template=template, add_generation_prompt=True, tokenize=False, name="Ada"
    )
    assert open_llm(editable).chat_prompt(HELLO, tools=tools, chat_template_kwargs={"name": "Ada"}).text == expected


def test_several_conversations_give_a_result_each(open_llm):
    llm, other = open_llm(), [{"role": "user", "content": [{"type": "text", "text": "bye"}]}]
    assert [result.prompt for result in llm.chat([HELLO, other], greedy(1))] == [
        "<s>user: hello\nbot:",
        "<s>user: bye\nbot:",
    ]


@pytest.mark.parametrize(
    ("template", "named"),
    [
        (None, "no chat template"),
        ("{% if %}", "not valid Jinja"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_cannot_render_is_an_error(open_llm, editable, template, named):
    edit_json(editable / "tokenizer_config.json", chat_template=template)
    with pytest.raises(InvalidInputError, match=named):
        open_llm(editable).chat(HELLO)


@pytest.mark.parametrize("messages", [[], "hello", ["hello"], [{"content": "x"}], [{"role": "user"}]])
def test_malformed_messages_are_refused(open_llm, messages):
    with pytest.raises(InvalidInputError, match="message"):
        open_llm().chat(messages)


def test_what_a_template_would_drop_is_refused(open_llm, editable):
    edit_json(editable / "tokenizer_config.json", chat_template="{{ messages[0].content }}")
    llm = open_llm(editable)
    with pytest.raises(UnsupportedError, match="tools"):
        llm.chat(HELLO, tools=[{"name": "f"}])
    with pytest.raises(UnsupportedError, match="pictures are not supported for this model: it has no vision tower"):
        llm.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])
