"""What the conformance suite cannot know about adapters here: lanes, the pool, programs and real sizes."""

import json
import types

import attrs
import numpy as np
import pytest
from safetensors.numpy import save_file

import tokenplane as tp
from tests.plugins.ttnn.programs import device_programs
from tests.plugins.ttnn.test_device import indices, put
from tests.plugins.ttnn.test_engine import PROMPTS, greedy, mean_error
from tests.plugins.ttnn.test_sizes import empty
from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.tiny_model import VOCABULARY
from tokenplane_ttnn import sdk

WIDTH, ADAPTERS = 64, 10


def scaling(device, choices):
    """Adapter n has rank 1 and lies in slot n. It adds n + 1 to each column of a row of ones."""
    a, b = np.full((ADAPTERS, WIDTH), 1 / WIDTH), np.tile(np.arange(1, ADAPTERS + 1)[:, None], WIDTH)
    pages = kernels.LoraPages(
        blocks=tuple(put(device, block, Purpose.LORA_PAGES) for block in np.split(np.hstack([a, b]), [7])),
        slots=indices(device, np.arange(ADAPTERS)[:, None], range(ADAPTERS)),
        ranks=indices(device, np.ones((ADAPTERS, 1), int), range(3)),
        scales=device.allocate(tp.BufferSpec(shape=(ADAPTERS, 1), purpose=Purpose.INPUT)),
    )
    device.write(pages.scales, np.ones((ADAPTERS, 1)))
    return kernels.Lora(
        x=put(device, np.ones((len(choices), WIDTH))),
        base=put(device, np.zeros((len(choices), WIDTH))),
        out=empty(device, len(choices), WIDTH),
        choices=indices(device, choices, range(-1, ADAPTERS)),
        pages=pages,
        module=0,
    )


def added(device, kernel):
    """What each row got, which is the same in all its columns."""
    out = device.read(kernel.out).astype(float)
    np.testing.assert_array_equal(out, np.tile(out[:, :1], out.shape[1]))
    return out[:, 0]


