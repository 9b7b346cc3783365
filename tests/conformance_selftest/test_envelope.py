"""How the envelope follows what a device declares, what it reports, and how its search shrinks a failure."""

import json
import re
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import tokenplane as tp
from tests.support.conformance_runs import SMALL, failures, run_suite
from tests.support.paths import ROOT
from tests.support.sound_backends import Plain, Tiled, held
from tests.support.stand_ins import limited
from tokenplane import hookimpl, kernels
from tokenplane_conformance.envelope import ranges, trials
from tokenplane_conformance.harness import rig
from tokenplane_conformance.reporting.page import render_page
from tokenplane_conformance.reporting.terminal import summary
from tokenplane_conformance.running.conform import Exit, reopen

SEARCH = "envelope/test_search.py::test_random_shapes_of_a_kernel[Linear]"


def kernel_test(name):
    return f"envelope/test_kernels.py::test_across_each_edge[{name}]"


def reach(backend, name, **settings):
    report = run_suite(backend, kernel_test(name), **settings)
    (found,) = (each for each in report["envelope"]["dimensions"] if each["id"] == kernel_test(name))
    return found, report


@pytest.mark.parametrize(
    ("span", "past"),
    [(ranges.CONTEXT, 128 << 10), (ranges.VOCABULARY, 256 << 10), (ranges.DECODES, 512), (ranges.ROWS, 8192)],
)
def test_a_range_has_a_size_just_past_each_edge_up_to_real_models(span, past):
    sizes = span.sizes(tp.Capabilities())
    for edge in (1 << exponent for exponent in range(5, past.bit_length())):
        assert any(edge < size <= edge * 1.01 + 2 for size in sizes)


def test_offsets_pass_31_and_32_bits_in_little_memory():
    found, _ = reach("cpu", "KVWrite_decode-offset")
    assert found["target"] == 2**32
    # A host with less than the 8 GiB of one cache may refuse even to map it.
    assert found["proven"] == 2**32 or (found["status"], found["proven"] >= 2**30) == ("partial", True)


@pytest.mark.parametrize(
    ("name", "limit"),
    [
        ("Add-rows", 256),
        ("KVWrite_decode-sequences", 8),
        ("KVWrite_prefill-sequences", 3),
        ("KVWrite_prefill-chunk", 128),
        ("PagedAttention_decode-head_size", 128),
        ("KVWrite_decode-block_size", 64),
    ],
)
def test_a_dimension_ends_at_the_declared_limit(name, limit):
    found, _ = reach(Tiled, name)
    assert (found["status"], found["proven"], found["target"]) == ("passed", limit, limit)


def test_a_declared_limit_above_real_sizes_is_followed():
    found, _ = reach(type("Roomy", (Plain,), {"declared": {"max_rows": 200_000}}), "Argmax-rows")
    assert (found["status"], found["proven"]) == ("passed", 200_000)


def test_a_dimension_ends_at_the_largest_declared_buffer():
    found, _ = reach(limited(16 << 20, Plain), "Embedding-offset")
    assert (found["status"], found["proven"], found["target"]) == ("passed", 2**22, 2**22)  # Of 16-bit elements.


def test_what_a_device_is_too_small_for_is_shown_and_is_not_passed():
    found, report = reach(Plain, "KVWrite_decode-blocks", memory_bytes=8 << 20)
    assert (found["status"], found["proven"], found["target"]) == ("partial", 514, 2**20 + 2)  # 4 KiB a block, twice.
    assert (report["counts"]["passed"], report["counts"]["partial"], report["envelope"]["is_whole"]) == (0, 1, False)
    line = "KVWrite_decode blocks: proven to 514 of 1,048,578; 1,026 was not tried, as the device is too small"
    assert line in summary(report)
    assert "blocks <b>514</b> <small>of 1,048,578</small>" in render_page(report)


@contextmanager
def keeping_time_by(clock):
    with mock.patch.object(trials, "time", mock.Mock(monotonic=clock)), mock.patch.object(rig, "time", trials.time):
        yield


def test_one_size_that_takes_far_too_long_is_cut_short_and_is_no_failure():
    clock = mock.Mock(return_value=0)

    class MovesWholeTensors(Plain):
        @hookimpl
        def write(self, buffer, data, start):
            clock.return_value += buffer.spec.nbytes / 2**20
            super().write(buffer, data, start)

    test_id = "envelope/test_real_steps.py::test_several_dimensions_at_once[Add]"
    with keeping_time_by(clock):
        (test,) = (test for test in run_suite(MovesWholeTensors, test_id)["tests"] if test["id"] == test_id)
    assert (test["status"], "too slow" in test["message"]) == ("partial", True)
    assert clock() < 300  # Where the worker would be taken to hang.


def test_what_a_device_is_too_slow_for_is_shown_and_is_not_passed():
    clock = mock.Mock(return_value=0)

    class Slow(Plain):
        def compute(self, kernel):
            clock.return_value += kernel.out.shape[0] / 100
            super().compute(kernel)

    with keeping_time_by(clock):
        found, _ = reach(Slow, "Add-rows")
    # A launch and a replay of every size up to 1,024 take 57 s, and those of 1,025 would take 20 more.
    assert (found["status"], found["proven"]) == ("partial", 1024)
    assert "too slow: it would take over 60 s" in found["reason"]


