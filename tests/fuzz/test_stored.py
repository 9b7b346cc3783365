"""Engine folders, builder configurations, batch files and reports."""

import json
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest

from tests.fuzz.mutations import fuzz, mutate_json
from tests.support.batch_files import config, read_records, request, write_lines
from tests.support.paths import ROOT
from tests.support.tiny_chat_model import save_model
from tokenplane_conformance.running.conform import reopen
from tokenplane_engine import LLM, BuilderConfig, SamplingParams, build
from tokenplane_engine.building.description import describe
from tokenplane_engine.checkpoints import engine_folder
from tokenplane_engine.engine_format import ENGINE_KEY
from tokenplane_engine.files import read_json
from tokenplane_engine.frontends.batch.job import run_job
from tokenplane_engine.frontends.service import ServiceConfig

FROZEN = ROOT / "tests/contract/version_1"


def run_engine(folder):
    with LLM(folder, backend="cpu", threads=1) as llm:
        llm.generate([1, 2, 3], SamplingParams(max_tokens=3))
    json.dumps(describe(folder))


@pytest.mark.parametrize("checked", [True, False], ids=["damaged", "forged"])
@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "embedding.safetensors", "vocab_map.safetensors", "draft/config.json"]
)
def test_an_engine(name, checked, count, tmp_path, monkeypatch):
    """The fingerprint and the checksums stop nearly every fault, so they are also taken out of the way."""
    folder = shutil.copytree(FROZEN / "packed", tmp_path / "engine")
    if not checked:
        monkeypatch.setattr(engine_folder, "_fingerprint", lambda raw: raw[ENGINE_KEY].get("fingerprint", "?"))
        monkeypatch.setattr(engine_folder, "checksum", lambda path: mock.ANY)

    def without_profiles(rng, data, keys):  # They are most of the file, and are only ever shown.
        return mutate_json(rng, json.dumps(json.loads(data) | {"profiles": {}}).encode(), keys)

    mutate = without_profiles if name.endswith(".json") and not checked else None
    trials = count // (1 if mutate else 4)
    assert fuzz(folder / name, lambda: run_engine(folder), trials, mutate=mutate)["refused"]


def test_a_builders_configuration(count, tmp_path):
    source, path = save_model(tmp_path / "model"), tmp_path / "builder.json"
    path.write_text(json.dumps(BuilderConfig(max_lora_rank=2, max_lm_heads=1, eagle_base=True).to_dict()))

    def use():
        build(source, tmp_path / "engine", BuilderConfig.from_dict(read_json(path)))
        run_engine(tmp_path / "engine")

    assert fuzz(path, use, count, more_keys=["max_num_seqs", "max_model_len"])["refused"]


def test_batch_lines_each_get_one_record_and_spare_the_good_ones(count, tmp_path):
    rng, lines = random.Random(count), []
    tool = {"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": [1, "b"]}}}
    extras = [{}, {"stop": ["a"], "n": 2, "logit_bias": {"5": 1}}, {"response_format": schema}, {"tools": [tool]}]
    for index in range(5 * count):
        damaged, _ = mutate_json(rng, json.dumps(request(2 * index + 1, **rng.choice(extras))).encode())
        lines += [request(4 * index), b" ".join(damaged.splitlines()).strip() or b"?"]
    source, target = write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl"
    run_job(config(save_model(tmp_path / "model"), max_model_len=256), source, target)
    records = read_records(target)
    assert len(records) == len(lines)
    assert [record["error"] for record in records[::2]] == [None] * 5 * count
    failed = [record for record in records if record["error"]]
    assert len(failed) > count
    assert [record for record in failed if record["response"] and record["response"]["status_code"] >= 500] == []


@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.job"])
def test_a_stopped_job(name, count, tmp_path):
    job = shutil.copytree(FROZEN / "job", tmp_path / "job")
    service = ServiceConfig(model=str(FROZEN / "plain"), name="plain", settings={"backend": "reference"})

    def resume():
        shutil.copytree(job, work := tmp_path / "work", dirs_exist_ok=True)
        run_job(service, work / "in.jsonl", work / "out.jsonl")

    def mutate(rng, data, keys):
        changed, what = mutate_json(rng, data, keys)
        return changed + b"\n", what

    assert fuzz(job / name, resume, count, mutate=mutate)["refused"]


@pytest.mark.parametrize("version", ["version_1", "version_2"])
def test_a_report(count, tmp_path, version):
    path = Path(shutil.copy(FROZEN.with_name(version) / "report.json", tmp_path))
    page, required = tmp_path / "page.html", ["dense", "envelope"]
    assert fuzz(path, lambda: reopen(path, html_path=page, requirements=required), count)["refused"]
