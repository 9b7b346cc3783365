"""A step of a one-layer decoder, with every kind of input that changes between replays."""

from collections.abc import Sequence

import numpy as np

from tokenplane import Buffer, Purpose, Trace, hookimpl, kernels
from tokenplane_conformance.harness.pages import Batch, Pool, Span
from tokenplane_conformance.harness.rig import Rig

VOCABULARY, WIDTH = 96, 64


def rotary_tables(rig: Rig, positions: int, half: int) -> dict[str, Buffer]:
    """Random angles, so that no two positions or pairs are alike."""
    angles = rig.rng.uniform(0, 2 * np.pi, (positions, half))
    return {"cos": rig.constant(np.cos(angles)), "sin": rig.constant(np.sin(angles))}


class Layer:
    """The weights and the cache, which steps of several shapes share.

    With `sharded`, each chip has a KV head, its query heads and a part of the vocabulary.
    """

    def __init__(self, rig: Rig, blocks: int = 24, *, sharded: bool = False) -> None:
        self.rig = rig
        chips = rig.chips if sharded else 1
        by_rows, by_columns = (0, 1) if sharded else (None, None)
        self.pool = pool = Pool(rig, blocks, kv_heads=chips, shard_axis=by_columns)
        self.vocabulary = chips * VOCABULARY
        table, dtype = rig.normal(self.vocabulary, WIDTH), rig.capabilities.weight_dtypes[0]
        self.table = rig.buffer(table, Purpose.EMBEDDING, dtype, shard_axis=by_rows)
        self.scale = rig.constant(1 + rig.normal(WIDTH, scale=0.2))
        self.rotary = rotary_tables(rig, pool.capacity, pool.head_size // 2)
        size = chips * pool.head_size
        shapes = {"q": (2 * size, WIDTH), "k": (size, WIDTH), "v": (size, WIDTH), "o": (WIDTH, 2 * size)}
        shapes["logits"] = (self.vocabulary, WIDTH)
        self.weights: dict[str, Buffer] = {}
        for name, shape in shapes.items():
            axis = by_columns if name == "o" else by_rows
            self.weights[name] = rig.weight(rig.normal(*shape, scale=shape[1] ** -0.5), shard_axis=axis)


class LayerStep:
    """With `scratch`, only the attention's output, the logits and the choices can be read afterwards."""

    def __init__(self, layer: Layer, counts: Sequence[int], *, decode: bool, scratch: bool = True) -> None:
        self._rig = rig = layer.rig
        self.batch = batch = Batch(layer.pool, counts, decode=decode)
        rows, live, size = batch.rows, batch.live, layer.pool.head_size
        self._vocabulary = layer.vocabulary
        self._tokens = rig.indices(np.zeros(rows), range(layer.vocabulary), "tokens")
        self._kept = rig.indices(np.zeros(batch.sequences), range(rows), "kept rows")
        self._live_kept = rig.live(0, batch.sequences)
        self._temperatures = rig.buffer(np.ones(batch.sequences), Purpose.INPUT, "float32", name="temperatures")

        def result(name: str, width: int, shard_axis: int | None = None) -> Buffer:
            return rig.output(rows, width, name=name, scratch=scratch, shard_axis=shard_axis)

        def project(name: str, x: Buffer) -> kernels.Linear:
            weight = layer.weights[name]
            out = result(name, weight.shape[0], 1 if weight.spec.shard_axis == 0 else None)
            return kernels.Linear(x=x, weight=weight, out=out, live=live)

        hidden, normed = result("hidden", WIDTH), result("normed", WIDTH)
        q, k, v = (project(name, normed) for name in "qkv")
        rotate_q, rotate_k = (
            kernels.Rope(x=x, out=x, positions=batch.positions, head_size=size, live=live, **layer.rotary)  # type: ignore[arg-type]
            for x in (q.out, k.out)
        )
        attention = batch.attention(q.out, rig.output(*q.out.shape, name="attended", shard_axis=q.out.spec.shard_axis))
        update = project("o", attention.out)
        kept = rig.output(batch.sequences, WIDTH, name="kept", scratch=scratch)
        logits = rig.output(batch.sequences, layer.vocabulary, name="logits")
        self.kernels: list[kernels.Kernel] = [
            kernels.Embedding(table=layer.table, ids=self._tokens, out=hidden, live=live),
            kernels.RmsNorm(x=hidden, weight=layer.scale, eps=1e-5, out=normed, live=live),
            kernels.MultiLinear(linears=(q, k, v)),
            kernels.RopeKVWrite(queries=rotate_q, keys=rotate_k, write=batch.kv_write(k.out, v.out)),
            attention,
            update,
            kernels.Add(x=hidden, y=update.out, out=hidden, live=live),
            kernels.Gather(x=hidden, indices=self._kept, out=kept, live=self._live_kept),
            kernels.Linear(x=kept, weight=layer.weights["logits"], out=logits, live=self._live_kept),
        ]
        selections = (
            kernels.Argmax(x=logits, out=rig.output(batch.sequences, dtype="int32", name="best"), live=self._live_kept),
            kernels.TopK(
                x=logits,
                temperatures=self._temperatures,
                out=rig.output(batch.sequences, 8, dtype="int32", name="candidates"),
                probabilities=rig.output(batch.sequences, 8, dtype="float32", name="probabilities"),
                live=self._live_kept,
            ),
        )
        self.kernels += filter(rig.device.supports, selections)  # The engine samples on the host otherwise.
        self.load([])

    def load(self, spans: Sequence[Span]) -> None:
        """New tokens, temperatures and output rows for these sequences."""
        rig, batch = self._rig, self.batch
        batch.load(spans)
        rig.write(self._tokens, rig.rng.integers(0, self._vocabulary, batch.rows))
        rig.write(self._temperatures, rig.rng.uniform(0.5, 2, batch.sequences))
        kept = rig.rng.permutation(batch.live_rows())[: batch.sequences]
        rig.write(self._kept, np.pad(kept, (0, batch.sequences - len(kept))))
        rig.write(self._live_kept, [len(kept)])


class AddsOnTheHost:
    """An extension that takes one kind of kernel, as a fallback would."""

    contract_version = 1

    @hookimpl
    def supports(self, kernel: kernels.Kernel) -> bool | None:
        return isinstance(kernel, kernels.Add) or None

    @hookimpl
    def launch(self, kernel: kernels.Kernel) -> bool | None:
        if not isinstance(kernel, kernels.Add):
            return None
        device = kernel.out.device
        device.write(kernel.out, device.read(kernel.x).astype(np.float32) + device.read(kernel.y).astype(np.float32))
        return True


def capture(rig: Rig, *steps: Sequence[kernels.Kernel]) -> list[Trace]:
    """A trace of each step. A backend that cannot capture at any time first runs them all, as in a warm-up."""
    if not rig.capabilities.capture_anytime:
        for step in steps:
            rig.run(*step)
    return [rig.cleanup.enter_context(rig.device.capture(step)) for step in steps]
