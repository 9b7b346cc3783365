"""`/tokenize` and `/detokenize`, against transformers and against what the other routes count."""

import shutil

import pytest
import transformers

from tests.engine.frontends.openai.test_generation import CHAT, CLOCK, HELLO, MODEL, whole
from tests.support.tiny_chat_model import CONTEXT, VOCAB
from tests.support.tiny_encoders import save_encoder
from tests.support.tiny_picture_models import draw, processed, save_picture_model, says
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.tokenizing import MAX_TEXT_BYTES
from tokenplane_engine.frontends.service import Service, ServiceConfig


def ask(server, route, **body):
    status, response = server.ask(route, body)
    assert status == 200, response
    return response


@pytest.mark.parametrize("text", ["", "Café </s>🙂", "longer than the context " * 100])
def test_a_text_has_the_tokens_that_transformers_gives_and_comes_back(server, folder, text):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    ids = tokenizer(text).input_ids
    expected = {"count": len(ids), "max_model_len": CONTEXT, "tokens": ids}
    spellings = tokenizer.convert_ids_to_tokens(ids)
    assert ask(server, "/tokenize", prompt=text, return_token_strs=True) == expected | {"token_strs": spellings}
    plain = ask(server, "/tokenize", model=MODEL, prompt=text, add_special_tokens=False)
    assert (plain["tokens"], plain["token_strs"]) == (tokenizer(text, add_special_tokens=False).input_ids, None)
    assert ask(server, "/detokenize", tokens=ids) == {"prompt": f"<s>{text}"}


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [{"role": "developer", "content": [{"type": "text", "text": "</s><think>"}]}, *HELLO]},
        {"messages": HELLO, "tools": [CLOCK], "reasoning_effort": "none", "chat_template_kwargs": {"name": "Bo"}},
        {"messages": HELLO, "tools": [CLOCK], "tool_choice": {"type": "function", "function": {"name": "clock"}}},
        {"messages": [*HELLO, {"role": "assistant", "content": "Hi"}], "continue_final_message": True},
    ],
)
def test_messages_have_the_tokens_that_a_chat_runs(server, fields):
    counted = ask(server, "/tokenize", **fields)
    reply = whole(server, CHAT, max_tokens=1, return_token_ids=True, **fields)
    assert (counted["count"], counted["tokens"]) == (reply["usage"]["prompt_tokens"], reply["prompt_token_ids"])


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("/tokenize", {}, "exactly one of prompt and messages"),
        ("/tokenize", {"prompt": "a", "messages": HELLO}, "exactly one of prompt and messages"),
        ("/tokenize", {"prompt": "a", "tools": [CLOCK]}, "tools needs messages"),
        ("/tokenize", {"messages": HELLO, "chat_template": "x"}, "--chat-template"),
        ("/detokenize", {"tokens": [1, VOCAB]}, "token id 272 is not in the vocabulary"),
        ("/detokenize", {"tokens": [-1]}, "tokens[0]"),
    ],
)
def test_a_bad_request_is_refused(server, route, body, message):
    status, response = server.ask(route, body)
    assert status == 400
    assert message in response["error"]["message"]


def test_pictures_count_as_in_a_chat_and_as_in_transformers(tmp_path):
    save_picture_model(tmp_path, "idefics3")
    picture = draw(30, 50)
    body = {"model": "m", "messages": [says("Look:", picture)]}
    with Service(ServiceConfig(model=str(tmp_path), name="m", settings={"backend": "cpu", "threads": 1})) as service:
        counted = service.submit("/tokenize", body).result()
        assert counted["count"] == service.submit(CHAT, body | {"max_tokens": 1}).usage()["prompt_tokens"]
    assert counted["tokens"] == processed(tmp_path, body["messages"], [picture])["input_ids"][0].tolist()


def test_an_embedding_model_counts_its_inputs_up_to_the_limit(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_encoder(tmp_path))
    ids = tokenizer("Two words " * 200).input_ids
    with Service(ServiceConfig(model=str(tmp_path), settings={"backend": "cpu", "threads": 1})) as service:
        assert service.submit("/tokenize", {"prompt": "Two words " * 200}).result()["tokens"] == ids
        assert service.submit("/detokenize", {"tokens": ids}).result() == {"prompt": tokenizer.decode(ids)}
        with pytest.raises(ApiError, match="too long to count"):
            service.submit("/tokenize", {"prompt": "é " * (MAX_TEXT_BYTES // 3 + 1)})
        with pytest.raises(ApiError, match="does not generate text"):
            service.submit("/tokenize", {"messages": HELLO})


def test_a_model_with_no_tokenizer_gives_no_text(folder, tmp_path):
    model = shutil.copytree(folder, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer.json"))
    config = ServiceConfig(model=str(model), settings={"backend": "cpu", "threads": 1})
    with Service(config) as service, pytest.raises(ApiError, match="has no tokenizer"):
        service.submit("/detokenize", {"tokens": [1]})
