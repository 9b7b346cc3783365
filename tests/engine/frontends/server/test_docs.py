"""The server's page: its examples run, and it names every option, field and metric."""

import inspect
import re

from tests.support.paths import ROOT
from tests.support.server_process import until
from tokenplane_engine.frontends.cli.options import engine_options
from tokenplane_engine.frontends.cli.serve import serve
from tokenplane_engine.frontends.routes import ROUTES

DOCS = ROOT / "docs"
PAGE = "".join((DOCS / name).read_text(encoding="utf-8") for name in ("server.md", "api.md"))


def test_the_examples_run(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    examples = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    before = server.log.count("/v1/chat/completions 200")
    for example in examples:
        exec(example.replace("http://127.0.0.1:8000", server.url).replace("unused", server.key), {"__name__": "page"})
    until(lambda: server.log.count("/v1/chat/completions 200") == before + len(examples) > before)


def test_every_route_and_every_field_for_retrieval_is_named():
    page = (DOCS / "retrieval.md").read_text(encoding="utf-8")
    fields = [name for path in ("/v1/embeddings", "/v1/rerank") for name in ROUTES[path].body.model_fields]
    assert [name for name in fields if f"`{name}`" not in page] == []
    assert [path for path in ROUTES if f"`POST {path}`" not in PAGE] == []


def test_every_option_field_and_metric_is_named(server):
    shared = inspect.signature(engine_options(lambda model, settings: None)).parameters
    options = [f"--{name.replace('_', '-')}" for name in inspect.signature(serve).parameters if name not in shared]
    bodies = [ROUTES[path].body for path in ("/v1/chat/completions", "/v1/completions")]
    fields = [name for body in bodies for name in body.model_fields]
    metrics = re.findall(r"^# TYPE tokenplane_(\w+)(?<!_created) ", server.ask("/metrics")[1], re.MULTILINE)
    assert [name for name in options + fields + metrics if not re.search(rf"`{name}[` ]", PAGE)] == []
