"""A kernel refuses, when it is made, all that a backend would otherwise have to check."""

import attrs
import pytest

from tokenplane import Buffer, BufferSpec, InvalidInputError, PageTableUse, Purpose, QuantFormat, kernels


def buffer(*shape, purpose=Purpose.ACTIVATION, **spec):
    return Buffer(BufferSpec(shape=shape, purpose=purpose, **spec), None, None)


def ints(bounds, *shape):
    return buffer(*shape, purpose=Purpose.INPUT, dtype="int32", bounds=bounds)


def weight(*shape, **spec):
    return buffer(*shape, purpose=Purpose.WEIGHT, **spec)


def constant(*shape):
    return buffer(*shape, purpose=Purpose.CONSTANT)


def cache(*shape, **spec):
    return buffer(*shape, purpose=Purpose.PAGED_KV, **spec)


X, Y, OUT, SCALE = buffer(2, 8), buffer(2, 8), buffer(2, 8), buffer(8, purpose=Purpose.CONSTANT)
BATCH = kernels.PagedBatch(
    positions=ints(range(-1, 12), 2), starts=ints(range(3), 3), table=ints(range(-1, 5), 2, 3), use=PageTableUse.DECODE
)
PAGES = {"key_cache": cache(5, 2, 4, 4), "value_cache": cache(5, 2, 4, 4), "batch": BATCH}
EMBEDDING = kernels.Embedding(table=weight(9, 8), ids=ints(range(9), 2), out=OUT)
LINEAR = kernels.Linear(x=X, weight=weight(8, 8), out=OUT, label="q_proj")
ADD = kernels.Add(x=X, y=Y, out=X)
NORM = kernels.RmsNorm(x=X, weight=SCALE, eps=0, out=OUT)
ROPE = kernels.Rope(x=X, out=X, positions=BATCH.positions, cos=buffer(12, 2), sin=buffer(12, 2), head_size=4)
WRITE = kernels.KVWrite(keys=X, values=Y, **PAGES)
ATTENTION = kernels.PagedAttention(queries=X, out=OUT, scale=1, **PAGES)
TOP_K = kernels.TopK(x=X, temperatures=buffer(2), out=buffer(2, 3, dtype="int32"), probabilities=buffer(2, 3))
SILU = kernels.Activation(x=X, function="silu", out=X)
ADD_NORM = kernels.AddRmsNorm(add=ADD, norm=NORM)
GATE = kernels.GatedActivation(activation=SILU, multiply=kernels.Multiply(x=X, y=Y, out=X))
ROPE_WRITE = kernels.RopeKVWrite(queries=attrs.evolve(ROPE, x=OUT, out=OUT), keys=ROPE, write=WRITE)
STATES = kernels.StateBatch(positions=BATCH.positions, starts=BATCH.starts, slots=ints(range(-1, 3), 2))
HEADS = {"a_log": buffer(2, purpose=Purpose.CONSTANT), "dt_bias": buffer(2, purpose=Purpose.CONSTANT), "batch": STATES}
MATRICES, GATES = buffer(3, 2, 4, 4, purpose=Purpose.RECURRENT_STATE), buffer(2, 2)
CONV = kernels.CausalConv(
    x=X, weight=buffer(8, 4, purpose=Purpose.CONSTANT), state=buffer(3, 8, 4, purpose=Purpose.CONV_STATE), batch=STATES,
    out=OUT,
)  # fmt: skip
DELTA = kernels.GatedDelta(x=buffer(2, 16), a=GATES, b=GATES, state=MATRICES, key_heads=1, out=OUT, **HEADS)
SCAN = kernels.SelectiveScan(x=buffer(2, 16), dt=GATES, d=HEADS["a_log"], state=MATRICES, groups=1, out=OUT, **HEADS)
INT4 = QuantFormat(bits=4, group_size=4)
HEAD_LINEAR = kernels.HeadLinear(x=X, weight=weight(8, 4), out=OUT)
PACKED = kernels.PackedAttention(queries=X, keys=Y, values=Y, starts=BATCH.starts, out=OUT, head_size=4, scale=1)
LAYER_NORM = kernels.LayerNorm(x=X, weight=SCALE, bias=SCALE, eps=0, out=X)
ROUTING = kernels.Routing(logits=buffer(2, 6), top_k=2)
EXPERTS = kernels.Experts(x=X, routing=ROUTING, gate=weight(15, 8), up=weight(15, 8), down=weight(24, 5), out=OUT)
CLAMP = kernels.ClampedGate(limit=7, alpha=1.702)
TOKENS, TABLE_ROWS = buffer(2, dtype="int32"), ints(range(-1, 3), 2)
SAMPLE = kernels.Sample(
    x=X, settings=buffer(2, 6), top_k=ints(range(9), 2), keys=ints(None, 2, 2), counters=ints(None, 2), out=TOKENS
)
COUNTING = attrs.evolve(SAMPLE, counts=ints(None, 3, 8), count_rows=TABLE_ROWS)
SCORES = kernels.LogProbabilities(
    x=X, tokens=TOKENS, wanted=ints(range(-1, 3), 2), out=buffer(2, 3), columns=buffer(2, 3, dtype="int32")
)
SCATTER = kernels.Scatter(out=BATCH.table, updates=ints(None, 4, 2), source=TOKENS)


