"""Whatever is mixed with it, a request gives the bits that it gives alone on a plain engine, or is refused up front."""

import collections
import random
import threading

import attrs
import numpy as np
import pytest

from tests.feature_mixes.mixes import draw_ask, draw_settings
from tests.support.overlapping import Overlapping
from tests.support.stand_ins import OlderExtension
from tokenplane import InvalidInputError, hookimpl
from tokenplane_engine import LLM, BuilderConfig, SamplingParams, build

PAIRS = [
    ("llama", "none"), ("llama", "ngram"), ("llama", "draft"), ("llama", "medusa"), ("llama", "eagle3"),
    ("llama", "redrafter"), ("mistral", "draft"), ("mistral", "medusa"), ("mistral", "eagle3"),
    ("qwen3_5_text", "ngram"), ("qwen3_5_text", "medusa"), ("nemotron_h", "draft"), ("nemotron_h", "eagle3"),
]  # fmt: skip
EACH_METHOD_ONCE = [
    ("llama", "eagle3", 4), ("llama", "redrafter", 2), ("mistral", "medusa", 2), ("qwen3_5_text", "ngram", 4),
    ("nemotron_h", "draft", 2),
]  # fmt: skip
"""Each with enough seeds to meet every event that its test asks for."""
FAMILIES = ["llama", "mistral", "qwen3_5_text", "nemotron_h"]
REFUSED_PAIRS = [
    ("temperature", "beam_width"), ("top_p", "beam_width"), ("n", "beam_width"),
    ("ignore_eos", "json_schema"), ("ignore_eos", "grammar"),
]  # fmt: skip
PLAIN = {"threads": 1, "trace": "none", "enable_prefix_caching": False, "max_num_seqs": 8, "num_blocks": 64}
LIMITS = {"max_lora_rank": 8, "max_lm_heads": 1}


def with_many_seeds(*case):
    return pytest.param(*case, 60, marks=[pytest.mark.slow, pytest.mark.timeout(1800)])


class Canceller:
    """Holds the engine's first step until all is submitted, and then cancels each request at its own read."""

    def __init__(self, contract_version):
        self.contract_version = contract_version
        self.submitted = threading.Event()
        self.due = collections.defaultdict(list)
        self._reads = 0

    @hookimpl
    def fill_page_table(self):
        assert self.submitted.wait(60)

    @hookimpl
    def read(self):
        self._reads += self.submitted.is_set()
        for handle in self.due[self._reads]:
            handle.cancel()


def open_engine(model, backend="cpu", **settings):
    llm = LLM(model, backend=backend, fallback=False, **LIMITS, **settings)
    llm.bind_lm_head(0, np.random.default_rng(0).normal(size=llm.lm_head_shape))
    return llm


def allowed_params(ask):
    """None for a pairing that is refused, which must be with both names."""
    pairs = [pair for pair in REFUSED_PAIRS if all(map(ask.params.get, pair))]
    if not pairs:
        return SamplingParams(**ask.params)
    with pytest.raises(InvalidInputError, match="|".join(" cannot be set with ".join(pair) for pair in pairs)):
        SamplingParams(**ask.params)
    return None


def assert_as_alone(handle, alone, ask):
    pieces, result = list(handle), handle.result()
    for output in result.outputs:
        own = [piece for piece in pieces if piece.index == output.index]
        assert "".join(piece.text for piece in own) == output.text
        assert [token for piece in own for token in piece.token_ids] == output.token_ids
    if all(output.finish_reason != "cancelled" for output in result.outputs):
        # A search that is cut short may return only beams that had finished.
        assert result == alone or (ask.cancel_at and "beam_width" in ask.params)
        return False
    assert ask.cancel_at
    if "beam_width" not in ask.params:  # A search that is cut short has other beams.
        for output, whole in zip(result.outputs, alone.outputs, strict=True):
            assert output.token_ids == whole.token_ids[: len(output.token_ids)]
    return True


