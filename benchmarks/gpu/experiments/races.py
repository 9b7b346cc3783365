"""Looks for races between kernels at a real model's size, which the emulator cannot show.

Overlapping the kernels and the steps, or replaying a graph, must change no bit. Folding a norm into the products beside
it rounds differently, so fused graphs are compared among themselves. Both kinds must be near the reference's results.
"""

from pathlib import Path
from typing import Any

import attrs
import numpy as np

from benchmarks.gpu.experiments.model import LLAMA_1B, QWEN3_MOE, TOY, TOY_MOE, random_model, random_prompts
from tokenplane_engine import LLM, SamplingParams

SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {"backend_options": {"overlap_kernels": False, "overlap_steps": False}, "trace": "none"},
    "overlap": {"backend_options": {"overlap_kernels": True}, "trace": "none"},
    "overlap and graphs": {"backend_options": {"overlap_kernels": True, "fuse_kernels": False}, "trace": "all"},
    "fused graphs": {"backend_options": {"overlap_kernels": False}, "trace": "all"},
    "overlap and fused graphs": {"backend_options": {"overlap_kernels": True}, "trace": "all"},
}
SAME_BITS = {"plain": ("overlap", "overlap and graphs"), "fused graphs": ("overlap and fused graphs",)}
"""Each setting that is compared with the reference, and those that must give its bits."""
LARGEST_GAP = 0.25
"""In log-probability, between bfloat16 and the reference's float32. It is an estimate, which no card has confirmed."""


@attrs.frozen(kw_only=True)
class Plan:
    config: dict[str, Any]
    batches: tuple[tuple[int, ...], ...]
    """The lengths of the prompts of each batch. The very first prompt is also run on the reference backend."""
    tokens: int
    judged_share: float = 1.0
    """Of the tokens, how many must be near the reference's. A router's near-tie may fall either way."""

    @property
    def limits(self) -> dict[str, Any]:
        return {
            "max_model_len": max(map(max, self.batches)) + self.tokens + 1,
            "max_num_seqs": max(map(len, self.batches)),
            "enable_prefix_caching": False,
        }


FULL_SIZE = Plan(
    config=LLAMA_1B,
    batches=((64,), (6000,), tuple(range(50, 3000, 370)), tuple(range(10, 650, 10))),
    tokens=48,
)
REHEARSAL = Plan(config=TOY, batches=((5,), (3, 18)), tokens=2)
EXPERTS_FULL_SIZE = attrs.evolve(FULL_SIZE, config=QWEN3_MOE, judged_share=0.75)
EXPERTS_REHEARSAL = attrs.evolve(REHEARSAL, config=TOY_MOE, judged_share=0.75)


def run(plan: Plan) -> dict[str, Any]:
    batches = [random_prompts(plan.config, lengths) for lengths in plan.batches]
    differing, gaps = {}, []
    with random_model(plan.config) as folder:
        for baseline, others in SAME_BITS.items():
            completions = _generate(folder, plan, batches, baseline)
            for setting in others:
                pairs = zip(completions, _generate(folder, plan, batches, setting), strict=True)
                differing[setting] = count = sum(expected.logprobs != found.logprobs for expected, found in pairs)
                print(f"With {setting}, {count} of {len(completions)} sequences differ from the run '{baseline}'")
            gaps.append(np.quantile(_gaps_to_the_reference(folder, batches[0][0], completions[0]), plan.judged_share))
    gap = float(np.max(gaps))
    print(f"{plan.judged_share:.0%} of log-probabilities are within {gap:.4f} of the reference's (limit {LARGEST_GAP})")
    figures: dict[str, Any] = {"sequences": len(completions), "differing": differing, "gap": gap}
    if any(differing.values()):
        figures["error"] = "overlap or graphs changed the results"
    elif not gap < LARGEST_GAP:  # NaN fails too.
        figures["error"] = "the results are far from the reference's"
    return figures


def _generate(folder: Path, plan: Plan, batches: list[list[list[int]]], setting: str) -> list[Any]:
    """The completion of every prompt of every batch."""
    params = SamplingParams(temperature=0, max_tokens=plan.tokens, ignore_eos=True, logprobs=1)
    with LLM(folder, backend="cuda", fallback=False, **plan.limits, **SETTINGS[setting]) as llm:
        return [result.outputs[0] for prompts in batches for result in llm.generate(prompts, params)]


def _gaps_to_the_reference(folder: Path, prompt: list[int], completion: Any) -> list[float]:
    text = prompt + completion.token_ids
    with LLM(folder, backend="reference", max_model_len=len(text) + 1, max_num_seqs=1) as llm:
        (scored,) = llm.generate([text], SamplingParams(max_tokens=1, prompt_logprobs=0))
    reference: Any = scored.prompt_logprobs
    rows = zip(completion.token_ids, completion.logprobs, reference[len(prompt) :], strict=True)
    return [abs(ours[token] - theirs[token]) for token, ours, theirs in rows]
