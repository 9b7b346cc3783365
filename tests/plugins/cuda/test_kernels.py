"""The paths that the conformance suite's small shapes do not reach, against its float64 oracle."""

import attrs
import numpy as np
import pytest

import tokenplane as tp
from tests.plugins.cuda.steps import attention, linear, plan
from tokenplane import Purpose, kernels
from tokenplane_conformance.harness.states import Recurrence

pytestmark = pytest.mark.usefixtures("nan_padding")


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("rows", [16, 17])
def test_float16_on_both_sides_of_the_switch_between_products(open_rig, bits, rows):
    rig = open_rig({"dtype": "float16"})
    kernel = linear(rig, rows, 8288, 19, bits)
    assert plan(rig, kernel)[0].function == {16: "matvec", 17: "matmul"}[rows]
    rig.run(kernel)


@pytest.mark.parametrize("chunks", [[(300, 1), (5, 1)], [(130, 9), (0, 3)]], ids=["decode", "prefill"])
@pytest.mark.parametrize(("group", "head_size", "window"), [(35, 64, None), (3, 7, 200), (2, 200, 140)])
def test_large_groups_odd_heads_and_windows_over_several_splits(open_rig, chunks, group, head_size, window):
    rig = open_rig()
    rig.run(attention(rig, chunks, group=group, head_size=head_size, window=window))


@pytest.mark.parametrize("k", [64, 1024])
@pytest.mark.parametrize("order", ["rising", "random"])
def test_top_k_when_every_value_beats_the_ones_before(open_rig, k, order):
    rig = open_rig()
    x = np.linspace(-5, 5, 7000)[None] if order == "rising" else rig.normal(1, 7000)
    outputs = {"out": rig.output(1, k, dtype="int32"), "probabilities": rig.output(1, k, dtype="float32")}
    temperatures = rig.buffer([0.8], Purpose.INPUT, "float32")
    rig.run(kernels.TopK(x=rig.buffer(x, dtype="float32"), temperatures=temperatures, **outputs))


@pytest.mark.parametrize("out", tp.FLOAT_DTYPES)
@pytest.mark.parametrize("x", tp.FLOAT_DTYPES)
def test_the_row_kernels_mix_dtypes(open_rig, x, out):
    rig = open_rig()
    a, b = rig.buffer(rig.normal(3, 40), dtype=x), rig.buffer(rig.normal(3, 40), dtype=out)
    rig.run(kernels.Multiply(x=a, y=b, out=rig.output(3, 40, dtype=out)))
    rig.run(kernels.RmsNorm(x=a, weight=rig.constant(rig.normal(40)), eps=1e-5, out=rig.output(3, 40, dtype=out)))


def test_a_row_wider_than_a_block_is_normed_from_its_stored_sum(open_rig):
    rig = open_rig()
    x, y = (rig.buffer(rig.normal(2, 8200)) for _ in "xy")
    norm = kernels.RmsNorm(x=x, weight=rig.constant(rig.normal(8200)), eps=1e-5, out=rig.output(2, 8200))
    rig.run(kernels.AddRmsNorm(add=kernels.Add(x=x, y=y, out=x), norm=norm))


def test_adapters_in_more_blocks_than_one_launch_takes(open_rig):
    rig = open_rig()
    pages = kernels.LoraPages(
        blocks=tuple(rig.buffer(rig.normal(2, 64), Purpose.LORA_PAGES) for _ in range(70)),
        slots=rig.indices([[2], [126], [128], [138]], range(140)),
        ranks=rig.indices([[3], [2], [1], [3]], range(4)),
        scales=rig.buffer(np.full((4, 1), 0.5), Purpose.INPUT, "float32"),
    )
    x, base, choices = (
        rig.buffer(rig.normal(5, 16)),
        rig.buffer(rig.normal(5, 24)),
        rig.indices([3, 0, -1, 2, 1], range(-1, 4)),
    )
    rig.run(kernels.Lora(x=x, base=base, choices=choices, pages=pages, module=0, out=rig.output(5, 24)))


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
@pytest.mark.parametrize(
    ("kind", "shape"), [("conv", (261, 4)), ("delta", (2, 128, 37, 1)), ("scan", (2, 37, 128, 1))], ids=str
)
def test_the_recurrences_round_nothing_to_16_bits_but_their_output(open_rig, kind, shape, dtype):
    rig = open_rig()
    rig.capabilities = attrs.evolve(rig.capabilities, activation_dtype=dtype)
    rig.precision = attrs.evolve(rig.precision, activation_dtype="float32")
    Recurrence(rig, kind, shape, slots=2).run([(3, 18), (0, 2)])


