"""Each trained drafter is held to its PyTorch statement, in every layout that it loads from."""

import json
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from tests.engine.speculation.drafts import PROMPT, TRAINED, drafts_of
from tests.support import tiny_drafters as toy
from tests.support.rescaling import scale_values
from tests.support.stand_ins import Recorder
from tests.support.tiny_models import (
    edit_json,
    greedy,
    oracle,
    save_model,
)
from tokenplane import TokenplaneError
from tokenplane_engine import BuilderConfig, build

MEDUSA_TREE = [[0], [1], [0, 0], [0, 2], [1, 0], [0, 0, 1], [3, 1, 0]]
STATEMENTS = {
    "medusa": ({"tree": MEDUSA_TREE}, {"tree": MEDUSA_TREE}),
    "redrafter": ({}, {"beams": 5, "depth": 5}),
    "eagle3": (
        {"branches": 3, "num_speculative_tokens": 4, "max_verify_tree_size": 15},
        {"branches": 3, "depth": 4, "nodes": 14},
    ),
}


def assert_drafts_as_stated(open_llm, monkeypatch, speaker, drafter, method, folder):
    ours, stated = STATEMENTS[method]
    speculative = {"method": method, "model": folder, "adaptive": False, **ours}
    llm = open_llm(speaker, speculative=speculative, kv_cache_dtype="float32", max_num_batched_tokens=26, block_size=4)
    seen, model = drafts_of(monkeypatch), oracle(speaker)
    for seed in (0, 1):  # A chunked prefill, and then a prefix hit.
        llm.generate([PROMPT], greedy(16, temperature=1.0, seed=seed))
    whole = [(tokens, paths) for tokens, paths in seen if len(tokens) < len(PROMPT) + 10]
    assert len(whole) >= 4
    for tokens, paths in whole:
        with torch.no_grad():
            guessed = drafter.guess(ids := torch.tensor([tokens]), toy.hidden_states(model, ids), **stated)
        assert paths == {tuple(path[: end + 1]) for path in guessed for end in range(len(path))}


@pytest.mark.parametrize("method", TRAINED)
def test_a_trained_drafter_guesses_what_its_statement_does(open_llm, monkeypatch, speaker, drafters, options, method):
    assert_drafts_as_stated(open_llm, monkeypatch, speaker, drafters[method], method, options[method]["model"])


def random_drafter(speaker, make):
    """An untrained drafter whose weights are far from neutral."""
    torch.manual_seed(0)
    drafter = make(oracle(speaker).model.embed_tokens)
    for name, tensor in drafter.named_parameters():
        tensor.data *= torch.rand_like(tensor) + (0.5 if "norm" in name else 2)
    return drafter


def vllm_name(name):
    head, index, *_, kind = name.split(".")
    return f"lm_heads.{head}.weight" if index == "2" else f"blocks.{head}.layers.{index}.{kind}"


@pytest.mark.parametrize(
    ("method", "make", "names"),
    [
        ("medusa", lambda _: toy.Medusa(), lambda name: f"medusa_head.{name}"),
        ("medusa", lambda _: toy.Medusa(), vllm_name),
        ("medusa", lambda _: toy.Medusa(), lambda name: f"medusa_heads.{vllm_name(name)}"),
        ("redrafter", lambda embedding: toy.ReDrafter(embedding, 2 * toy.WIDTH, rnn=False), str),
        ("eagle3", lambda embedding: toy.Eagle3(embedding, 32), str),
    ],
    ids=["prefixed", "vllm", "vllm prefixed", "plain sums", "narrower"],
)
def test_so_does_each_other_layout(open_llm, monkeypatch, speaker, tmp_path, method, make, names):
    drafter = random_drafter(speaker, make)
    folder = toy.save(drafter, tmp_path, drafter.config, names)
    assert_drafts_as_stated(open_llm, monkeypatch, speaker, drafter, method, folder)


LAYER_IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize(
    "options",
    [
        {"taps": (0, 1, 6), LAYER_IDS: [0, 1, 6]},
        {"taps": (1, 3, 5, 7), LAYER_IDS: [1, 3, 5, 7]},
        {"taps": (1, 2, 6), "eagle_config": {LAYER_IDS: [0, 1, 5], "use_aux_hidden_state": True}},
        {"norm_before_residual": True},
        {"norm_output": True},
        {"norm_before_fc": True},
        {"fc_norm": True},
        {"logit_scale": 3.0},
        {"use_sliding_window": True, "sliding_window": 6},
    ],
    ids=str,
)
def test_eagle_honours_each_key_of_its_configuration(open_llm, monkeypatch, speaker, tmp_path, options):
    drafter = random_drafter(speaker, lambda embedding: toy.Eagle3(embedding, **options))
    folder = toy.save(drafter, tmp_path, drafter.config)
    assert_drafts_as_stated(open_llm, monkeypatch, speaker, drafter, "eagle3", folder)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_eagle_loads_in_the_speculators_layout(open_llm, monkeypatch, speaker, tmp_path, family):
    options = {LAYER_IDS: [1, 4, 6], "norm_before_residual": True, "norm_output": True}
    drafter = random_drafter(
        speaker, lambda embedding: toy.Eagle3(embedding, taps=(1, 4, 6), qk_norm=family == "qwen3", **options)
    )
    outer = {key: drafter.config.pop(key) for key in (*options, "draft_vocab_size")}
    config = outer | {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "target_hidden_size": None,
        "transformer_layer_config": transformers.AutoConfig.for_model(family, **drafter.config).to_diff_dict(),
    }
    folder = toy.save(drafter, tmp_path, config, lambda name: name.replace("midlayer.", "layers.0."))
    assert_drafts_as_stated(open_llm, monkeypatch, speaker, drafter, "eagle3", folder)

    build(speaker, tmp_path / "engine", BuilderConfig(eagle_base=True))
    build(folder, tmp_path / "engine", BuilderConfig(eagle_draft=True))
    assert_drafts_as_stated(open_llm, monkeypatch, speaker, drafter, "eagle3", tmp_path / "engine/draft")


