"""Backends that are right, each in the manner of some real hardware. The suite must pass them all."""

import copy

import attrs
import numpy as np

import tokenplane as tp
from tests.support.low_precision import StagedExperts, as_integers, held, rounded, rounded_inputs, rounded_product
from tokenplane import Purpose, hookimpl, kernels
from tokenplane_reference import ReferenceBackend
from tokenplane_reference.kernels import IMPLEMENTATIONS


def holding(buffer, data):
    """A stand-in for `buffer` with other contents."""
    storage = copy.copy(buffer.handle)
    storage.array, storage._widened = np.asarray(data), None
    return tp.Buffer(buffer.spec, storage, buffer.device)


def run(kernel, **contents):
    """The reference's kernel, as if the named fields held other data."""
    for part in kernel.decompose() or (kernel,):
        changed = {name: holding(getattr(part, name), data) for name, data in contents.items()}
        IMPLEMENTATIONS[type(part)](attrs.evolve(part, **changed) if changed else part)


def accumulate(k, dtype, stride=8):
    """A `Linear` whose running sums are rounded to `dtype`."""
    total = rounded_product(held(k.x).astype(np.float32), k.weight.handle.weight(), dtype, stride)
    held(k.out)[:] = total if k.bias is None else total + held(k.bias).astype(np.float32)


def integer_inputs(k, bits, group=None):
    """The input of a quantised `Linear`, rounded to integers with one step for each `group` columns."""
    return as_integers(held(k.x).astype(np.float32), bits, group or k.weight.spec.quantization.group_size)


def two_terms(weight):
    """The scaled levels and the offsets, whose sum is a quantised weight."""
    data = weight.handle.read(0, weight.shape[0])
    offsets = attrs.evolve(data, scales=np.zeros_like(data.scales)).dequantize()
    if data.offsets is not None:
        data = attrs.evolve(data, offsets=np.zeros_like(data.offsets))
    return data.dequantize(), offsets


def fill_last_pages(k, value):
    """Overwrites the whole of the last page that a prefill writes for each sequence."""
    if k.batch.use is tp.PageTableUse.PREFILL_WRITE:
        for sequence, rows, first in k.batch.spans(held(k.batch.positions), held(k.batch.starts)):
            block = held(k.batch.table)[sequence, k.columns(first, rows.stop - rows.start)][-1]
            held(k.key_cache)[block] = held(k.value_cache)[block] = value


class Plain(ReferenceBackend):
    """The reference, with seams for the others. It takes fused kernels, has one chip, and runs no fallbacks."""

    runs_fallbacks = False
    declared = {}  # noqa: RUF012

    def __init__(self, index, options):
        if options.tensor_parallel_size > 1:
            raise tp.UnsupportedError("this machine has one chip")
        super().__init__(index, options)

    @hookimpl
    def capabilities(self):
        return attrs.evolve(super().capabilities(), ran_on="mock", **self.declared)

    @hookimpl
    def supports(self, kernel):
        return True

    @hookimpl
    def launch(self, kernel):
        with np.errstate(all="ignore"):
            self.compute(kernel)

    def compute(self, kernel):
        if parts := kernel.decompose():
            for part in parts:
                self.compute(part)
        else:
            run(kernel)

    @hookimpl
    def capture_trace(self, step):
        return list(step.kernels)

    @hookimpl
    def replay_trace(self, record):
        for kernel in record:
            self.launch(kernel)


