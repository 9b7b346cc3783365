"""The page about agents: its examples run, and it names every field."""

import re

from tests.support.paths import ROOT
from tokenplane_engine.frontends.routes import ROUTES

PAGE = (ROOT / "docs" / "agents.md").read_text(encoding="utf-8")


def test_the_examples_run(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    responses, messages = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    for example, path in ((responses, "/v1/responses"), (messages, "/v1/messages")):
        before = server.metrics()["generated_tokens_total"]
        exec(example.replace("http://127.0.0.1:8000", server.url).replace("unused", server.key), {"__name__": "page"})
        assert server.metrics()["generated_tokens_total"] > before, path


def test_every_field_is_named():
    responses, messages = PAGE.split("\n## Responses\n")[1].split("\n## Messages\n")
    for path, section in (("/v1/responses", responses), ("/v1/messages", messages)):
        assert [name for name in ROUTES[path].body.model_fields if f"`{name}`" not in section] == []