@pytest.mark.parametrize("scale", [2.0**17, 2.0**-24])
def test_an_eagle_with_scaled_values_drafts_as_well(open_llm, speaker, options, tmp_path, scale):
    def accepted(folder):
        llm = open_llm(speaker, speculative={"method": "eagle3", "model": folder})
        llm.generate([PROMPT], greedy(40))
        return llm.stats().accepted_tokens

    plain = options["eagle3"]["model"]
    assert accepted(scale_values(shutil.copytree(plain, tmp_path / "scaled"), scale)) == accepted(plain) > 0


@pytest.mark.parametrize(
    ("method", "changes", "named"),
    [
        ("eagle3", {LAYER_IDS: [1, 2, 8]}, LAYER_IDS),
        ("eagle3", {LAYER_IDS: [1, 2]}, "fc.weight has shape"),
        ("eagle3", {"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state"),
        ("eagle3", {"speculators_model_type": "dflash"}, "speculators_model_type"),
        ("eagle3", {"norm_before_fc": True}, "no tensor input_norm"),
        ("eagle3", {"norm_output": "yes"}, "norm_output"),
        ("medusa", {"original_lm_head": True}, "original_lm_head"),
    ],
    ids=str,
)
def test_a_drafters_key_that_cannot_be_honoured_is_refused(
    open_llm, speaker, options, tmp_path, method, changes, named
):
    folder = shutil.copytree(options[method]["model"], tmp_path / "drafter")
    edit_json(folder / "config.json", **changes)
    with pytest.raises(TokenplaneError, match=named):
        open_llm(speaker, speculative={"method": method, "model": folder})


def test_eagle_keeps_within_the_limits_on_both_trees(open_llm, monkeypatch, speaker, options):
    limits, recorder = {"max_draft_tree_size": 4, "max_verify_tree_size": 8, "adaptive": False}, Recorder()
    llm = open_llm(speaker, speculative=options["eagle3"] | limits, trace="none", extensions=[recorder])
    seen = drafts_of(monkeypatch)
    llm.generate([PROMPT], greedy(30))
    assert max(len(paths) for _, paths in seen) <= 7
    assert max(len(path) for _, paths in seen for path in paths) == 3
    masked = [k for k in recorder.of("launch") if k.label == "eagle.attention" and k.mask]
    assert max(kernel.mask.shape[0] for kernel in masked) == 4


def test_a_token_map_leads_back_to_the_models_tokens(open_llm, speaker, drafters, tmp_path):
    def accepted(words):
        tensors = {vllm_name(name): tensor for name, tensor in drafters["medusa"].state_dict().items()}
        tensors = {name: tensor[words] if "lm_heads" in name else tensor for name, tensor in tensors.items()}
        safetensors.torch.save_file(tensors | {"token_map": words}, tmp_path / "model.safetensors")
        (tmp_path / "config.json").write_text(json.dumps({"num_heads": 3, "num_hidden_layers": 2}))
        llm = open_llm(speaker, speculative={"method": "medusa", "model": tmp_path})
        llm.generate([PROMPT], greedy(40))
        return llm.stats().accepted_tokens

    # No row's own number is a word, so nothing is accepted without the map, and its order must not matter.
    words = torch.arange(toy.FIRST, toy.FIRST + toy.WORDS)
    assert accepted(words.flip(0)) == accepted(words) > 0


@pytest.mark.parametrize("method", TRAINED)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("missing", "has no tensor|does not have"),
        ("extra", "tensor stray"),
        ("pickle", "pickled"),
        ("target", "another model|for a model whose"),
    ],
)
def test_a_drafter_loads_strictly(open_llm, speaker, options, tmp_path, method, damage, message):
    folder = shutil.copytree(options[method]["model"], tmp_path / "drafter")
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    if damage == "pickle":
        path.rename(folder / "pytorch_model.bin")
    elif damage == "target":
        speaker = save_model(tmp_path / "other", num_hidden_layers=toy.LAYERS)
    else:
        tensors.update(stray=torch.ones(1)) if damage == "extra" else tensors.pop(sorted(tensors)[1])
        safetensors.torch.save_file(tensors, path)
    with pytest.raises(TokenplaneError, match=message):
        open_llm(speaker, speculative={"method": method, "model": folder})
