"""One small value of each class that has checks. `probes.py` varies them, to find what those checks accept.

Add a sample for each new class. Leave the others as they are: each version's `shown.txt` names their shapes.
"""

import attrs
import numpy as np

import tokenplane as tp
from tokenplane import PageTableUse, Purpose, kernels

ROWS, WIDTH = 3, 8


def buffer(*shape, purpose=Purpose.ACTIVATION, **spec):
    return tp.Buffer(tp.BufferSpec(shape=shape, purpose=purpose, **spec), None, None)


def rows(width=WIDTH):
    return buffer(ROWS, width)


def constant(*shape):
    return buffer(*shape, purpose=Purpose.CONSTANT)


def indices(*shape, within):
    """`within` is the widest range that the kernel takes, so that a probe finds any wider one."""
    return buffer(*shape, purpose=Purpose.INPUT, dtype="int32", bounds=within)


def live():
    return indices(1, within=range(ROWS + 1))


def caches():
    return {name: buffer(5, 2, 6, 4, purpose=Purpose.PAGED_KV) for name in ("key_cache", "value_cache")}


def positions():
    return indices(ROWS, within=range(-1, 12))


def starts():
    return indices(ROWS + 1, within=range(ROWS + 1))


def pages(use, positions):
    table = indices(ROWS, 2, within=range(-1, 5))
    return caches() | {"batch": kernels.PagedBatch(positions=positions, starts=starts(), table=table, use=use)}


def states(purpose, *slot):
    every_position = indices(ROWS, within=range(-1, 2**31))
    batch = kernels.StateBatch(positions=every_position, starts=starts(), slots=indices(ROWS, within=range(-1, 5)))
    return {"state": buffer(5, *slot, purpose=purpose), "batch": batch}


def adapters():
    return kernels.LoraPages(
        blocks=tuple(buffer(5, WIDTH, purpose=Purpose.LORA_PAGES) for _ in range(2)),
        slots=indices(2, 4, within=range(10)),
        ranks=indices(2, 4, within=range(513)),
        scales=buffer(2, 4, purpose=Purpose.INPUT),
    )


def linear(x, live):
    return kernels.Linear(
        x=x, weight=buffer(5, WIDTH, purpose=Purpose.WEIGHT), bias=constant(5), out=rows(5), live=live
    )


def basic_kernels():
    rotary = {"positions": positions(), "cos": constant(12, 2), "sin": constant(12, 2), "head_size": 4}
    row_ids, slots = indices(ROWS, within=range(5)), range(30)
    per_head = {"a_log": constant(2), "dt_bias": constant(2)}
    table = buffer(5, WIDTH, purpose=Purpose.EMBEDDING)
    return [
        kernels.Embedding(table=table, ids=row_ids, out=rows(), live=live()),
        kernels.Gather(x=buffer(5, WIDTH), indices=row_ids, out=rows(), live=live()),
        kernels.RmsNorm(x=rows(), weight=constant(WIDTH), eps=1e-5, out=rows(), live=live()),
        linear(rows(), live()),
        kernels.Activation(x=rows(), function="silu", out=rows(), live=live()),
        kernels.Add(x=rows(), y=rows(), out=rows(), live=live()),
        kernels.Multiply(x=rows(), y=rows(), out=rows(), live=live()),
        kernels.Rope(x=rows(), **rotary, out=rows(), live=live()),
        kernels.Argmax(x=rows(), out=buffer(ROWS, dtype="int32"), live=live()),
        kernels.TopK(
            x=rows(),
            temperatures=buffer(ROWS, purpose=Purpose.INPUT),
            out=buffer(ROWS, WIDTH, dtype="int32"),
            probabilities=rows(),
            live=live(),
        ),
        kernels.KVWrite(keys=rows(), values=rows(), **pages(PageTableUse.PREFILL_WRITE, positions())),
        kernels.PagedAttention(
            queries=rows(),
            out=rows(),
            scale=0.25,
            mask=buffer(ROWS, ROWS, purpose=Purpose.INPUT, dtype="int32"),
            **pages(PageTableUse.PREFILL_READ, positions()),
        ),
        kernels.KVMove(
            **caches(), sources=indices(ROWS, within=slots), targets=indices(ROWS, within=slots), live=live()
        ),
        kernels.Lora(
            x=rows(),
            base=rows(),
            choices=indices(ROWS, within=range(-1, 2)),
            pages=adapters(),
            module=3,
            out=rows(),
            live=live(),
        ),
        kernels.CausalConv(
            x=rows(), weight=constant(WIDTH, 4), bias=constant(WIDTH), out=rows(),
            **states(Purpose.CONV_STATE, WIDTH, 4),
        ),
        kernels.GatedDelta(
            x=rows(14), a=rows(2), b=rows(2), **per_head, key_heads=1, out=rows(),
            **states(Purpose.RECURRENT_STATE, 2, 3, 4),
        ),
        kernels.SelectiveScan(
            x=rows(14), dt=rows(2), **per_head, d=constant(2), groups=1, out=rows(),
            **states(Purpose.RECURRENT_STATE, 2, 4, 3),
        ),
    ]  # fmt: skip


