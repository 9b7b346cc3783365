"""PEFT adapters: their results against PEFT's, and what is refused."""

import dataclasses
import json
import shutil

import numpy as np
import peft
import pytest
import torch

from tests.support.command import run
from tests.support.stand_ins import Rigid
from tests.support.tiny_adapters import adapted, edit_tensors, save_adapter
from tests.support.tiny_models import (
    VOCAB,
    edit_json,
    engine_logprobs,
    greedy,
    oracle_logprobs,
    random_tokens,
    save_model,
    tokens_of,
)
from tokenplane import InvalidInputError, LoraCacheConfig, TokenplaneError, UnsupportedError
from tokenplane_engine.adapters import patterns

IDS = random_tokens(40)
EXACT = {"max_lora_rank": 16, "kv_cache_dtype": "float32", "lora_cache": LoraCacheConfig(dtype="float32")}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    options = [{"r": 16}, {"r": 3, "target_modules": ["v_proj", "down_proj"]}, {"r": 8, "dtype": torch.bfloat16}]
    return [save_adapter(tiny, tmp_path_factory.mktemp("lora"), seed, **own) for seed, own in enumerate(options)]


@pytest.fixture
def spare(adapters, tmp_path):
    return shutil.copytree(adapters[0], tmp_path / "adapter")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"r": 16, "use_rslora": True},
        {"target_modules": None},
        {"target_modules": "all-linear", "exclude_modules": ["layers.0.mlp.up_proj", "k_proj"]},
        {"target_modules": r".*\.1\.(self_attn\.[qo]|mlp\.down)_proj", "exclude_modules": ".*o_proj"},
        {"layers_to_transform": [1], "layers_pattern": "layers"},
        {"layers_to_transform": 0, "target_modules": ["v_proj", "model.layers.1.mlp.gate_proj"]},
        {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 13}, "alpha_pattern": {"^model.layers.0.self_attn.v_proj": 50}},
        {"init_lora_weights": False, "lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
        {"init_lora_weights": "gaussian", "dtype": torch.float16},
        {"init_lora_weights": "orthogonal", "lora_alpha": 0.5},
        {"init_lora_weights": "mica"},
        {"init_lora_weights": "nora"},
        {"layers_to_transform": [0], "layers_pattern": ["h", r"mod\w+\.lay.rs"]},
        {"modules_to_save": ["lm_head", "embed_tokens", "norm"]},
    ],
    ids=str,
)
def test_each_option_gives_pefts_result(open_llm, tiny, tmp_path, options):
    folder, llm = save_adapter(tiny, tmp_path, **options), open_llm(**EXACT, fallback=False)
    found = engine_logprobs(llm, IDS, lora=folder)
    np.testing.assert_allclose(found, oracle_logprobs(adapted(tiny, folder), IDS), atol=1e-4)
    assert np.abs(found - engine_logprobs(llm, IDS)).max() > 0.01


@pytest.mark.parametrize("backend", ["reference", "torch", Rigid], ids=str)
def test_other_backends_give_pefts_result_in_a_mixed_batch(open_llm, tiny, adapters, backend):
    llm, loras = open_llm(backend=backend, **EXACT), [adapters[1], None, adapters[0]]
    results = llm.generate([IDS] * 3, greedy(4, logprobs=0), lora=loras)
    for lora, result in zip(loras, results, strict=True):
        (output,), model = result.outputs, adapted(tiny, lora or adapters[0])
        if lora is None:
            model.disable_adapter_layers()
        expected = oracle_logprobs(model, IDS + output.token_ids)[len(IDS) - 1 + np.arange(4), output.token_ids]
        np.testing.assert_allclose([next(iter(row.values())) for row in output.logprobs], expected, atol=1e-4)


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_a_mixed_batch_has_the_bits_of_each_request_alone_on_one_trace(open_llm, adapters, quantization):
    loras, params = [adapters[0], None, adapters[1], adapters[2], adapters[0]], greedy(8, logprobs=VOCAB)
    prompts = [random_tokens(length) for length in (30, 7, 1, 18, 30)]
    settings = {"max_lora_rank": 16, "quantization": quantization, "fallback": False}
    single = open_llm(**settings, enable_prefix_caching=False)
    alone = [single.generate([prompt], params, lora=lora)[0] for prompt, lora in zip(prompts, loras, strict=True)]
    assert single.stats().trace_captures == 1
    assert open_llm(**settings, max_num_batched_tokens=20).generate(prompts, params, lora=loras) == alone
    base = open_llm(quantization=quantization).generate(prompts, params)
    assert [ours == plain for ours, plain in zip(alone, base, strict=True)] == [lora is None for lora in loras]


@pytest.mark.parametrize("faint", ["lora_A", "lora_B"])
def test_matrices_too_faint_for_float16_give_pefts_result_in_the_default_cache(open_llm, tiny, spare, faint):
    edit_tensors(spare, lambda tensors: [tensor.mul_(2.0**-24) for name, tensor in tensors.items() if faint in name])
    edit_json(spare / "adapter_config.json", lora_alpha=16 * 2**24)
    found = engine_logprobs(open_llm(max_lora_rank=16, kv_cache_dtype="float32"), IDS, lora=spare)
    np.testing.assert_allclose(found, oracle_logprobs(adapted(tiny, spare), IDS), atol=5e-3)


