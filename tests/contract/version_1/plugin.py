"""A backend and an extension as they were written for contract version 1. Never edit this file."""

import attrs
import numpy as np

import tokenplane as tp
from tokenplane import hookimpl, kernels


def load(buffer):
    return buffer.handle.astype(np.float32)


def rms_norm(k):
    x = load(k.x).reshape(-1, k.weight.shape[0])
    return (x / np.sqrt((x * x).mean(axis=1, keepdims=True) + k.eps) * load(k.weight)).reshape(k.out.shape)


def rope(k):
    half = k.cos.shape[1]
    cos, sin = (load(table)[k.positions.handle.clip(0), None] for table in (k.cos, k.sin))
    a, b, rest = np.split(load(k.x).reshape(k.x.shape[0], -1, k.head_size), [half, 2 * half], axis=2)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=2).reshape(k.out.shape)


def sequences(k):
    for sequence, rows, _ in k.batch.spans(k.batch.positions.handle, k.batch.starts.handle):
        yield k.batch.table.handle[sequence], rows, k.batch.positions.handle[rows]


def kv_write(k):
    _, heads, block, size = k.key_cache.shape
    for table, rows, at in sequences(k):
        blocks = table[k.columns(at[0], len(at))][at // block - at[0] // block]
        for new, cache in ((k.keys, k.key_cache), (k.values, k.value_cache)):
            cache.handle[blocks, :, at % block] = new.handle[rows].reshape(-1, heads, size)


def attention(k):
    _, heads, block, size = k.key_cache.shape
    for table, rows, at in sequences(k):
        seen = np.arange(at[-1] + 1)
        keys, values = (load(cache)[table[seen // block], :, seen % block] for cache in (k.key_cache, k.value_cache))
        scores = k.scale * np.einsum("rkgd,skd->kgrs", load(k.queries)[rows].reshape(len(at), heads, -1, size), keys)
        age = at[:, None] - seen
        scores = np.where((age >= 0) & (age < (k.window or len(seen))), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        weights /= weights.sum(axis=3, keepdims=True)
        k.out.handle[rows] = np.einsum("kgrs,skd->rkgd", weights, values).reshape(len(at), -1)


BY_ROW = {
    kernels.Activation: lambda k: load(k.x) * np.exp(-np.logaddexp(0, -load(k.x))),
    kernels.Add: lambda k: load(k.x) + load(k.y),
    kernels.Embedding: lambda k: k.table.handle[k.ids.handle],
    kernels.Gather: lambda k: k.x.handle[k.indices.handle],
    kernels.Linear: lambda k: load(k.x) @ load(k.weight).T + (load(k.bias) if k.bias else 0),
    kernels.Multiply: lambda k: load(k.x) * load(k.y),
    kernels.RmsNorm: rms_norm,
    kernels.Rope: rope,
}
PAGED = {kernels.KVWrite: kv_write, kernels.PagedAttention: attention}


class Version1(tp.Backend):
    """It answers all five families."""

    contract_version = 1

    @attrs.frozen(kw_only=True)
    class Options:
        memory_bytes: int = attrs.field(default=1 << 30, validator=tp.checks.integer())

    @classmethod
    def probe(cls):
        return tp.Probe(devices=1)

    def __init__(self, index, options):
        self.total = self.left = options.memory_bytes
        self.states = [tp.L2State(capacity_bytes=1 << 20)]

    @hookimpl
    def capabilities(self):
        return tp.Capabilities(device_name="host", ran_on="mock", default_block_size=8, lazy_memory=True)

    @hookimpl
    def allocate(self, spec):
        if spec.nbytes > self.left:
            raise tp.OutOfMemoryError(f"no room for {spec}")
        self.left -= spec.nbytes
        return np.zeros(spec.shape, spec.numpy_dtype)

    @hookimpl
    def free(self, buffer):
        self.left += buffer.spec.nbytes

    @hookimpl
    def write(self, buffer, data, start):
        buffer.handle[start : start + len(data)] = data

    @hookimpl
    def read(self, buffer, start, stop):
        return buffer.handle[start:stop].copy()

    @hookimpl
    def copy(self, source, target, source_start, target_start, count):
        self.write(target, self.read(source, source_start, source_start + count), target_start)
        return True

    @hookimpl
    def memory_info(self):
        return tp.MemoryInfo(total=self.total, free=self.left)

    @hookimpl
    def resolve_page_layout(self, geometry):
        return tp.PageTableLayout.resolve(
            block_size=geometry.block_size,
            model_max_sequence_length=geometry.model_max_sequence_length,
            physical_num_blocks=geometry.physical_num_blocks,
            max_prefill_chunk_size=geometry.max_prefill_chunk_size,
            alignment=4,
        )

    @hookimpl
    def fill_page_table(self, request):
        return request.table(-1 if request.use is tp.PageTableUse.PREFILL_WRITE else 0)

    @hookimpl
    def supports(self, kernel):
        is_known = type(kernel) in BY_ROW or type(kernel) in PAGED
        return is_known and kernel.feature == "dense" and getattr(kernel, "function", "silu") == "silu"

    @hookimpl
    def launch(self, kernel):
        with np.errstate(all="ignore"):
            if type(kernel) in PAGED:
                PAGED[type(kernel)](kernel)
            else:
                kernel.out.handle[:] = BY_ROW[type(kernel)](kernel)

    @hookimpl
    def capture_trace(self, step):
        return list(step.kernels)

    @hookimpl
    def replay_trace(self, record):
        for kernel in record:
            self.launch(kernel)

    @hookimpl
    def release_trace(self, record):
        record.clear()

    @hookimpl
    def apply_l2_policy(self, policy):
        capacity = self.states[0].capacity_bytes
        aside = min(capacity, policy.nbytes if policy.set_aside_bytes is None else policy.set_aside_bytes)
        ratio = min(1.0, aside / policy.nbytes) if policy.hit_ratio == "auto" else policy.hit_ratio
        granted = {"window_bytes": policy.nbytes, "set_aside_bytes": aside, "hit_ratio": ratio}
        self.states.append(tp.L2State(capacity_bytes=capacity, **granted))
        return tp.L2Grant(**granted)

    @hookimpl
    def restore_l2_policy(self):
        self.states.pop()

    @hookimpl
    def l2_state(self):
        return self.states[-1]


class ReplayCounter:
    replays = 0

    @hookimpl(wrapper=True)
    def replay_trace(self):
        self.replays += 1
        return (yield)
