"""Seeded random schedules for a tiny model, whose every position is compared with float64."""

from typing import Any

from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.harness.tiny_hybrids import HYBRIDS
from tokenplane_conformance.harness.tiny_model import VOCABULARY, TinyModel, small_engine
from tokenplane_conformance.rules import expect
from tokenplane_engine import SamplingParams

_MOST_WAVES = 12


def greedy(tokens: int, whole_prompt: bool = False) -> SamplingParams:
    wanted: dict[str, Any] = {"logprobs": VOCABULARY, "prompt_logprobs": VOCABULARY if whole_prompt else None}
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **wanted)


def crowd(rig: Rig, model: TinyModel, **overrides: Any) -> None:
    """Waves of requests that share prefixes and outgrow a small pool, until both have had their effect."""
    settings, unit = small_engine(rig)
    prefix, results = model.tokens(2 * unit), []
    is_hybrid = model.config["model_type"] in HYBRIDS  # Its hits need saved states, for which there may be no room.
    # A windowed sequence frees more blocks than it takes, so it may never outgrow the pool.
    must_preempt = settings["max_num_seqs"] > 1 and not model.config.get("sliding_window")
    with model.engine(**settings, **overrides) as llm:
        results += llm.generate([prefix + model.tokens(unit + 3)], greedy(2, whole_prompt=True))
        for wave in range(_MOST_WAVES):
            prompts, params = [], []
            for _ in range(4):  # Each prompt ends near the edge of a page, so it soon needs another.
                shared = rig.rng.choice([0, unit, 2 * unit, 2 * unit])
                prompts.append(prefix[:shared] + model.tokens(max(1, unit - int(rig.rng.integers(0, 3)))))
                params.append(greedy(int(rig.rng.integers(4, 8)), whole_prompt=shared == 0))
            results += llm.generate(prompts, params)
            stats = llm.stats()
            shared_enough = is_hybrid or (wave and stats.prefix_hit_tokens)
            if shared_enough and (stats.preemptions or not must_preempt):
                break
        else:
            expect(False, "the schedule has prefix hits and preemptions", stats)
        expect(stats.trace_replays or overrides.get("trace") == "none", "a decode step can be traced", stats)
        model.verify(llm, results, quantized="quantization" in overrides)
