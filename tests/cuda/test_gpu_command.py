"""The command for a GPU, rehearsed on the emulator with a toy model and the peer on the CPU."""

import json
import sys

import numpy as np
import pytest
import torch

from benchmarks.gpu import checks, decode
from benchmarks.gpu.__main__ import main
from benchmarks.gpu.model import LLAMA_1B, TOY, save_random_model
from benchmarks.gpu.torch_peer import TorchDecoder
from tests.cuda.emulator import plug_in
from tests.engine.tiny_models import oracle, oracle_logprobs
from tokenplane_cuda import peaks
from tokenplane_engine.models.config import read_config
from tokenplane_engine.models.llama import Llama


def test_the_peer_computes_what_transformers_does(tmp_path):
    save_random_model(tmp_path, TOY)
    peer, tokens, found = TorchDecoder(tmp_path, 6, "cpu", torch.float32), [5, 99, 17, 0, 64, 3], []
    for token in tokens:
        peer.token.fill_(token)
        found.append(peer.step()[0].log_softmax(0).numpy())
    np.testing.assert_allclose(found, oracle_logprobs(oracle(tmp_path), tokens), atol=1e-4)


def test_the_model_has_the_published_size_of_llama_3_2_1b(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_1B))
    shapes = Llama.tensor_shapes(read_config(tmp_path))
    assert sum(np.prod(shape) for name, shape in shapes.items() if name != "lm_head.weight") == 1_235_814_400


def test_a_rehearsal_reports_every_setting_and_answer(plug, tmp_path, monkeypatch):
    plug(multiprocessors=1, l2_bytes=1 << 14)
    monkeypatch.setattr(peaks, "_ROUNDS", 4)
    plan = decode.Plan(config=TOY, contexts=(16, 32), tokens=2, rounds=1, peer_device="cpu")
    assert main(["--only", "questions", "decode", "--out", str(tmp_path)], plan) == 0
    results, page = json.loads((tmp_path / "gpu.json").read_text()), (tmp_path / "gpu.md").read_text()
    assert "Ran on: emulator" in page
    assert [answer.split(":")[0] for answer in results["questions"].values()] == ["yes", "no", "no"]
    assert all(f"| {row} | {context} |" in page for row in (*decode.SETTINGS, decode.PEER) for context in (16, 32))
    cells = results["decode"]["rows"]["bfloat16"]
    assert cells["32"]["bytes"] - cells["16"]["bytes"] == 16 * 2 * 2 * 2 * 64 * 2  # Layers, K and V, heads, bfloat16.


@pytest.mark.parametrize("status", [0, 1])
def test_a_failed_check_is_logged_and_fails_the_command(gpu, tmp_path, monkeypatch, status):
    for command in ("_CONFORM", "_OWN_TESTS"):
        monkeypatch.setattr(checks, command, [sys.executable, "-c", f"print('its output'); exit({status})"])
    assert main(["--only", "conformance", "--out", str(tmp_path)]) == status
    assert ("FAILED, see own-tests.log" in (tmp_path / "gpu.md").read_text()) == bool(status)
    assert "its output" in (tmp_path / "own-tests.log").read_text()


def test_with_no_card_it_says_why(plug, capsys):
    plug_in(None)
    assert main([]) == 3
    assert "check nvidia-smi" in capsys.readouterr().err