def test_a_prefix_is_only_shared_by_the_same_weights(open_llm, adapters, spare):
    llm, params = open_llm(max_lora_rank=16), greedy(4, logprobs=5)
    for lora, hit in ((spare, 0), (adapters[1], 0), (None, 0), (spare, 32)):
        before = llm.stats().prefix_hit_tokens
        assert llm.generate([IDS], params, lora=lora) == open_llm(max_lora_rank=16).generate([IDS], params, lora=lora)
        assert llm.stats().prefix_hit_tokens - before == hit
    old = llm.generate([IDS], params, lora=spare)
    edit_tensors(spare, lambda tensors: [tensor.mul_(2) for tensor in tensors.values()])
    new = llm.generate([IDS], params, lora=spare)
    assert old != new == open_llm(max_lora_rank=16).generate([IDS], params, lora=spare)


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True}, {"modules_to_save": ["lm_head"]}, {"bias": "all"}, {"lora_bias": True},
        {"init_lora_weights": "pissa"}, {"init_lora_weights": "olora"}, {"peft_type": "IA3"}, {"task_type": "SEQ_CLS"},
        {"layer_replication": [[0, 2]]}, {"trainable_token_indices": [1]}, {"alora_invocation_tokens": [5]},
        {"target_parameters": ["mlp.up_proj.weight"]}, {"target_modules": ["q_proj", "embed_tokens"]},
        {"an_option_of_a_later_peft": 1}, {"kasa_config": {}}, {"arrow_config": {}}, {"use_bdlora": {}},
    ],
    ids=str,
)  # fmt: skip
def test_an_option_that_would_change_the_result_is_refused_by_name(open_llm, spare, option):
    edit_json(spare / "adapter_config.json", **option)
    with pytest.raises(UnsupportedError, match=next(iter(option))):
        open_llm(max_lora_rank=16).generate("hi", lora=spare)


# A value other than the default for each field of LoraConfig, as it could stand in a file.
OTHER_VALUES = {
    "task_type": "CAUSAL_LM", "peft_type": "LOHA", "auto_mapping": {"a": "b"}, "peft_version": "0.5.0",
    "base_model_name_or_path": "a/b", "revision": "main", "inference_mode": False, "r": 8, "lora_alpha": 3,
    "target_modules": "ALL-Linear", "exclude_modules": "nothing", "lora_dropout": 0.5, "fan_in_fan_out": True,
    "bias": "lora_only", "use_rslora": True, "modules_to_save": ["norm"], "init_lora_weights": "lora_ga",
    "layers_to_transform": [0.0, 1], "layers_pattern": [], "rank_pattern": {"nothing": 2},
    "alpha_pattern": {"q_proj|k_proj": 1, "k_proj": 99}, "megatron_config": {"a": 1}, "megatron_core": "other",
    "trainable_token_indices": [1], "loftq_config": {"loftq_bits": 4}, "eva_config": {"rho": 1.0},
    "corda_config": {"corda_method": "kpm"}, "astra_config": {"verbose": True}, "lora_ga_config": {"stable_gamma": 4},
    "use_dora": True, "velora_config": {}, "alora_invocation_tokens": [1], "use_qalora": True, "qalora_group_size": 4,
    "monteclora_config": {}, "layer_replication": [[0, 1]], "runtime_config": {"ephemeral_gpu_offload": False},
    "lora_bias": True, "target_parameters": ["up_proj.weight"], "use_bdlora": {}, "arrow_config": {},
    "kasa_config": {}, "ensure_weight_tying": True,
}  # fmt: skip


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::RuntimeWarning")
def test_every_field_of_pefts_configuration_is_honoured_or_refused_by_name(open_llm, tiny, adapters, tmp_path):
    llm, refusals = open_llm(**EXACT), {}
    for field in dataclasses.fields(peft.LoraConfig):
        folder = shutil.copytree(adapters[0], tmp_path / str(len(list(tmp_path.iterdir()))))
        edit_json(folder / "adapter_config.json", **{field.name: OTHER_VALUES[field.name]})
        try:
            found = engine_logprobs(llm, IDS, lora=folder)
        except TokenplaneError as error:
            refusals[field.name] = str(error)
            continue
        np.testing.assert_allclose(found, oracle_logprobs(adapted(tiny, folder), IDS), atol=1e-4, err_msg=field.name)
    assert refusals.pop("r").count("has shape") == 1
    assert [name for name, message in refusals.items() if name not in message] == []
    assert len(refusals) == 17


