"""The suite and the author's tools on devices of several chips."""

import json
import shlex

import pytest
import typer

from tests.conformance_selftest.backends import broken_own_formats, broken_sharding
from tests.support import sound_backends as sound
from tests.support.conformance_runs import SMALL, failures, run_suite, verdicts
from tests.support.sound_meshes import BlockFloats, Chips, TiledChips
from tests.support.tiny_gguf import save_gguf
from tokenplane import Purpose, TokenplaneError, hookimpl
from tokenplane_conformance import commands
from tokenplane_conformance.oracle import own_formats
from tokenplane_conformance.reporting.page import render_page
from tokenplane_conformance.reporting.stored import read_report
from tokenplane_conformance.reporting.terminal import summary
from tokenplane_conformance.running.execution import Executor
from tokenplane_conformance.running.messages import Target
from tokenplane_conformance.tools.comparison import compare_with_reference
from tokenplane_conformance.tools.layer_comparison import compare_with_transformers
from tokenplane_engine import LLM, SamplingParams

BROKEN = "tests.conformance_selftest.backends.broken_sharding"
ADD = "kernels/test_elementwise.py::test_binary[add-3-7]"
PRODUCTS = "sharding/test_products.py::test_the_shapes_of_a_real_model"
KERNELS = [f"sharding/test_{name}.py" for name in ("products", "rows", "attention", "experts", "traces")]
PROMPT = list(range(3, 24))


def logging_claims(base):
    """A backend that notes each time that it opens or closes, with its chips."""

    class Logging(base):
        log = []  # noqa: RUF012

        def __init__(self, index, options):
            super().__init__(index, options)
            self.log.append(f"open {options.tensor_parallel_size}")

        @hookimpl
        def close_device(self):
            self.log.append("close")

    return Logging


# Which device a test gets


def test_a_plain_run_opens_two_chips_once_and_never_beside_one():
    backend = logging_claims(Chips)
    report = run_suite(backend, ADD, PRODUCTS, "traces/test_quantized_weights.py")
    assert backend.log == ["open 1", "close", "open 2", "close", "open 1", "close"]
    assert (failures(report), report["tensor_parallel_size"]) == ({}, 1)
    assert "chips      1, and 2 for tensor_parallel" in summary(report)


@pytest.mark.parametrize(
    ("backend", "settings", "reason"),
    [
        ("cpu", {}, "it has no option tensor_parallel_size"),
        (sound.Plain, {}, "it does not open 2 chips: this machine has one chip"),
        ("reference", {"chips": 1}, "the run was limited to one chip"),
        ("reference", {"tensor_parallel_size": 1}, "the run was limited to one chip"),
    ],
)
def test_one_chip_is_reported_as_lacking_the_feature_set(backend, settings, reason):
    report = run_suite(backend, "sharding", "traces/test_release.py", **settings)
    assert {test["message"] for test in report["tests"] if test["feature"] == "tensor_parallel"} == {reason}
    assert (failures(report), verdicts(report)["tensor_parallel"]) == ({}, "fallback")
    assert report["families"]["traces"]["counts"]["passed"]
    assert f"tensor_parallel was not tested, since {reason}" in summary(report)


def test_an_error_in_opening_two_chips_fails_only_the_tests_that_need_them():
    class HasNoFabric(Chips):
        def __init__(self, index, options):
            assert options.tensor_parallel_size == 1, "the links are down"
            super().__init__(index, options)

    report = run_suite(HasNoFabric, PRODUCTS, "traces/test_quantized_weights.py")
    assert {test_id.partition("[")[0] for test_id in failures(report)} == {PRODUCTS}
    assert all("the links are down" in message for message in failures(report).values())


# The command


def test_the_size_is_in_the_report_and_in_the_command_that_repeats_a_failure(conform, tmp_path):
    done = conform(f"{BROKEN}:NeverReduces", ADD, PRODUCTS, "--tensor-parallel-size", 3)
    assert (done.status, done.report["tensor_parallel_size"]) == (1, 3)
    assert "chips      3, as one device" in done.output
    assert "Chips: 3, as one device" in render_page(read_report(tmp_path / "report.json"))
    failed = next(test for test in done.report["tests"] if test["status"] == "failed")
    assert shlex.split(failed["reproduce"])[-3:] == ["--tensor-parallel-size", "3", failed["id"]]


def test_more_chips_than_there_are_is_no_device():
    opening = Executor(Target(backend="tests.support.sound_backends:Plain", tensor_parallel_size=2)).open()
    assert (opening.state, opening.reason) == ("unavailable", "this machine has one chip")


def test_a_report_from_before_the_size_was_recorded_had_one_chip(tmp_path):
    report = run_suite("reference", ADD)
    del report["tensor_parallel_size"]
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert read_report(tmp_path / "report.json")["tensor_parallel_size"] == 1


# Sound backends


