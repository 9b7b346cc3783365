"""Embeddings and reranking through the API, against transformers on tiny models."""

import base64
import shutil

import attrs
import numpy as np
import openai
import pytest

from tests.support.batch_files import config, read_records, write_lines
from tests.support.puppet import Puppet, Strings
from tests.support.server_process import Server, until
from tests.support.tiny_encoders import POSITIONS, WIDTH, Oracle, add_modules, save_decoder_embedder, save_encoder, unit
from tokenplane import InvalidInputError, TokenplaneError
from tokenplane_engine.frontends.batch.job import run_job
from tokenplane_engine.frontends.cli.app import build_app
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.service import Service, ServiceConfig, SideModel

EMBED, RERANK, CHAT = "/v1/embeddings", "/v1/rerank", "/v1/chat/completions"
TEXTS = ["a cat sat", "dogs, 2 of them!", "x", "the longest text of all the four"]
QUERY, LONG = "where is the cat?", "word " * 100
TOLERANCE = 1e-4
CPU = {"backend": "cpu", "threads": 1}


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return add_modules(save_encoder(tmp_path_factory.mktemp("e")), {"pooling_mode_mean_tokens": True}, "Normalize")


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("r"), scores=True)


@pytest.fixture(scope="module")
def oracle(embedder):
    return Oracle(embedder)


@pytest.fixture(scope="module")
def scores(reranker):
    oracle = Oracle(reranker, scores=True)
    return lambda texts, **options: [1 / (1 + np.exp(-oracle.logit(QUERY, text, **options))) for text in texts]


@pytest.fixture(scope="module")
def three(tmp_path_factory, folder, embedder, reranker):
    options = ["--served-model-name", "tiny", "--embedding-model", f"e={embedder}", "--rerank-model", f"r={reranker}"]
    with Server(tmp_path_factory.mktemp("three"), folder, *options) as server:
        yield server
        assert " ERROR " not in server.log


def expected(oracle, inputs, dimensions=WIDTH):
    return unit(np.array([oracle.states(one).mean(0)[:dimensions] for one in inputs]))


def vectors(response):
    assert [item["index"] for item in response["data"]] == list(range(len(response["data"])))
    return np.array([item["embedding"] for item in response["data"]])


def test_the_client_gets_the_vectors_of_transformers_for_each_form_of_input(three, oracle):
    ids = [oracle.ids(text) for text in TEXTS]
    with three.client() as client:
        for given, count in ((TEXTS, 4), (TEXTS[0], 1), (ids, 4), (ids[0], 1)):
            response = client.embeddings.create(model="e", input=given).model_dump()
            np.testing.assert_allclose(vectors(response), expected(oracle, TEXTS[:count]), atol=TOLERANCE)
            assert response["usage"] == dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, ids[:count])))


def test_base64_holds_the_same_numbers_as_little_endian_float32(three, oracle):
    body = {"input": TEXTS, "dimensions": 7}
    floats = three.ask(EMBED, body)[1]
    assert openai.types.CreateEmbeddingResponse.model_validate(floats).model == "e"
    np.testing.assert_allclose(vectors(floats), expected(oracle, TEXTS, 7), atol=TOLERANCE)
    packed = vectors(three.ask(EMBED, body | {"encoding_format": "base64"})[1])
    assert [np.frombuffer(base64.b64decode(text), "<f4").tolist() for text in packed] == vectors(floats).tolist()


def test_the_largest_request_comes_back_in_order(three, oracle):
    response = three.ask(EMBED, {"input": TEXTS[:2] * 1024})[1]
    np.testing.assert_allclose(vectors(response), np.tile(expected(oracle, TEXTS[:2]), (1024, 1)), atol=TOLERANCE)


@pytest.mark.parametrize(("asked", "kept"), [(-1, POSITIONS), (10, 10)])
def test_truncation_is_that_of_transformers(three, oracle, scores, asked, kept):
    response = three.ask(EMBED, {"input": LONG, "truncate_prompt_tokens": asked})[1]
    cut = {"truncation": True, "max_length": kept}
    np.testing.assert_allclose(vectors(response), expected(oracle, [oracle.ids(LONG, **cut)]), atol=TOLERANCE)
    ranked = three.ask(RERANK, {"query": QUERY, "documents": [LONG], "truncate_prompt_tokens": asked})[1]
    assert ranked["results"][0]["relevance_score"] == pytest.approx(scores([LONG], **cut)[0], abs=TOLERANCE)
    assert response["usage"]["prompt_tokens"] == ranked["usage"]["total_tokens"] == kept