@pytest.mark.parametrize(
    "key", ["target_modules", "exclude_modules", "layers_pattern", "rank_pattern", "alpha_pattern"]
)
def test_a_pattern_that_takes_exponential_time_is_refused_by_name(open_llm, spare, monkeypatch, key):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.2)
    slow = r"(.*\.?)*(q_proj|v_proj)"
    value = {slow: 16} if key in ("rank_pattern", "alpha_pattern") else slow
    edit_json(spare / "adapter_config.json", **{key: value}, layers_to_transform=0 if "layers" in key else None)
    with pytest.raises(InvalidInputError, match=f"{key} .* takes over 0.2 s .* simplify it"):
        open_llm(max_lora_rank=16).generate("hi", lora=spare)


def truncate(folder):
    path = folder / "adapter_model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])


def rename(tensors):
    for name in list(tensors):
        tensors[name.replace("layers", "blocks")] = tensors.pop(name)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "truncated or damaged"),
        (lambda f: (f / "adapter_model.safetensors").rename(f / "adapter_model.bin"), "pickled"),
        (lambda f: (f / "adapter_config.json").unlink(), "no adapter_config.json"),
        (lambda f: (f / "adapter_config.json").write_text("{"), "not valid JSON"),
        (lambda f: edit_json(f / "adapter_config.json", r=64), "rank 64 is above max_lora_rank 16"),
        (lambda f: edit_json(f / "adapter_config.json", r="8"), "r must be"),
        (lambda f: edit_json(f / "adapter_config.json", r=4), "has shape"),
        (lambda f: edit_json(f / "adapter_config.json", target_modules="("), "not a regular expression"),
        (lambda f: edit_json(f / "adapter_config.json", target_modules="a{99999999999}"), "not a regular expression"),
        (lambda f: edit_json(f / "adapter_config.json", target_modules=["c_attn"]), "selects no projection"),
        (lambda f: edit_json(f / "adapter_config.json", target_modules=["q_proj"]), "matches no module"),
        (lambda f: edit_json(f / "adapter_config.json", target_modules=".*j", layers_to_transform=0), "to be a list"),
        (lambda f: edit_json(f / "adapter_config.json", layers_pattern="layers"), "needs layers_to_transform"),
        (lambda f: edit_tensors(f, rename), "has no tensor"),
        (lambda f: edit_tensors(f, lambda t: t.update({"base_model.model.lm_head.weight": torch.ones(2)})), "lm_head"),
        (lambda f: edit_tensors(f, lambda t: t[max(t)].fill_(torch.nan)), "not finite"),
        (lambda f: edit_tensors(f, lambda t: t[min(t)].fill_(1e6)), "wider dtype"),
        (shutil.rmtree, "no adapter folder"),
    ],
)
def test_a_bad_adapter_fails_its_own_request_and_evicts_nothing(open_llm, adapters, spare, damage, message):
    tiers = [LoraCacheConfig(memory_type=memory, total_num_pages=3) for memory in ("host", "device")]
    llm = open_llm(max_lora_rank=16, lora_cache=tiers)
    expected = llm.generate([IDS, IDS], greedy(3), lora=[adapters[0], None])
    damage(spare)
    bad, base = llm.generate([IDS, IDS], greedy(3), lora=[spare, None], return_errors=True)
    assert isinstance(bad, TokenplaneError)
    assert message in str(bad)
    assert [*llm.generate([IDS], greedy(3), lora=adapters[0]), base] == expected
    assert (llm.stats().adapter_loads, llm.stats().adapter_evictions) == (1, 0)


@pytest.mark.parametrize("other", [{"hidden_size": 48}, {"num_hidden_layers": 1}, {"num_hidden_layers": 3}], ids=str)
def test_an_adapter_of_another_base_model_is_refused(open_llm, tmp_path, other):
    folder = save_adapter(save_model(tmp_path / "other", **other), tmp_path / "adapter")
    with pytest.raises(InvalidInputError, match="another base model"):
        open_llm(max_lora_rank=8).generate("hi", lora=folder)


def test_an_engine_without_a_rank_says_what_to_set(open_llm, adapters):
    with pytest.raises(InvalidInputError, match="max_lora_rank"):
        open_llm().generate("hi", lora=adapters[0])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_that_windows_saved_works(open_llm, adapters, spare, encoding):
    path = spare / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=1) + "\n\n", encoding, newline="\r\n")
    first, second = tokens_of(open_llm(max_lora_rank=16).generate([IDS] * 2, greedy(8), lora=[spare, adapters[0]]))
    assert first == second


def test_a_hub_name_is_found_in_the_cache_by_the_command(open_llm, tiny, adapters, tmp_path, monkeypatch):
    repository = tmp_path / "models--someone--adapter"
    shutil.copytree(adapters[0], repository / "snapshots/0")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("0")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    options = ["--backend", "cpu", "--max-tokens", 20, "--ignore-eos", "--check"]
    status, out, err = run("generate", tiny, "hi", "--lora", "someone/adapter", *options)
    ours, base = open_llm(max_lora_rank=16).generate(["hi"] * 2, greedy(20), lora=[adapters[0], None])
    assert status == 0, err
    assert base.outputs[0].text != out[:-1] == ours.outputs[0].text