def run_mix(model, method, seed, scratch, backend="cpu", *, host_samples=False):
    """Returns how often each thing happened."""
    rng, seen = random.Random(f"{method} {seed}"), collections.Counter()
    quantization, settings, source = rng.choice([None, "int8", "int4"]), draw_settings(rng), model.folder
    precision = {"quantization": quantization, "kv_cache_dtype": "int8" if seed % 4 == 1 else None}
    print(f"seed {seed}: {precision}, {settings}")
    if rng.random() < 0.3:
        limits = BuilderConfig(max_batch_size=16, eagle_base=len(model.speculative) > 1, **LIMITS)
        build(model.folder, source := scratch / "engine", limits, quantization=quantization)
    speculative = model.speculative[method] | ({"adaptive": False} if method != "none" and rng.random() < 0.5 else {})
    with (
        open_engine(model.folder, extensions=[OlderExtension()] * host_samples, **precision, **PLAIN) as plain,
        open_engine(
            source,
            backend,
            speculative=speculative,
            extensions=[canceller := Canceller(1 if host_samples else 2)],
            **precision,
            **settings,
        ) as mixed,
    ):
        asks = [draw_ask(rng, model.adapters, plain.lm_head_shape[1]) for _ in range(24)]
        allowed = [(ask, params) for ask in asks if (params := allowed_params(ask))]
        handles = [mixed.submit(ask.prompt, params, lora=ask.lora) for ask, params in allowed]
        for (ask, _), handle in zip(allowed, handles, strict=True):
            canceller.due[ask.cancel_at].append(handle)
        canceller.submitted.set()
        for (ask, params), handle in zip(allowed, handles, strict=True):
            seen["cancelled"] += assert_as_alone(handle, plain.generate(ask.prompt, params, lora=ask.lora)[0], ask)
        stats = mixed.stats()
        seen["overlapped"] += getattr(mixed.device.backend, "reads_ahead_of_a_step", 0)
    assert (stats.running, stats.waiting, stats.free_blocks) == (0, 0, stats.total_blocks)
    assert stats.free_adapter_pages == stats.total_adapter_pages
    return seen + collections.Counter(attrs.asdict(stats), refused=len(asks) - len(allowed))


@pytest.mark.parametrize(
    ("family", "method", "seeds"), [*EACH_METHOD_ONCE, *(with_many_seeds(*pair) for pair in PAIRS)]
)
def test_each_request_gives_what_it_gives_alone(models, family, method, seeds, tmp_path):
    seen = sum((run_mix(models[family], method, seed, tmp_path) for seed in range(seeds)), collections.Counter())
    wanted = {"cancelled", "refused", "preemptions", "adapter_evictions", "trace_replays"}
    if family == "llama":
        wanted |= {"prefix_hit_tokens", "accepted_tokens"} if method != "none" else {"prefix_hit_tokens"}
    assert wanted <= seen.keys()


@pytest.mark.parametrize(("family", "seeds"), [("llama", 4), *map(with_many_seeds, FAMILIES)])
def test_each_request_gives_what_it_gives_alone_when_steps_overlap(models, family, seeds, tmp_path):
    runs = (run_mix(models[family], "none", seed, tmp_path, Overlapping) for seed in range(seeds))
    assert {"overlapped", "cancelled", "preemptions", "adapter_evictions"} <= sum(runs, collections.Counter()).keys()


@pytest.mark.parametrize(("method", "seeds"), [("none", 2), ("medusa", 2), *map(with_many_seeds, ["none", "medusa"])])
def test_each_request_gives_what_it_gives_alone_when_the_host_samples(models, method, seeds, tmp_path):
    runs = (run_mix(models["llama"], method, seed, tmp_path, host_samples=True) for seed in range(seeds))
    assert {"cancelled", "preemptions"} <= sum(runs, collections.Counter()).keys()