def routed(**changes):
    return {"routing": attrs.evolve(ROUTING, **changes)}


@pytest.mark.parametrize(
    ("kernel", "changes", "named"),
    [
        (EMBEDDING, {"ids": ints(range(10), 2)}, r"bounds within range\(0, 9\)"),
        (EMBEDDING, {"ids": ints(None, 2)}, "bounds"),
        (CONV, {"out": X}, "while it reads it as x"),
        (CONV, {"state": MATRICES}, "to be for conv_state"),
        (CONV, {"state": buffer(3, 8, 4, purpose=Purpose.CONV_STATE, dtype="float16")}, "state to be float32"),
        (CONV, {"state": buffer(2, 8, 4, purpose=Purpose.CONV_STATE)}, r"slots to have bounds within range\(-1, 2\)"),
        (CONV, {"weight": buffer(8, 3, purpose=Purpose.CONSTANT)}, r"weight to be .* \[8, 4\]"),
        (CONV, {"batch": attrs.evolve(STATES, starts=ints(range(4), 3))}, "starts to have bounds"),
        (DELTA, {"key_heads": 3}, "to divide the 2 heads"),
        (DELTA, {"key_heads": 2}, r"x to be .* \[2, 24\]"),
        (DELTA, {"b": X}, r"b to be .* \[2, 2\]"),
        (SCAN, {"groups": 3}, "to divide the 2 heads"),
        (SCAN, {"d": SCALE}, r"d to be .* \[2\]"),
        (SCAN, {"dt_min": 0.5, "dt_max": 0.1}, "at least dt_min"),
        (SCAN, {"dt_max": float("inf")}, "dt_max must be a finite number"),
        (LINEAR, {"weight": weight(8, 7)}, r"Linear q_proj needs weight to be .* \[any, 8\]"),
        (LINEAR, {"weight": buffer(8, 8)}, "to be for weight"),
        (LINEAR, {"bias": buffer(7)}, "bias"),
        (LINEAR, {"out": X}, "while it reads it as x"),
        (LINEAR, {"x": None}, "needs a buffer as x"),
        (LINEAR, {"live": ints(range(4), 1)}, "live"),
        (ADD, {"y": buffer(2, 8, dtype="int32")}, "needs y"),
        (ADD, {"out": buffer(2, 8, purpose=Purpose.CONSTANT)}, "cannot write"),
        (NORM, {"weight": buffer(3)}, "divide"),
        (NORM, {"eps": float("nan")}, "eps"),
        (SILU, {"function": "tanh"}, "function"),
        (ROPE, {"head_size": 2}, "cannot rotate"),
        (ROPE, {"positions": ints(range(13), 2)}, "positions"),
        (WRITE, {"value_cache": cache(5, 2, 4, 4, dtype="float16")}, "value_cache"),
        (WRITE, {"value_cache": PAGES["key_cache"]}, "of their own"),
        (WRITE, {"batch": attrs.evolve(BATCH, table=ints(range(6), 2, 3))}, "table"),
        (WRITE, {"batch": attrs.evolve(BATCH, positions=ints(range(13), 2))}, "positions"),
        (WRITE, {"batch": attrs.evolve(BATCH, use=PageTableUse.PREFILL_READ)}, "needs a table for"),
        (ATTENTION, {"value_cache": PAGES["key_cache"]}, "of their own"),
        (ATTENTION, {"queries": buffer(2, 12)}, "multiple of 2 heads"),
        (ATTENTION, {"window": 0}, "window"),
        (ATTENTION, {"mask": ints(None, 3, 2)}, "mask"),
        (ATTENTION, {"softcap": 0}, "softcap"),
        (ATTENTION, {"softcap": float("inf")}, "softcap"),
        (ATTENTION, {"sinks": constant(3)}, r"sinks to be .* \[2\]"),
        (ATTENTION, {"sinks": buffer(2)}, "sinks to be for constant"),
        (HEAD_LINEAR, {"weight": weight(8, 3)}, "one matrix for each head"),
        (HEAD_LINEAR, {"weight": weight(8, 9)}, "one matrix for each head"),
        (HEAD_LINEAR, {"weight": weight(7, 4)}, "one matrix for each head"),
        (HEAD_LINEAR, {"weight": weight(8, 4, quantization=INT4)}, "not quantised"),
        (LINEAR, {"weight": weight(8, 8, quantization=attrs.evolve(INT4, column_orders=2))}, "to be 0 or 1, not 2"),
        (EXPERTS, {"up": weight(15, 8, quantization=attrs.evolve(INT4, column_orders=5))}, "to be 0 or 1 or 3, not 5"),
        (HEAD_LINEAR, {"weight": weight(6, 4)}, r"out to be .* \[2, 6\]"),
        (HEAD_LINEAR, {"out": X}, "while it reads it as x"),
        (PACKED, {"head_size": 3}, "whole heads of 3"),
        (PACKED, {"keys": buffer(2, 12), "values": buffer(2, 12)}, "a multiple of 3 heads"),
        (PACKED, {"values": buffer(2, 4)}, r"values to be .* \[2, 8\]"),
        (PACKED, {"starts": ints(range(4), 3)}, "starts to have bounds within"),
        (PACKED, {"out": X}, "while it reads it as queries"),
        (LAYER_NORM, {"weight": constant(4)}, r"weight to be .* \[8\]"),
        (LAYER_NORM, {"bias": constant(4)}, r"bias to be .* \[8\]"),
        (EXPERTS, {"down": weight(25, 5)}, "whole number of experts"),
        (EXPERTS, {"up": weight(16, 8)}, r"up to be .* \[15, 8\]"),
        (EXPERTS, {"gate": weight(15, 4)}, r"gate to be .* \[15, 8\]"),
        (EXPERTS, {"gate": None, "clamp": CLAMP}, "needs a gate"),
        (EXPERTS, {"gate": None, "gate_bias": constant(15)}, "needs a gate"),
        (EXPERTS, {"function": "gelu", "clamp": CLAMP}, "function silu for its clamp"),
        (EXPERTS, {"clamp": 7.0}, "ClampedGate as clamp"),
        (EXPERTS, {"up_bias": constant(5)}, r"up_bias to be .* \[15\]"),
        (EXPERTS, {"down_bias": constant(8)}, r"down_bias to be .* \[24\]"),
        (EXPERTS, {"first_expert": 4}, "holds experts up to 6"),
        (EXPERTS, {"first_expert": -1}, "first_expert"),
        (EXPERTS, {"out": X}, "while it reads it as x"),
        (EXPERTS, {"routing": ROUTING.logits}, "Routing as routing"),
        (EXPERTS, routed(logits=OUT), "while it reads it as logits"),
        (EXPERTS, routed(logits=buffer(3, 6)), r"logits to be .* \[2, any\]"),
        (EXPERTS, routed(choice_bias=constant(3)), r"choice_bias to be .* \[6\]"),
        (EXPERTS, routed(scales=buffer(6)), "scales to be for constant"),
        (EXPERTS, routed(top_k=7), "cannot choose 7 experts"),
        (EXPERTS, routed(groups=4), "to divide the 6 experts"),
        (EXPERTS, routed(groups=6, top_groups=2), "runs of 2 or more"),
        (EXPERTS, routed(groups=3, top_k=3), "cannot choose 3 experts from 1 of 3 groups"),
        (EXPERTS, routed(groups=2, top_groups=3), "from 3 of 2 groups"),
        (ROUTING, {"top_k": 0}, "top_k"),
        (ROUTING, {"scoring": "tanh"}, "scoring"),
        (CLAMP, {"limit": 0}, "limit"),
        (TOP_K, {"out": buffer(2, 9, dtype="int32")}, "cannot take 9"),
        (SAMPLE, {"out": buffer(2)}, "out to be int32"),
        (SAMPLE, {"out": ints(range(8), 2)}, "cannot write .* a bounded index"),
        (SAMPLE, {"out": SAMPLE.counters}, "while it reads it as counters"),
        (SAMPLE, {"settings": buffer(2, 6, dtype="float16")}, "settings to be float32"),
        (SAMPLE, {"settings": buffer(2, 5)}, r"settings to be .* \[2, 6\]"),
        (SAMPLE, {"top_k": ints(range(10), 2)}, r"top_k to have bounds within range\(0, 9\)"),
        (SAMPLE, {"keys": ints(None, 2)}, r"keys to be int32 \[2, 2\]"),
        (SAMPLE, {"counters": ints(None, 3)}, r"counters to be int32 \[2\]"),
        (SAMPLE, {"live": ints(range(4), 1)}, "live"),
        (SAMPLE, {"counts": COUNTING.counts}, "counts and count_rows together"),
        (SAMPLE, {"bias_rows": TABLE_ROWS}, "biases and bias_rows together"),
        (SAMPLE, {"biases": buffer(3, 8), "bias_rows": TABLE_ROWS}, "biases to be for input"),
        (SAMPLE, {"biases": ints(None, 3, 8), "bias_rows": TABLE_ROWS}, "biases to be float32"),
        (SAMPLE, {"masks": ints(None, 3, 8), "mask_rows": TABLE_ROWS}, r"masks to be int32 \[any, 1\]"),
        (SAMPLE, {"masks": ints(None, 2, 1), "mask_rows": TABLE_ROWS}, r"mask_rows .* within range\(-1, 2\)"),
        (SAMPLE, {"recent": ints(range(8), 2, 1)}, "needs counts with recent"),
        (COUNTING, {"recent": ints(range(9), 2, 1)}, r"recent to have bounds within range\(-1, 8\)"),
        (COUNTING, {"counts": ints(None, 3, 7)}, r"counts to be int32 \[any, 8\]"),
        (COUNTING, {"counts": ints(range(9), 3, 8)}, "cannot write .* a bounded index"),
        (SCORES, {"out": buffer(2, 3, dtype="float16")}, "out to be float32"),
        (SCORES, {"out": buffer(2, 10)}, "cannot take 9"),
        (SCORES, {"columns": buffer(2, 2, dtype="int32")}, r"columns to be int32 \[2, 3\]"),
        (SCORES, {"wanted": ints(range(4), 2)}, r"wanted to have bounds within range\(-1, 3\)"),
        (SCORES, {"tokens": buffer(2)}, "tokens to be int32"),
        (SCATTER, {"out": X}, "out to be int32"),
        (SCATTER, {"out": None}, "needs a buffer as out"),
        (SCATTER, {"out": ints(None, 2, 2, 2)}, r"out to be int32 \[any, any\]"),
        (SCATTER, {"out": ints(None, 2**16, 2**15)}, "cannot index"),
        (SCATTER, {"out": buffer(2, dtype="int32", purpose=Purpose.CONSTANT)}, "cannot write"),
        (SCATTER, {"out": TOKENS}, "while it reads it as source"),
        (SCATTER, {"out": SCATTER.updates}, "while it reads it as updates"),
        (SCATTER, {"updates": ints(None, 4, 3)}, r"updates to be int32 \[any, 2\]"),
        (SCATTER, {"source": ints(None, 2, 1)}, r"source to be int32 \[any\]"),
        (ADD_NORM, {"norm": attrs.evolve(NORM, x=Y)}, "add's output"),
        (GATE, {"multiply": kernels.Multiply(x=X, y=Y, out=OUT)}, "in place"),
        (ROPE_WRITE, {"queries": ROPE}, "of their own"),
        (kernels.MultiLinear(linears=(LINEAR,)), {"linears": (LINEAR, LINEAR)}, "of its own"),
    ],
)
def test_buffers_that_do_not_fit_are_refused(kernel, changes, named):
    with pytest.raises(InvalidInputError, match=named):
        attrs.evolve(kernel, **changes)


