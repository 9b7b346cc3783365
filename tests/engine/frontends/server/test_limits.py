"""What the server refuses, and how it treats clients that misbehave."""

import json
import re

import openai
import pytest

from tests.support.openai_shapes import check
from tests.support.server_process import answer, until
from tests.support.tiny_chat_model import CONTEXT
from tokenplane_engine import SamplingParams

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

MODEL, CHAT, TEXT = "org/tiny", "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
USUAL = {TEXT: {"model": MODEL, "prompt": "Hi"}, CHAT: {"model": MODEL, "messages": HELLO}}
LONG = USUAL[TEXT] | {"max_tokens": 1000, "ignore_eos": True}
TOOL = {"type": "function", "function": {"name": "f"}}
HUGE = {"description": "x" * 140_000}


def schema(definition):
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": definition, "strict": True}}
    }


@pytest.mark.parametrize(
    ("route", "change", "param", "cause"),
    [
        (TEXT, {"model": None}, "model", "required"),
        (TEXT, {"prompt": None}, "prompt", "required"),
        (TEXT, {"prompt": []}, None, "empty"),
        (TEXT, {"prompt": [1, 9999]}, None, "not in the vocabulary"),
        (TEXT, {"prompt": ["fine", "x" * CONTEXT]}, None, "context_length_exceeded"),
        (TEXT, {"prompt": ["a"] * 65, "n": 2}, "prompt", "128 choices"),
        (TEXT, {"prompt": "x" * 900, "n": 128, "echo": True, "logprobs": 20}, "logprobs", "1,048,576"),
        (CHAT, {"n": 128, "logprobs": True, "top_logprobs": 20}, "max_tokens", "1,048,576: set max_tokens to 390"),
        (TEXT, {"prompt": ["a"] * 128, "logprobs": 20, "max_tokens": 391}, "max_tokens", "1,048,576"),
        (TEXT, {"n": 129}, "n", "128"),
        (TEXT, {"n": True}, "n", "integer"),
        (TEXT, {"temperature": "1"}, "temperature", "number"),
        (TEXT, {"max_tokens": -1}, "max_tokens", "0"),
        (TEXT, {"min_tokens": 17}, "min_tokens", "above max_tokens"),
        (TEXT, {"logprobs": 21}, "logprobs", "20"),
        (TEXT, {"best_of": 2}, "best_of", "not supported"),
        (TEXT, {"suffix": "x"}, "suffix", "''"),
        (TEXT, {"stop": ["x"] * 65}, "stop", "64"),
        (TEXT, {"stop": "x" * 1025}, None, "1024"),
        (TEXT, {"logit_bias": {"9999": 1}}, None, "outside the vocabulary"),
        (TEXT, {"logit_bias": dict.fromkeys(map(str, range(1025)))}, "logit_bias", "1,024"),
        (TEXT, {"lora": "adapters/x"}, "lora", "unknown_parameter"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "chat_template", "unknown_parameter"),
        (CHAT, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "cannot set"),
        (CHAT, {"messages": []}, "messages", "at least 1"),
        (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        (CHAT, {"messages": [{"role": "king", "content": ""}]}, "messages[0].role", "assistant"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].type", "text"),
        (CHAT, {"modalities": ["audio"]}, "modalities[0]", "text"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "response_format.json_schema", "needs"),
        (CHAT, schema(HUGE), "response_format", "131,072"),
        (CHAT, schema({"type": "array", "uniqueItems": True}), None, "uniqueItems"),
        (CHAT, schema({}) | {"ignore_eos": True}, None, "ignore_eos"),
        (CHAT, {"tools": [{"type": "function", "function": {"name": "f", "parameters": HUGE}}]}, "tools", "131,072"),
        (CHAT, {"tools": [TOOL, TOOL]}, "tools", "same name"),
        (CHAT, {"tool_choice": "required"}, "tool_choice", "no tool"),
        (CHAT, {"tool_choice": "any", "tools": [TOOL]}, "tool_choice", "auto"),
        (CHAT, {"tool_choice": TOOL}, "tool_choice", "not in tools"),
    ],
)
def test_a_bad_field_gets_400_with_its_cause(server, route, change, param, cause):
    status, body = server.ask(route, USUAL[route] | change | {"stream": True})
    error = check(body)["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert cause in f"{error['message']} {error['code']}"


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"{",
        b"[]",
        b"\xff\xfe{\0}\0",
        b'{"temperature": NaN}',
        b'{"prompt": "\\ud800"}',
        b"[" * 100_000,
        b"9" * 9000,
    ],
    ids=lambda data: repr(data[:20]),
)
def test_a_body_that_is_no_json_object_gets_400(server, data):
    status, body = server.ask(TEXT, data)
    assert (status, "JSON" in check(body)["error"]["message"]) == (400, True)


