"""The suite catches every broken backend, and passes every sound one."""

from collections import Counter

import pytest

from tests.conformance_selftest.backends import (  # noqa: F401  (each adds to BROKEN)
    broken_allocation,
    broken_dense,
    broken_durations,
    broken_encoder,
    broken_experts,
    broken_formats,
    broken_head_linear,
    broken_hidden,
    broken_indices,
    broken_int8_kv,
    broken_l2,
    broken_lora,
    broken_models,
    broken_own_formats,
    broken_packed,
    broken_page_tables,
    broken_paged,
    broken_passing,
    broken_quantized,
    broken_recurrent,
    broken_sample,
    broken_sharding,
    broken_sizes,
    broken_softcap_and_sinks,
    broken_steps,
    broken_traces,
    samplers,
)
from tests.conformance_selftest.backends.registry import BROKEN, RULES
from tests.support import sound_backends as sound
from tests.support.conformance_runs import ONE_CHIP_FEATURES, all_cases, failures, run_suite, verdicts
from tokenplane import hookimpl, kernels
from tokenplane_conformance.oracle.step import DEFINITIONS
from tokenplane_conformance.running.catalogue import FAMILIES, FEATURES


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_backend_breaks_a_rule_of_its_own_family(name):
    backend, selector = BROKEN[name]
    report = run_suite(backend, selector, stop_at_failure=True)
    failed = [test for test in report["tests"] if test["status"] == "failed"]
    assert failed, f"no test of {selector} caught it"
    # An exception would only show that the fault was planted badly.
    assert failed[0]["cause"] == "rule", failed[0]["message"]
    assert failed[0]["message"].startswith(f"rule: {RULES[name]}")
    assert report["verdict"] == verdicts(report)[failed[0]["feature"]] == "failed"


def test_every_family_has_broken_backends():
    counts = Counter(selector.partition("/")[0] for _, selector in BROKEN.values())
    assert counts.keys() == FAMILIES.keys()
    assert all(count >= 8 for family, count in counts.items() if family != "models")


def test_every_kernel_has_a_definition_and_every_feature_set_has_essential_tests():
    assert DEFINITIONS.keys() == set(kernels.BASIC)
    assert {case.feature for case in all_cases() if case.essential} == set(FEATURES)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "native"),
    [
        (sound.Plain, ONE_CHIP_FEATURES),
        (sound.Queued, ONE_CHIP_FEATURES),
        (sound.Tiled, ["dense", "experts", "head_linear", "softcap", "sinks", "sampling", "packed", "encoder"]),
        (sound.Idle, []),
    ],
)
def test_a_sound_backend_earns_the_verdicts_of_what_it_runs_itself(backend, native):
    report = run_suite(backend)
    assert failures(report) == {}
    assert verdicts(report) == {feature: "native" if feature in native else "fallback" for feature in FEATURES}
    assert report["ran_on"] == "mock"


def test_a_sound_tiled_backend_passes_the_essential_dense_tests_itself():
    report = run_suite(sound.Tiled, *(case.id for case in all_cases() if case.essential and case.feature == "dense"))
    assert {test["status"] for test in report["tests"]} == {"passed", "not_run"}
    assert report["ran_on"] == "mock"


@pytest.mark.parametrize(
    ("backend", "selector"),
    [
        (sound.Arena, "kernels/test_elementwise.py"),
        (broken_encoder.MasksOneProduct, broken_encoder.ATTENTION),
        (samplers.Overlapping, "allocation"),
        (samplers.Overlapping, "models/test_sampling.py"),
        (broken_passing.MirrorsItsInputs, "kernels/test_scatter.py"),
        (broken_traces.KeepsRecordsOnTheDevice, "traces"),
        (broken_traces.NeverChecksItsTables, "traces/test_replay.py"),
    ],
)
def test_the_bases_of_the_broken_backends_are_sound(backend, selector):
    report = run_suite(backend, selector)
    assert failures(report) == {}
    assert report["counts"]["passed"]


def test_one_missing_kernel_of_a_llama_forfeits_native():
    essential = [case.id for case in all_cases() if case.essential and case.feature == "dense"]
    report = run_suite(sound.AllButAttention, *essential)
    fell_back = {test["id"].partition("::")[0] for test in report["tests"] if test["status"] == "fell_back"}
    assert fell_back == {"kernels/test_attention.py", "traces/test_replay.py", "models/test_schedules.py"}
    assert report["features"]["dense"]["fallbacks"] == ["PagedAttention"]


GIVE_INTEGERS = (kernels.Argmax, kernels.TopK, kernels.Sample, kernels.Scatter)


@pytest.mark.parametrize("kind", [kind for kind in kernels.BASIC if kind not in GIVE_INTEGERS])
def test_the_lowest_declared_precision_does_not_hide_an_error_of_a_tenth(kind):
    class Inflating(sound.Tiled):
        @hookimpl
        def supports(self, kernel):
            return type(kernel) is kind or super().supports(kernel)

        def compute(self, kernel):
            super().compute(kernel)
            if type(kernel) is kind:
                sound.held(kernel.writes[0])[:] *= 1.1

    file = {"Embedding": "lookups", "Gather": "lookups", "RmsNorm": "norm", "Linear": "linear", "Rope": "rope"}
    file |= {"KVWrite": "kv_write", "PagedAttention": "attention", "KVMove": "tree", "Lora": "lora"}
    file |= {"Experts": "routing", "HeadLinear": "head_linear", "LogProbabilities": "log_probabilities"}
    file |= {"PackedAttention": "packed_attention", "LayerNorm": "layer_norm"}
    file |= dict.fromkeys(("CausalConv", "GatedDelta", "SelectiveScan"), "recurrent")
    report = run_suite(Inflating, f"kernels/test_{file.get(kind.__name__, 'elementwise')}.py", stop_at_failure=True)
    (message,) = failures(report).values()
    assert message.startswith(f"rule: {kind.__name__} gives")
