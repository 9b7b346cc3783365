"""Who may use the server, and who shares cached prefixes."""

import asyncio
import json

import pytest

from tests.support.openai_shapes import check
from tests.support.server_process import Server
from tokenplane_engine.frontends.server.app import create_app
from tokenplane_engine.frontends.server.config import ServerConfig
from tokenplane_engine.frontends.service import Service, ServiceConfig

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
REQUEST = {"model": "tiny", "prompt": "Hi", "max_tokens": 1}
PAGE = "https://app.example"
KEY = {"authorization": "Bearer k"}


@pytest.fixture(scope="module")
def service(folder):
    with Service(ServiceConfig(model=str(folder), name="tiny", settings={"backend": "cpu", "threads": 1})) as opened:
        yield opened


def ask(service, config, headers, method="POST", path=TEXT):
    """(status, headers) from the application itself, so that nothing listens on the address that it is given."""
    headers = [(name.encode(), value.encode()) for name, value in ({"host": "127.0.0.1:8000"} | headers).items()]
    scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": headers}
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": json.dumps(REQUEST).encode()})

    async def send(message):
        sent.append(message)

    asyncio.run(create_app(service, ServerConfig(**config))(scope, incoming.get, send))
    return sent[0]["status"], {name.decode(): value.decode() for name, value in sent[0]["headers"]}


@pytest.mark.parametrize(
    ("config", "headers", "status"),
    [
        ({}, {}, 200),
        *(({}, {"host": host}, 200) for host in ("localhost", "LocalHost.:9", "[::1]:8000", "127.0.0.2")),
        *(({}, {"host": host}, 403) for host in ("evil.example:8000", "localhost.evil.example", "0.0.0.0:8000")),
        ({}, {"host": "127.0.0.1.evil.example"}, 403),
        ({}, {"origin": "http://127.0.0.1:8000"}, 200),
        *(({}, {"origin": origin}, 403) for origin in (PAGE, "null", "", "http://127.0.0.1:3000")),
        ({"host": "localhost"}, {"host": "evil.example"}, 403),
        ({"host": "0.0.0.0"}, {"host": "llm.example"}, 200),
        ({"host": "0.0.0.0"}, {"origin": PAGE}, 403),
        ({"host": "0.0.0.0"}, {"host": "evil.example", "origin": "http://evil.example"}, 403),
        ({"host": "0.0.0.0", "allowed_hosts": ["llm.example"]}, {"host": "evil.example"}, 403),
        ({"host": "0.0.0.0", "allowed_hosts": ["llm.example"]}, {"host": "192.0.2.1:8000"}, 200),
        ({"allowed_hosts": ["a.example,LLM.example:443"]}, {"host": "llm.example:8443"}, 200),
        ({"allowed_hosts": ["llm.example"]}, {"host": "llm.example", "origin": "https://llm.example"}, 200),
        ({"allowed_hosts": ["llm.example"]}, {"host": "localhost"}, 200),
        ({"allowed_hosts": ["llm.example"]}, {"origin": PAGE}, 403),
        ({"allowed_hosts": ["*"]}, {"host": "any.example"}, 200),
        ({"allowed_hosts": ["*"]}, {"host": "evil.example", "origin": "http://evil.example"}, 403),
        ({"allowed_origins": ["HTTPS://App.Example:443/"]}, {"origin": PAGE}, 200),
        ({"allowed_origins": [PAGE]}, {"origin": f"{PAGE}.evil.example"}, 403),
        ({"allowed_origins": [PAGE]}, {"origin": PAGE, "host": "evil.example"}, 403),
        ({"allowed_origins": ["*"]}, {"origin": PAGE}, 200),
        ({"api_keys": ("k",)}, KEY | {"origin": PAGE, "host": "llm.example"}, 200),
        ({"api_keys": ("k",)}, {"origin": PAGE}, 401),
    ],
    ids=str,
)
def test_a_server_with_no_key_refuses_foreign_origins_and_hosts(service, config, headers, status):
    assert ask(service, config, headers)[0] == status


def test_only_an_allowed_origin_passes_the_preflight_and_can_read_responses(service):
    config = {"api_keys": ("k",), "allowed_origins": [PAGE]}
    asked = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-stainless-os"}
    status, headers = ask(service, config, asked | {"origin": PAGE}, "OPTIONS")
    assert (status, headers["access-control-allow-origin"]) == (200, PAGE)
    assert headers["access-control-allow-headers"] == "authorization,x-stainless-os"
    for key, expected in ((KEY, 200), ({}, 401)):
        status, headers = ask(service, config, key | {"origin": PAGE})
        assert (status, headers["access-control-allow-origin"], headers["vary"]) == (expected, PAGE, "Origin")
        assert "x-request-id" in headers["access-control-expose-headers"]
    for method in ("OPTIONS", "POST"):
        for its_config in (config, {}):
            _, headers = ask(service, its_config, KEY | asked | {"origin": "https://evil.example"}, method)
            assert "access-control-allow-origin" not in headers


def test_the_options_open_a_real_server(folder, tmp_path):
    options = ["--served-model-name", "tiny", "--allowed-origins", PAGE, "--allowed-hosts", "llm.example"]
    with Server(tmp_path, folder, *options) as server:
        assert server.ask(TEXT, REQUEST, headers={"origin": PAGE, "host": "llm.example"})[0] == 200
        for name, option in (("origin", "--allowed-origins"), ("host", "--allowed-hosts")):
            for path, body in ((TEXT, REQUEST), ("/v1/models", None), ("/metrics", None)):
                status, answer = server.ask(path, body, headers={name: "evil.example"})
                assert (status, option in check(answer)["error"]["message"]) == (403, True)
        assert server.metrics()["generated_tokens_total"] == 1


def test_each_key_is_let_in_and_has_prefixes_of_its_own(folder, tmp_path):
    with Server(tmp_path, folder, "--served-model-name", "tiny", "--api-key", "a", "--api-key", "b") as server:
        hits = []
        for server.key in "aba":
            assert server.ask(TEXT, REQUEST | {"prompt": "secret " * 20})[0] == 200
            hits.append(server.metrics()["prefix_hit_tokens_total"])
        assert hits[0] == hits[1] == 0 < hits[2]
        assert server.ask(TEXT, REQUEST, headers={"authorization": "Bearer c"})[0] == 401


@pytest.mark.parametrize("field", ["user", "safety_identifier", "prompt_cache_key", "cache_salt"])
def test_callers_that_a_field_tells_apart_share_no_prefix(service, field):
    def is_hit(**fields):
        before = service.llm.stats().prefix_hit_tokens
        messages = [{"role": "user", "content": f"{field} " * 20}]
        service.submit(CHAT, {"model": "tiny", "messages": messages, "max_tokens": 1} | fields).result()
        return service.llm.stats().prefix_hit_tokens > before

    assert [is_hit(**{field: name}) for name in ("ann", "bob", "ann")] == [False, False, True]
    assert [is_hit(), is_hit()] == [False, True]
    assert not is_hit(**{"cache_salt" if field == "user" else "user": "ann"})