class Tiled(Plain):
    """Like a tiled accelerator: bfloat16 throughout, fixed shapes, separate phases, and scratch that it drops."""

    declared = {  # noqa: RUF012
        "activation_dtype": "bfloat16", "accumulation_dtype": "bfloat16", "weight_dtypes": ("bfloat16",),
        "kv_dtypes": ("bfloat16",), "weight_formats": (), "memories": ("device",), "copy_streams": 0, "finite_kv": True,
        "tied_embeddings": False, "default_block_size": 32, "block_size_multiple": 32, "head_sizes": (32, 64, 128),
        "max_sequences": 8, "max_rows": 256, "decode_batch_sizes": (8,), "prefill_lengths": (64, 128),
        "mixed_steps": False, "chunk_alignment": 64, "capture_anytime": False, "whole_page_writes": True,
        "max_prefill_sequences": 3, "kv_memories": ("device",), "quantization_remedy": "bfloat16",
        "weight_features": (), "weight_bits": 48, "kv_bits": 16,  # The reference keeps a weight as float32 too.
    }  # fmt: skip

    def __init__(self, index, options):
        super().__init__(index, options)
        self._compiled = set()

    @hookimpl
    def spare_blocks(self, geometry, layout):
        return max(0, layout.decode_width - geometry.physical_num_blocks)

    @hookimpl
    def fill_page_table(self, request):
        return request.table(-1 if request.use is tp.PageTableUse.PREFILL_WRITE else 0)

    @hookimpl
    def supports(self, kernel):
        lacking = kernel.feature in ("lora", "tree", "recurrent") or isinstance(kernel, kernels.TopK)
        return not (lacking or kernel.decompose())

    def compute(self, kernel):
        self._compiled.add(kernel)
        if isinstance(kernel, kernels.PagedKernel):
            self._enforce_limits(kernel)
        if isinstance(kernel, kernels.Linear):
            if kernel.x.shape[0] > 256:
                raise tp.UnsupportedError("too many rows")
            return accumulate(kernel, "bfloat16", 16)
        if isinstance(kernel, kernels.Experts):
            return StagedExperts(kernel).run()
        if isinstance(kernel, kernels.KVWrite):
            fill_last_pages(kernel, 7)
        return run(kernel)

    def _enforce_limits(self, k):
        sequences, rows = k.batch.table.shape[0], k.batch.positions.shape[0]
        if sequences > (8 if k.batch.use is tp.PageTableUse.DECODE else 3):
            raise tp.UnsupportedError("too many sequences")
        positions, starts = held(k.batch.positions), held(k.batch.starts)
        assert np.array_equal(starts, np.arange(sequences + 1) * (rows // sequences))
        if k.batch.use is tp.PageTableUse.DECODE:
            assert rows == 8
        else:
            assert rows <= 256
            assert rows // sequences in (64, 128)
            assert all(first % 64 == 0 for _, _, first in k.batch.spans(positions, starts))

    @hookimpl
    def capture_trace(self, step):
        assert self._compiled.issuperset(step.kernels), "a kernel was captured before it had run"
        return [step]

    @hookimpl
    def replay_trace(self, record):
        (step,) = record
        super().replay_trace(step.kernels)
        for buffer in {buffer for kernel in step.kernels for buffer in kernel.writes} - set(step.outputs):
            held(buffer)[:] = np.nan


class Queued(Plain):
    """Like a GPU: float16 with float32 sums, 8-bit integer products, and nothing runs until something waits."""

    declared = {  # noqa: RUF012
        "activation_dtype": "float16", "quantized_activation_bits": 8, "kv_dtypes": ("float16", "bfloat16"),
        "weight_formats": (
            tp.QuantFormat(bits=8, group_size=64, scale_dtype="float32"),
            tp.QuantFormat(bits=4, group_size=128, zero_points=True),
            tp.QuantFormat(bits=4, group_size=16),
        ),
    }  # fmt: skip

    def __init__(self, index, options):
        super().__init__(index, options)
        self.queue = []

    def later(self, method, *arguments):
        self.queue.append(lambda: method(self, *arguments))

    def compute(self, kernel):
        if isinstance(kernel, kernels.Linear) and kernel.weight.spec.quantization:
            return run(kernel, x=rounded_inputs(held(kernel.x).astype(np.float32), kernel.weight, 8))
        if isinstance(kernel, kernels.Experts):
            return StagedExperts(kernel).run()
        return super().compute(kernel)

    @hookimpl
    def synchronize(self):
        while self.queue:
            self.queue.pop(0)()

    @hookimpl
    def launch(self, kernel):
        self.later(Plain.launch, kernel)

    @hookimpl
    def write(self, buffer, data, start):
        self.later(Plain.write, buffer, copy.deepcopy(data), start)

    @hookimpl
    def copy(self, source, target, source_start, target_start, count, stream):
        self.later(Plain.copy, source, target, source_start, target_start, count)
        return True if stream is None else self.queue[-1]

    @hookimpl
    def read(self, buffer, start, stop):
        self.synchronize()
        return super().read(buffer, start, stop)

    @hookimpl
    def free(self, buffer):
        self.synchronize()
        super().free(buffer)

    @hookimpl
    def wait_event(self):
        self.synchronize()

    @hookimpl
    def event_done(self, event):
        return event not in self.queue


class HalfWeights(Plain):
    """Like tensor cores: it decodes a quantised weight in float16, and rounds each of its two terms and their sum."""

    declared = {"activation_dtype": "float16"}  # noqa: RUF012

    def compute(self, kernel):
        if not (isinstance(kernel, kernels.Linear) and kernel.weight.spec.quantization):
            return super().compute(kernel)
        levels, offsets = two_terms(kernel.weight)
        return run(kernel, weight=rounded(rounded(levels, "float16") + rounded(offsets, "float16"), "float16"))


class IntegerProducts(Plain):
    """Like a CPU: levels meet inputs of 7 bits, and offsets meet the inputs as they were."""

    declared = {"quantized_activation_bits": 7}  # noqa: RUF012

    def compute(self, kernel):
        if not (isinstance(kernel, kernels.Linear) and kernel.weight.spec.quantization):
            return super().compute(kernel)
        (levels, offsets), x = two_terms(kernel.weight), held(kernel.x)
        sums = rounded_inputs(x, kernel.weight, 7) @ levels.T + x @ offsets.T
        held(kernel.out)[:] = sums if kernel.bias is None else sums + held(kernel.bias)
        return None


class Idle(Plain):
    """It stores buffers, and has no kernel."""

    @hookimpl
    def supports(self, kernel):
        return False


class AllButAttention(Plain):
    @hookimpl
    def supports(self, kernel):
        return not isinstance(kernel, kernels.PagedAttention)


class Arena(Plain):
    """Activations lie end to end in one block, so that an overrun reaches a neighbour."""

    def __init__(self, index, options):
        super().__init__(index, options)
        self.arena, self.top = np.zeros(1 << 22, np.float32), 0

    @hookimpl
    def allocate(self, spec):
        storage = super().allocate(spec)
        size = storage.array.size
        if spec.purpose is Purpose.ACTIVATION and spec.dtype == "float32" and self.top + size + 16 < len(self.arena):
            storage.array = self.arena[self.top : self.top + size].reshape(spec.shape)
            self.top = storage.end = self.top + size
        return storage
