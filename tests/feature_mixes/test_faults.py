"""A failure at any hook, at any time, leaks nothing, hangs nothing, and gives no request a wrong answer."""

import collections
import contextlib
import threading

import pytest

import tokenplane as tp
from tests.support import tiny_drafters as toy
from tests.support.overlapping import Overlapping
from tests.support.sound_backends import Queued
from tests.support.tiny_adapters import save_adapter
from tests.support.tiny_models import greedy, save_model
from tokenplane import hookimpl, hookspecs
from tokenplane_cpu import CpuBackend
from tokenplane_engine import LLM, build

HOOKS = [name for name, spec in vars(hookspecs).items() if hasattr(spec, "tokenplane_spec")]
PROMPTS = [toy.sentences(1, length, seed)[0].tolist() for seed, length in ((0, 14), (0, 18), (1, 5), (2, 9))]
PARAMS = [greedy(7), greedy(5, beam_width=2), greedy(6, n=2, temperature=1.0, seed=1), greedy(8)]
OVERLAPPED_PARAMS = [
    greedy(7, logprobs=2),
    greedy(9, repetition_penalty=1.5, logit_bias={toy.FIRST: 1}),
    greedy(6, n=2, temperature=1.0, seed=1),
    greedy(8, grammar="start: /[b-k]{3,30}/", ignore_eos=False),
]
LOADING_HOOKS = ["quantize_matrix", "packed_layout", "adopt_packed"]
STEP_HOOKS = ["allocate", "write", "read", "copy", "launch", "capture_trace", "replay_trace", "fill_page_table"]


class Troubled(Queued):
    """Asynchronous, with a kernel that falls back, so that every hook has work."""

    @hookimpl
    def supports(self, kernel):
        return not isinstance(kernel, tp.kernels.Gather) and super().supports(kernel)


class Saboteur:
    """Counts the calls of each hook, and raises `error` in place of call number `at` of one."""

    contract_version = 2

    def __init__(self, hook=None, at=0, error=None):
        self.calls, self.struck = collections.Counter(), False
        self._target, self.error = (hook, at), error

    def strike(self, hook):
        self.calls[hook] += 1
        if (hook, self.calls[hook]) == self._target:
            self.struck = True
            raise self.error("sabotage")


for _hook in HOOKS:
    setattr(Saboteur, _hook, hookimpl((lambda hook: lambda self: self.strike(hook))(_hook)))


class Ledger:
    """What the backend has given and not been asked to take back."""

    contract_version = 2

    def __init__(self):
        self.held = collections.Counter()


def _track(kind, gives, takes):
    def given(self):
        result = yield
        self.held[kind] += 1
        return result

    def taken(self):
        self.held[kind] -= 1
        return (yield)

    setattr(Ledger, gives, hookimpl(wrapper=True)(given))
    setattr(Ledger, takes, hookimpl(wrapper=True)(taken))


_track("buffers", "allocate", "free")
_track("traces", "capture_trace", "release_trace")
_track("policies", "apply_l2_policy", "restore_l2_policy")


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    new = tmp_path_factory.mktemp
    model = save_model(new("model"), num_hidden_layers=1, **toy.SHAPE)
    adapters = [save_adapter(model, new("adapter"), seed, r=2) for seed in range(2)]
    return model, [adapters[0], None, adapters[1], adapters[0]]


def live(scene, saboteur, *, overlapped=False):
    """An engine's whole life. Returns the outcomes of two rounds of requests, or None if it did not open."""
    (model, adapters), ledger, threads = scene, Ledger(), set(threading.enumerate())
    settings = {"block_size": 4, "num_blocks": 12, "max_num_seqs": 3, "max_num_batched_tokens": 16, "l2_policy": "kv"}
    settings |= {"max_lora_rank": 2, "lora_cache": tp.LoraCacheConfig(total_num_pages=1), "trace": "decode_only"}
    if overlapped:
        settings |= {"backend": Overlapping, "threads": 1}
    else:
        settings["backend"] = Troubled
        settings["speculative"] = {"method": "draft", "model": model, "num_speculative_tokens": 2, "adaptive": False}
    params = OVERLAPPED_PARAMS if overlapped else PARAMS
    rounds = None
    with contextlib.ExitStack() as stack:
        try:
            llm = stack.enter_context(LLM(model, extensions=[saboteur, ledger], **settings))
        except (RuntimeError, tp.TokenplaneError) as error:
            assert "sabotage" in str(error)  # noqa: PT017
        else:
            rounds = [serve(llm, params, adapters), serve(llm, params, adapters)]
    lost = saboteur.struck and saboteur.error is tp.DeviceLostError
    assert lost or set(ledger.held.values()) <= {0}, ledger.held
    assert saboteur.calls["close_device"] == 1
    assert set(threading.enumerate()) <= threads
    return rounds


