"""Trained models, through llama.cpp's own converter and quantiser, against transformers with the decoded weights.

The files are made once, and kept in the user's cache. They take 5 GB.
"""

import gc
import tempfile
from pathlib import Path

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from transformers.initialization import no_init_weights

from tests.support.llama_cpp_files import decoded, read_file
from tests.support.llama_cpp_tools import convert, quantize
from tests.support.paths import ROOT
from tests.support.published import VERSION, cache_folder
from tests.support.tiny_models import greedy, oracle_logprobs
from tokenplane_engine import LLM

pytestmark = [pytest.mark.slow, pytest.mark.own_target, pytest.mark.timeout(3600)]

MODELS = {
    "1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "smollm3": "HuggingFaceTB/SmolLM3-3B",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
TOKENS = 96


def quantised_file(name, file_type):
    file = cache_folder() / f"gguf-{VERSION}" / f"{name}-{file_type}.gguf"
    if not file.exists():
        file.parent.mkdir(exist_ok=True)
        folder = huggingface_hub.snapshot_download(MODELS[name], allow_patterns=["*.json", "*.jinja", "*.safetensors"])
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            source = Path(scratch, "bf16.gguf")
            convert([{"folder": folder, "out": source, "file_type": "MOSTLY_BF16"}])
            quantize(source, Path(scratch, file.name), file_type).rename(file)
    return file


def decoded_oracle(name, file):
    """Return transformers' model of the original configuration, with the weights that the `gguf` package decodes."""
    config = transformers.AutoConfig.from_pretrained(MODELS[name])
    with no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")
    model.tie_weights()
    keys, tensors = read_file(file)
    architecture = next(key for key, known in gguf.MODEL_ARCH_NAMES.items() if known == keys["general.architecture"])
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    head_size = config.hidden_size // config.num_attention_heads

    for ours, parameter in model.named_parameters():
        if "block_sparse_moe" in ours:
            layer, kind = ours.split(".")[2], ours.split(".")[-1]
            parts = {"gate_up_proj": ["gate_exps", "up_exps"], "down_proj": ["down_exps"], "weight": ["gate_inp"]}[kind]
            data = np.concatenate([decoded(tensors.pop(f"blk.{layer}.ffn_{part}.weight")) for part in parts], axis=1)
        else:
            data = decoded(tensors.pop(names.get_name(ours, try_suffixes=(".weight",))))
        if "q_proj" in ours or "k_proj" in ours:  # llama.cpp rotates neighbours, and transformers the halves of a head.
            data = data.reshape(-1, head_size // 2, 2, config.hidden_size).swapaxes(1, 2).reshape(data.shape)
        assert data.shape == parameter.shape
        parameter.data = torch.from_numpy(data)
    assert not tensors
    return model.eval()


def errors(file, ids, expected, **settings):
    """The worst error over each position's five likeliest tokens and the text's own, and the mean over the latter."""
    with LLM(file, fallback=False, max_model_len=128, max_num_seqs=1, **settings) as llm:
        rows = llm.generate([ids], greedy(1, prompt_logprobs=5))[0].prompt_logprobs[1:]
    worst = max(abs(value - expected[at, token]) for at, row in enumerate(rows) for token, value in row.items())
    mean = np.mean([abs(row[ids[at + 1]] - expected[at, ids[at + 1]]) for at, row in enumerate(rows)])
    print(f"{file.name} on {settings['backend']}: worst {worst:.5f}, mean {mean:.6f}")
    return worst, mean


@pytest.mark.parametrize(
    ("name", "file_type"), [("granite", "Q8_0"), ("granite", "Q4_K_M"), ("1.7b", "Q4_K_M"), ("smollm3", "Q4_K_M")]
)
def test_a_file_gives_the_results_of_its_decoded_weights(name, file_type):
    """`reference` computes in float32, so it shows the weights to be exact. `cpu` rounds activations to 8 bits."""
    file = quantised_file(name, file_type)
    text = (ROOT / "tests/data/passage.txt").read_text()
    ids = transformers.AutoTokenizer.from_pretrained(MODELS[name])(text).input_ids[:TOKENS]
    expected = oracle_logprobs(decoded_oracle(name, file), ids)
    gc.collect()

    worst, _ = errors(file, ids, expected, backend="reference", kv_cache_dtype="float32")
    assert worst < 0.001
    gc.collect()
    _, mean = errors(file, ids, expected, backend="cpu")
    assert mean < 0.1
