"""What an operator sees: request ids, the log, the metrics' labels, and whose fault an error is."""

import asyncio
import json
import re
import shutil
import socket

import pytest

from tests.support.server_process import until
from tokenplane import InvalidInputError, UnsupportedError, hookimpl
from tokenplane_engine.frontends.openai.call import Call
from tokenplane_engine.frontends.server.app import create_app
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.server.logs import logging_to_stderr
from tokenplane_engine.frontends.service import Service, ServiceConfig

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SECRET = "planted words"
PROMPT_TOKENS = 1 + len(SECRET)  # The start token, and one for each byte.
REQUEST = {"model": "tiny", "prompt": SECRET, "max_tokens": 3, "ignore_eos": True}
TALK = {"model": "tiny", "messages": [{"role": "user", "content": SECRET}], "max_tokens": 1}


class Saboteur:
    error = None

    @hookimpl(wrapper=True)
    def read(self):
        error, self.error = self.error, None
        if error:
            raise error
        return (yield)


SABOTEUR = Saboteur()


def open_service(folder, **settings):
    settings |= {"backend": "cpu", "threads": 1, "num_blocks": 64, "trace": "none", "extensions": [SABOTEUR]}
    return Service(ServiceConfig(model=str(folder), name="tiny", settings=settings))


@pytest.fixture(scope="module")
def service(folder):
    with open_service(folder) as opened:
        yield opened


@pytest.fixture
def ask(capsys):
    """One request straight to an application. Gives the status, the body's text, and the log's lines."""

    def run(service, path, body=None, **config):
        config = ServerConfig(**{"log_format": "json"} | config)
        headers = [(b"x-request-id", b"mine-1")]
        scope = {"type": "http", "method": "POST" if body else "GET", "path": path, "query_string": b""}
        incoming, sent = asyncio.Queue(), []
        incoming.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})

        async def send(message):
            sent.append(message)

        with logging_to_stderr(config):
            asyncio.run(create_app(service, config)(scope | {"headers": headers}, incoming.get, send))
        assert dict(sent[0]["headers"])[b"x-request-id"] == b"mine-1"
        log = capsys.readouterr().err
        assert "planted" not in log
        text = b"".join(message["body"] for message in sent[1:]).decode()
        return sent[0]["status"], text, [json.loads(line) for line in log.splitlines()]

    return run


def id_of(server, *request, **more):
    connection = server.send(*request, **more)
    with connection.getresponse() as response:
        response.read()
    connection.close()
    (request_id,) = response.headers.get_all("x-request-id")
    assert response.headers["request-id"] == request_id
    return response.status, request_id


@pytest.mark.parametrize(
    ("path", "body", "headers", "status"),
    [
        (TEXT, REQUEST | {"model": "org/tiny"}, {}, 200),
        (TEXT + "?beta=true", REQUEST | {"model": "org/tiny", "stream": True}, {}, 200),
        (TEXT, b"{", {}, 400),
        (TEXT, REQUEST, {}, 404),
        (TEXT, None, {}, 405),
        (TEXT, b"", {"content-length": "999999999"}, 413),
        ("/v1/models", None, {"authorization": ""}, 401),
        ("/v1/models", None, {"authorization": "Bearer other", "x-api-key": "secret"}, 200),
        ("/nowhere", None, {}, 404),
        ("/health", None, {}, 200),
        ("/metrics", None, {}, 200),
    ],
    ids=str,
)
def test_every_response_has_an_id_and_one_line_in_the_log(server, path, body, headers, status):
    assert id_of(server, path, body, headers=headers | {"x-request-id": "Root=1-5f;a"}) == (status, "Root=1-5f;a")
    _, made = id_of(server, path, body, headers=headers)
    assert re.fullmatch("req_[0-9a-f]{24}", made)
    if path not in ("/health", "/metrics"):
        until(lambda: server.log.count(f" {status} id={made} ") == 1)


@pytest.mark.parametrize("given", ["", "two words", "x" * 129, "é", 'a"b', "<b>", "\x1b[2J"])
def test_an_id_that_is_not_sane_is_replaced(server, given):
    assert id_of(server, "/v1/models", headers={"x-request-id": given})[1].startswith("req_")


def test_what_is_not_http_gets_an_id_too(server):
    with socket.create_connection(("127.0.0.1", server.port)) as sock, sock.makefile("rb") as reply:
        sock.sendall(b"hello\r\n\r\n")
        made = re.search(r"x-request-id: (\w+)", reply.read().decode())[1]
    assert f"400 id={made} " in server.log


def test_a_line_has_the_id_the_model_and_the_counts(service, ask):
    _, text, (line,) = ask(service, TEXT, REQUEST)
    assert json.loads(text)["usage"]["prompt_tokens"] == PROMPT_TOKENS
    expected = {"level": "info", "request_id": "mine-1", "method": "POST", "route": TEXT, "status": 200}
    expected |= {"model": "tiny", "prompt_tokens": PROMPT_TOKENS, "completion_tokens": 3}
    assert expected.items() <= line.items()
    assert line.keys() - expected.keys() == {"time", "message", "seconds"}


