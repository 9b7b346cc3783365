"""Tiny models under seeded random schedules, compared with float64 at every position."""

import numpy as np
import pytest

import tokenplane as tp
from tokenplane_conformance.harness.formats import each_width
from tokenplane_conformance.harness.schedules import crowd, greedy
from tokenplane_conformance.harness.tiny_hybrids import HYBRIDS
from tokenplane_conformance.harness.tiny_mixture import TinyMixtral
from tokenplane_conformance.harness.tiny_model import TinyModel, reported, small_engine
from tokenplane_conformance.oracle.estimate import Estimate
from tokenplane_conformance.rules import expect, needs


@pytest.mark.essential
@pytest.mark.parametrize("trace", ["none", "decode_only", "all"])
def test_llama(rig, trace):
    crowd(rig, TinyModel(rig, "llama"), trace=trace)


def test_qwen2_with_biases(rig):
    crowd(rig, TinyModel(rig, "qwen2", dtype="float16"))


def test_qwen3_with_head_norms(rig):
    crowd(rig, TinyModel(rig, "qwen3", dtype="float32"), trace="all")


def test_mistral_with_a_sliding_window(rig):
    crowd(rig, TinyModel(rig, "mistral", window=11))


@pytest.mark.essential
@pytest.mark.recurrent
@pytest.mark.parametrize(("family", "trace"), [("qwen3_5_text", "decode_only"), ("nemotron_h", "all")])
def test_hybrids(rig, family, trace):
    crowd(rig, HYBRIDS[family](rig, family), trace=trace)


@pytest.mark.essential
@pytest.mark.experts
def test_mixtral(rig):
    crowd(rig, TinyMixtral(rig, "mixtral"), trace="all")


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
def test_cache_dtypes(rig, dtype):
    needs(dtype in rig.capabilities.kv_dtypes, f"it does not declare a {dtype} cache")
    crowd(rig, TinyModel(rig, "llama"), kv_cache_dtype=dtype)


@pytest.mark.essential
@pytest.mark.int8_kv
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_an_int8_cache(rig, family):
    needs("int8" in rig.capabilities.kv_dtypes, "it does not declare an int8 cache")
    crowd(rig, TinyModel(rig, family), kv_cache_dtype="int8", trace="all")


@pytest.mark.parametrize("covered", ["kv", "activations"])
def test_under_an_l2_policy(rig, covered):
    needs(rig.device.l2_state().capacity_bytes, "it declares no fast memory")
    crowd(rig, TinyModel(rig, "llama"), l2_policy=covered)


@pytest.mark.essential
@each_width
def test_quantized_llama(rig, bits):
    remedy = rig.capabilities.quantization_remedy
    declared = any(format.feature == f"int{bits}" for format in rig.capabilities.weight_formats)
    needs(declared or not remedy, f"it offers {remedy} in place of int{bits}")
    crowd(rig, TinyModel(rig, "llama"), quantization=f"int{bits}")


def test_a_prompt_of_whole_pages_gives_the_same_twice(rig):
    model, (settings, unit) = TinyModel(rig, "llama"), small_engine(rig)
    prompt = model.tokens(3 * unit)
    with model.engine(**settings) as llm:
        model.verify(llm, [llm.generate([prompt], greedy(3))[0] for _ in range(2)])
        expect(llm.stats().prefix_hit_tokens, "the second request reuses pages")


@pytest.mark.parametrize("family", ["llama", *(pytest.param(name, marks=pytest.mark.recurrent) for name in HYBRIDS)])
def test_the_same_bits_under_any_schedule(rig, family):
    run_under_each_schedule(rig, family)


@pytest.mark.int8_kv
def test_the_same_bits_with_an_int8_cache(rig):
    needs("int8" in rig.capabilities.kv_dtypes, "it does not declare an int8 cache")
    run_under_each_schedule(rig, "llama", kv_cache_dtype="int8")


def run_under_each_schedule(rig, family, **settings):
    needs(rig.capabilities.batch_invariant, "it does not declare batch_invariant")
    model, (_, unit) = HYBRIDS.get(family, TinyModel)(rig, family), small_engine(rig)
    prompts, runs = [model.tokens(length) for length in (2 * unit + 5, 3, unit)], []
    for shape, trace in (((8, 64, 1), "none"), ((5, 7, 4), "all"), ((32, 24, 2), "decode_only")):
        with model.engine(**small_engine(rig, *shape)[0], trace=trace, **settings) as llm:
            results = llm.generate(prompts, greedy(5, whole_prompt=True))
            needs(not llm.stats().fallbacks, "kernels fall back, and the fallback makes no such promise")
        runs.append(np.concatenate([reported(result) for result in results]))
        rule = "under batch_invariant, log-probabilities have the same bits under any schedule"
        Estimate.exactly(runs[0]).check(runs[-1], rule, f"(block size, chunk, sequences) = {shape}")
