"""No request keeps the server from another, and no client holds its memory for good."""

import asyncio
import json
import signal
import socket
import threading
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.server_process import PATIENCE, Server, answer, until
from tokenplane_engine import SamplingParams
from tokenplane_engine.frontends.openai import completions
from tokenplane_engine.frontends.openai.answer import ReadyAnswer
from tokenplane_engine.frontends.openai.bounds import check_containers, within_bounds
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.openai.schema import ChatBody, read_body
from tokenplane_engine.frontends.server import connections
from tokenplane_engine.frontends.server.app import create_app
from tokenplane_engine.frontends.server.body_reader import BodyReader
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.server.responses import json_text
from tokenplane_engine.frontends.service import Service, ServiceConfig

TEXT = "/v1/completions"
SMALL = {"model": "tiny", "prompt": "Hi", "max_tokens": 1}
LARGE = SMALL | {"prompt": "x" * 380, "n": 16, "echo": True, "logprobs": 20, "ignore_eos": True}
"""Its response is about 4 MB."""


@pytest.fixture
def app(folder):
    with Service(ServiceConfig(model=str(folder), name="tiny", settings={"backend": "cpu", "threads": 1})) as service:
        yield create_app(service, ServerConfig())


async def post(app, body, path=TEXT):
    """The messages that the application sends."""
    scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": []}
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    async def send(message):
        sent.append(message)

    await asyncio.wait_for(app(scope, incoming.get, send), PATIENCE)
    return sent


@pytest.mark.parametrize("stream", [False, True])
def test_other_requests_go_on_while_a_large_response_is_made_and_it_comes_in_slices(app, monkeypatch, stream):
    reached, released, choice = threading.Event(), threading.Event(), completions.CompletionJob.choice

    def held(job, *arguments):
        if job.params.n > 1:
            reached.set()
            assert released.wait(PATIENCE)
        return choice(job, *arguments)

    async def both():
        large = asyncio.create_task(post(app, LARGE | {"stream": stream}))
        await asyncio.to_thread(reached.wait, PATIENCE)
        assert (await post(app, SMALL | {"stream": True}))[-1]["body"].endswith(b"[DONE]\n\n")
        released.set()
        return [message["body"] for message in (await large)[1:]]

    monkeypatch.setattr(completions.CompletionJob, "choice", held)
    slices = asyncio.run(both())
    assert max(map(len, slices)) < 256 << 10 < sum(map(len, slices)) / 8
    texts = b"".join(slices).split(b"data: ")[1:-1] if stream else [b"".join(slices)]
    choices = [choice for text in texts for choice in json.loads(text)["choices"]]
    assert [len(choice["logprobs"]["tokens"]) for choice in choices] == [1 + 380 + 1] * 16


def test_a_small_request_is_taken_in_while_large_ones_wait(app, monkeypatch):
    released, submit, taken = threading.Event(), Service.submit, []

    def held(service, route, body, *more, **keywords):
        if len(body["prompt"]) > 100:
            taken.append(body)
            assert released.wait(PATIENCE)
        return submit(service, route, body, *more, **keywords)

    async def all_of_them():
        large = [asyncio.create_task(post(app, SMALL | {"prompt": "x" * 10**6})) for _ in range(8)]
        await asyncio.to_thread(until, lambda: len(app.state.in_flight) == 8 and len(taken) == 2)
        assert (await post(app, SMALL))[0]["status"] == 200
        assert len(taken) == 2
        released.set()
        return [sent[0]["status"] for sent in await asyncio.gather(*large)]

    monkeypatch.setattr(Service, "submit", held)
    assert asyncio.run(all_of_them()) == [400] * 8


def message_with(part):
    return {"messages": [{"role": "user", "content": [part]}]}


