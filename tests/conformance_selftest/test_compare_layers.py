"""`tokenplane compare --against transformers`."""

import re
import shutil
import sys

import pytest
from msgspec.structs import replace

from tests.conformance_selftest.near_ties import FavoursTheRunnerUp, tie_experts
from tests.support import sound_backends as sound
from tests.support.tiny_families import LONGROPE_SWITCH, save_family
from tests.support.tiny_gguf import save_gguf
from tests.support.tiny_models import SMOLLM, edit_json, random_tokens, save_model
from tests.support.tiny_vision_model import vl  # noqa: F401
from tokenplane import TokenplaneError
from tokenplane_conformance import commands
from tokenplane_conformance.tools.layer_comparison import compare_with_transformers
from tokenplane_engine import build
from tokenplane_engine.layers.mlp import GatedMLP
from tokenplane_engine.layers.norms import RMSNorm
from tokenplane_engine.models.registry import find_family

PROMPT = random_tokens(20)
PLUGIN = """
from tokenplane_engine.models import Attention, GatedMLP, PreNormLayer, Transformer, TransformerConfig

class Helium(Transformer):  # It forgets that Helium rotates neighbouring columns.
    model_types = ("helium",)
    config_class = TransformerConfig

    def make_layer(self, index):
        config = self.config
        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.activation)
        return PreNormLayer(config, Attention(config.hidden_size, config.heads, config.rope), mlp)
"""


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), num_hidden_layers=4, head_dim=32)


def compare(folder, prompt=PROMPT, backend="reference", **more):
    return compare_with_transformers(folder, prompt, backend=backend, **more)


def stages_that_differ(comparison):
    return [line[:12].strip() for line in comparison.lines if line[12:].startswith("differs")]


def plant(monkeypatch, fault, model_type="llama"):
    """Have `fault` change each network of a family as it is made."""
    family = find_family(model_type)
    make = family.__init__

    def make_wrongly(self, config):
        make(self, config)
        fault(self, config)

    monkeypatch.setattr(family, "__init__", make_wrongly)


def wrong_activation(network, config):
    network.layers.modules[2].mlp = GatedMLP(config.hidden_size, config.intermediate_size, "gelu")


def no_rotation(network, _):
    network.layers.modules[2].self_attn.rope = None


def wrong_eps(network, config):
    network.layers.modules[2].post_attention_layernorm = RMSNorm(config.hidden_size, 0.01)


def no_residual(network, _):
    layer = network.layers.modules[2]
    layer.forward = lambda x: layer.mlp(layer.post_attention_layernorm(x + layer.self_attn(layer.input_layernorm(x))))


def wrong_final_norm(network, config):
    network.norm = RMSNorm(config.hidden_size, 0.1)


def doubled(module):
    forward = module.forward

    def twice(x):
        y = forward(x)
        return y + y

    module.forward = twice


@pytest.mark.parametrize("backend", ["reference", "cpu", sound.Tiled, sound.Queued, sound.Idle])
def test_a_right_family_does_not_diverge_at_any_precision(llama, backend):
    comparison = compare(llama, random_tokens(90), backend)  # More than one step's rows of logits.
    assert comparison.divergence is None
    assert "90 in prefill and 2 in decode" in str(comparison)
    assert str(comparison).count(" agrees ") == 7


@pytest.mark.parametrize(
    ("fault", "stage", "module"),
    [
        (wrong_activation, "layer 2", ", in mlp"),
        (no_rotation, "layer 2", ", in self_attn"),
        (wrong_eps, "layer 2", ", in post_attention_layernorm"),
        (no_residual, "layer 2", ""),
        (lambda network, _: doubled(network.embed_tokens), "embedding", ""),
        (lambda network, _: doubled(network.lm_head), "logits", ""),
    ],
)
def test_a_planted_fault_is_named_and_no_later_layer_is_blamed(llama, monkeypatch, fault, stage, module):
    plant(monkeypatch, fault)
    comparison = compare(llama)
    assert comparison.divergence.splitlines()[0] == f"First divergence: {stage}{module}"
    assert stages_that_differ(comparison) == [stage]


def test_a_wrong_final_norm_is_named(llama, monkeypatch):
    plant(monkeypatch, wrong_final_norm)
    assert compare(llama).divergence.startswith("First divergence: final norm\n")


def test_a_fault_shows_at_16_bits(llama, monkeypatch):
    plant(monkeypatch, no_rotation)
    assert compare(llama, backend=sound.Tiled).divergence.startswith("First divergence: layer 2, in self_attn\n")


def test_a_missing_multiplier_is_given(llama, monkeypatch):
    plant(monkeypatch, lambda network, _: doubled(network.layers.modules[2].mlp))
    assert re.search(r"mlp differs .* it is 2 times transformers' value", compare(llama).divergence)


def test_a_wrong_window_shows_at_the_decode_step_that_passes_it(tmp_path, monkeypatch):
    theirs = save_model(tmp_path, "mistral", sliding_window=24)
    family = find_family("mistral")
    make = family.__init__
    monkeypatch.setattr(family, "__init__", lambda self, config: make(self, replace(config, sliding_window=25)))
    assert compare(theirs, max_tokens=5).divergence is None
    assert re.search(r"self_attn differs .* 3 of 27 positions, first at 24", compare(theirs, max_tokens=8).divergence)


