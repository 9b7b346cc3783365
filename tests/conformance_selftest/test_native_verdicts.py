"""The suite runs on every installed backend, where falling back is no failure. Ours must also be native."""

from contextlib import closing

import attrs
import pytest

from tests.support.conformance_runs import ONE_CHIP_FEATURES, all_cases, run_suite
from tokenplane_conformance.envelope.catalogue import KERNELS
from tokenplane_conformance.envelope.sweep import try_real_steps
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.running.catalogue import FEATURES
from tokenplane_conformance.running.messages import Envelope

REAL_MIXTURES = {
    "olmoe": (64, 8, 2048, 1024, 1),
    "qwen3_next": (512, 10, 2048, 512, 1),
    "mixtral": (8, 2, 4096, 14336, 1),
    "gpt_oss": (128, 4, 2880, 2880, 1),
    "nemotron_3": (512, 22, 1024, 2688, 1),
    "deepseek_v3": (256, 8, 7168, 2048, 8),
}
"""Experts, top_k, width, inner and groups."""


@pytest.mark.parametrize(
    ("backend", "features"),
    [
        ("reference", FEATURES),
        ("cpu", ONE_CHIP_FEATURES),
        ("torch", {"dense", "lora", "tree"}),
    ],
)
def test_the_essential_tests_pass_with_no_fallback(backend, features):
    report = run_suite(backend, *(case.id for case in all_cases() if case.essential and case.feature in features))
    assert {test["status"] for test in report["tests"]} == {"passed", "not_run"}


@pytest.mark.slow
def test_the_reference_is_right_in_the_whole_envelope():
    report = run_suite("reference", "envelope")
    assert (report["counts"]["failed"], report["counts"]["fell_back"]) == (0, 0)
    assert report["counts"]["passed"]


@pytest.mark.slow
@pytest.mark.parametrize("model", REAL_MIXTURES)
def test_cpu_is_right_on_a_whole_layer_of_a_real_mixture(model):
    """These take too long for the suite itself, which grows the sides of an expert one at a time."""
    sizes = dict(zip(("experts", "top_k", "width", "inner", "groups"), REAL_MIXTURES[model], strict=True))
    with closing(Claim("cpu", {"memory_bytes": 80 << 30})) as claim:
        rig = Rig(claim, [0], Envelope(name="whole", seconds=600))
        try_real_steps(rig, attrs.evolve(KERNELS["Experts"], real_steps=[{"rows": 17, **sizes}]))
        assert not rig.fallbacks