def test_ids_without_the_special_tokens_are_embedded_only_when_that_is_asked_for(three, oracle):
    status, response = three.ask(EMBED, {"input": [[2, 9, 3], [9, 10]]})
    assert (status, response["error"]["code"]) == (400, "foreign_token_ids")
    assert all(
        part in response["error"]["message"] for part in ("input 1", "[2, ..., 3]", "check_embedding_ctx_length")
    )
    response = three.ask(EMBED, {"input": [9, 10], "add_special_tokens": False})[1]
    np.testing.assert_allclose(vectors(response), expected(oracle, [[9, 10]]), atol=TOLERANCE)


@pytest.mark.parametrize("path", [RERANK, "/v2/rerank", "/rerank"])
def test_documents_come_back_best_first_with_the_scores_of_transformers(three, scores, path):
    documents = [*TEXTS[:2], *({"text": text, "id": 7} for text in TEXTS[2:])]
    body = {"model": "r", "query": QUERY, "documents": documents}
    results = three.ask(path, body)[1]["results"]
    ranked = sorted(enumerate(scores(TEXTS)), key=lambda pair: -pair[1])
    assert results == [
        {"index": index, "relevance_score": pytest.approx(score, abs=TOLERANCE), "document": {"text": TEXTS[index]}}
        for index, score in ranked
    ]
    best = three.ask(path, body | {"top_n": 2, "return_documents": False})[1]["results"]
    assert best == [{key: result[key] for key in ("index", "relevance_score")} for result in results[:2]]
    assert three.ask(path, body | {"top_n": 99, "max_tokens_per_doc": 40})[1]["results"] == results


def test_coheres_limit_for_a_document_asks_for_truncation(three, scores):
    (result,) = three.ask(RERANK, {"query": QUERY, "documents": [LONG], "max_tokens_per_doc": 4096})[1]["results"]
    (score,) = scores([LONG], truncation=True, max_length=POSITIONS)
    assert result["relevance_score"] == pytest.approx(score, abs=TOLERANCE)


USUAL = {
    EMBED: {"input": "a"},
    RERANK: {"query": "a", "documents": ["b"]},
    CHAT: {"messages": [{"role": "user", "content": "a"}]},
}


@pytest.mark.parametrize(
    ("path", "change", "code", "cause"),
    [
        (EMBED, {"input": ["a", LONG]}, "context_length_exceeded", "input 1: the prompt is too long"),
        (EMBED, {"input": []}, "invalid_value", "at least 1"),
        (EMBED, {"input": [[]]}, None, "is empty"),
        (EMBED, {"input": ["a", 1]}, "invalid_value", "input[1]: Input should be a valid string"),
        (EMBED, {"input": [2, 9999, 3]}, None, "not in the vocabulary"),
        (EMBED, {"input": ["a"] * 2049}, "invalid_value", "at most 2048"),
        (EMBED, {"input": ["a" * 1025] * 2048}, "max_tokens_per_request", "2,097,152"),
        (EMBED, {"dimensions": WIDTH + 1}, None, "dimensions must be from 1 to 64"),
        (EMBED, {"encoding_format": "int8"}, "invalid_value", "'float' or 'base64'"),
        (EMBED, {"truncate_prompt_tokens": 0}, None, "truncate_prompt_tokens must be"),
        (EMBED, {"add_special_tokens": False}, "unsupported_value", "only for token ids"),
        (EMBED, {"prompt_name": "query"}, None, "not one of this model's prompts"),
        (EMBED, {"normalize": False}, "unknown_parameter", "normalize"),
        (EMBED, {"model": "tiny"}, "wrong_kind_of_model", "needs an embedding model: use e"),
        (RERANK, {"model": "e"}, "wrong_kind_of_model", "e is an embedding model, for /v1/embeddings"),
        (CHAT, {"model": "r"}, "wrong_kind_of_model", "needs a model that generates text: use tiny"),
        (RERANK, {"documents": ["a", LONG]}, "context_length_exceeded", "input 1: the prompt is too long"),
        (RERANK, {"documents": []}, "invalid_value", "at least 1"),
        (RERANK, {"documents": [{"image": "a"}]}, "missing_required_parameter", "documents[0].text is required"),
        (RERANK, {"query": "a" * 1024, "documents": ["b"] * 2048}, "max_tokens_per_request", "each with the query"),
        (RERANK, {"top_n": -1}, "invalid_value", "top_n"),
        (RERANK, {"rank_fields": ["title"]}, "invalid_value", "rank_fields"),
        (RERANK, {"documents": ["abc"], "max_tokens_per_doc": 2}, "unsupported_value", "document 0 is longer"),
    ],
)
def test_a_bad_request_gets_400_with_its_cause(three, path, change, code, cause):
    status, response = three.ask(path, USUAL[path] | change)
    assert (status, response["error"]["code"]) == (400, code)
    assert cause in response["error"]["message"]


def test_a_server_with_no_such_model_says_how_to_get_one(server):
    assert "--embedding-model" in server.ask(EMBED, USUAL[EMBED] | {"model": "tuned"})[1]["error"]["message"]
    assert "--rerank-model" in server.ask(RERANK, USUAL[RERANK])[1]["error"]["message"]


