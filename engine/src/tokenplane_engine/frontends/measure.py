"""Times standard workloads through `LLM.generate`, with sampling and detokenising included."""

import math
import statistics
import time

import attrs
import numpy as np

from tokenplane import InvalidInputError, TokenplaneError, kernels
from tokenplane_engine.checkpoints.tensors import EMBEDDING
from tokenplane_engine.graph.passes import trim_rows
from tokenplane_engine.llm import LLM, Internals, Loras
from tokenplane_engine.models.description import chosen_share, expert_matrices
from tokenplane_engine.params import SamplingParams
from tokenplane_engine.text.prompts import Prompt


@attrs.frozen(kw_only=True)
class Workload:
    title: str
    requests: int = 1
    prompt_tokens: int
    output_tokens: int
    decode_only: bool = False
    """The prompt is in the prefix cache before the clock starts, and only output tokens count."""


WORKLOADS = {
    "decode": Workload(title="Decode, one stream", prompt_tokens=1, output_tokens=128, decode_only=True),
    "long": Workload(title="Decode after 2,048 tokens", prompt_tokens=2049, output_tokens=64, decode_only=True),
    "prefill": Workload(title="Prefill of 512", prompt_tokens=512, output_tokens=1),
    "batch": Workload(title="16 requests of 128 in, 64 out", requests=16, prompt_tokens=128, output_tokens=64),
}


def counted_tokens(workload: Workload) -> int:
    """Count the output tokens of a decode workload. For any other, count every token that goes through the model."""
    if workload.decode_only:
        return workload.requests * workload.output_tokens
    return workload.requests * (workload.prompt_tokens + workload.output_tokens - 1)


def random_prompts(workload: Workload, vocab_size: int, rng: np.random.Generator) -> list[list[int]]:
    """Make distinct prompts, so that no prefix cache helps."""
    prompts: list[list[int]] = rng.integers(vocab_size, size=(workload.requests, workload.prompt_tokens)).tolist()
    return prompts


def tokens_per_second(llm: LLM, workload: Workload, prompts: list[list[int]], lora: Loras = None) -> float:
    params = SamplingParams(temperature=0, repetition_penalty=1, max_tokens=workload.output_tokens, ignore_eos=True)
    if workload.prompt_tokens + workload.output_tokens > llm.max_model_len:
        raise InvalidInputError(f"it does not fit max_model_len {llm.max_model_len}")
    batch = [Prompt(token_ids=prompt) for prompt in prompts]
    if workload.decode_only and workload.prompt_tokens > 1:
        llm.generate(batch, attrs.evolve(params, max_tokens=1), lora=lora)
    before, start = llm.stats(), time.perf_counter()
    llm.generate(batch, params, lora=lora)
    seconds, after = time.perf_counter() - start, llm.stats()
    if after.generated_tokens - before.generated_tokens != workload.requests * workload.output_tokens:
        raise TokenplaneError("it does not fit the KV cache")
    computed = after.computed_tokens - before.computed_tokens - (after.drafted_tokens - before.drafted_tokens)
    if workload.decode_only and computed > workload.output_tokens + 2 * (llm.kv_cache.block_size or 0):
        raise TokenplaneError("it needs prefix caching")
    return counted_tokens(workload) / seconds


def weight_bytes(llm: LLM) -> int:
    """Return the size of the weights, less an untied embedding, of which a step reads next to nothing."""
    weights = Internals.of(llm).engine.runner.weights
    return sum(buffer.spec.nbytes for name, buffer in weights.items() if name != EMBEDDING)


def decode_bytes(llm: LLM) -> float:
    """Return what one decode step must read: `weight_bytes`, less the experts that its token does not choose."""
    internals, total = Internals.of(llm), float(weight_bytes(llm))
    for node in internals.model.graph.nodes:
        if node.kernel is kernels.Experts:
            buffers = (internals.engine.runner.weights.get(matrix.name) for matrix in expert_matrices(node))
            total -= (1 - chosen_share(node)) * sum(buffer.spec.nbytes for buffer in buffers if buffer)
    return total


def kv_bytes(llm: LLM, length: int) -> float:
    """Return the size of the keys and values that a decode step reads, in a sequence of `length` tokens."""
    sizing, total = Internals.of(llm).engine.cache.sizing, 0.0
    for group in sizing.groups:
        token_bytes = 2 * sum(keys.nbytes for keys in group.layers.values()) / sizing.block_size
        total += token_bytes * min(length, group.window or length)
    return total


def cost_per_token(llm: LLM, workload: Workload) -> float:
    """Return the mean cost of a counted token: bytes read in a decode workload, and operations in any other."""
    first, end = workload.prompt_tokens, workload.prompt_tokens + workload.output_tokens
    if workload.decode_only:
        keys_and_values = statistics.fmean(kv_bytes(llm, length) for length in range(first, end))
        return decode_bytes(llm) / workload.requests + keys_and_values
    decode = sum(prefill_flops(llm, 1, cached) for cached in range(first, end - 1))
    return workload.requests * (prefill_flops(llm, first) + decode) / counted_tokens(workload)


def prefill_flops(llm: LLM, tokens: int, cached: int = 0) -> int:
    """Count the arithmetic for `tokens` that follow `cached` ones. The last MLP and the LM head see only one row."""
    end = cached + tokens
    multiply_adds = 0
    for node in trim_rows(Internals.of(llm).model.graph).nodes:
        rows = 1 if node.trimmed else tokens
        if node.kernel in (kernels.Linear, kernels.HeadLinear):
            multiply_adds += math.prod(node.operands["weight"].shape) * rows
        elif node.kernel is kernels.Experts:
            elements = sum(math.prod(matrix.shape) for matrix in expert_matrices(node))
            multiply_adds += round(elements * chosen_share(node)) * rows
        elif node.kernel is kernels.PagedAttention:
            seen = sum(min(position + 1, node.operands["window"] or end) for position in range(cached, end))
            multiply_adds += 2 * node.operands["queries"].width * seen
    return 2 * multiply_adds