def test_a_small_body_that_asks_for_much_work_takes_its_turn_with_the_large_ones(app, monkeypatch):
    def name_the_thread(*_, **__):
        return ReadyAnswer({"thread": threading.current_thread().name})

    def is_with_large(path, body):
        return b"heavy-intake" in asyncio.run(post(app, body, path))[-1]["body"]

    monkeypatch.setattr(Service, "submit", name_the_thread)
    assert is_with_large("/rerank", {"query": "a" * 500, "documents": ["b"] * 2000})
    assert not is_with_large("/rerank", {"query": "a" * 50, "documents": ["b" * 500] * 100})
    assert not is_with_large("/rerank", {"query": 1, "documents": None})
    assert not is_with_large("/rerank", [])
    assert is_with_large("/v1/chat/completions", message_with({"type": "image_url"}))
    assert is_with_large("/v1/responses", {"input": [{"output": [{"type": "input_image"}]}]})
    assert is_with_large("/v1/messages", message_with({"type": "image"}))
    assert not is_with_large("/v1/messages", message_with({"type": "text", "text": '{"type": "image"}'}))


def test_the_prompts_of_one_request_get_one_share_of_the_engine(server, strings):
    many = {"model": "org/tiny", "prompt": [str(index) for index in range(64)], "max_tokens": 900, "ignore_eos": True}
    with strings.hold():
        hog = server.send(TEXT, many)
        until(strings.is_held)
        short = server.send(TEXT, SMALL | {"model": "org/tiny"})
    assert answer(short)[0] == 200
    assert server.metrics()["waiting_sequences"] > 8
    hog.close()


def test_a_flood_of_messages_is_refused_before_the_template_runs():
    with pytest.raises(ApiError, match=r"messages: .*at most 16384"):
        read_body(ChatBody, {"model": "tiny", "messages": [{"role": "user", "content": ""}] * 120_000})


def test_a_flood_of_arrays_is_refused_before_it_is_parsed(app):
    start, body = asyncio.run(post(app, SMALL | {"prompt": [[]] * 900_000}))
    assert start["status"] == 400
    assert b"over 100,000 JSON arrays and objects" in body["body"]


@pytest.mark.parametrize("text", ["", "\\", '"', '\\"[', '{"\\\\'])
def test_brackets_in_a_string_do_not_count_as_arrays(text):
    check_containers(json.dumps([text, text + "[" * 100_000, *[[]] * 99_999]))
    with pytest.raises(ApiError, match="over 100,000"):
        check_containers(json.dumps([text, *[[]] * 100_000]))


def test_a_request_with_no_max_tokens_is_cut_at_the_bound_only_if_that_leaves_plenty():
    assert within_bounds(SamplingParams(logprobs=20), 1, 131_072).max_tokens == 2**20 // 21
    assert within_bounds(SamplingParams(logprobs=20), 1, 8192).max_tokens is None
    assert within_bounds(SamplingParams(n=128), 1, 131_072).max_tokens is None
    with pytest.raises(ApiError, match="set max_tokens to 390 or less"):
        within_bounds(SamplingParams(logprobs=20, n=128), 1, 131_072)


JSON = st.recursive(
    st.none() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner).map(lambda items: items * 40) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=5,
)


@given(JSON)
def test_json_in_parts_is_the_same_json(value):
    assert "".join(json_text({"a": iter([value, value])})) == json.dumps({"a": [value, value]}, separators=(",", ":"))


def test_an_offer_to_upgrade_to_http_2_is_passed_over(server):
    """These are the headers of Java's client."""
    headers = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": "AAEAAEAAAAIAAAAB"}
    body = SMALL | {"model": "org/tiny"}
    connection = server.send(TEXT, body, headers=headers)
    assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 1
    connection.request("POST", TEXT, json.dumps(body), headers | {"authorization": f"Bearer {server.key}"})
    assert answer(connection)[0] == 200
    assert "upgrade" not in server.log


def is_dropped(sock):
    """Read whatever was sent before, and say whether the response was cut short."""
    sock.settimeout(PATIENCE)
    data = b""
    try:
        while part := sock.recv(1 << 16):
            data += part
    except ConnectionResetError:
        return True
    return not data.endswith(b"0\r\n\r\n")


