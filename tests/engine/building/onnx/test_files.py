"""No file outside the folder is read, no size in a file is trusted, and damage gives a clear error."""

import hashlib
import os
import shutil
import sys

import numpy as np
import pytest
from onnx import TensorProto

from tests.engine.building.onnx.damage import fuzz
from tests.engine.building.onnx.graphs import edited, fused, insert_after, move_data_out, nodes
from tests.engine.building.onnx.models import assert_same_weights
from tests.support.mock_hub import NAME, hub_in_use
from tokenplane import InvalidInputError, TokenplaneError
from tokenplane_engine import build
from tokenplane_engine.building.onnx import conversion


@pytest.fixture
def folder(source, tmp_path):
    """An export with external data."""
    move_data_out(fused(source("plain"), tmp_path / "export"))
    return tmp_path / "export"


def edit_entries(folder, **changes):
    with edited(folder) as model:
        for entry in model.graph.initializer[1].external_data:
            entry.value = changes.get(entry.key, entry.value)


@pytest.mark.parametrize("shared_blobs", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_snapshot_in_the_hubs_cache_is_read(shared_blobs, source, folder, tmp_path, imported):
    repository = tmp_path / "hub/models--some--model"
    snapshot = repository / "snapshots/0123"
    for made in (snapshot / "onnx", repository / "blobs", tmp_path / "hub/blobs"):
        made.mkdir(parents=True)
    for path in list(folder.iterdir()):
        blob = repository / "blobs" / hashlib.sha256(path.read_bytes()).hexdigest()
        link = snapshot / ("onnx" if ".onnx" in path.name else "") / path.name
        link.symlink_to(os.path.relpath(path.rename(blob), link.parent))
        if shared_blobs:
            blob.symlink_to(blob.rename(tmp_path / "hub/blobs" / blob.name))
    assert_same_weights(imported(snapshot), source("plain"))

    (snapshot / "tokenizer.json").unlink()
    (snapshot / "tokenizer.json").symlink_to(shutil.copy(source("plain") / "tokenizer.json", tmp_path / "hub"))
    with pytest.raises(InvalidInputError, match="leads outside"):
        imported(snapshot)


@pytest.mark.parametrize("location", ["../outside.data", "sub/../../outside.data", "{top}/outside.data", "a\0b"])
def test_external_data_may_not_be_named_outside_the_folder(location, folder, tmp_path, imported):
    shutil.copy(folder / "model.onnx.data", tmp_path / "outside.data")
    edit_entries(folder, location=location.format(top=tmp_path))
    with pytest.raises(InvalidInputError, match="is not a relative path inside"):
        imported(folder)


@pytest.mark.parametrize("name", ["model.onnx.data", "model.onnx", "config.json", "tokenizer.json"])
def test_a_link_may_not_lead_outside_the_folder(name, folder, tmp_path, imported):
    (folder / name).symlink_to((folder / name).rename(tmp_path / name))
    with pytest.raises(InvalidInputError, match=f"{name} is a link that leads outside"):
        imported(folder)


def test_a_linked_folder_may_not_lead_outside_either(folder, tmp_path, imported):
    shutil.copy(folder / "model.onnx.data", tmp_path)
    (folder / "up").symlink_to(tmp_path)
    edit_entries(folder, location="up/model.onnx.data")
    with pytest.raises(InvalidInputError, match="leads outside"):
        imported(folder)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"location": "absent"}, "absent' is missing"),
        ({"location": "pipe"}, "is not a file"),
        ({"location": "x" * 5000}, "is missing"),
        ({"offset": "-8"}, "from byte -8"),
        ({"offset": str(2**70)}, "the file is truncated"),
        ({"offset": "first"}, "not a number"),
        ({"length": "12"}, "has 12 bytes, but its shape"),
    ],
)
def test_external_data_that_is_not_there_is_named(changes, cause, folder, imported):
    os.mkfifo(folder / "pipe")
    edit_entries(folder, **changes)
    with pytest.raises(InvalidInputError, match=cause):
        imported(folder)


@pytest.mark.parametrize("dims", [[2**18, 2**18], [2**62, 2**62], [-1, 96], [0, 2**62], [1] * 100])
@pytest.mark.parametrize("external", [False, True])
def test_an_absurd_shape_is_refused(dims, external, folder, imported):
    with edited(folder) as model:
        if not external:
            model.graph.initializer[1].CopyFrom(TensorProto(name="t", data_type=TensorProto.FLOAT, float_data=[1]))
        model.graph.initializer[1].dims[:] = dims
    with pytest.raises(InvalidInputError, match=r"tensor .* shape"):
        imported(folder)


def test_weights_that_the_disk_cannot_hold_are_refused_before_any_is_written(folder, tmp_path, imported, monkeypatch):
    usage = shutil.disk_usage(folder)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=100_000))
    with pytest.raises(TokenplaneError, match="its weights need 1 MB"):
        imported(folder)
    assert not list((tmp_path / "staging-0").iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the probe's memory")
def test_a_graph_that_asks_for_absurd_memory_as_it_runs_is_refused(folder, imported):
    with edited(folder) as model:
        insert_after(model, nodes(model, "Unsqueeze")[0], "Tile", np.array([2**31]))
    with pytest.raises(InvalidInputError, match=r"fails in ONNX Runtime, where it may take [\d,]+ MB.* Tile node"):
        imported(folder)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no graph"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "Git LFS pointer"),
        (b"<!doctype html>", "truncated, damaged or not ONNX"),
        (b"\x3a\xff\xff\xff\xff\xff\xff\xff\xff\x7f", "runs past the end"),
    ],
)
def test_a_file_that_is_no_graph_is_named(content, cause, folder, imported):
    (folder / "model.onnx").write_bytes(content)
    with pytest.raises(InvalidInputError, match=rf"model\.onnx: .*{cause}"):
        imported(folder)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize(("count", "probed"), [(30, False), pytest.param(150, True, marks=pytest.mark.slow)])
def test_damaged_graphs_give_only_clear_errors(count, probed, is_fused, source, traced, tmp_path, monkeypatch):
    folder = fused(source("plain"), tmp_path / "export") if is_fused else traced("qwen2")
    move_data_out(folder)
    if not probed:
        monkeypatch.setattr(conversion, "probe", lambda *_: None)
    assert len(fuzz(folder, count, tmp_path / "staging")) > 5


def test_an_export_is_built_from_a_revision_on_the_hub(folder, source, tmp_path, monkeypatch):
    build(folder, tmp_path / "local")
    with hub_in_use(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(folder, "onnx")
        hub.publish(source("plain"))
        build(NAME, tmp_path / "engine", revision="onnx")
    assert "model.onnx" in hub.downloaded
    assert (tmp_path / "engine/config.json").read_text() == (tmp_path / "local/config.json").read_text()
