"""A job whose files change, or whose engine fails for a while, writes what an undisturbed job writes."""

import itertools
import json
import shutil
from contextlib import closing

import attrs
import numpy as np
import pytest
import safetensors.numpy

from tests.support.batch_files import answers, config, echo, request, write_lines
from tests.support.tiny_chat_model import save_adapter
from tokenplane import InvalidInputError, LoraCacheConfig, MemoryInfo, OutOfMemoryError, TokenplaneError, hookimpl
from tokenplane_engine.adapters.snapshots import SnapshotFile
from tokenplane_engine.frontends.batch import answers as answering
from tokenplane_engine.frontends.batch import job
from tokenplane_engine.frontends.batch.job import answer_here, run_job

LINES = 24


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(answering, "RETRY_PAUSES", (0, 0, 0))


@pytest.fixture
def tuned(model, source, tmp_path):
    """A job over a copy of the model and two adapters, which take turns in blocks of four lines."""
    write_lines(source, (request(index, model="ab"[index // 4 % 2]) for index in range(LINES)))
    adapters = {name: str(save_adapter(tmp_path / name, seed)) for seed, name in enumerate("ab")}
    return attrs.evolve(config(shutil.copytree(model, tmp_path / "model"), max_num_seqs=1), adapters=adapters)


@pytest.fixture
def expected(tuned, source, tmp_path):
    run_job(tuned, source, tmp_path / "undisturbed")
    found = answers(tmp_path / "undisturbed")
    assert [error for *_, error in found] == [None] * LINES
    return found


def with_settings(**settings):
    """An answerer whose engine has settings that a job file cannot hold."""

    def answerer(work):
        changed = attrs.evolve(work.config, settings={**work.config.settings, **settings})
        return answer_here(attrs.evolve(work, config=changed))

    return answerer


ONE_ADAPTER = [LoraCacheConfig(memory_type=memory, total_num_pages=1) for memory in ("host", "device")]
CHANGES = {
    "adapter saved again": lambda root: save_adapter(root / "a", seed=9),
    "adapter removed": lambda root: shutil.rmtree(root / "a"),
    "weights cut short": lambda root: (root / "model/model.safetensors").write_bytes(b""),
    "template added": lambda root: (root / "model/chat_template.jinja").write_text("another"),
    "model removed": lambda root: shutil.rmtree(root / "model"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_running_job_keeps_its_files_even_through_evictions(tuned, source, target, expected, tmp_path, change):
    def disturbed(work):
        def entries(_):
            CHANGES[change](tmp_path)
            yield from every

        every = list(work.entries())
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(job.Work, "entries", entries)
            yield from with_settings(lora_cache=ONE_ADAPTER)(work)

    run_job(tuned, source, target, disturbed)
    assert answers(target) == expected


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("change", ["adapter saved again", "template added"])
def test_a_change_while_the_engine_opens_stops_the_job(tuned, source, target, tmp_path, monkeypatch, moment, change):
    def disturbed(config, make=job.Service):
        if moment == "before":
            CHANGES[change](tmp_path)
        service = make(config)
        if moment == "after":
            CHANGES[change](tmp_path)
        return service

    monkeypatch.setattr(job, "Service", disturbed)
    with pytest.raises(InvalidInputError, match=r"changed under the job.* (a:adapter_model|chat_template)"):
        run_job(tuned, source, target)
    assert not target.exists()


def test_an_engine_that_opens_later_takes_only_the_same_contents(tuned, source, target, expected, tmp_path):
    """As a replica does that Ray starts again."""

    def restarted(work):
        save_adapter(tmp_path / "a", seed=0)
        with closing(answer_here(work)) as records:
            yield from itertools.islice(records, 8)
        save_adapter(tmp_path / "a", seed=9)
        yield from answer_here(attrs.evolve(work, done=8))

    with pytest.raises(InvalidInputError, match="differs in a:adapter_model"):
        run_job(tuned, source, target, restarted)
    with pytest.raises(InvalidInputError, match="was begun with another model"):
        run_job(tuned, source, target)
    assert answers(target) == expected[:8]
    save_adapter(tmp_path / "a", seed=0)
    run_job(tuned, source, target)
    assert answers(target) == expected


@pytest.mark.parametrize("name", ["vocab.json", "merges.txt", "tokenizer.model", "added_tokens.json"])
def test_a_tokenizers_other_files_belong_to_the_job(tuned, source, target, tmp_path, name):
    run_job(tuned, source, target, echo)
    (tmp_path / "model" / name).write_text("{}")
    with pytest.raises(InvalidInputError, match=f"differs in {name}"):
        run_job(tuned, source, target, echo)


class Outage:
    """Fails the decode steps whose numbers are in `steps`."""

    def __init__(self, steps, error):
        self._steps, self._error, self.count = steps, error, 0

    @hookimpl
    def replay_trace(self):
        self.count += 1
        if self.count in self._steps:
            raise self._error


@pytest.mark.parametrize("error", [OutOfMemoryError("no memory"), MemoryError(), RuntimeError("a glitch")], ids=repr)
def test_a_passing_fault_leaves_no_record(tuned, source, target, expected, error):
    run_job(tuned, source, target, with_settings(extensions=[outage := Outage(range(20, 24), error)]))
    assert outage.count > 24
    assert answers(target) == expected


def test_a_failed_read_of_an_adapter_leaves_no_record(tuned, source, target, expected, monkeypatch):
    reads, read = [], SnapshotFile.read

    def failing(*arguments):
        reads.append(arguments)
        if len(reads) in (10, 11):
            raise OSError("Input/output error")
        return read(*arguments)

    monkeypatch.setattr(SnapshotFile, "read", failing)
    run_job(tuned, source, target, with_settings(lora_cache=ONE_ADAPTER))
    assert len(reads) > 11
    assert answers(target) == expected


def test_a_fault_that_lasts_stops_the_job_and_the_next_run_answers_all(tuned, source, target, expected):
    with pytest.raises(TokenplaneError, match=r"line \d+ keeps failing: no memory.* resume"):
        run_job(
            tuned, source, target, with_settings(extensions=[Outage(range(20, 9999), OutOfMemoryError("no memory"))])
        )
    assert 0 < len(answers(target)) < LINES
    run_job(tuned, source, target)
    assert answers(target) == expected


def test_a_prompt_whose_logits_are_never_finite_gets_its_record(tuned, source, target, tmp_path):
    tensors = safetensors.numpy.load_file(path := tmp_path / "model/model.safetensors")
    tensors["model.embed_tokens.weight"][270] = np.nan
    safetensors.numpy.save_file(tensors, path)
    write_lines(source, [request(2 * index, prompt=[token], max_tokens=1) for index, token in enumerate([1, 270, 2])])
    run_job(tuned, source, target)
    assert [error and "non-finite" in error["message"] for *_, error in answers(target)] == [None, True, None]


class LittleMemory:
    @hookimpl
    def memory_info(self):
        return MemoryInfo(total=1 << 30, free=1_000_000)


@pytest.mark.parametrize("long", [{"prompt": [1] * 1000}, {"prompt": [1] * 8, "max_tokens": 1000, "ignore_eos": True}])
def test_a_kv_cache_that_the_free_memory_kept_small_refuses_and_cuts_nothing(model, source, target, long):
    write_lines(source, [request(0, **long)])
    given = config(model, max_num_seqs=1, max_num_batched_tokens=16)
    with pytest.raises(OutOfMemoryError, match="that the free memory gave"):
        run_job(given, source, target, with_settings(extensions=[LittleMemory()]))
    run_job(given, source, target)
    assert json.loads(target.read_text())["response"]["body"]["usage"]["total_tokens"] > 1000
