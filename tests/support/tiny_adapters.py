"""Adapters with non-zero weights, made and saved by PEFT, which is also their oracle."""

import peft
import safetensors.torch
import torch

from tests.support.tiny_models import oracle

EVERY_PROJECTION = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def save_adapter(base, folder, seed=0, strength=0.05, dtype=torch.float32, *, load=oracle, copies="auto", **options):
    """`load` opens the base model. With `copies`, the embedding and the head are saved too."""
    config = peft.LoraConfig(**{"r": 8, "lora_alpha": 16, "target_modules": EVERY_PROJECTION} | options)
    torch.manual_seed(seed)
    model = peft.get_peft_model(load(base), config)
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            if "lora_B" in name or ("lora_A" in name and not tensor.any()):
                tensor.normal_(0, strength)
    model.to(dtype).save_pretrained(folder, save_embedding_layers=copies)
    return folder


def adapted(base, folder, load=oracle):
    return peft.PeftModel.from_pretrained(load(base), folder).eval()


def edit_tensors(folder, change):
    path = folder / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    change(tensors)
    safetensors.torch.save_file(tensors, path)
