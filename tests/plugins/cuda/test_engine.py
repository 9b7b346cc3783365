"""The engine on the emulated card."""

from collections import deque

import pytest

from tests.support.conformance_runs import all_cases, failures, run_suite, verdicts
from tests.support.tiny_models import SMOLLM
from tokenplane import open_device
from tokenplane_conformance.harness.tiny_model import TinyModel
from tokenplane_cuda import peaks
from tokenplane_cuda.planning import wgmma_product
from tokenplane_engine import LLM, SamplingParams
from tokenplane_engine.llm import Internals

LACKING = {"packed": "fallback", "tensor_parallel": "fallback"}
"""The verdicts of the feature sets that cuda does not have."""


def greedy(tokens):
    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)


@pytest.fixture
def folder(open_rig, tmp_path):
    rig = open_rig()
    TinyModel(rig, "llama").save(tmp_path)
    rig.claim.close()
    return tmp_path


def test_a_decode_step_is_submitted_before_the_last_one_is_waited_for(folder, gpu):
    with LLM(folder, backend="cuda", fallback=False, max_model_len=256, enable_prefix_caching=False) as llm:
        llm.generate([[1, 2, 3]], greedy(21))
        gpu.calls.clear()
        llm.generate([[1, 2, 3]], greedy(13))
        calls = [name for name in gpu.calls if not name.startswith("cuCtxP")]  # Push and pop.
    feed, keep = ["cuMemcpyAsync", "cuLaunchKernelEx"], ["cuMemcpyAsync", "cuEventRecord"]
    step = [*feed, "cuGraphLaunch", *keep, "cuEventSynchronize"]
    assert calls[-1 - 11 * len(step) :] == [*step * 11, "cuEventSynchronize"]
    assert not gpu.leaked


def test_overlapping_steps_changes_no_bit(folder, gpu):
    prompts = [[1, 2, 3], list(range(14)), [4]]
    params = [
        SamplingParams(temperature=1, top_p=0.9, seed=1, max_tokens=6, ignore_eos=True, logprobs=2),
        SamplingParams(temperature=0, max_tokens=6, ignore_eos=True, frequency_penalty=1, logit_bias={5: 2}),
        greedy(6),
    ]
    results = []
    for wanted in (True, False):
        with LLM(folder, backend="cuda", backend_options={"overlap_steps": wanted}, max_model_len=64) as llm:
            gpu.calls.clear()
            results.append(llm.generate(prompts, params))
            assert ("cuEventRecord" in gpu.calls, llm.stats().fallbacks) == (wanted, 0)
    assert results[0] == results[1]


@pytest.mark.parametrize(("gibibytes", "sequences", "rows"), [(80, 512, 8192), (40, 256, 4096), (8, 32, 2048)])
def test_the_default_step_follows_the_cards_memory(folder, gpu, gibibytes, sequences, rows):
    with LLM(folder, backend="cuda", backend_options={"memory_bytes": gibibytes << 30}, max_model_len=64) as llm:
        assert (llm.max_num_seqs, Internals.of(llm).engine.runner.limits.max_rows) == (sequences, rows)


@pytest.mark.parametrize(
    ("policy", "covered"),
    [("none", set()), ("kv", {"matvec", "attend_decode"}), ("activations", {"copy_rows", "rms_norm", "matvec"})],
)
def test_the_engines_l2_policy_reaches_the_nodes_of_its_graph(folder, gpu, policy, covered):
    with LLM(folder, backend="cuda", l2_policy=policy, max_model_len=64) as llm:
        llm.generate([[1, 2, 3]], greedy(2))
        assert llm.stats().trace_replays == 2
    launches = list(gpu.kernels_run)
    step = launches[max(index for index, launch in enumerate(launches) if launch.name == "copy_rows") :]
    assert {launch.name for launch in step if launch.window} == covered
    assert (gpu.set_aside, gpu.persisting_lines) == (0, False)


@pytest.mark.parametrize(
    ("capability", "wanted", "overlaps"), [(90, True, True), (90, False, False), (80, True, False)]
)
def test_kernels_overlap_only_where_the_card_can_and_the_user_wants(folder, plug, capability, wanted, overlaps):
    gpu = plug(capability=capability)
    with LLM(folder, backend="cuda", backend_options={"overlap_kernels": wanted}, max_model_len=64) as llm:
        llm.generate([[1]], greedy(1))
    assert {launch.overlaps for launch in gpu.kernels_run} == {overlaps}


def test_the_essential_kernels_are_native(gpu):
    essential = [case for case in all_cases() if case.essential and case.family != "models"]
    report = run_suite("cuda", *(case.id for case in essential if case.feature not in LACKING))
    assert {test["status"] for test in report["tests"]} == {"passed", "not_run"}
    assert report["ran_on"] == "emulator"


@pytest.mark.slow
@pytest.mark.parametrize(("capability", "options"), [(80, {}), (90, {"dtype": "float16", "overlap_kernels": False})])
def test_the_whole_suite_on_ampere_and_in_float16(plug, capability, options):
    plug(capability=capability, shared_bytes=99 << 10)  # The least that any card has.
    report = run_suite("cuda", **options)
    assert failures(report) == {}
    assert {name: found for name, found in verdicts(report).items() if found != "native"} == LACKING


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_whole_suite_with_wgmma_wherever_it_can_be_used(plug, monkeypatch):
    monkeypatch.setattr(wgmma_product, "_LEAST_ROWS", 17)
    gpu = plug(multiprocessors=1, kernels_run=deque())
    report = run_suite("cuda")
    assert failures(report) == {}
    assert {name: found for name, found in verdicts(report).items() if found != "native"} == LACKING
    assert {launch.name for launch in gpu.kernels_run} >= {"wgmma_matmul", "attend_wgmma"}


@pytest.mark.slow
def test_smollm2_gives_the_cpu_backends_first_tokens_through_a_graph(card):
    card()
    tokens = {}
    for backend in ("cpu", "cuda"):
        with LLM(SMOLLM, backend=backend, fallback=False, max_model_len=256) as llm:
            (result,) = llm.chat([{"role": "user", "content": "What is the capital of France?"}], greedy(8))
            tokens[backend] = result.outputs[0].token_ids
            assert llm.stats().trace_replays == {"cpu": 7, "cuda": 8}[backend]  # cuda traces the prefill too.
    assert tokens["cuda"] == tokens["cpu"]
    assert "Paris" in result.outputs[0].text


@pytest.mark.parametrize(("capability", "loop"), [(80, "multiply_in_registers"), (90, "multiply_in_warpgroups")])
def test_peaks_are_measured_with_nothing_left_allocated(plug, monkeypatch, capability, loop):
    gpu = plug(capability=capability, multiprocessors=1, l2_bytes=1 << 14)
    monkeypatch.setattr(peaks, "_ROUNDS", 4)
    with open_device("cuda") as device:
        before, measured = device.memory_info(), device.measure_peaks()
        assert device.memory_info() == before
    assert measured.read_bytes_per_second > 0 < measured.flops
    assert {launch.name for launch in list(gpu.kernels_run)[-10:]} == {"read_memory", loop}
