"""Tiny models that the engine has split over the chips."""

import pytest

from tokenplane_conformance.harness.schedules import crowd
from tokenplane_conformance.harness.tiny_hybrids import HYBRIDS
from tokenplane_conformance.harness.tiny_mixture import TinyMixtral
from tokenplane_conformance.harness.tiny_model import TinyModel
from tokenplane_conformance.rules import needs

pytestmark = pytest.mark.tensor_parallel


@pytest.mark.essential
def test_llama(rig):
    crowd(rig, TinyModel(rig, "llama"), trace="all")


def test_qwen2_with_biases_and_one_kv_head(rig):
    crowd(rig, TinyModel(rig, "qwen2", kv_heads=1), trace="none")


def test_qwen3_with_head_norms_and_two_kv_heads_on_each_chip(rig):
    crowd(rig, TinyModel(rig, "qwen3", kv_heads=2 * rig.chips))


def test_mixtral(rig):
    crowd(rig, TinyMixtral(rig, "mixtral"))


def test_a_hybrid(rig):
    crowd(rig, HYBRIDS["qwen3_5_text"](rig, "qwen3_5_text"))


def test_a_quantized_llama(rig):
    needs(any(format.feature == "int4" for format in rig.capabilities.weight_formats), "it declares no int4 format")
    crowd(rig, TinyModel(rig, "llama"), quantization="int4")
