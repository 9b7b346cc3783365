"""Random LM heads for the tiny model, and what transformers predicts with them."""

import numpy as np
import torch

from tests.support.tiny_models import SIZES, VOCAB

HEADS = np.random.default_rng(0).normal(0, 0.15, (15, VOCAB, SIZES["hidden_size"])).astype(np.float32)


def predict(model, prompt, heads):
    """The greedy tokens and their log-probabilities, with one head a step."""
    tokens, logprobs = list(prompt), []
    for head in heads:
        with torch.no_grad():
            row = (torch.tensor(head) @ model.model(torch.tensor([tokens])).last_hidden_state[0, -1]).log_softmax(-1)
        tokens.append(int(row.argmax()))
        logprobs.append(float(row.max()))
    return tokens[len(prompt) :], logprobs
