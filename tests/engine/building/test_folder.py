"""An engine folder gives what its source gives, anywhere, or says that it is damaged."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import torch
import xxhash
from safetensors.numpy import load_file, save_file

from tests.support.stand_ins import Recorder, Rigid
from tests.support.tiny_models import (
    EOS,
    HYBRIDS,
    SMOLLM,
    VOCAB,
    edit_json,
    engine_logprobs,
    greedy,
    oracle,
    oracle_logits,
    random_tokens,
    save_model,
    tokens_of,
)
from tokenplane import InvalidInputError, UnsupportedError
from tokenplane_engine.checkpoints import engine_folder
from tokenplane_engine.checkpoints.checksums import checksum, format_1_checksum

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]
KEPT = np.array([*range(1, 256, 3), EOS])


def save_map(path, ids=KEPT):
    save_file({"vocab_map": np.asarray(ids)}, path)
    return path


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
@pytest.mark.parametrize("family", ["llama", *HYBRIDS])
def test_a_moved_engine_has_the_bits_of_its_source(built, open_llm, tmp_path, family, quantization):
    source = save_model(
        tmp_path / "source", family, dtype=torch.bfloat16, shard="200KB", tie_word_embeddings=family == "llama"
    )
    expected = open_llm(source, quantization=quantization).chat(CHAT, greedy(12, logprobs=2))
    moved = built(source, quantization=quantization).rename(tmp_path / "moved")
    shutil.rmtree(source)
    assert open_llm(moved).chat(CHAT, greedy(12, logprobs=2)) == expected
    assert not any(path.is_symlink() or str(tmp_path).encode() in path.read_bytes() for path in moved.iterdir())


def test_the_real_model_gives_its_checkpoints_tokens(built, open_llm):
    expected = open_llm(SMOLLM).chat(CHAT, greedy(16, logprobs=1))
    assert open_llm(built(SMOLLM)).chat(CHAT, greedy(16, logprobs=1)) == expected


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_quantised_weights_are_small_and_run_on_a_backend_with_other_formats_or_none(
    built, open_llm, tmp_path, caplog, quantization
):
    source, ids = save_model(tmp_path / "source", hidden_size=192, intermediate_size=128), random_tokens(30)
    engine = built(source, quantization=quantization)
    bits = 8 * (engine / "model.safetensors").stat().st_size / sum(p.numel() for p in oracle(source).parameters())
    assert bits < int(quantization[3:]) + 0.7
    regrouped, widened = (
        engine_logprobs(open_llm(engine, backend=backend, kv_cache_dtype="float32", fallback=False), ids)
        for backend in ("reference", Rigid)
    )
    assert "widened" in caplog.text
    np.testing.assert_allclose(widened, regrouped, atol=1e-5)
    with pytest.raises(InvalidInputError, match=f"weights are {quantization}: build it again with --quantization"):
        open_llm(engine, quantization="int4" if quantization == "int8" else "int8")


def test_a_layer_whose_scales_float16_cannot_hold_is_not_quantised(built, open_llm, editable, caplog):
    tensors, ids = load_file(editable / "model.safetensors"), random_tokens(30)
    tensors["model.layers.0.mlp.up_proj.weight"] *= 2.0**-24
    tensors["model.layers.0.mlp.down_proj.weight"] *= 2.0**24
    save_file(tensors, editable / "model.safetensors", {"format": "pt"})
    found = engine_logprobs(open_llm(built(editable, quantization="int8")), ids)
    assert "float16 cannot hold their scales" in caplog.text
    assert np.abs(found - oracle_logits(oracle(editable), ids).log_softmax(-1).numpy()).mean() < 0.05


def test_the_embedding_has_a_file_of_its_own_in_a_source_and_in_an_engine(built, open_llm, editable):
    tensors = load_file(editable / "model.safetensors")
    save_file({"embedding": (table := tensors.pop("model.embed_tokens.weight"))}, editable / "embedding.safetensors")
    save_file(tensors, editable / "model.safetensors")
    engine = built(editable)
    np.testing.assert_array_equal(load_file(engine / "embedding.safetensors")["embedding"], table)
    assert open_llm(engine).generate("hi", greedy(5)) == open_llm().generate("hi", greedy(5))


@pytest.mark.parametrize("tied", [False, True])
def test_a_reduced_vocabulary_shrinks_the_head_and_keeps_the_ids(built, open_llm, tmp_path, tied):
    source, prompt = save_model(tmp_path / "source", tie_word_embeddings=tied), random_tokens(9)
    engine = built(source, vocab_map=save_map(tmp_path / "kept.safetensors"), max_lm_heads=1)
    llm = open_llm(engine, kv_cache_dtype="float32", extensions=[recorder := Recorder()])
    assert [spec.shape for spec in recorder.of("allocate") if spec.name == "lm_head.weight"] == [(len(KEPT), 96)]
    (output,) = llm.generate([prompt], greedy(12, logprobs=0))[0].outputs
    logits = oracle_logits(oracle(source), prompt + output.token_ids)[len(prompt) - 1 : -1, KEPT]
    assert output.token_ids == KEPT[logits.argmax(-1)].tolist()
    assert [row[token] for row, token in zip(output.logprobs, output.token_ids, strict=True)] == pytest.approx(
        logits.log_softmax(-1).max(-1).values.tolist(), abs=2e-4
    )
    llm.bind_lm_head(0, np.random.default_rng(0).normal(size=(VOCAB, 96)))
    for more in (
        {"temperature": 2.0},
        {"temperature": 9.0, "top_k": 200},
        {"logit_bias": {0: 99}},
        {"beam_width": 3},
        {"lm_head": 0},
    ):
        assert set(tokens_of(llm.generate([prompt], greedy(20, **more)))[0]) <= set(KEPT)


def test_a_source_may_carry_its_own_vocabulary_map(built, open_llm, editable):
    edit_json(editable / "config.json", reduced_vocab_size=len(KEPT))
    with pytest.raises(InvalidInputError, match=r"vocab_map\.safetensors, which is missing"):
        built(editable)
    for ids, named in [
        (KEPT[1:], "reduced_vocab_size"),
        (KEPT[::-1].copy(), "in order"),
        (KEPT + 1, "from 0 to 257"),
        (KEPT - 1, f"lacks the end token {EOS}"),
        (KEPT * 1.0, "integers"),
    ]:
        save_map(editable / "vocab_map.safetensors", ids)
        with pytest.raises(InvalidInputError, match=named):
            built(editable)
    save_map(editable / "vocab_map.safetensors")
    assert set(tokens_of(open_llm(built(editable)).generate("hi", greedy(20)))[0]) <= set(KEPT)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def swap(path, size):
    """Exchange the second and the third piece of `size` bytes, counted from 64 KiB."""
    data, first = path.read_bytes(), (1 << 16) + size
    second, end = first + size, first + 2 * size
    path.write_bytes(data[:first] + data[second:end] + data[first:second] + data[end:])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", lambda path: flip(path, 200_000)),
        ("model.safetensors", lambda path: swap(path, 8)),
        ("model.safetensors", lambda path: swap(path, 4096)),
        ("model.safetensors", lambda path: swap(path, 1 << 16)),
        ("model.safetensors", lambda path: path.write_bytes(path.read_bytes()[:-8])),
        ("embedding.safetensors", lambda path: flip(path, -1)),
        ("embedding.safetensors", lambda path: path.write_bytes(b"")),
        ("tokenizer.json", lambda path: path.unlink()),
        ("config.json", lambda path: edit_json(path, rms_norm_eps=0.1)),
        ("config.json", lambda path: edit_json(path, "builder_config")),
        ("config.json", lambda path: edit_json(path, tokenplane_engine=[])),
    ],
)
def test_a_damaged_engine_is_refused(built, open_llm, name, damage):
    damage((engine := built(pack=False)) / name)
    with pytest.raises(InvalidInputError, match=f"is damaged: {name}.*build it again"):
        open_llm(engine)


def test_an_engine_that_is_built_again_as_it_opens_is_not_mixed_with_the_old(built, open_llm, tmp_path, monkeypatch):
    engine, other = built(pack=False), built(save_model(tmp_path / "source", rms_norm_eps=0.1), "other")

    def replaced_after(path):
        found = checksum(path)
        if path.name == "model.safetensors":
            engine.rename(tmp_path / "old")
            other.rename(engine)
        return found

    monkeypatch.setattr(engine_folder, "checksum", replaced_after)
    with pytest.raises(InvalidInputError, match="built again since it was opened"):
        open_llm(engine)


def test_each_files_checksum_is_its_xxh3(built):
    files = json.loads(((engine := built()) / "config.json").read_text())["tokenplane_engine"]["files"]
    others = [path for path in engine.iterdir() if path.name != "config.json"]
    assert files == {path.name: xxhash.xxh3_128_hexdigest(path.read_bytes()) for path in others}


@pytest.mark.parametrize("size", [0, 100, 1 << 16, (3 << 16) + 100])
def test_format_1_summed_each_whole_block(tmp_path, size):
    """The frozen engines' files are too small to hold a block."""
    data, digest = np.random.default_rng(0).bytes(size), hashlib.sha256()
    whole = size - size % (1 << 16)
    for block in range(0, whole, 1 << 16):
        words = (int.from_bytes(data[at : at + 8], "little") for at in range(block, block + (1 << 16), 8))
        digest.update((sum(words) % 2**64).to_bytes(8, "little"))
    digest.update(data[whole:])
    (tmp_path / "file").write_bytes(data)
    assert format_1_checksum(tmp_path / "file") == digest.hexdigest()


def test_an_engine_carries_a_tokenizers_other_files(built, editable):
    files = {
        "tokenizer.model": b"\n\x0e\xff\x00\r\n",
        "merges.txt": "#version: 0.2\nĠ t\n".encode(),
        "vocab.json": b"{}",
    }
    for name, data in files.items():
        (editable / name).write_bytes(data)
    engine = built(editable)
    assert {name: (engine / name).read_bytes() for name in files} == files


def test_a_newer_engine_is_refused_with_both_versions(built, open_llm):
    edit_json((engine := built()) / "config.json", tokenplane_engine={"format_version": 99})
    with pytest.raises(UnsupportedError, match=r"version 99, and this release reads up to \d"):
        open_llm(engine)


def test_text_files_may_be_saved_again_by_an_editor(built, open_llm):
    engine = built()
    for path in engine.glob("*.json"):
        path.write_bytes(json.dumps(json.loads(path.read_bytes()), indent=4).replace("\n", "\r\n").encode("utf-8-sig"))
    assert open_llm(engine).chat(CHAT, greedy(4)) == open_llm().chat(CHAT, greedy(4))