def test_a_ring_that_sends_bfloat16_is_within_the_tolerances():
    report = run_suite(TiledChips, "allocation/test_own_formats.py", *KERNELS)
    assert failures(report) == {}
    assert report["families"]["allocation"]["counts"]["unsupported"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "chips"), [("reference", 3), (TiledChips, 2)])
def test_the_whole_suite_on_several_chips(backend, chips):
    report = run_suite(backend, chips=chips)
    assert failures(report) == {}
    assert verdicts(report)["dense"] == verdicts(report)["tensor_parallel"] == "native"


@pytest.mark.slow
def test_a_ring_of_eight_is_within_the_tolerances():
    assert failures(run_suite(TiledChips, *KERNELS, "sharding/test_models.py::test_llama", chips=8)) == {}


@pytest.mark.parametrize(
    ("selector", "sharded"),
    [
        ("models/test_schedules.py::test_a_prompt_of_whole_pages_gives_the_same_twice", ("o_proj", "down_proj")),
        pytest.param("models/test_schedules.py::test_mixtral", ("o_proj", "experts"), marks=pytest.mark.slow),
        pytest.param("models/test_schedules.py::test_hybrids", ("o_proj", "down_proj"), marks=pytest.mark.slow),
        pytest.param("envelope/test_models.py", ("o_proj", "down_proj"), marks=pytest.mark.slow),
    ],
)
def test_the_tiny_models_are_sharded_over_three_chips(selector, sharded):
    specs = []

    class Watched(Chips):
        @hookimpl
        def buffer_allocated(self, buffer):
            specs.append(buffer.spec)

    assert failures(run_suite(Watched, selector, chips=3, envelope=SMALL)) == {}
    assert {spec.shard_axis for spec in specs if spec.purpose is Purpose.PAGED_KV} == {1}
    for name in sharded:
        axes = {spec.shard_axis for spec in specs if spec.purpose is Purpose.WEIGHT and name in spec.name}
        assert axes in ({0}, {1}), name


# The tools


@pytest.mark.slow
def test_compare_passes_sound_chips(command, tiny_folder):
    backend = ["--backend", "tests.support.sound_meshes:TiledChips", "--tensor-parallel-size", 2]
    done = command("compare", tiny_folder, *backend, "--prompt", "w1 w2 w3")
    assert (done.status, done.output.splitlines()[-1]) == (0, "No divergence.")
    assert "run on mock with 2 chips" in done.output


def test_compare_names_the_first_kernel_that_needs_a_reduction(tiny_folder, capsys):
    with pytest.raises(typer.Exit):
        commands.compare(str(tiny_folder), f"{BROKEN}:NeverReduces", tensor_parallel_size=2, prompt="w1 w2 w3")
    assert "First divergence: layer 0, kernel Linear (layers.0.o_proj)" in capsys.readouterr().out


@pytest.mark.slow
def test_compare_against_transformers_taps_sharded_layers(tiny_folder):
    comparison = compare_with_transformers(tiny_folder, PROMPT, backend="reference", tensor_parallel_size=2)
    assert comparison.divergence is None
    assert "with 2 chips" in comparison.lines[0]


def test_compare_allows_what_an_own_format_loses_and_no_more(tmp_path):
    lacking = {"weight_formats": (), "weight_features": ()}

    def divergence(base):
        backend = type("Lacking", (base,), {"declared": base.declared | lacking})
        return compare_with_reference(path, PROMPT, backend=backend).divergence

    path = save_gguf(tmp_path / "model.gguf", tmp_path / "twin")
    assert divergence(BlockFloats) is None
    assert own_formats.RULE in divergence(broken_own_formats.KeepsTwoBitsFewerThanItDeclares)


def generate(folder, backend, *extensions):
    with LLM(folder, backend=backend, tensor_parallel_size=2, extensions=extensions, max_model_len=64) as llm:
        (result,) = llm.generate([PROMPT], SamplingParams(temperature=0, max_tokens=3, ignore_eos=True))
    return result.outputs[0].token_ids


def test_the_check_and_the_profile_change_no_token(tiny_folder, capsys):
    assert generate(tiny_folder, "reference", "check", "profile") == generate(tiny_folder, "reference")
    table = capsys.readouterr().err
    assert "run on hardware with 2 chips" in table
    assert ["Linear", "down_proj", "6"] in [line.split()[:3] for line in table.splitlines()]


def test_the_check_sees_a_value_that_is_not_finite_on_the_last_chip(tiny_folder):
    class SpoilsTheLastShard(Chips):
        @hookimpl
        def launch(self, kernel):
            super().launch(kernel)
            if kernel.label == "layers.1.v_proj":
                broken_sharding.arrays(kernel.out)[-1][2, 5] = float("nan")

    with pytest.raises(TokenplaneError, match=r"layers\.1\.v_proj.* gave nan at \[2, 69\]"):
        generate(tiny_folder, SpoilsTheLastShard, "check")