def test_a_body_may_have_a_bom_nulls_and_any_content_type(server):
    body = json.dumps(USUAL[TEXT] | {"stop": None, "n": None, "audio": None, "top_p": 0}, indent=1).replace(
        "\n", "\r\n"
    )
    assert server.ask(TEXT, body.encode("utf-8-sig"), headers={"content-type": "text/plain"})[0] == 200


def test_a_whole_number_may_have_a_point(server):
    assert server.ask(TEXT, LONG | {"max_tokens": 3.0, "n": 2.0})[1]["usage"]["completion_tokens"] == 6
    assert server.ask(TEXT, LONG | {"max_tokens": 3.5})[0] == 400


def test_a_large_body_is_refused_before_it_has_come(server):
    status, body = server.ask(TEXT, b"", headers={"content-length": str(10**12)})
    assert (status, check(body)["error"]["code"]) == (413, "request_too_large")
    unfinished = server.send(TEXT, method="POST", headers={"transfer-encoding": "chunked"})
    unfinished.send(b"%x\r\n%s\r\n" % (300_001, b" " * 300_001))
    assert answer(unfinished)[0] == 413


@pytest.mark.parametrize(
    ("method", "path", "status"), [("GET", "/v2", 404), ("GET", CHAT, 405), ("GET", "/v1/models/x", 404)]
)
def test_an_unknown_route_gets_an_error_of_the_same_shape(server, method, path, status):
    got, body = server.ask(path, method=method)
    assert (got, list(check(body))) == (status, ["error"])


@pytest.mark.parametrize(
    "given", ["", "secret", "Bearer", "Bearer secre", "Bearer secrets", "Basic secret", "Bearer sécret"]
)
def test_only_health_needs_no_key(server, given):
    for path, body in [(TEXT, USUAL[TEXT]), ("/v1/models", None), ("/metrics", None), ("/openapi.json", None)]:
        status, response = server.ask(path, body, headers={"authorization": given})
        assert (status, check(response)["error"]["code"]) == (401, "invalid_api_key")
    assert server.ask("/health", headers={"authorization": given}) == (200, {"status": "ok"})


def test_the_client_raises_its_own_errors(client):
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model=MODEL, prompt="Hi", n=0)
    assert caught.value.param == "n"


def test_a_full_queue_gets_429_at_once_and_the_rest_share_steps(server, strings, client, offline):
    before, prompts = server.metrics(), [f"prompt {index}" for index in range(6)]
    with strings.hold():
        waiting = [server.send(TEXT, LONG | {"prompt": prompt, "max_tokens": 100, "seed": 1}) for prompt in prompts]
        until(lambda: server.metrics()["requests_in_flight"] == 6)
        with pytest.raises(openai.RateLimitError) as caught:
            client.completions.create(model=MODEL, prompt="Hi")
        assert caught.value.response.headers["retry-after"] == "1"
        assert check(caught.value.response.json())["error"]["type"] == "rate_limit_error"
        server.ask("/health")
    alone = [offline.generate(prompt, SamplingParams(max_tokens=100, seed=1, ignore_eos=True))[0] for prompt in prompts]
    assert [answer(one)[1]["choices"][0]["text"] for one in waiting] == [result.outputs[0].text for result in alone]
    assert server.metrics()["steps_total"] - before["steps_total"] < 6 * 100


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_pages(server, strings, stream):
    before = server.metrics()
    with strings.hold():
        connection = server.send(TEXT, LONG | {"model": "tuned", "n": 2, "stream": stream})
        until(strings.is_held)
        held = server.metrics()
        assert held["kv_pages_free"] < held["kv_pages"]
        assert held["adapter_pages_free"] < held["adapter_pages"]
        connection.close()
        until(lambda: server.metrics()["requests_in_flight"] == 0)
    until(server.is_idle)
    after = server.metrics()
    assert after["generated_tokens_total"] - before["generated_tokens_total"] < 2000
    assert after[f"requests_total {TEXT} 499"] == before.get(f"requests_total {TEXT} 499", 0) + 1


