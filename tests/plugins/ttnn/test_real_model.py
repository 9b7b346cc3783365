"""SmolLM2-135M, with every step replayed from a trace, against the cpu backend."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np

from tests.support.paths import ROOT
from tokenplane import hookimpl
from tokenplane_engine import SamplingParams

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, POSITIONS = 70, 200


class Dictation:
    """Notes each token that the chip chooses, and hands the engine the text's own in its place."""

    def __init__(self, tokens):
        self.tokens, self.chosen = tokens, []

    @hookimpl(wrapper=True)
    def read(self, buffer):
        data = yield
        if buffer.spec.name == "best":
            self.chosen.append(int(data[0]))
            data[0] = self.tokens[len(self.chosen) - 1]
        return data


def test_its_top_token_is_the_cpu_backends(ttnn, open_llm):
    here = Path(__file__).parent
    command = [os.environ["CPU_PYTHON"], here / "cpu_choices.py", SMOLLM, ROOT / "tests/data/passage.txt"]
    ids, expected = json.loads(subprocess.check_output(command))
    dictation = Dictation(ids[PROMPT:])
    small = {"max_num_seqs": 1, "max_num_batched_tokens": 64, "block_size": None}
    with open_llm(SMOLLM, trace="all", extensions=[dictation], **small) as llm:
        ttnn.calls.clear()
        llm.generate([ids[:PROMPT]], SamplingParams(temperature=0, max_tokens=POSITIONS, ignore_eos=True))
        assert llm.page_layout.decode_width == 104
        assert ttnn.calls["execute_trace"] == llm.stats().steps == POSITIONS + 1  # The prompt takes two chunks.
    agreed = np.equal(dictation.chosen, expected[PROMPT - 1 :][:POSITIONS]).sum()
    print(f"{agreed} of {POSITIONS} top tokens agree")
    assert agreed >= 0.9 * POSITIONS