def test_each_model_is_listed_logged_and_counted_under_its_name(three):
    models = three.ask("/v1/models")[1]["data"]
    assert [(one["id"], one["task"]) for one in models] == [("tiny", "generate"), ("e", "embed"), ("r", "score")]
    assert three.ask("/v1/models/e")[1]["max_model_len"] == POSITIONS
    before = {name: three.metrics(name) for name in "er"}
    three.ask(EMBED, {"input": "abc"}, headers={"x-request-id": "counted"})
    until(lambda: "200 id=counted model=e prompt_tokens=5 completion_tokens=0" in three.log)
    after = three.metrics("e")
    assert [after[name] - before["e"][name] for name in ("prompt_tokens_total", "computed_tokens_total")] == [5, 5]
    assert three.metrics("r") == before["r"]


def test_the_main_model_may_embed_and_a_cancelled_request_gets_503(tmp_path):
    model = save_decoder_embedder(tmp_path / "model")
    settings = CPU | {"extensions": [Puppet(tmp_path)], "max_num_seqs": 1}
    with Service(ServiceConfig(model=str(model), settings=settings)) as service:
        ids = Oracle(model).ids("abc")
        by_text, by_ids = (vectors(service.submit(EMBED, {"input": given}).result()) for given in ("abc", ids))
        np.testing.assert_array_equal(by_text, by_ids)
        with pytest.raises(ApiError, match="do not come from this model's tokenizer"):
            service.submit(EMBED, {"input": ids[:-1]})
        with Strings(tmp_path).hold():
            answer = service.submit(EMBED, {"input": TEXTS})
            answer.cancel()
        with pytest.raises(ApiError, match="cancelled") as caught:
            answer.result()
        assert caught.value.status == 503


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--embedding-model r={reranker}", "cannot open r as an embedding model: it is a reranker"),
        ("--rerank-model e={embedder}", "cannot open e as a reranker: it has no head"),
        ("--rerank-model r={reranker}/gone", "cannot open r as a reranker"),
        ("--embedding-model a={embedder} --rerank-model a={reranker}", "two models have the name a"),
        ("--retrieval-backend cpu", "needs --embedding-model"),
        ("--embedding-model e=", "MODEL or NAME=MODEL"),
    ],
)
def test_a_wrong_side_model_fails_the_start(folder, embedder, reranker, options, cause):
    words = options.format(embedder=embedder, reranker=reranker).split()
    with pytest.raises(TokenplaneError, match=cause):
        build_app("serve")(["serve", str(folder), "--backend", "cpu", "--port", "0", *words])


def test_side_models_get_the_main_backend_or_their_own(folder, embedder):
    sides = [
        SideModel(name=name, model=str(embedder), task="embed", backend=name or None) for name in ("reference", "")
    ]
    with Service(attrs.evolve(config(folder, num_blocks=8), side_models=tuple(sides))) as service:
        assert [llm.backend for llm in service.engines.values()] == ["cpu", "reference", "cpu"]


@pytest.mark.parametrize("embedder_is_main", [False, True])
def test_a_batch_job_embeds_and_reranks_and_resumes_only_with_the_same_pooling(
    folder, embedder, reranker, oracle, scores, source, target, tmp_path, embedder_is_main
):
    own = shutil.copytree(embedder, tmp_path / "embedder")
    sides = [SideModel(name="r", model=str(reranker), task="score")]
    if not embedder_is_main:
        sides.append(SideModel(name="e", model=str(own), task="embed"))
    job = attrs.evolve(config(own if embedder_is_main else folder), side_models=tuple(sides))
    bodies = [(EMBED, {"input": TEXTS}), (RERANK, {"query": QUERY, "documents": TEXTS}), (EMBED, {"input": LONG})]
    lines = [{"custom_id": str(i), "method": "POST", "url": url, "body": body} for i, (url, body) in enumerate(bodies)]
    write_lines(source, lines)
    run_job(job, source, target)
    target.write_bytes(target.read_bytes().splitlines(keepends=True)[0])
    run_job(job, source, target)
    embedded, ranked, refused = read_records(target)
    np.testing.assert_allclose(vectors(embedded["response"]["body"]), expected(oracle, TEXTS), atol=TOLERANCE)
    got = [result["relevance_score"] for result in ranked["response"]["body"]["results"]]
    assert got == pytest.approx(sorted(scores(TEXTS), reverse=True), abs=TOLERANCE)
    assert refused["error"]["code"] == "context_length_exceeded"
    add_modules(own, {"pooling_mode_cls_token": True}, "Normalize")
    with pytest.raises(InvalidInputError, match=r"1_Pooling/config\.json"):
        run_job(job, source, target)
