"""Adapters whose modules PEFT names otherwise than a Llama's, and those that hold more than low-rank matrices."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file

from tests.support.tiny_adapters import adapted, edit_tensors, save_adapter
from tests.support.tiny_models import (
    HYBRIDS,
    SIZES,
    edit_json,
    engine_logprobs,
    greedy,
    oracle,
    oracle_logprobs,
    random_tokens,
    save_model,
    save_random,
)
from tokenplane import InvalidInputError, LoraCacheConfig, UnsupportedError
from tokenplane_engine import BuilderConfig, build
from tokenplane_engine.adapters.peft import largest_rank

IDS = random_tokens(24)
EXACT = {"max_lora_rank": 8, "kv_cache_dtype": "float32", "lora_cache": LoraCacheConfig(dtype="float32")}
TOWER = {
    "depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "patch_size": 4,
    "out_hidden_size": SIZES["hidden_size"], "num_position_embeddings": 16, "deepstack_visual_indexes": [0],
}  # fmt: skip


def with_tower(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")


@pytest.fixture(scope="module")
def towers(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5], "partial_rotary_factor": 1.0}
    folders = {}
    for family, own in (("qwen3_vl", {"head_dim": 32}), ("qwen3_5", HYBRIDS["qwen3_5_text"])):
        text = SIZES | own | {"rope_parameters": dict(rope)}
        config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=TOWER)
        model = transformers.AutoModelForImageTextToText.from_config(config)
        folders[family] = save_random(model, tmp_path_factory.mktemp(family))
    return folders


def assert_as_peft(llm, adapter, model):
    found = engine_logprobs(llm, IDS, lora=adapter)
    np.testing.assert_allclose(found, oracle_logprobs(model, IDS), atol=5e-4)
    assert np.abs(found - engine_logprobs(llm, IDS)).max() > 0.01


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": r".*language_model.*\.(q_proj|v_proj|in_proj_qkv|down_proj)"},
        {"target_modules": "all-linear", "copies": True},
        {"target_modules": "all-linear", "exclude_modules": r"model\.language_model\.layers\.0\..*"},
        {"target_modules": ["model.language_model.layers.1.mlp.up_proj", "qkv"], "modules_to_save": ["merger"]},
        {"layers_to_transform": [1], "layers_pattern": "language_model.layers"},
        {"layers_to_transform": [0], "target_modules": ["up_proj", "qkv"]},
        {
            "rank_pattern": {r"language_model\.layers\.0\..*": 2},
            "alpha_pattern": {r"^model\.layers\..*": 99, r"^model\.language_model\.layers\.1\..*": 40},
        },
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:The following alpha_pattern keys")
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_an_adapter_trained_beside_a_vision_tower_gives_pefts_result(open_llm, towers, tmp_path, family, options):
    adapter = save_adapter(towers[family], tmp_path, load=with_tower, **options)
    assert_as_peft(open_llm(towers[family], **EXACT), adapter, adapted(towers[family], adapter, with_tower))


def test_the_same_checkpoint_takes_an_adapter_trained_without_its_tower(open_llm, towers, tmp_path):
    base, alphas = towers["qwen3_5"], {r"^model\.layers\.1\..*": 40}
    adapter = save_adapter(base, tmp_path, target_modules=r"model\.layers\..*_proj", alpha_pattern=alphas)
    assert_as_peft(open_llm(base, **EXACT), adapter, adapted(base, adapter))


def test_an_adapter_of_the_tower_alone_leaves_text_as_it_is_and_needs_no_rank(open_llm, towers, tmp_path):
    base = towers["qwen3_vl"]
    adapter = save_adapter(base, tmp_path, load=with_tower, target_modules=["qkv"], r=32)
    found = engine_logprobs(open_llm(base, **EXACT), IDS, lora=adapter)
    np.testing.assert_allclose(found, oracle_logprobs(adapted(base, adapter, with_tower), IDS), atol=5e-4)
    assert largest_rank(adapter) == 1
    with pytest.raises(InvalidInputError, match="selects no projection"):
        open_llm(**EXACT).generate("hi", lora=adapter)


@pytest.mark.filterwarnings("ignore:Found unexpected adapter keys")  # PEFT does not rename the embedding's copy.
def test_nemotron_h_takes_the_names_of_transformers_and_of_its_own_code(open_llm, tmp_path):
    base = save_model(tmp_path / "base", "nemotron_h")
    options = {"target_modules": r"model\.layers\..*\.(in|q|up)_proj", "alpha_pattern": {r"^model\.layers\.1\..*": 40}}
    adapter = save_adapter(base, tmp_path / "adapter", copies=True, **options)
    llm, model = open_llm(base, **EXACT), adapted(base, adapter)
    assert_as_peft(llm, adapter, model)

    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("model.model.model.", "model.model.backbone.")] = tensors.pop(name)

    edit_tensors(adapter, rename)
    assert_as_peft(llm, adapter, adapted(base, adapter))
    edit_json(adapter / "adapter_config.json", **json.loads(json.dumps(options).replace("model", "backbone")))
    assert_as_peft(llm, adapter, model)


def change_one_value(ending):
    def change(tensors):
        (name,) = (name for name in tensors if name.endswith(f"{ending}.weight"))
        tensors[name].view(-1)[-1] += 0.5

    return change


@pytest.mark.parametrize(("tied", "dtype"), [(False, torch.float32), (True, torch.bfloat16)])
def test_copies_of_the_embedding_and_the_head_are_taken_only_unchanged(open_llm, tmp_path, tied, dtype):
    base = save_model(tmp_path / "base", tie_word_embeddings=tied, dtype=dtype)
    adapter, llm = save_adapter(base, tmp_path / "adapter", copies=True), open_llm(base, **EXACT)
    assert_as_peft(llm, adapter, adapted(base, adapter))
    for module in ("embed_tokens", "lm_head"):
        edit_tensors(changed := shutil.copytree(adapter, tmp_path / module), change_one_value(module))
        with pytest.raises(UnsupportedError, match=f"copy of .*{module}.weight differs .* merge the adapter"):
            llm.generate("hi", lora=changed)


def test_a_trained_norm_or_a_resized_embedding_is_refused(open_llm, tiny, tmp_path):
    def resized(folder):
        model = oracle(folder)
        model.resize_token_embeddings(300, mean_resizing=False)
        return model

    edit_tensors(save_adapter(tiny, tmp_path / "norm", modules_to_save=["norm"]), change_one_value("model.norm"))
    for adapter in (tmp_path / "norm", save_adapter(tiny, tmp_path / "resized", load=resized, copies=True)):
        with pytest.raises(UnsupportedError, match="modules_to_save, save_embedding_layers"):
            open_llm(**EXACT).generate("hi", lora=adapter)


def test_copies_are_compared_with_a_quantised_engine_of_a_reduced_vocabulary(open_llm, tiny, tmp_path):
    save_file({"vocab_map": np.arange(1, SIZES["vocab_size"], 2)}, kept := tmp_path / "kept.safetensors")
    build(tiny, tmp_path / "engine", BuilderConfig(max_lora_rank=8), quantization="int4", vocab_map=kept)
    llm = open_llm(tmp_path / "engine")
    plain, copying = (save_adapter(tiny, tmp_path / str(copies), copies=copies) for copies in (False, True))
    assert llm.generate([IDS], greedy(4, logprobs=1), lora=copying) == llm.generate(
        [IDS], greedy(4, logprobs=1), lora=plain
    )
    edit_tensors(copying, change_one_value("lm_head"))
    with pytest.raises(UnsupportedError, match=r"lm_head\.weight differs"):
        llm.generate([IDS], lora=copying)
