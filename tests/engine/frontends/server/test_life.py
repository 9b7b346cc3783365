"""How a server starts and ends."""

import asyncio
import json
import select
import signal
import socket
import sys

import pytest

from tests.support.openai_shapes import check
from tests.support.puppet import Puppet, Strings
from tests.support.server_process import PATIENCE, Server, answer, until
from tests.support.tiny_chat_model import save_adapter
from tokenplane import TokenplaneError
from tokenplane_engine.frontends.cli.app import build_app
from tokenplane_engine.frontends.server.app import create_app
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.service import Service, ServiceConfig

TEXT = "/v1/completions"
REQUEST = {"model": "tiny", "prompt": "Hi", "max_tokens": 50, "ignore_eos": True}


@pytest.fixture
def strings(tmp_path):
    return Strings(tmp_path)


@pytest.fixture
def start(tmp_path, folder, strings):
    usual = ("--served-model-name", "tiny", *strings.options)
    return lambda *options: Server(tmp_path, folder, *usual, *options, env=strings.env)


def two_in_flight(server, strings, **more):
    connections = [server.send(TEXT, REQUEST | more | {"stream": stream}) for stream in (False, True)]
    until(lambda: strings.is_held() and server.metrics()["requests_in_flight"] == 2)
    assert select.select([connections[1].sock], [], [], PATIENCE)[0]  # The stream has begun.
    return connections


def is_listening(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) == 0


def assert_both_fail(connections, cause):
    (status, body), (_, events) = map(answer, connections)
    assert status == 503
    assert cause in check(body)["error"]["message"]
    assert cause in check(events[-1])["error"]["message"]


def test_sigterm_lets_the_requests_in_flight_finish(start, strings):
    with start("--drain-timeout", PATIENCE) as server:
        with strings.hold():
            connections = two_in_flight(server, strings)
            server.process.terminate()
            until(lambda: not is_listening(server))
        (_, body), (_, events) = map(answer, connections)
        assert body["usage"]["completion_tokens"] == 50
        assert events.pop() == "[DONE]"
        assert "".join(event["choices"][0]["text"] for event in events) == body["choices"][0]["text"]
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log


def test_requests_that_outlast_the_drain_are_told_so(start, strings):
    with start("--drain-timeout", 0) as server:
        with strings.hold():
            connections = two_in_flight(server, strings, max_tokens=1000, n=64)
            server.process.send_signal(signal.SIGINT)
            until(lambda: "cancelling" in server.log)
        assert_both_fail(connections, "cancelled")
        assert server.process.wait(PATIENCE) == 0


def test_a_lost_device_fails_the_requests_and_ends_the_server(start, strings):
    with start() as server:
        with strings.hold():
            connections = two_in_flight(server, strings)
            strings.pull("lose")
        assert_both_fail(connections, "engine has stopped")
        assert server.process.wait(PATIENCE) == 1
        assert server.log.endswith("error: the card fell off the bus\n")


def test_a_step_that_never_ends_does_the_same(start, strings):
    with start("--step-timeout", 0.5) as server, strings.hold():
        status, body = server.ask(TEXT, REQUEST)
        assert (status, "engine has stopped" in check(body)["error"]["message"]) == (503, True)
        assert server.process.wait(PATIENCE) == 1
        assert "cause='a step took more than the limit of 0.5 seconds'" in server.log


@pytest.mark.slow
def test_so_does_one_that_holds_the_gil(start, strings):
    with start("--step-timeout", 1) as server:
        strings.pull("freeze")
        with pytest.raises(ConnectionError):
            server.ask(TEXT, REQUEST)
        assert server.process.wait(PATIENCE) == 1
        assert "puppet.py" in server.log


async def ask(app, path, body=None):
    """One request straight to the app, whose process stays for as long as the test needs."""
    scope = {"type": "http", "method": "POST" if body else "GET", "path": path, "query_string": b"", "headers": []}
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

    async def send(message):
        sent.append(message)

    await app(scope, incoming.get, send)
    return sent[0]["status"]


@pytest.mark.parametrize(("fault", "step_timeout"), [("lose", PATIENCE), ("hold", 0.05)])
def test_health_turns_red_and_stays_so(folder, tmp_path, fault, step_timeout):
    settings, failures = {"backend": "cpu", "threads": 1, "extensions": [Puppet(tmp_path)]}, []
    with Service(ServiceConfig(model=str(folder), name="tiny", settings=settings)) as service:
        app = create_app(service, ServerConfig(step_timeout=step_timeout), failures.append)
        assert asyncio.run(ask(app, "/health")) == 200
        (tmp_path / fault).touch()
        assert asyncio.run(ask(app, TEXT, REQUEST)) == 503
        assert until(lambda: failures) == [service.failure]
        (tmp_path / fault).unlink()
        assert asyncio.run(ask(app, "/health")) == asyncio.run(ask(app, TEXT, REQUEST)) == 503


def test_a_request_whose_task_is_cancelled_ends(folder, tmp_path, strings):
    """That is how Ray Serve tells of a client that has gone."""

    async def leave(app):
        task = asyncio.create_task(ask(app, TEXT, REQUEST))
        await asyncio.to_thread(until, strings.is_held)
        task.cancel()
        await asyncio.wait([task])

    settings = {"backend": "cpu", "threads": 1, "extensions": [Puppet(tmp_path)]}
    with Service(ServiceConfig(model=str(folder), name="tiny", settings=settings)) as service:
        with strings.hold():
            asyncio.run(leave(create_app(service, ServerConfig())))
        until(lambda: service.llm.stats().running == 0)
        assert service.llm.stats().generated_tokens == 1


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--port", "TAKEN"], "cannot listen on 127.0.0.1 port"),
        (["--port", "70000"], "port must be"),
        (["--host", ""], "host must be"),
        (["--api-key", ""], "api_key must be"),
        (["--api-key", "fine", "--api-key", "a b"], "api_key must be"),
        (["--allowed-origins", "example.com"], "like https://example.com"),
        (["--allowed-origins", "https://example.com/app"], "like https://example.com"),
        (["--allowed-hosts", "https://example.com"], "like example.com"),
        (["--client-timeout", "0"], "client_timeout must be"),
        (["--step-timeout", "0"], "step_timeout must be"),
        (["--log-level", "loud"], "log_level must be one of debug, info, warning, error"),
        (["--log-format", "xml"], "log_format must be one of text, json"),
        (["--lora", "folder"], "NAME=FOLDER"),
        (["--lora", "a=x", "--lora", "a=y"], "twice"),
        (["--lora", "a=x", "--served-model-name", "a"], "own name"),
        (["--lora", "a=/nowhere/at/all"], "no adapter folder"),
        (["--lora", "a=ADAPTER", "--max-lora-rank", "2"], "above max_lora_rank"),
        (["--ray-address", "auto"], "needs --replicas"),
    ],
)
def test_a_bad_option_fails_the_start(folder, tmp_path, options, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, adapter = str(taken.getsockname()[1]), str(save_adapter(tmp_path))
        options = [word.replace("TAKEN", port).replace("ADAPTER", adapter) for word in options]
        with pytest.raises(TokenplaneError, match=cause):
            build_app("serve")(["serve", str(folder), "--backend", "cpu", "--port", "0", *options])


def test_a_missing_extra_is_named(folder, monkeypatch):
    for name in [name for name in sys.modules if name.startswith("tokenplane_engine.frontends.server")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "fastapi", None)
    with pytest.raises(TokenplaneError, match=r"needs fastapi: install tokenplane\[serve\]"):
        build_app("serve")(["serve", str(folder)])
