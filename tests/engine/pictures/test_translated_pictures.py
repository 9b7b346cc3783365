"""Pictures in the Responses and Messages APIs reach the model as they do in a chat."""

import base64

import pytest

from tests.support.batch_files import CHAT, NAME, config
from tests.support.tiny_picture_models import draw, saved
from tokenplane_engine.frontends.service import Service

DATA = base64.b64encode(saved(draw(30, 47))).decode()
URL = f"data:image/png;base64,{DATA}"
CHAT_PARTS = [{"type": "text", "text": "See "}, {"type": "image_url", "image_url": {"url": URL}}]
ITEMS = [{"type": "input_text", "text": "See "}, {"type": "input_image", "image_url": URL, "detail": "auto"}]
BLOCKS = [CHAT_PARTS[0], {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": DATA}}]
CHAT_CALL = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
CONVERSATIONS = {
    CHAT: [
        {"role": "user", "content": CHAT_PARTS},
        {"role": "assistant", "tool_calls": [CHAT_CALL]},
        {"role": "tool", "tool_call_id": "1", "content": CHAT_PARTS},
    ],
    "/v1/responses": [
        {"role": "user", "content": ITEMS},
        {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": ITEMS},
    ],
    "/v1/messages": [
        {"role": "user", "content": BLOCKS},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": BLOCKS}]},
    ],
}


@pytest.fixture(scope="module")
def service(picture_model):
    with Service(config(picture_model("idefics3"))) as service:
        yield service


def tokens_of(service, route, text_field="messages", limit_field="max_tokens"):
    body = {"model": NAME, "temperature": 0, text_field: CONVERSATIONS[route], limit_field: 4}
    (result,) = service.submit(route, body).results()
    return result.prompt_token_ids, result.outputs[0].token_ids


def test_a_users_picture_and_a_tools_give_chats_prompt_and_reply(service):
    expected = tokens_of(service, CHAT)
    assert tokens_of(service, "/v1/responses", "input", "max_output_tokens") == expected
    assert tokens_of(service, "/v1/messages") == expected
    counted = service.submit("/v1/messages/count_tokens", {"model": NAME, "messages": CONVERSATIONS["/v1/messages"]})
    assert counted.result() == {"input_tokens": len(expected[0])}


def test_a_low_detail_makes_a_picture_as_cheap_as_in_a_chat(service):
    def prompt_of(route, field, part):
        body = {"model": NAME, field: [{"role": "user", "content": [part]}]}
        answer = service.submit(route, body | {"max_tokens" if route == CHAT else "max_output_tokens": 1})
        return answer.results()[0].prompt_token_ids

    low = prompt_of("/v1/responses", "input", ITEMS[1] | {"detail": "low"})
    assert low == prompt_of(CHAT, "messages", {"type": "image_url", "image_url": {"url": URL, "detail": "low"}})
    assert len(low) < len(prompt_of("/v1/responses", "input", ITEMS[1]))
