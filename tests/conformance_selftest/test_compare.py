"""`tokenplane compare`."""

import re
import threading
from contextlib import closing

import attrs
import numpy as np
import pytest
import safetensors.numpy

from tests.conformance_selftest.backends import broken_encoder, broken_paged, broken_passing, broken_traces, samplers
from tests.conformance_selftest.near_ties import FavoursTheRunnerUp, tie_experts
from tests.support import sound_backends as sound
from tests.support.sound_backends import Plain, held
from tests.support.stand_ins import limited
from tests.support.tiny_families import save_family
from tokenplane import hookimpl, kernels
from tokenplane_conformance.harness.claim import Claim
from tokenplane_conformance.harness.rig import Rig
from tokenplane_conformance.harness.tiny_encoder import TinyBert
from tokenplane_conformance.tools import comparison_progress
from tokenplane_conformance.tools.comparison import compare_with_reference

PROMPT = list(range(3, 24))


class WrongInOnePlace(Plain):
    def compute(self, kernel):
        super().compute(kernel)
        if kernel.label == "layers.1.v_proj":
            held(kernel.out)[2, 5] += 0.01


class DropsTheLastRowOfAWeight(Plain):
    @hookimpl
    def write(self, buffer, data, start):
        super().write(buffer, data[:-1] if buffer.spec.name.endswith("0.mlp.up_proj.weight") else data, start)


class ScattersEveryBlockAsBlock0(Plain):
    def compute(self, kernel):
        super().compute(kernel)
        if isinstance(kernel, kernels.Scatter):
            held(kernel.out)[:] = held(kernel.out).clip(max=0)


class ReadsEveryPageFromBlock0(Plain):
    @hookimpl
    def supports(self, kernel):
        return not isinstance(kernel, kernels.Scatter)  # So that the hook fills every table.

    @hookimpl
    def fill_page_table(self, request):
        table = request.table(0)
        return table if request.use.value == "prefill_write" else np.zeros_like(table)


@pytest.mark.parametrize(
    ("backend", "quantization"),
    [
        (sound.Plain, None),
        (sound.Tiled, None),
        (sound.Queued, "int8"),
        (samplers.Overlapping, None),
        (sound.Idle, None),
    ],
)
def test_a_sound_backend_does_not_diverge(tiny_folder, backend, quantization):
    assert compare_with_reference(tiny_folder, PROMPT, backend=backend, quantization=quantization).divergence is None


@pytest.mark.parametrize(
    ("backend", "named"),
    [
        (WrongInOnePlace, "layer 1, kernel Linear (layers.1.v_proj, within MultiLinear), in step 1"),
        (broken_paged.maps_heads_by_remainder, "layer 0, kernel PagedAttention (layers.0.attention), in step 1"),
        (DropsTheLastRowOfAWeight, "the weight model.layers.0.mlp.up_proj.weight"),
        (broken_traces.FreezesTheLengths, "suspect trace capture"),
        (ReadsEveryPageFromBlock0, "suspect page tables"),
        (ScattersEveryBlockAsBlock0, "_table), in step 1\nrule: Scatter gives"),
        (
            broken_passing.does_not_list_the_token_twice,
            "kernel LogProbabilities (logprobs), in step 1",
        ),
    ],
)
def test_the_first_divergence_is_named(tiny_folder, backend, named):
    assert named in compare_with_reference(tiny_folder, PROMPT, backend=backend).divergence


@pytest.mark.parametrize(
    ("family", "kind", "named"),
    [
        ("granitemoe", kernels.Experts, "kernel Experts (layers.1.experts)"),
        ("deepseek_v3", kernels.HeadLinear, "kernel HeadLinear (layers.1."),
        ("gemma2", kernels.PagedAttention, "kernel PagedAttention (layers.1.attention)"),
        ("gpt_oss", kernels.PagedAttention, "kernel PagedAttention (layers.1.attention)"),
    ],
)
def test_experts_per_head_products_softcap_and_sinks_are_checked(tmp_path, family, kind, named):
    class WrongInLayer1(Plain):
        def compute(self, kernel):
            is_target = isinstance(kernel, kind) and kernel.label.startswith("layers.1.")
            if is_target and kind is kernels.PagedAttention:
                kernel = attrs.evolve(kernel, softcap=None, sinks=None)
            super().compute(kernel)
            if is_target and kind is not kernels.PagedAttention:
                held(kernel.out)[2, 5] += 0.01

    folder = save_family(tmp_path, family)
    assert compare_with_reference(folder, PROMPT, backend=Plain).divergence is None
    assert f"layer 1, {named}" in compare_with_reference(folder, PROMPT, backend=WrongInLayer1).divergence


@pytest.fixture(scope="module")
def bert_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    with closing(Claim(Plain, {})) as claim:
        TinyBert(Rig(claim, [0]), "mean").save(folder)
    return folder


