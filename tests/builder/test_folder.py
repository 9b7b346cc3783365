"""An engine folder gives what its source gives, anywhere, or says that it is damaged."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from tests.engine.stand_ins import Recorder, Rigid
from tests.engine.tiny_models import (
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
    np.testing.assert_allclose(widened, regrouped, atol=0.02)  # Widening rounds to float16.
    with pytest.raises(InvalidInputError, match=f"weights are {quantization}: build it again with --quantization"):
        open_llm(engine, quantization="int4" if quantization == "int8" else "int8")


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


def swap_blocks(path):
    data, size = path.read_bytes(), 1 << 16
    path.write_bytes(data[:size] + data[2 * size : 3 * size] + data[size : 2 * size] + data[3 * size :])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", lambda path: flip(path, 200_000)),
        ("model.safetensors", swap_blocks),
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
    damage((engine := built()) / name)
    with pytest.raises(InvalidInputError, match=f"is damaged: {name}.*build it again"):
        open_llm(engine)


def test_a_newer_engine_is_refused_with_both_versions(built, open_llm):
    edit_json((engine := built()) / "config.json", tokenplane_engine={"format_version": 99})
    with pytest.raises(UnsupportedError, match=r"version 99, and this release reads up to \d"):
        open_llm(engine)


def test_text_files_may_be_saved_again_by_an_editor(built, open_llm):
    engine = built()
    for path in engine.glob("*.json"):
        path.write_bytes(json.dumps(json.loads(path.read_bytes()), indent=4).replace("\n", "\r\n").encode("utf-8-sig"))
    assert open_llm(engine).chat(CHAT, greedy(4)) == open_llm().chat(CHAT, greedy(4))
