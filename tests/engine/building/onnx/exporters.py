"""Calls the real exporters. As a program it runs Optimum, which needs an environment with an older transformers:

python exporters.py '[[SOURCE, FOLDER, OPTIONS], ...]'
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
import warnings
from unittest import mock

import torch
import transformers


class Logits(torch.nn.Module):
    def __init__(self, model, input_name):
        super().__init__()
        self.wrapped, self.input_name = model, input_name

    def forward(self, given, mask):
        return self.wrapped(**{self.input_name: given}, attention_mask=mask, use_cache=False).logits


def by_torch(source, folder, *, dynamo=False, dtype="float32", attention="sdpa", embeds=False, length=None, **options):
    """With `length`, the graph takes no other. With `embeds`, it takes vectors, and the table lies beside it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype, attn_implementation=attention)
    copy_settings(source, folder)
    given = tokens = torch.ones(2, length or 7, dtype=torch.long)
    if embeds:
        save_embedding(model.get_input_embeddings().weight, folder)
        given = model.get_input_embeddings()(tokens).detach()
    names, axes = ["inputs_embeds" if embeds else "input_ids", "attention_mask"], {0: "batch", 1: "length"}
    if not length:
        options |= {"dynamic_shapes": [axes, axes]} if dynamo else {"dynamic_axes": dict.fromkeys(names, axes)}
    module, inputs = Logits(model, names[0]).eval(), (given, torch.ones_like(tokens))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, inputs, str(folder / "model.onnx"), dynamo=dynamo, input_names=names, **options)
    return folder


def by_genai(source, folder, precision="fp32", provider="cpu", *extra):
    """It leaves genai_config.json, and no config.json."""
    from onnxruntime_genai.models import builder

    arguments = ["-i", source, "-o", folder, "-p", precision, "-e", provider, "-c", folder / "cache"]
    with (
        mock.patch("sys.argv", ["builder", *map(str, arguments), *(["--extra_options", *extra] if extra else [])]),
        mock.patch("sys.path", [os.path.dirname(builder.__file__), *sys.path]),
        torch.no_grad(),
    ):
        runpy.run_path(builder.__file__, run_name="__main__")
    return folder


def by_optimum(*jobs):
    """Each job is a source, a folder and Optimum's options. They share a process, whose start is slow."""
    python = os.environ.get("OPTIMUM_PYTHON")
    assert python, "OPTIMUM_PYTHON must name a Python that has requirements/optimum.txt, as `make test-full` sets it"
    done = subprocess.run([python, __file__, json.dumps(jobs, default=str)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def copy_settings(source, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)


def save_embedding(table, folder):
    from safetensors.torch import save_file

    save_file({"embedding": table.detach()}, folder / "embedding.safetensors")


if __name__ == "__main__":
    from optimum.exporters.onnx import main_export

    for source, folder, options in json.loads(sys.argv[1]):
        main_export(source, folder, **{"task": "text-generation-with-past", "do_validation": False} | options)
