"""Faults in tensor parallelism. Each backend is right on one chip."""

import numpy as np

import tokenplane as tp
from tests.conformance_selftest.backends.registry import caught_by
from tests.support.sound_meshes import Bfloat16Ring, Chips, TiledChips
from tokenplane import Purpose, hookimpl, kernels
from tokenplane_conformance.harness.shards import SAME_COPIES
from tokenplane_reference.mesh import Mesh
from tokenplane_reference.storage import footprint

TRANSFERS, MEMORY, PRODUCTS, ROWS, ATTENTION, EXPERTS, TRACES = (
    f"sharding/test_{name}.py" for name in ("transfers", "memory", "products", "rows", "attention", "experts", "traces")
)


class CoarseChips(TiledChips):
    """It declares the lowest precision, so that it gets the widest tolerances."""

    declared = TiledChips.declared | {"accumulation_dtype": "bfloat16"}


def wrong_mesh(selector, rule, base=CoarseChips):
    """Makes a backend from a `Mesh`."""
    return lambda mesh: caught_by(selector, rule)(type(mesh.__name__, (base,), {"mesh_type": mesh}))


def arrays(buffer):
    return [storage.array for storage in buffer.handle.on_chip]


# Storage


@caught_by(ATTENTION, "KVWrite gives")
class DealsOutKVHeadsInTurn(CoarseChips):
    """Transfers put head h on chip h % chips, while kernels give each chip a run of heads."""

    def dealt(self, buffer):
        heads = np.arange(buffer.shape[1])
        return heads if buffer.spec.shard_axis is None else heads.reshape(-1, self._chips).T.ravel()

    @hookimpl
    def write(self, buffer, data, start):
        is_cache = buffer.spec.purpose is Purpose.PAGED_KV
        super().write(buffer, data[:, self.dealt(buffer)] if is_cache else data, start)

    @hookimpl
    def read(self, buffer, start, stop):
        data = super().read(buffer, start, stop)
        return data[:, np.argsort(self.dealt(buffer))] if buffer.spec.purpose is Purpose.PAGED_KV else data


@caught_by(TRANSFERS, "a sharded buffer holds exactly")
class StartsAWriteInTheFirstShard(CoarseChips):
    @hookimpl
    def write(self, buffer, data, start):
        if buffer.spec.shard_axis == 0:
            start %= buffer.shape[0] // self._chips
        super().write(buffer, data, start)


@caught_by(TRANSFERS, "a copy of sharded buffers")
class CopiesOnTheFirstChipOnly(CoarseChips):
    @hookimpl
    def copy(self, source, target, source_start, target_start, count):
        arrays(target)[0][target_start:][:count] = arrays(source)[0][source_start:][:count]
        return True


@caught_by(MEMORY, "a sharded buffer takes")
class KeepsAllOfEachBufferOnEveryChip(Chips):
    def excess(self, spec):
        return footprint(spec) - footprint(spec.shard(self._chips))

    @hookimpl
    def allocate(self, spec):
        self._used += self.excess(spec)
        return super().allocate(spec)

    @hookimpl
    def free(self, buffer):
        self._used -= self.excess(buffer.spec)
        super().free(buffer)


@caught_by(MEMORY, "memory_info counts one chip")
class AddsUpTheMemoryOfItsChips(Chips):
    @hookimpl
    def memory_info(self):
        one = super().memory_info()
        return tp.MemoryInfo(total=one.total * self._chips, free=one.free * self._chips)


# Collectives


@wrong_mesh(PRODUCTS, "Linear gives")
class NeverReduces(Mesh):
    def all_reduce(self, terms):
        return terms[0]


@wrong_mesh(PRODUCTS, SAME_COPIES)
class ReducesOntoTheFirstChipOnly(Mesh):
    """A read shows that chip's copy, which is right."""

    def _store(self, buffer, results, plan):
        super()._store(buffer, results, plan)
        if plan.is_sum and buffer.spec.shard_axis is None:
            arrays(buffer)[-1][:] = results[-1]