def test_clients_that_stall_hold_no_one_up(server, client):
    """With so narrow a connection, the reader's 900 kB are far more than the kernel buffers."""
    uploads = [server.send(TEXT, b"{", headers={"content-length": "100"}) for _ in range(8)]
    before, sent = server.metrics()["generated_tokens_total"], server.log.count(f"{CHAT} 200")
    request = {"n": 6, "max_tokens": 100, "ignore_eos": True, "logprobs": True, "top_logprobs": 20, "stream": True}
    reader = server.send_narrowly(CHAT, USUAL[CHAT] | request)
    until(lambda: server.metrics()["generated_tokens_total"] == before + 600 and server.is_idle())
    assert client.completions.create(model=MODEL, prompt="Hi", max_tokens=1).usage.completion_tokens == 1
    assert server.log.count(f"{CHAT} 200") == sent
    *chunks, last = answer(reader)[1]
    assert last == "[DONE]"
    assert sum(len((chunk["choices"][0]["logprobs"] or {"content": ()})["content"]) for chunk in chunks) == 600
    for upload in uploads:
        upload.close()


def test_a_step_that_fails_costs_only_its_requests(server, strings, client):
    strings.pull("fail")
    with pytest.raises(openai.InternalServerError, match="the server failed") as caught:
        client.completions.create(model=MODEL, prompt="Hi")
    assert check(caught.value.response.json())["error"]["type"] == "server_error"
    strings.pull("fail")
    with pytest.raises(openai.APIError, match="the server failed"):
        list(client.completions.create(model=MODEL, prompt="Hi", stream=True))
    until(lambda: re.search(f"ERROR POST {TEXT} 500 id={caught.value.request_id} .*a kernel misfired", server.log))
    assert server.ask("/health")[0] == server.ask(TEXT, USUAL[TEXT])[0] == 200


def test_metrics_count_the_work(server):
    before, request = server.metrics(), LONG | {"prompt": "m" * 99, "max_tokens": 10, "cache_salt": "metrics"}
    assert server.ask(TEXT, request)[0] == server.ask(TEXT, request | {"stream": True})[0] == 200
    change = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert (change["prompt_tokens_total"], change["generated_tokens_total"]) == (200, 20)
    assert change["prefix_hit_tokens_total"] == 200 + 18 - change["computed_tokens_total"] > 0
    assert change[f"requests_total {TEXT} 200"] == 2
    assert change["trace_replays_total"] > 0
    assert change["fallbacks_total"] == change["drafted_tokens_total"] == change["accepted_tokens_total"] == 0
    names = [f"{name}_seconds" for name in ("time_to_first_token", "time_per_output_token", "request_duration")]
    assert [change[f"{name}_count"] for name in names] == [2, 2, 2]
    first, each, whole = (change[f"{name}_sum"] for name in names)
    assert min(first, each) > 0
    assert first + 9 * each == pytest.approx(whole)


def test_no_word_of_a_request_reaches_the_log_or_the_metrics(server):
    text = 'planted"} 1\n\x1b[2J%s{0}'
    for change in ({"model": text}, {"prompt": text, "user": text}, {text: 1}, schema({"type": text})):
        assert server.ask(TEXT, USUAL[TEXT] | change)[0] < 500
    assert server.ask("/planted%0Aline")[0] == 404
    assert server.ask("/planted", headers={"authorization": "Bearer planted"})[0] == 401
    assert "planted" not in server.log + server.ask("/metrics")[1]
    assert "secret" not in server.log


def test_a_stream_gets_its_tokens_while_the_request_runs(server, strings):
    strings.say("abc")
    strings.pull("hold after script")
    try:
        with server.send(TEXT, LONG | {"temperature": 0, "stream": True}).getresponse() as response:
            events = [json.loads(response.readline()[6:] + response.readline()) for _ in range(3)]
            assert [event["choices"][0]["text"] for event in events] == ["a", "b", "c"]
            assert server.metrics()["requests_in_flight"] == 1
    finally:
        strings.release("hold after script")
