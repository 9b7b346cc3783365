"""Turns each kernel of the catalogue into calls that add it to a native program."""

import ctypes
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing
from typing import Any

from tokenplane import Buffer, PageTableUse, Purpose
from tokenplane import kernels as k
from tokenplane_cpu.native import (
    DTYPE_CODES,
    KV_DTYPE_CODES,
    AdapterPages,
    Batch,
    Cache,
    Mixture,
    PackedSequences,
    Pool,
    Program,
    Projection,
    RotaryTables,
    Rotation,
    Routing,
    Rows,
    Sampling,
    StateBatch,
)

_STORED_NARROW = (Purpose.WEIGHT, Purpose.EMBEDDING, Purpose.LORA_PAGES)
_STORED_WIDE = (Purpose.CONSTANT, Purpose.ACTIVATION, Purpose.INPUT, Purpose.RECURRENT_STATE, Purpose.CONV_STATE)
# As in elementwise.h.
_FUNCTION_CODES = {"silu": 0, "gelu": 1, "gelu_tanh": 2, "relu": 3, "relu2": 4, "sigmoid": 5}
_TABLE_USES = (PageTableUse.PREFILL_WRITE, PageTableUse.PREFILL_READ, PageTableUse.DECODE)
_MAX_AXIS = 2**30  # The kernels count along an axis in 32 bits.
_INT32 = range(-(2**31), 2**31)
_SMALLEST_FLOAT = 2.0**-126  # A smaller softcap or limit would round to 0, which stands for none.


def supports(kernel: k.Kernel) -> bool:
    """Any shape; but activations and constants only as float32."""
    if type(kernel) not in _LOWERINGS or not all(map(_knows_choices, kernel.decompose() or [kernel])):
        return False
    if isinstance(kernel, k.MultiLinear):
        weights = [linear.weight.spec for linear in kernel.linears]
        outputs = {linear.out for linear in kernel.linears}
        if len({spec.quantization or spec.dtype for spec in weights}) > 1 or outputs & set(kernel.reads):
            return False
        if weights[0].quantization and weights[0].quantization.column_orders:  # Each packs its inputs differently.
            return False
    paged = kernel.write if isinstance(kernel, k.RopeKVWrite) else kernel
    if isinstance(paged, k.KVWrite | k.PagedAttention | k.KVMove):
        keys, values = paged.key_cache.handle, paged.value_cache.handle
        if keys is values or not (keys.can_hold(keys=True) and values.can_hold(keys=False)):
            return False
    return all(_knows_elements(buffer) and max(buffer.shape) <= _MAX_AXIS for buffer in kernel.buffers)


def _knows_choices(kernel: k.Kernel) -> bool:
    """Whether the native code has this basic kernel's activation function, its scoring, or its kind of page table."""
    if isinstance(kernel, k.Activation):
        return kernel.function in _FUNCTION_CODES
    if isinstance(kernel, k.Experts):
        return kernel.function in _FUNCTION_CODES and kernel.routing.scoring in ("softmax", "sigmoid")
    if isinstance(kernel, k.PagedKernel):
        return kernel.batch.use in _TABLE_USES
    return True


def _knows_elements(buffer: Buffer) -> bool:
    """Whether the native code reads this dtype, or this quantised format, in a buffer of this purpose."""
    spec = buffer.spec
    if spec.purpose is Purpose.PAGED_KV:
        return spec.dtype in KV_DTYPE_CODES
    if spec.purpose in _STORED_NARROW:
        return spec.quantization is not None or spec.dtype in DTYPE_CODES  # It stores only formats that it reads.
    return spec.purpose in _STORED_WIDE and spec.dtype in ("float32", "int32")


def compile_kernels(pool: Pool, kernels: Iterable[k.Kernel]) -> Program:
    with ExitStack() as guard:
        program = guard.enter_context(closing(Program(pool)))
        for kernel in kernels:
            _lower(program, kernel)
        guard.pop_all()
        return program


