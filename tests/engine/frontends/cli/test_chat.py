"""`tokenplane chat`: its commands and its context, with no terminal."""

import io
import sys

import attrs
import pytest

from tests.support.tiny_picture_models import draw, save_picture_model, url_part
from tokenplane_engine import LLM, BuilderConfig, SamplingParams, build
from tokenplane_engine.frontends.cli.app import build_app
from tokenplane_engine.frontends.cli.chat import session

ESCAPES = r'start: "a\u001b[2J\u001b]0;title\u0007\u009b1m\u0008\r\n\tb"'
"""Clears the screen, sets the window's title, starts bold text in the 8-bit form, and erases a character."""


class Chat:
    """A session in which the model always says "ok". The tiny model has one token for each byte."""

    def __init__(self, llm, monkeypatch, capsys, system=None, **params):
        self.prompts, self.params, self._capsys = [], [], capsys

        def submit(prompt, params, lora):
            self.prompts.append(prompt.text)
            self.params.append(params)
            scripted = attrs.evolve(params, grammar=params.grammar or 'start: "ok"', json_schema=None)
            return LLM.submit(llm, prompt, scripted, lora=lora)

        monkeypatch.setattr(llm, "submit", submit)
        self.session = session.Session(llm, SamplingParams(**params), system=system, lora=None)

    def enter(self, *texts):
        for text in texts:
            self.session.enter(text)
        return self._capsys.readouterr()


@pytest.fixture(scope="module")
def llm(tiny):
    with LLM(tiny, backend="cpu", threads=1, max_model_len=120) as opened:
        yield opened


@pytest.fixture
def start(llm, monkeypatch, capsys):
    return lambda llm=llm, **options: Chat(llm, monkeypatch, capsys, **options)


def prompt_of(*messages, system=None):
    head = "<s>" if system is None else f"<s>system: {system}\n"
    return head + "assistant: ok\n".join(f"user: {message}\n" for message in messages) + "bot:"


def test_the_system_message_changes_in_place_and_outlasts_clear(start):
    chat = start(system="old")
    assert chat.enter("/system").err == "old\n"
    chat.enter("a", "/system new\nlines", "b", "/clear", "c", "/system default", "d")
    assert chat.prompts == [
        prompt_of("a", system="old"),
        prompt_of("a", "b", system="new\nlines"),
        prompt_of("c", system="new\nlines"),
        prompt_of("c", "d"),
    ]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("temperature .5", {"temperature": 0.5}),
        ("top-k=3", {"top_k": 3}),
        ("--max-tokens 9", {"max_tokens": 9}),
        ("stop 1 = 2", {"stop": ["1 = 2"]}),
        ('stop ["\\n", "x"]', {"stop": ["\n", "x"]}),
        ('json_schema {"type": "null"}', {"json_schema": {"type": "null"}}),
        ("seed default", {"seed": None}),
        ("ignore_eos True", {"ignore_eos": True}),
    ],
)
def test_a_setting_reaches_the_next_request(start, argument, expected):
    chat = start(seed=1)
    chat.enter(f"/set {argument}", "hi")
    assert chat.params == [SamplingParams(**{"seed": 1} | expected)]


def test_set_alone_shows_the_settings(start):
    shown = dict(line.split(maxsplit=1) for line in start(top_p=0.25).enter("/set").err.splitlines())
    assert (shown["top_p"], shown["max_tokens"]) == ("0.25", "default (until it stops)")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("/set temperature hot", "temperature must be"),
        ("/set temperature nan", "temperature must be"),
        ("/set top_p 2", "top_p must be"),
        ("/set min_tokens 9", "above max_tokens"),
        ("/set colour red", "unknown setting 'colour'"),
        ("/set json_schema missing.json", "missing.json"),
        ("/sett top_p 1", "unknown command /sett"),
        ("/image missing.png", "missing.png is not a file"),
        (f"/image {__file__}", "pictures are not supported for this model"),
        ("/clear my name", "takes no argument"),
        ("/system " + "x" * 200, "too long"),
        ("x" * 200, "this message was not sent: the prompt is too long"),
        ("\udcff", "this message was not sent"),
    ],
    ids=lambda value: ascii(value)[1:21],
)
def test_what_is_refused_is_named_and_changes_nothing(start, text, said):
    chat = start(max_tokens=8)
    chat.enter("a")
    assert said in chat.enter(text).err
    chat.enter("b")
    assert chat.prompts == [prompt_of("a"), prompt_of("a", "b")]
    assert chat.params[-1] == SamplingParams(max_tokens=8)


