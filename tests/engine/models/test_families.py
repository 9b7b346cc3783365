"""What holds for every family: it lives in one file, its steps are short, and the engine measures its memory."""

import ast
from collections import Counter

import pytest

from tests.support.paths import ROOT
from tests.support.stand_ins import Recorder
from tests.support.tiny_models import greedy, random_tokens, save_model
from tokenplane import Purpose, hookimpl
from tokenplane_engine.graph.compiler import Compiler
from tokenplane_engine.models.description import read_description
from tokenplane_engine.models.registry import all_families

SOURCE = ROOT / "engine/src/tokenplane_engine"
FAMILIES = SOURCE / "models/families"
# GGUF names three kinds of tokenizer after models, and any family may use any of them.
# llama.cpp also finds Phi-3's rule for markers by the file's `general.name`, which is no model type either.
GGUF_TOKENIZER_NAMES = {("gguf_tokenizer.py", name) for name in ("llama", "gpt2", "gemma4", "phi3")}


def test_no_code_outside_the_families_holds_a_model_type():
    names = {name + ending for family in all_families() for name in family.model_types for ending in ("", "_text")}
    assert {"llama", "qwen3_5", "nemotron_h"} <= names
    found = [
        f"{path.relative_to(SOURCE)}:{node.lineno}"
        for path in SOURCE.rglob("*.py")
        if path.parent != FAMILIES
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in names
        if (path.name, node.value) not in GGUF_TOKENIZER_NAMES
    ]
    assert found == []


@pytest.mark.parametrize(("family", "head_norms"), [("llama", 0), ("qwen3", 4)])
def test_a_decode_step_is_fused_and_a_prefill_adds_only_two_gathers(open_llm, tmp_path, family, head_norms):
    steps = []

    class Steps:
        @hookimpl
        def capture_trace(self, step):
            steps.append(Counter(type(kernel).__name__ for kernel in step.kernels))

    open_llm(save_model(tmp_path, family), trace="all", extensions=[Steps()]).generate([[1, 2, 3]], greedy(2))
    layer = Counter(MultiLinear=2, RopeKVWrite=1, PagedAttention=1, Linear=2, GatedActivation=1, AddRmsNorm=2)
    body = layer + layer + Counter(Embedding=1, RmsNorm=1 + head_norms, Linear=1)
    assert steps == [body + Counter(Gather=2, TopK=1), body + Counter(Argmax=1)]


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "nemotron_h"])
def test_the_measured_memory_covers_every_shape_and_is_not_far_above(open_llm, tmp_path, family):
    folder = save_model(tmp_path, family)
    llm = open_llm(folder, max_num_batched_tokens=128, max_num_seqs=4, extensions=[recorder := Recorder()])
    for length in (1, 2, 4, 8, 16, 32, 64, 128):
        llm.generate([random_tokens(length, length)], greedy(2, prompt_logprobs=1))
        llm.generate([random_tokens(length, seed) for seed in range(4)], greedy(2))
    used = sum(spec.nbytes for spec in recorder.of("allocate") if spec.purpose is Purpose.ACTIVATION)
    assert used <= Compiler(read_description(folder).graph, {}).activation_bytes(128, 64, 4) < 2 * used
