"""What the GPU command measures, on the emulator with a toy model and the peer on the CPU."""

import json

import attrs
import numpy as np
import pytest
import torch

from benchmarks.gpu.experiments import decode, formats, questions, races, speed, wgmma
from benchmarks.gpu.experiments.model import LLAMA_1B, LLAMA_8B, TOY, save_random_model
from benchmarks.gpu.experiments.torch_peer import TorchDecoder
from tests.support.tiny_models import oracle, oracle_logprobs
from tokenplane import kernels
from tokenplane_cuda import peaks
from tokenplane_cuda.planning import PLANNERS, linear
from tokenplane_cuda.planning.arguments import ints
from tokenplane_cuda.session import Session
from tokenplane_engine.models.description import read_description

KV_BYTES_PER_TOKEN = 2 * 2 * 2 * 64 * 2  # Of the toy: layers, K and V, heads, their size, bfloat16.


@pytest.fixture
def small_card(plug, monkeypatch):
    monkeypatch.setattr(peaks, "_ROUNDS", 4)
    return plug(multiprocessors=1, l2_bytes=1 << 14)


def test_the_peer_computes_what_transformers_does(tmp_path):
    save_random_model(tmp_path, TOY)
    peer, tokens, found = TorchDecoder(tmp_path, 6, "cpu", torch.float32), [5, 99, 17, 0, 64, 3], []
    for token in tokens:
        peer.token.fill_(token)
        found.append(peer.step()[0].log_softmax(0).numpy())
    np.testing.assert_allclose(found, oracle_logprobs(oracle(tmp_path), tokens), atol=1e-4)


@pytest.mark.parametrize(("config", "published"), [(LLAMA_1B, 1_235_814_400), (LLAMA_8B, 8_030_261_248)])
def test_the_models_have_the_published_sizes_of_llama_3(tmp_path, config, published):
    (tmp_path / "config.json").write_text(json.dumps(config))
    shapes = dict(read_description(tmp_path).tensor_shapes)
    if config["tie_word_embeddings"]:
        shapes.pop("lm_head.weight", None)
    assert sum(np.prod(shape) for shape in shapes.values()) == published


def test_every_question_is_answered(gpu):
    assert [answer.split(":")[0] for answer in questions.ask().values()] == ["yes", "no", "no"]


def test_decode_reports_every_setting_and_the_peer(small_card, capsys):
    cells = decode.run(decode.REHEARSAL)["rows"]["bfloat16"]
    table = capsys.readouterr().out
    assert all(f"| {row} | {context} |" in table for row in (*decode.SETTINGS, decode.PEER) for context in (16, 32))
    assert cells[32]["bytes"] - cells[16]["bytes"] == 16 * KV_BYTES_PER_TOKEN


def test_speed_profiles_the_kernels_of_a_whole_step(small_card):
    figures = speed.run(speed.REHEARSAL)
    (decoding,), (prefill,) = figures["decode"], figures["prefill"]
    assert {"attention", "o_proj", "lm_head", "argmax"} <= set(decoding["by_kind"])
    assert {"attention", "o_proj", "lm_head", "argmax"} <= set(prefill["by_kind"])
    layer = 64 * (256 + 128 + 128 + 256) + 3 * 64 * 128 + 2 * 64  # Attention, the MLP and two norms.
    weights = 2 * (2 * layer + 64 + 128 * 64)
    positions = (17 + 2) + (18 + 2)  # Each prompt, and the two tokens that were fed back.
    assert decoding["bytes"] == weights + positions * KV_BYTES_PER_TOKEN


def test_formats_times_each_format_and_counts_its_bytes(small_card, capsys):
    figures = formats.run(formats.REHEARSAL)
    assert "error" not in figures
    assert figures["formats"]["Q4_K"]["bytes"] == 8 * 256 * 4.625 / 8
    assert list(figures["formats"]["Q4_K"]["seconds"]) == [1, 17]
    assert "| int4_desc_act |" in capsys.readouterr().out


def test_wgmma_times_both_products(small_card, capsys):
    assert list(wgmma.run(wgmma.REHEARSAL)["products"]) == ["70 x 136 x 64"]
    assert "| 70 x 136 x 64 |" in capsys.readouterr().out
    assert [launch.name for launch in small_card.kernels_run][-4:] == ["wgmma_matmul"] * 2 + ["matmul"] * 2


def test_formats_finds_a_wrong_product(small_card, monkeypatch):
    monkeypatch.setattr(linear, "is_reordered", lambda weight: False)
    assert formats.run(formats.REHEARSAL)["error"] == "far from float64: int4_desc_act"


@pytest.mark.parametrize("plan", [races.REHEARSAL, races.EXPERTS_REHEARSAL], ids=["dense", "experts"])
def test_races_finds_none_in_the_plugin(gpu, plan):
    figures = races.run(plan)
    assert figures["differing"] == {"overlap": 0, "overlap and graphs": 0, "overlap and fused graphs": 0}
    assert "error" not in figures


def test_races_finds_a_result_that_depends_on_overlap(gpu, monkeypatch):
    prepare = Session.prepare

    def with_stale_input(session, planned, window=None):
        if session._overlap and planned.function == "elementwise":
            x, function, _, *rest = planned.arguments
            planned = attrs.evolve(planned, arguments=(x, function, x, *rest))
        if session._overlap and planned.function == "matvec":  # Fused graphs have no element-wise kernel.
            projections, x, width, rows = planned.arguments
            planned = attrs.evolve(planned, arguments=(projections, x, ints(int.from_bytes(width, "little") - 8), rows))
        return prepare(session, planned, window)

    monkeypatch.setattr(Session, "prepare", with_stale_input)
    figures = races.run(races.REHEARSAL)
    assert figures["differing"] == {"overlap": 3, "overlap and graphs": 3, "overlap and fused graphs": 3}
    assert "changed the results" in figures["error"]


def test_races_finds_a_result_that_is_always_wrong(gpu, monkeypatch):
    def without_the_multiplication(kernel, site):
        return PLANNERS[kernels.Activation](kernel.activation, site)

    monkeypatch.setitem(PLANNERS, kernels.GatedActivation, without_the_multiplication)
    assert "far from the reference" in races.run(races.REHEARSAL)["error"]