@pytest.mark.parametrize(
    ("text", "sent"),
    [("//bye", "/bye"), ("/usr/bin?", "/usr/bin?"), ("// note", "// note"), ("\n  a\n  b\n", "  a\n  b"), (" a ", "a")],
)
def test_a_message_may_start_with_a_slash_or_an_indent(start, text, sent):
    chat = start()
    chat.enter(text)
    assert chat.prompts == [prompt_of(sent)]


def test_a_picture_goes_with_the_next_message_and_stays_in_the_conversation(start, open_llm, tmp_path):
    llm = open_llm(save_picture_model(tmp_path / "model", "qwen3_vl"))
    picture = draw(64, 64)
    picture.save(tmp_path / "my picture.jpg")
    chat = start(llm)
    assert "JPEG, PNG" in chat.enter(f"/image {__file__}").err
    chat.enter(f"/image '{tmp_path}/my picture.jpg'", "a", "b")
    messages = [
        {"role": "user", "content": [url_part(picture), {"type": "text", "text": "a"}]},
        {"role": "assistant", "content": "ok"},
        {"role": "user", "content": "b"},
    ]
    assert chat.prompts[-1] == llm.chat_prompt(messages).text


def test_help_lists_every_command_in_80_columns(start):
    chat = start()
    lines = chat.enter("/help").err.splitlines()
    assert max(map(len, lines)) <= 80
    assert {word for line in lines for word in line[:18].replace(",", "").split()} >= set(chat.session._commands)


@pytest.mark.parametrize("limit", ["max_model_len", "cache", "engine"])
def test_a_full_context_drops_only_the_oldest_turns_and_says_so(start, llm, open_llm, tiny, tmp_path, limit):
    if limit == "cache":
        llm = open_llm(block_size=4, num_blocks=30)
    elif limit == "engine":
        build(tiny, tmp_path / "engine", BuilderConfig(max_input_len=90, max_kv_cache_capacity=512), pack=False)
        llm = open_llm(tmp_path / "engine")
    # A prompt may have about 90 tokens. One with a single letter has 23, and each earlier turn adds 22.
    chat = start(llm, system="s")
    assert "dropped" not in chat.enter("a", "b", "c", "d").err
    assert "is full: dropped the oldest turn]" in chat.enter("e").err
    assert "is full: dropped the oldest 3 turns]" in chat.enter("f" * 40).err
    assert chat.prompts[-2:] == [prompt_of(*"bcde", system="s"), prompt_of("e", "f" * 40, system="s")]


def test_max_tokens_is_the_room_that_an_answer_gets(start):
    chat = start(max_tokens=60)
    chat.enter(*"abcd")
    assert chat.prompts[-1] == prompt_of(*"bcd")  # 57 tokens, and one more turn would make 79.


def test_a_message_that_barely_fits_is_answered_as_far_as_the_context_goes(start):
    out, err = start(grammar='start: "a long answer"').enter("x" * 104)  # The prompt has 116 tokens.
    assert out == "a lo\n"
    assert "the answer was cut off at the end of the context of 120 tokens" in err


def test_a_chats_answer_has_no_escape_code(start):
    assert start(grammar=ESCAPES).enter("hi").out == "a\\x1b[2J\\x1b]0;title\\x07\\x9b1m\\x08\n\tb\n"


@pytest.mark.parametrize("is_terminal", [True, False])
def test_generate_spells_escape_codes_out_only_for_a_terminal(tiny, monkeypatch, is_terminal):
    submit = LLM.submit
    monkeypatch.setattr(
        LLM, "submit", lambda llm, prompt, *_, **__: submit(llm, prompt, SamplingParams(grammar=ESCAPES))
    )
    monkeypatch.setattr(sys, "stdout", out := io.StringIO())
    monkeypatch.setattr(out, "isatty", lambda: is_terminal)
    build_app("generate")(["generate", str(tiny), "hi", "--backend", "cpu", "--threads", "1"], standalone_mode=False)
    assert out.getvalue().startswith("a\\x1b[2J" if is_terminal else "a\x1b[2J")


def test_piped_lines_are_messages_and_commands_and_stay_out_of_the_history(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeff/set max_tokens 2\n/set ignore_eos true\na\nb\n/bye\nc\n"))
    build_app("chat")(["chat", str(tiny), "--backend", "cpu", "--threads", "1"], standalone_mode=False)
    assert capsys.readouterr().err.count(" 2 new tokens") == 2
    assert not list(tmp_path.iterdir())
