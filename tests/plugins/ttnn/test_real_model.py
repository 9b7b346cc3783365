"""SmolLM2-135M, with every step replayed from a trace, against the cpu backend."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.plugins.ttnn.dictated_logits import dictated_logits
from tests.support.paths import ROOT
from tokenplane import hookimpl
from tokenplane_engine import SamplingParams, build

pytestmark = pytest.mark.slow

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, POSITIONS = 70, 200
SETTINGS = {"trace": "all", "max_num_seqs": 1, "max_num_batched_tokens": 64, "block_size": None}


class Dictation:
    """Notes each token that the chip chooses, and hands the engine the text's own in its place."""

    contract_version = 2  # So that the chip may sample.

    def __init__(self, tokens):
        self.tokens, self.chosen = tokens, []

    @hookimpl(wrapper=True)
    def read(self, buffer):
        data = yield
        if buffer.spec.name == "best":
            self.chosen.append(int(data[0]))
            data[0] = self.tokens[len(self.chosen) - 1]
        return data


def run_on_cpu(program, *arguments):
    return subprocess.check_output([os.environ["CPU_PYTHON"], Path(__file__).parent / program, SMOLLM, *arguments])


@pytest.fixture(scope="module")
def choices():
    """The text's token ids, and cpu's top token after each."""
    return json.loads(run_on_cpu("cpu_choices.py", ROOT / "tests/data/passage.txt"))


def test_its_top_token_is_the_cpu_backends(ttnn, open_llm, choices):
    ids, expected = choices
    dictation = Dictation(ids[PROMPT:])
    with open_llm(SMOLLM, extensions=[dictation], **SETTINGS) as llm:
        ttnn.calls.clear()
        llm.generate([ids[:PROMPT]], SamplingParams(temperature=0, max_tokens=POSITIONS, ignore_eos=True))
        assert llm.page_layout.decode_width == 104
        assert ttnn.calls["execute_trace"] == llm.stats().steps == POSITIONS + 1  # The prompt takes two chunks.
    agreed = np.equal(dictation.chosen, expected[PROMPT - 1 :][:POSITIONS]).sum()
    print(f"{agreed} of {POSITIONS} top tokens agree")
    assert agreed >= 0.9 * POSITIONS


@pytest.fixture(scope="module")
def on_cpu(choices, tmp_path_factory):
    """The prompt, what follows it, and cpu's logits for each token of that."""
    ids, path = choices[0], tmp_path_factory.mktemp("cpu") / "logits.npy"
    prompt, continuation = ids[:PROMPT], ids[PROMPT:][:POSITIONS]
    run_on_cpu("dictated_logits.py", json.dumps(prompt), json.dumps(continuation), path)
    return prompt, continuation, np.load(path)


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


@pytest.mark.parametrize(
    ("quantization", "weight_dtype", "bound"),
    [
        (None, "bfloat16", 0.002),
        (None, "bfloat8_b", 0.007),
        (None, "bfloat4_b", 1),
        ("int4", "bfloat8_b", 0.4),
        ("int4", None, 0.6),
    ],
)
def test_its_divergence_from_the_cpu_backend(open_llm, on_cpu, tmp_path, quantization, weight_dtype, bound):
    """Prints the manual's figures. Each bound is under twice its figure, to catch a regression."""
    prompt, continuation, logits = on_cpu
    model = SMOLLM
    if quantization:
        model = tmp_path / "engine"
        build(SMOLLM, model, quantization=quantization, pack=False)
    options = {"weight_dtype": weight_dtype}
    found = log_softmax(dictated_logits(open_llm, model, prompt, continuation, backend_options=options, **SETTINGS))
    exact = log_softmax(logits)
    divergence = (np.exp(exact) * (exact - found)).sum(axis=1).mean()
    agreed = (found.argmax(axis=1) == exact.argmax(axis=1)).sum()
    print(f"{quantization}, {weight_dtype}: {agreed} of {POSITIONS} top tokens agree, mean KL {divergence:.4f}")
    assert divergence < bound
