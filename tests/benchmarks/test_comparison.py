"""The engines' turns, their trials and their saved results. Nothing here depends on how long a run takes."""

from contextlib import contextmanager

import pytest

from benchmarks.models import Model
from benchmarks.results import Results
from benchmarks.speed.comparison import Comparison
from benchmarks.speed.own_engines import Current
from benchmarks.speed.process import started
from benchmarks.speed.trials import Trials


class FakeEngine:
    """Its rate is its setting's "speed". It writes down when it starts and stops."""

    kind = "peer"

    def __init__(self, name, log, speeds=(1,), weights=None, fails=False):
        self.name, self.log, self.speeds, self.weights, self.fails = name, log, speeds, weights, fails

    def weights_for(self, model, weights):
        return self.weights or weights

    def settings(self, weights, workload):
        return [{"speed": speed} for speed in self.speeds]

    @contextmanager
    def start(self, model, weights, least_seconds):
        if self.fails:
            raise ChildProcessError("no memory")
        self.log.append(f"+{self.name}")
        yield lambda jobs: [{"rate": setting["speed"]} for _, setting in jobs]
        self.log.append(f"-{self.name}")


@pytest.fixture
def model(tmp_path):
    return Model("135M", tmp_path, tmp_path)


@pytest.fixture
def compare(model):
    def make(*engines, rounds=1, processor="A processor", save=lambda: None, **options):
        trials = Trials(model.cache / "trials.json", processor, lambda: model)
        return Comparison(engines=engines, trials=trials, rounds=rounds, save=save, **options)

    return make


def rates(cell):
    return {name: [sample["rate"] for sample in entry["samples"]] for name, entry in cell.items()}


def test_engines_take_turns_one_at_a_time_and_each_turn_is_saved(compare, model):
    log = []
    comparison = compare(FakeEngine("a", log), FakeEngine("b", log), rounds=2, save=lambda: log.append("save"))
    comparison.run(model, ["int8"], ["decode", "prefill"], {})
    assert " ".join(log) == "+a -a save +b -b save +b -b save +a -a save"


def test_a_long_context_is_kept_for_all_rounds(compare, model):
    log, cells = [], {}
    compare(FakeEngine("a", log), FakeEngine("b", log), rounds=3).run_together(model, "int8", "long", cells)
    assert log == ["+a", "+b", "-b", "-a"]
    assert rates(cells["int8"]["long"]) == {"a": [1, 1, 1], "b": [1, 1, 1]}


def test_one_timing_serves_both_rows_in_which_an_engine_runs_the_same_weights(compare, model):
    log, cells = [], {}
    compare(FakeEngine("a", log, weights="int4"), rounds=2).run(model, ["int4", "Q4_K_M"], ["decode"], cells)
    assert log.count("+a") == 2
    assert rates(cells["int4"]["decode"]) == rates(cells["Q4_K_M"]["decode"]) == {"a": [1, 1]}


def test_the_first_of_the_best_settings_is_timed_and_each_processor_has_one_trial(compare, model):
    for processor, starts in [("one", 2), ("one", 1), ("another", 2)]:
        log, cells = [], {}
        compare(FakeEngine("a", log, speeds=(2, 7, 7.1, 3)), processor=processor).run(
            model, ["int8"], ["decode"], cells
        )
        assert rates(cells["int8"]["decode"]) == {"a": [7]}
        assert log.count("+a") == starts


@pytest.mark.parametrize(("resume", "expected"), [(False, {"a": [5, 5]}), (True, {"a": [1, 5], "b": [1]})])
def test_a_later_run_replaces_only_its_own_cells_unless_it_resumes(compare, model, tmp_path, resume, expected):
    first = Results(tmp_path / "bench.json")
    comparison = compare(FakeEngine("a", []), FakeEngine("b", []), save=first.save)
    comparison.run(model, ["int8"], ["decode", "prefill"], first.of("A processor", "speed"))

    cells = Results(tmp_path / "bench.json").of("A processor", "speed")
    compare(FakeEngine("a", [], speeds=(5,)), rounds=2, resume=resume).run(model, ["int8"], ["decode"], cells)
    assert rates(cells["int8"]["decode"]) == expected
    assert rates(cells["int8"]["prefill"]) == {"a": [1], "b": [1]}


def test_an_engine_that_fails_is_reported_and_the_others_go_on(compare, model):
    comparison, cells = compare(FakeEngine("a", [], fails=True), FakeEngine("b", [])), {}
    comparison.run(model, ["int8"], ["decode"], cells)
    assert comparison.failures == ["135M int8, round 1, a failed: no memory"]
    assert rates(cells["int8"]["decode"]) == {"b": [1]}


def test_a_worker_that_dies_is_an_error_each_time_that_it_is_called():
    with started("benchmarks.speed") as call:  # A package, which cannot be run.
        for _ in range(2):
            with pytest.raises(ChildProcessError, match="`load`"):
                call("load")


def test_tokenplane_is_timed_in_a_process_of_its_own_beside_the_limits(compare, tiny, tmp_path):
    comparison, cells = compare(Current(1, gguf=None), least_seconds=0), {}
    comparison.run(Model("135M", tiny, tmp_path), ["16-bit"], ["decode", "batch"], cells)
    assert comparison.failures == []
    ((decode,), (batch,)) = (cell["Tokenplane"]["samples"] for cell in cells["16-bit"].values())
    # The float32 weights of two layers, the head and five norms, and 256 bytes for each of 16.5 positions.
    step_bytes = 4 * (2 * (2 * 96 * 96 + 2 * 32 * 96 + 3 * 160 * 96) + 258 * 96 + 5 * 96) + 16.5 * 256
    assert decode["share"] == pytest.approx(decode["rate"] * step_bytes / decode["limit"])
    assert batch["limit"] != decode["limit"]
