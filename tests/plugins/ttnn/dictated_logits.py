"""A model's logits along a text, one decode step at a time. Run in the main environment, it saves those of cpu."""

import json
import sys

import numpy as np

from tokenplane import hookimpl
from tokenplane_engine import LLM, SamplingParams


class LogitsDictation:
    """Notes each step's logits, and then makes the text's own token the likeliest."""

    def __init__(self):
        self.tokens, self.logits = [], []

    @hookimpl(wrapper=True)
    def supports(self, kernel):
        """Declines to choose tokens, so that the engine reads the logits."""
        is_supported = yield
        return is_supported and type(kernel).__name__ not in ("Argmax", "Sample", "TopK")

    @hookimpl(wrapper=True)
    def read(self, buffer):
        data = yield
        if buffer.spec.name == "logits" and self.tokens:
            self.logits.append(data[0].astype(np.float32))
            data[0, self.tokens[len(self.logits) - 1]] = 1000
        return data


def dictated_logits(open_llm, model, prompt, continuation, **settings):
    dictation = LogitsDictation()
    with open_llm(model, extensions=[dictation], **settings) as llm:
        dictation.tokens = continuation
        (result,) = llm.generate([prompt], SamplingParams(temperature=0, max_tokens=len(continuation), ignore_eos=True))
    assert list(result.outputs[0].token_ids) == continuation
    return np.array(dictation.logits)


if __name__ == "__main__":
    model, prompt, continuation, path = sys.argv[1:]
    np.save(path, dictated_logits(LLM, model, json.loads(prompt), json.loads(continuation), backend="cpu", threads=1))
