"""An engine starts from its packed weights where they fit. Elsewhere it says why not, and it never runs on damage."""

import errno
import json
import logging
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from tests.support.tiny_models import EOS, VOCAB, greedy, save_model
from tokenplane import InvalidInputError, PluginError, hookimpl
from tokenplane_engine import BuilderConfig, build
from tokenplane_engine.building.description import describe
from tokenplane_engine.checkpoints import packed_file
from tokenplane_engine.runtime import packed_weights
from tokenplane_reference import ReferenceBackend

PARAMS = greedy(6, logprobs=2)


class Adoptions:
    contract_version = 2

    def __init__(self):
        self.names = []

    @hookimpl
    def adopt_packed(self, buffer):
        self.names.append(buffer.spec.name)


class WatchesWrites:
    @hookimpl
    def write(self):
        pass


def change(path, edit):
    data = edit(bytearray(path.read_bytes()))
    path.unlink()
    path.write_bytes(data)


def flipped(at):
    def edit(data):
        data[at] ^= 1
        return data

    return edit


@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize(("family", "backend"), [("llama", "cpu"), ("mixtral", "cpu"), ("qwen3", "reference")])
def test_a_packed_start_reads_no_portable_weight_and_has_the_bits_of_its_source(
    open_llm, tmp_path, caplog, family, backend, quantization
):
    source = save_model(tmp_path / "source", family, dtype=torch.bfloat16)
    expected = open_llm(source, backend=backend, quantization=quantization).generate("hi", PARAMS)
    build(source, engine := tmp_path / "engine", quantization=quantization, backend=backend)
    change(engine / "model.safetensors", flipped(-1))  # Reading any of it would be an error.
    caplog.clear()
    llm = open_llm(engine, backend=backend, extensions=[adoptions := Adoptions()])
    assert llm.generate("hi", PARAMS) == expected
    assert "model.embed_tokens.weight" in adoptions.names
    assert not caplog.records


def test_without_pack_there_are_only_portable_weights(tiny, open_llm, tmp_path, caplog):
    build(tiny, engine := tmp_path / "engine", pack=False)
    assert not list(engine.glob("packed*"))
    assert open_llm(engine).generate("hi", PARAMS) == open_llm().generate("hi", PARAMS)
    assert "packed" not in caplog.text
    assert "packed" not in describe(engine)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"backend": "reference"}, "their layout is 'cpu, version"),
        ({"quantization": "int8"}, "they do not hold model.embed_tokens.weight (int8"),
        ({"extensions": [WatchesWrites()]}, "or an extension adopts none"),
    ],
)
def test_packed_weights_that_do_not_fit_are_passed_over_with_a_warning(built, open_llm, caplog, settings, reason):
    assert open_llm(built(), **settings).generate("hi", PARAMS) == open_llm(**settings).generate("hi", PARAMS)
    assert reason in caplog.text


@pytest.mark.parametrize("name", ["packed.bin", "packed.index"])
def test_packed_weights_may_be_deleted(built, open_llm, caplog, name):
    ((engine := built()) / name).unlink()
    assert open_llm(engine).generate("hi", PARAMS) == open_llm().generate("hi", PARAMS)
    assert f"{name} is missing" in caplog.text
    assert "packed" not in describe(engine)
    assert "packed" in describe(built())


def test_weights_that_another_release_packed_are_not_used(built, open_llm, monkeypatch, caplog):
    engine = built()
    monkeypatch.setattr(packed_weights, "release_of", lambda _: "99.0")
    open_llm(engine, extensions=[adoptions := Adoptions()])
    assert "another release" in caplog.text
    assert not adoptions.names


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("packed.bin", flipped(0)),
        ("packed.bin", flipped(250_000)),
        ("packed.bin", flipped(-1)),
        ("packed.bin", lambda data: data[:-1]),
        ("packed.bin", lambda data: data + b"\0"),
        ("packed.bin", lambda data: b""),
        ("packed.index", lambda data: data.replace(b'"offset":0,', b'"offset":256,')),
        ("packed.index", lambda data: data[:50]),
    ],
)
def test_damaged_packed_weights_are_refused_until_the_engine_is_built_again(built, open_llm, monkeypatch, name, edit):
    monkeypatch.setattr(packed_file, "_SMALLEST_PART", 50_000)
    engine = built()
    assert len(json.loads((engine / "packed.index").read_text())["checksums"]) == 4
    change(engine / name, edit)
    for use in (open_llm, describe):
        with pytest.raises(InvalidInputError, match=f"is damaged: {name} is not as it was built"):
            use(engine)
    open_llm(built())


def test_the_packed_weights_of_another_engine_are_refused(built, open_llm, tmp_path):
    engine, other = built(), built(save_model(tmp_path / "source", dtype=torch.bfloat16), "other")
    for name in ("packed.bin", "packed.index"):
        (engine / name).unlink()
        shutil.copy(other / name, engine / name)
    with pytest.raises(InvalidInputError, match=r"is damaged: packed\.index"):
        open_llm(engine)