def serve(llm, params, adapters):
    for probe in (llm.device.measure_peaks, llm.device.l2_state, llm.device.wait):
        with contextlib.suppress(RuntimeError, tp.TokenplaneError):
            probe()
    try:
        outcomes = llm.generate(PROMPTS, params, lora=adapters, return_errors=True)
    except tp.DeviceLostError as error:
        outcomes = [error] * len(PROMPTS)
    stats = llm.stats()
    if not llm.failure:
        assert (stats.running, stats.waiting, stats.free_blocks, stats.free_adapter_pages) == (0, 0, 12, 1)
    return [o if isinstance(o, tp.TokenplaneError) else [own.token_ids for own in o.outputs] for o in outcomes]


@pytest.fixture(scope="module")
def sound(scene):
    return without_faults(scene)


@pytest.fixture(scope="module")
def sound_overlapped(scene):
    return without_faults(scene, overlapped=True)


def without_faults(scene, **options):
    """The answers with no fault, and how often each hook was called."""
    first, second = live(scene, saboteur := Saboteur(), **options)
    assert first == second
    assert not any(isinstance(outcome, Exception) for outcome in first)
    return first, saboteur.calls


@pytest.mark.parametrize("times", [2, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.parametrize("error", [RuntimeError, tp.OutOfMemoryError, tp.DeviceLostError])
@pytest.mark.parametrize("hook", [hook for hook in HOOKS if hook not in (*LOADING_HOOKS, "read_packed")])
def test_a_failure_at_a_hook(scene, sound, hook, error, times):
    strike_each(scene, sound, hook, error, times)


@pytest.mark.parametrize("times", [6, pytest.param(80, marks=pytest.mark.slow)])
@pytest.mark.parametrize("error", [RuntimeError, tp.DeviceLostError])
@pytest.mark.parametrize("hook", STEP_HOOKS)
def test_a_failure_while_steps_overlap(scene, sound_overlapped, hook, error, times):
    strike_each(scene, sound_overlapped, hook, error, times, overlapped=True)


@pytest.mark.parametrize("at", [1, 5])
@pytest.mark.parametrize("error", [RuntimeError, tp.OutOfMemoryError])
@pytest.mark.parametrize("hook", LOADING_HOOKS)
def test_a_failure_while_weights_are_rounded_or_adopted(scene, tmp_path, hook, error, at):
    model, _ = scene
    if hook != "quantize_matrix":
        build(model, model := tmp_path / "engine", quantization="int4", backend="cpu")
    saboteur, ledger, threads = Saboteur(hook, at, error), Ledger(), set(threading.enumerate())
    with pytest.raises(error, match="sabotage"):
        LLM(model, backend="cpu", quantization="int4", extensions=[saboteur, ledger])
    assert set(ledger.held.values()) <= {0}
    assert saboteur.calls["close_device"] == 1
    assert set(threading.enumerate()) <= threads


def test_a_failure_to_read_packed_weights_still_builds_an_engine(scene, tmp_path, caplog):
    class Failing(CpuBackend):
        @hookimpl
        def read_packed(self):
            raise tp.OutOfMemoryError("sabotage")

    model, _ = scene
    build(model, engine := tmp_path / "engine", backend=Failing)
    assert "no packed weights, so it starts more slowly: sabotage" in caplog.text
    assert not list(engine.glob("packed*"))
    with LLM(engine, backend="cpu") as built, LLM(model, backend="cpu") as source:
        assert built.generate(PROMPTS, greedy(3)) == source.generate(PROMPTS, greedy(3))


def strike_each(scene, sound, hook, error, times, **options):
    """Fail at `times` calls of a hook, spread over an engine's life, one at a time."""
    expected, calls = sound
    struck = 0
    for at in sorted({1 + index * calls[hook] // times for index in range(times)}):
        rounds = live(scene, saboteur := Saboteur(hook, at, error), **options)
        struck += saboteur.struck
        for outcomes in rounds or ():
            for outcome, answer in zip(outcomes, expected, strict=True):
                assert "sabotage" in str(outcome) if isinstance(outcome, Exception) else outcome == answer, at
        if rounds and error is not tp.DeviceLostError:
            assert expected in rounds, f"a fault at call {at} spoilt both rounds"
    assert struck
