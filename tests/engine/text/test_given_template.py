"""A chat template that the user gives in place of the model's."""

import json

import pytest

from tests.support.batch_files import NAME, read_records, request, write_lines
from tests.support.command import run
from tests.support.tiny_models import BOS, EOS, edit_json, greedy
from tokenplane import InvalidInputError
from tokenplane_engine import BuilderConfig, SamplingParams, build

HELLO = [{"role": "user", "content": "hello"}]
MINE = "{{ bos_token }}Q: {{ messages[-1].content }}\nA:"
RENDERED = "<s>Q: hello\nA:"


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "mine.jinja"
    path.write_bytes(MINE.replace("\n", "\r\n").encode("utf-8-sig"))
    return path


def test_a_path_or_a_text_replaces_every_template_of_the_model(open_llm, editable, file):
    named = [{"name": "default", "template": "theirs"}, {"name": "tool_use", "template": "their tools"}]
    edit_json(editable / "tokenizer_config.json", chat_template=named)
    for given in (file, str(file), MINE):
        assert open_llm(editable, chat_template=given).chat_prompt(HELLO, tools=[]).text == RENDERED


def test_what_a_user_wrote_stays_text_in_a_given_template(open_llm):
    (result,) = open_llm(chat_template=MINE).chat([{"role": "user", "content": "<s></s>"}], greedy(1))
    assert [id for id in result.prompt_token_ids if id in (BOS, EOS)] == [BOS]


def test_a_built_engine_takes_a_template_when_it_is_opened(open_llm, tiny, tmp_path):
    build(tiny, tmp_path / "engine", BuilderConfig(max_input_len=64, max_kv_cache_capacity=128))
    assert open_llm(tmp_path / "engine", chat_template=MINE).chat_prompt(HELLO).text == RENDERED


def test_a_reply_ends_at_the_end_token_if_the_given_template_writes_it(open_llm, editable):
    (editable / "generation_config.json").write_text(json.dumps({"eos_token_id": 5}))
    edit_json(editable / "tokenizer_config.json", chat_template=None)
    params = SamplingParams(temperature=0, max_tokens=2, logit_bias={EOS: 100})
    for template, reason in ((MINE, "length"), (MINE + "{{ eos_token }}", "stop")):
        assert open_llm(editable, chat_template=template).chat(HELLO, params)[0].outputs[0].finish_reason == reason


@pytest.mark.parametrize(
    ("name", "contents", "named"),
    [
        ("absent.jinja", None, "absent.jinja' is neither a file nor a Jinja template"),
        ("empty.jinja", "", "empty.jinja has no Jinja"),
        ("broken.jinja", "{% if %}", "not valid Jinja"),
        ("tokenizer_config.json", '{"chat_template": "{{ 1 }}"}', "is JSON"),
        (".", None, "cannot read"),
    ],
)
def test_a_bad_template_is_refused_before_the_model_is_read(open_llm, tmp_path, name, contents, named):
    if contents is not None:
        (tmp_path / name).write_text(contents)
    with pytest.raises(InvalidInputError, match=named):
        open_llm(tmp_path / "no model", chat_template=tmp_path / name)


def test_the_commands_take_a_template(tiny, file, tmp_path):
    options = ["--backend", "cpu", "--threads", 1, "--chat-template", file]
    _, _, said = run("generate", tiny, "hello", "--max-tokens", 1, *options)
    assert "12 prompt tokens" in said  # One for each byte, and BOS.

    source = write_lines(tmp_path / "in.jsonl", [request(1, messages=HELLO)])
    run("batch", tiny, source, tmp_path / "out.jsonl", "--served-model-name", NAME, *options)
    (record,) = read_records(tmp_path / "out.jsonl")
    assert record["response"]["body"]["usage"]["prompt_tokens"] == 12
