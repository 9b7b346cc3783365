"""The general quantised formats: which of them the suite tries, and the backends that lack them."""

from contextlib import closing

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.conformance_selftest.backends import broken_formats
from tests.contract.version_1.plugin import Version1
from tests.support import sound_backends as sound
from tests.support.conformance_runs import SMALL, all_cases, failures, run_suite, verdicts
from tests.support.tiny_quantized import save_quantized_llama
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.formats import REAL_FORMATS, declared_formats
from tokenplane_conformance.harness.quantized import random_weight
from tokenplane_conformance.harness.quantized_kernels import linear
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.harness.tiny_model import VOCABULARY, reported
from tokenplane_conformance.oracle.decoder import Noise
from tokenplane_conformance.tools.checker import Checker
from tokenplane_conformance.tools.comparison import compare_with_reference
from tokenplane_engine import LLM, SamplingParams

GENERAL = ("affine", "codebook", "float8", "reordered")
PROMPT = list(range(3, 24))


def declaring(**declared):
    return type("Declaring", (sound.Plain,), {"declared": declared})


@pytest.fixture(scope="module")
def quantized_llama(tmp_path_factory):
    return save_quantized_llama(tmp_path_factory.mktemp("quantized"))


def test_the_samples_have_every_width_and_every_field():
    with closing(Claim("reference", {})) as claim:
        rig = Rig(claim, [0])
        samples = [format for feature in tp.FORMAT_FEATURES for format in declared_formats(rig, feature)]
    assert {format.bits for format in samples} == {2, 3, 4, 5, 6, 8}
    assert {format.scale_dtype for format in samples} == set(tp.FLOAT_DTYPES)
    assert {format.group_size for format in samples} >= {16, 48, 128}
    fields = attrs.fields_dict(tp.QuantFormat)
    assert [name for name in fields if len({getattr(format, name) for format in samples}) == 1] == []


def test_a_listed_format_is_tested_in_its_own_feature_set_and_in_no_other():
    class OneFormat(broken_formats.subtracts_the_offsets):
        declared = {"weight_formats": (REAL_FORMATS["Q4_1"],), "weight_features": ()}  # noqa: RUF012

    ids = [f"kernels/test_quantized.py::test_linear[{feature}-2-3-17]" for feature in ("4", "affine")]
    ((failed, message),) = failures(run_suite(OneFormat, *ids)).items()
    assert failed == ids[1]
    assert message.endswith("format: bits=4, group_size=32, offsets=True")


@pytest.mark.slow
def test_a_plugin_of_version_1_falls_back_in_each():
    report = run_suite(Version1, *(case.id for case in all_cases() if case.feature in GENERAL), envelope=SMALL)
    assert {verdicts(report)[feature] for feature in GENERAL} == {"fallback"}


@pytest.mark.parametrize("backend", [sound.HalfWeights, sound.IntegerProducts])
@pytest.mark.parametrize("selector", ["kernels/test_quantized.py", "envelope/test_formats.py"])
@pytest.mark.slow
def test_the_tolerances_allow_the_usual_arithmetic(backend, selector):
    report = run_suite(backend, selector)
    assert failures(report) == {}
    assert report["counts"]["passed"]


@pytest.mark.parametrize("backend", [Version1, "torch", declaring(weight_features=("int8",)), "reference"])
def test_a_backend_that_lacks_a_format_runs_a_model_with_the_same_weights(quantized_llama, backend):
    """Weights that were rounded to float16 on the way would be wrong by 1e-3."""
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=VOCABULARY)
    options = {"backend": backend, "kv_cache_dtype": "float32", "num_blocks": 4, "extensions": [Checker()]}
    with LLM(quantized_llama.folder, max_model_len=32, **options) as llm:
        (result,) = llm.generate([PROMPT], params)
        assert not llm.device.fallbacks
    text = [*PROMPT, *result.outputs[0].token_ids[:-1]]
    expected = quantized_llama.oracle(quantized_llama.config, quantized_llama.weights, text, Noise())
    np.testing.assert_allclose(reported(result), expected[-3:], rtol=0, atol=2e-5)


def test_compare_allows_for_rounded_inputs_in_a_model_that_is_quantised_already(quantized_llama):
    comparison = compare_with_reference(quantized_llama.folder, PROMPT, backend=sound.IntegerProducts, max_tokens=1)
    assert comparison.divergence is None


@pytest.mark.parametrize(
    ("backend", "named"),
    [
        (broken_formats.inverts_the_order, "kernel Linear (k_proj, within MultiLinear), in step 1"),
        (broken_formats.returns_the_offsets_negated, "the weight model.layers.0.mlp.down_proj.weight"),
    ],
)
def test_compare_names_a_wrong_kernel_or_weight_of_such_a_model(quantized_llama, backend, named):
    assert named in compare_with_reference(quantized_llama.folder, PROMPT, backend=backend, max_tokens=1).divergence


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_cpu_is_right_on_an_output_head_of_supergroups(name):
    """The envelope takes only the formats with short blocks as far as a whole vocabulary."""
    with closing(Claim("cpu", {})) as claim:
        rig = Rig(claim, [0])
        rig.run(linear(rig, rig.normal(2, 256), random_weight(rig, REAL_FORMATS[name], 151_936, 1)))
        assert not rig.device.fallbacks
