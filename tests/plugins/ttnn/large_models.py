"""Published models' shapes, run with no values computed. Real ttnn judges every call."""

import json

import numpy as np

from tests.plugins.ttnn.programs import ProgramCounter, TracedPrograms
from tokenplane import Purpose, hookimpl
from tokenplane_engine import LLM, SamplingParams
from tokenplane_engine.checkpoints.safetensors_reader import StoredTensor
from tokenplane_engine.checkpoints.stamps import stamp
from tokenplane_engine.models import checkpoint_weights
from tokenplane_engine.models.description import read_description
from tokenplane_ttnn.options import TtnnOptions

TRACE_BYTES_PER_PROGRAM = 1_300_000 / 57
"""What a tiny model's trace took on Tenstorrent's simulator. The mock device cannot capture."""
KEYS = (
    "model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads",
    "num_key_value_heads", "head_dim", "vocab_size", "max_position_embeddings",
)  # fmt: skip
MODELS = {
    "Llama-3.2-1B": ("llama", 16, 2048, 8192, 32, 8, 64, 128256, 131072),
    "Llama-3.1-8B": ("llama", 32, 4096, 14336, 32, 8, 128, 128256, 131072),
    "Qwen2.5-7B": ("qwen2", 28, 3584, 18944, 28, 4, 128, 152064, 32768),
    "Qwen3-0.6B": ("qwen3", 28, 1024, 3072, 16, 8, 128, 151936, 40960),
    "Qwen3-8B": ("qwen3", 36, 4096, 12288, 32, 8, 128, 151936, 40960),
    "Granite-3.1-1B-A400M": ("granitemoe", 24, 1024, 512, 16, 8, 64, 49155, 131072),
    "OLMoE-1B-7B": ("olmoe", 16, 2048, 1024, 16, 16, 128, 50304, 4096),
    "SmolLM2-135M": ("llama", 30, 576, 1536, 9, 3, 64, 49152, 8192),
    "Llama-3.3-70B": ("llama", 80, 8192, 28672, 64, 8, 128, 128256, 131072),
}
EXPERTS = {
    "Granite-3.1-1B-A400M": {"num_local_experts": 32, "num_experts_per_tok": 8},
    "OLMoE-1B-7B": {"num_experts": 64, "num_experts_per_tok": 8},
}


class Unwritten(StoredTensor):
    def array(self):
        return lambda: np.zeros(self.shape, self.dtype)


class NoValues:
    contract_version = 2

    def __init__(self, ttnn):
        self._ttnn = ttnn

    @hookimpl
    def device_opened(self):
        self._ttnn.traces.computes = False

    @hookimpl
    def write(self, buffer):
        return buffer.spec.purpose in (Purpose.WEIGHT, Purpose.EMBEDDING) or None

    @hookimpl
    def read(self, buffer, start, stop):
        return np.zeros((stop - start, *buffer.shape[1:]), buffer.spec.numpy_dtype)


def open_without_values(ttnn, tmp_path, monkeypatch, name, layers=None, extensions=(), **settings):
    config = dict(zip(KEYS, MODELS[name], strict=True)) | {"rms_norm_eps": 1e-6, "rope_theta": 5e5}
    config |= EXPERTS.get(name, {})
    config["num_hidden_layers"] = layers or config["num_hidden_layers"]
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    checkpoint = {
        name: Unwritten(name=name, path=tmp_path, code="BF16", shape=shape, offset=0, file_stamp=stamp(tmp_path))
        for name, shape in read_description(tmp_path).tensor_shapes.items()
    }
    monkeypatch.setattr(checkpoint_weights, "read_checkpoint", lambda folder: checkpoint)
    return LLM(tmp_path, backend="ttnn", fallback=False, extensions=[NoValues(ttnn), *extensions], **settings)


def serve(ttnn, llm):
    ttnn.calls.clear()
    prompts = [[1] * 2100, *([token] * 70 for token in range(31))]
    results = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=3, ignore_eos=True))
    assert [len(result.outputs[0].token_ids) for result in results] == [3] * 32
    assert ttnn.calls["execute_trace"] == llm.stats().trace_replays >= 2
    assert ttnn.calls["begin_trace_capture"] == llm.stats().trace_misses == 0


def _decode_programs(ttnn, open_model, name, layers, **settings):
    """The programs of a greedy decode step, for each batch size."""
    counter, counts = ProgramCounter(ttnn), {}
    small = {"num_blocks": 64, "max_model_len": 512, "max_num_batched_tokens": 64}
    with open_model(name, layers, [counter], trace="none", **small, **settings) as llm:
        for batch in (1, 8, 32):
            llm.generate(
                [[token] for token in range(batch)], SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
            )
            assert counter.rows == batch
            counts[batch] = counter.programs
    return counts


def programs_of_a_step(ttnn, open_model, name, **settings):
    """For each batch size, those of one layer and those of the rest. A layer is what a second one adds."""
    one, two = (_decode_programs(ttnn, open_model, name, layers, **settings) for layers in (1, 2))
    counts = {batch: (two[batch] - one[batch], one[batch] - (two[batch] - one[batch])) for batch in one}
    for batch, (layer, rest) in counts.items():
        print(f"{name}, batch {batch}: {layer.total()} programs a layer, and {rest.total()} more a step")
    return counts


def check_whole_model(ttnn, open_model, name, **settings):
    """It fits, with its traces, and serves a full batch. Returns the tokens that its cache holds."""
    traced = TracedPrograms(ttnn)
    with open_model(name, extensions=[traced], **settings) as llm:
        tokens = llm.kv_cache.num_blocks * llm.kv_cache.block_size
        print(f"{name}: {traced.count:,} programs in traces, and {tokens:,} tokens of cache")
        assert 0 < traced.count * TRACE_BYTES_PER_PROGRAM < TtnnOptions().trace_region_bytes
        serve(ttnn, llm)
    return tokens