@pytest.mark.parametrize("taps", [4, 16])
def test_a_convolution_in_segments_that_end_anywhere(open_rig, taps):
    rig = open_rig()
    step = Recurrence(rig, "conv", (5, taps)).run([(9, 33), (0, 200), (2, 32), (1, 67)])
    assert plan(rig, step.kernel)[0].grid == (4, 1, 10)


def test_the_narrowest_product_of_a_1b_model_fills_a_large_card_at_batch_1(open_rig):
    rig = open_rig()
    count = rig.device.backend._session.card.multiprocessors

    def empty(*shape, purpose=Purpose.ACTIVATION, dtype="bfloat16"):
        return rig.allocate(tp.BufferSpec(shape=shape, dtype=dtype, purpose=purpose))

    narrowest = kernels.Linear(x=empty(1, 2048), weight=empty(2048, 2048, purpose=Purpose.WEIGHT), out=empty(1, 2048))
    assert np.prod(plan(rig, narrowest)[0].grid) >= count


@pytest.mark.parametrize("chunks", [[(300, 1), (5, 1)], [(130, 9), (0, 3)]], ids=["decode", "prefill"])
@pytest.mark.parametrize("head_size", [576, 256, pytest.param(512, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("least_shared_memory")
def test_the_largest_heads_fit_the_least_shared_memory(open_rig, chunks, head_size):
    rig = open_rig(shared_bytes=99 << 10)
    rig.run(attention(rig, chunks, group=2, head_size=head_size))


@pytest.mark.parametrize("chunks", [[(290, 1)], [(35, 2), (0, 1)]], ids=["decode", "prefill"])
def test_latent_attention_with_128_query_heads_for_one_kv_head(open_rig, chunks):
    rig = open_rig()
    rig.run(attention(rig, chunks, group=128, kv_heads=1, head_size=576))


@pytest.mark.parametrize("chunks", [[(400, 1), (5, 1)], [(300, 9), (0, 3)]], ids=["decode", "prefill"])
@pytest.mark.parametrize("head_size", [64, 300, 571])
def test_a_softcap_sinks_a_window_and_a_mask_together(open_rig, chunks, head_size):
    rig = open_rig()
    kernel = attention(rig, chunks, group=3, kv_heads=2, head_size=head_size, window=280)
    mask = rig.buffer(rig.rng.integers(0, 2, (kernel.out.shape[0], 8)), Purpose.INPUT, "int32")
    kernel = attrs.evolve(kernel, softcap=1.5, sinks=rig.constant(np.linspace(8, 2, 6)), mask=mask)
    rig.run(kernel)


@pytest.mark.parametrize("dtype", tp.FLOAT_DTYPES)
@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize(("inputs", "outputs"), [(301, 1), (1, 301)])
def test_a_linear_with_one_output_or_one_input_takes_any_dtype(open_rig, dtype, rows, inputs, outputs):
    rig = open_rig()
    kernel = linear(rig, rows, inputs, outputs, bias=rig.constant(rig.normal(outputs)), live=rig.live(rows - 1, rows))
    x = rig.buffer(rig.normal(rows, inputs), dtype=dtype)
    rig.run(attrs.evolve(kernel, x=x, out=rig.output(rows, outputs, dtype=dtype)))


@pytest.mark.parametrize(("kind", "shape"), [("delta", (2, 256, 40, 1)), ("scan", (2, 40, 256, 1))], ids=str)
def test_the_largest_key_and_state(open_rig, kind, shape):
    Recurrence(open_rig(), kind, shape, slots=2).run([(3, 18), (0, 2)])


def test_values_past_a_kernels_limits_are_declined(open_rig):
    rig = open_rig()
    wide = attrs.evolve(linear(rig, 2, 8, 8), x=rig.buffer(np.ones((2, 8)), dtype="float32"))
    outputs = {"out": rig.output(1, 1025, dtype="int32"), "probabilities": rig.output(1, 1025, dtype="float32")}
    many = kernels.TopK(x=rig.output(1, 2000), temperatures=rig.buffer([1], Purpose.INPUT, "float32"), **outputs)
    layers = (
        Recurrence(rig, *each) for each in (("conv", (1, 17)), ("delta", (1, 257, 1, 1)), ("scan", (1, 1, 257, 1)))
    )
    states = [layer.step(layer.turns([(0, 1)], decode=True), decode=True).kernel for layer in layers]
    for kernel in (wide, many, attention(rig, [(3, 1)], group=1, head_size=584), *states):
        assert not rig.device.supports(kernel)
