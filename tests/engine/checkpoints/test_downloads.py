"""Shards download side by side, and stop together."""

import signal
import subprocess
import threading

import pytest
from huggingface_hub import constants

from tests.support.command import COMMAND
from tests.support.mock_hub import NAME, hub_in_use
from tests.support.server_process import PATIENCE, until
from tests.support.tiny_models import greedy, save_model
from tokenplane import TokenplaneError
from tokenplane_engine.checkpoints import downloads
from tokenplane_engine.checkpoints.source import find_model


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("sharded"), shard="20KB")


@pytest.fixture
def shards(sharded):
    names = sorted(path.name for path in sharded.glob("*.safetensors"))
    assert len(names) > downloads.MAX_DOWNLOADS
    return names


@pytest.fixture
def hub(monkeypatch, tmp_path, sharded):
    with hub_in_use(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(sharded)
        yield hub


def downloaded_shards(hub):
    return sorted(name for name in hub.downloaded if name.endswith(".safetensors"))


def download_threads():
    return [thread for thread in threading.enumerate() if thread.name == "tokenplane-download"]


def test_a_bounded_number_of_shards_download_at_once(hub, shards, sharded, open_llm):
    first_wave = shards[: downloads.MAX_DOWNLOADS]
    when_all_met = []
    meeting = threading.Barrier(
        len(first_wave), action=lambda: when_all_met.append((downloaded_shards(hub), len(download_threads())))
    )

    def send_once_all_have_begun(name, data, write):
        if name in first_wave:
            meeting.wait(PATIENCE)
        write(data)

    hub.send_body = send_once_all_have_begun
    assert open_llm(NAME).generate([1, 2], greedy(5)) == open_llm(sharded).generate([1, 2], greedy(5))
    assert when_all_met == [(first_wave, downloads.MAX_DOWNLOADS)]
    assert downloaded_shards(hub) == shards


def test_a_failing_shard_is_named_and_the_next_run_fetches_only_what_is_missing(hub, shards, tmp_path):
    hub.refused = {shards[-1]}
    with pytest.raises(TokenplaneError, match=f"did not download: {shards[-1]}: "):
        find_model(NAME)
    kept = {path.name for path in tmp_path.rglob("model-*.safetensors")}
    assert kept
    hub.refused = set()
    hub.downloaded.clear()
    folder = find_model(NAME)
    assert downloaded_shards(hub) == sorted(set(shards) - kept)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == hub.commits[hub.head]


def test_a_failing_shard_stops_the_others_and_leaves_no_partial_file(hub, shards, monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 1)
    monkeypatch.setattr(downloads, "_CLEANUP_SECONDS", PATIENCE)
    finished = threading.Event()

    def trickle_shards(name, data, write):
        if name not in shards:
            write(data)
            return
        for index in range(len(data) - 1):  # Never the last byte.
            write(data[index : index + 1])
            if finished.wait(0.05):
                return

    hub.send_body = trickle_shards
    hub.refused = {shards[downloads.MAX_DOWNLOADS - 1]}
    with pytest.raises(TokenplaneError, match=shards[downloads.MAX_DOWNLOADS - 1]):
        find_model(NAME)
    assert download_threads() == []
    finished.set()
    assert set(downloaded_shards(hub)) <= set(shards[: downloads.MAX_DOWNLOADS])
    assert [*tmp_path.rglob("*.incomplete"), *tmp_path.rglob("model-*.safetensors")] == []


def test_ctrl_c_ends_the_command_though_every_download_has_stalled(hub, shards, sharded, open_llm):
    released = threading.Event()

    def stall_shards(name, data, write):
        if name in shards:
            released.wait()
        write(data)

    hub.send_body = stall_shards
    command = [*COMMAND, "generate", NAME, "hi", "--backend", "cpu"]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        try:
            until(lambda: len(downloaded_shards(hub)) == downloads.MAX_DOWNLOADS)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
            released.set()
    assert (process.returncode, "Traceback" in errors) == (130, False), errors
    assert open_llm(NAME).generate([1, 2], greedy(5)) == open_llm(sharded).generate([1, 2], greedy(5))