def test_memory_that_is_not_lazy_after_all_does_not_fill_the_host():
    class Eager(Plain):
        @hookimpl
        def allocate(self, spec):
            storage = super().allocate(spec)
            storage.array[...] = 0
            return storage

    with mock.patch.object(tp, "host_memory_available", return_value=400 << 20):
        found, _ = reach(Eager, "KVWrite_decode-offset")
    assert found["status"] == "partial"
    assert "a third of the host's free memory" in found["reason"]
    assert found["proven"] <= 2**25  # Two caches of 64 MiB.


def test_sizes_that_are_declined_prove_nothing():
    class EvenAndNarrow(Plain):
        @hookimpl
        def supports(self, kernel):
            return kernel.out.shape[1] % 2 == 0 and kernel.out.shape[1] <= 1024

    found, report = reach(EvenAndNarrow, "Add-width")
    assert (found["status"], found["proven"]) == ("fell_back", 1024)
    assert {33, 1025, 2048, found["target"]} <= set(found["declined"])
    assert "envelope: 0 of " in summary(report)


def test_the_small_envelope_passes_nothing_and_meets_no_requirement(tmp_path, capsys):
    report = run_suite(Plain, "envelope", envelope=SMALL)
    assert report["counts"]["passed"] == report["counts"]["failed"] == 0
    assert "no dimension is proven at real sizes" in summary(report)
    (tmp_path / "report.json").write_text(json.dumps(report))
    assert reopen(tmp_path / "report.json", html_path=None, requirements=[]) == Exit.OK
    assert reopen(tmp_path / "report.json", html_path=None, requirements=["envelope"]) == Exit.REQUIREMENT_NOT_MET
    assert "the whole envelope is required" in capsys.readouterr().err


def test_a_failure_names_the_dimension_both_sizes_and_the_context():
    class Forgetful(Plain):
        def compute(self, kernel):
            positions = held(kernel.batch.positions)
            real, positions[:] = positions.copy(), positions.clip(max=255)
            super().compute(kernel)
            positions[:] = real

    found, report = reach(Forgetful, "PagedAttention_decode-context")
    (message,) = failures(report).values()
    assert "dimension: context of PagedAttention_decode is right at 130 and wrong at 258 (" in message
    assert re.search(r"context length: row 0 has \d+; row 1 has 258 \(decode table, blocks of 16\)", message)
    assert (found["status"], found["proven"]) == ("failed", 130)


class WrongWhenTallAndWide(Plain):
    """No single large dimension shows it."""

    def compute(self, kernel):
        super().compute(kernel)
        if kernel.x.shape[0] > 2 and kernel.x.shape[1] > 100:
            held(kernel.out)[2:] = np.nan


@pytest.mark.parametrize("seed", range(3))
def test_the_search_shrinks_a_failure_to_its_smallest_shape(seed):
    message = failures(run_suite(WrongWhenTallAndWide, SEARCH, seed=seed))[SEARCH]
    assert "smallest shape: Linear is wrong with rows=3, inputs=101, outputs=1," in message
    assert "out (float32[3, 1])" in message


def test_the_search_repeats_with_its_seed():
    first, again, other = (failures(run_suite(WrongWhenTallAndWide, SEARCH, seed=seed)) for seed in (0, 0, 1))
    assert first == again != other


def test_a_leak_in_attention_is_blamed_on_attention():
    class Leaking(Plain):
        def compute(self, kernel):
            self._used += 4096 * isinstance(kernel, kernels.PagedAttention)
            super().compute(kernel)

    found = failures(run_suite(Leaking, "traces/test_release.py", "allocation/test_memory.py"))
    assert "traces/test_release.py::test_releasing_gives_back_what_capturing_took" in found
    assert {message.splitlines()[0] for message in found.values()} == {
        "rule: a launch of PagedAttention keeps no memory"
    }


def test_a_step_past_a_declared_limit_is_judged_by_its_own_rule():
    class Raising(Plain):
        declared = {"max_rows": 8}  # noqa: RUF012

        def compute(self, kernel):
            raise IndexError("row 8")

    test_id = "kernels/test_padding.py::test_rows_past_the_declared_limit_are_refused_or_right"
    assert failures(run_suite(Raising, test_id))[test_id] == (
        "rule: a step past max_rows is declined, refused with UnsupportedError, or run rightly\n"
        "found: IndexError: row 8"
    )


@pytest.mark.slow
def test_a_device_with_small_buffers_and_no_memory_info_is_native():
    report = run_suite(limited(8 << 20, Plain))
    statuses = {test["id"].partition("::")[2]: test["status"] for test in report["tests"]}
    assert (failures(report), report["verdict"]) == ({}, "native")
    assert statuses["test_a_buffer_of_the_largest_declared_size_holds_data"] == "passed"
    assert statuses["test_replays_keep_no_memory"] == "unsupported"  # Core's own count could never show a leak.


def test_the_manual_states_the_end_of_every_range():
    manual = (ROOT / "docs/conformance.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\|[^|]+\|([^|]+)\|([^|]+)\|[^|]*\|$", manual, re.MULTILINE)
    for name, span in vars(ranges).items():
        if isinstance(span, ranges.Range):
            assert any(f"{span.largest:,}" in whole and f"{span.small:,}" in small for whole, small in rows), name
