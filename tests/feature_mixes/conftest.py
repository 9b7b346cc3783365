import shutil
import types

import pytest
import torch

from tests.support import tiny_drafters as toy
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_models import HYBRIDS, edit_json, oracle, save_model

_EXPERTS = {"moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32}
_HYBRID_TARGETS = {"qwen3_5_text": ["in_proj_qkv", "v_proj", "down_proj"], "nemotron_h": ["in_proj", "v_proj"]}
_HYBRID_LAYERS = {"nemotron_h": {"num_hidden_layers": toy.LAYERS, "hybrid_override_pattern": "M-*M-ME"} | _EXPERTS}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """By family: the model's `folder`, its `adapters`, and `speculative` for each method."""
    new = tmp_path_factory.mktemp
    folder = toy.save_speaker(new("speaker"), toy.LAYERS, 40)
    speaker, methods = (
        oracle(folder),
        {"none": {}, "ngram": {}, "draft": {"model": toy.save_speaker(new("draft"), 1, 25)}},
    )
    torch.manual_seed(0)
    embedding = speaker.model.embed_tokens
    for name, own in {
        "medusa": toy.Medusa(),
        "eagle3": toy.Eagle3(embedding),
        "redrafter": toy.ReDrafter(embedding),
    }.items():
        methods[name] = {"model": toy.save(toy.train(own, speaker), new(name), own.config)}

    def entry(folder, methods, **options):
        adapters = [save_adapter(folder, new("adapter"), rank, 0.02, r=rank, **options) for rank in (2, 5, 8)]
        speculative = {name: {"method": name, **own} for name, own in methods.items()}
        return types.SimpleNamespace(folder=folder, adapters=adapters, speculative=speculative)

    windowed = shutil.copytree(folder, new("windowed"), dirs_exist_ok=True)
    edit_json(windowed / "config.json", "architectures", model_type="mistral", sliding_window=11)
    entries = {"llama": entry(folder, methods), "mistral": entry(windowed, methods)}
    for family in HYBRIDS:  # They take the speaker's drafters, whose drafts they then nearly always reject.
        hybrid = save_model(new(family), family, hidden_size=toy.WIDTH, **_HYBRID_LAYERS.get(family, {}))
        entries[family] = entry(hybrid, methods, target_modules=_HYBRID_TARGETS[family])
    return entries
