"""`tokenplane inspect` of a model: each figure is compared with a real load, or with arithmetic by hand."""

import json
import shutil

import pytest
import torch

from tests.contract.version_1.plugin import Version1
from tests.support import sound_backends as sound
from tests.support.command import run
from tests.support.mock_hub import NAME, hub_in_use
from tests.support.stand_ins import limited
from tests.support.tiny_families import save_family
from tests.support.tiny_models import edit_json, greedy, oracle, random_tokens, save_model
from tokenplane import InvalidInputError, Purpose, TokenplaneError, hookimpl, kernels
from tokenplane_engine import LLM, build
from tokenplane_engine.inspection.forecast import forecast

DEEPSEEK_V3 = {
    "model_type": "deepseek_v3", "hidden_size": 7168, "intermediate_size": 18432, "moe_intermediate_size": 2048,
    "num_hidden_layers": 61, "first_k_dense_replace": 3, "num_attention_heads": 128, "num_key_value_heads": 128,
    "n_routed_experts": 256, "n_shared_experts": 1, "num_experts_per_tok": 8, "n_group": 8, "topk_group": 4,
    "q_lora_rank": 1536, "kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128,
    "vocab_size": 129280, "max_position_embeddings": 163840, "torch_dtype": "bfloat16",
}  # fmt: skip
MINISTRAL = {
    "model_type": "ministral", "hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 3,
    "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "vocab_size": 131072,
    "max_position_embeddings": 131072, "sliding_window": 1024,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
}  # fmt: skip


class Ledger:
    """An extension that keeps what a device has allocated."""

    def __init__(self):
        self.specs = []

    @hookimpl
    def device_opened(self, device):
        self.capabilities = device.capabilities

    @hookimpl
    def buffer_allocated(self, buffer):
        if buffer.spec.name != "placeholder":  # It only holds memory back while the cache is sized.
            self.specs.append(buffer.spec)

    def bytes_of(self, *purposes):
        return sum(self.capabilities.stored_bytes(spec) for spec in self.specs if spec.purpose in purposes)


def save(folder, tiny_family=None, **config):
    return save_family(folder, tiny_family, **config) if tiny_family else save_model(folder, **config)


def config_of(folder, tmp_path):
    """A folder with nothing but the model's config.json."""
    (tmp_path / "config").mkdir()
    shutil.copy(folder / "config.json", tmp_path / "config")
    return tmp_path / "config"