@pytest.mark.parametrize("family", ["gpt2", "gemma4", "nemotron_h/experts", "deepseek_v3", "phi3/longrope"])
def test_a_family_of_another_build_does_not_diverge(tmp_path, family):
    prompt = random_tokens(LONGROPE_SWITCH - 1)  # Decoding passes the length at which longrope starts again.
    assert compare(save_family(tmp_path, family), prompt, max_tokens=5).divergence is None


def test_a_routers_near_tie_is_reported_as_one(tmp_path):
    folder = tie_experts(save_family(tmp_path, "mixtral"), PROMPT, position=9)
    comparison = compare(folder, backend=FavoursTheRunnerUp)
    assert comparison.divergence is None
    assert re.search(r"layer 0 +agrees .*\n +but for position 9, where the router has a near-tie", str(comparison))


def test_other_experts_are_a_fault_where_there_is_no_tie(tmp_path):
    class MisroutesOneRow(sound.Plain):
        def compute(self, kernel):
            super().compute(kernel)
            if kernel.label == "layers.0.gate" and kernel.out.shape[0] > 9:
                sound.held(kernel.out)[9] *= -1

    comparison = compare(save_family(tmp_path, "mixtral"), backend=MisroutesOneRow)
    assert re.search(r"layer 0, in \w+\n.* 1 of 22 positions, first at 9", comparison.divergence, re.DOTALL)


def test_a_module_that_holds_the_layers_multiplier_is_still_judged(tmp_path, monkeypatch):
    def wrong_experts(network, _):
        network.layers.modules[1].block_sparse_moe.experts.activation = "gelu"

    folder = save_family(tmp_path, "granitemoe")
    plant(monkeypatch, wrong_experts, "granitemoe")
    assert compare(folder).divergence.startswith("First divergence: layer 1, in block_sparse_moe\n")


def test_a_plugins_family_is_compared_by_the_command(command, tmp_path):
    (tmp_path / "wrong_helium.py").write_text(PLUGIN)
    installed = tmp_path / "wrong_helium-1.dist-info"
    installed.mkdir()
    (installed / "METADATA").write_text("Name: wrong-helium\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[tokenplane.models]\nhelium = wrong_helium:Helium\n")
    folder = save_model(tmp_path / "model", "helium", head_dim=16, pad_token_id=None)
    done = command("compare", folder, "--against", "transformers", path=[tmp_path])
    assert done.status == 1
    assert re.search(r"First divergence: layer 0, in self_attn\n.*\n  self_attn differs .* first at 1", done.output)


def test_the_language_model_beside_a_vision_tower_is_compared(vl, monkeypatch):  # noqa: F811
    assert compare(vl).divergence is None  # The tower has as many layers as the language model.
    plant(monkeypatch, no_rotation, "qwen3_vl")
    assert compare(vl).divergence.startswith("First divergence: layer 2, in self_attn\n")


def test_a_model_with_no_tokenizer_takes_the_prompts_bytes(llama, tmp_path):
    bare = shutil.copytree(llama, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    comparison = compare(bare, "Hello")
    assert comparison.divergence is None
    assert "5 in prefill" in str(comparison)


def test_code_in_the_folder_is_never_run(llama, tmp_path, monkeypatch):
    folder = shutil.copytree(llama, tmp_path / "model")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    edit_json(folder / "config.json", auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    assert compare(folder).divergence is None
    edit_json(folder / "config.json", model_type="only_ours")
    monkeypatch.setattr(find_family("llama"), "model_types", ("only_ours",))
    with pytest.raises(TokenplaneError, match="has no model_type 'only_ours', and a model's own code is never run"):
        compare(folder)
    assert not (tmp_path / "ran").exists()


def test_what_cannot_be_compared_is_refused_by_name(llama, tmp_path, monkeypatch):
    build(llama, tmp_path / "engine")
    with pytest.raises(TokenplaneError, match="transformers cannot read the engine folder"):
        compare(tmp_path / "engine")
    with pytest.raises(TokenplaneError, match="above the model's limit of 700"):
        compare(llama, max_tokens=681)
    with pytest.raises(TokenplaneError, match="the prompt is empty"):
        compare(llama, [])
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(TokenplaneError, match="needs transformers and PyTorch: pip install"):
        compare(llama)


def test_a_gguf_file_is_refused_by_name(tmp_path):
    save_gguf(tmp_path / "model.gguf", tmp_path / "twin")
    with pytest.raises(TokenplaneError, match="is a GGUF file or is quantised: compare the model that it is from"):
        compare(tmp_path / "model.gguf")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, "give --backend NAME to test a backend, or --against transformers"),
        ({"against": "vllm"}, "--against is reference or transformers, not 'vllm'"),
        ({"against": "transformers", "quantization": "int8"}, "leave --quantization out"),
    ],
)
def test_the_command_refuses_options_that_do_not_go_together(llama, options, error):
    with pytest.raises(TokenplaneError, match=error):
        commands.compare(str(llama), **options)


@pytest.mark.slow
@pytest.mark.parametrize("model", [SMOLLM, "openai-community/gpt2"])
def test_a_real_model_does_not_diverge(command, model):
    done = command("compare", model, "--against", "transformers", "--max-tokens", 100)
    assert (done.status, done.output.splitlines()[-1]) == (0, "No divergence.")
