"""Times decoding at several batch sizes, and prefill: as a user sees a step, on the card alone, and by kernel."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
import numpy as np

import tokenplane as tp
from benchmarks.gpu.experiments.card_time import ReplayWatcher, profile
from benchmarks.gpu.experiments.model import TOY, kv_bytes_per_token, random_model, random_prompts
from tokenplane_engine import LLM, SamplingParams
from tokenplane_engine.frontends import measure

_STAGGER = 8  # Lengths differ by up to this much, so that sequences reach new blocks in different steps.
_STEP_TOKENS = 2048  # The most in one step: enough for the largest batch to start at once.


@attrs.frozen(kw_only=True)
class Plan:
    config: dict[str, Any]
    decodes: tuple[tuple[int, int], ...] = ((1, 128), (1, 8192), (16, 1024), (32, 1024), (64, 1024), (256, 128))
    """Pairs of a batch size and a context, which is a multiple of the block size."""
    prefills: tuple[int, ...] = (128, 8192)
    tokens: int = 64
    repeats: int = 10
    kv_cache_bytes: int = 16 << 30


REHEARSAL = Plan(config=TOY, decodes=((2, 16),), prefills=(4,), tokens=3, repeats=1, kv_cache_bytes=1 << 20)


def run(plan: Plan) -> dict[str, Any]:
    with tp.open_device("cuda") as device:
        peaks = device.measure_peaks()
    assert peaks is not None
    print(f"Measured: {peaks.read_bytes_per_second / 1e9:,.0f} GB/s read, {peaks.flops / 1e12:,.1f} TFLOP/s")
    with random_model(plan.config) as folder:
        with _engine(folder, plan, trace="decode_only") as (llm, watcher):
            decodes = [_decode(llm, watcher, plan, batch, context, peaks) for batch, context in plan.decodes]
            eager = {length: _prefill_seconds(llm, plan, length) for length in plan.prefills}
        with _engine(folder, plan, trace="all") as (llm, watcher):
            prefills = [_prefill(llm, watcher, plan, length, eager[length]) for length in plan.prefills]
    return {**attrs.asdict(peaks), "decode": decodes, "prefill": prefills}


@contextmanager
def _engine(folder: Path, plan: Plan, trace: str) -> Iterator[tuple[LLM, ReplayWatcher]]:
    batches, contexts = zip(*plan.decodes, strict=True)
    watcher = ReplayWatcher()
    with LLM(
        folder,
        backend="cuda",
        fallback=False,
        trace=trace,
        extensions=[watcher],
        max_num_seqs=max(batches),
        max_num_batched_tokens=_STEP_TOKENS,
        max_model_len=max(*contexts, *plan.prefills) + _STAGGER + plan.tokens + 1,
        kv_cache_memory_bytes=plan.kv_cache_bytes,
    ) as llm:
        yield llm, watcher


def _greedy(tokens: int) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


def _decode(llm: LLM, watcher: ReplayWatcher, plan: Plan, batch: int, context: int, peaks: tp.Peaks) -> dict[str, Any]:
    lengths = [context + 1 + row % _STAGGER for row in range(batch)]
    prompts = random_prompts(plan.config, lengths)
    llm.generate(prompts, _greedy(1))  # It fills the prefix cache, so that the whole batch then starts in one step.
    steps_before = llm.stats().steps
    watcher.times.clear()
    llm.generate(prompts, _greedy(plan.tokens))
    if (steps := llm.stats().steps - steps_before) != plan.tokens:
        raise tp.TokenplaneError(f"a batch of {batch} took {steps} steps, not {plan.tokens}: it did not run together")
    seconds = float(np.median(np.diff(watcher.times)))
    on_card, by_kind = profile(llm.device, watcher.last_kernels, plan.repeats)

    positions = sum(lengths) + batch * (plan.tokens - 1)  # In the last step.
    read = measure.weight_bytes(llm) + kv_bytes_per_token(plan.config) * positions
    floor = read / peaks.read_bytes_per_second
    print(
        f"Batch {batch} after {context}: {batch / seconds:,.0f} tokens/s. A step takes {seconds * 1e3:.2f} ms "
        f"({floor / seconds:.0%} of bandwidth), and {on_card * 1e3:.2f} ms on the card ({floor / on_card:.0%})"
    )
    _print_kinds(by_kind)
    return {"batch": batch, "context": context, "bytes": read, "step": seconds, "on_card": on_card, "by_kind": by_kind}


def _prefill(llm: LLM, watcher: ReplayWatcher, plan: Plan, length: int, eager: float) -> dict[str, Any]:
    traced = _prefill_seconds(llm, plan, length)
    on_card, by_kind = profile(llm.device, watcher.last_kernels, plan.repeats)
    flops = measure.prefill_flops(llm, length)
    print(
        f"Prefill of {length}: {eager * 1e3:.1f} ms ({flops / eager / 1e12:,.1f} TFLOP/s), and {traced * 1e3:.1f} ms "
        f"traced. Its last step takes {on_card * 1e3:.2f} ms on the card"
    )
    _print_kinds(by_kind)
    return {"length": length, "flops": flops, "eager": eager, "traced": traced, "on_card": on_card, "by_kind": by_kind}


def _prefill_seconds(llm: LLM, plan: Plan, length: int) -> float:
    """The best of three runs after a warm-up. Each has a prompt of its own, which the prefix cache does not hold."""
    times = []
    for prompt in random_prompts(plan.config, [length] * 4):
        start = time.perf_counter()
        llm.generate([prompt], _greedy(1))
        times.append(time.perf_counter() - start)
    return min(times[1:])


def _print_kinds(by_kind: dict[str, float]) -> None:
    slowest = sorted(by_kind.items(), key=lambda item: item[1], reverse=True)[:8]
    print("    microseconds:", ", ".join(f"{kind} {seconds * 1e6:.0f}" for kind, seconds in slowest))