def test_a_fused_kernel_reads_only_what_its_parts_have_not_written():
    assert ADD_NORM.decompose() == (ADD, NORM)
    assert (ADD_NORM.reads, ADD_NORM.writes) == ((X, Y, SCALE), (X, OUT))
    apart = kernels.AddRmsNorm(add=attrs.evolve(ADD, x=Y), norm=NORM)
    assert apart.reads == (Y, SCALE)


def test_a_cache_that_is_written_is_also_read():
    assert set(WRITE.writes) == {PAGES["key_cache"], PAGES["value_cache"]} < set(WRITE.reads)
    for kernel in (CONV, DELTA, SCAN):
        assert (kernel.state in kernel.reads, set(kernel.writes)) == (True, {kernel.state, OUT})


def test_a_buffer_that_is_only_partly_written_is_also_read():
    assert (SAMPLE.writes, set(COUNTING.writes)) == ((TOKENS,), {TOKENS, COUNTING.counts})
    assert (COUNTING.counts in COUNTING.reads, TOKENS in COUNTING.reads) == (True, False)
    assert (SCATTER.writes, set(SCATTER.reads)) == ((BATCH.table,), {BATCH.table, SCATTER.updates, TOKENS})
    assert (set(SCORES.writes), set(SCORES.reads)) == ({SCORES.out, SCORES.columns}, {X, TOKENS, SCORES.wanted})


