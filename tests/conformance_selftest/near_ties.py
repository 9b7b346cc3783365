"""A tiny Mixtral whose first router has a near-tie at one position, and a backend on which it falls the other way."""

import torch

from tests.support.sound_backends import Plain, held
from tests.support.tiny_models import oracle

GAP = 5e-6


def tie_experts(folder, prompt, position):
    """Change the router so that, at `position`, the third best expert is only `GAP` behind the second."""
    model = oracle(folder)
    layer = model.model.layers[0]
    inputs = []
    layer.post_attention_layernorm.register_forward_hook(lambda _, __, out: inputs.append(out[0, position]))
    with torch.no_grad():
        model(torch.tensor([prompt]))
        (x,), weight = inputs, layer.mlp.gate.weight
        logits, experts = (weight @ x).sort(descending=True)
        weight[experts[2]] += (logits[1] - logits[2] - GAP) * x / (x @ x)
    model.save_pretrained(folder)
    return folder


class FavoursTheRunnerUp(Plain):
    """It rounds the third largest of a router's logits up, by far less than a fault would."""

    def compute(self, kernel):
        super().compute(kernel)
        if kernel.label == "layers.0.gate":
            for row in held(kernel.out):
                row[row.argsort()[-3]] += 2 * GAP
