"""Saves tiny models with heads that ttnn takes, and transformers' log-probabilities. Run in the main environment."""

import json
import sys
from pathlib import Path

import numpy as np
import torch

from tests.support.tiny_families import family_oracle, save_family
from tests.support.tiny_models import oracle_logprobs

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

if __name__ == "__main__":
    root, names, ids = Path(sys.argv[1]), json.loads(sys.argv[2]), json.loads(sys.argv[3])
    for name in names:
        folder = save_family(root / name.replace("/", "-"), name, dtype=torch.bfloat16, **WIDTH | CHANGES.get(name, {}))
        model = family_oracle(folder)
        exact = oracle_logprobs(model, ids)
        np.savez(folder / "expected.npz", float32=exact, bfloat16=oracle_logprobs(model.to(torch.bfloat16), ids))
