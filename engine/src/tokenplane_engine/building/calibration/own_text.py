"""Has a model write its own calibration text."""

import time
from collections.abc import Callable
from pathlib import Path

import attrs
import numpy as np

from tokenplane import Array, Backend, InvalidInputError
from tokenplane_engine.llm import LLM
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.text.prompts import Prompt

_POLL_SECONDS = 0.1
_OPENINGS = (
    "The history of the city begins in",
    "Chapter 1\n\nIt was late in the evening when",
    "LONDON (Reuters) -",
    "Photosynthesis is",
    "import os\nimport sys\n\n\ndef",
    "#include <stdio.h>\n",
    "Theorem 2.1.",
    "Dear Sir or Madam,\n\n",
    "Abstract\n\nWe",
    "# Installation\n\n",
    "The court held that",
    "Patients with",
    "La historia de",
    "Die Stadt",
    "中国的",
    "<!DOCTYPE html>\n",
    "So yesterday I",
    "In economics,",
)
_QUESTIONS = (
    "Explain how a vaccine works.",
    "Write a short story about a lighthouse keeper.",
    "Write a Python function that merges two sorted lists, with tests.",
    "A train goes 180 km in 2.5 hours. How long does it take for 400 km? Think step by step.",
    "Plan three days in Kyoto for me.",
    "What caused the First World War?",
    "Write an email that asks my landlord to repair the heating.",
    "Give me a JSON object that describes a library and five of its books.",
    "Compare TCP with UDP in a table.",
    "Explique-moi comment faire du pain.",
    "Prove that there are infinitely many primes.",
    "I feel nervous about my new job. What can I do?",
    "Write an SQL query for each customer's latest order, and explain it.",
    "Is free will compatible with determinism?",
    "Write a poem about the sea.",
    "Почему небо голубое?",
    "How does inflation affect savings and loans?",
    "My JavaScript promise never resolves. How do I debug it?",
)
WINDOWS = len(_OPENINGS) + len(_QUESTIONS)


def write_windows(
    model: Path, quantization: str, backend: str | type[Backend], window: int, on_tokens: Callable[[int], None]
) -> Array:
    """Return [WINDOWS, window] of tokens. Half continue an opening, and half answer a question.

    The model is rounded to nearest for this, so it takes no more memory than the engine will.
    """
    with LLM(model, backend=backend, quantization=quantization, max_model_len=window) as llm:
        prompts = [*(Prompt(text=opening) for opening in _OPENINGS), *(_asking(llm, text) for text in _QUESTIONS)]
        params = SamplingParams(temperature=1, top_k=50, top_p=1, ignore_eos=True, max_tokens=window)
        handles = [llm.submit(prompt, attrs.evolve(params, seed=seed)) for seed, prompt in enumerate(prompts)]
        on_tokens(sum(len(handle.prompt_token_ids) for handle in handles))
        while not all(handle.done() for handle in handles):
            time.sleep(_POLL_SECONDS)
            on_tokens(sum(len(piece.token_ids) for handle in handles for piece in handle.poll()))
        results = [handle.result() for handle in handles]
    return np.array([[*result.prompt_token_ids, *result.outputs[0].token_ids] for result in results], np.int32)


def _asking(llm: LLM, question: str) -> Prompt:
    try:
        return llm.chat_prompt([{"role": "user", "content": question}])
    except InvalidInputError:  # A base model has no chat template.
        return Prompt(text=f"Question: {question}\nAnswer:")