@pytest.mark.parametrize(
    ("change", "model", "cause"),
    [
        ({"model": SECRET}, None, "model_not_found in model$"),
        ({SECRET: 1}, "tiny", "unknown_parameter, at "),
        ({"logit_bias": {SECRET: 1}}, "tiny", "invalid_value in logit_bias, at "),
        ({"prompt": SECRET * 999}, "tiny", r"context_length_exceeded, at text/prompts.py:\d+$"),
    ],
)
def test_a_refusal_is_logged_with_a_cause_that_quotes_nothing(service, ask, change, model, cause):
    _, _, (line,) = ask(service, TEXT, REQUEST | change)
    assert (line["level"], line.get("model")) == ("warning", model)
    assert re.match(cause, line["cause"])


@pytest.mark.parametrize(("level", "lines"), [("debug", 4), ("info", 3), ("WARNING", 2), ("error", 1)])
def test_the_level_chooses_the_lines(service, ask, level, lines):
    written = [ask(service, path, log_level=level)[2] for path in ("/health", "/v1/models", "/nowhere")]
    SABOTEUR.error = RuntimeError()
    written.append(ask(service, TEXT, REQUEST, log_level=level)[2])
    assert list(map(len, written)) == [0] * (4 - lines) + [1] * lines


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [InvalidInputError, UnsupportedError, OSError])
def test_a_failed_step_is_never_the_clients_fault_and_shows_no_path(service, ask, kind, stream):
    SABOTEUR.error = kind("cannot read /srv/models/weights")
    status, text, (line,) = ask(service, TEXT, REQUEST | {"stream": stream})
    assert (status, line["status"], line["level"]) == (200 if stream else 500, 500, "error")
    assert "server_error" in text
    assert "/srv" not in text
    assert "cannot read /srv/models/weights" in line["cause"]


def test_an_exception_in_a_step_that_quotes_a_value_is_logged_without_it(service, ask):
    SABOTEUR.error = KeyError(SECRET)
    _, _, (line,) = ask(service, TEXT, REQUEST)
    assert line["cause"] == "a step on cpu failed: KeyError"


@pytest.mark.parametrize(
    ("owner", "name", "path", "body"),
    [
        (Service, "submit", TEXT, REQUEST),
        (Call, "chunks", TEXT, REQUEST | {"stream": True}),
        (Service, "models", "/v1/models", None),
    ],
)
@pytest.mark.parametrize("kind", [RuntimeError, FileNotFoundError])
def test_a_crash_is_logged_with_its_frames_and_not_its_message(
    service, ask, monkeypatch, owner, name, path, body, kind
):
    def crash(*_, **__):
        raise kind(SECRET)

    monkeypatch.setattr(owner, name, crash)
    _, text, (line,) = ask(service, path, body)
    assert json.loads(text.removeprefix("data: "))["error"]["type"] == "server_error"
    assert (line["status"], line["cause"]) == (500, f"an unexpected {kind.__name__}")
    assert re.search(rf"test_operating.py:\d+ crash > {kind.__name__}$", line["traceback"])


@pytest.mark.parametrize(
    ("template", "status", "cause"),
    [
        ("{% for m in messages %}", 500, "not valid Jinja"),
        ("{{ messages[0].content + missing.name }}", 500, "'missing' is undefined"),
        ("{{ raise_exception(messages[0].content) if 'words' in messages[0].content else 'ok' }}", 400, "invalid"),
    ],
)
def test_a_broken_template_is_the_servers_fault(folder, tmp_path, ask, template, status, cause):
    (shutil.copytree(folder, tmp_path / "model") / "chat_template.jinja").write_text(template)
    with open_service(tmp_path / "model") as service:
        got, text, (line,) = ask(service, CHAT, TALK)
    assert (got, str(tmp_path) in text) == (status, False), text
    assert cause in line["cause"]


def test_metrics_are_labelled_only_with_served_names(server):
    key = f"requests_total {TEXT} 200"
    before = {name: server.metrics(name) for name in ("tuned", "org/tiny")}
    for name in ("tuned", "planted"):
        server.ask(TEXT, REQUEST | {"model": name})
    tuned, base = server.metrics("tuned"), server.metrics("org/tiny")
    assert tuned[key] == before["tuned"].get(key, 0) + 1
    assert tuned["prompt_tokens_total"] == before["tuned"]["prompt_tokens_total"] + PROMPT_TOKENS
    assert base.get(key) == before["org/tiny"].get(key)
    assert base["generated_tokens_total"] == before["org/tiny"]["generated_tokens_total"] + 3
    assert set(re.findall(r'model="(.*?)"', server.ask("/metrics")[1])) == {"", "tuned", "org/tiny"}
