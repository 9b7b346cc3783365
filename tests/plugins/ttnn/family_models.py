"""Saves tiny models with heads that ttnn takes, and transformers' log-probabilities. Run in the main environment."""

import json
import math
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch

from tests.support.tiny_families import family_oracle, save_family
from tests.support.tiny_models import oracle_logprobs

CENTRING = 11.2 / 256
"""The shift by which the fast exponential errs as much downward as upward."""
WIDTH = {"hidden_size": 192}  # Six heads of 32.
LATENT_OF_64 = {"kv_lora_rank": 32, "qk_rope_head_dim": 32}
GEMMA_4_HEADS = {"head_dim": 32, "global_head_dim": 64}
CHANGES = {
    "deepseek_v3": LATENT_OF_64,
    "deepseek_v3/plain_queries": LATENT_OF_64,
    "gemma4_text": GEMMA_4_HEADS,
    "gemma4_text/experts": GEMMA_4_HEADS,
    "phi3/longrope": {
        "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 12, "long_factor": list(range(2, 14))},
    },
}


def with_fast_exponential(positions):
    """Gives attention at those positions the exponential that ttnn's decode op has for up to 16 heads, as here.

    It joins the powers of two by straight lines, which is off by up to 3%, and no setting of the op turns it off.
    """
    exact_softmax = torch.nn.functional.softmax

    def softmax(scores, dim, **options):
        weights = exact_softmax(scores, dim=dim, **options)
        if scores.ndim == 4:  # A router's have fewer axes.
            rows = scores[:, :, positions].double()
            powers = ((rows - rows.amax(dim, keepdim=True)) / math.log(2)).clamp(min=-1000) - CENTRING
            fast = 2 ** powers.floor() * (1 + powers - powers.floor())
            weights[:, :, positions] = (fast / fast.sum(dim, keepdim=True)).to(weights.dtype)
        return weights

    return mock.patch("torch.nn.functional.softmax", softmax)


if __name__ == "__main__":
    root, (names, ids, decoded) = Path(sys.argv[1]), map(json.loads, sys.argv[2:])
    for name in names:
        folder = save_family(root / name.replace("/", "-"), name, dtype=torch.bfloat16, **WIDTH | CHANGES.get(name, {}))
        model = family_oracle(folder)
        exact = oracle_logprobs(model, ids)
        narrow = oracle_logprobs(model.to(torch.bfloat16), ids)
        with with_fast_exponential(decoded):
            fast = oracle_logprobs(model, ids)
        np.savez(folder / "expected.npz", float32=exact, bfloat16=narrow, fast_exponential=fast)
