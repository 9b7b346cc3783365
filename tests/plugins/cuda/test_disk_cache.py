"""A cache in any state costs only a recompile."""

import errno
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import tokenplane as tp
from tests.plugins.cuda.steps import assert_usable
from tokenplane_cuda import compiler, launches
from tokenplane_cuda.disk_cache import DiskCache, default_folder


@pytest.fixture
def compiles(gpu, monkeypatch):
    """Runs a kernel on a new device with a cache in some folder, and returns how often NVRTC was called."""
    calls = []
    monkeypatch.setattr(launches, "compile_unit", lambda *given: calls.append(given) or compiler.compile_unit(*given))

    def compiles(folder):
        calls.clear()
        with tp.open_device("cuda", options={"cache_dir": folder}) as device:
            assert_usable(device)
        return len(calls)

    return compiles


def test_a_second_run_compiles_nothing(compiles, tmp_path):
    assert [compiles(tmp_path / "new" / "folder") for _ in range(2)] == [1, 0]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-100], lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:]],
    ids=["empty", "cut", "one_bit"],
)
def test_a_damaged_file_is_replaced(compiles, tmp_path, damage):
    compiles(tmp_path)
    (file,) = tmp_path.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [compiles(tmp_path) for _ in range(2)] == [1, 0]


def test_a_whole_file_that_the_driver_refuses_is_replaced(compiles, tmp_path):
    compiles(tmp_path)
    DiskCache(tmp_path).put(next(tmp_path.iterdir()).stem, b"not a cubin")
    assert [compiles(tmp_path) for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS], ids=["full", "read_only"])
def test_a_folder_that_takes_no_file_is_left_clean(compiles, tmp_path, monkeypatch, code):
    def write_some(path, data):
        path.write_text("partial")
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", write_some)
    assert [compiles(tmp_path) for _ in range(2)] == [1, 1]
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_made(compiles, tmp_path):
    (tmp_path / "file").touch()
    assert compiles(tmp_path / "file" / "cache") == 1


def test_writers_that_share_a_folder_never_show_a_torn_file(tmp_path):
    versions = [bytes([index]) * 200_000 for index in range(4)]

    def race(cubin):
        cache = DiskCache(tmp_path)
        return {cache.put("key", cubin) or cache.get("key") for _ in range(20)}

    with ThreadPoolExecutor(4) as writers:
        assert set().union(*writers.map(race, versions)) <= set(versions)
    assert [file.name for file in tmp_path.iterdir()] == ["key.cubin"]


def test_a_renamed_file_or_another_users_is_not_loaded(tmp_path, monkeypatch):
    cache = DiskCache(tmp_path)
    cache.put("a", b"code")
    (tmp_path / "b.cubin").write_bytes((tmp_path / "a.cubin").read_bytes())
    assert (cache.get("a"), cache.get("b")) == (b"code", None)
    monkeypatch.setattr(os, "fstat", lambda _: os.stat_result((0, 0, 0, 0, os.getuid() + 1, 0, 0, 0, 0, 0)))
    assert cache.get("a") is None


def test_the_key_covers_source_macros_toolchain_and_card(monkeypatch):
    unit, files = compiler.Unit("norm.cu"), compiler.sources()
    keys = [compiler.fingerprint(unit, 80), compiler.fingerprint(unit, 90)]
    keys.append(compiler.fingerprint(compiler.Unit.of("norm.cu", ANY=1), 90))
    monkeypatch.setattr(compiler, "toolchain", lambda: "NVRTC 13.9")
    keys.append(compiler.fingerprint(unit, 90))
    monkeypatch.setattr(compiler, "sources", lambda: {**files, "numbers.cuh": files["numbers.cuh"] + b"\n"})
    keys.append(compiler.fingerprint(unit, 90))
    assert len(set(keys)) == 5


def test_the_default_folder_follows_the_environment(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/caches")
    monkeypatch.delenv("TOKENPLANE_CUDA_CACHE", raising=False)
    assert default_folder() == Path("/caches/tokenplane/cuda")
    monkeypatch.setenv("TOKENPLANE_CUDA_CACHE", "/chosen")
    assert default_folder() == Path("/chosen")