def _lower(program: Program, kernel: k.Kernel) -> None:
    _LOWERINGS[type(kernel)](program, kernel)


def _at(*buffers: Buffer | None) -> list[int | None]:
    return [None if buffer is None else buffer.handle.address for buffer in buffers]


def _rows(kernel: Any) -> Rows:
    return Rows(*_at(kernel.live), kernel.out.shape[0])


def _embedding(program: Program, kernel: k.Embedding) -> None:
    program.add("embedding", _rows(kernel), kernel.table.handle.matrix, *_at(kernel.ids, kernel.out))


def _gather(program: Program, kernel: k.Gather) -> None:
    program.add("gather", _rows(kernel), kernel.x.shape[1], *_at(kernel.x, kernel.indices, kernel.out))


def _norm(program: Program, norm: k.RmsNorm, add: k.Add | None = None) -> None:
    sources = _at(add.x, add.y, add.out) if add else _at(norm.x, None, None)
    sizes = norm.x.shape[1], norm.weight.shape[0]
    program.add("norm", _rows(norm), *sizes, norm.eps, *sources, *_at(norm.weight, norm.out))


def _layer_norm(program: Program, kernel: k.LayerNorm) -> None:
    buffers = _at(kernel.x, kernel.weight, kernel.bias, kernel.out)
    program.add("layer_norm", _rows(kernel), kernel.x.shape[1], kernel.eps, *buffers)


def _projection(weight: Buffer | None, bias: Buffer | None = None, out: Buffer | None = None) -> Projection:
    return Projection() if weight is None else Projection(weight.handle.matrix, *_at(bias, out))


def _linears(program: Program, *linears: k.Linear) -> None:
    projections = (Projection * len(linears))(
        *(_projection(linear.weight, linear.bias, linear.out) for linear in linears)
    )
    program.add("linear", _rows(linears[0]), *_at(linears[0].x), projections, len(linears))


def _head_linear(program: Program, kernel: k.HeadLinear) -> None:
    program.add("head_linear", _rows(kernel), *_at(kernel.x), _projection(kernel.weight, out=kernel.out), kernel.heads)


def _routing(routing: k.Routing) -> Routing:
    buffers = _at(routing.logits, routing.choice_bias, routing.scales)
    counts = routing.logits.shape[1], routing.top_k, routing.groups, routing.top_groups
    return Routing(*buffers, *counts, routing.scoring == "sigmoid", routing.normalize)


def _experts(program: Program, kernel: k.Experts) -> None:
    mixture = Mixture(
        routing=_routing(kernel.routing),
        gate=_projection(kernel.gate, kernel.gate_bias),
        up=_projection(kernel.up, kernel.up_bias),
        down=_projection(kernel.down, kernel.down_bias),
        function=_FUNCTION_CODES[kernel.function],
        first_expert=kernel.first_expert,
    )
    if kernel.clamp is not None:
        mixture.limit, mixture.alpha = max(kernel.clamp.limit, _SMALLEST_FLOAT), kernel.clamp.alpha
    program.add("experts", _rows(kernel), mixture, *_at(kernel.x, kernel.out))


def _activation(program: Program, kernel: k.Activation, up: Buffer | None = None) -> None:
    function = _FUNCTION_CODES[kernel.function]
    program.add("activation", _rows(kernel), kernel.x.shape[1], function, *_at(kernel.x, up, kernel.out))


def _binary(program: Program, kernel: k.Add | k.Multiply) -> None:
    name = "sum" if isinstance(kernel, k.Add) else "product"
    program.add(name, _rows(kernel), kernel.x.shape[1], *_at(kernel.x, kernel.y, kernel.out))


def _rotary_tables(kernel: k.Rope) -> RotaryTables:
    return RotaryTables(*_at(kernel.cos, kernel.sin), kernel.head_size, kernel.cos.shape[1])