def version_2_kernels():
    def weight(*shape):
        return buffer(*shape, purpose=Purpose.WEIGHT)

    routing = kernels.Routing(
        logits=rows(6), top_k=2, choice_bias=constant(6), groups=2, top_groups=1, scales=constant(6)
    )
    experts = kernels.Experts(
        x=rows(), routing=routing, gate=weight(10, WIDTH), up=weight(10, WIDTH), down=weight(2 * WIDTH, 5),
        gate_bias=constant(10), up_bias=constant(10), down_bias=constant(2 * WIDTH), first_expert=1, out=rows(),
        live=live(),
    )  # fmt: skip
    (attention,) = (kernel for kernel in basic_kernels() if isinstance(kernel, kernels.PagedAttention))
    return {
        "Experts": experts,
        "Experts(clamp)": attrs.evolve(experts, clamp=kernels.ClampedGate(limit=7.0, alpha=1.702)),
        "HeadLinear": kernels.HeadLinear(x=rows(), weight=weight(6, 4), out=rows(6), live=live()),
        "PagedAttention(sinks)": attrs.evolve(attention, softcap=30.0, sinks=constant(2)),
        "PackedAttention": kernels.PackedAttention(
            queries=rows(), keys=rows(4), values=rows(4), starts=indices(3, within=range(ROWS + 1)), out=rows(),
            head_size=4, scale=0.5,
        ),
        "LayerNorm": kernels.LayerNorm(
            x=rows(), weight=constant(WIDTH), bias=constant(WIDTH), eps=1e-5, out=rows(), live=live()
        ),
    } | sampling_kernels()  # fmt: skip


def sampling_kernels():
    def given(*shape, dtype="int32"):
        return buffer(*shape, purpose=Purpose.INPUT, dtype=dtype)

    def table_rows():
        return indices(ROWS, within=range(-1, 5))

    return {
        "Sample": kernels.Sample(
            x=rows(), settings=given(ROWS, 6, dtype="float32"), top_k=indices(ROWS, within=range(WIDTH + 1)),
            keys=given(ROWS, 2), counters=given(ROWS), counts=given(5, WIDTH), count_rows=table_rows(),
            recent=indices(ROWS, 2, within=range(-1, WIDTH)), biases=given(5, WIDTH, dtype="float32"),
            bias_rows=table_rows(), masks=given(5, 1), mask_rows=table_rows(), out=buffer(ROWS, dtype="int32"),
            live=live(),
        ),
        "LogProbabilities": kernels.LogProbabilities(
            x=rows(), tokens=buffer(ROWS, dtype="int32"), wanted=indices(ROWS, within=range(-1, WIDTH + 1)),
            columns=buffer(ROWS, WIDTH + 1, dtype="int32"), out=rows(WIDTH + 1), live=live(),
        ),
        "Scatter": kernels.Scatter(
            out=indices(ROWS, 2, within=range(-1, 5)), updates=given(4, 2), source=buffer(ROWS, dtype="int32")
        ),
    }  # fmt: skip


def fused_kernels():
    x, keys, count = rows(), rows(), live()
    rotary = {"positions": positions(), "cos": constant(12, 2), "sin": constant(12, 2), "head_size": 4}
    return [
        kernels.AddRmsNorm(
            add=kernels.Add(x=rows(), y=rows(), out=x, live=count),
            norm=kernels.RmsNorm(x=x, weight=constant(WIDTH), eps=1e-5, out=rows(), live=count),
        ),
        kernels.MultiLinear(linears=(linear(x, count), linear(x, count))),
        kernels.GatedActivation(
            activation=kernels.Activation(x=rows(), function="silu", out=x, live=count),
            multiply=kernels.Multiply(x=x, y=rows(), out=x, live=count),
        ),
        kernels.RopeKVWrite(
            queries=kernels.Rope(x=x, out=x, **rotary),
            keys=kernels.Rope(x=keys, out=keys, **rotary),
            write=kernels.KVWrite(keys=keys, values=rows(), **pages(PageTableUse.DECODE, rotary["positions"])),
        ),
    ]


def samples():
    """By a name that is the class's, unless it has several."""
    format = tp.QuantFormat(bits=4, group_size=2)
    layout = tp.PageTableLayout(block_size=2, raw_capacity_width=2, prefill_width=8, decode_width=8)
    batch = {"blocks": np.array([[1, 2]]), "first_positions": np.array([1]), "lengths": np.array([4])}
    values = [
        *basic_kernels(),
        *fused_kernels(),
        format,
        tp.QuantizedArray(format=format, values=np.int8([[-8, 7]]), scales=np.float16([[1]])),
        tp.PageGeometry(block_size=2, model_max_sequence_length=4, physical_num_blocks=5, max_prefill_chunk_size=3),
        tp.PageTableRequest(use=PageTableUse.DECODE, layout=layout, **batch),
        tp.L2Policy(buffer=rows()),
    ]
    specs = {
        "BufferSpec(rows)": rows().spec,
        "BufferSpec(scratch)": buffer(ROWS, WIDTH, scratch=True).spec,
        "BufferSpec(indices)": indices(ROWS, within=range(-(2**31), 2**31)).spec,
        "BufferSpec(weight)": buffer(5, WIDTH, purpose=Purpose.WEIGHT, quantization=format).spec,
        "BufferSpec(cache)": caches()["key_cache"].spec,
    }
    return {type(value).__name__: value for value in values} | specs | version_2_kernels()
