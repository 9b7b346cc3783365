"""Several chips as one device. rules.mk runs this file where TTNN_CHIP is n300, p300 or t3k."""

import os

import pytest

import tokenplane as tp
from tests.plugins.ttnn.large_models import check_whole_model, programs_of_a_step, serve
from tests.plugins.ttnn.shadow.boards import MACHINES
from tests.plugins.ttnn.test_encoder_models import embeddings, on_reference, smallest_cosine
from tests.plugins.ttnn.test_engine import PROMPTS, greedy, mean_error
from tests.plugins.ttnn.test_fast_forms import FAST_OPS, wide_model
from tokenplane_conformance.harness.tiny_model import VOCABULARY
from tokenplane_engine import LLM

CHIPS = sum(map(len, MACHINES[os.environ.get("TTNN_CHIP", "wormhole")].boards))
BFLOAT8 = {"weight_dtype": "bfloat8_b", "kv_dtype": "bfloat8_b"}
SMALL = {"max_num_batched_tokens": 64, "tensor_parallel_size": 2}


def test_more_chips_than_the_machine_has_are_refused_and_leave_it_free(ttnn):
    with pytest.raises(tp.UnsupportedError, match=f"tensor_parallel_size {CHIPS + 1} .* use {CHIPS} or less"):
        tp.open_device("ttnn", tensor_parallel_size=CHIPS + 1)
    tp.open_device("ttnn").close()


class TestOnABoard:
    __test__ = CHIPS > 1

    def test_a_mesh_and_a_lone_chip_are_open_in_turn_and_never_together(self, ttnn):
        for first, second in ((2, 1), (1, 2)):
            with tp.open_device("ttnn", tensor_parallel_size=first) as device:
                assert device.capabilities.tensor_parallel_size == first
                with pytest.raises(tp.PluginError, match="a mesh needs every chip"):
                    tp.open_device("ttnn", tensor_parallel_size=second)

    def test_a_shard_takes_its_part_of_a_chips_memory(self, ttnn):
        with tp.open_device("ttnn", tensor_parallel_size=CHIPS) as device:
            before = device.memory_info().free
            spec = tp.BufferSpec(shape=(768 * CHIPS, 1024), dtype="bfloat16", purpose=tp.Purpose.WEIGHT, shard_axis=0)
            device.allocate(spec)
            assert before - device.memory_info().free == 768 * 1024 * 2

    def test_no_op_may_lay_its_buffers_over_the_semaphores_of_the_collectives(self, ttnn, monkeypatch):
        monkeypatch.setattr("tokenplane_ttnn.opening._SEMAPHORE_BYTES", 600 << 10)
        with tp.open_device("ttnn", tensor_parallel_size=2):
            form = ttnn.Shape((1, 64, 32, 128)), ttnn.bfloat16, ttnn.TILE_LAYOUT
            heads = ttnn.allocate_tensor_on_device(*form, ttnn.device, ttnn.DRAM_MEMORY_CONFIG)
            with pytest.raises(RuntimeError, match="clash with L1 buffers"):
                ttnn.experimental.nlp_concat_heads(heads)  # It takes 1 MiB of each core's L1.

    @pytest.mark.parametrize(
        "shape",
        [
            {"family": "llama", "heads": 16, "kv_heads": 4},
            pytest.param({"family": "qwen2", "heads": 16, "kv_heads": 4}, marks=pytest.mark.slow),
            pytest.param({"family": "qwen3", "heads": 16, "kv_heads": 4}, marks=pytest.mark.slow),
        ],
        ids=lambda shape: shape["family"],
    )
    def test_two_chips_take_the_fast_forms_and_match_float64(self, ttnn, open_llm, tmp_path, shape):
        model = wide_model(tmp_path, **shape)
        with open_llm(tmp_path, max_num_seqs=2, **SMALL) as llm:
            assert FAST_OPS | {"reduce_scatter", "all_gather"} <= set(ttnn.calls)
            ttnn.calls.clear()
            results = llm.generate(PROMPTS[1::2], greedy(3, logprobs=VOCABULARY))
            assert ttnn.calls["execute_trace"] == 2
            assert ttnn.calls["begin_trace_capture"] == 0
        assert mean_error(model, results) < 0.02

    @pytest.mark.slow
    def test_a_model_that_embeds_runs_on_a_mesh(self, ttnn, tmp_path):
        wide_model(tmp_path, "qwen3", heads=16, kv_heads=4)
        with LLM(tmp_path, backend="ttnn", fallback=False, runner="pooling", **SMALL) as llm:
            found = embeddings(llm, PROMPTS)
            assert ttnn.device.get_num_devices() == 2
        expected = on_reference(tmp_path, lambda llm: embeddings(llm, PROMPTS), runner="pooling")
        assert smallest_cosine(found, expected) > 0.999

    @pytest.mark.slow
    def test_a_lone_kv_head_is_kept_on_both_chips(self, open_llm, tmp_path):
        model = wide_model(tmp_path, "llama", kv_heads=1)
        with open_llm(tmp_path, max_num_seqs=2, **SMALL) as llm:
            assert mean_error(model, llm.generate(PROMPTS[1::2], greedy(3, logprobs=VOCABULARY))) < 0.02

    @pytest.mark.slow
    @pytest.mark.parametrize("name", ["Llama-3.1-8B", "Qwen3-8B", "OLMoE-1B-7B"])
    def test_two_chips_hold_a_model_in_bfloat16(self, ttnn, open_model, name):
        check_whole_model(ttnn, open_model, name, tensor_parallel_size=2)

    @pytest.mark.slow
    def test_the_programs_of_a_decode_step(self, ttnn, open_model):
        """A layer has two sums more than on one chip. Each is a move to DRAM, a reduce-scatter and an all-gather."""
        for layer, _ in programs_of_a_step(ttnn, open_model, "Llama-3.1-8B", tensor_parallel_size=CHIPS).values():
            assert layer.total() == 17 + 2 * 3, layer


class TestOnEightChips:
    __test__ = CHIPS == 8

    @pytest.mark.slow
    def test_one_layer_of_llama_70b(self, ttnn, open_model):
        with open_model("Llama-3.3-70B", 1, tensor_parallel_size=8, backend_options=BFLOAT8, num_blocks=4096) as llm:
            serve(ttnn, llm)

    @pytest.mark.slow
    def test_llama_70b_fits_and_runs(self, ttnn, open_model):
        tokens = check_whole_model(ttnn, open_model, "Llama-3.3-70B", tensor_parallel_size=8, backend_options=BFLOAT8)
        assert tokens > 32768

    def test_in_bfloat16_it_is_told_of_bfloat8_b(self, open_model):
        with pytest.raises(tp.OutOfMemoryError, match=r"on each of 8 chips .* weight_dtype=bfloat8_b"):
            open_model("Llama-3.3-70B", tensor_parallel_size=8)