@pytest.mark.parametrize("column", [0, WIDTH], ids=["A", "B"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_spoil_only_their_own_rows(device, column, value):
    kernel = scaling(device, [0, 8, -1, 9, 8])
    device.launch(kernel)
    block = kernel.pages.blocks[1]
    sound = device.read(block, start=1, stop=2).astype(float)
    with device.capture([kernel]) as trace:
        device.write(block, np.where(np.arange(2 * WIDTH) == column, value, sound), start=1)
        device.replay(trace)
        np.testing.assert_array_equal(added(device, kernel), [1, np.nan, 0, 10, np.nan])
        device.write(block, sound, start=1)
        device.replay(trace)
        np.testing.assert_array_equal(added(device, kernel), [1, 9, 0, 10, 9])


def test_a_prefill_trace_serves_any_four_adapters_and_is_captured_again_for_more(ttnn, device):
    kernel, rng = scaling(device, [-1] * 64), np.random.default_rng(0)
    device.launch(kernel)
    with device.capture([kernel]) as trace:
        for count, captures in ((4, 1), (2, 1), (4, 1), (4, 1), (ADAPTERS, 2), (7, 2)):
            choices = np.resize([-1, *rng.permutation(ADAPTERS)[:count]], 64)
            device.write(kernel.choices, choices)
            device.replay(trace)
            np.testing.assert_array_equal(added(device, kernel), choices + 1)
            assert ttnn.calls["begin_trace_capture"] == captures


def test_rows_that_change_between_adapters_that_have_lanes_cost_one_transfer(ttnn, device):
    kernel = scaling(device, [3, 5, 7, -1])
    device.launch(kernel)
    with device.capture([kernel]) as trace:
        for choices in ([5, 5, -1, -1], [7, 3, 3, 5]):
            ttnn.calls.clear()
            device.write(kernel.choices, choices)
            device.replay(trace)
            device.replay(trace)
            assert ttnn.calls == {"copy_host_to_device_tensor": 1, "execute_trace": 2}


def test_a_module_of_other_widths_cuts_the_pool_finer_and_earlier_traces_still_hold(device):
    kernel = scaling(device, [2, 9])
    device.launch(kernel)
    with device.capture([kernel]) as trace:
        narrow = attrs.evolve(kernel, base=put(device, np.zeros((2, 32))), out=empty(device, 2, 32))
        device.launch(narrow)
        np.testing.assert_array_equal(added(device, narrow), [3, 10])
        device.write(kernel.choices, [8, 0])
        device.replay(trace)
        np.testing.assert_array_equal(added(device, kernel), [9, 1])


def test_a_write_sends_its_own_slots_and_not_the_pool(device, monkeypatch):
    kernel = scaling(device, [9])
    device.launch(kernel)
    sent, send = [], sdk.ttnn.copy_host_to_device_tensor

    def recording(host, tensor):
        sent.append(host.shape[0])
        send(host, tensor)

    monkeypatch.setattr(sdk.ttnn, "copy_host_to_device_tensor", recording)
    device.write(kernel.pages.blocks[1], np.full((1, 2 * WIDTH), 0.5), start=2)
    assert len(sent) == 1
    assert sent[0] < 2 + 12  # The slot's two pieces, and those before them in a round of DRAM's banks.
    device.launch(kernel)
    np.testing.assert_array_equal(added(device, kernel), [WIDTH / 4])


@pytest.mark.parametrize("rank", [16, pytest.param(64, marks=pytest.mark.slow)])
def test_ttnn_accepts_the_modules_of_llama_8b_in_programs_that_do_not_grow_with_the_rows(ttnn, device, rank):
    ttnn.traces.computes = False
    slots_per_page, adapters, modules = 4416, 64, 32 * 7
    block = tp.BufferSpec(shape=(8 * slots_per_page, 5120), dtype="bfloat16", purpose=Purpose.LORA_PAGES)
    pages = kernels.LoraPages(
        blocks=tuple(device.allocate(block) for _ in range(adapters // 8)),
        slots=indices(device, np.zeros((adapters, modules), int), range(adapters * slots_per_page)),
        ranks=indices(device, np.full((adapters, modules), rank), range(rank + 1)),
        scales=device.allocate(tp.BufferSpec(shape=(adapters, modules), purpose=Purpose.INPUT)),
    )
    counts = {}
    for rows in (1, 32, 2048):
        choices = indices(device, np.arange(rows) % (32 if rows == 32 else 4), range(-1, adapters))
        for inputs, outputs in ((4096, 4096), (4096, 1024), (4096, 14336), (14336, 4096)):
            base = empty(device, rows, outputs)
            kernel = kernels.Lora(
                x=empty(device, rows, inputs), base=base, out=base, choices=choices, pages=pages, module=0
            )
            device.launch(kernel)  # The first module of these widths also makes what the others share.
            with device_programs(ttnn) as programs:
                device.launch(attrs.evolve(kernel, module=modules - 1))
            counts.setdefault(rows, []).append(programs.total())
    assert counts == {rows: [13] * 4 for rows in counts}  # The last is the copy into an `out` that is not scratch.


def save_adapter(model, folder, rank, targets, seed):
    """Return the model with that adapter merged into its weights."""
    rng, factors, weights = np.random.default_rng(seed), {}, dict(model.weights)
    for name in [name.removesuffix(".weight") for name in weights if name.split(".")[-2] in targets]:
        outputs, inputs = weights[f"{name}.weight"].shape
        a, b = (rng.integers(-4, 5, shape).astype(np.float32) / 64 for shape in ((rank, inputs), (outputs, rank)))
        factors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
        weights[f"{name}.weight"] = weights[f"{name}.weight"] + 12 / rank * b @ a
    folder.mkdir()
    save_file(factors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 12, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return types.SimpleNamespace(config=model.config, weights=weights, oracle=model.oracle)


def test_requests_with_different_adapters_replay_whole_steps_and_match_merged_weights(ttnn, open_llm, tiny, tmp_path):
    everything = [f"{part}_proj" for part in ("q", "k", "v", "o", "gate", "up", "down")]
    options = [(8, everything), (3, ["v_proj", "down_proj"]), (5, everything)]
    folders = [tmp_path / str(seed) for seed in range(3)]
    merged = [save_adapter(tiny, folder, *options[seed], seed) for seed, folder in enumerate(folders)]
    room_for_two = tp.LoraCacheConfig(memory_type="device", total_num_pages=2, max_pages_per_block=1)
    with open_llm(max_lora_rank=8, lora_cache=room_for_two, max_num_batched_tokens=64, trace="all") as llm:
        compiled = ttnn.device.num_program_cache_entries()
        ttnn.calls.clear()
        results = llm.generate(PROMPTS, greedy(4, logprobs=VOCABULARY), lora=[*folders, None])
        stats = llm.stats()
        assert ttnn.device.num_program_cache_entries() == compiled
    assert ttnn.calls["execute_trace"] == stats.trace_replays == stats.steps
    assert ttnn.calls["begin_trace_capture"] == 0
    for model, result in zip([*merged, tiny], results, strict=True):
        assert mean_error(model, [result]) < 0.02
    assert min(mean_error(tiny, [result]) for result in results[:3]) > 0.1
