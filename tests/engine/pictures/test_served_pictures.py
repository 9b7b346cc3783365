"""Pictures through the server, with OpenAI's client, and in batch jobs."""

import numpy as np
import openai
import pytest
from starlette.testclient import TestClient

from tests.support.batch_files import CHAT, NAME, config, read_records, write_lines
from tests.support.tiny_picture_models import draw, expected_logprobs, load_model, processed, saved, says
from tokenplane_engine.frontends.batch.job import answer_here, run_job
from tokenplane_engine.frontends.server.app import create_app
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.service import Service

IMAGES = [draw(30, 47), draw(60, 21, seed=1)]
MESSAGES = [says("Is ", IMAGES[0], " like ", IMAGES[1], "?")]
BODY = {"model": NAME, "messages": MESSAGES, "max_tokens": 1, "temperature": 0, "logprobs": True, "top_logprobs": 20}


@pytest.fixture(scope="module", params=["idefics3", "qwen3_vl"])
def served(request, picture_model):
    folder = picture_model(request.param)
    with Service(config(folder, kv_cache_dtype="float32")) as service:
        http = TestClient(create_app(service, ServerConfig()), base_url="http://127.0.0.1")
        yield folder, openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="none", http_client=http, max_retries=0)


def assert_as_transformers(completion, folder, messages):
    inputs = processed(folder, messages, IMAGES)
    assert completion["usage"]["prompt_tokens"] == inputs["input_ids"].shape[1]
    found = [one["logprob"] for one in completion["choices"][0]["logprobs"]["content"][0]["top_logprobs"]]
    (expected,) = expected_logprobs(load_model(folder), inputs, [0])
    np.testing.assert_allclose(found, np.sort(expected)[::-1][:20], atol=2e-4)


def test_the_server_answers_as_transformers_does(served):
    folder, client = served
    assert_as_transformers(client.chat.completions.create(**BODY).model_dump(), folder, MESSAGES)


def test_a_tools_picture_stays_when_its_result_becomes_a_users_message(served):
    folder, client = served
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": "{}"}}
    result = says(IMAGES[1], role="tool") | {"tool_call_id": "1"}
    messages = [says(IMAGES[0]), {"role": "assistant", "tool_calls": [call]}, result]
    with_picture = client.chat.completions.create(**BODY | {"messages": messages}).usage.prompt_tokens
    result["content"] = ""
    without = client.chat.completions.create(**BODY | {"messages": messages}).usage.prompt_tokens
    one, two = (processed(folder, [says(*IMAGES[:count])], IMAGES[:count])["input_ids"].shape[1] for count in (1, 2))
    assert with_picture - without == two - one


def test_a_bad_picture_is_a_400_even_in_a_stream(served, tmp_path):
    IMAGES[0].save(tmp_path / "a.png")
    local = {"type": "image_url", "image_url": {"url": (tmp_path / "a.png").as_uri()}}
    for part, named in ((local, "only a data: URL"), (saved(IMAGES[0])[:-99], "cut short")):
        with pytest.raises(openai.BadRequestError, match=f"picture 1: .*{named}"):
            served[1].chat.completions.create(model=NAME, messages=[says(part)], stream=True)


def test_a_batch_job_takes_pictures(smol, tmp_path):
    bodies = [BODY | {"messages": [says(b"no picture")]}, BODY]
    lines = [{"custom_id": str(index), "method": "POST", "url": CHAT, "body": one} for index, one in enumerate(bodies)]
    source, target = write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    run_job(config(smol, kv_cache_dtype="float32"), source, target, answer_here)
    bad, good = read_records(target)
    assert "picture 1: it is not a whole JPEG" in str(bad)
    assert_as_transformers(good["response"]["body"], smol, MESSAGES)
