"""Runs the engine's features on tiny models, to see which buffers it really allocates and gives to each kernel."""

import tempfile
from collections import defaultdict
from pathlib import Path

import attrs
import numpy as np

import tokenplane as tp
from tests.support import tiny_drafters
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_encoders import save_encoder
from tests.support.tiny_families import save_family
from tests.support.tiny_models import HYBRIDS, SIZES, save_model
from tokenplane import Purpose, hookimpl
from tokenplane_engine import LLM, Prompt, SamplingParams
from tokenplane_reference import ReferenceBackend


class SixteenBit(ReferenceBackend):
    """No declared dtype is float32, so a buffer's dtype shows which capability chose it, if any did."""

    @hookimpl
    def capabilities(self):
        declared = {"activation_dtype": "bfloat16", "weight_dtypes": ("float16",), "kv_dtypes": ("float16",)}
        return attrs.evolve(super().capabilities(), **declared)


def origin_of_dtype(spec):
    """The capability that the buffer's dtype comes from, or the dtype itself if it is the same on every device."""
    if spec.quantization:
        return "`weight_formats`"
    if spec.dtype == "float16":
        return "`kv_dtypes`" if spec.purpose is Purpose.PAGED_KV else "`weight_dtypes`"
    return "`activation_dtype`" if spec.dtype == "bfloat16" else spec.dtype


def buffers_by_path(value):
    """Yields each buffer of a basic kernel, with a path such as "batch.table"."""
    for field in attrs.fields(type(value)):
        member = getattr(value, field.name)
        for item in member if isinstance(member, tuple) else [member]:
            if isinstance(item, tp.Buffer):
                yield field.name, item
            elif attrs.has(type(item)):
                yield from ((f"{field.name}.{path}", buffer) for path, buffer in buffers_by_path(item))


class Usage:
    """An extension that collects (purpose, origin of the dtype) pairs."""

    contract_version = tp.CONTRACT_VERSION

    def __init__(self):
        self.allocated = set()
        self.by_field = defaultdict(set)  # By the kernel's class and the buffer's path.

    @hookimpl
    def allocate(self, spec):
        self.allocated.add((spec.purpose, origin_of_dtype(spec)))

    @hookimpl
    def supports(self, kernel):
        for part in kernel.decompose() or [kernel]:
            for path, buffer in buffers_by_path(part):
                self.by_field[type(part), path].add((buffer.spec.purpose, origin_of_dtype(buffer.spec)))


def observe_engine():
    usage = Usage()
    greedy = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    sampled = SamplingParams(top_k=5, seed=0, max_tokens=4, ignore_eos=True)
    edited = SamplingParams(seed=0, max_tokens=4, frequency_penalty=1, logit_bias={1: 1}, json_schema={}, logprobs=2)

    def engine(model, **settings):
        return LLM(model, backend=SixteenBit, extensions=[usage], num_blocks=16, max_model_len=128, **settings)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        qwen = save_model(folder / "qwen", "qwen2", tie_word_embeddings=True)
        adapter = save_adapter(qwen, folder / "adapter", copies=False)
        with engine(qwen, max_lora_rank=8) as llm:
            for params in (greedy, sampled, edited):
                llm.generate("ab", params, lora=adapter)

        llama = save_model(folder / "llama", **tiny_drafters.SHAPE)
        medusa, heads = tiny_drafters.Medusa(), folder / "medusa"
        heads.mkdir()
        for parameter in medusa.parameters():
            parameter.data.zero_()
        tiny_drafters.save(medusa, heads, medusa.config)
        with engine(llama, speculative={"method": "medusa", "model": heads, "adaptive": False}) as llm:
            # Every head drafts tokens 0, 1, 2 and so on. Token 1 is not on the tree's first path, so its slot moves.
            llm.generate("ab", attrs.evolve(greedy, max_tokens=8, logit_bias={1: 100}))
            llm.generate("ab", attrs.evolve(greedy, frequency_penalty=1))  # Each draft token counts for those after it.
        for model in (qwen, llama):
            with engine(model, quantization="int8") as llm:
                llm.generate("ab", greedy)

        for family in HYBRIDS:
            with engine(save_model(folder / family, family)) as llm:
                positions = [[0, 1]] * 3 if family == "qwen3_5_text" else None  # Only it has three rotary axes.
                llm.generate(["ab", Prompt(embeddings=np.ones((2, SIZES["hidden_size"])), positions=positions)], greedy)

        for family in ("gpt_oss", "deepseek_v3"):  # Between them they use every buffer that version 2 added.
            model = save_family(folder / family, family)
            for quantization in (None, "int8"):
                with engine(model, quantization=quantization) as llm:
                    llm.generate("ab", greedy)

        with engine(save_encoder(folder / "bert", max_position_embeddings=128)) as llm:
            llm.embed("ab")
    return usage
