"""A served adapter whose folder changes. What it should say comes from an `LLM` with no server."""

import gc
import json
import shutil
import tempfile
import threading

import numpy as np
import pytest
import safetensors.numpy

from tests.support.server_process import Server, answer
from tests.support.tiny_chat_model import save_adapter
from tokenplane import LoraCacheConfig, hookimpl
from tokenplane_engine import SamplingParams
from tokenplane_engine.frontends.openai import served_adapters
from tokenplane_engine.frontends.openai.errors import ApiError
from tokenplane_engine.frontends.service import Service, ServiceConfig

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
ROUTE, BODY = "/v1/completions", {"model": "tuned", "prompt": "Hi", "max_tokens": 12, "temperature": 0}


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """It has the old one's shapes, and another scale."""
    edit_config(folder := save_adapter(tmp_path_factory.mktemp("new"), seed=2), lora_alpha=24)
    return folder


@pytest.fixture
def live(adapter, tmp_path):
    return shutil.copytree(adapter, tmp_path / "live")


@pytest.fixture
def text_of(offline):
    return lambda lora: (
        offline.generate("Hi", SamplingParams(max_tokens=12, temperature=0), lora=lora)[0].outputs[0].text
    )


@pytest.fixture
def serve(folder, live, new, monkeypatch):
    """Opens a service whose cache holds one adapter."""
    monkeypatch.setattr(served_adapters, "QUIET_SECONDS", 0)
    opened = []

    def make(host_pages=1, **more):
        tiers = [LoraCacheConfig(memory_type="host", total_num_pages=host_pages), LoraCacheConfig(total_num_pages=1)]
        settings = {"backend": "cpu", "threads": 1, "lora_cache": tiers} | more
        adapters = {"tuned": str(live), "other": str(new)}
        opened.append(Service(ServiceConfig(model=str(folder), adapters=adapters, settings=settings)))
        return opened[-1]

    yield make
    for service in opened:
        service.close()


def said(service):
    """After another adapter has evicted it."""
    service.submit(ROUTE, BODY | {"model": "other"}).result()
    return service.submit(ROUTE, BODY).result()["choices"][0]["text"]


def half_written(live, new):
    (live / WEIGHTS).write_bytes((new / WEIGHTS).read_bytes()[:-2000])


def half_filled(live, new):
    (live / WEIGHTS).write_bytes((new / WEIGHTS).read_bytes()[:-2048] + bytes(2048))


def diverged(live, new):
    tensors = safetensors.numpy.load_file(new / WEIGHTS)
    safetensors.numpy.save_file(tensors | {max(tensors): tensors[max(tensors)] * np.nan}, live / WEIGHTS)


@pytest.mark.parametrize(
    "interrupted",
    [
        half_written,
        half_filled,
        diverged,
        lambda live, new: shutil.copy(new / CONFIG, live),
        lambda live, new: edit_config(live, r=2),
        lambda live, new: (live / CONFIG).write_text(""),
        lambda live, new: (live / WEIGHTS).unlink(),
        lambda live, new: shutil.rmtree(live),
        lambda live, new: save_adapter(live, rank=8),
    ],
)
def test_the_old_weights_serve_until_the_new_ones_are_whole(serve, text_of, adapter, live, new, caplog, interrupted):
    service = serve()
    interrupted(live, new)
    assert said(service) == said(service) == text_of(adapter)
    assert caplog.text.count("the adapter tuned keeps its old weights") == 1
    shutil.copytree(new, live, dirs_exist_ok=True)
    assert said(service) == text_of(new) != text_of(adapter)


def test_a_configuration_that_follows_its_weights_is_taken_at_once(serve, text_of, live, new):
    service = serve()
    for name in (WEIGHTS, CONFIG):
        shutil.copy(new / name, live)
        assert said(service) == text_of(live)


def test_a_configuration_that_is_written_just_after_its_weights_is_awaited(
    serve, text_of, adapter, live, new, monkeypatch
):
    service = serve()
    shutil.copy(new / WEIGHTS, live)
    with monkeypatch.context() as patch:
        patch.setattr(served_adapters.time, "sleep", lambda seconds: shutil.copy(new / CONFIG, live))
        assert said(service) == text_of(adapter)
    assert said(service) == text_of(new)


def test_an_edit_of_the_configuration_alone_is_taken_once_it_has_stood(serve, text_of, adapter, live, monkeypatch):
    service = serve()
    edit_config(live, lora_alpha=40)
    assert said(service) == text_of(adapter)
    monkeypatch.setattr(served_adapters, "DOUBT_SECONDS", 0)
    monkeypatch.setattr(served_adapters, "RETRY_SECONDS", 0)
    assert said(service) == text_of(live) != text_of(adapter)


class Gate:
    def __init__(self):
        self.opened = threading.Event()
        self.opened.set()

    @hookimpl
    def replay_trace(self):
        self.opened.wait(60)


def test_a_request_in_flight_finishes_on_its_own_weights(serve, text_of, adapter, live, new):
    service = serve(host_pages=2, extensions=[gate := Gate()])
    gate.opened.clear()
    first = service.submit(ROUTE, BODY)
    shutil.copytree(new, live, dirs_exist_ok=True)
    second = service.submit(ROUTE, BODY)
    gate.opened.set()
    assert [call.result()["choices"][0]["text"] for call in (first, second)] == [text_of(adapter), text_of(new)]


def test_a_full_cache_names_the_adapter_and_not_its_folder(serve):
    service = serve(extensions=[gate := Gate()])
    gate.opened.clear()
    calls = [service.submit(ROUTE, BODY | {"model": name}) for name in ("other", "tuned")]
    gate.opened.set()
    with pytest.raises(ApiError, match=r"^the adapter cache is full: tuned needs [^/]*$"):
        calls[1].result()


def test_the_snapshots_of_earlier_saves_are_closed(serve, live, monkeypatch):
    files, make = [], tempfile.TemporaryFile
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: files.append(make(**options)) or files[-1])
    service = serve(host_pages=9)
    for seed in range(4):
        save_adapter(live, seed)
        said(service)
    gc.collect()
    assert [file.closed for file in files] == [False, True, True, True, False]


def test_a_server_stays_healthy_while_a_saved_pattern_runs_out_of_time(folder, text_of, adapter, live, tmp_path):
    with Server(tmp_path, folder, "--lora", f"tuned={live}") as server:
        edit_config(save_adapter(live, seed=2), target_modules=r"(.*\.?)*(q_proj|v_proj)")
        waiting = server.send(ROUTE, BODY)
        checks = 0
        while "target_modules" not in server.log:
            assert server.ask("/health")[0] == 200
            checks += 1
        status, body = answer(waiting)
    assert checks > 5
    assert (status, body["choices"][0]["text"]) == (200, text_of(adapter))
    assert "takes over 2 s" in server.log