def test_the_feature_set_follows_from_the_value():
    int4 = attrs.evolve(LINEAR, weight=weight(8, 8, quantization=QuantFormat(bits=4, group_size=8)))
    masked = attrs.evolve(ATTENTION, mask=ints(None, 2, 2))
    assert [k.feature for k in (LINEAR, int4, kernels.MultiLinear(linears=(int4,)), masked)] == [
        "dense",
        "int4",
        "int4",
        "tree",
    ]


def test_a_kernel_with_a_field_of_version_2_belongs_to_no_older_feature_set():
    capped = attrs.evolve(ATTENTION, mask=ints(None, 2, 2), softcap=30)
    quantized = attrs.evolve(EXPERTS, up=weight(15, 8, quantization=INT4))
    every = (capped, attrs.evolve(capped, sinks=constant(2)), quantized, HEAD_LINEAR)
    assert [k.feature for k in every] == ["softcap", "sinks", "experts", "head_linear"]
    assert {k.feature for k in (SAMPLE, SCORES, SCATTER)} == {"sampling"}


def test_experts_read_the_buffers_of_their_routing():
    kernel = attrs.evolve(EXPERTS, first_expert=2, **routed(scales=constant(6)))
    assert (kernel.held, kernel.writes) == (range(2, 5), (OUT,))
    assert {ROUTING.logits, kernel.routing.scales} < set(kernel.reads)
