"""Adapters with non-zero weights, made and saved by PEFT, which is also their oracle."""

import peft
import torch

from tests.engine.tiny_models import oracle

EVERY_PROJECTION = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_adapter(base, folder, seed=0, strength=0.05, dtype=torch.float32, **options):
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": EVERY_PROJECTION} | options)
    torch.manual_seed(seed)
    model = peft.get_peft_model(oracle(base), config)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "lora_B" in name:
                tensor.normal_(0, strength)
    model.to(dtype).save_pretrained(folder)
    return folder


def adapted(base, folder):
    return peft.PeftModel.from_pretrained(oracle(base), folder).eval()