def _rope(program: Program, kernel: k.Rope) -> None:
    buffers = _at(kernel.x, kernel.positions, kernel.out)
    program.add("rope", _rows(kernel), kernel.x.shape[1], _rotary_tables(kernel), *buffers)


def _cache(kernel: k.PagedKernel | k.KVMove) -> Cache:
    keys, values = kernel.key_cache, kernel.value_cache
    return Cache(keys.handle.hold(keys=True), values.handle.hold(keys=False), KV_DTYPE_CODES[keys.dtype], *keys.shape)


def _pages(kernel: k.PagedKernel) -> tuple[Cache, Batch]:
    batch = kernel.batch
    addresses = _at(batch.positions, batch.starts, batch.table)
    return _cache(kernel), Batch(*addresses, *batch.positions.shape, *batch.table.shape)


def _kv_write(program: Program, kernel: k.KVWrite, rotation: Rotation | None = None) -> None:
    from_first_row = kernel.batch.use is PageTableUse.PREFILL_WRITE
    program.add("kv_write", *_pages(kernel), from_first_row, *_at(kernel.keys, kernel.values), rotation)


def _rope_kv_write(program: Program, kernel: k.RopeKVWrite) -> None:
    rope = kernel.queries
    rotation = Rotation(_rotary_tables(rope), _rows(rope), *_at(rope.x), rope.x.shape[1] // rope.head_size)
    _kv_write(program, kernel.write, rotation)


def _attention(program: Program, kernel: k.PagedAttention) -> None:
    heads, window = kernel.queries.shape[1] // kernel.key_cache.shape[3], kernel.window or 2**31 - 1
    softcap = 0 if kernel.softcap is None else max(kernel.softcap, _SMALLEST_FLOAT)
    buffers = _at(kernel.sinks, kernel.queries, kernel.out, kernel.mask)
    mask_width = kernel.mask.shape[1] if kernel.mask else 0
    program.add("attention", *_pages(kernel), heads, window, kernel.scale, softcap, *buffers, mask_width)


def _packed_attention(program: Program, kernel: k.PackedAttention) -> None:
    sequences = PackedSequences(
        *_at(kernel.queries, kernel.keys, kernel.values, kernel.starts, kernel.out),
        sequences=kernel.starts.shape[0] - 1,
        heads=kernel.queries.shape[1] // kernel.head_size,
        kv_heads=kernel.keys.shape[1] // kernel.head_size,
        head_size=kernel.head_size,
        causal=kernel.causal,
        scale=kernel.scale,
    )
    program.add("packed_attention", sequences)


def _kv_move(program: Program, kernel: k.KVMove) -> None:
    moves = Rows(*_at(kernel.live), *kernel.sources.shape)
    program.add("kv_move", moves, _cache(kernel), *_at(kernel.sources, kernel.targets))


def _lora(program: Program, kernel: k.Lora) -> None:
    pages, blocks = kernel.pages, kernel.pages.blocks
    columns = (table.handle.address + 4 * kernel.module for table in (pages.slots, pages.ranks, pages.scales))
    (slots, width), last = blocks[0].shape, blocks[-1].shape[0]
    described = AdapterPages(*columns, DTYPE_CODES[blocks[0].dtype], pages.slots.shape[1], width, slots, last)
    addresses = (ctypes.c_void_p * len(blocks))(*_at(*blocks))
    sizes = len(blocks), kernel.x.shape[1], kernel.out.shape[1]
    buffers = _at(kernel.choices, kernel.x, kernel.base, kernel.out)
    program.add("lora", _rows(kernel), described, addresses, *sizes, *buffers)


def _states(kernel: k.StateKernel) -> tuple[Any, ...]:
    """The batch, and the shape of a slot."""
    batch = kernel.batch
    return StateBatch(*_at(batch.positions, batch.starts, batch.slots), *batch.slots.shape), *kernel.state.shape[1:]


def _causal_conv(program: Program, kernel: k.CausalConv) -> None:
    program.add("causal_conv", *_states(kernel), *_at(kernel.x, kernel.weight, kernel.bias, kernel.state, kernel.out))


def _gated_delta(program: Program, kernel: k.GatedDelta) -> None:
    buffers = _at(kernel.x, kernel.a, kernel.b, kernel.a_log, kernel.dt_bias, kernel.state, kernel.out)
    program.add("gated_delta", *_states(kernel), kernel.key_heads, *buffers)


def _selective_scan(program: Program, kernel: k.SelectiveScan) -> None:
    limits = kernel.dt_min, math.inf if kernel.dt_max is None else kernel.dt_max
    buffers = _at(kernel.x, kernel.dt, kernel.a_log, kernel.dt_bias, kernel.d, kernel.state, kernel.out)
    program.add("selective_scan", *_states(kernel), kernel.groups, *limits, *buffers)


def _argmax(program: Program, kernel: k.Argmax) -> None:
    program.add("argmax", _rows(kernel), kernel.x.shape[1], *_at(kernel.x, kernel.out))


def _top_k(program: Program, kernel: k.TopK) -> None:
    buffers = _at(kernel.x, kernel.temperatures, kernel.out, kernel.probabilities)
    program.add("top_k", _rows(kernel), kernel.x.shape[1], kernel.out.shape[1], *buffers)


def _sample(program: Program, kernel: k.Sample) -> None:
    sampling = Sampling(
        *_at(kernel.x, kernel.settings, kernel.top_k, kernel.keys, kernel.counters),
        *_at(kernel.counts, kernel.count_rows, kernel.recent),
        *_at(kernel.biases, kernel.bias_rows, kernel.masks, kernel.mask_rows, kernel.out),
        width=kernel.x.shape[1],
        recent_width=kernel.recent.shape[1] if kernel.recent else 0,
    )
    program.add("sample", _rows(kernel), sampling)


def _log_probabilities(program: Program, kernel: k.LogProbabilities) -> None:
    buffers = _at(kernel.x, kernel.tokens, kernel.wanted, kernel.columns, kernel.out)
    program.add("log_probabilities", _rows(kernel), kernel.x.shape[1], kernel.out.shape[1], *buffers)


def _scatter(program: Program, kernel: k.Scatter) -> None:
    bounds = kernel.out.spec.bounds or _INT32
    sizes = kernel.updates.shape[0], math.prod(kernel.out.shape), kernel.source.shape[0] if kernel.source else 0
    program.add("scatter", *sizes, bounds[0], bounds[-1], *_at(kernel.updates, kernel.source, kernel.out))


_LOWERINGS: dict[type[k.Kernel], Callable[[Program, Any], None]] = {
    k.Embedding: _embedding,
    k.Gather: _gather,
    k.RmsNorm: _norm,
    k.Linear: _linears,
    k.Activation: _activation,
    k.Add: _binary,
    k.Multiply: _binary,
    k.Rope: _rope,
    k.KVWrite: _kv_write,
    k.PagedAttention: _attention,
    k.Argmax: _argmax,
    k.TopK: _top_k,
    k.Sample: _sample,
    k.LogProbabilities: _log_probabilities,
    k.Scatter: _scatter,
    k.KVMove: _kv_move,
    k.Lora: _lora,
    k.CausalConv: _causal_conv,
    k.GatedDelta: _gated_delta,
    k.SelectiveScan: _selective_scan,
    k.Experts: _experts,
    k.HeadLinear: _head_linear,
    k.PackedAttention: _packed_attention,
    k.LayerNorm: _layer_norm,
    k.AddRmsNorm: lambda program, kernel: _norm(program, kernel.norm, kernel.add),
    k.MultiLinear: lambda program, kernel: _linears(program, *kernel.linears),
    k.GatedActivation: lambda program, kernel: _activation(program, kernel.activation, kernel.multiply.y),
    k.RopeKVWrite: _rope_kv_write,
}