@wrong_mesh(PRODUCTS, "Linear gives")
class GathersInReverse(Mesh):
    def all_gather(self, shards):
        return super().all_gather(shards[::-1])


@wrong_mesh(ROWS, "Add gives")
class GivesEveryChipTheFirstSlice(Mesh):
    def _slice(self, whole, chip):
        return super()._slice(whole, 0)


@wrong_mesh(PRODUCTS, "Linear gives", base=Chips)
class SendsTermsNarrowerThanItsActivations(Bfloat16Ring):
    pass


@caught_by(f"{TRACES}::test_each_replay_adds_to_every_chips_copy_once", "Linear gives")
class LeavesTheReductionOutOfAReplay(CoarseChips):
    @hookimpl
    def replay_trace(self, record):
        sound, self._mesh = self._mesh, NeverReduces.mesh_type(self._chips)
        super().replay_trace(record)
        self._mesh = sound


# Each chip's kernel


@wrong_mesh(PRODUCTS, "Linear gives")
class AddsTheBiasOnEveryChip(Mesh):
    def term_of(self, kernel, own, chip):
        return super().term_of(kernel, own, 0 if isinstance(kernel, kernels.Linear) else chip)


@wrong_mesh(EXPERTS, "Experts gives")
class NumbersExpertsFrom0OnEveryChip(Mesh):
    def term_of(self, kernel, own, chip):
        return super().term_of(kernel, own, 0 if isinstance(kernel, kernels.Experts) else chip)


@wrong_mesh(f"{PRODUCTS}::test_a_lookup_to_each_layout", "Embedding gives")
class LooksUpEveryIdOnEveryChip(Mesh):
    def _owners(self, kernel, chip):
        return np.full(kernel.ids.shape, chip)


@wrong_mesh(f"{ROWS}::test_norms", "RmsNorm gives")
class NormsEachShardByItself(Mesh):
    def run(self, kernel):
        super().run(kernel)
        is_over_rows = isinstance(kernel, kernels.RmsNorm) and kernel.weight.shape == kernel.x.shape[1:]
        if is_over_rows and kernel.x.spec.shard_axis == kernel.out.spec.shard_axis == 1:
            for chip, (x, out) in enumerate(zip(arrays(kernel.x), arrays(kernel.out), strict=True)):
                size = np.sqrt(np.mean(x.astype(np.float32) ** 2, axis=1, keepdims=True) + kernel.eps)
                out[:] = x / size * self._slice(arrays(kernel.weight)[chip], chip)


@wrong_mesh(f"{ATTENTION}::test_each_chip_takes_the_sinks_of_its_own_heads", "PagedAttention gives")
class GivesEveryChipTheFirstSinks(Mesh):
    def _on_each_chip(self, buffer, kernel, plan):
        own = super()._on_each_chip(buffer, kernel, plan)
        return [own[0]] * self.chips if buffer is getattr(kernel, "sinks", None) else own


@wrong_mesh(f"{ATTENTION}::test_one_kv_head_that_every_chip_holds", SAME_COPIES)
class WritesAWholeCacheOnTheFirstChipOnly(Mesh):
    def _on_each_chip(self, buffer, kernel, plan):
        own = super()._on_each_chip(buffer, kernel, plan)
        is_whole_cache = buffer.spec.purpose is Purpose.PAGED_KV and buffer.spec.shard_axis is None
        return [own[0]] * self.chips if is_whole_cache and isinstance(kernel, kernels.KVWrite) else own


@wrong_mesh("sharding/test_sampling.py", "Embedding gives")
class DrawsWithAnotherKeyOnEachChip(Mesh):
    def run(self, kernel):
        if isinstance(kernel, kernels.Sample):
            arrays(kernel.keys)[-1][:] += 1
        super().run(kernel)


@wrong_mesh("sharding/test_models.py::test_llama", "a model's log-probabilities", base=Chips)
class ReducesOnlyInPrefill(Mesh):
    def all_reduce(self, terms):
        return super().all_reduce(terms) if len(terms[0]) > 4 else terms[0]
