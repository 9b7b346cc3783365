"""The batch workload with another rank-16 adapter for each request, beside the base model and beside PEFT."""

import json
import time
from pathlib import Path

import numpy as np
import peft
import safetensors.numpy
import torch
import transformers

from tokenplane_engine import LLM
from tokenplane_engine.frontends import measure
from tokenplane_engine.models.description import read_description

RANK = 16
_WORKLOAD = measure.WORKLOADS["batch"]


def measure_adapters(folder: Path, cache: Path, threads: int, rounds: int) -> dict[str, dict[str, list[float]]]:
    """Tokens a second in each round, by engine, "base" and "adapted". The adapters are in the cache already."""
    rng, vocabulary = np.random.default_rng(), read_description(folder).vocab_size
    adapters = [_adapter(folder, cache / f"adapter{index}", index) for index in range(_WORKLOAD.requests)]
    ours: dict[str, list[float]] = {"base": [], "adapted": []}
    with (
        LLM(folder, backend="cpu", threads=threads) as base,
        LLM(folder, backend="cpu", threads=threads, max_lora_rank=RANK) as adapted,
    ):
        runs = [("base", base, None), ("adapted", adapted, adapters)]
        short = measure.Workload(title="", requests=_WORKLOAD.requests, prompt_tokens=1, output_tokens=2)
        for _, llm, lora in runs:
            measure.tokens_per_second(llm, short, [[5]] * short.requests, lora)
        for index in range(rounds):
            prompts = measure.random_prompts(_WORKLOAD, vocabulary, rng)
            for name, llm, lora in runs[:: -1 if index % 2 else 1]:
                ours[name].append(measure.tokens_per_second(llm, _WORKLOAD, prompts, lora))
    return {"Tokenplane": ours, "PEFT": _peft(folder, adapters, prompts, threads)}


def _adapter(model: Path, folder: Path, seed: int) -> Path:
    """Random weights on all seven projections. It is made once."""
    if not (folder / "adapter_config.json").exists():
        rng = np.random.default_rng(seed)
        modules = {module: weight.shape for module, weight in read_description(model).projections}
        tensors = {
            f"base_model.model.{name}.lora_{half}.weight": rng.standard_normal(shape, np.float32) * 0.02
            for name, (outputs, inputs) in modules.items()
            for half, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK)))
        }
        folder.mkdir(exist_ok=True)
        safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
        targets = sorted({name.rpartition(".")[2] for name in modules})
        config = {
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "r": RANK,
            "lora_alpha": RANK,
            "target_modules": targets,
        }
        (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def _peft(folder: Path, adapters: list[Path], prompts: list[list[int]], threads: int) -> dict[str, list[float]]:
    """One round in float32: transformers alone, and then PEFT's own mixed batch."""
    torch.set_num_threads(threads)
    model, ids = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), torch.tensor(prompts)
    length = {"max_new_tokens": _WORKLOAD.output_tokens, "min_new_tokens": _WORKLOAD.output_tokens}

    def rate(**more: object) -> list[float]:
        start = time.perf_counter()
        model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), do_sample=False, **length, **more)
        return [measure.counted_tokens(_WORKLOAD) / (time.perf_counter() - start)]

    model.generate(input_ids=ids[:1, :2], max_new_tokens=2)
    base = rate()
    model = peft.PeftModel.from_pretrained(model, adapters[0], adapter_name=adapters[0].name)
    for adapter in adapters[1:]:
        model.load_adapter(adapter, adapter.name)
    return {"base": base, "adapted": rate(adapter_names=[adapter.name for adapter in adapters])}
