"""Two replicas on a real Ray, against one engine with no Ray. `make test-ray` installs Ray and runs this file."""

import json
import os
import re
import signal
import subprocess
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import attrs
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.engine.frontends.cluster.conftest import HERE, PATIENCE
from tests.support.batch_files import answers, config, read_records, request, write_lines
from tests.support.mock_hub import NAME, hub_in_use
from tests.support.tiny_chat_model import save_adapter
from tests.support.tiny_encoders import save_encoder
from tokenplane import host_threads
from tokenplane_engine import LLM
from tokenplane_engine.frontends.batch.job import run_job

pytestmark = [pytest.mark.slow, pytest.mark.own_target, pytest.mark.timeout(1200)]

KEY = "sesame"
RUNNING, IN_FLIGHT = "tokenplane_running_sequences", "tokenplane_requests_in_flight"


@pytest.fixture
def expected(model, source, tmp_path):
    write_lines(source, [*map(request, range(300)), b"{", request(0), request(300, n=0)])
    run_job(config(model), source, tmp_path / "alone.jsonl")
    return answers(tmp_path / "alone.jsonl")


def test_a_batch_loses_nothing_when_a_replica_is_killed(scene, model, source, target, expected):
    scene.hold(0)
    job = scene.tokenplane("batch", model, source, target, "--backend", "cpu", "--max-num-seqs", 4, "--replicas", 2)
    scene.wait(job, lambda: len(scene.pids("held")) == 2)
    scene.hold(100)
    scene.wait(job, lambda: target.stat().st_size)
    scene.check_private()
    assert len(answers(target)) < len(expected)
    os.kill(scene.pids("held")[0], signal.SIGKILL)
    scene.wait(job, lambda: len(scene.pids("opened")) == 3)
    scene.release()
    code, said = scene.finish(job)
    assert code == 0, said
    assert answers(target) == expected
    assert said.endswith("is complete: 300 answered, 3 failed\n")
    assert "Traceback" not in said
    assert {device["name"].split()[-1] for device in scene.devices()} == {str(max(1, host_threads() // 2))}
    scene.check_gone()


def test_replicas_keep_an_adapter_that_is_saved_again_and_a_new_one_refuses_it(scene, model, source, target, tmp_path):
    write_lines(source, (request(index, model="tuned") for index in range(300)))
    adapter = save_adapter(tmp_path / "adapter")
    run_job(attrs.evolve(config(model), adapters={"tuned": str(adapter)}), source, tmp_path / "alone.jsonl")
    expected = answers(tmp_path / "alone.jsonl")
    options = ["--backend", "cpu", "--max-num-seqs", 4, "--replicas", 2, "--lora", f"tuned={adapter}"]
    scene.hold(2)  # Past the step with which an engine tries its adapter.
    job = scene.tokenplane("batch", model, source, target, *options)
    scene.wait(job, lambda: len(scene.pids("held")) == 2)
    save_adapter(adapter, seed=2)
    scene.hold(100)
    scene.wait(job, lambda: target.stat().st_size)
    os.kill(scene.pids("held")[0], signal.SIGKILL)
    scene.release()
    code, said = scene.finish(job)
    done = answers(target)
    assert done == expected[: len(done)]
    # The other replica may finish the job before Ray has started a new one.
    assert (code, len(done)) == (0, 300) or (code, "differs in tuned:adapter_model" in said) == (1, True), said
    scene.check_gone()


def test_a_lost_device_stops_a_batch_with_one_line(scene, model, source, target, expected):
    scene.hold(0)
    job = scene.tokenplane("batch", model, source, target, "--backend", "cpu", "--replicas", 2)
    scene.wait(job, lambda: len(scene.pids("held")) == 2)
    (scene.folder / f"lose-{scene.pids('held')[0]}").touch()
    scene.check_private()
    scene.release()
    code, said = scene.finish(job)
    assert (code, said.splitlines()[-1]) == (1, "error: the card fell off the bus"), said
    done = answers(target) if target.exists() else []
    assert done == expected[: len(done)]
    scene.check_gone()


def test_a_batch_whose_command_is_killed_takes_ray_along_and_resumes_without_it(scene, model, source, target, expected):
    scene.hold(100)
    command = ["batch", model, source, target, "--backend", "gpus", "--max-num-seqs", 4]
    job = scene.tokenplane(*command, "--replicas", 2)
    scene.wait(job, lambda: len(scene.pids("opened")) == 2 and target.stat().st_size)
    assert sorted(device["CUDA_VISIBLE_DEVICES"] for device in scene.devices()) == ["0", "1"]
    scene.check_private()
    job.kill()
    job.wait()
    scene.check_gone()
    scene.release()
    code, said = scene.finish(scene.tokenplane(*command))
    assert (code, "resuming" in said) == (0, True), said
    assert answers(target) == expected


class Server:
    def __init__(self, scene, *arguments, **options):
        self.process = scene.tokenplane("serve", *arguments, "--replicas", 2, "--port", 0, "--api-key", KEY, **options)
        self.url = scene.wait(self.process, lambda: re.search(r"http://127\.0\.0\.1:\d+", self.process.said()))[0]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, timeout=PATIENCE, max_retries=8)

    def ask(self, index):
        """As the first field of `answers` has it."""
        return self.client.post(request(index)["url"].removeprefix("/v1"), body=request(index)["body"], cast_to=object)[
            "choices"
        ]

    def metric(self, name):
        """By replica."""
        asked = urllib.request.Request(f"{self.url}/metrics", headers={"Authorization": f"Bearer {KEY}"})
        try:
            with urllib.request.urlopen(asked) as response:
                families = text_string_to_metric_families(response.read().decode())
        except urllib.error.HTTPError:
            return {}
        return {s.labels["replica"]: s.value for family in families for s in family.samples if s.name == name}


@pytest.fixture
def hub(monkeypatch, model, tmp_path):
    """`model` is at the branch `release`. A test asks for it before `scene`, which copies the environment."""
    with hub_in_use(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(model, "release")
        hub.publish(model)
        yield hub


def test_a_new_replica_serves_the_same_commit_after_the_branch_has_moved(hub, scene, tmp_path):
    commit = hub.refs["release"]
    server = Server(scene, NAME, "--backend", "cpu", "--revision", "release")
    assert f"{NAME} is at commit {commit}" in server.process.said()
    hub.refs["release"] = hub.head
    (tmp_path / "cache/models--org--tiny/refs/release").write_text(hub.head)
    for pid in scene.pids("opened"):
        os.kill(pid, signal.SIGKILL)
    scene.wait(server.process, lambda: len(scene.pids("opened")) == 4 and len(server.metric(RUNNING)) == 2)
    assert {server.client.models.list().data[0].commit for _ in range(8)} == {commit}


def test_replicas_embed_and_rerank_as_one_engine_does_and_keep_the_request_id(scene, model, source, target, tmp_path):
    embedder, reranker = save_encoder(tmp_path / "e"), save_encoder(tmp_path / "r", scores=True)
    with LLM(embedder, backend="cpu", threads=1) as one, LLM(reranker, backend="cpu", threads=1) as other:
        vector = pytest.approx(one.embed("a cat")[0].outputs.embedding, abs=1e-5)
        score = pytest.approx(other.score("cat?", "a cat")[0].outputs.score, abs=1e-5)
    options = ["--backend", "cpu", "--embedding-model", "e", "--rerank-model", "r"]
    pair = {"model": "r", "query": "cat?", "documents": ["a cat"]}
    server = Server(scene, model, *options, cwd=tmp_path)
    embeddings = server.client.embeddings.with_raw_response
    raw = embeddings.create(model="e", input="a cat", extra_headers={"x-request-id": "mine"})
    assert raw.parse().data[0].embedding == vector
    assert raw.headers["x-request-id"] == raw.headers["request-id"] == "mine"
    made = embeddings.create(model="e", input="a cat").headers
    assert made["x-request-id"] == made["request-id"]
    assert server.client.post("/rerank", body=pair, cast_to=object)["results"][0]["relevance_score"] == score
    logs = Path(scene.environment["RAY_TMPDIR"]).glob("ray/session_latest/logs/worker-*.err")
    assert "POST /v1/embeddings 200 id=mine model=e" in "".join(path.read_text() for path in logs)
    server.process.terminate()
    assert scene.finish(server.process)[0] == 0

    bodies = {"/v1/embeddings": {"model": "e", "input": "a cat"}, "/v1/rerank": pair}
    write_lines(source, [{"custom_id": url, "method": "POST", "url": url, "body": bodies[url]} for url in bodies])
    code, said = scene.finish(scene.tokenplane("batch", model, source, target, *options, "--replicas", 2, cwd=tmp_path))
    assert code == 0, said
    embedded, ranked = (record["response"]["body"] for record in read_records(target))
    assert (embedded["data"][0]["embedding"], ranked["results"][0]["relevance_score"]) == (vector, score)
    scene.check_gone()


def test_a_server_outlives_a_killed_replica_and_a_lost_device_and_then_drains(scene, model, expected):
    server = Server(scene, model, "--backend", "cpu", "--drain-timeout", PATIENCE)
    process, client, choices = server.process, server.client, [answer[1] for answer in expected]
    scene.check_private()
    streamed = client.completions.create(**request(0)["body"], stream=True)
    assert "".join(chunk.choices[0].text for chunk in streamed) == choices[0][0]["text"]
    upgrade = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAEAAEAAAAIAAAAB"}
    assert (
        client.completions.create(**request(0)["body"], extra_headers=upgrade).choices[0].text == choices[0][0]["text"]
    )
    with pytest.raises(openai.AuthenticationError):
        client.with_options(api_key="wrong").models.list()
    with pytest.raises(openai.NotFoundError, match="there is no model 'other'"):
        client.completions.create(model="other", prompt="a")

    with ThreadPoolExecutor(16) as pool:
        scene.hold(0)
        asked = pool.map(server.ask, range(16))
        scene.wait(process, lambda: len(scene.pids("held")) == 2)
        killed, survivor = scene.pids("held")
        os.kill(killed, signal.SIGKILL)
        scene.release()
        assert list(asked) == choices[:16]  # The client sends again what was on the dead replica.
        scene.wait(process, lambda: len(scene.pids("opened")) == 3 and len(server.metric(RUNNING)) == 2)
        scene.check_private()

        (scene.folder / f"lose-{survivor}").touch()
        scene.wait(
            process, lambda: list(pool.map(server.ask, range(8))) != choices[:8] or len(scene.pids("opened")) == 4
        )
        assert len(scene.pids("opened")) == 4
        scene.wait(process, lambda: len(server.metric(RUNNING)) == 2)

        scene.hold(0)
        with client.completions.create(**request(0, max_tokens=400)["body"], stream=True):
            scene.wait(process, lambda: scene.pids("held") and sum(server.metric(IN_FLIGHT).values()) == 1)
        scene.wait(process, lambda: list(server.metric(IN_FLIGHT).values()) == [0, 0])

        last = pool.submit(server.ask, 1)
        scene.wait(process, lambda: sum(server.metric(IN_FLIGHT).values()) == 1)
        process.terminate()
        scene.wait(process, lambda: not server.metric(RUNNING))
        scene.release()
        assert last.result() == choices[1]
    code, said = scene.finish(process)
    assert code == 0, said
    scene.check_gone()


def test_jobs_and_servers_run_on_a_cluster_and_leave_it_as_they_found_it(scene, model, source, target, expected):
    nodes = scene.start(HERE / "nodes.py", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    cluster = json.loads(nodes.stdout.readline() or nodes.said())
    scene.environment |= cluster["environment"]
    joining = ["--ray-address", cluster["address"]]

    def batch(*options):  # With a path that means nothing in the workers' folder.
        command = ["batch", model.name, source, target, "--backend", "cards", *joining, *options]
        return scene.finish(scene.tokenplane(*command, cwd=model.parent))

    refusal = "error: each replica takes 1 CPU and 1 TTNPU, and the cluster has room for 2, not 3: lower --replicas\n"
    assert batch("--replicas", 3) == (1, refusal)
    code, said = batch("--replicas", 2, "--max-model-len", 10**6)
    assert code == 1
    assert re.search(r"^error: max_model_len 1000000 is above the model's limit of \d+\n\Z", said, re.MULTILINE), said
    failing = scene.tokenplane(
        "serve", model, "--backend", "cpu", "--replicas", 2, "--port", 0, "--max-model-len", 10**6, *joining
    )
    code, said = scene.finish(failing)
    assert (code, "error: the replicas did not start: max_model_len 1000000 is above" in said) == (1, True), said

    for path in scene.folder.glob("opened-*"):
        path.unlink()
    server = Server(scene, model.name, "--backend", "cards", *joining, cwd=model.parent)
    assert sorted(device["TT_VISIBLE_DEVICES"] for device in scene.devices()) == ["0", "1"]
    assert server.ask(3) == expected[3][1]
    scene.check_private()
    code, said = scene.finish(scene.tokenplane("serve", model, "--backend", "cpu", "--replicas", 1, *joining))
    assert (code, "Ray Serve already runs on that cluster" in said) == (1, True), said
    assert server.ask(4) == expected[4][1]
    server.process.send_signal(signal.SIGINT)
    assert scene.finish(server.process)[0] == 0

    code, said = batch("--replicas", 2)  # It needs both cards back.
    assert code == 0, said
    assert answers(target) == expected
    nodes.communicate()
    scene.check_gone()