def test_portable_weights_are_checked_before_they_are_used(built, open_llm):
    change((engine := built()) / "model.safetensors", flipped(-1))
    for use in (describe, lambda path: open_llm(path, backend="reference")):
        with pytest.raises(InvalidInputError, match=r"is damaged: model\.safetensors"):
            use(engine)


def test_packed_weights_do_not_stand_in_for_portable_ones_that_were_replaced(built, open_llm):
    tensors = load_file(path := (engine := built()) / "model.safetensors")
    save_file({name: 2 * tensor for name, tensor in tensors.items()}, path)
    with pytest.raises(InvalidInputError, match=r"is damaged: model\.safetensors"):
        open_llm(engine)


def test_a_packed_start_checks_the_vocabulary_map(built, open_llm, tmp_path):
    kept = np.array([*range(1, 256, 3), EOS])
    save_file({"vocab_map": kept}, tmp_path / "kept.safetensors")
    engine = built(vocab_map=tmp_path / "kept.safetensors")
    assert (engine / "packed.bin").exists()
    kept[1] += 1
    save_file({"vocab_map": kept}, engine / "vocab_map.safetensors")
    with pytest.raises(InvalidInputError, match=r"is damaged: vocab_map\.safetensors"):
        open_llm(engine)


def test_a_backend_that_is_not_installed_is_refused_before_the_build(tiny, tmp_path):
    with pytest.raises(PluginError, match="'cpuu' is not installed"):
        build(tiny, tmp_path / "engine", backend="cpuu")
    assert not list(tmp_path.iterdir())


def test_a_running_engine_outlives_a_new_build_and_its_folder(built, open_llm, tmp_path):
    llm = open_llm(engine := built(), enable_prefix_caching=False)
    expected = llm.generate("hi", PARAMS)
    built(save_model(tmp_path / "source", dtype=torch.bfloat16))
    assert llm.generate("hi", PARAMS) == expected
    shutil.rmtree(engine)
    assert llm.generate("hi", PARAMS) == expected


@pytest.mark.parametrize("quantization", [None, "int4"])
def test_binding_lm_heads_leaves_the_file_and_the_models_own_head_as_they_are(built, open_llm, quantization):
    engine = built(max_lm_heads=1, quantization=quantization)
    before = (engine / "packed.bin").read_bytes()
    llm = open_llm(engine, extensions=[adoptions := Adoptions()])
    own = llm.generate("hi", PARAMS)
    llm.bind_lm_head(0, np.random.default_rng(0).normal(size=(VOCAB, 96)))
    assert llm.generate("hi", greedy(6, logprobs=2, lm_head=0))[0].outputs != own[0].outputs
    assert llm.generate("hi", PARAMS)[0].outputs == own[0].outputs
    assert "lm_head.weight" in adoptions.names
    assert (engine / "packed.bin").read_bytes() == before


def test_mapped_weights_count_as_used_memory(built, open_llm):
    engine, settings = built(), {"backend_options": {"memory_bytes": 1 << 28}, "num_blocks": 8}
    mapped = open_llm(engine, **settings).device.memory_info()
    (engine / "packed.bin").unlink()
    assert mapped == open_llm(engine, **settings).device.memory_info()


def test_a_backend_with_no_packed_layout_builds_a_portable_engine(tiny, tmp_path, caplog):
    class Without(ReferenceBackend):
        packed_layout = read_packed = adopt_packed = None

    caplog.set_level(logging.INFO, "tokenplane")
    build(tiny, engine := tmp_path / "engine", BuilderConfig(), backend=Without)
    assert "Without has no packed layout" in caplog.text
    assert not list(engine.glob("packed*"))


def test_a_disk_with_no_room_for_packed_weights_still_gets_an_engine(built, open_llm, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(packed_file.DataWriter, "flush", full)
    engine = built()
    assert "no room for them" in caplog.text
    assert not list(engine.glob("packed*"))
    assert open_llm(engine).generate("hi", PARAMS) == open_llm().generate("hi", PARAMS)


def test_the_writer_aligns_each_array_and_writes_whole_huge_pages():
    writes, rng = [], np.random.default_rng(0)

    class File:
        def write(self, data):
            writes.append(bytes(data))

    arrays = [rng.integers(0, 256, size, np.uint8) for size in (2 << 20, 1, 5_000_001, 300, 2_000_000, 100)]
    writer = packed_file.DataWriter(File())
    offsets = [writer.append(array) for array in arrays]
    assert all(len(data) % (2 << 20) == 0 for data in writes)
    writer.flush()
    whole = b"".join(writes)
    assert len(whole) == writer.nbytes
    for offset, array in zip(offsets, arrays, strict=True):
        assert offset % 256 == 0
        assert whole[offset : offset + len(array)] == array.tobytes()