def with_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def real_fallbacks(folder, **settings):
    with LLM(folder, **settings) as llm:
        llm.generate([random_tokens(40), random_tokens(5)], greedy(3))
        return set(llm.device.fallbacks)


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        ({}, {"backend": "cpu"}),
        ({"dtype": torch.bfloat16, "tie_word_embeddings": True}, {"backend": "cpu", "quantization": "int4"}),
        ({"dtype": torch.float16}, {"backend": "cpu", "kv_cache_dtype": "float32", "max_model_len": 100}),
        ({"tie_word_embeddings": True, "head_dim": 32}, {"backend": sound.Tiled}),
        ({"family": "mistral", "sliding_window": 40}, {"backend": Version1, "max_num_seqs": 3}),
        ({"family": "qwen3_5_text"}, {"backend": "cpu", "num_blocks": 7}),
        ({}, {"backend": limited(40_000)}),
        ({"tiny_family": "gpt_oss", "dtype": torch.bfloat16}, {"backend": "cpu", "quantization": "int8"}),
        ({"tiny_family": "deepseek_v3"}, {"backend": limited(100_000)}),
        ({"tiny_family": "gemma4", "dtype": torch.bfloat16}, {"backend": "cpu"}),
    ],
)
def test_the_memory_is_what_a_real_load_allocates(tmp_path, config, settings):
    folder = save(tmp_path / "model", **config)
    about, ledger = forecast(config_of(folder, tmp_path), **settings), Ledger()
    memory = about["memory_bytes"]
    with LLM(folder, extensions=[ledger], **settings) as llm:
        assert about["runs"]
        loaded = ledger.bytes_of(Purpose.WEIGHT, Purpose.EMBEDDING, Purpose.CONSTANT)
        assert memory["weights"] + memory["rotary_tables"] == loaded
        assert about["kv_cache"]["bytes"] == ledger.bytes_of(Purpose.PAGED_KV)
        assert about["kv_cache_dtype"] == llm.kv_cache.dtype
        states = [spec for spec in ledger.specs if spec.purpose in (Purpose.RECURRENT_STATE, Purpose.CONV_STATE)]
        assert memory["state"] == sum(spec.nbytes // spec.shape[0] for spec in states)
        llm.generate([random_tokens(about["kv_cache"]["longest_sequence"] - 2)], greedy(2))
        assert 0 < ledger.bytes_of(Purpose.ACTIVATION) <= memory["activations"]


def test_the_weights_are_what_the_backend_says_it_has_lost(tiny):
    about = forecast(tiny, backend=Version1, num_blocks=1)
    with LLM(tiny, backend=Version1, num_blocks=1) as llm:
        used = about["free_bytes"] - llm.device.memory_info().free
    assert about["memory_bytes"]["weights"] == pytest.approx(used, rel=0.02)


def test_a_window_bounds_the_cache_of_its_layers(tmp_path):
    about = forecast(with_config(tmp_path, MINISTRAL), backend="cpu", max_num_batched_tokens=64)
    one_layer = 2 * 8 * 128 * 2  # Keys and values, KV heads, head size, float16.
    assert about["kv_bytes_per_token"] == 3 * one_layer
    assert about["memory_bytes"]["kv_cache"] == one_layer * (131072 + 2 * (1024 + 64 + 16))


@pytest.mark.parametrize("tied", [False, True])
def test_the_parameters_are_counted_as_transformers_counts_them(tmp_path, tied):
    folder = save_model(tmp_path / "model", tie_word_embeddings=tied)
    about = forecast(config_of(folder, tmp_path), backend="reference")
    assert about["parameters"] == about["active_parameters"] == oracle(folder).num_parameters()


@pytest.mark.parametrize(
    ("config", "settings", "expected", "reason"),
    [
        ({}, {"backend": Version1}, set(), ""),
        ({"hidden_act": "gelu"}, {"backend": Version1}, {"Activation"}, "Version1 declines it with out (float32["),
        ({}, {"backend": Version1, "quantization": "int8"}, {"Embedding", "Linear"}, "cannot hold int8 weights"),
        ({"family": "nemotron_h"}, {"backend": Version1}, {"Activation", "CausalConv", "SelectiveScan"}, "relu2"),
        ({"tiny_family": "gemma2"}, {"backend": Version1}, {"Activation", "PagedAttention"}, "PagedAttention.softcap"),
        ({"tiny_family": "deepseek_v3"}, {"backend": Version1}, {"Experts", "HeadLinear"}, "contract version 1"),
        ({"tiny_family": "gpt_oss"}, {"backend": "cpu"}, set(), ""),
        ({}, {"backend": sound.AllButAttention}, {"PagedAttention"}, "key_cache (float32["),
    ],
)
def test_the_fallbacks_are_those_of_a_real_run(tmp_path, config, settings, expected, reason):
    folder = save(tmp_path / "model", **config)
    found = forecast(config_of(folder, tmp_path), **settings)["fallbacks"]
    assert {one["kernel"] for one in found} == real_fallbacks(folder, **settings) == expected
    assert reason in " ".join(one["reason"] for one in found)


def test_a_kernel_that_is_declined_only_in_long_steps_is_found(tiny):
    class FewRows(sound.Plain):
        @hookimpl
        def supports(self, kernel):
            return not kernel.label.endswith("o_proj") or kernel.out.shape[0] <= 32

    (found,) = forecast(tiny, backend=FewRows)["fallbacks"]
    assert (found["kernel"], found["first"]) == ("Linear", "layers.0.o_proj")
    assert real_fallbacks(tiny, backend=FewRows) == {"Linear"}


def test_deepseek_v3_is_measured_and_its_experts_are_asked_about_though_they_do_not_fit(tmp_path):
    asked = []

    class NoExperts(sound.Plain):
        @hookimpl
        def write(self, buffer):
            assert buffer.spec.purpose is Purpose.INPUT

        @hookimpl
        def supports(self, kernel):
            if isinstance(kernel, kernels.Experts):
                asked.append((kernel.up.shape, kernel.routing.logits.shape[1]))
            return not isinstance(kernel, kernels.Experts)

    settings = {"backend": NoExperts, "backend_options": {"memory_bytes": 8 << 30}, "max_num_seqs": 1}
    about = forecast(with_config(tmp_path, DEEPSEEK_V3), **settings)
    assert not about["runs"]
    assert "NoExperts has 8,589.9 MB free" in about["reason"]
    assert (about["parameters"] // 10**9, about["active_parameters"] // 10**9) == (671, 37)  # As its model card says.
    assert about["memory_bytes"]["weights"] == pytest.approx(2 * 671e9, rel=0.002)
    assert [(one["kernel"], one["first"]) for one in about["fallbacks"]] == [("Experts", "layers.3.experts")]
    assert about["fallback_weight_bytes"] == pytest.approx(58 * 256 * 3 * 2048 * 7168 * 2, rel=1e-6)
    assert set(asked) == {((2048, 7168), 256)}
    assert about["unasked_kernels"] == []


def test_a_kernel_that_the_device_has_no_room_for_is_not_called_native(tiny):
    about = forecast(tiny, backend=Version1, backend_options={"memory_bytes": 90_000})
    assert {"Embedding", "Linear"} <= set(about["unasked_kernels"])
    assert about["fallbacks"] == []


@pytest.mark.parametrize(
    "settings",
    [
        {"backend": Version1, "backend_options": {"memory_bytes": 500_000}},
        {"backend": Version1, "num_blocks": 1 << 20},
        {"backend": limited(None, head_sizes=(64,))},
        {"backend": "cpu", "max_model_len": 701},
    ],
)
def test_the_reason_is_the_refusal_of_a_real_load(tiny, tmp_path, settings):
    about = forecast(config_of(tiny, tmp_path), **settings)
    with pytest.raises(TokenplaneError) as refusal:
        LLM(tiny, **settings)
    assert (about["runs"], about["reason"]) == (False, str(refusal.value))


def test_a_checkpoint_that_is_there_is_checked_too(editable):
    edit_json(editable / "config.json", num_hidden_layers=3)
    assert "has no tensor model.layers.2." in forecast(editable, backend="reference")["reason"]


def test_only_small_files_download_and_the_model_opens_afterwards(editable, tmp_path, monkeypatch):
    with hub_in_use(monkeypatch, tmp_path / "cache") as hub:
        hub.publish(editable)
        edit_json(editable / "config.json", max_position_embeddings=300)
        hub.publish(editable, "short")
        assert forecast(NAME, revision="short", backend="reference")["max_length"] == 300
        assert forecast(NAME, backend="reference")["max_length"] == 700
        assert "model.safetensors" not in hub.downloaded
        with LLM(NAME, backend="reference") as llm:
            assert llm.max_model_len == 700

        (editable / "model.safetensors").rename(editable / "pytorch_model.bin")
        hub.publish(editable, "pickled")
        assert "holds pickled weights" in forecast(NAME, revision="pickled", backend="reference")["reason"]
        with pytest.raises(InvalidInputError, match="has no revision 'absent'"):
            forecast(NAME, revision="absent", backend="reference")


def test_the_command_shows_the_figures_and_a_short_context(tiny):
    status, out, _ = run("inspect", tiny, "--backend", "cpu", "--num-blocks", 4, "--quantization", "int8")
    shown = " ".join(out.split())
    assert status == 0
    for part in ("Family llama", "2 attention", "MB int8", "float16, 256 bytes a token", "No kernel falls back."):
        assert part in shown
    assert shown.endswith("which limits a sequence to 64 of its 700 tokens.")


def test_the_command_exits_with_1_and_the_reason_if_a_model_does_not_run(tmp_path):
    with_config(tmp_path, MINISTRAL | {"model_type": "nonesuch"})
    status, out, _ = run("inspect", tmp_path, "--backend", "reference")
    assert status == 1
    assert out.startswith("It does not run:")
    assert "model_type 'nonesuch' is not supported" in out


def test_the_command_gives_json(tiny):
    status, out, _ = run("inspect", tiny, "--backend", "reference", "--max-model-len", 701, "--json")
    about = json.loads(out)
    assert (status, about["runs"], about["max_length"]) == (1, False, 700)


def test_an_engine_folder_takes_no_engine_options(tiny, tmp_path):
    build(tiny, tmp_path / "engine")
    status, _, error = run("inspect", tmp_path / "engine", "--quantization", "int8")
    assert status == 1
    assert "is an engine folder" in error
