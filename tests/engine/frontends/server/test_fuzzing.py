"""No request gets a 5xx: neither those that schemathesis makes from the server's schema, nor odd schemas in one."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.replies import SIGNS, choices, open_service, template_with, tokenizer_of, tool
from tests.support.server_process import Server, until
from tests.support.tiny_encoders import save_encoder
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.routes import ROUTES

pytestmark = pytest.mark.slow
MODELS = {"generate": ["tiny"], "embed": ["e"], "score": ["r"], None: ["tiny", "e"]}
MAXIMA = {
    "n": 3,
    "min_tokens": 20,
    "stop_token_ids": 300,
    "tokens": 300,
    "dimensions": 80,
    "truncate_prompt_tokens": 90,
}


def limit(schema, maximum):
    """Bound each integer in a field's schema."""
    if schema.get("type") == "integer":
        schema["maximum"] = maximum
    for inner in [*schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else ())]:
        limit(inner, maximum)


def forms_of_tokenize(schema):
    """It takes a prompt, or else messages with a chat's fields. Its schema does not say so."""
    fields = schema["properties"]
    plain = {name: fields[name] for name in ("model", "add_special_tokens", "return_token_strs")}
    yield schema | {"properties": plain | {"prompt": {"type": "string"}}, "required": ["prompt"]}
    yield schema | {"properties": fields | {"prompt": {"type": "null"}}, "required": ["messages"]}


def test_schemathesis_finds_no_server_error(folder, tmp_path):
    options = ["--served-model-name", "tiny", "--max-model-len", 192]
    options += ["--embedding-model", f"e={save_encoder(tmp_path / 'e')}"]
    options += ["--rerank-model", f"r={save_encoder(tmp_path / 'r', scores=True)}"]
    with Server(tmp_path, folder, *options, key="secret") as server:
        document = server.ask("/openapi.json")[1]
        # Left to chance, next to no request would name the model or stay in the vocabulary, and none would run.
        for route in ROUTES.values():
            body = document["components"]["schemas"][route.body.__name__]["properties"]
            body["model"] = {"enum": MODELS[route.task]}
            for name in body.keys() & MAXIMA.keys():
                limit(body[name], MAXIMA[name])
        schemas = document["components"]["schemas"]
        schemas["TokenizeBody"] = {"anyOf": list(forms_of_tokenize(schemas["TokenizeBody"]))}
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        options = ["--url", server.url, "--header", "Authorization: Bearer secret", "--checks", "not_a_server_error"]
        options += ["--seed", "1", "--max-examples", "150", "--phases", "coverage,fuzzing", "--no-color"]
        options += ["--suppress-health-check", "all", "--request-timeout", "120", "--generation-database", "none"]
        command = [sys.executable, "-m", "schemathesis.cli", "run", "openapi.json", *options]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        until(server.is_idle)
        counts = {name: count for name, count in server.metrics().items() if name.startswith("requests_total")}
        print(counts)
        assert not [name for name in counts if name.split()[-1].startswith("5")]  # Those inside a stream too.
        for route in ROUTES:
            least = 30 if route.endswith("completions") else 10
            assert min(counts[f"requests_total {route} {status}"] for status in (200, 400)) >= least, route
        assert " ERROR " not in server.log


KEYWORDS = "type properties required items enum const anyOf oneOf allOf $ref $defs pattern format minimum maxItems"
WORDS = st.sampled_from(["string", "object", "array", "integer", "#", "#/$defs/a", "a", '"\n', "date", "\x7f\0", "é"])
JSON = st.recursive(
    WORDS | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from([*KEYWORDS.split(), "a"]), inner, max_size=3)
    ),
    max_leaves=8,
)


@pytest.mark.parametrize("family", ["hermes", "xml", "glm", "gemma", "olmo"])
def test_any_parameters_are_enforced_or_refused(tmp_path, family):
    outcomes = set()

    @settings(max_examples=300)
    @given(
        st.dictionaries(WORDS, JSON, max_size=2), st.dictionaries(st.sampled_from(KEYWORDS.split()), JSON, max_size=1)
    )
    def call(properties, more):
        tools = [tool("f", {"properties": properties, "required": list(properties)} | more)]
        try:
            json.dumps(choices(service, tools=tools, tool_choice="required", max_tokens=60), allow_nan=False)
            outcomes.add(200)
        except ApiError as error:
            outcomes.add(error.status)

    with open_service(tmp_path, template_with(SIGNS[family].replace("</think>", "")), tokenizer_of(family)) as service:
        call()
    assert outcomes == {200, 400}