def test_clients_that_stop_sending_or_reading_are_dropped_and_a_waiting_one_is_not(folder, tmp_path):
    with Server(tmp_path, folder, "--served-model-name", "tiny", "--client-timeout", 1) as server:
        kept_alive = server.send("/health")
        kept_alive.getresponse().read()
        readers = [server.send_narrowly(TEXT, LARGE | {"stream": stream}) for stream in (False, True)]
        silent, unfinished = (socket.create_connection(("127.0.0.1", server.port)) for _ in range(2))
        unfinished.sendall(b"POST /v1/completions HTTP/1.1\r\n")
        assert server.ask(TEXT, b"{", headers={"content-length": "100"})[0] == 408
        until(lambda: server.log.count(f"{TEXT} 499") == 2)
        for sock in (silent, unfinished, *(reader.sock for reader in readers)):
            with sock:
                assert is_dropped(sock)
        kept_alive.request("GET", "/health")
        assert answer(kept_alive)[0] == 200
        assert "Traceback" not in server.log


def test_the_backlog_of_clients_that_do_not_read_is_bounded(folder, tmp_path):
    """Each holds about 0.8 to 1 MB, by how full its socket is. So two always fit the limit, and three never do."""
    (tmp_path / "sitecustomize.py").write_text(
        "import tokenplane_engine.frontends.server.connections as connections\n"
        "connections.MAX_BACKLOG_BYTES = 2_200_000\n"
    )
    with Server(tmp_path, folder, "--served-model-name", "tiny", env={"PYTHONPATH": str(tmp_path)}) as server:
        readers = [server.send_narrowly(TEXT, LARGE | {"stream": True}) for _ in range(4)]
        until(lambda: server.log.count(f"{TEXT} 499") == 2)
        assert server.log.count("dropping a client that does not read") == 2
        for reader in readers:
            reader.close()


def test_only_stalled_clients_count_against_the_backlog_and_the_largest_goes_first():
    def client(stalled_seconds, mebibytes):
        return Mock(stalled_seconds=stalled_seconds, held_bytes=lambda: mebibytes << 20)

    clients = [client(0, 900), client(5, 100), client(5, 120), client(5, 110)]
    connections.sweep(clients, timeout=60)
    assert [one.drop.called for one in clients] == [False, False, True, False]


def test_large_bodies_that_never_end_keep_out_no_small_one():
    uploads, scope = BodyReader(ServerConfig(max_body_bytes=100_000)), {"headers": []}

    def upload(size, *, ends):
        incoming = asyncio.Queue()
        incoming.put_nowait({"type": "http.request", "body": b" " * size, "more_body": not ends})
        return asyncio.create_task(uploads.read(scope, incoming.get))

    async def flood():
        stalled = [upload(100_000, ends=False) for _ in range(64)]
        with pytest.raises(ApiError, match="too many large bodies"):
            await upload(100_000, ends=True)
        assert len(await upload(1000, ends=True)) == 1000
        stalled[0].cancel()
        await asyncio.wait(stalled[:1])
        assert len(await upload(100_000, ends=True)) == 100_000
        with uploads.parsing(b" " * 100_000), pytest.raises(ApiError, match="too many large bodies"):
            await upload(100_000, ends=True)

    asyncio.run(flood())


@pytest.mark.parametrize(
    ("parts", "fits"),
    [
        ([{"url": "data:image/png;base64," + "A" * 2000}, "a" * 900, {"data": "A/" * 1000}], True),
        (["a" * 500, {"url": "data:image/png;base64," + "A" * 2000}, "a" * 500], False),
        ([{"data": [1] * 2000}], False),
        ([{"data": "A"}] * 200, False),
    ],
)
def test_only_pictures_may_take_a_body_over_the_limit(parts, fits):
    reader = BodyReader(ServerConfig(max_body_bytes=1000, max_picture_bytes=9000), takes_pictures=True)
    with nullcontext() if fits else pytest.raises(ApiError, match="1,000 bytes, and 9,000 more for pictures"):
        reader.check_text(json.dumps(parts).encode())


@pytest.mark.parametrize("signals", [[signal.SIGTERM], [signal.SIGINT, signal.SIGINT]], ids=["drain", "forced"])
def test_a_client_that_never_reads_leaves_no_traceback_at_the_end(folder, tmp_path, signals):
    with Server(tmp_path, folder, "--served-model-name", "tiny", "--drain-timeout", 0) as server:
        reader = server.send_narrowly(TEXT, LARGE | {"stream": True})
        until(lambda: server.metrics()["generated_tokens_total"] == 16)
        for number in signals:
            server.process.send_signal(number)
            until(lambda: "draining" in server.log)
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log
        reader.close()
