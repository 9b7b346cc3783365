"""Faults in the row-by-row kernels."""

import attrs
import numpy as np

from tests.conformance_selftest.backends.registry import caught_by, wrong
from tests.support.low_precision import rounded
from tests.support.sound_backends import Arena, Plain, Tiled, accumulate, held, run
from tokenplane import kernels

LINEAR, NORM, ELEMENTWISE, ROPE, SELECTION, FUSED, PADDING, INVARIANCE = (
    f"kernels/test_{name}.py"
    for name in ("linear", "norm", "elementwise", "rope", "selection", "fused", "padding", "invariance")
)


@wrong(kernels.Linear, LINEAR)
def accumulates_in_bfloat16_and_declares_float32(k):
    accumulate(k, "bfloat16")


@wrong(kernels.Linear, LINEAR, activation_dtype="bfloat16")
def accumulates_in_bfloat16_behind_bfloat16_outputs(k):
    accumulate(k, "bfloat16", stride=128)


@wrong(kernels.Linear, LINEAR)
def multiplies_at_19_bits_and_declares_float32(k):
    run(k, x=((held(k.x).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32))


@wrong(kernels.Linear, LINEAR, base=Tiled)
def drops_the_tail_of_a_long_sum_behind_low_precision(k):
    inputs = k.x.shape[1]
    run(k, x=held(k.x) * (np.arange(inputs) < (inputs - inputs % 2 if inputs > 1000 else inputs)))


@wrong(kernels.Linear, LINEAR)
def adds_the_bias_for_each_split_of_the_sum(k):
    run(k, **({"bias": held(k.bias) * -(-k.x.shape[1] // 1024)} if k.bias else {}))


@wrong(kernels.Linear, LINEAR)
def flushes_subnormal_float16_weights(k):
    weight = held(k.weight)
    run(k, weight=np.where(np.abs(weight) < 2**-14, 0, weight) if k.weight.dtype == "float16" else weight)


@wrong(kernels.Linear, LINEAR)
def keeps_its_first_packing_of_a_weight(k):
    run(k, weight=vars(k.weight.handle).setdefault("packed", held(k.weight).copy()))


@caught_by(ELEMENTWISE)
class StoresAWholeVectorPastTheEnd(Arena):
    def compute(self, kernel):
        super().compute(kernel)
        if isinstance(kernel, kernels.Multiply):
            end = kernel.out.handle.end
            self.arena[end : end + -held(kernel.out).size % 8] = 0


@wrong(kernels.Multiply, ELEMENTWISE)
def uses_an_input_as_its_workspace(k):
    held(k.y)[:] *= held(k.x)
    held(k.out)[:] = held(k.y)


@wrong(kernels.Add, ELEMENTWISE)
def assumes_that_only_x_is_aliased(k):
    held(k.out)[:] = held(k.x)
    held(k.out)[:] += held(k.y)


@wrong(kernels.Activation, ELEMENTWISE)
def takes_the_tanh_form_for_exact_gelu(k):
    run(attrs.evolve(k, function="gelu_tanh") if k.function == "gelu" else k)


@wrong(kernels.Activation, ELEMENTWISE)
def overflows_the_exponential_in_silu(k):
    x = held(k.x).copy()
    run(k)
    if k.function == "silu":
        held(k.out)[:] = x * (np.exp(x) / (1 + np.exp(x)))


@wrong(kernels.RmsNorm, NORM)
def has_a_fixed_eps(k):
    run(attrs.evolve(k, eps=1e-5))


@wrong(kernels.RmsNorm, NORM)
def counts_the_padding_of_a_row_in_its_mean(k):
    size = k.weight.shape[0]
    run(k, weight=held(k.weight) * np.sqrt((size + -size % 8) / size, dtype=np.float32))


@wrong(kernels.RmsNorm, NORM, activation_dtype="float16")
def squares_in_float16(k):
    overflows = np.isinf(held(k.x) ** 2).any(axis=1)
    run(k)
    held(k.out)[overflows] = 0


@wrong(kernels.Embedding, "kernels/test_lookups.py")
def narrows_token_ids_to_16_bits(k):
    run(k, ids=held(k.ids) & 0xFFFF)


@wrong(kernels.Rope, ROPE)
def rotates_in_place_from_the_new_value(k):
    run(k)
    if k.out is k.x:
        half, heads = k.cos.shape[1], held(k.out).reshape(k.x.shape[0], -1, k.head_size)
        cos, sin = (held(table)[held(k.positions), None] for table in (k.cos, k.sin))
        a, b = heads[..., :half], heads[..., half : 2 * half]
        b[:] = (b * cos - a * sin) * cos + a * sin


@wrong(kernels.Rope, ROPE)
def leaves_the_unrotated_columns_unwritten(k):
    rest = np.arange(k.x.shape[1]) % k.head_size >= 2 * k.cos.shape[1]
    before = held(k.out)[:, rest]
    run(k)
    held(k.out)[:, rest] = before


@wrong(kernels.Rope, ROPE)
def keeps_its_rotary_tables_in_float16(k):
    run(k, cos=rounded(held(k.cos), "float16"), sin=rounded(held(k.sin), "float16"))


@wrong(kernels.Argmax, SELECTION)
def breaks_ties_towards_the_last_column(k):
    run(k, x=held(k.x)[:, ::-1])
    held(k.out)[:] = np.where(held(k.out) < 0, -1, k.x.shape[1] - 1 - held(k.out))


@wrong(kernels.Argmax, SELECTION)
def starts_its_maximum_at_zero(k):
    run(k, x=np.where(np.isfinite(held(k.x)), np.maximum(held(k.x), 0), np.nan))


@wrong(kernels.Argmax, SELECTION)
def overlooks_minus_infinity(k):
    run(k, x=np.maximum(held(k.x), np.finfo(np.float32).min))


@wrong(kernels.TopK, SELECTION)
def normalises_over_the_top_k_alone(k):
    run(k)
    held(k.probabilities)[:] /= held(k.probabilities).sum(axis=1, keepdims=True)


@wrong(kernels.TopK, SELECTION)
def uses_the_first_rows_temperature(k):
    run(k, temperatures=np.full_like(held(k.temperatures), held(k.temperatures)[0]))


@wrong(kernels.Linear, PADDING)
def rounds_the_live_rows_down_to_a_tile(k):
    live = held(k.live)[0] if k.live else 0
    run(k, **({"live": [live - live % 4]} if live > 4 else {}))


@wrong(kernels.RmsNorm, PADDING)
def scales_all_rows_by_their_shared_maximum(k):
    run(k)
    held(k.out)[:] += 0 * np.abs(held(k.x)).max()


@wrong(kernels.AddRmsNorm, FUSED)
def never_stores_the_residual_sum(k):
    before = held(k.add.out).copy()
    run(k)
    held(k.add.out)[:] = before


@wrong(kernels.MultiLinear, FUSED)
def looks_only_at_the_first_projection_for_a_bias(k):
    for linear in k.linears:
        run(linear if k.linears[0].bias else attrs.evolve(linear, bias=None))


@wrong(kernels.GatedActivation, FUSED)
def gates_with_silu_whatever_is_asked(k):
    run(attrs.evolve(k, activation=attrs.evolve(k.activation, function="silu")))


@wrong(kernels.RopeKVWrite, FUSED)
def stores_keys_before_it_rotates_them(k):
    for part in (k.write, k.queries, k.keys):
        run(part)


@wrong(kernels.Linear, INVARIANCE, batch_invariant=True)
def sums_a_single_row_in_another_order(k):
    terms = held(k.x)[:, None] * k.weight.handle.weight()
    held(k.out)[:] = (terms[..., ::-1].copy() if len(terms) == 1 else terms).sum(axis=2)


@caught_by(LINEAR)
class DeclaresADtypeThatItMisreads(Plain):
    def compute(self, kernel):
        misread = kernel.weight.dtype == "float16"
        run(kernel, **({"weight": rounded(held(kernel.weight), "bfloat16")} if misread else {}))