class NormGivesNanInLayer1(Plain):
    def compute(self, kernel):
        super().compute(kernel)
        if isinstance(kernel, kernels.LayerNorm) and kernel.label.startswith("layers.1."):
            held(kernel.out)[2, 5] = np.nan


class ReplaysWithNoAttention(Plain):
    @hookimpl
    def capture_trace(self, step):
        return [kernel for kernel in step.kernels if not isinstance(kernel, kernels.PackedAttention)]


def test_a_sound_backend_does_not_diverge_on_an_encoder(bert_folder):
    comparison = compare_with_reference(bert_folder, PROMPT, backend=sound.Tiled)
    assert comparison.divergence is None
    assert "traced     the embeddings differ from the reference's by at most" in str(comparison)


@pytest.mark.parametrize(
    ("backend", "named"),
    [
        (broken_encoder.attends_across_sequences, "layer 0, kernel PackedAttention"),
        (NormGivesNanInLayer1, "layer 1, kernel LayerNorm"),
        (ReplaysWithNoAttention, "suspect trace capture"),
    ],
)
def test_the_first_divergence_of_an_encoder_is_named(bert_folder, backend, named):
    assert named in compare_with_reference(bert_folder, PROMPT, backend=backend).divergence


def test_a_routers_near_tie_is_not_blamed_on_the_page_tables(tmp_path):
    folder = tie_experts(save_family(tmp_path, "mixtral"), PROMPT, position=9)
    comparison = compare_with_reference(folder, PROMPT, backend=FavoursTheRunnerUp)
    assert comparison.divergence is None
    assert "a near-tie in layers.0 chose other experts at position 9" in str(comparison)
    assert "suspect page tables" in compare_with_reference(folder, PROMPT, backend=ReadsEveryPageFromBlock0).divergence


def test_progress_goes_to_standard_error_as_plain_lines(tiny_folder, capsys):
    comparison = compare_with_reference(tiny_folder, PROMPT, backend=Plain)
    out, err = capsys.readouterr()
    kernels = re.search(r"kernels +(\d+) checked", str(comparison))[1]
    weights = len(safetensors.numpy.load_file(tiny_folder / "model.safetensors")) + 2  # And the rotary tables.
    assert out == ""
    assert re.sub(r", \d+ s", "", err).splitlines() == [
        "run 1 of 3, on the reference: running",
        "run 1 of 3, on the reference: done",
        "run 2 of 3, kernel by kernel: running; 0 weights checked",
        f"run 2 of 3, kernel by kernel: done; {weights} weights checked, step 3, {kernels} kernels checked",
        "run 3 of 3, from traces: running",
        "run 3 of 3, from traces: done",
    ]


def test_progress_goes_on_while_a_kernel_runs(tiny_folder, monkeypatch):
    told = threading.Event()

    def tell(line):
        if re.search(r"running.*step 2, \d+ kernels checked", line):
            told.set()

    class WaitsInTheSecondStep(Plain):
        def compute(self, kernel):
            if kernel.label == "embedding" and kernel.out.shape[0] == 1:
                assert told.wait(60)
            super().compute(kernel)

    monkeypatch.setattr(comparison_progress, "_LINE_SECONDS", 0.01)
    monkeypatch.setattr(comparison_progress, "_tell", tell)
    assert compare_with_reference(tiny_folder, PROMPT, backend=WaitsInTheSecondStep).divergence is None
    assert told.is_set()


def test_a_terminal_gets_a_live_line(tiny_folder, capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "200"}.items():
        monkeypatch.setenv(name, value)
    compare_with_reference(tiny_folder, PROMPT, backend=Plain)
    out, err = capsys.readouterr()
    assert out == ""
    erase_line = re.escape("\x1b[2K")
    assert re.search(f"kernel by kernel: running.*{erase_line}run 2 of 3, kernel by kernel: done", err, re.DOTALL)


def test_the_parts_of_a_split_embedding_count_as_one_step(tiny_folder, capsys):
    assert compare_with_reference(tiny_folder, PROMPT, backend=limited(40_000)).divergence is None
    assert "step 3," in capsys.readouterr().err


def test_the_command_exits_with_1_at_a_divergence(command, tiny_folder):
    done = command("compare", tiny_folder, "--backend", f"{__name__}:WrongInOnePlace", "--prompt", "w1 w2 w3")
    assert done.status == 1
    assert re.search(r"kernel Linear \(layers\.\d\.v_proj", done.output)
    assert re.search(r"worst element: \S+ \(float32\[4, 128\]\) at \[2, 5\]", done.output)


@pytest.mark.slow
def test_a_real_model_does_not_diverge_on_the_default_backend(command):
    done = command("compare", "HuggingFaceTB/SmolLM2-135M-Instruct", "--backend", "auto")
    assert (done.status, done.output.splitlines()[-1]) == (0, "No divergence.")
